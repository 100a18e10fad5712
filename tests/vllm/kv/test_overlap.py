"""A request may run under its load, and nothing comes of the bytes that turn out to be wrong."""

import math
import threading

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockStored
from vllm.v1.request import RequestStatus

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import PUSHING, TOKENS, damage, loaded, paths, skipped
from tests.vllm.servers import kv_config, prompt
from xferkit import LayeredLoad
from xferkit.vllm.kv import lookups
from xferkit.vllm.kv.speeds import Speeds
from xferkit.vllm.kv.worker import Worker

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK
TURN = TOKENS + prompt(3 * BLOCK, seed=1)
OTHER = prompt(10, seed=2)
in_both_loops = pytest.mark.parametrize("overlap", [False, True])


@pytest.fixture(autouse=True)
def near_storage(monkeypatch):
    """However busy this machine is, a lookup ends within its step."""
    monkeypatch.setattr(lookups, "_WAIT", 30)
    monkeypatch.setattr(lookups, "_WORK", 30)


@pytest.fixture
def pretend(monkeypatch):
    """Sets how long every load, and the prefill of one token, are thought to take."""

    def pretend(load, token):
        monkeypatch.setattr(Speeds, "load_seconds", lambda *_: load)
        monkeypatch.setattr(Speeds, "seconds_a_token", token)
        monkeypatch.setattr(Speeds, "worth_loading", lambda *_: True)

    return pretend


@pytest.fixture
def stored(start, store, pretend):
    """A store that holds `TOKENS`, and whose loads fit under any prefill."""
    loaded(start(store))
    pretend(load=0.0, token=1.0)
    return store


def decoding(engine, count=60):
    answer = engine.add(OTHER, count)
    run(engine, until=lambda: answer.tokens)
    return answer


def is_right(answer, tokens, count):
    return answer.tokens == continuation(tokens, count)


@pytest.mark.parametrize("tokens", [TURN, TOKENS[: WHOLE + 1]], ids=["turn", "wholly stored"])
def test_a_request_that_is_alone_loads_from_memory_within_its_first_step(start, memory, tokens):
    engine = start(memory)
    loaded(engine)
    engine.forget()
    answer = engine.add(tokens, 1)
    engine.step()
    assert is_right(answer, tokens, 1) and answer.computed == len(tokens) - WHOLE
    run(engine)
    assert loaded(engine, [*tokens, 7]) == len(tokens) // BLOCK * BLOCK


@pytest.mark.parametrize(
    ("tokens", "waits"), [(TURN, [0, 1, 2, 2]), (TOKENS[: WHOLE + 1], [0])], ids=["turn", "graph"]
)
def test_a_step_waits_by_layer_only_where_vllm_calls_the_hooks(
    start, memory, monkeypatch, tokens, waits
):
    engine, seen, real = start(memory, Model(layers=("full",) * 3)), [], LayeredLoad.wait_for_layer
    loaded(engine)
    monkeypatch.setattr(LayeredLoad, "wait_for_layer", lambda *a: seen.append(a[1]) or real(*a))
    assert loaded(engine, tokens) == WHOLE and seen == waits


@in_both_loops
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(("count", "batch"), [(1, 256), (20, 256), (3, BLOCK)])
def test_a_load_that_fails_under_its_step_is_computed_and_saved(
    start, store, pretend, overlap, tp, count, batch
):
    engine = start(store, tp=tp, overlap=overlap, batch=batch)
    loaded(engine)
    engine.forget()
    pretend(load=0.0, token=1.0)
    damage(paths(store)[3])  # Of one rank alone.
    beside = decoding(engine)
    answer = engine.add(TURN, count)
    stats = engine.scheduler.requests[answer.name].prefill_stats
    run(engine)
    assert answer.misread and is_right(answer, TURN, count) and is_right(beside, OTHER, 60)
    assert (engine.counts["recomputes"], engine.blocks_in_use) == (1, 0)
    assert 0 < stats.num_cached_tokens == WHOLE - engine.counts["lost_tokens"]
    # The ranks check each byte, first of vLLM's cache and then of the store.
    assert skipped(engine, TURN) == loaded(start(store, tp=tp), TURN) == 9 * BLOCK


