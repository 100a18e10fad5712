"""Prefill to decode, between two of vLLM's real schedulers."""

import random
import socket

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.servers import free_port, prompt
from xferkit import ConfigError

pytestmark = pytest.mark.vllm

TOKENS = prompt(100)
OFFER = {"do_remote_decode": True}


def pushing(**more):
    return {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]} | more


@pytest.fixture
def pair(start):
    return start(pushing(role="kv_producer")), start(pushing(role="kv_consumer"))


def prefill(engine, tokens=TOKENS):
    answer = engine.add(tokens, 1, OFFER)
    run(engine, until=lambda: answer.reason)
    return answer.params


def where(producer, consumer):
    """What a proxy needs to send both halves of a request at once."""
    params = prefill(producer, [5, 6])
    consumer.add([5, 6], 1, params)
    run(producer, consumer)
    return {"do_remote_prefill": True} | {k: params[k] for k in ("remote_host", "remote_port")}


def has_been_asked(producer):
    offers = producer.scheduler.connector._half._handoff.prefill._table.offers
    return any(offer.asked for offer in offers)


@pytest.mark.parametrize("length", [1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 256, 257, 700])
def test_decode_computes_only_the_last_token_of_any_prompt(pair, length):
    producer, consumer = pair
    answer = consumer.add(prompt(length), 1, prefill(producer, prompt(length)))
    run(*pair)
    assert (answer.tokens, answer.computed) == (continuation(prompt(length), 1), 1)
    assert consumer.sources == ({"p2p": length - 1} if length > 1 else {})
    assert producer.blocks_in_use == consumer.blocks_in_use == 0


def test_chunks_travel_while_the_prefill_still_runs(start):
    producer, consumer = start(pushing(), batch=BLOCK), start(pushing())
    address, tokens = where(producer, consumer), prompt(1000)
    first = producer.add(tokens, 1, OFFER | {"transfer_id": "t"})
    second = consumer.add(tokens, 1, address | {"transfer_id": "t"})
    run(consumer, until=lambda: has_been_asked(producer))
    run(producer, until=lambda: first.computed > 512)
    run(consumer, until=lambda: consumer.counts["receipts"] == 1 + 2)
    assert not first.reason
    run(producer, consumer)
    assert (second.tokens, second.computed) == (continuation(tokens, 1), 1)


def test_blocks_that_decode_has_are_not_sent_and_both_sides_use_storage(start, tmp_path):
    producer, consumer = (
        start(pushing(storage="file", file={"path": str(tmp_path / side)})) for side in "pd"
    )
    consumer.add(TOKENS[: 4 * BLOCK], 1)
    run(consumer)
    for turn in range(2):
        answer = consumer.add(TOKENS, 1, prefill(producer))
        run(producer, consumer)
        assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), 1)
        assert producer.counts["hits"] == 6 * turn
        assert turn or consumer.counts["bytes_received"] == 3 * 2 * 2 * BLOCK * 32
        assert consumer.counts["saves"] == 6
        producer.forget()


def test_a_prefill_that_nobody_asks_for_expires_and_decode_then_computes(start):
    producer, consumer = start(pushing(handoff_timeout=0.2)), start(pushing())
    params = prefill(producer)
    assert producer.blocks_in_use
    run(producer, until=lambda: producer.counts["expiries"] == 1)
    assert producer.blocks_in_use == 0
    answer = consumer.add(TOKENS, 1, params)
    run(consumer)  # The prefill instance is idle, and takes no step.
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))
    assert not consumer.counts["expiries"]


def test_fixed_ports_leave_one_for_each_rank(start):
    port = free_port(9)
    fixed = {"listen": f"127.0.0.1:{port}", "notify_port": port + 3, "tcp": {"port": port + 6}}
    producer, consumer = start(pushing()), start(pushing(**fixed), tp=2)
    answer = consumer.add(TOKENS, 1, prefill(producer))
    run(producer, consumer)
    assert answer.computed == 1
    # The scheduler takes no pushes, so it leaves the first notify port and tcp port alone.
    for free in (port + 3, port + 6):
        socket.create_server(("127.0.0.1", free)).close()
    for taken in (port + offset for offset in (0, 1, 2, 4, 5, 7, 8)):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", taken))


def test_decode_computes_when_the_prefill_never_comes(start):
    producer, consumer = start(pushing()), start(pushing(handoff_timeout=2))
    answer = consumer.add(TOKENS, 1, where(producer, consumer) | {"transfer_id": "never"})
    run(producer, consumer)
    assert (answer.tokens, answer.computed) == (continuation(TOKENS, 1), len(TOKENS))


