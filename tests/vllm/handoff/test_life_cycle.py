"""Who holds a hand-off's blocks, and for how long. Two of vLLM's real schedulers take part."""

import logging
import time

import pytest

from tests.vllm.engines import BLOCK, continuation, run
from tests.vllm.handoff.test_schedulers import (
    OFFER,
    TOKENS,
    has_been_asked,
    prefill,
    pushing,
    where,
)
from tests.vllm.servers import free_port, prompt
from xferkit.vllm.kv import pushes

pytestmark = pytest.mark.vllm


def run_for(seconds, *engines):
    end = time.monotonic() + seconds
    run(*engines, until=lambda: time.monotonic() > end)


def was_handed_off(answer, tokens=TOKENS):
    return (answer.tokens, answer.computed) == (continuation(tokens, 1), 1)


def test_a_request_keeps_its_prefill_through_a_queue_that_outlasts_the_lease(start):
    producer, consumer = start(pushing(handoff_timeout=1.5)), start(pushing())
    where(producer, consumer)
    pool = consumer.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    answer = consumer.add(TOKENS, 1, prefill(producer))
    run_for(3, producer, consumer)
    assert producer.blocks_in_use and not answer.tokens
    pool.free_blocks(taken)
    run(producer, consumer)
    assert was_handed_off(answer) and not producer.counts["expiries"]


def test_decode_waits_for_a_prefill_whose_queue_outlasts_the_lease(start):
    producer, consumer = start(pushing()), start(pushing(handoff_timeout=1.5))
    address = where(producer, consumer)
    pool = producer.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    producer.add(TOKENS, 1, OFFER | {"transfer_id": "t"})
    answer = consumer.add(TOKENS, 1, address | {"transfer_id": "t"})
    run_for(3, producer, consumer)
    pool.free_blocks(taken)
    run(producer, consumer)
    assert was_handed_off(answer)


def test_two_full_instances_that_got_their_requests_in_another_order_do_not_deadlock(
    start, monkeypatch
):
    monkeypatch.setattr("xferkit.prefix.handoff.prefill_table._STALL_SECONDS", 0.1)
    producer, consumer = (start(pushing(handoff_timeout=600), blocks=20) for _ in "pd")
    address, prompts = where(producer, consumer), {"a": prompt(200, 1), "b": prompt(200, 2)}
    for name in "ba":
        producer.add(prompts[name], 1, OFFER | {"transfer_id": name})
    first, second = (
        consumer.add(prompts[name], 1, address | {"transfer_id": name}) for name in "ab"
    )
    run(producer, consumer)
    assert (first.tokens, first.computed) == (continuation(prompts["a"], 1), 200)
    assert was_handed_off(second, prompts["b"])
    assert producer.blocks_in_use == consumer.blocks_in_use == 0


def test_two_instances_that_are_full_of_prompts_for_each_other_do_not_deadlock(start):
    engines = [start(pushing(handoff_timeout=1), blocks=20) for _ in range(2)]
    prompts = [prompt(200, 1), prompt(200, 2)]
    firsts = [one.add(tokens, 1, OFFER) for one, tokens in zip(engines, prompts, strict=True)]
    run(*engines, until=lambda: all(first.reason for first in firsts))
    answers = [engines[1 - n].add(prompts[n], 1, firsts[n].params) for n in range(2)]
    run(*engines)
    assert [one.tokens for one in answers] == [continuation(tokens, 1) for tokens in prompts]


@pytest.mark.parametrize(
    "why", ["aborted in the queue", "refused by vLLM", "cached", "logprobs", "another model"]
)
def test_prefill_gets_its_blocks_back_at_once_when_decode_will_not_take_them(start, why):
    producer = start(pushing(handoff_timeout=600))
    consumer = start(pushing(weights_id="other" if why == "another model" else "w"))
    tokens = TOKENS[: 4 * BLOCK + 1]
    if why == "cached":
        consumer.add(tokens, 1)
        run(consumer)
    params = prefill(producer, tokens)
    assert producer.blocks_in_use
    if why == "refused by vLLM":
        consumer.add([0], 1, params, abort_immediately=True)
    else:
        answer = consumer.add(tokens, 1, params, prompt_logprobs=0 if why == "logprobs" else None)
    if why == "aborted in the queue":
        consumer.abort(answer)
    run(producer, consumer)
    assert producer.blocks_in_use == consumer.blocks_in_use == 0
    assert not producer.counts["expiries"]


@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
def test_several_sequences_share_one_transfer_id(start, at_once):
    producer, consumer = start(pushing()), start(pushing())
    address = where(producer, consumer) | {"transfer_id": "t"}
    prompts = [prompt(70, 1), prompt(200, 2), prompt(200, 2)]
    firsts = [producer.add(tokens, 1, OFFER | {"transfer_id": "t"}) for tokens in prompts]
    run(producer, until=lambda: at_once or all(first.reason for first in firsts))
    answers = [consumer.add(tokens, 1, firsts[0].params or address) for tokens in prompts[::-1]]
    run(producer, consumer)
    assert [one.tokens for one in answers] == [continuation(one, 1) for one in prompts[::-1]]
    # The second sample of a prompt finds the first one's whole blocks in vLLM's own cache.
    assert [one.computed for one in answers] == [1, 200 % BLOCK, 1]
    assert producer.blocks_in_use == consumer.blocks_in_use == 0


