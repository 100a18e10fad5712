"""What a client may ask of the store for one request, and what vLLM is told of its hit."""

import math

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import TOKENS, loaded, paths, skipped
from tests.vllm.servers import kv_config, prompt

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK


@pytest.mark.parametrize("other", ["full", "window", "state"])
def test_a_request_that_opts_out_is_never_stored(start, store, other):
    engine = start(store, Model(layers=(other, "full")))
    for _ in range(2):  # The second time it hits vLLM's own cache.
        engine.add(TOKENS, 3 * BLOCK, {"max_offload_tokens": 0})
        run(engine)
    assert paths(store) == []


@pytest.mark.parametrize("other", ["full", "window"])
@pytest.mark.parametrize("cached", [False, True], ids=["computed", "from vLLM's cache"])
def test_only_the_head_that_a_request_allows_is_stored(start, store, other, cached):
    engine, tokens = start(store, Model(layers=(other, "full"))), prompt(1400)
    if cached:
        skipped(engine, tokens[:1302], params={"max_offload_tokens": 0})
    skipped(engine, tokens, params={"max_offload_tokens": 1300})
    assert loaded(engine, tokens) == (0 if cached and other == "window" else 1296)


def test_a_load_is_limited_past_what_vllm_has(start, store):
    engine = start(store)
    loaded(engine)
    limits = (0, BLOCK - 1, 2 * BLOCK + 3, 1000)
    found = [loaded(engine, params={"max_load_tokens": limit}) for limit in limits]
    assert found == [0, 0, 2 * BLOCK, WHOLE]
    loaded(engine, TOKENS[: BLOCK + 1])
    assert skipped(engine, params={"max_load_tokens": 2 * BLOCK}) == 3 * BLOCK


BAD = [
    *({"max_offload_tokens": bad} for bad in (-1, "0", "none", 0.0, False, True, [0], {})),
    *({"max_load_tokens": bad} for bad in (-1, "all", 1.5)),
    *({"retain": bad} for bad in (-1, "60", True, [60], {}, math.nan)),
    *({"explain": bad} for bad in ("yes", 1, {})),
]


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_wish_that_cannot_be_read_fails_its_request_alone_with_the_cause(start, store, policy):
    config = kv_config(weights_id="w", **store) | {"kv_load_failure_policy": policy}
    engine, other = start(None, kv=config), prompt(5, seed=1)
    beside = engine.add(other, 8)
    answers = [engine.add(TOKENS, 1, params) for params in BAD]
    whole = [engine.add(TOKENS, 1, params) for params in ('{"retain": 0}', [{}], 0, "")]
    whole += [engine.add([5], 1, "x"), engine.add(TOKENS, 1, "x", prompt_logprobs=0)]
    run(engine)
    for params, answer in zip(BAD, answers, strict=True):
        assert f"`$.{next(iter(params))}`" in answer.error.message
    for answer in whole:
        assert "Expected `object`" in answer.error.message
    assert all(one.reason == "error" and not one.computed for one in answers + whole)
    assert beside.tokens == continuation(other, 8)
    assert paths(store) == [] and engine.blocks_in_use == 0
    assert engine.counts["rejections"] == len(answers + whole)


def test_a_limit_may_be_null_or_of_any_size_and_other_fields_are_left_alone(start, store):
    engine = start(store)
    assert loaded(engine, params={"max_offload_tokens": 0, "do_remote_decode": "yes"}) == 0
    assert paths(store) == []
    loaded(engine, params={"max_offload_tokens": 2**64 - 1})
    for limit in (None, 2**64 - 1):
        assert loaded(engine, params={"max_load_tokens": limit}) == WHOLE


def test_vllm_learns_which_kind_of_tier_each_token_came_from(start, store, memory):
    loaded(start(store))
    engine = start(memory | store | {"storage": ["memory", "file"]}, tp=2)
    loaded(engine, TOKENS[: 4 * BLOCK + 1])
    assert engine.sources == {"disk": 4 * BLOCK}
    loaded(engine, TOKENS[: BLOCK + 1])
    engine.sources.clear()
    assert skipped(engine) == WHOLE
    assert engine.sources == {"host": 3 * BLOCK, "disk": 2 * BLOCK}


def test_a_request_that_is_aborted_while_it_loads_again_saves_no_unfilled_block(start, store, gate):
    engine = start(store)
    loaded(engine)
    answer = engine.add(TOKENS, 8)  # It takes its blocks from vLLM's cache.
    run(engine, until=lambda: answer.tokens)
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), 0.0)
    engine.forget()
    gate.clear()
    run(engine, until=lambda: engine.blocks_in_use)
    for path in paths(store):
        path.unlink()
    engine.abort(answer)
    gate.set()
    run(engine)
    assert answer.tokens == continuation(TOKENS, len(answer.tokens)) and paths(store) == []
