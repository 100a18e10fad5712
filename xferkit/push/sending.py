"""Drives the sender's table: gives it channels, writers and a clock."""

from __future__ import annotations

import concurrent.futures
import functools
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from xferkit.contracts.push import Notify, Reservation
from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.metrics import Metrics
from xferkit.push import messages as m
from xferkit.push.call import Call
from xferkit.push.driver import INLINE_BYTES, Driver, spawn
from xferkit.push.end import End
from xferkit.push.peer import Incompatible, Peer
from xferkit.push.sender import LIVE, Chunk, Line, Outcome, Sender, State, Transfer
from xferkit.push.wire import Wire
from xferkit.push.writer import Writer
from xferkit.registry import Registry
from xferkit.runtime import address
from xferkit.runtime.address import Address
from xferkit.runtime.future import Operation
from xferkit.staging import Stager
from xferkit.values import Value, as_source, dtype_name

# A receiver that answers keeps its channels and its writer for this many timeouts of idleness.
_IDLE_TIMEOUTS = 10


class Ticket:
    """A reservation, which is kept up until it is sent or cancelled."""

    def __init__(self, sending: Sending, transfer: Transfer) -> None:
        self._sending = sending
        self._transfer = transfer

    @property
    def future(self) -> Operation[None]:
        """The one that `send` gives. A refusal shows in it even before that."""
        return self._transfer.handle.future

    def send(self, value: Value) -> Operation[None]:
        """Pushes a value of the reserved shape and dtype. Only the first call's value is read."""
        id = self._transfer.id
        return self._sending.send(self._transfer, as_source(value, id))

    def cancel(self) -> bool:
        """As `Future.cancel`."""
        return self.future.cancel()


