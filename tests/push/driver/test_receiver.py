"""The receiver's promises, between connectors of one process."""

import threading

import pytest
import torch

from tests.push.party import MIB, PATIENCE, TIMEOUT
from tests.support import eventually, pattern, poisoned, same
from xferkit import DeadlineExceeded, InputError, TransferError
from xferkit_plugins.host import HostStaging
from xferkit_plugins.tcp import TcpTransport

POOL = 4 * MIB
SMALL = pattern((2048,))


def of(nbytes, seed=0):
    return pattern((nbytes,), torch.uint8, seed)


def incoming(rx):
    return list(rx._transport().receiver._table.incoming.values())


def test_a_full_pool_holds_pushes_back_until_values_are_received(tx, rx):
    values = [of(POOL // 2, seed) for seed in range(5)]
    futures = [tx.push(str(n), value, to=rx.address) for n, value in enumerate(values)]
    for n, value in enumerate(values[:3]):
        futures[n + 1].result(PATIENCE)
        assert rx.stats()["pool_used_bytes"] == POOL and not futures[n + 2].done()
        assert same(rx.receive(str(n)).result(PATIENCE), value)
    futures[4].result(PATIENCE)


def test_a_push_that_never_gets_room_says_so(connect, rx, tx, clock):
    tx.push("filler", of(POOL), to=rx.address).result(PATIENCE)
    hasty = connect(timeout=TIMEOUT / 2)
    future = hasty.push("id", SMALL, to=rx.address)
    (peer,) = eventually(lambda: [*hasty._transport()._sender._table.peers.values()])
    eventually(lambda: all(delivery.queued is not None for delivery in peer.deliveries.values()))
    clock.skip(TIMEOUT / 2)
    with pytest.raises(DeadlineExceeded, match=r"had no room in its pool.*pool_size"):
        future.result(PATIENCE)


def test_a_lease_is_renewed_while_its_sender_lives(tx, rx, clock):
    ticket = tx.reserve("id", SMALL.shape, SMALL.dtype, to=rx.address)
    (push,) = eventually(lambda: incoming(rx))
    for _ in range(5):
        clock.skip(TIMEOUT / 3)
        eventually(lambda: push.deadline > clock() + 0.8 * TIMEOUT)
    ticket.send(SMALL)
    assert same(rx.receive("id").result(PATIENCE), SMALL)
    assert rx.stats()["expiries"] == 0


def test_a_value_that_nobody_collects_expires_while_the_receiver_is_idle(tx, connect):
    rx = connect(listen="127.0.0.1:0", hold_timeout=0.1)
    tx.push("id", SMALL, to=rx.address).result(PATIENCE)
    eventually(lambda: not incoming(rx))
    assert [rx.stats()[name] for name in ("expiries", "pool_used_bytes")] == [1, 0]
    with pytest.raises(DeadlineExceeded, match="nothing was pushed under that id"):
        rx.receive("id", timeout=0.05).result(PATIENCE)


@pytest.mark.parametrize("nbytes", [20_000, MIB, 2 * POOL])
@pytest.mark.parametrize("asked_first", [False, True])
def test_damaged_bytes_are_never_published(tx, rx, monkeypatch, nbytes, asked_first):
    write = TcpTransport.write

    def damage(transport, extents):
        for extent in extents:
            extent.source.view[-1] ^= 1
        return write(transport, extents)

    monkeypatch.setattr(TcpTransport, "write", damage)
    into = poisoned((nbytes,), torch.uint8)
    waiting = rx.receive("id", into) if asked_first else None
    future = tx.push("id", of(nbytes), to=rx.address)
    if nbytes > POOL:
        waiting = waiting or rx.receive("id", into)
    for one in filter(None, (future, waiting)):
        assert isinstance(one.exception(PATIENCE), TransferError)
    assert "did not match their checksum" in str((waiting or future).exception())
    assert same(into, poisoned((nbytes,), torch.uint8))
    assert [rx.stats()[name] for name in ("corrupt", "receipts", "held_values")] == [1, 0, 0]


def test_a_value_that_is_damaged_while_it_is_held_is_never_published(tx, rx):
    tx.push("id", SMALL, to=rx.address).result(PATIENCE)
    incoming(rx)[0].grant.slot.view[7] ^= 1
    with pytest.raises(TransferError, match="checksum"):
        rx.receive("id").result(PATIENCE)


def test_a_value_larger_than_the_pool_is_streamed_only_into_a_destination(tx, rx):
    value = of(5 * POOL + 3)
    future = tx.push("id", value, to=rx.address)
    with pytest.raises(InputError, match="Pass into=, which streams it"):
        rx.receive("id").result(PATIENCE)
    into = poisoned(value.shape, value.dtype)
    assert rx.receive("id", into).result(PATIENCE) is into
    assert future.result(PATIENCE) is None and same(into, value)


@pytest.mark.parametrize("into", [poisoned((2047,)), poisoned((2048,), torch.bfloat16)])
def test_a_destination_that_does_not_fit_loses_nothing(tx, rx, into):
    tx.push("id", SMALL, to=rx.address)
    with pytest.raises(InputError, match=r"the value is float16 of shape \[2048\]"):
        rx.receive("id", into).result(PATIENCE)
    assert same(rx.receive("id").result(PATIENCE), SMALL)


def test_a_cancelled_receive_leaves_its_destination_alone_and_the_value_for_the_next(tx, rx):
    into = poisoned(SMALL.shape)
    waiting = rx.receive("id", into)
    with pytest.raises(InputError, match="another receive waits"):
        rx.receive("id")
    assert waiting.cancel()
    tx.push("id", SMALL, to=rx.address).result(PATIENCE)
    assert same(rx.receive("id").result(PATIENCE), SMALL) and same(into, poisoned(SMALL.shape))


def test_a_receive_is_not_done_while_a_copy_still_touches_its_destination(
    tx, rx, clock, monkeypatch
):
    copying, go_on, scatter = threading.Event(), threading.Event(), HostStaging.scatter

    def dawdle(*arguments):
        copying.set()
        go_on.wait(PATIENCE)
        scatter(*arguments)

    monkeypatch.setattr(HostStaging, "scatter", dawdle)
    waiting = rx.receive("id", poisoned((MIB,), torch.uint8), timeout=5 * PATIENCE / 2)
    tx.push("id", of(MIB), to=rx.address)
    assert copying.wait(PATIENCE)
    clock.skip(10 * PATIENCE + TIMEOUT)
    eventually(lambda: rx.stats()["failures"] == 1)
    assert not waiting.done() and rx.stats()["pool_used_bytes"] == MIB
    go_on.set()
    assert isinstance(waiting.exception(PATIENCE), TransferError)
    eventually(lambda: rx.stats()["pool_used_bytes"] == 0)


def test_closing_cancels_receives_and_fails_pushes(tx, rx, clock):
    waiting = rx.receive("other")
    ticket = tx.reserve("id", [1], torch.uint8, to=rx.address)
    eventually(lambda: incoming(rx))
    rx.close()
    assert waiting.cancelled()
    clock.skip()
    assert isinstance(ticket.future.exception(PATIENCE), TransferError)


def test_arrivals_can_be_watched_listed_and_discarded_but_probes_leave_nothing(tx, rx):
    seen, seen_late = [], []
    rx.watch_arrivals(seen.append)
    tx._transport().probe(rx.address).result(PATIENCE)
    tx.push("id", SMALL, to=rx.address).result(PATIENCE)
    rx.watch_arrivals(seen_late.append)
    assert eventually(lambda: seen) == eventually(lambda: seen_late) == ["id"]
    assert rx.arrivals() == {"id": (SMALL.dtype, (2048,))}
    assert (rx.discard("id"), rx.discard("id")) == (True, False)
    assert [rx.stats()[name] for name in ("receipts", "pool_used_bytes")] == [1, 0]
