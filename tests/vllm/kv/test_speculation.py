"""A drafter's KV travels with the model's, under keys that cover all that it depends on."""

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.kv.stores import PUSHING, TOKENS, answered, loaded
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

EAGLE = Model(layers=("full", "draft"), speculation="eagle")
MODELS = {
    "EAGLE": EAGLE,
    "a draft model": Model(speculation="draft_model"),
    "EAGLE with windows": Model(layers=("window", "window", "full", "draft"), speculation="eagle"),
    "EAGLE with state": Model(layers=("state", "state", "full", "draft"), speculation="eagle"),
    "n-gram with state": Model(layers=("state", "full"), speculation="ngram"),
}


@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "async scheduling"])
@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_and_its_answer_hit_as_far_as_in_vllms_own_cache(start, memory, name, overlap):
    stored, own = (start(config, MODELS[name], overlap=overlap) for config in (memory, PUSHING))
    for seed in range(BLOCK // 2):
        tokens = prompt(3 * BLOCK - 2 + seed, seed)
        turn = tokens + continuation(tokens, 2 * BLOCK + seed) + prompt(5)
        for engine in (stored, own):
            answered(engine, tokens, 2 * BLOCK + seed)
        for asked in (tokens, turn):
            assert loaded(stored, asked) >= len(asked) - answered(own, asked, 1).computed > 0


def test_a_block_is_not_loaded_if_another_token_follows_it(start, memory):
    engine = start(memory, EAGLE)
    loaded(engine)
    assert loaded(engine, TOKENS[: 3 * BLOCK + 1]) == 3 * BLOCK
    assert loaded(engine, [*TOKENS[: 3 * BLOCK], 7]) == 2 * BLOCK


def test_spans_cover_the_token_that_follows_them(start, memory):
    engine, tokens = start(memory, EAGLE, blocks=250), prompt(1537)
    loaded(engine, tokens)
    assert [loaded(engine, tokens), loaded(engine, [*tokens[:-1], 7])] == [1536, 1280]


def test_another_draft_model_gives_no_hit(start, memory, tmp_path):
    def drafter(weights, **changes):
        def change(config):
            draft = config.speculative_config.draft_model_config
            draft.model = str(tmp_path)
            vars(draft.hf_config).update(changes)

        (tmp_path / "model.safetensors").write_bytes(weights)
        return start(memory, EAGLE, change=change)

    loaded(drafter(b"first"))
    assert [loaded(drafter(b"other")), loaded(drafter(b"first", rms_norm_eps=0.5))] == [0, 0]
    assert loaded(drafter(b"first")) == 6 * BLOCK


@pytest.mark.parametrize("name", MODELS)
def test_prefill_hands_the_drafters_kv_to_decode(start, name):
    producer, consumer = (start(PUSHING, MODELS[name], batch=2 * BLOCK) for _ in range(2))
    for length in (2, 4 * BLOCK, 4 * BLOCK + 1, 4 * BLOCK + 2):
        tokens = prompt(length, length)
        prefill = producer.add(tokens, 1, {"do_remote_decode": True})
        run(producer, until=lambda: prefill.reason)  # noqa: B023
        answer = consumer.add(tokens, 9, prefill.params)
        run(producer, consumer)
        assert answer.tokens == continuation(tokens, 9)
        assert consumer.sources.pop("p2p") == length - 1 and not consumer.counts["recomputes"]
