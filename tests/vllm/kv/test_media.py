"""KV is stored under what a prompt's media show, whatever vLLM or a client calls them."""

import contextlib
import threading
import types
import uuid

import numpy as np
import pytest
import torch
from vllm.config import ECTransferConfig, MultiModalConfig
from vllm.multimodal.cache.shm import ShmObjectStoreSenderCache
from vllm.sampling_params import SamplingParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import Request

from tests.support import eventually
from tests.vllm import pictures
from tests.vllm.engines import BLOCK, run
from tests.vllm.kv.stores import PUSHING, TOKENS, loaded, paths, skipped
from xferkit.vllm import media

pytestmark = pytest.mark.vllm

# The tokens before the item, and those of all whole blocks.
TEXT, WHOLE = 2 * BLOCK, 6 * BLOCK


@pytest.fixture(autouse=True)
def no_owners(monkeypatch):
    monkeypatch.setattr(media, "_owners", {})


@pytest.fixture
def start(start):
    """These engines take media, though their ranks do not look at them."""

    def start_with_encoder(*arguments, **keywords):
        engine = start(*arguments, **keywords)
        engine.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
        engine.scheduler.max_num_encoder_input_tokens = 1000
        return engine

    return start_with_encoder


def showing(shows, called, modality="image"):
    data = pictures.pixels(shows) if isinstance(shows, str) else shows
    return {"mm_features": [pictures.feature(data, called, TEXT + 4, BLOCK, modality)]}


@pytest.mark.parametrize("called", ["uuid:photo", "content:" + "ab" * 32, "renderer0-mm-1-image-0"])
@pytest.mark.parametrize("modality", ["image", "video", "audio"])
def test_a_hit_needs_the_same_content_and_not_the_same_name(start, store, called, modality):
    loaded(start(store), **showing("red", called, modality))
    media._owners.clear()
    restarted = start(store)
    assert loaded(restarted, **showing("blue", called, modality)) == TEXT
    assert loaded(restarted, **showing("red", "another", modality)) == WHOLE


@pytest.mark.parametrize("room", [0, 1, 100])
def test_what_vllm_has_under_a_uuid_serves_no_other_picture(start, store, monkeypatch, room):
    monkeypatch.setattr(media, "_MOST_OWNERS", room)
    engine = start(store)
    found = [skipped(engine, **showing(one, "photo")) for one in ("red", "blue", "red", "blue")]
    assert found == [0, TEXT, WHOLE, WHOLE] and not engine.sources


def test_samples_that_share_their_features_are_each_given_the_new_identifier(start, store):
    engine, blue = start(store), showing("blue", "photo")
    skipped(engine, **showing("red", "photo"))
    samples = [engine.add(TOKENS, 1, **blue) for _ in range(2)]
    run(engine)
    assert max(sample.computed for sample in samples) == len(TOKENS) - TEXT
    assert blue["mm_features"][0].identifier == "photo"


def test_an_identifier_of_one_picture_stays_as_routers_know_it(start, store):
    engine = start(store)
    for _ in range(2):
        answer = engine.add(TOKENS, 1, **showing("red", "photo"))
        request = engine.scheduler.requests[answer.name]
        run(engine)
        assert request.mm_features[0].identifier == "photo"


@pytest.mark.parametrize("data", [None, pictures.tensors(odd=object())], ids=["none", "unhashable"])
def test_an_item_of_unknown_content_ends_what_is_stored(start, store, data):
    engine = start(store)
    assert [loaded(engine, **showing(data, "photo")) for _ in range(2)] == [0, TEXT]
    assert len(paths(store)) == TEXT // BLOCK


def test_beside_another_encoder_connector_only_the_text_before_an_item_is_stored(start, store):
    engine = start(store)
    half = engine.scheduler.connector._half
    config = types.SimpleNamespace(model_config=engine.core.vllm_config.model_config)
    config.ec_transfer_config = ECTransferConfig("ECExampleConnector", ec_role="ec_consumer")
    half._media = media.Media(config, "kv")
    assert [loaded(engine, **showing("red", "photo")) for _ in range(2)] == [0, TEXT]


@pytest.mark.parametrize("unheld", [{"prompt_logprobs": 1}, {"resumable": True}])
def test_what_a_request_that_cannot_wait_leaves_in_vllm_is_not_stored(start, store, unheld):
    engine = start(store)
    answer = engine.add(TOKENS, 1, **showing("red", "photo"), **unheld)
    run(engine, until=lambda: answer.tokens)
    engine.abort(answer)
    assert skipped(engine, **showing("blue", "photo")) == TEXT


