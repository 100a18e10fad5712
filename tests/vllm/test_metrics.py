"""What real servers show on /metrics and in their log."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually
from tests.vllm.servers import BLOCK, _http, kv_config, multi_config, prompt, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

NAMES = ("hits", "misses", "corrupt", "expiries")
# An operator's config for vLLM's log, which knows nothing of xferkit.
OWN_LOG = {
    "version": 1,
    "formatters": {"own": {"format": "own %(levelname)s %(message)s"}},
    "handlers": {"own": {"class": "logging.StreamHandler", "formatter": "own"}},
    "loggers": {"vllm": {"handlers": ["own"], "level": "INFO", "propagate": False}},
}


def test_a_hit_a_miss_damage_and_an_expiry_each_move_their_own_counter(serve, tmp_path):
    model = tiny_model(tmp_path / "model")
    pushing = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    pushing["handoff_timeout"] = 0.5
    stores = tmp_path / "alone", tmp_path / "multi"
    configs = (
        kv_config(storage="file", file={"path": str(stores[0])}, **pushing),
        multi_config(kv_config(**pushing), kv_config(file={"path": str(stores[1])})),
    )
    (log_config := tmp_path / "log.json").write_text(json.dumps(OWN_LOG))
    env = {"VLLM_LOG_STATS_INTERVAL": "1"}
    envs = env, env | {"VLLM_LOGGING_CONFIG_PATH": str(log_config)}
    servers = [serve(model, config, env=own) for config, own in zip(configs, envs, strict=True)]
    starts = r"\(.* pid=\d+\) WARNING [\d: -]+ \[tier\.py:\d+\] ", "own WARNING "
    for server, store, start in zip(servers, stores, starts, strict=True):
        check(server.ready(), store)
        (line,) = re.findall(r'(.*)storage "file": dropping record', server.log.read_text())
        assert re.fullmatch(f".*{start}", line)


def server_samples(server):
    with _http.open(f"{server.url}/metrics", timeout=60) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return [(one.name, one.labels.get("plugin"), one.value) for f in families for one in f.samples]


def check(server, store):
    def shows(*counts):
        for name, count in zip(NAMES, counts, strict=True):
            server.wait_count(name, count)

    # Prometheus would miss the first damage, if its series only appeared with it.
    for plugin in ("all", "file") if store.name == "alone" else ("all",):
        assert ("xferkit_corrupt_total", plugin, 0) in server_samples(server)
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
