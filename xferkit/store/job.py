"""A save or a load in flight: cut into chunks, which a lane's threads run side by side."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from xferkit.contracts.staging import Fence
from xferkit.contracts.storage import Lending
from xferkit.metrics import Metrics
from xferkit.regions import ALIGNMENT, Slot, aligned
from xferkit.runtime.pool import Pool
from xferkit.runtime.threads import Threads
from xferkit.staging import Stager, wait
from xferkit.store.record import HEADER_BYTES, PART_BYTES
from xferkit.store.tier import Changes, Tier, TierDown
from xferkit.values import Piece

LANE_THREADS = 4
# Chunks double from this size: small ones start the copies soon, and large ones cost less to make.
_FIRST_CHUNK_BYTES = 16 << 20
_MAX_CHUNK_BYTES = 64 << 20


R = TypeVar("R")
# A record to move: its size, its key's place in the job, and which part of that value it holds.
Part = tuple[int, int, int]


def rows(kind: Any, *columns: Iterable[Any]) -> list[Any]:
    return list(map(kind, *columns))


class Parts(NamedTuple):
    """Records by column. At the speed of a GPU's link, there is no time for an object each."""

    sizes: Sequence[int]
    indices: Sequence[int]
    numbers: Sequence[int]
    names: Sequence[str]

    def where(self, keep: Iterable[object]) -> "Parts":
        if all(keep := list(keep)):
            return self
        return Parts._make(list(itertools.compress(column, keep)) for column in self)

    def pieces(self, values: Sequence[Any], records: Sequence[Slot]) -> list[Piece]:
        """The payloads of these records, which lie in one region."""
        offsets = [record.offset + HEADER_BYTES for record in records]
        lengths = [size - HEADER_BYTES for size in self.sizes]
        slots = rows(
            Slot, [record.region for record in records[:1]] * len(records), offsets, lengths
        )
        starts = [number * PART_BYTES for number in self.numbers]
        return rows(Piece, [values[index] for index in self.indices], starts, slots)


@attrs.frozen
class Shared:
    """What all jobs of one store use."""

    tiers: Sequence[Tier]
    pool: Pool
    stager: Stager
    metrics: Metrics
    # The most room that one chunk may take.
    chunk_bytes: int
    timeout: float
    changes: Changes = attrs.Factory(Changes)

    @property
    def in_place(self) -> Lending | None:
        """A lone tier that lends its memory, so that saves are staged straight into it."""
        return self.tiers[0].lending if len(self.tiers) == 1 else None

    def touch(self, names: Sequence[str]) -> None:
        for tier in self.tiers:
            if tier.lending and tier.evicting:  # Another thread would take longer than the call.
                with contextlib.suppress(TierDown):
                    tier.ask(tier.evicting.touch, names)
            else:
                tier.touch(names)


class Lane:
    """Saves and loads each have their own threads, so that neither queues behind the other."""

    def __init__(self, name: str) -> None:
        self.workers = Threads(name, LANE_THREADS)
        self.progressed_at = 0.0


class Job(Future[R], Generic[R]):
    """The future that the caller holds. Once it is done, however it ended, the caller's values are
    never touched again. So `cancel` succeeds at any time before that, and waits only for the copies
    under way, never for storage.
    """

    def __init__(self, shared: Shared, lane: Lane, fences: Sequence[Fence], scale: int = 1) -> None:
        super().__init__()
        self.shared = shared
        self.started_at = time.monotonic()
        self._lane = lane
        self._fences = fences
        self._planning = threading.Lock()  # Guards the queue of parts, which is made lazily.
        self._parts: deque[Iterator[Part]] = deque()
        self._spare: Part | None = None
        self._needs_help = False
        self._most_bytes = min(scale * _MAX_CHUNK_BYTES, shared.chunk_bytes)
        self._chunk_bytes = min(scale * _FIRST_CHUNK_BYTES, self._most_bytes)
        self._changed = threading.Condition()  # Guards the four below.
        self._chunks = 0
        self._copies = 0
        self._stopped = False
        self._error: BaseException | None = None

    def run(self, chunk: list[Part], deadline: float) -> None:
        raise NotImplementedError

    def finish(self) -> R:
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of the caller's values, since the caller may keep the future for long."""
        raise NotImplementedError

    def add(self, parts: Iterable[Part]) -> None:
        with self._planning:
            self._parts.append(iter(parts))
        self._recruit()

    def cancel(self) -> bool:
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._copies)
        with self._condition:
            # Nothing else would wake `concurrent.futures.wait`, and that may be done once only.
            first = not self.done()
        cancelled = super().cancel()
        if cancelled and first:
            with contextlib.suppress(RuntimeError):
                self.set_running_or_notify_cancel()
        return cancelled

    def await_caller(self, deadline: float) -> None:
        """Waits for the work that the caller had queued on its streams."""
        wait(self._fences, deadline)
        self._fences = ()

    def start_next_chunk(self) -> None:
        """Called before a chunk first waits. Any sooner, the two would only fight for the GIL."""
        with self._planning:
            needed, self._needs_help = self._needs_help, False
        if needed:
            self._recruit()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Encloses every touch of the caller's values."""
        self.start_next_chunk()
        with self._changed:
            if self._stopped:
                raise CancelledError
            self._copies += 1
        try:
            yield
        finally:
            with self._changed:
                self._copies -= 1
                self._changed.notify_all()

    def _recruit(self) -> None:
        if self._lane.workers.submit(self._step).cancelled():
            self.cancel()

    def _step(self) -> None:
        with self._changed:
            self._chunks += 1
        try:
            if chunk := self._next_chunk():
                since = max(self.started_at, self._lane.progressed_at)
                self.run(chunk, since + self.shared.timeout)
                self._lane.progressed_at = time.monotonic()
                self.start_next_chunk()
        except BaseException as error:
            with self._changed:
                self._stopped = True
                self._error = self._error or error
        with self._changed:
            self._chunks -= 1
            last = not self._chunks and (self._stopped or not self._parts)
            if last:
                self._chunks = -(1 << 30)  # No later step can count as the last.
        if last:
            self._end()

    def _next_chunk(self) -> list[Part]:
        with self._planning:
            chunk = [self._spare] if self._spare and not self._stopped else []
            self._spare = None
            room = self._chunk_bytes - sum(aligned(part[0]) for part in chunk)
            self._chunk_bytes = min(2 * self._chunk_bytes, self._most_bytes)
            while self._parts and not (self._stopped or self._spare):
                for part in self._parts[0]:
                    room += -part[0] // ALIGNMENT * ALIGNMENT
                    if room < 0 and chunk:
                        self._spare = part
                        break
                    chunk.append(part)
                else:
                    self._parts.popleft()
            self._needs_help = self._spare is not None
        return chunk

    def _end(self) -> None:
        result = None
        if not self._stopped:
            try:
                result = self.finish()
            except BaseException as error:
                self._error = error
        self._parts.clear()
        self._spare = None
        self.release()
        with contextlib.suppress(InvalidStateError):
            if result is not None:
                self.set_result(result)
            elif self._error and not isinstance(self._error, CancelledError):
                self.set_exception(self._error)