@in_both_loops
def test_no_other_request_shares_unchecked_blocks(start, stored, overlap):
    engine = start(stored, overlap=overlap)
    damage(paths(stored)[2])
    # The last two do not ask the store, and would take whatever vLLM's cache has.
    limits = (None, None, {"max_load_tokens": 0}, {"max_load_tokens": 0})
    answers = [engine.add(TURN, 3, params) for params in limits]
    run(engine)
    assert answers[0].misread and all(is_right(answer, TURN, 3) for answer in answers)


def test_requests_that_wait_for_anothers_load_then_share_its_blocks(start, stored):
    engine = start(stored, overlap=True)
    first, second = engine.add(TURN, 1), engine.add([*TURN, 7], 1)
    run(engine)
    assert first.overlapped and second.computed == 6 and engine.counts["hits"] == 6


def test_vllm_announces_no_block_that_came_from_a_failed_load(start, stored):
    def change(config):
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

    engine, events = start(stored, change=change), []
    engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
    damage(paths(stored)[2])
    answer = engine.add(TURN, 1)
    engine.step()
    announced = [one for one in events if isinstance(one, BlockStored) and one.medium == "GPU"]
    assert answer.misread and sum(len(one.block_hashes) for one in announced) == 2


@pytest.mark.parametrize("role", ["kv_both", "kv_producer"])
@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("event", ["abort", "preemption", "sleep"])
def test_an_unchecked_request_may_meet_anything(start, stored, event, damaged, role):
    engine = start({}, kv=kv_config(role, weights_id="w", **stored), overlap=True)
    if damaged:
        damage(paths(stored)[2])
    answer, scheduler = engine.add(TURN, 3), engine.scheduler
    engine.step()
    assert answer.overlapped and answer.misread == damaged and engine.core.batch_queue
    if event == "abort":
        engine.abort(answer)
    else:
        scheduler._preempt_request(scheduler.running.pop(), 0.0)
    if event == "sleep":
        engine.core.collective_rpc("sleep", args=(1,))
        engine.core.collective_rpc("wake_up", args=(None,))
        scheduler.set_pause_state(type(scheduler.pause_state).PAUSED_ALL)
        run(engine, until=scheduler.reset_prefix_cache)
        scheduler.set_pause_state(type(scheduler.pause_state).UNPAUSED)
    run(engine)
    assert is_right(answer, TURN, 0 if event == "abort" else 3) and engine.blocks_in_use == 0
    skipped(engine, TURN)
    assert loaded(engine, TURN) == 9 * BLOCK


@in_both_loops
def test_others_do_not_wait_for_a_load_that_does_not_fit(start, stored, pretend, gate, overlap):
    pretend(load=100.0, token=1.0)
    engine = start(stored, overlap=overlap)
    beside = decoding(engine, 12)
    gate.clear()
    answer = engine.add(TURN, 1)
    run(engine, until=lambda: beside.reason)
    assert is_right(beside, OTHER, 12) and not answer.computed
    gate.set()
    run(engine)
    assert is_right(answer, TURN, 1) and answer.computed == len(TURN) - WHOLE


@pytest.fixture
def half_landed(stored, pretend, gate, monkeypatch):
    """Loads run in the background, say that their first layer has landed, and stay at the gate."""
    pretend(load=math.inf, token=1.0)
    monkeypatch.setattr(LayeredLoad, "layers_loaded", 1)
    gate.clear()
    return stored


def until_released(engine, answer):
    request = engine.scheduler.requests[answer.name]
    run(engine, until=lambda: request.status is RequestStatus.WAITING_FOR_REMOTE_KVS)
    run(engine, until=lambda: answer.name in engine.scheduler.finished_recving_kv_req_ids)


@in_both_loops
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_a_request_starts_when_the_rest_of_its_load_fits(
    start, half_landed, gate, overlap, tp, fails
):
    engine = start(half_landed, tp=tp, overlap=overlap)
    answer = engine.add(TURN, 3)
    until_released(engine, answer)
    if fails:
        for rank in engine.core.model_executor.ranks[-1:]:
            rank.connector._half._inbound[answer.name].futures[0].abandon()
    threading.Timer(0.1, gate.set).start()
    run(engine)
    assert answer.overlapped and is_right(answer, TURN, 3)
    assert (engine.counts["recomputes"], engine.blocks_in_use) == (fails, 0)
    assert loaded(start(half_landed), TURN) == 9 * BLOCK


