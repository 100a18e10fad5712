"""Windows and recurrent state are stored only where a hit is likely to end."""

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import PUSHING, answered, loaded
from tests.vllm.servers import prompt
from xferkit.vllm.internals import VERSION

pytestmark = pytest.mark.vllm

LONG = prompt(30 * BLOCK + 5)
# The blocks that a hit needs of each kind.
PIECES = {"window": 3, "state": 1}


def setting(**values):
    return lambda config: vars(config.cache_config).update(values)


@pytest.mark.parametrize("other", PIECES)
def test_only_the_end_of_a_prompt_is_stored(start, memory, other):
    engine = start(memory, Model(layers=(other, "full")))
    assert [loaded(engine, LONG), loaded(engine, LONG)] == [0, 30 * BLOCK]
    assert engine.counts["saves"] == engine.counts["hits"] == 30 + PIECES[other]


@pytest.mark.parametrize("other", PIECES)
def test_a_prefix_that_two_prompts_share_hits_for_the_third(start, memory, other):
    engine = start(memory, Model(layers=(other, "full")))
    forks = [LONG[: 10 * BLOCK + 3] + prompt(8 * BLOCK, seed) for seed in (1, 2, 3)]
    assert [loaded(engine, tokens) for tokens in forks] == [0, 0, 10 * BLOCK]


@pytest.mark.parametrize("other", PIECES)
def test_a_request_waits_only_for_a_load_that_ends_where_its_own_would(start, memory, gate, other):
    engine = start(memory, Model(layers=(other, "full")))
    forks = [LONG[: 10 * BLOCK] + prompt(4 * BLOCK + 3, seed) for seed in range(1, 7)]
    for tokens in forks[:3]:
        loaded(engine, tokens)
    engine.forget()
    engine.sources.clear()
    gate.clear()
    answers = [engine.add(tokens, 1) for tokens in forks]
    # Three prompts are stored whole, and one load of the shared prefix serves the other three.
    run(engine, until=lambda: engine.sources.total() >= (3 * 14 + 10) * BLOCK)
    gate.set()
    run(engine)
    assert [answer.computed for answer in answers] == [3] * 3 + [4 * BLOCK + 3] * 3
    assert engine.sources.total() == (3 * 14 + 10) * BLOCK


# vLLM 0.36 allows no interval for recurrent state.
@pytest.mark.parametrize("other", [one for one in PIECES if one != "state" or VERSION < (0, 36)])
def test_vllms_retention_interval_adds_places_to_hit(start, memory, other):
    change = setting(prefix_cache_retention_interval=8 * BLOCK)
    engine = start(memory, Model(layers=(other, "full")), batch=8 * BLOCK, change=change)
    loaded(engine, LONG)
    assert engine.counts["saves"] == 30 + 4 * PIECES[other]
    assert loaded(engine, LONG[: 21 * BLOCK]) == 16 * BLOCK


@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "async scheduling"])
@pytest.mark.parametrize("other", PIECES)
def test_the_next_turn_of_a_chat_hits_to_the_end_of_the_answer(start, memory, other, overlap):
    engine, tokens = start(memory, Model(layers=(other, "full")), overlap=overlap), prompt(100)
    turn = tokens + answered(engine, tokens, 194).tokens + prompt(10)
    assert engine.counts["saves"] == 18 + 2 * PIECES[other]
    assert loaded(engine, turn) == 18 * BLOCK


@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "async scheduling"])
@pytest.mark.parametrize("speculation", [None, "eagle"])
def test_a_hit_ends_inside_a_block_with_a_prefix_match_unit(start, memory, speculation, overlap):
    layers = ("state", "draft" if speculation else "full")
    model = Model(layers=layers, block=4 * BLOCK, speculation=speculation)
    engine = start(memory, model, overlap=overlap, change=setting(prefix_match_unit=BLOCK))
    for units in (1, 4, 6, 11):
        tokens = prompt(units * BLOCK + 3, units)
        answered(engine, tokens, 5)
        assert loaded(engine, tokens) == units * BLOCK
        assert loaded(engine, tokens + prompt(5 * BLOCK)) == units * BLOCK


def test_prefill_stores_the_state_that_it_ends_with_inside_a_block(start, memory):
    model, tokens = Model(layers=("state", "full"), block=4 * BLOCK), prompt(6 * BLOCK + 2)
    engine = start(memory, model, batch=4 * BLOCK, change=setting(prefix_match_unit=BLOCK))
    answer = engine.add(tokens, 1)
    run(engine, until=lambda: answer.computed == 6 * BLOCK)
    engine.abort(answer)
    run(engine)
    assert loaded(engine, tokens) == 6 * BLOCK


@pytest.mark.parametrize(("other", "replayed"), [("ring", 0), ("replayed window", 40)])
def test_what_vllm_rebuilds_is_not_stored_and_is_handed_over(start, memory, other, replayed):
    model = Model(layers=(other, "full"))
    producer, consumer = start(memory | PUSHING, model), start(PUSHING, model)
    assert [loaded(producer, LONG) for _ in range(2)] == [0, 30 * BLOCK - replayed]
    assert producer.counts["saves"] == 30

    answered(consumer, LONG[: 29 * BLOCK], 1)  # The window reaches into what decode has.
    first = producer.add(LONG[:-2], 1, {"do_remote_decode": True})
    run(producer, until=lambda: first.reason)
    answers = [(LONG[:-2], consumer.add(LONG[:-2], 3, first.params))]
    # This one is pushed while it is computed.
    tokens, both = prompt(40 * BLOCK + 3, seed=1), {"transfer_id": "at-once"}
    params = first.params | both | {"remote_engine_id": None}
    answers.append((tokens, consumer.add(tokens, 3, params)))
    run(consumer, until=lambda: consumer.blocks_in_use > 40)
    producer.add(tokens, 1, {"do_remote_decode": True, **both})
    run(producer, consumer)
    for tokens, answer in answers:
        assert (answer.tokens, answer.computed) == (continuation(tokens, 3), 3)
