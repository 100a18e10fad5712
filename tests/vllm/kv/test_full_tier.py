"""A full `memory` tier holds what the GPU does not, and loses nothing that the GPU lets go."""

import concurrent.futures
import json
import random

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import PUSHING, answered, loaded, paths, skipped
from tests.vllm.servers import prompt
from xferkit.vllm.kv import spares
from xferkit.vllm.kv.lookups import Lookups
from xferkit.vllm.kv.scheduler import Scheduler
from xferkit.vllm.kv.worker import Worker

pytestmark = pytest.mark.vllm

# The tier has room for about 120 blocks and the GPU for 99, so only both hold eight prompts.
GPU, WHOLE = 100, 20 * BLOCK
PROMPTS = [prompt(WHOLE + 1, seed) for seed in range(8)]


@pytest.fixture
def quick_saves(monkeypatch):
    """Each save ends within its step, since what a full tier keeps depends on how far they lag."""
    poll = Worker.poll

    def poll_when_saved(worker):
        saves = [future for job in worker._outbound.values() for future in job.futures]
        assert not concurrent.futures.wait(saves, 30).not_done
        return poll(worker)

    monkeypatch.setattr(Worker, "poll", poll_when_saved)


def fill(engine, **more):
    for seed in range(100, 108):
        skipped(engine, prompt(WHOLE + 1, seed), **more)


def second_round(engine, prompts=PROMPTS, **more):
    fill(engine)
    for tokens in prompts:
        assert skipped(engine, tokens, **more) == 0
    return [skipped(engine, tokens, **more) for tokens in prompts]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_the_gpu_and_the_tier_together_hold_what_neither_could(start, small, tp, overlap):
    small["memory"]["capacity"] = f"{tp}MiB"
    engine = start(small, blocks=GPU, tp=tp, overlap=overlap)
    assert second_round(engine) == [WHOLE] * 8


def test_a_lookup_that_began_on_arrival_goes_on_past_a_head_that_only_the_gpu_has(
    start, small, monkeypatch
):
    monkeypatch.setattr(Lookups, "far", True)
    engine, head = start(small, blocks=GPU), prompt(2 * BLOCK, seed=50)
    prompts = [head + tokens for tokens in PROMPTS]
    fill(engine)
    for tokens in prompts:
        skipped(engine, tokens)
    assert [skipped(engine, tokens) for tokens in prompts] == [WHOLE + 2 * BLOCK] * 8


def test_a_model_with_windows_writes_through(start, small, monkeypatch):
    monkeypatch.setattr(spares.Spares, "add", None)
    second_round(start(small, Model(layers=("window", "full")), blocks=GPU))


def test_spans_are_saved_whole_before_their_first_block_is_reused(start, small, monkeypatch):
    monkeypatch.setattr("xferkit.prefix.spans.SINGLE_TOKENS", 0)
    monkeypatch.setattr("xferkit.prefix.spans.SPAN_TOKENS", 4 * BLOCK)
    small["memory"]["capacity"] = "400KiB"  # A span needs 12 KiB, so about 128 blocks fit.
    assert second_round(start(small, blocks=GPU)) == [WHOLE] * 8


@pytest.mark.usefixtures("quick_saves")
def test_a_prompt_that_takes_the_whole_gpu_waits_until_that_is_saved(start, small, monkeypatch):
    monkeypatch.setattr("xferkit.prefix.spans.SINGLE_TOKENS", GPU * BLOCK)
    engine = start(small, blocks=GPU, batch=4 * BLOCK)
    fill(engine)
    long, others = prompt(90 * BLOCK + 1, 50), PROMPTS[:1]
    for tokens in (*others, long):
        assert skipped(engine, tokens) == 0
    assert [skipped(engine, tokens) for tokens in (*others, long)] == [WHOLE, 90 * BLOCK]


def test_requests_that_arrive_together_lose_nothing_and_keep_their_order(start, small, monkeypatch):
    for patience in ("_WAIT", "_WORK"):  # A request whose lookup is late is overtaken.
        monkeypatch.setattr(f"xferkit.vllm.kv.lookups.{patience}", 10)
    engine = start(small, blocks=GPU, overlap=True)
    fill(engine)
    for computed in (WHOLE + 1, 1):
        answers = [engine.add(tokens, 1) for tokens in PROMPTS[:7]]
        run(engine, until=lambda answers=answers: any(one.reason for one in answers))
        assert computed == 1 or answers[0].reason
        run(engine)
        assert [one.computed for one in answers] == [computed] * 7


def test_saving_again_leaves_vllms_order_of_eviction_as_it_was(start, small):
    def cached(engine):
        fill(engine)
        for tokens in PROMPTS:
            skipped(engine, tokens)
        queue = engine.scheduler.kv_cache_manager.block_pool.free_block_queue
        return [one.block_hash for one in queue.get_all_free_blocks() if one.block_hash]

    engine, unsaved = start(small, blocks=GPU), start({"storage": []} | PUSHING, blocks=GPU)
    assert cached(engine) == cached(unsaved)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_request_that_ends_under_its_save_leaves_vllm_its_head_longest(
    start, small, gate, is_full
):
    engine = start(small, blocks=GPU)
    if is_full:
        fill(engine)
        engine.forget()
    answer = engine.add(PROMPTS[0], BLOCK)
    run(engine, until=lambda: len(answer.tokens) == BLOCK - 1)
    gate.clear()
    run(engine, until=lambda: answer.reason)
    gate.set()
    run(engine)
    queue = engine.scheduler.kv_cache_manager.block_pool.free_block_queue
    ends = [one.block_hash_num_tokens for one in queue.get_all_free_blocks() if one.block_hash]
    assert ends == list(range(WHOLE + BLOCK, 0, -BLOCK))


