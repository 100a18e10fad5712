"""The sender's promises, between connectors of one process."""

import concurrent.futures
import gc
import os
import socket
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from tests.push.party import MIB, PATIENCE, TIMEOUT
from tests.support import eventually, pattern, same
from xferkit import Connector, DeadlineExceeded, InputError, TransferError
from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit_plugins.host import HostStaging
from xferkit_plugins.tcp import TcpTransport

# Too large to be enclosed in its reservation.
VALUE = pattern((64, 160))


def reserve(tx, id, to, **more):
    return tx.reserve(id, VALUE.shape, VALUE.dtype, to=to, **more)


def received(rx, id):
    return rx.receive(id).result(PATIENCE)


def await_used(rx, nbytes):
    eventually(lambda: rx.stats()["pool_used_bytes"] == nbytes)


def test_a_ticket_may_be_sent_before_or_after_its_grant(tx, rx):
    reserve(tx, "early", rx.address).send(VALUE).result(PATIENCE)
    ticket = reserve(tx, "late", rx.address)
    await_used(rx, 2 * VALUE.nbytes)
    assert ticket.send(VALUE) is ticket.future
    assert same(received(rx, "early"), VALUE) and same(received(rx, "late"), VALUE)


class Event:
    """As a CUDA event: the kernel that fills a source has not run until it is set."""

    def __init__(self):
        self.done = False
        self.queries = 0

    def query(self):
        self.queries += 1
        return self.done


@pytest.fixture
def event(monkeypatch):
    event = Event()
    monkeypatch.setattr(HostStaging, "fence", lambda *_: event)
    return event


def test_a_source_is_read_only_after_its_ready_event_and_nobody_waits_for_that(
    tx, rx, event, monkeypatch
):
    source = torch.zeros_like(VALUE)
    future = tx.push("fenced", source, to=rx.address)
    monkeypatch.setattr(HostStaging, "fence", lambda *_: None)
    tx.push("unfenced", VALUE, to=rx.address).result(PATIENCE)
    eventually(lambda: event.queries > 2)
    assert not future.done()
    source.copy_(VALUE)
    event.done = True
    assert same(received(rx, "fenced"), VALUE)


def test_a_ready_event_that_never_comes_fails_the_push(tx, rx, event, clock):
    future = tx.push("id", VALUE, to=rx.address)
    await_used(rx, VALUE.nbytes)
    clock.skip()
    assert isinstance(future.exception(PATIENCE), TransferError)
    await_used(rx, 0)


def test_the_same_id_again_is_the_same_transfer(tx, rx):
    first = tx.push("id", VALUE, to=rx.address)
    assert tx.push("id", VALUE, to=[rx.address]) is first
    first.result(PATIENCE)
    assert tx.push("id", torch.zeros_like(VALUE), to=rx.address) is first
    assert reserve(tx, "id", rx.address).future is first
    assert same(received(rx, "id"), VALUE)
    assert (tx.stats()["pushes"], rx.stats()["receipts"]) == (1, 1)


@pytest.mark.parametrize("ended", [False, True])
def test_the_same_id_with_another_destination_or_shape_is_an_error(tx, rx, connect, ended):
    ticket = reserve(tx, "id", rx.address)
    if ended:
        ticket.send(VALUE).result(PATIENCE)
    other = connect(listen="127.0.0.1:0").address
    for value, to in (VALUE, other), (VALUE.T, rx.address), (VALUE.bfloat16(), rx.address):
        with pytest.raises(InputError, match=r"already stands for float16 of shape \[64, 160\]"):
            tx.push("id", value, to=to)
    with pytest.raises(InputError, match="was reserved as"):
        ticket.send(VALUE[1:])
    ticket.send(VALUE)
    assert same(received(rx, "id"), VALUE)


def test_one_source_feeds_several_transfers_and_one_transfer_several_receivers(tx, connect):
    receivers = [connect(listen="127.0.0.1:0") for _ in range(3)]
    tickets = [reserve(tx, id, [one.address for one in receivers]) for id in "ab"]
    for ticket in tickets:
        ticket.send(VALUE).result(PATIENCE)
    assert all(same(received(one, id), VALUE) for one in receivers for id in "ab")
    assert tx.stats()["bytes_pushed"] == 6 * VALUE.nbytes


