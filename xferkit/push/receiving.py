"""Drives the receiver's table: gives it ports, memory, threads and a clock."""

import contextlib
import functools
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import torch

from xferkit.contracts.push import Notify, Reservation, Revoking
from xferkit.errors import InputError, TransferError, XferkitError
from xferkit.metrics import Metrics
from xferkit.push import messages as m
from xferkit.push.arenas import Arena, Arenas
from xferkit.push.call import Call, borrowed
from xferkit.push.driver import INLINE_BYTES, Driver, join, log, spawn
from xferkit.push.end import End
from xferkit.push.listener import Gate, Send, bind, locate
from xferkit.push.receiver import Entry, Job, Receiver, Want
from xferkit.push.wire import Wire, batches
from xferkit.regions import Slot, aligned, checksum
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit.runtime.future import Operation
from xferkit.runtime.pool import Pool
from xferkit.staging import Stager, wait
from xferkit.values import DTYPES, Piece, Value, dtype_name

_THREADS = 2
_CPU_JOB_CHUNKS = 4
_GPU_JOB_CHUNKS = 64


class Receiving(Driver):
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
        self._registry = registry
        self._stager = stager
        self._where = where = locate(settings)
        self._wire = Wire(settings.secret)
        self._gate = Gate(self._wire)
        self._checkers: list[threading.Thread] = []
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._working = 0
        self._upkeep: threading.Thread | None = None
        self._watchers: list[Callable[[str], None]] = []
        self._closed = False
        boot, hold = secrets.randbits(63), settings.hold_timeout or settings.timeout
        self._table = Receiver(boot, Arenas(self._open_arena()), settings.timeout, hold)
        self._counts = self._table.counts
        self._counts.update(receipts=0, failures=0, bytes_received=0)
        self._counts.update(expiries=0, corrupt=0, bad_messages=0, retirements=0)
        try:
            listen = functools.partial(notify.listen, where.host, settings.notify_port, self._hear)
            notify_port = bind(listen, "notify_port", where.host, settings.notify_port)
            names = (self._transport, settings.notify)
            self._gate.welcome = m.Welcome(boot, settings.timeout, *names, notify_port)
            listen = functools.partial(reservation.listen, where.host, where.port, self._hear)
            self.address = str(
                Address(where.advertised, bind(listen, "listen", where.host, where.port))
            )
        except BaseException:
            self.close()
            raise
        self._checkers = [spawn("check", self._stand_by) for _ in range(_THREADS)]
        self._start_clock("receive")

    def receive(self, id: str, into: Value | None, timeout: float) -> Operation[Value]:
        kind = None if into is None else m.Kind(dtype_name(into.dtype), tuple(into.shape))
        want = Want(id, kind, timeout, time.monotonic())
        call = Call(functools.partial(self._withdraw, want))
        want.handle = (call, want.progressed_at)
        if into is not None:
            call.value, call.fences = into, self._stager.fences([into])
            want.on_gpu = into.device.type != "cpu"
        with self as now:
            if self._closed:
                raise InputError("this connector is closed. Make a new one.")
            self._table.receive(want, now)
        if timeout < self._period:
            self._alarm.set()
        return call.future

    def arrivals(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each checked value that no `receive` has asked for."""
        with self._lock:
            held = [entry for entry in self._table.held.values() if not entry.want]
        return {entry.id: (DTYPES[entry.kind.dtype], entry.kind.shape) for entry in held}

    def discard(self, id: str) -> bool:
        """Drops one of the `arrivals`. False if it is not among them."""
        with self as now:
            return self._table.discard(id, now)

    def watch(self, on_arrival: Callable[[str], None]) -> None:
        """Calls back with the id of each new arrival, on a thread of xferkit's. Be brief."""
        self._watchers.append(on_arrival)

    def stats(self) -> tuple[dict[str, int], list[End]]:
        with self._lock:
            table = self._table
            gauges = table.arenas.stats()
            gauges |= {"held_values": len(table.held), "pending_receives": len(table.wants)}
            return gauges, [arena.handle for arena in table.arenas.open.values()]

    def close(self) -> None:
        with self as now:
            self._closed = True
            futures = [want.handle[0].future for want in self._table.wants.values()]
            for want in list(self._table.wants.values()):
                self._table.withdraw(want, CancelledError(), now)
            self._table.shut(now)
        for future in futures:
            future.cancel()  # Waits for copies.
        self._stop_clock()
        for _ in self._checkers:
            self._wakes.put(False)
        for thread in (*self._checkers, self._upkeep):
            join(thread, 5)
        with self._lock:
            arenas = list(self._table.arenas.open.values())
        with contextlib.ExitStack() as stack:
            for arena in arenas:
                doubt = not arena.revoking and bool(arena.spoilt or arena.in_use)
                stack.callback(arena.handle.close, doubt=doubt)
        # A closed connector may be kept for long, and its pool must not be.
        with self._lock:
            self._table.forget()

    @property
    def _period(self) -> float:
        return min(self._settings.timeout / 8, (self._settings.hold_timeout or 2) / 8, 0.25)

    def _withdraw(self, want: Want) -> None:
        with self as now:
            self._table.withdraw(want, CancelledError(), now)

    def _hear(self, data: bytes, reply: Send | None = None) -> None:
        frame, job = self._wire.unpack(data), None
        with self as now:
            if self._closed:
                return
            if frame is None or (messages := self._gate.admit(frame, reply)) is None:
                self._counts["bad_messages"] += 1
                return
            for message in messages:
                self._table.on_message(frame.session, message, now)
            if self._table.with_work and self._is_trifle():
                job = self._take()
            if job and not job.want:
                self._table.finish(job, self._check(job), now)
                return
        if job:
            sound = self._check(job)
            with self as now:
                self._table.finish(job, sound, now)

    def _is_trifle(self) -> bool:
        entry = next(iter(self._table.with_work))
        fenced = entry.want and entry.want.handle[0].fences
        return entry.nbytes <= INLINE_BYTES and not fenced and not _needs_gpu(entry)

    def _take(self) -> Job | None:
        on_gpu = self._table.with_work and _needs_gpu(next(iter(self._table.with_work)))
        job = self._table.take(_GPU_JOB_CHUNKS if on_gpu else _CPU_JOB_CHUNKS)
        if job and job.want and (call := job.want.handle[0]).value is None:
            # Without the memory, the job's copy fails and says so.
            with contextlib.suppress(RuntimeError):
                dtype, shape = job.entry.kind
                call.value = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        return job

    def _stand_by(self) -> None:
        while self._wakes.get():
            self._work()

    def _work(self) -> None:
        job: Job | None = None
        sound: bool | Exception = False
        while True:
            with self as now:
                if job:
                    self._table.finish(job, sound, now)
                if (job := self._take()) is None:
                    self._working -= 1
                    return
            sound = self._check(job)

    def _check(self, job: Job) -> bool | Exception:
        try:
            if job.want is None:
                return self._checksums(job.slots) == job.checksums
            call = job.want.handle[0]
            wait(call.fences, time.monotonic() + job.want.timeout)
            with borrowed([call]) as values:
                if not values:  # Or the receive has ended, and nobody will hear this.
                    raise TransferError("there is no memory for a new tensor. Pass into=.")
                return self._copy_out(job, values[call])
        except Exception as error:
            kind = type(error) if isinstance(error, TransferError) else TransferError
            if not isinstance(error, XferkitError):
                log.debug("a copy failed", exc_info=error)
            return kind(f"receive {job.entry.id!r:.80}: {error}")

    def _copy_out(self, job: Job, value: Value) -> bool:
        if not job.entry.nbytes:
            return True
        size = self._table.arenas.chunk_bytes
        rows = zip(job.numbers, job.slots, strict=True)
        pieces = [Piece(value, number * size, slot) for number, slot in rows]
        return all(self._stager.scatter(pieces, job.checksums))

    def _checksums(self, slots: Sequence[Slot]) -> list[int]:
        if not slots[0].nbytes:
            return [checksum(b"")]
        if slots[0].region.on_host:
            return [checksum(slot.view) for slot in slots]
        # Staging hashes on the device as it copies, so each slot is copied onto itself.
        return self._stager.gather([Piece(slot.tensor, 0, slot) for slot in slots])

    def _flush(self) -> Sequence[Callable[[], object]]:
        table = self._table
        while table.replies:
            session, replies = table.replies.popitem()
            for batch in batches(replies):
                pools = {one.pool for one in batch if isinstance(one, m.Granted)}
                descriptors = {pool: table.arenas.open[pool].descriptor for pool in pools}
                self._gate.send(session, m.Replies(batch, descriptors))
        if table.with_work and self._working < _THREADS:
            self._working += 1
            self._wakes.put(True)
        if not table.decided and not (table.arrived and self._watchers):
            table.arrived.clear()
            return ()
        calls = [self._settle(want) for want in table.decided]
        calls += [functools.partial(_tell, w, id) for id in table.arrived for w in self._watchers]
        table.decided.clear()
        table.arrived.clear()
        return calls

    def _settle(self, want: Want) -> Callable[[], None]:
        call, started_at = want.handle
        if want.error is None:
            self._times.append(("receive_seconds", time.monotonic() - started_at))
        elif not isinstance(want.error, CancelledError):
            self._counts["failures"] += 1
        value, call.value, call.fences = call.value, None, ()
        return functools.partial(call.outcome.decide, None if want.error else value, want.error)

    def _tick(self) -> float:
        with self as now:
            table = self._table
            table.tick(now)
            busy = self._closed or (self._upkeep and self._upkeep.is_alive())
            if table.arenas.need_upkeep and not busy:
                self._upkeep = spawn("retire", self._retire)
            due = (want.progressed_at + want.timeout - now for want in table.wants.values())
            return max(min(self._period, min(due, default=1)), 1e-3)

    def _retire(self) -> None:
        """Closes before it opens, so that an idle pool is never held twice."""
        try:
            with self:
                retired = self._table.arenas.take_retired()
                another = self._table.arenas.need_another
                self._counts["retirements"] += len(retired)
            while retired:
                retired.pop().handle.close(doubt=True)
            if another:
                arena = self._open_arena()
                with self:
                    if wanted := not self._closed:
                        self._table.add_arena(arena)
                if not wanted:
                    arena.handle.close(doubt=False)
        except Exception as error:
            log.warning("cannot replace the pool that holds quarantined memory: %s", error)
            time.sleep(1)

    def _open_arena(self) -> Arena:
        end = End(self._registry, self._stager)
        try:
            region = end.allocate(aligned(self._settings.pool_size))
            descriptor = end.transport.listen(self._where.host, self._where.advertised)
            end.stage_in(region)
        except BaseException:
            end.close(doubt=False)
            raise
        revoking = end.transport if isinstance(end.transport, Revoking) else None
        return Arena(secrets.randbits(63), Pool(region), descriptor, revoking, end)


def _needs_gpu(entry: Entry) -> bool:
    in_gpu_pool = entry.grant and not entry.grant.slot.region.on_host
    return bool(in_gpu_pool or (entry.want and entry.want.on_gpu))


def _tell(watcher: Callable[[str], None], id: str) -> None:
    try:
        watcher(id)
    except Exception:
        log.exception("a callback for arrivals raised")
