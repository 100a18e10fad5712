"""Drives the sender's table: takes the callers' pushes, and gives the table peers and ticks."""

from __future__ import annotations

import ctypes
import functools
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from xferkit.contracts.staging import Fence
from xferkit.errors import InputError
from xferkit.push.driver.base import Driver, Figures, Parts
from xferkit.push.driver.call import Call, wait_for
from xferkit.push.driver.peer import Peer
from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import LIVE, PeerState, Transfer, TransferState
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.staging.regions import checksum
from xferkit.staging.values import Value, as_source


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
        self._pid = os.getpid()
        new_serial = functools.partial(random.Random().getrandbits, 63)
        self._table = SenderTable(self._settings.timeout, new_serial)
        self._peers: dict[PeerState, Peer] = {}
        # What begins each transfer that has been posted to the loop, by id. Any thread adds to it.
        self._posted: dict[str, Callable[[float], Transfer]] = {}
        self._unreleased: list[Writer] = []  # Open writers, and closed ones that still have a job.
        self.counts.update(
            pushes=0, failures=0, cancelled_pushes=0, bytes_pushed=0, write_batches=0
        )
        self._call(self._start)

    def begin(self, transfer: Transfer, value: Value | None) -> Ticket:
        transfer.call = Call(functools.partial(self._post, self._table.cancel, transfer))
        fences: Sequence[Fence] = ()
        # A probe is there to try the transport. And of several receivers, none may get the value
        # before all have agreed to take it.
        alone = len(transfer.to) == 1 and not transfer.probe
        if alone and transfer.nbytes <= m.MAX_ENCLOSED_BYTES and self.parts.is_plain(value):
            data = ctypes.string_at(value.data_ptr(), transfer.nbytes)
            transfer.enclosure = data, checksum(data)
        elif value is not None:
            fences = self.parts.stager.fences([value])
        self._refuse_if_closed()
        begin = functools.partial(self._begin, transfer, value, fences)
        first = self._posted.setdefault(transfer.id, begin)
        if first is begin and not self._table.find(transfer.id):
            self._post(self._begin_posted, transfer.id)
            self._refuse_if_closed()  # Another thread may have closed the loop just before that.
            return Ticket(self, transfer)
        # The id is in use, so the caller has to wait for the table's answer.
        if first is begin:
            self._posted.pop(transfer.id, None)
        self._post(self._begin_posted, transfer.id)
        return Ticket(self, self._call(begin))

    def send(self, transfer: Transfer, value: Value) -> None:
        if os.getpid() != self._pid:  # Before the fence, which a child cannot make on a GPU.
            raise InputError("this ticket belongs to the process that this one was forked from")
        if (kind := m.ValueKind.of(value)) != transfer.kind:
            raise InputError(
                f"id {transfer.id!r:.80} was reserved as {transfer.kind}, but the value is {kind}. "
                "Send what was reserved, or cancel the ticket."
            )
        if transfer.state in LIVE:
            self._post(self._supply, transfer, value, self.parts.stager.fences([value]))

    def cancel_where(self, chosen: Callable[[Transfer], bool]) -> list[str]:
        transfers = [] if self._stopped else self._call(self._cancel_where, chosen)
        for transfer in transfers:
            transfer.call.future.cancel()  # This waits for the copies that are under way.
        return [transfer.id for transfer in transfers]

    def stats(self) -> Figures:
        gauges = {"pending_pushes": len(self._table.live), "peers": len(self._peers)}
        endpoints = [writer.endpoint for writer in self._unreleased]
        return gauges, [endpoint.transport for endpoint in endpoints if endpoint]

    def drain(self) -> None:
        """Waits up to `timeout` for the pushes that have their values."""
        live = self._call(lambda _: list(self._table.live.values()))
        wait_for([transfer.call for transfer in live if transfer.supplied], self._settings.timeout)

    def close(self) -> None:
        """Cancels what has no value, and gives the rest up to `timeout` to arrive."""
        timeout = self._settings.timeout
        try:
            self._call(self._refuse_more)
            self.drain()
        finally:
            cancelled = self._call(self._cancel_where, lambda _: True)
            # Receivers that hear of it free their slots now, and not when the leases expire.
            for _ in backoff(min(timeout, 0.5)):
                if not any(state.deliveries for state in [*self._peers]):
                    break
            self._call(self._forget_all)
            deadline = time.monotonic() + timeout
            wait_for([transfer.call for transfer in cancelled], timeout)
            for writer in self._unreleased:
                writer.join(max(deadline - time.monotonic(), 0))

    def new_writer(self, peer: PeerState, pool: int, host: str, descriptor: bytes) -> Writer:
        writer = Writer(self.parts, self._table, self.counts, peer, pool)
        self._unreleased.append(writer)
        self._loop.spawn(writer.serve(host, descriptor))
        return writer

    def forget(self, peer: Peer) -> None:
        peer.close()
        del self._peers[peer.state], self._table.peers[peer.state.address]
        self._table.with_work.pop(peer.state, None)

    def _begin_posted(self, id: str, now: float) -> None:
        if begin := self._posted.get(id):
            try:
                begin(now)
            finally:
                self._posted.pop(id, None)

    def _begin(
        self, new: Transfer, value: Value | None, fences: Sequence[Fence], now: float
    ) -> Transfer:
        transfer = self._table.begin(new, now)
        if self._closed and transfer is new:  # Another thread has begun to close meanwhile.
            self._table.cancel(transfer, now)
        elif value is not None:
            self._supply(transfer, value, fences, now)
        return transfer

    def _supply(
        self, transfer: Transfer, value: Value, fences: Sequence[Fence], now: float
    ) -> None:
        if self._table.supply(transfer, now):
            call: Call = transfer.call
            call.value, call.started_at = value, now
            if fences:
                self._loop.spawn(self._await_source(transfer, fences))
            else:
                self._table.source_ready(transfer, now)

    async def _await_source(self, transfer: Transfer, fences: Sequence[Fence]) -> None:
        error = await self._await_caller(transfer.call, fences, self._settings.timeout)
        now = time.monotonic()
        if error:
            self._table.fail(transfer, type(error)(f"push {transfer.id!r:.80}: {error}"), now)
        else:
            self._table.source_ready(transfer, now)

    def _refuse_more(self, now: float) -> None:
        self._closed = True
        self._cancel_where(lambda transfer: not transfer.supplied, now)

    def _cancel_where(self, chosen: Callable[[Transfer], bool], now: float) -> list[Transfer]:
        transfers = list(filter(chosen, self._table.live.values()))
        for transfer in transfers:
            self._table.cancel(transfer, now)
        return transfers

    def flush(self) -> None:
        table = self._table
        while table.with_work:
            state, _ = table.with_work.popitem()
            if peer := self._peers.get(state):
                peer.flush(time.monotonic())
                table.with_work.pop(state, None)  # Small writes have just listed it again.
            elif table.peers.get(state.address) is state and not self._stopped:
                self._add_peer(state)
        for transfer in table.decided:
            error = None
            if transfer.state is TransferState.DONE:
                self.counts["pushes"] += 1
                self.counts["bytes_pushed"] += transfer.nbytes * len(transfer.to)
                self.counts["bytes_pushed"] -= transfer.spared_bytes
                self._time_call("push_seconds", transfer.call)
            else:
                self.counts["failures" if transfer.error else "cancelled_pushes"] += 1
                error = transfer.error or CancelledError()
            transfer.call.end(None, error)
        table.decided.clear()

    def _add_peer(self, state: PeerState) -> None:
        peer = Peer(self.parts.control, self.parts.notify, self._table, state, self)
        self._peers[state] = peer
        peer.open(time.monotonic())

    def _tick(self, now: float) -> float:
        self._table.tick(now)
        pause = min(self._settings.timeout / 8, 0.25)
        for state, peer in list(self._peers.items()):
            interval = self._table.repeat_interval(state)
            pause = min(pause, interval / 2)
            if not peer.keep_up(interval, now):
                self.forget(peer)
            elif state.ready:  # Its writer may just have been closed.
                self._table.with_work[state] = None
        self._unreleased = [one for one in self._unreleased if not one.released.is_set()]
        return pause

    def _forget_all(self, _: float) -> None:
        for peer in list(self._peers.values()):
            self.forget(peer)
        self._table.tombstones.clear()
        self._stop()
