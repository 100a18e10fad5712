"""Each missed token has the right reason, and the reasons add up to vLLM's own count."""

import contextlib
import random
import time
import urllib.error

import pytest

from tests import cloud
from tests.support import eventually
from tests.vllm import servers
from tests.vllm.engines import BLOCK, Model, run
from tests.vllm.kv.stores import TOKENS, answered, damage, paths
from tests.vllm.servers import completion, kv_config, multi_config, post, prompt, tiny_model
from xferkit import RecordDirectory
from xferkit.prefix import history
from xferkit.vllm.kv import speeds
from xferkit_plugins.file import FileStorage

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK
TAIL = {"unaligned": len(TOKENS) - WHOLE}


def account(engine, tokens=TOKENS, params=None, *, forget=True, **more):
    if forget:
        engine.forget()
    answer = answered(engine, tokens, 1, params={"explain": True} | (params or {}), **more)
    given = answer.params["xferkit"]
    assert sum(given["missed"].values()) == answer.computed
    assert given["gpu_cache"] + sum(given["loaded"].values()) + answer.computed == len(tokens)
    return given


def missed(*arguments, **keywords):
    return account(*arguments, **keywords)["missed"]


def broken(*_):
    raise OSError("the disk has gone")


@pytest.fixture
def local(store, monkeypatch):
    """A `file` tier in this process, so that a test can break it."""
    # The plugin keeps the method that it finds at its start.
    monkeypatch.setattr(RecordDirectory, "look", RecordDirectory.contains, raising=False)
    monkeypatch.setattr(RecordDirectory, "contains", lambda self, names: self.look(names))
    return store | {"helpers": False, "tier_rest": 0.001}


def test_the_account_says_where_each_token_came_from(start, store, memory):
    assert missed(start(store)) == {"never_seen": len(TOKENS)}
    engine = start(memory | store | {"storage": ["memory", "file"]}, tp=2)
    account(engine, TOKENS[: 4 * BLOCK + 1])
    account(engine, TOKENS[: BLOCK + 1])
    assert account(engine, TOKENS + prompt(2 * BLOCK), forget=False) == {
        "prompt_tokens": len(TOKENS) + 2 * BLOCK,
        "gpu_cache": BLOCK,
        "loaded": {"memory": 3 * BLOCK, "file": 2 * BLOCK},
        "missed": {"never_seen": 2 * BLOCK + 5},
        "tiers": {},
    }


def test_only_a_request_that_asks_gets_an_account(start, memory):
    engine = start(memory)
    for params in (None, {}, {"explain": False}, {"explain": None}):
        assert answered(engine, TOKENS, 1, params=params).params is None


@pytest.mark.parametrize("other", ["full", "window", "state"])
def test_what_a_full_tier_has_dropped_was_evicted(start, small, other):
    engine = start(small, Model(layers=(other, "full")), blocks=40)
    account(engine)
    assert missed(engine) == TAIL
    for seed in range(1, 50):
        account(engine, prompt(len(TOKENS), seed), cache_salt="others")
    longer = TOKENS + prompt(2 * BLOCK, 99)
    assert missed(engine, longer) == {"evicted": WHOLE, "never_seen": len(longer) - WHOLE}


def test_what_another_instance_stored_was_seen_once_it_has_been_loaded(start, store):
    tokens = prompt(1024 + 2 * 256 + BLOCK + 3)  # It has single blocks and spans.
    account(start(store), tokens)
    engine = start(store)
    assert missed(engine, tokens) == {"unaligned": 3}
    for path in paths(store)[-2:]:
        path.unlink()
    assert missed(engine, tokens) == {"evicted": 256 + BLOCK, "unaligned": 3}


def test_a_request_learns_nothing_of_another_salt(start, store):
    engine = start(store)
    before = account(engine, cache_salt="a")
    assert account(engine, cache_salt="b") == before
    for path in paths(store):
        path.unlink()
    assert account(engine, cache_salt="c") == account(engine) == before
    assert missed(engine, cache_salt="a") == {"evicted": WHOLE} | TAIL


@pytest.mark.parametrize("overlap", [False, True])
def test_a_damaged_record_costs_the_tokens_from_it_on(start, store, overlap):
    engine = start(store | {"overlap_loads": overlap})
    account(engine)
    damage(paths(store)[2])
    given = account(engine)
    assert given["missed"] == {"damaged": 4 * BLOCK} | TAIL
    assert given["tiers"] == {"file": "damaged"}


@pytest.mark.parametrize("method", [(RecordDirectory, "look"), (FileStorage, "read")])
def test_a_tier_that_fails_is_not_taken_for_an_eviction(start, local, monkeypatch, method):
    engine = start(local)
    account(engine)
    monkeypatch.setattr(*method, broken)
    given = account(engine)
    assert given["missed"] == {"tier_down": WHOLE} | TAIL and given["tiers"] == {"file": "down"}


