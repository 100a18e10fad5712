"""What routers hear of each kind of change. `test_events_model.py` mixes them at random."""

import threading
import time

import pytest
import torch
import zmq
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

import xferkit
from tests.store.tiers import far
from tests.support import eventually
from tests.vllm import pictures
from tests.vllm.engines import BLOCK, Model, run
from tests.vllm.kv import test_full_tier as full_tier
from tests.vllm.kv.router import Router, followed, promised
from tests.vllm.kv.stores import PUSHING, TOKENS, loaded, paths, skipped
from tests.vllm.kv.test_weights import settle
from tests.vllm.servers import BLOCK as CPU_BLOCK
from tests.vllm.servers import free_port, kv_config, prompt, tiny_model
from xferkit.prefix import catalog
from xferkit.vllm.kv import events, watch

pytestmark = pytest.mark.vllm

BLOCKS = len(TOKENS) // BLOCK
LONG = prompt(1600 + 5)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(watch, "_SWEEP_EVERY", 0.02)
    monkeypatch.setattr(watch, "_SWEEP_SHARE", 0.5)
    monkeypatch.setattr(watch, "_PAUSE_WHILE_DOWN", 0.02)
    monkeypatch.setattr(watch, "_PAUSES", (0.01, 0.2))


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(watch._Tier, "sweep_at", property(lambda _: 1e99, lambda *_: None))


@pytest.fixture
def store(store):
    return store | {"helpers": False}


@pytest.fixture
def remote(install):
    """The config of a tier that other hosts share."""
    install("far", "tests.store.tiers:far")
    far.reset()
    return {"storage": "far", "tier_rest": 0.01}


def localities(router, medium):
    return list(router.listed(medium).values())


def promised_and_loaded(engine, router, tokens):
    engine.forget()
    run(engine)
    answer = engine.add(tokens, 1, {"max_offload_tokens": 0})
    whole, _ = promised(engine, router, engine.scheduler.requests[answer.name])
    run(engine)
    return whole, len(tokens) - answer.computed


def test_a_block_is_described_as_vllm_describes_it(start, memory, tmp_path):
    def change(config):
        config.lora_config = LoRAConfig()

    (tmp_path / "adapter_model.safetensors").write_text("tuned")
    settle()
    engine, router = followed(start, memory, Model(layers=("window", "full")), change)
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
    engine.scheduler.max_num_encoder_input_tokens = 1000
    engine.core.add_lora(lora := LoRARequest("a", 1, str(tmp_path)))
    picture = pictures.feature(pictures.pixels("red"), "photo", BLOCK + 4, BLOCK, "image")
    skipped(engine, cache_salt="tenant", lora_request=lora, mm_features=[picture])
    router.check()
    full = [one for one in router.in_store.values() if not one["kv_cache_spec_sliding_window"]]
    keys = [("a", "tenant"), ("a", ["photo", 4]), ("a", ["photo", -12]), ("a",)]
    assert [one["extra_keys"] for one in full[:4]] == keys
    assert len(router.in_store) == BLOCKS + 3
    assert router.listed("CPU").keys() <= router.listed("GPU").keys()


def test_each_tier_is_announced_as_what_it_is(start, memory, store, remote):
    config = memory | store | remote | {"storage": ["memory", "file", "far"]}
    engine, router = followed(start, config)
    skipped(engine)
    assert localities(router, "CPU") == ["LOCAL"] * BLOCKS
    eventually(lambda: localities(router, "STORAGE") == ["LOCAL"] * BLOCKS)
    for path in paths(store):
        path.unlink()
    eventually(lambda: localities(router, "STORAGE") == ["REMOTE"] * BLOCKS)
    far.records.clear()
    eventually(lambda: not router.listed("STORAGE"))
    assert len(router.listed("CPU")) == BLOCKS
    router.check()