@pytest.mark.parametrize(
    "change",
    [
        {"transfer_id": None},
        {"transfer_id": 7},
        {"transfer_id": "x" * 1000},
        {"transfer_id": "\ud800"},
        {"remote_host": None},
        {"remote_host": ["127.0.0.1"]},
        {"remote_port": "80"},
        {"remote_port": 1 << 40},
        {"do_remote_prefill": "yes"},
        {"do_remote_decode": True},
        {"do_remote_decode": True, "do_remote_prefill": False},
    ],
    ids=lambda change: ascii(change)[:40],
)
def test_bad_parameters_fail_their_request_alone(pair, change):
    producer, consumer = pair
    params = prefill(producer)
    bad, good = consumer.add(TOKENS, 1, params | change), consumer.add(TOKENS, 1, params)
    run(*pair)
    assert (bad.reason, bad.tokens) == ("error", [])
    assert (good.tokens, good.computed) == (continuation(TOKENS, 1), 1)
    assert producer.blocks_in_use == consumer.blocks_in_use == 0


@pytest.mark.parametrize(
    "other", [{"tokens": prompt(100, 1)}, {"tokens": TOKENS, "cache_salt": "s"}]
)
def test_another_requests_id_gets_no_kv_and_takes_none_away(pair, other):
    producer, consumer = pair
    params = prefill(producer)
    thief = consumer.add(count=1, params=params, **other)
    twin = producer.add(prompt(50), 1, OFFER | {"transfer_id": params["transfer_id"]})
    run(*pair, until=lambda: thief.reason and twin.reason)
    assert (thief.tokens, thief.computed) == (continuation(other["tokens"], 1), len(TOKENS))
    assert twin.reason == "error" and not consumer.counts["receipts"]
    owner = consumer.add(TOKENS, 1, params)
    run(*pair)
    assert (owner.tokens, owner.computed) == (continuation(TOKENS, 1), 1)


@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
def test_a_prompt_that_renders_differently_is_computed_and_its_prefill_is_freed(pair, at_once):
    producer, consumer = pair
    other = [*TOKENS[:50], 7, *TOKENS[51:]]
    if at_once:
        params = where(producer, consumer) | {"transfer_id": "t"}
        producer.add(TOKENS, 1, OFFER | {"transfer_id": "t"})
    else:
        params = prefill(producer)
    answer = consumer.add(other, 3, params | {"remote_only_sequence": True})
    run(*pair)
    assert not producer.blocks_in_use
    assert answer.tokens == continuation(other, 3) and consumer.counts["recomputes"] == 1
    assert not producer.counts["expiries"] and not consumer.counts["expiries"]


def test_no_request_makes_an_instance_contact_an_unlisted_address(start):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        consumer = start(pushing(peers=[f"127.0.0.1:{free_port()}"], timeout=1))
        params = {"do_remote_prefill": True, "transfer_id": "t", "remote_host": "127.0.0.1"}
        answer = consumer.add(TOKENS, 1, params | {"remote_port": bystander.getsockname()[1]})
        run(consumer)
        assert answer.reason == "error"
        bystander.settimeout(0.3)
        with pytest.raises(TimeoutError):
            bystander.accept()


def test_a_peer_with_another_model_is_refused_at_start_up(start, monkeypatch):
    monkeypatch.setattr("xferkit.vllm.contacts._START_UP_SECONDS", 30)
    address = f"127.0.0.1:{free_port(2)}"
    start(pushing(listen=address))
    start(pushing(peers=[address]))
    with pytest.raises(ConfigError, match="differs from this instance in: weights"):
        start(pushing(peers=[address], weights_id="other"))


@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "async scheduling"])
@pytest.mark.parametrize("other", ["full", "window", "state"])
def test_aborts_and_preemptions_on_either_side_give_no_wrong_token(start, other, overlap):
    model, config = Model(layers=(other, "full")), pushing(handoff_timeout=2, timeout=2)
    engines = [start(config, model, tp=2, blocks=90, batch=64, overlap=overlap) for _ in "pd"]
    (producer, consumer), chance, asked = engines, random.Random(2), []
    address = where(producer, consumer)
    for number in range(40):
        tokens, name = prompt(400, chance.randrange(30))[: chance.randrange(1, 400)], f"t{number}"
        first = producer.add(tokens, 1, OFFER | {"transfer_id": name})
        second = consumer.add(tokens, chance.randrange(1, 60), address | {"transfer_id": name})
        asked.append((tokens, second))
        steps = iter(range(chance.randrange(30), -1, -1))
        run(*engines, until=lambda steps=steps: not next(steps))
        for engine, answer in ((producer, first), (consumer, second)):
            if chance.random() < 0.2:
                engine.abort(answer)
    run(*engines)
    for tokens, answer in asked:
        assert answer.tokens == continuation(tokens, len(answer.tokens))
        assert answer.reason in ("length", "abort")
    assert producer.blocks_in_use == consumer.blocks_in_use == 0
    assert consumer.counts["receipts"]
