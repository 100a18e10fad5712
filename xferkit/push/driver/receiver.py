"""Drives the receiver's table: takes the callers' receives, and gives it ports and threads."""

import contextlib
import functools
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import torch

from xferkit.contracts.staging import Fence
from xferkit.errors import InputError
from xferkit.push.driver.base import Driver, Figures, Parts, log
from xferkit.push.driver.call import Call, wait_for
from xferkit.push.driver.checker import Checker
from xferkit.push.driver.endpoint import open_arena
from xferkit.push.driver.listener import Gate, Send, bind, locate
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Arena, Arenas
from xferkit.push.protocol.incoming import Receive
from xferkit.push.protocol.receiver_table import MAX_INCOMING, ReceiverTable
from xferkit.push.protocol.wire import Frame, Type, batches
from xferkit.runtime.address import Address
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.runtime.loop import Pending
from xferkit.runtime.threads import Threads
from xferkit.staging.values import DTYPES, Value

# The pause after a new pool could not be opened.
_RETRY_SECONDS = 1.0

Watcher = Callable[[str], object]


class Receiver(Driver):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        settings, where = self._settings, locate(self._settings)
        self._wire = parts.control.wire
        self.gate = Gate(self._wire)
        boot, hold = secrets.randbits(63), settings.hold_timeout or settings.timeout
        self._period = min(settings.timeout / 8, hold / 8, 0.25)
        self._open_arena = functools.partial(open_arena, parts, where.host, where.advertised)
        self._table = ReceiverTable(boot, Arenas(self._open_arena()), settings.timeout, hold)
        self._replacing = False  # Whether tainted arenas are being replaced.
        # The receives that have been posted to the loop, by id. Any thread adds to it.
        self._posted: dict[str, Receive] = {}
        self._checker = Checker(parts, self._table)
        self._watchers: list[Watcher] = []
        self._unannounced: deque[tuple[Watcher, str]] = deque(maxlen=MAX_INCOMING)
        self._announcer = Threads("arrivals", 1)
        self.counts = self._table.counts
        self.counts.update(receipts=0, failures=0, bytes_received=0)
        self.counts.update(expiries=0, corrupt=0, bad_messages=0, retirements=0)
        try:
            self._call(self._start)
            notify_at = Address(where.host, settings.notify_port)
            notify_port = bind(parts.notify.listen, "notify_port", notify_at, self._hear)
            names, on_host = (settings.transport or "", settings.notify), self._table.arenas.on_host
            self.gate.terms = m.Terms(boot, settings.timeout, *names, notify_port, on_host)
            listen_at = Address(where.host, where.port)
            port = bind(parts.control.reservation.listen, "listen", listen_at, self._hear)
            self.address = str(Address(where.advertised, port))
        except BaseException:
            self.close()
            raise

    def receive(
        self, id: str, into: Value | None, kind: m.ValueKind | None, timeout: float
    ) -> Operation[Value]:
        receive = Receive(id, kind, timeout, time.monotonic())
        call = receive.call = Call(functools.partial(self._post, self._withdraw, receive))
        call.started_at = receive.progressed_at
        fences: Sequence[Fence] = ()
        if into is not None:
            call.value, fences = into, self.parts.stager.fences([into])
            receive.on_gpu, receive.destination_ready = into.device.type != "cpu", not fences
            receive.unpacks = self.parts.stager.on(into.device).packing is not None
        try:
            if self._posted.setdefault(id, receive) is receive and id not in self._table.receives:
                self._post(self._begin_posted, receive, fences)
                self._refuse_if_closed()  # Another thread may have closed the loop just before.
            else:  # The id may be in use, so the caller has to wait for the table's answer.
                self._call(self._begin, receive, fences)
        except BaseException:
            call.future.abandon()  # After a Ctrl-C the caller has no future to cancel it by.
            raise
        return call.future

    def arrivals(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        held = self._call(lambda _: [one for one in self._table.held.values() if not one.receive])
        return {push.id: (DTYPES[push.kind.dtype], push.kind.shape) for push in held}

    def discard(self, id: str) -> bool:
        return self._call(self._table.discard, id)

    def watch(self, watcher: Watcher) -> None:
        def add(_: float) -> None:
            self._watchers.append(watcher)
            self._announce(watcher, [id for id, one in self._table.held.items() if not one.receive])

        self._call(add)

    def stats(self) -> Figures:
        table = self._table
        gauges = {"held_values": len(table.held), "pending_receives": len(table.receives)}
        transports = [arena.endpoint.transport for arena in table.arenas.open.values()]
        return gauges | table.arenas.stats(), transports

    def close(self) -> None:
        deadline = time.monotonic() + self._settings.timeout
        try:
            wait_for(self._call(self._end_all), self._settings.timeout)
            self._checker.threads.close(deadline - time.monotonic())
            self._announcer.close(min(deadline - time.monotonic(), 1))  # A watcher may be slow.
        finally:
            with self._call(self._take_arenas):
                for _ in backoff(self._settings.timeout):
                    if not self._replacing:
                        break

    def _begin_posted(self, receive: Receive, fences: Sequence[Fence], now: float) -> None:
        try:
            self._begin(receive, fences, now)
        except InputError as error:  # Another thread has closed, or has named the id, meanwhile.
            receive.call.end(None, error)

    def _begin(self, receive: Receive, fences: Sequence[Fence], now: float) -> None:
        try:
            self._refuse_if_closed()
            self._table.receive(receive, now)
        finally:
            self._unlist(receive)
        if fences:
            self._loop.spawn(self._await_destination(receive, fences))
        if now + receive.timeout < self._next_tick:
            self.tick_soon()

    def _withdraw(self, receive: Receive, now: float) -> None:
        self._unlist(receive)
        self._table.withdraw(receive, CancelledError(), now)

    def _unlist(self, receive: Receive) -> None:
        if self._posted.get(receive.id) is receive:
            del self._posted[receive.id]

    async def _await_destination(self, receive: Receive, fences: Sequence[Fence]) -> None:
        if error := await self._await_caller(receive.call, fences, receive.timeout):
            failure = type(error)(f"receive {receive.id!r:.80}: {error}")
            self._table.withdraw(receive, failure, time.monotonic())
        elif self._table.receives.get(receive.id) is receive:
            self._table.destination_ready(receive)

    def _end_all(self, now: float) -> list[Call]:
        self._closed = True
        self._unannounced.clear()
        receives = list(self._table.receives.values())
        for receive in receives:
            self._table.withdraw(receive, CancelledError(), now)
        self._table.drop_all(now)
        return [receive.call for receive in receives]

    def _take_arenas(self, _: float) -> contextlib.ExitStack:
        """Gives what closes every arena, which may take too long to do on the loop."""
        self._stop()
        stack = contextlib.ExitStack()
        for arena in self._table.arenas.take_all():
            doubt = not arena.revoking and bool(arena.tainted or arena.in_use)
            stack.callback(arena.endpoint.close, doubt=doubt)
        return stack

    def _hear(self, data: bytes, reply: Send | None = None) -> None:
        """Runs on a plugin's thread."""
        self._post(self._admit, self._wire.unpack(data), reply)

    def _admit(self, frame: Frame | None, reply: Send | None, now: float) -> None:
        if self._closed:
            return
        expected = Type.REQUESTS if reply else Type.NOTICES
        if frame is None or not self.gate.admit(frame, expected, reply):
            self.counts["bad_messages"] += 1
        elif frame.type == expected:
            if reply and not self._table.unpacks:  # A plugin opens at its device's first value.
                self._table.unpacks = self.parts.stager.packs
            for message in frame.body:
                self._table.on_message(frame.session, message, now)

    def flush(self) -> None:
        table = self._table
        if table.checks.first:
            self._checker.start_checks()
        while table.replies:
            session, replies = table.replies.popitem()
            for batch in batches(replies):
                pools = {one.pool for one in batch if isinstance(one, m.Granted)}
                arenas = filter(None, map(table.arenas.open.get, pools))
                descriptors = {arena.number: arena.descriptor for arena in arenas}
                self.gate.send(session, Type.REPLIES, m.Replies(batch, descriptors))
        for receive in table.decided:
            call: Call = receive.call
            if receive.error is None:
                self._time_call("receive_seconds", call)
            elif not isinstance(receive.error, CancelledError):
                self.counts["failures"] += 1
            call.end(None if receive.error else call.value, receive.error)
        for watcher in self._watchers if table.arrived else ():
            self._announce(watcher, table.arrived)
        table.decided.clear()
        table.arrived.clear()

    def _announce(self, watcher: Watcher, ids: list[str]) -> None:
        self._unannounced.extend((watcher, id) for id in ids)
        if len(self._unannounced) <= len(ids):  # With a backlog, a job is under way already.
            self._announcer.submit(self._call_watchers)

    def _call_watchers(self) -> None:
        self.parts.select_gpu()
        while self._unannounced:
            try:
                watcher, id = self._unannounced.popleft()
                watcher(id)
            except Exception:
                log.exception("a watcher of arrivals raised")

    def _tick(self, now: float) -> float:
        self._table.tick(now)
        if self._table.arenas.need_upkeep and not (self._replacing or self._closed):
            self._loop.spawn(self._replace_arenas())
        due = (one.progressed_at + one.timeout - now for one in self._table.receives.values())
        return max(min(self._period, min(due, default=1)), 1e-3)

    async def _replace_arenas(self) -> None:
        """Retires the pools that a late write may still reach, on a thread since that may take
        long. It closes before it opens, so that an idle pool is never held twice."""
        arenas, thread, self._replacing = self._table.arenas, Threads("retire", 1), True
        try:
            retired = arenas.take_retired()
            self.counts["retirements"] += len(retired)
            await self.parts.on_thread(thread, _close_arenas, retired, True)
            if arenas.need_another and not self._closed:
                arena = await self.parts.on_thread(thread, self._open_arena)
                if self._closed:
                    await self.parts.on_thread(thread, _close_arenas, [arena], False)
                else:
                    arenas.add(arena)
                    self._table.admit()
        except Exception as error:
            log.warning("cannot replace the pool that holds quarantined memory: %s", error)
            await self._loop.within(_RETRY_SECONDS, Pending[None]())
        finally:
            thread.close(0)
            self._replacing = False


def _close_arenas(arenas: list[Arena], doubt: bool) -> None:
    """Empties the list, so that nothing keeps their memory."""
    while arenas:
        arenas.pop().endpoint.close(doubt=doubt)
