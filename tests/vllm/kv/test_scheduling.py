"""Every request gets its turn promptly, and ends, whatever happens to its load."""

import time

import pytest
from vllm.v1.request import RequestStatus

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import TOKENS, damage, loaded, paths, skipped
from tests.vllm.servers import kv_config, prompt
from xferkit import RecordDirectory
from xferkit.vllm.kv import lookups, saves, speeds
from xferkit_plugins.file import FileStorage

pytestmark = pytest.mark.vllm


def test_requests_that_share_a_stored_prefix_load_it_once(start, store):
    shared = prompt(20 * BLOCK)
    loaded(start(store), [*shared, 1])
    engine, peak = start(store), 0
    answers = [engine.add(shared + prompt(5, seed), 1) for seed in range(1, 9)]
    while not engine.idle:
        engine.step()
        peak = max(peak, engine.blocks_in_use)
    assert [answer.computed for answer in answers] == [5] * 8
    assert engine.counts["hits"] == 20 and peak <= 20 + 8


def test_a_hit_refills_a_slower_tier_but_not_each_hit_of_a_burst(start, store, memory, monkeypatch):
    monkeypatch.setattr(saves, "_REFILL_EVERY", 1000)
    engine = start(store | memory | {"storage": ["memory", "file"], "helpers": False})
    loaded(engine)
    for refilled in (6, 0):
        for path in paths(store):
            path.unlink()
        assert loaded(engine) == 6 * BLOCK
        assert len(paths(store)) == refilled


def test_a_prompt_that_is_whole_in_memory_is_not_looked_for_in_a_slower_tier(
    start, store, memory, monkeypatch
):
    asked, real = [], RecordDirectory.contains
    monkeypatch.setattr(RecordDirectory, "contains", lambda *a: asked.append(a) or real(*a))
    monkeypatch.setattr(saves.Saves, "_may_refill", lambda _: False)
    engine = start(store | memory | {"storage": ["memory", "file"], "helpers": False}, tp=2)
    loaded(engine)
    asked.clear()
    assert loaded(engine) == 6 * BLOCK and not asked
    assert loaded(engine, prompt(3 * BLOCK, seed=1)) == 0 and asked


@pytest.mark.parametrize("tier", ["memory", "file"])
def test_a_miss_is_scheduled_in_its_first_step(start, tmp_path, monkeypatch, tier):
    monkeypatch.setattr(lookups, "_WAIT", 30)  # However busy this machine is, storage is near.
    monkeypatch.setattr(lookups, "_WORK", 30)
    options = {"memory": {"directory": str(tmp_path)}, "file": {"path": str(tmp_path)}}[tier]
    engine = start({"storage": tier, tier: options | {"capacity": "16MiB"}})
    answer = engine.add(TOKENS, 1)
    engine.step()
    assert answer.computed == len(TOKENS)


def test_a_lookup_that_runs_out_of_time_still_lets_its_request_be_saved(start, store, monkeypatch):
    real = RecordDirectory.contains
    with monkeypatch.context() as patch:
        patch.setattr(RecordDirectory, "contains", lambda *a: time.sleep(0.5) or real(*a))
        engine = start(store | {"helpers": False})
        engine.scheduler.connector._half._lookups._timeout = 0.05
        assert loaded(engine) == 0
    assert loaded(start(store)) == 6 * BLOCK


@pytest.mark.parametrize("decline", [True, False])
def test_a_tier_that_is_slower_than_computing_is_left_alone(
    start, store, monkeypatch, caplog, decline
):
    engine = start(store | {"helpers": False, "decline_slow_loads": decline})
    loaded(engine)
    engine.scheduler.connector._half._speeds._steps.append(speeds._Sample(10**6, 1))
    real = FileStorage.read
    monkeypatch.setattr(FileStorage, "read", lambda *a: time.sleep(0.3) or real(*a))
    assert [loaded(engine) for _ in range(3)] == [6 * BLOCK, 6 * BLOCK, 0 if decline else 6 * BLOCK]
    assert engine.counts["declined_loads"] == decline
    assert ('storage "file" would take' in caplog.text) == decline


