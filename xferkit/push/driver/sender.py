"""Drives the sender's table: takes the callers' pushes, and gives the table peers and a clock."""

from __future__ import annotations

import ctypes
import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from xferkit.contracts.push import Transport
from xferkit.contracts.staging import Fence
from xferkit.errors import InputError
from xferkit.push.driver.base import Driver, Parts
from xferkit.push.driver.call import Call, wait_for
from xferkit.push.driver.peer import Incompatible, Peer
from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import LIVE, PeerState, State, Transfer
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.push.protocol.wire import Wire
from xferkit.runtime.address import is_numeric, resolve
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import checksum
from xferkit.staging.values import Value, as_source

_MAX_LOOKUPS = 256


class Ticket:
    """A reservation, which is kept up until it is sent or cancelled."""

    def __init__(self, sending: Sender, transfer: Transfer) -> None:
        self._sender = sending
        self._transfer = transfer

    @property
    def future(self) -> Operation[None]:
        """The one that `send` gives. A refusal shows in it even before that."""
        return self._transfer.call.future

    def send(self, value: Value) -> Operation[None]:
        """Pushes a value of the reserved shape and dtype. Only the first call's value is read."""
        self._sender.send(self._transfer, as_source(value, self._transfer.id))
        return self.future

    def cancel(self) -> bool:
        """As `Future.cancel`."""
        return self.future.cancel()


