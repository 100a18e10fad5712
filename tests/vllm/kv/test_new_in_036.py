"""Features that came with vLLM 0.36."""

import psutil
import pytest
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import checkpoint_resources

from tests.vllm.engines import BLOCK, Model, continuation, glue, run
from tests.vllm.kv.stores import PUSHING, TOKENS, loaded, skipped
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK


def held_outside_the_process(folder):
    me = psutil.Process()
    ports = [one for one in me.net_connections() if one.status == psutil.CONN_LISTEN]
    mapped = [one.path for one in me.memory_maps() if folder in one.path]
    return {*(one.laddr for one in ports), *mapped, *(one.pid for one in me.children())}


def test_a_process_checkpoint_holds_no_port_or_tier_and_the_engine_goes_on(start, memory, shm_path):
    producer = start(PUSHING)
    before = held_outside_the_process(shm_path)
    engine = start(memory | PUSHING, tp=2)
    assert engine.scheduler.connector.supports_checkpoint(engine.core.vllm_config)
    loaded(engine)
    assert held_outside_the_process(shm_path) > before
    engine.core.pause_scheduler(clear_cache=False)
    checkpoint_resources.prepare(engine.core, False)
    assert held_outside_the_process(shm_path) == before
    engine.abort(engine.add(TOKENS))
    engine.step()
    checkpoint_resources.restore(engine.core, False, "engine")
    assert skipped(engine) == WHOLE

    later = prompt(100, seed=1)
    offer = producer.add(later, 1, {"do_remote_decode": True})
    run(producer, until=lambda: offer.reason)
    answer = engine.add(later, 1, offer.params)
    run(producer, engine)
    assert (answer.tokens, answer.computed) == (continuation(later, 1), 1)


@pytest.fixture
def batch_invariant(monkeypatch):
    monkeypatch.setattr("tests.vllm.engines.PREFILL_ALIGNMENT", BLOCK // 2)
    return Model(layers=("full", "state"))


def test_under_batch_invariance_no_hit_leaves_one_token(
    start, memory, batch_invariant, monkeypatch
):
    # With prefix caching, vLLM wants checkpoints inside a chunk, which these ranks do not write.
    monkeypatch.setattr(Scheduler, "_validate_prefill_chunk_alignment", lambda _: None)
    engine = start(memory, batch_invariant)
    loaded(engine, TOKENS)
    assert loaded(engine, TOKENS[: WHOLE + 2]) == WHOLE
    engine.forget()
    answer = engine.add(TOKENS[: WHOLE + 1], 1)
    run(engine, until=lambda: answer.computed)
    assert answer.computed > 1


def test_under_batch_invariance_decode_takes_over_at_a_chunks_start(start, batch_invariant):
    def change(config):
        config.cache_config.enable_prefix_caching = False

    engine, decode = (start(PUSHING, batch_invariant, change=change) for _ in range(2))
    for length, left in ((3 * BLOCK + 1, 9), (3 * BLOCK + 2, 2), (3 * BLOCK + 13, 5)):
        tokens = prompt(length, seed=length)
        offer = engine.add(tokens, 1, {"do_remote_decode": True})
        run(engine, until=lambda offer=offer: offer.reason)
        answer = decode.add(tokens, 1, offer.params)
        run(engine, decode)
        assert (answer.tokens, answer.computed) == (continuation(tokens, 1), left)


def test_a_hand_off_works_with_vllms_own_checksums_turned_on(start, monkeypatch):
    # Their kernels need a GPU. So no checksums come, as when a proxy sends both halves at once.
    monkeypatch.setattr(glue, "create_kv_checksum_worker", lambda *_: None)

    def change(config):
        config.kv_transfer_config.enable_kv_checksum = True

    producer, consumer = start(PUSHING, change=change), start(PUSHING, change=change)
    offer = producer.add(TOKENS, 1, {"do_remote_decode": True})
    run(producer, until=lambda: offer.reason)
    answer = consumer.add(TOKENS, 1, offer.params)
    run(producer, consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), 1)
    assert consumer.sources == {"p2p": len(TOKENS) - 1}
