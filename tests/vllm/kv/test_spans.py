"""Long prompts of small blocks, which are stored 256 tokens to a value."""

import pytest

from tests.vllm.engines import BLOCK, continuation, run
from tests.vllm.kv.stores import answered, damage, loaded, records, skipped
from tests.vllm.servers import prompt
from xferkit import Connector
from xferkit.prefix import spans
from xferkit.vllm.kv.lookups import Lookups

pytestmark = pytest.mark.vllm

HEAD, SPAN = 1024, 256
LONG = prompt(HEAD + 2 * SPAN + 3 * BLOCK + 5)
WHOLE = len(LONG) - 5


@pytest.fixture
def engine(start, store):
    engine = start(store)
    assert loaded(engine, LONG) == 0
    return engine


def span_records(store):
    return [path for key, path in records(store).items() if "/span16" in key]


def test_the_head_and_the_tail_are_single_blocks_and_the_rest_is_spans(engine, store):
    assert (len(records(store)), len(span_records(store))) == (HEAD // BLOCK + 2 + 3, 2)
    assert loaded(engine, LONG) == WHOLE


def test_a_prompt_that_parts_inside_a_span_hits_up_to_that_span(engine):
    assert loaded(engine, LONG[: HEAD + SPAN + 100] + prompt(300, seed=1)) == HEAD + SPAN


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_spans_hit_under_any_tp_size(start, store, tp):
    loaded(start(store, tp=2), LONG)
    assert loaded(start(store, tp=tp), LONG) == WHOLE


def test_the_load_of_a_span_leaves_alone_the_blocks_that_vllm_already_has(engine):
    engine.forget()
    first = engine.add(LONG[: HEAD + 3 * BLOCK + 1], 1)
    run(engine)
    ranks = engine.core.model_executor
    shared = ranks.tables[first.name][0][HEAD // BLOCK + 1]
    ranks.ranks[0].caches["layers.0.attn"][shared] ^= 1  # A load would put it right again.
    with pytest.raises(AssertionError, match="wrong KV"):
        skipped(engine, LONG)


def test_a_local_hit_that_ends_inside_a_span_loads_the_rest_of_it(engine):
    loaded(engine, LONG[: HEAD + 3 * BLOCK + 1])
    assert skipped(engine, LONG) == WHOLE


def test_a_prompt_that_ends_with_a_span_computes_only_its_last_block(engine):
    assert loaded(engine, LONG[: HEAD + SPAN]) == HEAD + SPAN - BLOCK


def test_a_conversation_that_grows_past_its_single_blocks_hits_whole(start, store):
    engine, history = start(store), prompt(HEAD + 100)
    for turn in range(4):
        engine.forget()
        answer = engine.add(history, 60)
        run(engine)
        assert answer.tokens == continuation(history, 60)
        history = history + answer.tokens
        assert loaded(engine, history) == (len(history) - 1) // BLOCK * BLOCK
        history += prompt(200, seed=turn + 1)


def test_a_conversation_that_hits_vllms_cache_is_stored_once(start, store):
    engine, history = start(store), prompt(HEAD + 100)
    for turn, length in enumerate([140, 2 * SPAN, 140, 140, 140]):
        if turn == 3:
            engine.forget()  # The last turn takes over blocks that were loaded.
        history = history + prompt(length, seed=turn + 1)
        history += answered(engine, history, 20).tokens
    blocks, in_spans = (len(history) - 1) // BLOCK, len(span_records(store))
    assert in_spans and len(records(store)) + in_spans * (SPAN // BLOCK - 1) == blocks

    for path in records(store).values():
        path.unlink()
    assert skipped(engine, history) == loaded(engine, history) == blocks * BLOCK


@pytest.mark.parametrize("tp", [1, 2])
def test_a_conversation_takes_no_more_rounds_of_lookups_as_it_grows(start, store, monkeypatch, tp):
    rounds, locate = [], Connector.locate

    def noting(connector, keys, fallbacks):
        rounds.append(keys)
        return locate(connector, keys, fallbacks)

    monkeypatch.setattr(Connector, "locate", noting)
    monkeypatch.setattr(Lookups, "first_round", 512)  # As for a far tier.
    engine, history = start(store, tp=tp, blocks=260), prompt(HEAD + 300)
    stored = 0
    for turn in range(5):
        engine.forget()
        rounds.clear()
        answer = answered(engine, history, 40)
        assert len(history) + 39 - answer.computed == stored
        assert 1 <= len([keys for keys in rounds if keys]) <= 3
        stored = (len(history) + 39) // BLOCK * BLOCK
        history = history + answer.tokens + prompt(2 * SPAN, seed=turn + 1)


@pytest.mark.parametrize("largest", [0, 1 << 30], ids=["in spans", "in single blocks"])
def test_an_instance_finds_the_form_that_another_one_chose(start, store, monkeypatch, largest):
    monkeypatch.setattr(spans, "MAX_SMALL_BLOCK_BYTES", (1 << 30) - largest)
    loaded(start(store), LONG)
    assert bool(span_records(store)) == (largest == 0)
    monkeypatch.setattr(spans, "MAX_SMALL_BLOCK_BYTES", largest)
    reader = start(store)
    assert loaded(reader, LONG) == WHOLE and not reader.counts["saves"]


def test_a_damaged_span_costs_its_tokens_and_those_behind_it_once(engine, store):
    damage(span_records(store)[1])
    assert [loaded(engine, LONG) for _ in range(2)] == [HEAD + SPAN, WHOLE]


def test_single_blocks_that_a_span_also_holds_are_not_loaded(engine, store):
    span_records(store)[0].unlink()
    loaded(engine, LONG[: HEAD + SPAN - BLOCK + 1])
    loaded(engine, LONG)  # The first span is now stored as single blocks.
    before = records(store)
    loaded(engine, LONG[: HEAD + SPAN + BLOCK + 1])
    (inside_second_span,) = (path for key, path in records(store).items() if key not in before)
    damage(inside_second_span)
    assert loaded(engine, LONG) == WHOLE