@pytest.mark.parametrize(
    ("slice_bytes", "count"),
    [(pushes.SLICE_BYTES, 1), (1, 2)],
    ids=["one for a step", "one for each layer"],
)
def test_both_sides_agree_on_the_pushes(start, monkeypatch, slice_bytes, count):
    monkeypatch.setattr(pushes, "SLICE_BYTES", slice_bytes)
    producer, consumer = start(pushing(), batch=1024), start(pushing())
    params = prefill(producer, prompt(1000))
    answer = consumer.add(prompt(1000), 1, params)
    run(producer, consumer)
    assert was_handed_off(answer, prompt(1000))
    [worker] = consumer.core.model_executor.ranks
    assert worker.connector._half._connector.stats()["receipts"] == count


def test_decode_computes_soon_when_prefill_restarts_in_the_middle(start):
    config = pushing(listen=f"127.0.0.1:{free_port(2)}")
    producer, consumer = start(config, batch=BLOCK), start(pushing(handoff_timeout=600))
    address = where(producer, consumer)
    producer.add(TOKENS, 1, OFFER | {"transfer_id": "t"})
    answer = consumer.add(TOKENS, 1, address | {"transfer_id": "t"})
    run(consumer, until=lambda: has_been_asked(producer))
    producer.close()
    run(start(config), consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))


@pytest.mark.parametrize("restarts", [True, False], ids=["restarts", "stays down"])
def test_a_request_in_decodes_queue_does_not_wait_for_a_prefill_that_was_lost(start, restarts):
    config = pushing(listen=f"127.0.0.1:{free_port(2)}")
    producer = start(config)
    consumer = start(pushing(handoff_timeout=600, timeout=600 if restarts else 2))
    address = where(producer, consumer)
    consumer.counts.clear()
    pool = consumer.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    producer.add(TOKENS, 1, OFFER | {"transfer_id": "t"})
    answer = consumer.add(TOKENS, 1, address | {"transfer_id": "t"})
    claims = consumer.scheduler.connector._half._handoff.decode.table.claims
    run(producer, consumer, until=lambda: all(claim.boot for claim in claims.values()))
    producer.close()
    if restarts:
        start(config)
    run(consumer, until=lambda: not claims)
    pool.free_blocks(taken)
    run(consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))
    assert consumer.counts["recomputes"] == 1


def test_decode_computes_soon_when_prefill_restarts_before_it_has_answered(start):
    config = pushing(listen=f"127.0.0.1:{free_port(2)}")
    producer, consumer = start(config), start(pushing(handoff_timeout=600))
    answer = consumer.add(TOKENS, 1, where(producer, consumer) | {"transfer_id": "t"})
    unanswered = producer.scheduler.connector._half._handoff.prefill._table._early
    run(consumer, until=lambda: "t" in unanswered)
    producer.close()
    # Its successor gets the request's other half, and would hold those blocks for ever.
    successor = start(config)
    successor.add(TOKENS, 1, OFFER | {"transfer_id": "t"})
    run(successor, consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))
    assert successor.blocks_in_use == 0


def test_one_entry_in_peers_covers_every_data_parallel_engine(start):
    def as_second_engine(config):
        parallel = config.parallel_config
        parallel.data_parallel_index = parallel.data_parallel_rank_local = 1

    port = free_port(4)
    listen = f"127.0.0.1:{port}"
    start(pushing(listen=listen))
    second = start(pushing(listen=listen), change=as_second_engine)
    consumer = start(pushing(peers=[listen]))
    params = prefill(second)
    assert params["remote_port"] == port + 2
    answer = consumer.add(TOKENS, 1, params)
    # A worker's port lies in the same run of ports, but is no engine's.
    stray = consumer.add(TOKENS, 1, params | {"remote_port": port + 1})
    run(second, consumer)
    assert was_handed_off(answer) and stray.reason == "error"
    # A further prompt of the request may have gone to the other engine.
    params = prefill(second, prompt(50, 1))
    elsewhere = consumer.add(prompt(50, 2), 1, params)
    run(second, consumer, until=lambda: elsewhere.reason)
    assert (elsewhere.tokens, elsewhere.computed) == (continuation(prompt(50, 2), 1), 50)


def test_a_wrong_secret_is_a_warning_at_start_up(start, caplog):
    address = f"127.0.0.1:{free_port(2)}"
    start(pushing(listen=address, secret="one secret of some length"))
    with caplog.at_level(logging.WARNING, "xferkit"):
        start(pushing(peers=[address], secret="another of some length"))
    assert "has another secret" in caplog.text


def test_a_prefill_instance_can_pause_with_unfinished_prompts_and_sleep_with_finished_ones(start):
    producer, consumer = start(pushing(handoff_timeout=600), batch=BLOCK), start(pushing())
    first = producer.add(TOKENS, 1, OFFER)
    producer.step()
    producer.core.pause_scheduler("keep", clear_cache=False)
    assert producer.idle  # A server's pause ends only then.
    producer.core.resume_scheduler()
    run(producer, until=lambda: first.reason)
    producer.core.sleep(1)
    assert producer.blocks_in_use == 0
    producer.core.wake_up()
    answer = consumer.add(TOKENS, 1, first.params)
    run(producer, consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))


def test_new_weights_between_the_two_halves_fail_no_request_and_leave_no_blocks(start):
    producer, consumer = start(pushing(handoff_timeout=600)), start(pushing())
    params = prefill(producer)
    for engine in (producer, consumer):
        engine.reload_weights(2)
        other = engine.add([1, 2, 3], 1)
        run(engine, until=lambda other=other: other.reason)
    answer = consumer.add(TOKENS, 1, params)
    run(producer, consumer, until=lambda: answer.reason)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))
    assert producer.blocks_in_use == 0
