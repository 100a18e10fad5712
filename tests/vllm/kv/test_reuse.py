"""A request's way through the store, under vLLM's real scheduler."""

import threading

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from tests.support import eventually
from tests.vllm.engines import BLOCK, continuation, run
from tests.vllm.kv.stores import TOKENS, loaded, records
from tests.vllm.servers import prompt
from xferkit import ConfigError
from xferkit.prefix.keys import Prefixes
from xferkit.vllm.identity import Adapters
from xferkit.vllm.kv.request import prompt_of

pytestmark = pytest.mark.vllm


def test_whole_blocks_are_stored_once_and_the_last_token_is_always_computed(start, store):
    engine = start(store)
    assert (loaded(engine), engine.counts["saves"]) == (0, 6)
    assert (loaded(engine), engine.counts["saves"]) == (6 * BLOCK, 6)
    assert loaded(engine, TOKENS[: 6 * BLOCK]) == 5 * BLOCK
    assert loaded(engine, TOKENS[: 2 * BLOCK + 3] + prompt(2 * BLOCK, seed=1)) == 2 * BLOCK
    assert engine.counts["saves"] == len(records(store)) == 8


def test_blocks_that_vllm_still_has_are_not_loaded(start, store):
    loaded(start(store))
    engine = start(store)
    loaded(engine, TOKENS[: 2 * BLOCK + 1])
    answer = engine.add(TOKENS, 1)
    run(engine)
    assert (answer.computed, engine.counts["hits"]) == (5, 2 + 4)


def test_an_answer_is_stored_for_the_next_turn(start, store):
    engine = start(store, overlap=True)
    answer = engine.add(TOKENS, 2 * BLOCK)
    run(engine)
    assert loaded(engine, [*TOKENS, *answer.tokens, 7]) == 8 * BLOCK


def test_a_prefix_that_one_rank_lacks_ends_there(start, store):
    engine = start(store, tp=2)
    loaded(engine)
    [path for key, path in records(store).items() if key.endswith("heads1-2")][3].unlink()
    assert loaded(engine) == 3 * BLOCK and not engine.counts["recomputes"]
    assert loaded(engine) == 6 * BLOCK


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_failed_load_is_recomputed_once_and_repairs_the_store(start, store, policy):
    def change(config):
        config.kv_transfer_config.kv_load_failure_policy = policy

    engine = start(store, tp=2, change=change)
    loaded(engine)
    path = [path for key, path in records(store).items() if key.endswith("heads1-2")][4]
    path.write_bytes(path.read_bytes()[:-1])
    assert loaded(engine) == 4 * BLOCK
    assert (engine.counts["corrupt"], engine.counts["recomputes"]) == (1, 1)
    assert loaded(engine) == 6 * BLOCK


@pytest.mark.parametrize("how", ["finish", "abort", "preemption"])
def test_blocks_are_held_until_their_save_has_read_them(start, store, gate, how):
    engine = start(store, blocks=12)
    gate.clear()
    answer = engine.add(TOKENS, 1 if how == "finish" else 50)
    run(engine, until=lambda: answer.tokens)
    if how == "preemption":
        request = engine.scheduler.running.pop()
        engine.scheduler._preempt_request(request, 0.0)
    engine.abort(answer)
    for seed in (1, 2, 3):  # Together these would take every block.
        other = engine.add(prompt(4 * BLOCK, seed), 1)
        run(engine, until=lambda other=other: other.reason)
    assert engine.blocks_in_use >= 6
    gate.set()
    run(engine)
    assert loaded(engine) == 6 * BLOCK


def test_an_aborted_load_writes_to_no_other_request(start, store, gate):
    engine = start(store, blocks=16)
    loaded(engine)
    engine.forget()
    gate.clear()
    answer = engine.add(TOKENS)
    run(engine, until=lambda: engine.blocks_in_use)
    engine.abort(answer)
    threading.Timer(0.2, gate.set).start()
    other = engine.add(prompt(10 * BLOCK, seed=1), 40)
    run(engine)
    assert other.tokens == continuation(prompt(10 * BLOCK, seed=1), 40)
    assert engine.blocks_in_use == 0


def test_another_salt_or_other_weights_give_no_hit(start, store):
    engine = start(store)
    assert [loaded(engine, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 96]
    assert loaded(start(store | {"weights_id": "other"})) == 0
    assert loaded(start(store)) == 6 * BLOCK


def test_other_rope_settings_or_quantisation_give_no_hit(start, store):
    loaded(start(store))
    for change in (
        lambda config: config.model_config.hf_config.rope_parameters.update(rope_theta=5.0),
        lambda config: setattr(config.model_config, "quantization", "fp8"),
        lambda config: setattr(config.cache_config, "cache_dtype", "bfloat16"),
    ):
        assert loaded(start(store, change=change)) == 0


def test_an_adapter_is_known_by_its_content(tmp_path):
    def adapter(number, name, weights):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_model.safetensors").write_bytes(weights)
        return LoRARequest(name, number, str(tmp_path / name))

    adapters = Adapters()

    def content(lora):
        return (found := adapters.read(lora).result()) and found.content

    a, twin, b = adapter(1, "a", b"1"), adapter(2, "twin", b"1"), adapter(3, "b", b"2")
    assert content(a) == content(twin) != content(b)
    # vLLM may now hold either, so such a request is neither loaded nor saved.
    changed = adapter(1, "a", b"33")
    eventually(lambda: content(changed) is None)
    assert content(adapter(4, "a", b"33")) is None, "vLLM's own cache goes by the name"
    adapters.forget()
    assert content(changed) not in (None, content(twin), content(b))


def test_a_key_covers_images_embeddings_and_the_adapter_from_where_they_begin():
    def digests(image="red", adapter=None, embeds=None):
        place = PlaceholderRange(offset=20, length=4)
        features = [MultiModalFeatureSpec(None, "image", "uuid:photo", place)]
        request = Request(
            "r", TOKENS, SamplingParams(), None, mm_features=features, prompt_embeds=embeds
        )
        prefixes = Prefixes(prompt_of(request, adapter, [image]), "model", BLOCK)
        return [prefixes.digest(blocks * BLOCK) for blocks in (1, 2, 3)]

    def alike(a, b):
        return [mine == theirs for mine, theirs in zip(a, b, strict=True)]

    assert alike(digests(), digests()) == [True, True, True]
    assert alike(digests(), digests(image="blue")) == [True, False, False]
    assert alike(digests(), digests(adapter="tuned")) == [False, False, False]
    zeros, changed = torch.zeros(len(TOKENS), 4), torch.zeros(len(TOKENS), 4)
    changed[2 * BLOCK, 3] = 1
    assert alike(digests(embeds=zeros), digests(embeds=changed)) == [True, True, False]


def test_a_reset_leaves_the_store_behind_for_this_instance_alone(start, store):
    engine = start(store)
    loaded(engine)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert (loaded(engine), loaded(start(store))) == (0, 6 * BLOCK)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: setattr(c.parallel_config, "prefill_context_parallel_size", 2),
            "prefill context",
        ),
        (lambda c: c.kv_transfer_config.kv_connector_extra_config.update(fiel={}), 'mean "file"'),
    ],
)
def test_what_cannot_be_mapped_is_refused_at_start_up(start, store, change, message):
    with pytest.raises(ConfigError, match=message):
        start(store, change=change)