def test_a_source_is_held_until_every_receiver_has_ended_and_let_go_then(tx, rx, connect):
    full = connect(listen="127.0.0.1:0")
    tx.push("filler", torch.zeros(MIB), to=full.address).result(PATIENCE)
    source = VALUE.clone()
    memory = weakref.ref(source.untyped_storage())
    future = tx.push("id", source, to=[rx.address, full.address])
    del source
    assert same(received(rx, "id"), VALUE)
    assert memory() is not None and not future.done()
    received(full, "filler")
    future.result(PATIENCE)
    eventually(lambda: memory() is None)
    assert same(received(full, "id"), VALUE)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_source_is_let_go_when_its_push_does_not_arrive(tx, unused_address, clock, ending):
    source = VALUE.clone()
    memory = weakref.ref(source.untyped_storage())
    future = tx.push("id", source, to=unused_address)
    del source
    future.cancel() if ending == "cancel" else clock.skip()
    assert concurrent.futures.wait([future], PATIENCE).done
    assert memory() is None


def test_when_one_receiver_refuses_the_others_are_cancelled(tx, rx, connect):
    refusing = connect(listen="127.0.0.1:0")
    connect().push("id", VALUE, to=refusing.address).result(PATIENCE)
    future = tx.push("id", VALUE, to=[rx.address, refusing.address])
    with pytest.raises(TransferError, match=f"{refusing.address} refused it: it holds another"):
        future.result(PATIENCE)
    peers = tx._transport()._sender._table.peers
    eventually(lambda: not any(peer.deliveries for peer in [*peers.values()]))
    assert [rx.stats()[name] for name in ("pool_used_bytes", "receipts")] == [0, 0]


def test_transfers_that_are_ready_together_are_written_together(tx, rx, monkeypatch):
    batches, write, connected = [], TcpTransport.write, threading.Event()
    connect = TcpTransport.connect
    monkeypatch.setattr(TcpTransport, "connect", lambda *a: (connected.wait(PATIENCE), connect(*a)))
    monkeypatch.setattr(TcpTransport, "write", lambda *a: batches.append(len(a[1])) or write(*a))
    futures = [tx.push(str(number), VALUE, to=rx.address) for number in range(20)]
    peer = eventually(lambda: tx._transport()._sender._table.peers.get(rx.address))
    eventually(lambda: sum(map(len, [*peer.ready.values()])) == 20)
    connected.set()
    assert [future.result(PATIENCE) for future in futures] == [None] * 20
    assert batches == [20]


def test_waiting_transfers_are_cancelled_singly_by_request_and_at_close(tx, rx):
    requests = {"a": "one", "b": "two", "c": "two", "d": "three", "e": None}
    tickets = {id: reserve(tx, id, rx.address, request=name) for id, name in requests.items()}
    await_used(rx, 5 * VALUE.nbytes)
    assert tickets["a"].cancel()
    await_used(rx, 4 * VALUE.nbytes)
    assert (tx.cancel("two"), tx.cancel("two")) == (["b", "c"], [])
    await_used(rx, 2 * VALUE.nbytes)
    assert [id for id in tickets if tickets[id].future.cancelled()] == ["a", "b", "c"]
    assert tickets["a"].send(VALUE).cancelled()
    tx.close()
    assert all(ticket.future.cancelled() for ticket in tickets.values())
    assert tx.stats()["cancelled_pushes"] == 5


def test_a_cancel_reaches_a_waiting_receive(tx, rx):
    waiting, ticket = rx.receive("id"), reserve(tx, "id", rx.address)
    await_used(rx, VALUE.nbytes)
    ticket.cancel()
    with pytest.raises(TransferError, match="its sender cancelled it"):
        waiting.result(PATIENCE)


def test_a_push_that_has_arrived_cannot_be_cancelled(tx, rx):
    future = tx.push("id", VALUE, to=rx.address, request="request")
    future.result(PATIENCE)
    assert (future.cancel(), tx.cancel("request")) == (False, [])
    assert same(received(rx, "id"), VALUE)