class Sending(Driver):
    def __init__(
        self,
        registry: Registry,
        stager: Stager,
        metrics: Metrics,
        reservation: Reservation,
        notify: Notify,
    ) -> None:
        self._settings = settings = registry.settings
        super().__init__(metrics, settings.transport or "")
        self._stager = stager
        self._reservation = reservation
        self._notify = notify
        self._open_end = functools.partial(End, registry, stager)
        self._wire = Wire(settings.secret)
        self._table = Sender(settings.timeout, functools.partial(random.Random().getrandbits, 63))
        self._peers: dict[str, Peer] = {}
        self._unready: list[Transfer] = []
        self._ending: list[Writer] = []
        self._next_tick = 0.0
        self._closing = False
        self._counts.update(
            pushes=0, failures=0, cancelled_pushes=0, bytes_pushed=0, write_batches=0
        )
        self._start_clock("send")

    def begin(self, transfer: Transfer, value: Value | None) -> Ticket:
        transfer.handle = Call(functools.partial(self.withdraw, transfer))
        fences = () if value is None else self._stager.fences([value])
        with self as now:
            if self._closing:
                raise InputError("this connector is closed. Make a new one.")
            transfer = self._table.begin(transfer, now)
            if value is not None:
                self._supply(transfer, value, fences, now)
        return Ticket(self, transfer)

    def send(self, transfer: Transfer, value: Value) -> Operation[None]:
        if (kind := m.Kind(dtype_name(value.dtype), tuple(value.shape))) != transfer.kind:
            raise InputError(
                f"id {transfer.id!r:.80} was reserved as {transfer.kind}, but the value is {kind}. "
                "Send what was reserved, or cancel the ticket."
            )
        fences = self._stager.fences([value]) if transfer.state in LIVE else ()
        with self as now:
            self._supply(transfer, value, fences, now)
        return transfer.handle.future

    def withdraw(self, transfer: Transfer) -> None:
        with self as now:
            self._table.cancel(transfer, now)

    def cancel_where(self, chosen: Callable[[Transfer], bool]) -> list[str]:
        with self as now:
            transfers = [transfer for transfer in self._table.live.values() if chosen(transfer)]
            for transfer in transfers:
                self._table.cancel(transfer, now)
        for transfer in transfers:
            transfer.handle.future.cancel()  # Waits for copies.
        return [transfer.id for transfer in transfers]

    def stats(self) -> tuple[dict[str, int], list[End]]:
        with self._lock:
            ends = [one.end for peer in self._peers.values() for one in peer.writers.values()]
            gauges = {"pending_pushes": len(self._table.live), "peers": len(self._peers)}
        return gauges, [end for end in ends if end]

    def close(self) -> None:
        """Cancels what has no source, and gives the rest up to `timeout` to arrive."""
        with self._lock:
            self._closing = True
        self.cancel_where(lambda transfer: transfer.sourced_at is None)
        with self._lock:
            futures = [transfer.handle.future for transfer in self._table.live.values()]
        concurrent.futures.wait(futures, self._settings.timeout)
        self.cancel_where(lambda _: True)
        # Receivers that hear of it free their slots now, and not when the leases expire.
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline and any(p.line.shards for p in [*self._peers.values()]):
            time.sleep(0.002)
        self._stop_clock()
        with self._lock:
            for peer in list(self._peers.values()):
                self._forget(peer)
            self._table.tombstones.clear()
        deadline = time.monotonic() + 5
        for writer in self._ending:
            writer.join(max(deadline - time.monotonic(), 0) if writer.in_call_since is None else 0)

    def exchange(
        self, writer: Writer, chunks: Sequence[Chunk], outcomes: Sequence[Outcome]
    ) -> list[Chunk]:
        with self as now:
            for chunk, outcome in zip(chunks, outcomes, strict=True):
                self._table.wrote(chunk, outcome, now)
            if (line := self._table.lines.get(writer.address)) is None:
                return []
            batch = []
            if not writer.stopped and (first := self._table.next_ready(line, writer.pool)):
                room = writer.room(first.transfer.handle.value)
                batch = self._table.take(line, writer.pool, room)
            if line.ready:
                self._table.stirred[line] = None
            self._counts["write_batches"] += bool(batch)
        return batch

    def unreachable(self, writer: Writer, problem: str) -> None:
        with self as now:
            if writer.stopped:
                return
            writer.stop()
            shards = self._peers[writer.address].line.shards.values()
            hit = (shard for shard in shards if shard.grant and shard.grant.pool == writer.pool)
            problem = f'cannot be reached by transport "{self._transport}": {problem}'
            self._table.fail_shards(hit, problem, now)

    def _supply(self, transfer: Transfer, value: Value, fences: Sequence[Any], now: float) -> None:
        if self._table.supply(transfer, now):
            transfer.handle.value, transfer.handle.fences = value, fences
            if fences:
                self._unready.append(transfer)
                self._alarm.set()
            else:
                self._table.source_ready(transfer, now)

    def _flush(self) -> Sequence[Callable[[], object]]:
        table = self._table
        while table.stirred:
            line, _ = table.stirred.popitem()
            if (peer := self._peers.get(line.address)) is None:
                self._meet(line)
                continue
            now = time.monotonic()
            for pool in [*line.ready]:
                self._start_writing(line, self._writer(peer, pool), now)
            if line.requests or line.notices:
                peer.send(now)
            table.stirred.pop(line, None)
        if not table.decided:
            return ()
        calls = [self._settle(transfer) for transfer in table.decided]
        table.decided.clear()
        return calls

    def _start_writing(self, line: Line, writer: Writer, now: float) -> None:
        """A transfer cannot end while the lock is held, so its value needs no borrowing here."""
        table = self._table
        while shard := table.next_ready(line, writer.pool):
            value = shard.transfer.handle.value
            if shard.transfer.nbytes > INLINE_BYTES or not writer.can_copy(value):
                writer.wake()
                return
            chunk = table.take_chunk(shard)
            table.wrote(chunk, writer.copy(chunk, value), now)

    def _settle(self, transfer: Transfer) -> Callable[[], None]:
        call: Call = transfer.handle
        done = transfer.state is State.DONE
        call.value, call.fences = None, ()
        error = None if done else transfer.error or CancelledError()
        if done:
            assert transfer.sourced_at is not None
            self._counts["pushes"] += 1
            self._counts["bytes_pushed"] += transfer.nbytes * len(transfer.to)
            self._times.append(("push_seconds", time.monotonic() - transfer.sourced_at))
        else:
            self._counts["failures" if transfer.error else "cancelled_pushes"] += 1
        return functools.partial(call.outcome.decide, None, error)

    def _meet(self, line: Line) -> None:
        peer = self._peers[line.address] = Peer(line, self._settings, self._wire, self._notify)
        where = Address.parse(line.address)
        assert where
        if address.is_numeric(where.host):
            self._connect(peer, where)
        else:
            spawn("resolve", self._look_up, peer, where)

    def _look_up(self, peer: Peer, where: Address) -> None:
        try:
            found, problem = where._replace(host=address.resolve(where.host)), None
        except OSError as error:
            found, problem = where, f"cannot be resolved ({error}). Check the host name."
        with self:
            if self._peers.get(peer.line.address) is not peer:
                return
            if problem:
                self._give_up(peer, problem)
            else:
                self._connect(peer, found)

    def _connect(self, peer: Peer, where: Address) -> None:
        try:
            peer.connect(self._reservation, *where, functools.partial(self._on_reply, peer))
            peer.greet(time.monotonic())
        except Exception as error:
            self._give_up(peer, f"cannot be connected to: {error}")

    def _give_up(self, peer: Peer, problem: str) -> None:
        self._table.fail_shards(peer.line.shards.values(), problem, time.monotonic())
        if not peer.line.shards:
            self._forget(peer)

    def _on_reply(self, peer: Peer, data: bytes) -> None:
        if (frame := self._wire.unpack(data)) is None:
            return
        line = peer.line
        with self as now:
            if self._peers.get(line.address) is not peer:
                return
            try:
                heard = peer.hear(frame, now)
            except Incompatible as error:
                self._give_up(peer, str(error))
                return
            if isinstance(heard, m.Welcome):
                self._table.welcomed(line, heard.boot, heard.lease, now)
                self._next_tick = 0.0  # Its leases may be shorter than any so far.
                self._alarm.set()
            elif heard:
                for reply in heard.replies:
                    if isinstance(reply, m.Granted) and reply.serial in line.shards:
                        if reply.pool not in heard.descriptors:
                            continue
                        peer.descriptors[reply.pool] = heard.descriptors[reply.pool]
                        if line.shards[reply.serial].grant is None:
                            peer.newest_pool = reply.pool
                            self._writer(peer, reply.pool)  # It connects while the source is made.
                    self._table.on_reply(line, reply, now)

    def _writer(self, peer: Peer, pool: int) -> Writer:
        writer = peer.writers.get(pool)
        if writer is None or writer.stopped:
            if writer:
                self._ending.append(writer)
            writer = peer.writers[pool] = Writer(
                self,
                self._open_end,
                self._stager,
                address=peer.line.address,
                pool=pool,
                plain_copies=not self._settings.staging,
                pool_bytes=self._settings.pool_size,
                connect_to=(peer.host, peer.descriptors[pool], self._settings.timeout),
            )
        return writer

    def _tick(self) -> float:
        with self as now:
            waited = self._poll_sources(now)
            if now >= self._next_tick:
                self._table.tick(now)
                for peer in list(self._peers.values()):
                    self._tend(peer, now)
                self._ending = [writer for writer in self._ending if not writer.join(0)]
                intervals = map(self._table.interval, self._table.lines.values())
                self._next_tick = now + min(intervals, default=self._settings.timeout / 4) / 2
                self._next_tick = min(self._next_tick, now + 0.25)
            pause = self._next_tick - now
        return pause if waited is None else min(pause, max(waited / 4, 20e-6), 1e-3)

    def _poll_sources(self, now: float) -> float | None:
        """Gives the shortest time that a source has been waiting for its stream, if any has."""
        waits = []
        transfers, self._unready = self._unready, []
        for transfer in (one for one in transfers if one.state in LIVE):
            assert transfer.sourced_at is not None
            try:
                if all(fence.query() for fence in transfer.handle.fences):
                    self._table.source_ready(transfer, now)
                    continue
            except Exception as error:
                problem = f"push {transfer.id!r:.80}: the caller's stream failed: {error}"
                self._table.fail(transfer, TransferError(problem), now)
                continue
            if now - transfer.sourced_at > self._settings.timeout:
                problem = (
                    f"push {transfer.id!r:.80}: the work queued on the caller's stream did not "
                    "end in time. Raise timeout."
                )
                self._table.fail(transfer, DeadlineExceeded(problem), now)
            else:
                waits.append(now - transfer.sourced_at)
                self._unready.append(transfer)
        return min(waits, default=None)

    def _tend(self, peer: Peer, now: float) -> None:
        line, timeout = peer.line, self._settings.timeout
        if not line.shards:
            silent = not line.open or now - (peer.unanswered_since or now) > timeout / 2
            if silent or now - peer.used_at > _IDLE_TIMEOUTS * timeout:
                self._forget(peer)
                return
            # A writer may keep a dead receiver's pool alive, so ask after a transfer of nobody's.
            if not peer.unanswered_since and now - peer.heard_at > timeout / 2:
                peer.ask([m.Renew(0)], now)
        if not line.open and now - peer.greeted_at >= self._table.interval(line):
            peer.greet(now)
        used = {shard.grant.pool for shard in line.shards.values() if shard.grant}
        for pool in [*peer.descriptors]:
            if pool not in used and pool != peer.newest_pool:
                del peer.descriptors[pool]
                line.ready.pop(pool, None)
        for pool, writer in list(peer.writers.items()):
            since = writer.in_call_since
            if pool not in peer.descriptors or (since is not None and now - since > 2 * timeout):
                writer.stop()
            if writer.stopped:
                self._ending.append(peer.writers.pop(pool))
                self._table.stirred[line] = None

    def _forget(self, peer: Peer) -> None:
        peer.close()
        for writer in peer.writers.values():
            writer.stop()
            self._ending.append(writer)
        del self._peers[peer.line.address], self._table.lines[peer.line.address]
        self._table.stirred.pop(peer.line, None)
