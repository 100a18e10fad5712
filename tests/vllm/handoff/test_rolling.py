"""A rolling restart of two proxies and three real servers. Set XFERKIT_TEST_FLEET=1 to run it."""

import asyncio
import contextlib
import sys
import uuid

import aiohttp
import pytest

from tests.support import eventually
from tests.tools.proxy.rolling import Load
from tests.vllm.kv.test_real_weights import write_adapter
from tests.vllm.servers import Process, free_port, kv_config
from tests.vllm.test_proxy import ask, bodies, chat_model, joined, parsed

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]

CUT = "cut after its first output"


def requests():
    """Each route, whole and streamed, and one of them with an adapter too."""
    for stream in (False, True):
        for path, body in bodies(["the", "old", "sea"] * 50, stream).items():
            yield path, body
            if path == "/v1/completions":
                yield path, body | {"model": "adapter", "max_tokens": 40}


@pytest.mark.parametrize("drains", [False, True], ids=["instances abort", "instances drain"])
def test_a_rolling_restart_fails_no_request_that_had_not_begun_to_stream(serve, tmp_path, drains):
    model, port = chat_model(tmp_path / "model"), free_port(6)
    flags = ["--dtype=float32", "--enable-scale-out", "--enable-lora", "--max-lora-rank=8"]
    flags += [f"--shutdown-timeout={30 * drains}"]
    env = {"VLLM_ENABLE_COHERE_API": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    # Without time to clean up, an engine is killed before it can abort its requests.
    env["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"] = "10"
    common = {"transport": "tcp", "pool_size": "64MiB", "peers": ["127.0.0.1"]}
    prefill, *decodes = instances = [
        serve(model, kv_config(role, listen=f"127.0.0.1:{port + 2 * n}", **common), *flags, env=env)
        for n, role in enumerate(("kv_producer", "kv_consumer", "kv_consumer"))
    ]
    for instance in instances:
        instance.ready()
    with contextlib.ExitStack() as stack:
        proxies = []
        for number in range(2):
            command = [sys.executable, "-m", "xferkit", "proxy", f"--port={(port := free_port())}"]
            command += ["--prefill", prefill.url, "--decode", *(one.url for one in decodes)]
            proxies.append(Process(tmp_path / f"proxy-{number}.log", command, port))
            stack.callback(proxies[-1].kill)
        (tmp_path / "adapter").mkdir()
        load = {"lora_name": "adapter", "lora_path": write_adapter(tmp_path / "adapter", 1)}
        asyncio.run(load_adapter(proxies[0].ready(), load))
        asked = [(*one, joined(ask(decodes[0], *one))) for one in requests()]
        outcomes = asyncio.run(restart_all(proxies, instances, asked))
    print(dict(outcomes))
    assert outcomes.keys() <= ({"whole"} if drains else {"whole", CUT})


async def load_adapter(proxy, body):
    async with aiohttp.request("POST", f"{proxy.url}/v1/load_lora_adapter", json=body) as reply:
        assert reply.status == 200, await reply.text()


async def restart_all(proxies, instances, asked):
    async def one_request(session, url, number):
        path, body, expected = asked[number % len(asked)]
        body, data = body | {"cache_salt": uuid.uuid4().hex}, b""
        async with session.post(url + path, json=body) as reply:
            with contextlib.suppress(aiohttp.ClientPayloadError):
                async for piece in reply.content.iter_any():
                    data += piece
        got = joined(parsed(data.decode(), body["stream"] and reply.status == 200))
        if all(got[key] == expected[key] for key in ("text", "token_ids")):
            return "whole"
        # The proxy holds back the opening events of the Responses API only for a second.
        has_begun = got["text"] or got["token_ids"] or b"response.created" in data
        return CUT if body["stream"] and has_begun else f"{path}: {reply.status} {data[-400:]}"

    def restart(server):
        server.stop()
        server.start().ready()

    def hands_off(instance):
        name = "bytes_pushed" if instance is instances[0] else "bytes_received"
        eventually(lambda: instance.count(name, "tcp") > 4 << 20, timeout=300)
        eventually(lambda: "adapter" in str(ask(instance, "/v1/models")["data"][1:]), timeout=300)

    async with Load([one.url for one in proxies], one_request).running(clients=8) as load:
        for server in (*proxies, *instances):
            await load.more(2 * len(asked))
            await asyncio.to_thread(restart, server)
            await load.all_ready()
            if server in instances:
                await asyncio.to_thread(hands_off, server)
    return load.outcomes