def test_stuck_storage_stops_no_running_request_and_no_new_one_for_long(
    start, small, gate, monkeypatch
):
    monkeypatch.setattr(spares, "_LONGEST_WAIT", 0.2)
    engine = start(small, blocks=GPU)
    fill(engine)
    running = engine.add(PROMPTS[0], 10)
    run(engine, until=lambda: running.tokens)
    gate.clear()
    waiting = engine.add(PROMPTS[1], 1)
    run(engine, until=lambda: running.reason and waiting.reason)
    gate.set()
    run(engine)
    assert running.tokens == continuation(PROMPTS[0], 10) and engine.blocks_in_use == 0
    assert loaded(engine, PROMPTS[1]) == WHOLE


@pytest.mark.parametrize("end", ["shutdown", "reset", "sleep"])
def test_what_only_the_gpu_holds_is_saved_before_it_is_lost(start, small, end):
    engine = start(small, blocks=GPU)
    second_round(engine)
    if end == "shutdown":
        engine.core.shutdown()
        engine = start(small, blocks=GPU)
    elif end == "reset":
        engine.forget()
    else:
        engine.core.sleep(1)
        engine.core.wake_up()
    assert [skipped(engine, tokens) for tokens in PROMPTS[:2:-1]] == [WHOLE] * 5


def test_a_tier_that_is_smaller_than_the_gpu_keeps_the_latest_prompt_at_a_reset(start, small):
    engine = start(small, blocks=4 * GPU)
    second_round(engine)
    skipped(engine, latest := prompt(WHOLE + 1, seed=50))
    assert loaded(engine, latest) == WHOLE


def test_a_shutdown_saves_nothing_of_a_step_that_never_ran(start, small):
    engine = start(small, blocks=GPU)
    fill(engine)
    engine.add(PROMPTS[0][: 4 * BLOCK + 1], 1)
    assert engine.scheduler.schedule().num_scheduled_tokens
    engine.close()
    assert skipped(start(small, blocks=GPU), PROMPTS[0]) == 0


def test_kv_of_earlier_weights_is_never_saved_under_later_keys(start, small):
    engine = start(small, blocks=GPU)
    second_round(engine)
    engine.reload_weights(1)
    engine.forget()
    assert [skipped(engine, tokens) for tokens in PROMPTS[::-1]] == [0] * 8


def test_a_request_that_opts_out_is_not_stored_when_its_blocks_are_reused(start, small):
    engine = start(small, blocks=GPU)
    fill(engine)
    for _ in range(2):
        skipped(engine, PROMPTS[0], params={"max_offload_tokens": 5 * BLOCK})
    for tokens in PROMPTS[1:6]:
        skipped(engine, tokens)
    assert skipped(engine, PROMPTS[0]) == 5 * BLOCK


def test_a_purged_tenant_does_not_come_back_from_the_gpu(start, small, cli):
    engine = start(small, blocks=GPU)
    fill(engine)
    skipped(engine, PROMPTS[0], cache_salt="a")
    assert cli("cache", "purge", "--config", json.dumps(small), "--salt=a")[0] == 0
    assert loaded(engine, PROMPTS[0], cache_salt="a") == 0


def test_a_slower_tier_gets_everything(start, small, store):
    engine = start(small | store | {"storage": ["memory", "file"]}, blocks=GPU)
    assert second_round(engine) == [WHOLE] * 8
    engine.close()
    assert len(paths(store)) == 16 * 20


def test_an_engine_that_is_joined_by_another_saves_what_only_its_gpu_holds(start, small):
    first = start(small, blocks=GPU)
    second_round(first)
    second = start(small, blocks=GPU)
    skipped(second, prompt(BLOCK + 1, seed=50))
    for _ in range(30):  # It saves a few blocks at a time, and only while it takes steps.
        answered(first, [1, 2], 2)
    assert skipped(second, PROMPTS[-1]) == WHOLE


def test_engines_that_share_a_tier_compute_what_they_would_with_write_through(
    start, small, monkeypatch
):
    def computed(name):
        config = small | {"memory": small["memory"] | {"name": name}}
        engines, chance = [start(config, blocks=GPU) for _ in range(2)], random.Random(0)
        skipped(engines[1], PROMPTS[7])
        fill(engines[0])
        return sum(
            answered(chance.choice(engines), chance.choice(PROMPTS[:6]), 1).computed
            for _ in range(40)
        )

    shared = computed("one")
    monkeypatch.setattr(Scheduler, "_can_spare", lambda _: False)
    assert shared <= computed("other") < 12 * WHOLE