def test_a_request_does_not_start_while_the_rest_would_outlast_its_prefill(
    start, half_landed, pretend, monkeypatch
):
    pretend(load=math.inf, token=0.01)
    monkeypatch.setattr(Worker, "_turn_began", lambda _, progress: progress.began - 10)
    engine = start(half_landed)
    beside, answer = decoding(engine, 12), engine.add(TURN, 1)
    run(engine, until=lambda: beside.reason)
    assert engine.blocks_in_use and not answer.computed


def test_the_blocks_of_a_request_that_is_aborted_after_its_release_outlast_its_load(
    start, half_landed, gate
):
    engine = start(half_landed)
    answer = engine.add(TURN, 3)
    until_released(engine, answer)
    engine.abort(answer)
    assert engine.blocks_in_use == 6
    gate.set()
    run(engine)
    assert engine.blocks_in_use == 0 and skipped(engine, TURN) == WHOLE


@in_both_loops
def test_a_load_that_is_stuck_under_its_step_gives_no_token(
    start, stored, gate, monkeypatch, overlap
):
    monkeypatch.setattr(LayeredLoad, "wait_for_layer", lambda *_: None)  # As a stream's wait does.
    engine = start(stored | {"timeout": 0.5}, overlap=overlap)
    beside = decoding(engine, 12)
    gate.clear()
    answer = engine.add(TURN, 1)
    run(engine, until=lambda: beside.reason)
    assert answer.misread and not answer.tokens and is_right(beside, OTHER, 12)
    gate.set()
    run(engine)
    assert is_right(answer, TURN, 1) and engine.blocks_in_use == 0


def test_a_layer_that_calls_no_hook_costs_one_load_and_no_more(start, stored, gate, caplog):
    engine = start(stored)
    engine.core.model_executor.ranks[0].silent_layers.add("layers.0.attn")
    gate.clear()
    threading.Timer(0.5, gate.set).start()
    assert loaded(engine) == 0 and engine.counts["recomputes"] == 1
    assert loaded(engine) == WHOLE
    assert caplog.text.count("layers.0.attn did not wait for its KV") == 1


@pytest.mark.parametrize("damaged", [False, True])
def test_a_drafters_layers_are_waited_for_too(start, store, pretend, damaged):
    engine = start(store, Model(layers=("full", "draft"), speculation="eagle"))
    loaded(engine)
    engine.forget()
    pretend(load=0.0, token=1.0)
    if damaged:
        damage(paths(store)[2])
    answer = engine.add(TURN, 20)
    run(engine)
    assert answer.overlapped and answer.misread == damaged and is_right(answer, TURN, 20)
    assert engine.counts["recomputes"] == damaged and loaded(engine, TURN) == 9 * BLOCK


def test_a_load_with_no_block_to_spare_for_its_span_is_computed(start, store, pretend, monkeypatch):
    monkeypatch.setattr("xferkit.prefix.spans.SINGLE_TOKENS", 0)
    monkeypatch.setattr("xferkit.prefix.spans.SPAN_TOKENS", 8 * BLOCK)
    tokens = prompt(8 * BLOCK)
    loaded(start(store, tp=2), [*tokens, 7])
    pretend(load=0.0, token=1.0)
    engine = start(store, tp=2, blocks=12)
    pool = engine.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(3)
    answer = engine.add(tokens, 1)
    run(engine)
    assert answer.misread and is_right(answer, tokens, 1) and engine.blocks_in_use == len(taken)


@pytest.mark.parametrize("case", ["setting", "groups", "stages", "connectors", "hand-off"])
def test_it_loads_first_where_overlap_is_not_safe(start, store, pretend, case):
    ours = kv_config(weights_id="w", **store)
    several = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [ours]},
    }
    engine = {
        "setting": lambda: start(store | {"overlap_loads": False}),
        "groups": lambda: start(store, Model(layers=("full", "window"))),
        "stages": lambda: start(store, pp=2),
        "connectors": lambda: start({}, kv=ours | several),
        "hand-off": lambda: start(store | PUSHING | {"storage": "file"}),
    }[case]()
    engine.counts.update = lambda _: None
    loaded(engine)
    engine.forget()
    pretend(load=0.0, token=1.0)
    answer = engine.add(TURN, 1, {"do_remote_decode": True} if case == "hand-off" else None)
    request = engine.scheduler.requests[answer.name]
    run(engine, until=lambda: request.status is not RequestStatus.WAITING)
    assert request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
    run(engine, until=lambda: answer.reason)
    assert is_right(answer, TURN, 1) and not answer.overlapped
    assert answer.computed == len(TURN) - WHOLE