class Sender(Driver):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.lookups = Threads("resolve", _MAX_LOOKUPS)
        self._wire = Wire(self._settings.secret)
        new_serial = functools.partial(random.Random().getrandbits, 63)
        self._table = SenderTable(self._settings.timeout, new_serial)
        self._peers: dict[PeerState, Peer] = {}
        self._unreleased: list[Writer] = []  # Open writers, and closed ones that still have a job.
        self.counts.update(
            pushes=0, failures=0, cancelled_pushes=0, bytes_pushed=0, write_batches=0
        )
        self._start_clock("send")

    def begin(self, transfer: Transfer, value: Value | None) -> Ticket:
        transfer.call = Call(functools.partial(self._enter, self._table.cancel, transfer))
        fences: Sequence[Fence] = ()
        # A probe is there to try the transport. And of several receivers, none may get the value
        # before all have agreed to take it.
        alone = len(transfer.to) == 1 and not transfer.probe
        if alone and transfer.nbytes <= m.MAX_ENCLOSED_BYTES and self.is_plain(value):
            data = ctypes.string_at(value.data_ptr(), transfer.nbytes)
            transfer.enclosure = data, checksum(data)
        elif value is not None:
            fences = self.parts.stager.fences([value])
        return Ticket(self, self._enter(self._begin, transfer, value, fences))

    def send(self, transfer: Transfer, value: Value) -> None:
        self._refuse_forked_child()  # Before the fence, which a child cannot make on a GPU.
        if (kind := m.ValueKind.of(value)) != transfer.kind:
            raise InputError(
                f"id {transfer.id!r:.80} was reserved as {transfer.kind}, but the value is {kind}. "
                "Send what was reserved, or cancel the ticket."
            )
        if transfer.state in LIVE:
            self._enter(self._supply, transfer, value, self.parts.stager.fences([value]))

    def cancel_where(self, chosen: Callable[[Transfer], bool]) -> list[str]:
        transfers = self._enter(self._cancel_where, chosen)
        for transfer in transfers:
            transfer.call.future.cancel()  # This waits for the copies that are under way.
        return [transfer.id for transfer in transfers]

    def stats(self) -> tuple[dict[str, int], list[Transport]]:
        gauges = {"pending_pushes": len(self._table.live), "peers": len(self._peers)}
        endpoints = [writer.endpoint for writer in self._unreleased]
        return gauges, [endpoint.transport for endpoint in endpoints if endpoint]

    def drain(self) -> None:
        """Waits up to `timeout` for the pushes that have their values."""
        live = self._enter(lambda _: list(self._table.live.values()))
        wait_for([transfer.call for transfer in live if transfer.supplied], self._settings.timeout)

    def close(self) -> None:
        """Cancels what has no value, and gives the rest up to `timeout` to arrive."""
        timeout = self._settings.timeout
        self._closed = True
        try:
            self._enter(self._cancel_where, lambda transfer: not transfer.supplied)
            self.drain()
        finally:
            cancelled = self._enter(self._cancel_where, lambda _: True)
            # Receivers that hear of it free their slots now, and not when the leases expire.
            for _ in backoff(min(timeout, 0.5)):
                if not any(state.deliveries for state in [*self._peers]):
                    break
            self._enter(self._forget_all)
            self._stop_clock()
            self.lookups.close(0)
            deadline = time.monotonic() + timeout
            wait_for([transfer.call for transfer in cancelled], timeout)
            for writer in self._unreleased:
                writer.join(max(deadline - time.monotonic(), 0))

    def _begin(
        self, new: Transfer, value: Value | None, fences: Sequence[Fence], now: float
    ) -> Transfer:
        self._refuse_if_closed()
        transfer = self._table.begin(new, now)
        if value is not None:
            self._supply(transfer, value, fences, now)
        return transfer

    def _supply(
        self, transfer: Transfer, value: Value, fences: Sequence[Fence], now: float
    ) -> None:
        if self._table.supply(transfer, now):
            call: Call = transfer.call
            call.value, call.fences, call.started_at = value, fences, now
            if fences:
                then = functools.partial(self._on_stream, transfer)
                self._await_stream(call, self._settings.timeout, then)
            else:
                self._table.source_ready(transfer, now)

    def _on_stream(self, transfer: Transfer, error: Exception | None, now: float) -> None:
        if error:
            self._table.fail(transfer, type(error)(f"push {transfer.id!r:.80}: {error}"), now)
        else:
            self._table.source_ready(transfer, now)

    def _cancel_where(self, chosen: Callable[[Transfer], bool], now: float) -> list[Transfer]:
        transfers = list(filter(chosen, self._table.live.values()))
        for transfer in transfers:
            self._table.cancel(transfer, now)
        return transfers

    def _flush(self) -> None:
        table = self._table
        while table.with_work:
            state, _ = table.with_work.popitem()
            if peer := self._peers.get(state):
                peer.flush(time.monotonic())
                table.with_work.pop(state, None)  # Small writes have just listed it again.
            else:
                self._add_peer(state)
        for transfer in table.decided:
            error = None
            if transfer.state is State.DONE:
                self.counts["pushes"] += 1
                self.counts["bytes_pushed"] += transfer.nbytes * len(transfer.to)
                self._time_call("push_seconds", transfer.call)
            else:
                self.counts["failures" if transfer.error else "cancelled_pushes"] += 1
                error = transfer.error or CancelledError()
            self._end_call(transfer.call, None, error)
        table.decided.clear()

    def _add_peer(self, state: PeerState) -> None:
        peer = Peer(state, self._settings, self._wire, self.parts.notify, self._new_writer)
        self._peers[state] = peer
        if is_numeric(peer.where.host):
            self._connect(peer, peer.where.host, time.monotonic())
        else:
            self.later(self.lookups.submit, self._look_up, peer)

    def _new_writer(self, peer: Peer, pool: int, descriptor: bytes) -> Writer:
        writer = Writer(self, self._table, peer.state, pool, (peer.host, descriptor))
        self._unreleased.append(writer)
        return writer

    def _look_up(self, peer: Peer) -> None:
        """Runs again while the receiver is silent, since it may be back at another address."""
        try:
            host, problem = resolve(peer.where.host), ""
        except OSError as error:
            host, problem = None, f"cannot be resolved ({error}). Check the host name."
        with self as now:
            peer.looked_up_at = now
            if peer.state not in self._peers:
                return
            if host and host != peer.host:
                self._connect(peer, host, now)
            elif not peer.host:
                self._give_up(peer, problem, now)

    def _connect(self, peer: Peer, host: str, now: float) -> None:
        try:
            on_reply = functools.partial(self._on_reply, peer)
            peer.open(host, self.parts.reservation.connect(host, peer.where.port, on_reply), now)
        except Exception as error:
            self._give_up(peer, f"cannot be connected to: {error}", now)

    def _give_up(self, peer: Peer, problem: str, now: float) -> None:
        self._table.fail_deliveries(peer.state.deliveries.values(), problem, now)
        if not peer.state.deliveries:
            self._forget(peer)

    def _on_reply(self, peer: Peer, data: bytes) -> None:
        if (frame := self._wire.unpack(data)) is None:
            return
        with self as now:
            try:
                heard = peer.hear(frame, now) if peer.state in self._peers else None
            except Incompatible as error:
                self._give_up(peer, str(error), now)
                return
            if isinstance(heard, m.Welcome):
                self._table.on_welcome(peer.state, heard.boot, heard.lease, now, heard.features)
                self._tick_soon()  # Its leases may be shorter than any so far.
            elif heard:
                for reply in heard.replies:
                    if peer.prepare_for(reply, heard.descriptors, now):
                        self._table.on_reply(peer.state, reply, now)

    def _tick(self, now: float) -> float:
        self._table.tick(now)
        pause = min(self._settings.timeout / 8, 0.25)
        for state, peer in list(self._peers.items()):
            interval = self._table.repeat_interval(state)
            pause = min(pause, interval / 2)
            if not peer.keep_up(interval, now):
                self._forget(peer)
                continue
            if peer.is_silent(interval, now) and peer.looked_up_at < now - interval:
                peer.looked_up_at = math.inf
                self.later(self.lookups.submit, self._look_up, peer)
            if state.ready:  # Its writer may just have been closed.
                self._table.with_work[state] = None
        self._unreleased = [one for one in self._unreleased if not one.released.is_set()]
        return pause

    def _forget(self, peer: Peer) -> None:
        peer.close()
        del self._peers[peer.state], self._table.peers[peer.state.address]
        self._table.with_work.pop(peer.state, None)

    def _forget_all(self, _: float) -> None:
        for peer in list(self._peers.values()):
            self._forget(peer)
        self._table.tombstones.clear()