def test_its_own_evictions_need_no_sweep(start, store, no_sweeps):
    store["file"]["capacity"] = 8 * (4096 + 2 * 2 * BLOCK * 32)
    engine, router = followed(start, store)
    skipped(engine)
    first = list(router.listed("STORAGE"))
    assert first == list(router.listed("GPU")) and len(first) == BLOCKS
    skipped(engine, prompt(4 * BLOCK, seed=1))
    assert [block in router.listed("STORAGE") for block in first] == [True] * 4 + [False] * 2


def test_a_block_that_memory_evicts_stays_listed_in_the_slower_tier(start, small, store, no_sweeps):
    engine, router = followed(start, small | store | {"storage": ["memory", "file"]})
    skipped(engine, cache_salt="tenant")
    first = router.listed("CPU").keys()
    for seed in range(1, 9):
        skipped(engine, prompt(20 * BLOCK + 1, seed), cache_salt="tenant")
    assert not first & router.listed("CPU").keys()
    assert len(first & router.listed("STORAGE").keys()) == BLOCKS
    assert loaded(engine, cache_salt="tenant") == BLOCKS * BLOCK
    eventually(lambda: first <= router.listed("CPU").keys())  # The load has copied them up.


def test_an_engine_that_takes_no_step_tells_of_a_neighbours_evictions(start, small):
    engine, router = followed(start, small)
    skipped(engine)
    assert len(router.listed("CPU")) == BLOCKS
    with xferkit.Connector(**small) as neighbour:
        for key in range(60):
            neighbour.save({f"{key}": torch.zeros(8192)}).result()
    eventually(lambda: not router.listed("CPU"))
    assert loaded(engine) == 0


def test_what_expires_is_removed(start, memory):
    engine, router = followed(start, memory | {"ttl": 1})
    skipped(engine)
    eventually(lambda: router.counts["BlockRemoved", "CPU"] == BLOCKS)
    assert loaded(engine) == 0


def test_a_tier_is_not_listed_while_it_is_down(start, remote):
    engine, router = followed(start, remote)
    skipped(engine)
    before = router.listed("STORAGE")
    far.down = True
    eventually(lambda: not router.listed("STORAGE"))
    far.down = False
    eventually(lambda: router.listed("STORAGE") == before)
    assert len(before) == BLOCKS
    router.check()


def test_a_tier_that_hangs_holds_up_no_step_and_no_other_tier(start, memory, remote):
    config = memory | remote | {"storage": ["memory", "far"], "tier_timeout": 50, "timeout": 50}
    engine, router = followed(start, config)
    skipped(engine)
    eventually(lambda: len(router.listed("STORAGE")) == BLOCKS)
    gate = far.stall("contains")
    try:
        assert far.waiting.wait(30)  # A sweep is stuck in it.
        answer = engine.add(prompt(len(TOKENS), seed=1), 1)
        run(engine, until=lambda: answer.reason and len(router.listed("CPU")) == 2 * BLOCKS)
        assert len(router.listed("STORAGE")) == BLOCKS
    finally:
        gate.set()
    eventually(lambda: len(router.listed("STORAGE")) == 2 * BLOCKS)


@pytest.mark.parametrize("tp", [1, 2])
def test_blocks_that_were_only_loaded_are_announced(start, memory, no_sweeps, tp):
    skipped(start(memory))
    engine, router = followed(start, memory, tp=tp)
    assert skipped(engine, params={"max_offload_tokens": 0}) == BLOCKS * BLOCK
    assert len(router.listed("CPU")) == BLOCKS
    router.check()


@pytest.mark.parametrize("other", ["full", "state"])
def test_both_sides_of_a_hand_off_announce_what_they_store(start, memory, store, other):
    model, tokens = Model(layers=(other, "full")), prompt(BLOCKS * BLOCK + 1)
    prefill, first = followed(start, memory | PUSHING, model)
    decode, second = followed(start, store | PUSHING | {"storage": "file"}, model)
    handed = prefill.add(tokens, 1, {"do_remote_decode": True})
    run(prefill, until=lambda: handed.reason)
    answer = decode.add(tokens, 3, handed.params)
    run(prefill, decode)
    assert answer.computed == 3
    for engine, router in ((prefill, first), (decode, second)):
        assert len(router.in_store) >= BLOCKS
        whole, loads = promised_and_loaded(engine, router, tokens)
        assert whole == loads
        router.check()