def test_a_declined_tier_is_measured_again_and_used_once_it_has_recovered(monkeypatch):
    measured = speeds.Speeds()
    measured.step_began(10**6)
    measured.step_ended()
    for _ in range(3):
        measured.loaded("disk", 1000, 5.0)
    monkeypatch.setattr(speeds, "_RETRY_EVERY", -1)
    assert [measured.worth_loading("disk", 1000) for _ in range(3)] == [False, True, False]
    measured.loaded("disk", 1000, 0.01)
    assert all(measured.worth_loading("disk", 1000) for _ in range(3))


def test_a_failed_load_does_not_hold_up_a_more_urgent_request(start, store):
    def by_priority(config):
        config.scheduler_config.policy = "priority"

    first, second, writer = prompt(600, 1), prompt(600, 2), start(store, blocks=60)
    loaded(writer, first)
    for path in paths(store):
        damage(path)
    loaded(writer, second)
    engine = start(store, blocks=60, change=by_priority)
    failing = engine.add(first, 1, priority=5)
    request = engine.scheduler.requests[failing.name]
    run(engine, until=lambda: request.status is RequestStatus.WAITING_FOR_REMOTE_KVS)
    urgent = engine.add(second, 1, priority=0)
    run(engine)
    assert (failing.tokens, urgent.tokens) == (continuation(first, 1), continuation(second, 1))
    assert engine.blocks_in_use == 0


PUSHING = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}


def test_a_bad_hand_off_fails_any_kind_of_request_with_the_cause(start):
    engine = start({}, kv=kv_config("kv_consumer", weights_id="w", **PUSHING))
    bad = {"do_remote_prefill": True}
    answers = [engine.add(TOKENS, 1, bad), engine.add([5], 1, bad)]
    answers.append(engine.add(TOKENS, 1, bad, prompt_logprobs=0))
    twice_bad = engine.add(TOKENS, 1, bad | {"retain": -1})
    run(engine)
    assert all("transfer_id is missing" in one.error.message for one in answers)
    assert "retain" in twice_bad.error.message
    assert not any(one.computed for one in [*answers, twice_bad])
    assert (engine.counts["rejections"], engine.blocks_in_use) == (4, 0)


@pytest.mark.parametrize("more", [{}, {"retain": -1}])
def test_the_notice_that_vllm_sends_after_a_refusal_is_not_refused_again(start, more):
    engine = start({}, kv=kv_config("kv_consumer", weights_id="w", **PUSHING))
    bad = {"do_remote_prefill": True, **more}
    engine.add(TOKENS, 1, bad)
    engine.add([0], 1, bad, abort_immediately=True)
    run(engine)
    assert engine.counts["rejections"] == 1


def test_a_bad_hand_off_is_computed_when_vllm_recomputes_failed_loads(start):
    config = kv_config("kv_consumer", weights_id="w", **PUSHING)
    engine = start({}, kv=config | {"kv_load_failure_policy": "recompute"})
    answer = engine.add(TOKENS, 1, {"do_remote_prefill": True})
    run(engine)
    assert (answer.tokens, engine.counts["rejections"]) == (continuation(TOKENS, 1), 1)


def test_a_failed_load_leaves_no_unfilled_state_in_vllms_cache(start, store):
    def keep_every_state(config):
        config.cache_config.prefix_cache_retention_interval = None

    engine = start(store, Model(layers=("full", "state")), change=keep_every_state)
    scheduler, tokens = engine.scheduler, prompt(40)
    answer = engine.add(tokens, 120)
    run(engine, until=lambda: len(answer.tokens) >= 70)
    scheduler.set_pause_state(type(scheduler.pause_state).PAUSED_ALL)
    run(engine, until=lambda: not scheduler.connector.has_pending_push_work())
    scheduler._preempt_request(scheduler.running.pop(), 0.0)
    engine.forget()
    for path in paths(store):
        damage(path)
    scheduler.set_pause_state(type(scheduler.pause_state).UNPAUSED)
    run(engine)
    assert engine.counts["recomputes"] == 1
    for length in range(50, 160, BLOCK):
        skipped(engine, (tokens + answer.tokens)[:length])


def test_an_abort_does_not_wait_for_a_load_that_is_stuck(start, store, gate):
    engine = start(store)
    loaded(engine)
    engine.forget()
    gate.clear()
    stuck = engine.add(TOKENS)
    run(engine, until=lambda: engine.blocks_in_use)
    engine.abort(stuck)
    other = engine.add(prompt(10, seed=1), 20)
    run(engine, until=lambda: other.reason)
    assert other.tokens == continuation(prompt(10, seed=1), 20) and not gate.is_set()
