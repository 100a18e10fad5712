"""What real servers show on /metrics and in their log."""

import pytest

from tests.support import eventually
from tests.vllm.servers import BLOCK, kv_config, multi_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

NAMES = ("hits", "misses", "corrupt", "expiries")


def test_a_hit_a_miss_damage_and_an_expiry_each_move_their_own_counter(serve, tmp_path):
    model = tiny_model(tmp_path / "model")
    pushing = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    pushing["handoff_timeout"] = 0.5
    stores = tmp_path / "alone", tmp_path / "multi"
    configs = (
        kv_config(storage="file", file={"path": str(stores[0])}, **pushing),
        multi_config(kv_config(**pushing), kv_config(file={"path": str(stores[1])})),
    )
    servers = [serve(model, config, env={"VLLM_LOG_STATS_INTERVAL": "1"}) for config in configs]
    for server, store in zip(servers, stores, strict=True):
        check(server.ready(), store)


def check(server, store):
    def shows(*counts):
        for name, count in zip(NAMES, counts, strict=True):
            server.wait_count(name, count)

    tokens = prompt(BLOCK + 9)
    expected = server.tokens(tokens)
    server.wait_count("saves", 1)
    shows(0, 1, 0, 0)

    server.forget()
    assert server.tokens(tokens) == expected
    shows(1, 1, 0, 0)

    server.forget()
    [record] = store.glob("records/*/*")
    record.write_bytes(record.read_bytes()[:-1])
    assert server.tokens(tokens) == expected
    shows(1, 2, 1, 0)  # The lookup found it, but only a load that succeeds is a hit.

    server.tokens(prompt(9), 1, kv_transfer_params={"do_remote_decode": True})
    shows(1, 2, 1, 1)

    # Like vLLM, it has counted the tokens of the load that failed.
    assert server.count("hit_tokens") == server.metric("vllm:external_prefix_cache_hits_total")
    assert (server.count("hit_tokens", "file"), server.count("lost_tokens")) == (2 * BLOCK, BLOCK)
    assert server.count("hits", "file") == server.count("corrupt", "file") == 1
    assert server.count("bytes_loaded") == record.stat().st_size - 4096
    assert server.metric("xferkit_load_seconds_count", plugin="all") == 2
    assert server.metric("xferkit_pool_bytes") >= 256 << 20
    eventually(
        lambda: "corrupt=1" in server.log.read_text() or "'corrupt': 1" in server.log.read_text()
    )