def test_a_block_is_announced_anew_when_its_lost_prefix_is_back(start, store):
    engine, router = followed(start, store)
    skipped(engine)
    paths(store)[0].unlink()
    eventually(lambda: len(router.listed("STORAGE")) == BLOCKS - 1)
    engine.forget()
    run(engine)
    assert not router.listed("STORAGE")  # It could file none without the first.
    skipped(engine, TOKENS[: BLOCK + 1])
    assert len(router.listed("STORAGE")) == BLOCKS
    router.check()


def test_a_save_that_fails_announces_nothing(start, remote):
    far.full = True
    engine, router = followed(start, remote)
    skipped(engine)
    assert far.calls["write"] and not router.counts["BlockStored", "STORAGE"]


def test_every_block_of_a_long_prompt_is_promised_and_loads(start, memory):
    engine, router = followed(start, memory)
    skipped(engine, LONG)
    for shared in (1264, 1600):
        tokens = LONG[:shared] + prompt(40, seed=1)
        assert promised_and_loaded(engine, router, tokens) == (shared, shared)


def test_a_span_that_another_instance_stored_is_one_large_block(start, memory):
    skipped(start(memory), LONG)
    engine, router = followed(start, memory)
    assert skipped(engine, LONG) == 1600
    spans = [one["tokens"] for one in router.in_store.values() if one["block_size"] == 256]
    assert spans == [LONG[1024:1280], LONG[1280:1536]]
    assert len(router.listed("CPU")) == 1024 // BLOCK + 2 + 64 // BLOCK
    assert promised_and_loaded(engine, router, LONG[:1264] + prompt(40, seed=1)) == (1024, 1024)


def test_what_is_stored_is_announced_again_after_a_reset_with_no_step(start, memory):
    engine, router = followed(start, memory)
    skipped(engine)
    before = router.listed("CPU")
    engine.forget()
    assert not router.listed("GPU")
    eventually(lambda: router.listed("CPU") == before)
    assert router.counts["BlockStored", "CPU"] == 2 * BLOCKS


@pytest.mark.parametrize("tp", [1, 2])
def test_nothing_of_earlier_weights_is_announced_again(start, memory, tp):
    engine, router = followed(start, memory, tp=tp)
    skipped(engine)
    engine.reload_weights(1)
    engine.forget()
    run(engine)
    assert skipped(engine, prompt(BLOCK + 1, seed=1)) == 0
    assert router.counts["BlockStored", "CPU"] == BLOCKS + 1 and len(router.listed("CPU")) == 1


def test_what_is_stored_is_announced_again_if_the_weights_prove_to_be_the_same(start, memory):
    engine, router = followed(start, memory, tp=2)
    skipped(engine)
    engine.core.collective_rpc(lambda rank: None)
    assert loaded(engine, prompt(3)) == 0
    assert len(router.listed("CPU")) == BLOCKS


def test_the_blocks_of_an_adapter_that_was_replaced_are_removed(start, memory, tmp_path):
    def change(config):
        config.lora_config = LoRAConfig()

    def replace(content):
        (tmp_path / "adapter_model.safetensors").write_text(content)
        settle()
        engine.core.add_lora(lora)
        engine.forget()

    engine, router = followed(start, memory, change=change)
    lora = LoRARequest("a", 1, str(tmp_path))
    replace("old")
    skipped(engine, lora_request=lora)
    assert len(router.listed("CPU")) == BLOCKS
    replace("new")
    skipped(engine, prompt(BLOCK + 1, seed=1), lora_request=lora)
    assert len(router.listed("CPU")) == 1 and skipped(engine, lora_request=lora) == 0