def test_a_failure_is_reported_exactly_once(tx, connect, clock):
    receivers = [connect(listen="127.0.0.1:0") for _ in range(2)]
    to, reports = [one.address for one in receivers], []
    ticket = reserve(tx, "id", to)
    ticket.future.add_done_callback(reports.append)
    for receiver in receivers:
        await_used(receiver, VALUE.nbytes)
    for receiver in receivers:
        receiver.close()
    clock.skip()
    assert isinstance(ticket.future.exception(PATIENCE), TransferError)
    assert tx.push("id", VALUE, to=to) is ticket.future and not ticket.cancel()
    clock.skip(11 * TIMEOUT)
    eventually(lambda: tx.stats()["peers"] == 0)
    assert (reports, tx.stats()["failures"]) == ([ticket.future], 1)


def test_a_push_to_nobody_fails_by_its_deadline_and_says_where_it_went(connect, unused_address):
    future = connect(timeout=0.2).push("id", VALUE, to=unused_address)
    with pytest.raises(DeadlineExceeded, match=f"{unused_address} did not answer.*Waited 0.2 s"):
        future.result(PATIENCE)


def test_a_push_waits_for_a_receiver_that_starts_late(tx, connect, unused_address):
    tx.push("id", VALUE, to=unused_address)
    assert same(received(connect(listen=unused_address), "id"), VALUE)


def test_a_write_in_doubt_fails_its_push_and_its_buffer_is_never_used_again(tx, rx, monkeypatch):
    regions, write = [], TcpTransport.write

    def break_once(transport, extents):
        regions.append(extents[0].source.address)
        if len(regions) == 1:
            raise OSError("the cable broke")
        return write(transport, extents)

    monkeypatch.setattr(TcpTransport, "write", break_once)
    with pytest.raises(TransferError, match="the cable broke"):
        tx.push("first", VALUE, to=rx.address).result(PATIENCE)
    eventually(lambda: not any(t.name == "xferkit-write" for t in threading.enumerate()))
    gc.collect()
    tx.push("second", VALUE, to=rx.address)
    assert same(received(rx, "second"), VALUE)
    assert abs(regions[0] - regions[1]) >= 4 * MIB


def test_a_write_that_times_out_says_so_even_if_the_one_behind_it_reports_first(
    connect, monkeypatch
):
    tx, rx = connect(tcp={"streams": 1}), connect(listen="127.0.0.1:0", pool_size=16 * MIB)
    both_begun, failed, carry = threading.Barrier(2), threading.Event(), Writer._carry

    def time_out(*_):
        raise TimeoutError("it has stalled")

    def report_doubt_last(*arguments):
        both_begun.wait(PATIENCE)
        results = carry(*arguments)
        if any(result.doubt for result in results.values()):
            failed.wait(PATIENCE)
        return results

    monkeypatch.setattr(TcpTransport, "write", time_out)
    monkeypatch.setattr(Writer, "_carry", report_doubt_last)
    push = tx.push("id", pattern((2, m.MAX_FRAGMENT_BYTES), torch.uint8), to=rx.address)
    error = push.exception(PATIENCE)
    failed.set()
    assert isinstance(error, DeadlineExceeded) and "it has stalled" in str(error)


@pytest.mark.parametrize("nbytes", [0, 1, m.MAX_ENCLOSED_BYTES])
def test_a_small_value_travels_in_its_reservation(tx, rx, nbytes):
    values = [pattern((nbytes,), torch.uint8, seed) for seed in range(200)]
    waiting = rx.receive("0", torch.zeros_like(values[0]))
    for future in [tx.push(str(n), value, to=rx.address) for n, value in enumerate(values)]:
        future.result(PATIENCE)
    arrived = [waiting.result(PATIENCE), *(received(rx, str(n)) for n in range(1, 200))]
    assert all(map(same, arrived, values))
    assert tx.stats()["write_batches"] == 0


def test_a_small_value_that_finds_no_room_is_written_when_there_is_some(tx, rx):
    tx.push("filler", torch.zeros(MIB), to=rx.address).result(PATIENCE)
    future = tx.push("small", VALUE[0], to=rx.address)
    eventually(lambda: len(rx._transport().receiver._table.incoming) == 2)
    assert not future.done() and rx.discard("filler")
    assert same(received(rx, "small"), VALUE[0])