def test_a_tier_that_is_down_costs_nothing_while_another_has_the_prompt(
    start, local, memory, monkeypatch
):
    engine = start(local | memory | {"storage": ["memory", "file"]})
    account(engine)
    monkeypatch.setattr(RecordDirectory, "look", broken)
    assert missed(engine) == TAIL
    assert missed(engine, TOKENS + prompt(BLOCK)) == {"tier_down": BLOCK} | TAIL


def test_a_lookup_that_runs_out_of_time_is_a_tier_that_is_down(start, local, monkeypatch):
    engine, real = start(local), RecordDirectory.look
    engine.scheduler.connector._half._lookups._timeout = 0.05
    monkeypatch.setattr(RecordDirectory, "look", lambda *a: time.sleep(0.3) or real(*a))
    assert missed(engine) == {"tier_down": WHOLE} | TAIL


def test_what_no_tier_would_take_was_not_evicted(start, local, monkeypatch):
    engine = start(local)
    with monkeypatch.context() as patch:
        patch.setattr(FileStorage, "write", broken)
        account(engine)
    assert missed(engine) == {"tier_down": WHOLE} | TAIL


def test_a_record_that_goes_between_lookup_and_load_was_evicted(start, local, monkeypatch):
    engine = start(local)
    account(engine)
    monkeypatch.setattr(FileStorage, "read", lambda _, names, __: [None] * len(names))
    given = account(engine)
    assert given["missed"] == {"evicted": WHOLE} | TAIL and given["tiers"] == {}


def test_only_the_tokens_of_a_slow_tier_are_declined(start, store, memory, monkeypatch):
    account(start(store))
    engine = start(store | memory | {"storage": ["memory", "file"], "decline_slow_loads": True})
    account(engine, TOKENS[: 2 * BLOCK + 1])
    monkeypatch.setattr(speeds.Speeds, "worth_loading", lambda *_: False)
    given = account(engine, TOKENS + prompt(BLOCK))
    assert given["missed"] == {"declined": 4 * BLOCK, "never_seen": BLOCK + 5}
    assert given["loaded"] == {"memory": 2 * BLOCK} and given["tiers"] == {"file": "slow"}


def test_a_request_can_opt_out_in_part_or_whole(start, memory):
    engine = start(memory)
    account(engine)
    for limit, loaded in ((0, 0), (2 * BLOCK + 3, 2 * BLOCK)):
        assert missed(engine, params={"max_load_tokens": limit}) == {
            "opted_out": len(TOKENS) - loaded
        }
    assert missed(engine, params={"max_load_tokens": WHOLE}) == TAIL
    assert missed(engine, prompt_logprobs=0) == {"opted_out": len(TOKENS)}


@pytest.mark.parametrize("other", ["window", "state"])
def test_a_fork_where_no_piece_was_kept_is_unaligned(start, memory, other):
    engine, first = start(memory, Model(layers=(other, "full"))), prompt(30 * BLOCK + 3)
    account(engine, first)
    fork = first[: 10 * BLOCK] + prompt(3 * BLOCK, 1)
    assert missed(engine, fork) == {"unaligned": 10 * BLOCK, "never_seen": 3 * BLOCK}


def test_a_pair_explains_both_halves_and_a_prefill_that_never_came(start):
    config = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    producer, consumer = start(config), start(config)
    first = producer.add(TOKENS, 1, {"do_remote_decode": True, "explain": True})
    run(producer, until=lambda: first.reason)
    assert first.params["xferkit"]["missed"] == {"never_seen": len(TOKENS)}
    second = consumer.add(TOKENS, 1, first.params | {"explain": True})
    run(producer, consumer)
    assert second.params["xferkit"]["loaded"] == {"tcp": len(TOKENS) - 1}
    assert second.params["xferkit"]["missed"] == {"unaligned": 1}
    lost = first.params | {"transfer_id": "other", "remote_engine_id": None}
    hasty = start(config | {"handoff_timeout": 0.5})
    assert missed(hasty, params=lost) == {"no_handoff": len(TOKENS) - 1, "unaligned": 1}


def test_two_connectors_of_one_engine_give_one_account(start, tmp_path):
    first, second = (kv_config(weights_id="w", file={"path": f"{tmp_path}/{n}"}) for n in "ab")
    engine = start(None, kv=multi_config(first, second))
    account(engine)
    for path in paths({"file": {"path": f"{tmp_path}/a"}}):
        path.unlink()
    given = account(engine)
    assert given["loaded"] == {"another connector": WHOLE} and given["missed"] == TAIL


