"""Real prefill and decode servers, behind our proxy and behind one of vLLM's."""

import contextlib
import http.client
import json
import os
import random
import sys
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from tests.vllm.servers import (
    BLOCK,
    Process,
    completion,
    free_port,
    kv_config,
    multi_config,
    post,
    prompt,
)

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(900),
    pytest.mark.usefixtures("private_network"),
]

LENGTHS = [1, 2, 50, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 300, 500, 641, 1100, 1500]
PROMPTS = [prompt(length, seed) for seed, length in enumerate(LENGTHS + LENGTHS[2:6])]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def expected(serve_for_module, model):
    """What a single server with no connector answers."""
    single = serve_for_module(model).ready()
    answers = [single.tokens(tokens, NEW_TOKENS) for tokens in PROMPTS]
    single.kill()
    return answers


class Proxy(Process):
    def __init__(self, folder, prefill, decode):
        port = free_port()
        command = [sys.executable, "-m", "xferkit", "proxy", f"--port={port}"]
        super().__init__(
            folder / "proxy.log", [*command, "--prefill", prefill.url, "--decode", decode.url], port
        )


class VllmProxy(Process):
    health = "/healthcheck"

    def __init__(self, folder, prefill, decode):
        script = "tests/v1/kv_connector/nixl_integration/toy_proxy_server.py"
        port = free_port()
        command = [sys.executable, f"{os.environ['VLLM_SOURCE']}/{script}", f"--port={port}"]
        command += ["--prefiller-host=127.0.0.1", f"--prefiller-port={prefill.port}"]
        command += ["--decoder-host=127.0.0.1", f"--decoder-port={decode.port}"]
        super().__init__(folder / "vllm-proxy.log", command, port)


@contextlib.contextmanager
def front(kind, *arguments):
    proxy = kind(*arguments)
    try:
        yield proxy.ready()
    finally:
        proxy.kill()


def serve_pair(serve, model, transport, **more):
    port = free_port(4)
    addresses = [f"127.0.0.1:{port}", f"127.0.0.1:{port + 2}"]
    more |= {"transport": transport, "pool_size": "64MiB"}
    if transport == "mooncake":
        more["mooncake"] = {"protocol": "tcp"}
    configs = [
        kv_config(role, listen=own, peers=[other], **more)
        for role, own, other in zip(
            ("kv_producer", "kv_consumer"), addresses, addresses[::-1], strict=True
        )
    ]
    if transport == "shm":
        configs = [multi_config(config) for config in configs]
    servers = [serve(model, config, "--max-num-batched-tokens=512") for config in configs]
    return [server.ready() for server in servers]


def check_handoffs(proxy, prefill, decode, expected):
    """All 16 prompts at once. Decode must get all but the last token of each from prefill."""
    prefill.forget()
    decode.forget()
    before = decode.metric("vllm:external_prefix_cache_hits_total"), decode.count("recomputes")
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        assert list(clients.map(lambda p: proxy.tokens(p, NEW_TOKENS), PROMPTS)) == expected
    goal = before[0] + sum(len(tokens) - 1 for tokens in PROMPTS)
    eventually(lambda: decode.metric("vllm:external_prefix_cache_hits_total") == goal)
    assert decode.count("recomputes") == before[1]


def check_several_sequences(router, prefill, decode, expected):
    """vLLM's proxy leaves the transfer id to prefill, and passes on one sequence's parameters."""
    decode.forget()
    before = decode.metric("vllm:external_prefix_cache_hits_total"), decode.count("recomputes")
    body = completion(PROMPTS[7:9], NEW_TOKENS, n=2, temperature=1, top_k=1)
    choices = post(f"{router.url}/v1/completions", body)["choices"]
    assert [one["token_ids"] for one in choices] == [expected[n] for n in (7, 7, 8, 8)]
    goal = before[0] + sum(len(tokens) - 1 for tokens in PROMPTS[7:9])
    eventually(lambda: decode.metric("vllm:external_prefix_cache_hits_total") == goal)
    assert decode.count("recomputes") == before[1]
    prefill.forget()
    assert not prefill.count("expiries")


@pytest.mark.parametrize("transport", ["tcp", "shm", "mooncake"])
def test_a_pair_answers_as_a_single_server_does(serve, tmp_path, model, expected, transport):
    pair = serve_pair(serve, model, transport)
    with front(Proxy, tmp_path, *pair) as proxy:
        check_handoffs(proxy, *pair, expected)
        # Now the proxy knows where prefill listens, and starts both halves of a request at once.
        check_handoffs(proxy, *pair, expected)
    with front(VllmProxy, tmp_path, *pair) as proxy:
        check_handoffs(proxy, *pair, expected)
        check_several_sequences(proxy, *pair, expected)
    assert pair[0].count("bytes_pushed", transport) > 0


def abort(proxy, tokens, after):
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=60)
    body = json.dumps(completion(tokens, 400, stream=True))
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    time.sleep(after)
    connection.close()


@contextlib.contextmanager
def under_load(proxy, expected):
    """Clients that may get an error, but never a wrong token. Gives their right answers so far."""
    right, stop = [], threading.Event()

    def client(seed):
        chance = random.Random(seed)
        while not stop.wait(0.2):
            number, salt = chance.randrange(len(PROMPTS)), str(chance.random())
            with contextlib.suppress(OSError, http.client.HTTPException):
                assert (
                    proxy.tokens(PROMPTS[number], NEW_TOKENS, cache_salt=salt) == expected[number]
                )
                right.append(number)

    with ThreadPoolExecutor() as clients:
        running = [clients.submit(client, seed) for seed in range(3)]
        try:
            yield right
        finally:
            stop.set()
    for one in running:
        one.result()


def test_a_pair_outlives_aborts_bad_clients_and_restarts(serve, tmp_path, model, expected):
    prefill, decode = pair = serve_pair(serve, model, "tcp", handoff_timeout=20, timeout=10)
    with front(Proxy, tmp_path, *pair) as proxy:
        # Decode never asks for this one.
        prefill.tokens(PROMPTS[-1], 1, kv_transfer_params={"do_remote_decode": True})
        for params, cause in [
            ({"do_remote_prefill": True}, b"transfer_id is missing"),
            ({"do_remote_prefill": 1, "remote_port": []}, b"do_remote_prefill"),
        ]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                decode.tokens(PROMPTS[3], kv_transfer_params=params)
            assert refusal.value.code == 400 and cause in refusal.value.read()
        decode.wait_count("rejections", 2)

        chance = random.Random(0)
        moments = [(prompt(chance.randrange(900) + 1, n), chance.random() ** 2) for n in range(100)]
        with under_load(proxy, expected), ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda moment: abort(proxy, *moment), moments))
        check_handoffs(proxy, *pair, expected)  # It starts by waiting for all blocks.
        assert prefill.count("expiries") >= 1

        for victim in pair:
            with under_load(proxy, expected) as right:
                eventually(lambda: len(right) > 3, timeout=120)
                victim.kill()
                victim.start().ready()
                # Until the proxy's next check, decode answers without the restarted prefill.
                eventually(lambda: proxy.metric("xferkit_proxy_up") == len(pair))
                right.clear()
                eventually(lambda: len(right) > 3, timeout=120)
            check_handoffs(proxy, *pair, expected)