def test_a_large_value_is_written_on_several_streams_at_once(connect, monkeypatch):
    together, write = threading.Barrier(4), TcpTransport.write
    monkeypatch.setattr(TcpTransport, "write", lambda *a: (together.wait(PATIENCE), write(*a))[1])
    rx, value = connect(listen="127.0.0.1:0", pool_size=16 * MIB), pattern((8 * MIB,))
    connect().push("id", value, to=rx.address).result(PATIENCE)
    assert same(received(rx, "id"), value)


def test_a_receiver_that_returns_under_its_name_at_another_address_is_found(
    tx, connect, clock, monkeypatch
):
    hosts, look_up = ["127.0.0.2"], socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *a, **k: look_up(hosts[-1] if host == "pod.test" else host, *a, **k),
    )
    first = connect(listen="127.0.0.2:0")
    port = first.address.rpartition(":")[2]
    tx.push("before", VALUE, to=f"pod.test:{port}").result(PATIENCE)
    first.close()
    future = tx.push("meanwhile", VALUE, to=f"pod.test:{port}")
    second = connect(listen=f"127.0.0.3:{port}")
    hosts.append("127.0.0.3")
    clock.skip(2)
    future.result(PATIENCE)
    assert same(received(second, "meanwhile"), VALUE)


def test_an_idle_receiver_is_forgotten_and_found_again(tx, rx, clock):
    tx.push("first", VALUE, to=rx.address).result(PATIENCE)
    clock.skip(11 * TIMEOUT)
    eventually(lambda: tx.stats()["peers"] == 0)
    tx.push("second", VALUE, to=rx.address)
    assert same(received(rx, "second"), VALUE)


def test_closing_lets_pushes_arrive(tx, rx):
    futures = [tx.push(str(number), VALUE, to=rx.address) for number in range(10)]
    tx.close()
    assert [future.result(0) for future in futures] == [None] * 10
    with pytest.raises(InputError, match="closed"):
        tx.push("late", VALUE, to=rx.address)


def test_a_callback_may_push_and_may_close(tx, rx):
    def go_on(_):
        tx.push("second", VALUE, to=rx.address)
        tx.close()

    ticket = reserve(tx, "first", rx.address)
    ticket.future.add_done_callback(go_on)
    ticket.send(VALUE)
    assert same(received(rx, "second"), VALUE)
    eventually(lambda: not any(t.name == "xferkit-close" for t in threading.enumerate()))


def test_a_connector_that_is_collected_on_its_own_loop_still_closes(connect):
    before = set(threading.enumerate())
    dropped = Connector(transport="tcp", listen="127.0.0.1:0", pool_size=MIB)
    address = dropped.address
    loop, held = dropped._transport().control.loop, [dropped]
    del dropped
    loop.call(held.clear)
    eventually(lambda: set(threading.enumerate()) <= before)
    assert connect(listen=address).address == address


def test_a_push_arrives_though_its_process_forks_and_exits_without_closing(rx):
    script = """if True:
        import os, sys, torch, xferkit
        tx = xferkit.Connector(transport="tcp", listen="127.0.0.1:0", timeout=60)
        tx.push("first", torch.ones(9), to=sys.argv[1]).result()
        if not os.fork():
            sys.exit()
        os.wait()
        tx.push("to itself", torch.ones(9), to=tx.address).result()
        tx.push("last", torch.ones(9), to=sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", script, rx.address], check=True, env=os.environ)
    assert rx.stats()["receipts"] == 2


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_many_threads_push_and_receive_through_a_small_pool(connect, transport):
    rx = connect(transport=transport, listen="127.0.0.1:0", pool_size=MIB)
    senders = [connect(transport=transport) for _ in range(2)]

    def carry(number):
        value = pattern((number * 7919 % 400_000,), seed=number)
        future = senders[number % 2].push(str(number), value, to=rx.address)
        arrived = rx.receive(str(number), torch.empty_like(value) if number % 3 else None)
        return future.result(PATIENCE) is None and same(arrived.result(PATIENCE), value)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(carry, range(200)))
    await_used(rx, 0)