def test_the_history_forgets_its_oldest_values(start, store, monkeypatch):
    monkeypatch.setattr(history, "_GENERATIONS", 2)
    monkeypatch.setattr(history, "_VALUES_A_GENERATION", 6)
    engine, prompts = start(store), [prompt(len(TOKENS), seed) for seed in range(3)]
    for tokens in prompts:
        account(engine, tokens)
    for path in paths(store):
        path.unlink()
    assert missed(engine, prompts[1], {"max_offload_tokens": 0}) == {"evicted": WHOLE} | TAIL
    assert missed(engine, prompts[0]) == {"never_seen": len(TOKENS)}


@pytest.mark.parametrize("other", ["full", "window", "state"])
def test_the_counters_add_up_to_vllms_under_any_traffic(start, store, other):
    engine = start(store, Model(layers=(other, "full")), blocks=60, overlap=True)
    chance, stats, totals = (
        random.Random(0),
        type(engine.scheduler.connector_prefix_cache_stats),
        [],
    )
    record = stats.record

    def counting(self, num_tokens, num_hits, preempted, **more):
        if self is engine.scheduler.connector_prefix_cache_stats and not preempted:
            totals.append(num_tokens - num_hits)
        record(self, num_tokens, num_hits, preempted, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats, "record", counting)
        for _ in range(25):
            for _ in range(chance.randrange(1, 5)):
                tokens = prompt(300, chance.randrange(4))[: chance.choice([3, 70, 150, 300])]
                limit = chance.choice([None, None, None, 0, 40])
                engine.add(tokens, chance.randrange(1, 30), {"max_load_tokens": limit})
            run(engine)
            if stored := paths(store):
                chance.choice([damage, lambda path: path.unlink()])(chance.choice(stored))
    counted = engine.scheduler.connector._half._metrics.snapshot()
    reasons = {name: n for name, n in counted.items() if name.startswith("missed_tokens_") and n}
    assert sum(reasons.values()) == sum(totals) and len(reasons) >= 4


@pytest.mark.timeout(900)
def test_a_real_server_explains_one_request_for_each_reason(serve, tmp_path):
    whole, tail = 4 * servers.BLOCK, {"unaligned": 9}
    with (
        contextlib.closing(cloud.Redis(tmp_path / "redis")) as redis,
        contextlib.closing(cloud.Relay(redis.port)) as relay,
    ):
        options = {"url": f"redis://127.0.0.1:{relay.port}"}
        config = kv_config(storage="redis", redis=options, decline_slow_loads=True)
        server, tokens = serve(tiny_model(tmp_path / "model"), config).ready(), prompt(whole + 9)

        def ask(**params):
            server.forget()
            body = completion(tokens, 1, kv_transfer_params={"explain": True} | params)
            return post(f"{server.url}/v1/completions", body)["kv_transfer_params"]["xferkit"]

        def wait_for_saves(count):
            eventually(lambda: server.count("saves") >= count, timeout=60)

        assert ask()["missed"] == {"never_seen": whole + 9}
        wait_for_saves(4)
        assert ask(max_load_tokens=0, max_offload_tokens=0)["missed"] == {"opted_out": whole + 9}

        with pytest.raises(urllib.error.HTTPError) as refusal:
            ask(retain="an hour")
        assert refusal.value.code == 400 and "$.retain" in refusal.value.read().decode()

        redis.admin.config_set("maxmemory", 1)
        eventually(lambda: not redis.keys())
        redis.admin.config_set("maxmemory", 0)
        assert ask()["missed"] == {"evicted": whole} | tail
        wait_for_saves(8)

        for key in redis.admin.scan_iter():
            redis.admin.setrange(key, 100_000, b"damage")
        given = ask()
        assert given["missed"] == {"damaged": whole} | tail
        assert given["tiers"] == {"redis": "damaged"}
        wait_for_saves(12)

        relay.bandwidth = 1 << 20  # Each load takes two seconds.
        assert [ask()["loaded"] for _ in range(2)] == [{"redis": whole}] * 2
        given = ask()
        assert given["missed"] == {"declined": whole} | tail and given["tiers"] == {"redis": "slow"}

        redis.close()
        given = ask()
        assert given["missed"] == {"tier_down": whole} | tail
        assert given["tiers"] == {"redis": "down"}

        def by_vllm(name):
            return server.metric(f"vllm:external_prefix_cache_{name}_total")

        eventually(lambda: server.metric("xferkit_missed_tokens_total", reason="tier_down"))
        assert server.metric("xferkit_missed_tokens_total") == by_vllm("queries") - by_vllm("hits")
        for reason in ("evicted", "damaged", "declined", "tier_down"):
            assert server.metric("xferkit_missed_tokens_total", reason=reason) == whole
