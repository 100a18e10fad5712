"""Real servers in a fleet that changes. Set XFERKIT_TEST_FLEET=1 to run these, as root."""

import contextlib
import http.client
import itertools
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.support import eventually
from tests.vllm.handoff.pods import DOMAIN, SUBNET, Cluster, Pod
from tests.vllm.handoff.test_servers import (
    NEW_TOKENS,
    PROMPTS,
    Proxy,
    check_handoffs,
    check_several_sequences,
    front,
    serve_pair,
)
from tests.vllm.servers import Process, completion, free_port, kv_config, post

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(3600),
    pytest.mark.usefixtures("private_network"),
]

LONG_ANSWER = 40


class Asked(NamedTuple):
    began: float
    ended: float
    # The tokens that came, and whether the answer came whole.
    tokens: list
    whole: bool
    expected: list


def ask(proxy, tokens, expected, *, stream):
    began, found, whole = time.monotonic(), [], False
    body = completion(tokens, len(expected), stream=stream, cache_salt=uuid.uuid4().hex)
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=300)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        for line in response if response.status == 200 else ():
            if (data := line.removeprefix(b"data: ").strip()).endswith(b"}"):
                found += json.loads(data)["choices"][0]["token_ids"]
            whole |= not stream or data == b"[DONE]"
    return Asked(began, time.monotonic(), found, whole, expected)


@contextlib.contextmanager
def clients(proxy, expected):
    """Half of them stream. Gives the requests that have ended so far."""
    asked, running = [], [True]

    def client(seed):
        chance = random.Random(seed)
        while running:
            number = chance.randrange(len(PROMPTS))
            asked.append(ask(proxy, PROMPTS[number], expected[number], stream=seed % 2 == 1))
            time.sleep(0.1)

    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(client, seed) for seed in range(4)]
        try:
            yield asked
        finally:
            running.clear()
    for future in futures:
        future.result()


def hands_off(prefill, decode, tokens, expected):
    """Whether decode answers rightly from the KV of this very prefill server."""
    salt, before = {"cache_salt": uuid.uuid4().hex}, decode.count("recomputes")
    hits = decode.metric("vllm:external_prefix_cache_hits_total") + len(tokens) - 1
    body = completion(tokens, 1, kv_transfer_params={"do_remote_decode": True}, **salt)
    params = post(f"{prefill.url}/v1/completions", body)["kv_transfer_params"]
    answer = decode.tokens(tokens, len(expected), kv_transfer_params=params, **salt)
    eventually(lambda: decode.metric("vllm:external_prefix_cache_hits_total") >= hits)
    return answer == expected and decode.count("recomputes") == before


def test_each_of_four_servers_is_killed_under_load_and_returns_at_a_new_address(tmp_path, model):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(tmp_path)))

        def start(name, role, **more):
            common = {"transport": "tcp", "listen": "0.0.0.0:7400", "pool_size": "64MiB"}
            common |= {"peers": [f"{SUBNET}:7400", f"*.{DOMAIN}:7400"], "secret": "a secret"}
            pod = Pod(cluster, name, model, kv_config(role, **common, **more))
            stack.callback(pod.kill)
            return pod

        # One of each role is known to its peers by its address, and the other by its name.
        prefills, decodes = (
            [start(f"{side}-0", role), start(f"{side}-1", role, advertise=f"{side}-1.{DOMAIN}")]
            for side, role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
        )
        for pod in (*prefills, *decodes):
            pod.server.ready()
        # Without transfer parameters, a server computes all by itself.
        expected = [decodes[0].server.tokens(tokens, LONG_ANSWER) for tokens in PROMPTS]
        proxy = cluster.proxy(prefills, decodes)
        stack.callback(proxy.kill)

        decode_deaths = []
        with clients(proxy.ready(), expected) as asked:
            for pod in (prefills[0], decodes[0], prefills[1], decodes[1]):
                moved = "bytes_pushed" if pod in prefills else "bytes_received"

                def transfers(pod=pod, moved=moved):
                    return pod.server.count(moved, "tcp") > 4 << 20

                eventually(transfers, timeout=300)
                eventually(lambda pod=pod: pod.server.metric("vllm:num_requests_running"), 300)
                began = time.monotonic()
                pod.kill(silently=pod.name.endswith(f"-1.{DOMAIN}"))
                decode_deaths += [(began, time.monotonic())] * (pod in decodes)
                pod.start()
                pod.server.ready()
                eventually(transfers, timeout=300)

        failed = [one for one in asked if not one.whole]
        slowest = max(one.ended - one.began for one in asked)
        print(f"{len(asked)} requests, {len(failed)} cut streams, the slowest {slowest:.0f} s")
        for one in asked:
            assert one.tokens == (one.expected if one.whole else one.expected[: len(one.tokens)])
        for one in failed:
            assert one.tokens, "a request failed that was not streaming"
            assert any(one.began < end and start < one.ended for start, end in decode_deaths)
        for pod in (*prefills, *decodes):
            pod.server.forget()  # It succeeds only when every block has come back.
        for prefill, decode in itertools.product(prefills, decodes):
            assert hands_off(prefill.server, decode.server, PROMPTS[-5], expected[-5])


class Router(Process):
    def __init__(self, folder, prefill, decode):
        port = free_port(2)
        command = ["vllm-router", "--vllm-pd-disaggregation", f"--port={port}"]
        command += [
            f"--prometheus-port={port + 1}",
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
        ]
        super().__init__(folder / "router.log", command, port)


def test_a_pair_works_behind_vllms_router(serve, tmp_path, model):
    pair = serve_pair(serve, model, "tcp")
    expected = [pair[1].tokens(tokens, NEW_TOKENS) for tokens in PROMPTS]
    with front(Router, tmp_path, *pair) as router:
        check_handoffs(router, *pair, expected)
        check_several_sequences(router, *pair, expected)


def test_data_parallel_servers_pair_with_one_entry_each(serve, tmp_path, model):
    port = free_port(8)
    addresses = [f"127.0.0.1:{port}", f"127.0.0.1:{port + 4}"]
    roles = zip(("kv_producer", "kv_consumer"), addresses, addresses[::-1], strict=True)
    configs = [
        kv_config(role, transport="tcp", listen=own, peers=[other], pool_size="64MiB")
        for role, own, other in roles
    ]
    flags = ("--data-parallel-size=2", "--api-server-count=1")
    # Without these, each engine wants a NUMA node of its own.
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    prefill, decode = pair = [serve(model, one, *flags, env=env) for one in configs]
    expected = [decode.ready().tokens(tokens, NEW_TOKENS) for tokens in PROMPTS]
    with front(Proxy, tmp_path, prefill.ready(), decode) as proxy:
        check_handoffs(proxy, *pair, expected)
        check_handoffs(proxy, *pair, expected)
    for engine in "01":
        assert prefill.metric("xferkit_bytes_pushed_total", engine=engine)
        assert decode.metric("vllm:external_prefix_cache_hits_total", engine=engine)
