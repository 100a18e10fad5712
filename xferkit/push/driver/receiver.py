"""Drives the receiver's table: takes the callers' receives, and gives it ports and threads."""

import contextlib
import functools
import os
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError

import torch

from xferkit.contracts.push import Transport
from xferkit.push.driver import greeting
from xferkit.push.driver.base import Driver, Parts, log
from xferkit.push.driver.call import Call, wait_for
from xferkit.push.driver.checker import Checker
from xferkit.push.driver.endpoint import open_arena
from xferkit.push.driver.listener import Gate, Send, bind, locate
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Arenas
from xferkit.push.protocol.incoming import Check, Receive
from xferkit.push.protocol.receiver_table import MAX_INCOMING, ReceiverTable
from xferkit.push.protocol.wire import Wire, batches
from xferkit.runtime.address import Address
from xferkit.runtime.future import Operation
from xferkit.runtime.threads import Threads
from xferkit.staging.values import DTYPES, Value

# A thread checks and copies about as fast as one or two connections deliver.
_CHECKERS = 4 if (os.cpu_count() or 1) >= 8 else 2
# The pause after a new pool could not be opened.
_RETRY_SECONDS = 1.0

Watcher = Callable[[str], object]


class Receiver(Driver):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        settings, where = self._settings, locate(self._settings)
        # What it answers to a greeting.
        self.card: bytes | None = None
        self._wire = Wire(settings.secret)
        self._gate = Gate(self._wire)
        boot, hold = secrets.randbits(63), settings.hold_timeout or settings.timeout
        self._period = min(settings.timeout / 8, hold / 8, 0.25)
        self._open_arena = functools.partial(open_arena, parts, where.host, where.advertised)
        self._table = ReceiverTable(boot, Arenas(self._open_arena()), settings.timeout, hold)
        self._replacer: Threads | None = None  # Only while it replaces tainted arenas.
        self._checker = Checker(self._table.checks, parts.stager)
        self._checkers: list[Threads] = []
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends a checker.
        self._awake = 0  # How many checkers have been woken, and have not run out of checks.
        self._watchers: list[Watcher] = []
        self._unannounced: deque[tuple[Watcher, str]] = deque(maxlen=MAX_INCOMING)
        self._announcer = Threads("arrivals", 1)
        self.counts = self._table.counts
        self.counts.update(receipts=0, failures=0, bytes_received=0)
        self.counts.update(expiries=0, corrupt=0, bad_messages=0, retirements=0)
        try:
            notify_at = Address(where.host, settings.notify_port)
            notify_port = bind(parts.notify.listen, "notify_port", notify_at, self._hear)
            names = (settings.transport or "", settings.notify)
            on_host = self._table.arenas.on_host
            features = (m.BULK_RENEWALS, m.ENCLOSURES) if on_host else (m.BULK_RENEWALS,)
            self._gate.welcome = m.Welcome(boot, settings.timeout, *names, notify_port, features)
            listen_at = Address(where.host, where.port)
            port = bind(parts.reservation.listen, "listen", listen_at, self._hear)
            self.address = str(Address(where.advertised, port))
            for _ in range(_CHECKERS):
                self._checkers.append(Threads.spawn("check", self._stand_by))
            self._start_clock("receive")
        except BaseException:
            self.close()
            raise

    def receive(
        self, id: str, into: Value | None, kind: m.ValueKind | None, timeout: float
    ) -> Operation[Value]:
        receive = Receive(id, kind, timeout, time.monotonic())
        withdraw = functools.partial(self._enter, self._table.withdraw, receive, CancelledError())
        call = receive.call = Call(withdraw)
        call.started_at = receive.progressed_at
        if into is not None:
            call.value, call.fences = into, self.parts.stager.fences([into])
            receive.on_gpu, receive.destination_ready = into.device.type != "cpu", not call.fences
        try:
            self._enter(self._begin, receive)
        except BaseException:
            call.future.abandon()  # After a Ctrl-C the caller has no future to cancel it by.
            raise
        return call.future

    def arrivals(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        held = self._enter(lambda _: [one for one in self._table.held.values() if not one.receive])
        return {push.id: (DTYPES[push.kind.dtype], push.kind.shape) for push in held}

    def discard(self, id: str) -> bool:
        return self._enter(self._table.discard, id)

    def watch(self, watcher: Watcher) -> None:
        def add(_: float) -> None:
            self._watchers.append(watcher)
            self._announce(watcher, [id for id, one in self._table.held.items() if not one.receive])

        self._enter(add)

    def stats(self) -> tuple[dict[str, int], list[Transport]]:
        def read(_: float) -> tuple[dict[str, int], list[Transport]]:
            table = self._table
            gauges = {"held_values": len(table.held), "pending_receives": len(table.receives)}
            transports = [arena.endpoint.transport for arena in table.arenas.open.values()]
            return gauges | table.arenas.stats(), transports

        return self._enter(read)

    def close(self) -> None:
        deadline = time.monotonic() + self._settings.timeout
        try:
            wait_for(self._enter(self._end_all), self._settings.timeout)
            for checker in self._checkers:
                checker.close(deadline - time.monotonic())
            self._announcer.close(min(deadline - time.monotonic(), 1))  # A watcher may be slow.
        finally:
            self._stop_clock()
            self._enter(self._take_arenas).close()

    def _begin(self, receive: Receive, now: float) -> None:
        self._refuse_if_closed()
        self._table.receive(receive, now)
        if not receive.destination_ready:
            then = functools.partial(self._on_stream, receive)
            self._await_stream(receive.call, receive.timeout, then)
        if now + receive.timeout < self._next_tick:
            self._tick_soon()

    def _on_stream(self, receive: Receive, error: Exception | None, now: float) -> None:
        if error:
            self._table.withdraw(receive, type(error)(f"receive {receive.id!r:.80}: {error}"), now)
        else:
            self._table.destination_ready(receive)

    def _end_all(self, now: float) -> list[Call]:
        self._closed = True
        self._unannounced.clear()
        receives = list(self._table.receives.values())
        for receive in receives:
            self._table.withdraw(receive, CancelledError(), now)
        self._table.drop_all(now)
        for _ in self._checkers:
            self._wakes.put(False)
        return [receive.call for receive in receives]

    def _take_arenas(self, _: float) -> contextlib.ExitStack:
        """Gives what closes every arena, which may take too long to do under the lock."""
        stack = contextlib.ExitStack()
        for arena in self._table.arenas.take_all():
            doubt = not arena.revoking and bool(arena.tainted or arena.in_use)
            stack.callback(arena.endpoint.close, doubt=doubt)
        if replacer := self._replacer:
            stack.callback(replacer.close, self._settings.timeout)
        return stack

    def _hear(self, data: bytes, reply: Send | None = None) -> None:
        frame = self._wire.unpack(data)
        if frame is None and reply and self.card is not None:
            answer = greeting.answer(self._settings.secret, data, self.card)
            if answer:
                return reply(answer)
        with self as now:
            if self._closed:
                return
            if frame is None or (messages := self._gate.admit(frame, reply)) is None:
                self.counts["bad_messages"] += 1
                return
            for message in messages:
                self._table.on_message(frame.session, message, now)
            check = self._checker.take(only_small=True)
            if check and not check.receive:
                return self._table.on_check(check, self._checker.run(check), now)
        if check:  # A copy into the caller's value never runs under the lock.
            sound = self._checker.run(check)
            with self as now:
                self._table.on_check(check, sound, now)

    def _stand_by(self) -> None:
        while self._wakes.get():
            self.parts.run(self._run_checks)

    def _run_checks(self) -> None:
        check: Check | None = None
        sound: bool | Exception = False
        while True:
            with self as now:
                if check:
                    self._table.on_check(check, sound, now)
                if (check := self._checker.take()) is None:
                    self._awake -= 1
                    return
            sound = self._checker.run(check)

    def _flush(self) -> None:
        table = self._table
        while table.replies:
            session, replies = table.replies.popitem()
            for batch in batches(replies):
                pools = {one.pool for one in batch if isinstance(one, m.Granted)}
                descriptors = {pool: table.arenas.open[pool].descriptor for pool in pools}
                self._gate.send(session, m.Replies(batch, descriptors))
        if self._awake < _CHECKERS and table.checks.first:
            self._awake += 1
            self._wakes.put(True)
        for receive in table.decided:
            call: Call = receive.call
            if receive.error is None:
                self._time_call("receive_seconds", call)
            elif not isinstance(receive.error, CancelledError):
                self.counts["failures"] += 1
            self._end_call(call, None if receive.error else call.value, receive.error)
        for watcher in self._watchers if table.arrived else ():
            self._announce(watcher, table.arrived)
        table.decided.clear()
        table.arrived.clear()

    def _announce(self, watcher: Watcher, ids: list[str]) -> None:
        self._unannounced.extend((watcher, id) for id in ids)
        if len(self._unannounced) <= len(ids):  # With a backlog, a job is under way already.
            self.later(self._announcer.submit, self._call_watchers)

    def _call_watchers(self) -> None:
        while self._unannounced:
            self.parts.run(*self._unannounced.popleft())

    def _tick(self, now: float) -> float:
        self._table.tick(now)
        if self._table.arenas.need_upkeep and not (self._replacer or self._closed):
            self._replacer = Threads.spawn("retire", self.parts.run, self._replace_arenas)
        due = (one.progressed_at + one.timeout - now for one in self._table.receives.values())
        return max(min(self._period, min(due, default=1)), 1e-3)

    def _replace_arenas(self) -> None:
        """Retires the pools that a late write may still reach, on a thread of its own since that
        may take long. It closes before it opens, so that an idle pool is never held twice."""
        arenas = self._table.arenas
        try:
            with self:
                retired, another = arenas.take_retired(), arenas.need_another
                self.counts["retirements"] += len(retired)
            while retired:
                retired.pop().endpoint.close(doubt=True)
            if another and not self._closed:
                arena = self._open_arena()
                with self:
                    if self._closed:
                        self.later(lambda: arena.endpoint.close(doubt=False))
                    else:
                        arenas.add(arena)
                        self._table.admit()
        except Exception as error:
            log.warning("cannot replace the pool that holds quarantined memory: %s", error)
            time.sleep(_RETRY_SECONDS)
        finally:
            self._replacer = None