def test_a_request_saves_no_more_once_another_runs_unnamed_under_its_identifier(start, store):
    engine = start(store)
    named = engine.add(TOKENS, 3 * BLOCK, **showing("blue", "photo"))
    run(engine, until=lambda: named.tokens)
    engine.add(TOKENS, 1, prompt_logprobs=1, **showing("red", "photo"))
    run(engine)
    assert len(paths(store)) == WHOLE // BLOCK


def test_other_requests_pass_one_whose_media_are_being_hashed(start, store, monkeypatch):
    engine, hashable, digest = start(store), threading.Event(), media._digest
    monkeypatch.setattr(media, "_digest", lambda value: hashable.wait(60) and digest(value))
    waiting, text = engine.add(TOKENS, 1, **showing("red", "photo")), engine.add(TOKENS, 1)
    run(engine, until=lambda: text.reason)
    assert not waiting.computed
    hashable.set()
    run(engine, until=lambda: waiting.reason)


@pytest.mark.parametrize(("prefilled", "handed"), [("blue", len(TOKENS) - 1), ("red", 0)])
def test_decode_takes_only_the_kv_of_its_own_picture(start, prefilled, handed):
    producer, consumer = start(PUSHING), start(PUSHING)
    offer = producer.add(TOKENS, 1, {"do_remote_decode": True}, **showing(prefilled, "photo"))
    run(producer, until=lambda: offer.reason)
    answer = consumer.add(TOKENS, 1, offer.params, **showing("blue", "photo"))
    run(producer, consumer, until=lambda: answer.reason)
    if handed:
        assert (answer.reason, answer.computed) == ("length", len(TOKENS) - handed)
    else:
        assert answer.reason == "error" or answer.computed == len(TOKENS)


def config_with(**options):
    multimodal = MultiModalConfig(**options)
    model = types.SimpleNamespace(multimodal_config=multimodal)
    model.get_multimodal_config = lambda: multimodal
    parallel = types.SimpleNamespace(world_size=1)
    return types.SimpleNamespace(
        model_config=model, parallel_config=parallel, ec_transfer_config=None
    )


def name_of(data, config=None, modality="image", called=None, params=None):
    features = [pictures.feature(data, called or uuid.uuid4().hex, 0, 4, modality)]
    sampling = SamplingParams(extra_args={"ec_transfer_params": params})
    request = Request("r", TOKENS, sampling, None, mm_features=features)
    with contextlib.closing(media.Media(config or config_with(), "kv")) as reader:
        return eventually(lambda: reader.names(request))[0]


def test_every_difference_between_two_items_tensors_counts():
    zeros = torch.zeros(2, 4)
    items = [
        {"pixel_values": zeros},
        {"image_embeds": zeros},
        {"pixel_values": zeros.reshape(4, 2)},
        {"pixel_values": zeros.int()},
        {"pixel_values": zeros.bfloat16()},
        {"pixel_values": torch.eye(2, 4)},
        {"pixel_values": torch.eye(4, 2).flip(0).T},
        {"pixel_values": list(zeros)},
        {"pixel_values": zeros[:0]},
        {"pixel_values": zeros, "seconds": torch.tensor(1.0)},
        {"pixel_values": zeros, "seconds": np.float32(2.0)},
        {"pixel_values": zeros, "seconds": [1.0, 2.0]},
        {"pixel_values": zeros, "seconds": [[1.0], 2.0]},
    ]
    first, second = ([name_of(pictures.tensors(**one)).content for one in items] for _ in range(2))
    assert first == second and None not in first and len(set(first)) == len(items)
    assert name_of(pictures.tensors(**items[0]), modality="video").content not in first


def test_an_item_in_vllms_shared_memory_is_named_like_any_other_and_stays_for_the_workers():
    config = config_with(mm_processor_cache_type="shm", mm_processor_cache_gb=0.001)
    config.model_config.multimodal_config.mm_shm_cache_buffer_name = f"test-{uuid.uuid4().hex[:8]}"
    with contextlib.closing(ShmObjectStoreSenderCache(config)) as cache:
        address, _ = cache.get_and_update_item((pictures.pixels("red"), []), "photo")
        name = name_of(address, config, called="photo")
        assert name.content == name_of(pictures.pixels("red")).content
        cache._shm_cache.free_unused()
        assert cache.is_cached_item("photo")