def test_spare_records_keep_their_hits_and_come_back_in_the_index(start, small, no_sweeps):
    engine, router = followed(start, small, blocks=full_tier.GPU)
    assert full_tier.second_round(engine) == [full_tier.WHOLE] * 8
    on_gpu, in_memory = router.listed("GPU").keys(), router.listed("CPU").keys()
    ends = [tokens[-BLOCK - 1 : -1] for tokens in full_tier.PROMPTS]
    last_blocks = {key[:2] for key, one in router.on_gpu.items() if one["tokens"] in ends}
    assert len(last_blocks) == 8 and last_blocks <= on_gpu | in_memory
    assert last_blocks - on_gpu and on_gpu - in_memory
    router.check()


def test_what_it_must_forget_is_removed(start, memory, monkeypatch):
    monkeypatch.setattr(catalog, "_MAX_ENTRIES", BLOCKS)
    engine, router = followed(start, memory)
    skipped(engine)
    first = router.listed("CPU").keys()
    skipped(engine, prompt(len(TOKENS), seed=1))
    assert len(router.listed("CPU")) == BLOCKS and not first & router.listed("CPU").keys()


def test_new_blocks_are_not_forgotten_before_the_tiers_have_answered(start, memory, monkeypatch):
    monkeypatch.setattr(events, "_ABSENT", 1)
    monkeypatch.setattr(events, "_ABSENT_A_BLOCK", 0)
    skipped(start(memory))
    engine, router = followed(start, memory)
    skipped(engine, params={"max_offload_tokens": 0})
    assert len(router.listed("CPU")) == BLOCKS


def test_an_engine_that_is_restored_from_a_checkpoint_starts_afresh(start, memory):
    engine, router = followed(start, memory)
    skipped(engine)
    connector, ranks = engine.scheduler.connector, engine.core.model_executor.ranks
    ranks[0].checkpoint_prepare()
    connector.checkpoint_prepare()
    engine.abort(engine.add(TOKENS))
    engine.step()
    ranks[0].checkpoint_restore("engine")
    connector.set_xfer_handshake_metadata_pp_aware(ranks[0].get_kv_connector_handshake_metadata())
    run(engine)
    assert router.counts["BlockRemoved", "CPU"] == BLOCKS
    assert loaded(engine) == BLOCKS * BLOCK and len(router.listed("CPU")) == BLOCKS


def test_without_events_no_thread_watches_the_tiers(start, memory):
    def watchers():
        return [one for one in threading.enumerate() if one.name == "xferkit-events"]

    skipped(start(memory))
    assert not watchers()
    engine, _ = followed(start, memory)
    assert watchers()
    engine.close()
    eventually(lambda: not watchers())


@pytest.mark.timeout(600)
def test_a_real_server_publishes_them_over_zmq(serve, memory, store, tmp_path):
    endpoint, router = f"tcp://127.0.0.1:{free_port()}", Router([CPU_BLOCK])
    del store["helpers"]
    config = kv_config(**memory | store | {"storage": ["memory", "file"]})
    publishing = f'{{"enable_kv_cache_events": true, "endpoint": "{endpoint}"}}'

    def hears(**blocks):
        deadline = time.monotonic() + 60
        while {medium: len(router.listed(medium)) for medium in blocks} != blocks:
            assert time.monotonic() < deadline, router.counts
            if socket.poll(100):
                router.hear(socket.recv_multipart()[-1])

    # vLLM binds only to every interface, so the subscriber binds and the server connects.
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe("")
        socket.bind(endpoint)
        server = serve(tiny_model(tmp_path / "model"), config, f"--kv-events-config={publishing}")
        server.ready()
        socket.poll(200)  # It subscribes only within a call.
        tokens = prompt(5 * CPU_BLOCK + 9)
        answer = server.tokens(tokens, cache_salt="tenant")
        hears(GPU=5, CPU=5, STORAGE=5)
        server.forget()
        hears(GPU=0, CPU=5, STORAGE=5)
        paths(store)[-1].unlink()
        hears(GPU=0, CPU=5, STORAGE=4)
        assert server.tokens(tokens, cache_salt="tenant") == answer
        server.wait_count("hits", 5, "memory")
    assert router.in_store.keys() == router.on_gpu.keys()
    router.check()
