"""The store stays right and stays useful through evictions, sleeps, resets and new weights."""

import threading

import pytest
from vllm import envs
from vllm.config import PoolerConfig, WeightTransferConfig

from tests.vllm.engines import BLOCK, Model, run
from tests.vllm.kv.stores import TOKENS, loaded, paths, skipped
from tests.vllm.servers import prompt
from xferkit import ConfigError

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK


def lose_everything(store):
    for path in paths(store):
        path.unlink()


def generate(engine, tokens=TOKENS):
    """As `LLM.generate` does: no step follows the last token."""
    answer = engine.add(tokens, 1)
    run(engine, until=lambda: answer.reason)


def test_a_prefix_that_the_store_has_lost_is_saved_again_from_vllms_cache(start, store):
    engine, longer = start(store), TOKENS + prompt(4 * BLOCK, seed=1)
    loaded(engine)
    lose_everything(store)
    assert skipped(engine, longer) == WHOLE
    assert loaded(start(store), longer) == 10 * BLOCK


def test_a_request_for_prompt_logprobs_loads_nothing_and_is_saved(start, store):
    engine = start(store)
    assert [loaded(engine, prompt_logprobs=1) for _ in range(2)] == [0, 0]
    assert loaded(engine) == WHOLE


@pytest.mark.parametrize("tp", [1, 2])
def test_sharing_goes_on_after_a_sleep_that_follows_the_last_token(start, store, tp):
    engine, later = start(store, tp=tp, overlap=True), prompt(WHOLE + 1, seed=1)
    generate(engine)
    engine.core.sleep(1)
    engine.core.wake_up()
    run(engine)
    assert (skipped(engine), skipped(engine, later)) == (WHOLE, 0)
    assert loaded(start(store), later) == WHOLE


def test_blocks_that_a_sleep_has_wiped_are_never_saved(start, store):
    engine = start(store)
    loaded(engine)
    generate(
        engine
    )  # It hits vLLM's cache, and leaves those blocks to be offered in the next step.
    lose_everything(store)
    engine.core.sleep(1)
    engine.core.wake_up()
    run(engine)
    assert (paths(store), engine.blocks_in_use) == ([], 0)


def test_vllms_cache_can_be_reset_while_a_save_holds_blocks(start, store, gate):
    engine = start(store)
    gate.clear()
    generate(engine)
    assert engine.blocks_in_use and engine.core.reset_prefix_cache()
    gate.set()
    run(engine)
    assert loaded(engine) == WHOLE


@pytest.mark.parametrize("tp", [1, 2])
def test_keys_follow_the_weights_that_are_resident(start, store, tp):
    engine, other, later = start(store, tp=tp), start(store, tp=tp), prompt(WHOLE + 1, seed=1)
    loaded(engine)
    engine.reload_weights(1)
    assert [loaded(engine), loaded(engine), loaded(engine, later)] == [0, WHOLE, 0]
    assert [loaded(other), loaded(other, later)] == [WHOLE, 0]

    other.reload_weights(1)
    assert loaded(other, later) == WHOLE, "instances with the same new weights share again"
    engine.reload_weights(0)
    assert loaded(engine, later) == WHOLE, "what `other` stored with the first weights"


@pytest.mark.parametrize("tp", [1, 2])
def test_weights_that_change_with_no_reset_get_no_old_kv_from_the_store(start, store, tp):
    loaded(start(store, tp=tp))
    engine = start(store, tp=tp)
    engine.reload_weights(1)
    assert skipped(engine) == 0
    assert loaded(start(store, tp=tp)) == WHOLE


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("pause", [None, "keep", "sleep"])
def test_a_trainers_updates_change_the_keys_of_every_instance_alike(start, memory, tp, pause):
    def change(config):
        config.weight_transfer_config = WeightTransferConfig()

    engines, later = [start(memory, tp=tp, change=change) for _ in range(2)], prompt(WHOLE + 1, 1)
    loaded(engines[0])
    engines[0].forget()
    for engine in engines:
        core = engine.core
        if pause:
            core.sleep(2) if pause == "sleep" else core.pause_scheduler("keep")
        core.collective_rpc("update_weights", args=(1,))
        core.collective_rpc("finish_weight_update")
        core.set_weight_version("step 1")
        core.wake_up() if pause == "sleep" else core.resume_scheduler()
        if not pause:  # Nothing has told the scheduler, so it hears of them from the next step.
            skipped(engine, [5, 6])
    assert [skipped(engines[0]), loaded(engines[0], later), skipped(engines[1], later)] == [
        0,
        0,
        WHOLE,
    ]


def test_a_save_ends_before_a_weight_update_borrows_the_kv_cache(start, store, gate):
    engine = start(store)
    gate.clear()
    generate(engine)
    threading.Timer(0.2, gate.set).start()
    engine.core.collective_rpc("discard", args=(["kv_cache"],))
    run(engine)
    assert loaded(engine) == WHOLE


def test_weights_that_are_written_in_place_are_noticed_at_the_reset(start, store):
    engine = start(store)
    loaded(engine)
    engine.core.model_executor.ranks[0].weights["version"].data.fill_(1)
    assert [loaded(engine), loaded(engine)] == [0, WHOLE]


def test_recurrent_state_in_another_layout_gives_no_hit(start, store, monkeypatch):
    model = Model(layers=("full", "state"))
    loaded(start(store, model))
    assert loaded(start(store, model)) == WHOLE
    monkeypatch.setitem(vars(envs), "VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    assert loaded(start(store, model)) == 0


def test_hits_do_not_need_vllms_own_prefix_cache(start, store):
    def change(config):
        config.cache_config.enable_prefix_caching = False

    engine = start(store, change=change)
    assert [skipped(engine), skipped(engine)] == [0, WHOLE]


def pooling(kind):
    def change(config):
        config.model_config.pooler_config = PoolerConfig(seq_pooling_type=kind)
        config.model_config.pooler_config.tok_pooling_type = "ALL"

    return change


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (pooling("MEAN"), "needs every position"),
        (pooling("CLS"), "needs every position"),
        (lambda c: setattr(c.model_config.hf_text_config, "is_causal", False), "not causal"),
    ],
)
def test_a_model_that_cannot_start_from_a_prefix_is_refused(start, store, change, why):
    with pytest.raises(ConfigError, match=why):
        start(store, change=change)
