"""The storage object: loans and copies, on top of the index."""

import contextlib
import errno
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np

from xferkit import DeadlineExceeded, Entry, InputError, Region, Slot, TransferError, UseHistory
from xferkit_plugins.memory.index import (
    BORROWERS,
    BUSY,
    CHANGES,
    MAX_BORROWERS,
    NAME,
    PAGE,
    RECORDS,
    USED_PAGES,
    Index,
    Names,
    Pages,
)
from xferkit_plugins.memory.segment import Segment

_LOCK_TIMEOUT = 5.0
# Readers need no lock, so they do not wait long for one whose holder may be stopped.
_READERS_PATIENCE = 0.05
_SPIN = 200e-6
# How often a claim looks for borrowers that have died.
_LOOK_FOR_DEAD_EVERY = 0.2
# A listing looks through this many pages at once, and gives this many records.
_STRETCH, _LISTED = 4096, 480
_MAX_EVICTED_BYTES = NAME.itemsize << 16


class MemoryStorage:
    """To hold loans, an object takes one of the segment's 64 borrower numbers. A loan is that
    number's bit on an extent, and counts only while the object's process lives."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._index = Index(segment.memory, UseHistory(segment.history_path))
        self.region = Region(self._index.data, file=(segment.fileno(), self._index.data_at))
        self.capacity = self.region.nbytes
        # A record that has no time of last use expires as if it had been used when `ttl` was set.
        self._ttl, self._ttl_since = 0.0, math.nan
        self._lock = threading.Lock()  # Guards the segment's lock, and all that follows.
        self._holder: int | None = None  # The thread whose `try_lock` has both locks.
        self._own_bit = 0
        self._loans = np.zeros(self._index.pages + 1, np.int64)  # This object's, on each extent.
        self._noting = threading.Lock()  # Guards the two below, and is never held for long.
        self._evicted, self._evictions = bytearray(), 0
        self._next_look_for_dead = 0.0
        self._closing = threading.Lock()  # Guards changes to the two below.
        self._copies = 0
        self._closed = False
        # Needs no lock. Loans wait here if the segment's lock is not to be had.
        self._returned: deque[Pages] = deque()

    def try_lock(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            deadline = time.monotonic() + _SPIN
            while not self._closed and time.monotonic() < deadline:
                if self._segment.try_lock():
                    self._holder = threading.get_ident()
                    return True
            return False
        finally:
            if self._holder is None:
                self._lock.release()

    def unlock(self) -> None:
        self._holder = None
        self._segment.unlock()
        self._lock.release()

    def expire_after(self, seconds: float) -> None:
        self._ttl, self._ttl_since = seconds, time.time()

    def was_removed(self) -> bool:
        return self._segment.was_removed()

    def contains(self, names: Sequence[str]) -> list[bool]:
        digests = _digests(names)
        try:
            with self._locked(_READERS_PATIENCE) as index:
                return list((self._unexpired(index.find(digests)) > 0).tolist())
        except DeadlineExceeded:
            return list((self._unexpired(self._index.peek(digests)) > 0).tolist())

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | None]:
        with self._copying():
            try:
                records = self._borrow(names, _READERS_PATIENCE)
            except DeadlineExceeded:
                return list(map(self._read_unlocked, names, slots))
            try:
                for record, slot in zip(records, slots, strict=True):
                    if record and record.nbytes <= slot.nbytes:
                        _copy(slot, record)
            finally:
                self.release([record for record in records if record])
        return [record.nbytes if record else None for record in records]

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def publish(name: str, room: Slot) -> bool:
            self.publish([name], [room])
            self.note_changed([name])
            return True

        return [
            None
            if stored
            else OSError(errno.ENOSPC, f"no room for {slot.nbytes} bytes. Raise memory.capacity")
            for slot, stored in zip(slots, self._write(names, slots, publish), strict=True)
        ]

    def mark(self) -> int:
        return self._index.state[CHANGES]

    def note_changed(self, names: Sequence[str] | None) -> None:
        digests = None if names is None else _digests(names)
        with self._locked() as index:
            index.note_changed(digests)

    def write_copies(self, names: Sequence[str], slots: Sequence[Slot], mark: int) -> list[bool]:
        return self._write(
            names, slots, lambda name, room: self.publish_copies([name], [room], mark)[0]
        )

    def publish_copies(self, names: Sequence[str], slots: Sequence[Slot], mark: int) -> list[bool]:
        return self._publish(names, slots, mark)

    def delete(self, names: Sequence[str]) -> list[None]:
        digests = _digests(names)
        with self._locked() as index:
            index.note_changed(digests)
            index.remove(index.find(digests))
        return [None] * len(names)

    def touch(self, names: Sequence[str]) -> None:
        digests = _digests(names)
        with self._locked() as index:
            pages = self._unexpired(index.find(digests))
            if np.count_nonzero(pages) < len(pages):
                pages, digests = pages[pages > 0], digests[pages > 0]
            index.touch(pages[::-1])
            index.history.note_used(digests.tobytes())

    def reorder(self, names: Sequence[str]) -> None:
        digests = _digests(names)
        with self._locked() as index:
            pages = self._unexpired(index.find(digests))
            index.touch(pages[pages > 0][::-1])

    def take_evicted(self) -> list[str]:
        with self._noting:
            evicted, self._evicted = self._evicted, bytearray()
        return evicted.hex(" ", NAME.itemsize).split()

    def borrow(self, names: Sequence[str]) -> list[Slot | None]:
        return self._borrow(names, _LOCK_TIMEOUT)

    def claim(self, sizes: Sequence[int]) -> list[Slot | None]:
        if min(sizes, default=1) < 1:
            raise InputError("a record holds 1 byte at least")
        with self._locked() as index:
            bit = self._borrower_bit()
            if time.monotonic() >= self._next_look_for_dead:
                self._drop_dead_borrowers()
            pages = index.claim(sizes, bit, self._note_evicted)
            if np.count_nonzero(pages) < len(pages) and self._drop_dead_borrowers():
                again = np.array(sizes)[pages == 0].tolist()
                pages[pages == 0] = index.claim(again, bit, self._note_evicted)
            return self._lend(pages)

    def publish(self, names: Sequence[str], slots: Sequence[Slot]) -> None:
        if len(set(names)) < len(names):  # The last counts.
            latest = dict(zip(names, slots, strict=True))
            names, slots = list(latest), list(latest.values())
        self._publish(names, slots, None)

    def release(self, slots: Sequence[Slot]) -> None:
        if slots and (self._copies or not self._closed):
            self._returned.append(_pages(slots))
            # If the lock is not to be had, the next call that gets it ends these loans.
            with contextlib.suppress(DeadlineExceeded), self._locked(even_if_removed=True):
                pass

    def pages(self) -> Iterator[list[Entry]]:
        stamp, found = self._index.stamp, list[int]()
        for start in range(0, len(stamp), _STRETCH):
            found += (np.flatnonzero(stamp[start : start + _STRETCH]) + start).tolist()
            while len(found) >= _LISTED:
                yield self._entries(found[:_LISTED])
                del found[:_LISTED]
        yield self._entries(found)

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | None]:
        """It copies under the lock and takes no loan, so it does only a few records at a time."""
        starts: list[bytes | None] = []
        for at in range(0, len(names), 64):
            digests = _digests(names[at : at + 64])
            with self._locked() as index:
                for page in index.find(digests).tolist():
                    offset, length = (page - 1) * PAGE, min(int(index.size[page]), nbytes)
                    starts.append(bytes(index.data[offset : offset + length]) if page else None)
        return starts

    def stats(self) -> dict[str, str | int]:
        state = self._index.state
        return {
            "path": str(self._segment.path),
            "capacity_bytes": self._index.pages * PAGE,
            "used_bytes": state[USED_PAGES] * PAGE,
            "records": state[RECORDS],
            "evictions": self._evictions,
        }

    def close(self) -> None:
        """Loans that are left end as those of a dead process do."""
        with self._lock, self._closing:
            self._closed = True
            if not self._copies:
                self._segment.close()

    def _write(
        self, names: Sequence[str], slots: Sequence[Slot], publish: Callable[[str, Slot], bool]
    ) -> list[bool]:
        """One by one, so that a batch larger than the tier evicts its own start."""
        stored = [False] * len(names)
        with self._copying():
            for at, (name, slot) in enumerate(zip(names, slots, strict=True)):
                if room := self.claim([slot.nbytes])[0]:
                    try:
                        _copy(room, slot)
                        stored[at] = publish(name, room)
                    finally:
                        self.release([room])
        return stored

    def _publish(self, names: Sequence[str], slots: Sequence[Slot], mark: int | None) -> list[bool]:
        """With a `mark` they are copies from a slower tier, and late ones are refused."""
        digests, pages = _digests(names), _pages(slots)
        with self._locked() as index:
            claimed = pages[(self._loans[pages] > 0) & (index.stamp[pages] == 0)]
            if len(set(claimed.tolist())) == len(pages) == len(set(names)) == len(names):
                if mark is None:
                    index.publish(pages, digests)
                    stored = [True] * len(names)
                else:
                    allowed = index.may_take_copies(digests, mark)
                    index.publish(pages[allowed], digests[allowed])
                    stored = allowed.tolist()
            else:
                stored = None
        if stored is None:
            raise InputError("each name needs a claimed slot that has not been published")
        return stored

    def _unexpired(self, pages: Pages) -> Pages:
        if self._ttl:
            pages[self._index.used_at(pages, self._ttl_since) < time.time() - self._ttl] = 0
        return pages

    def _entries(self, found: list[int]) -> list[Entry]:
        with self._locked() as index:
            pages = np.array(found, np.intp)
            pages = pages[index.stamp[pages] > 0]
            names, sizes = index.names(pages), index.size[pages].tolist()
            times = index.used_at(pages, self._ttl_since).tolist()
        return [
            (name, size, None if math.isnan(used_at) else used_at)
            for name, size, used_at in zip(names, sizes, times, strict=True)
        ]

    def _borrow(self, names: Sequence[str], timeout: float) -> list[Slot | None]:
        digests = _digests(names)
        with self._locked(timeout) as index:
            bit = np.uint64(self._borrower_bit())
            pages = self._unexpired(index.find(digests))
            index.loans[pages[pages > 0]] |= bit
            return self._lend(pages)

    def _read_unlocked(self, name: str, slot: Slot) -> int | None:
        """With no loan, the copy counts only if the record was the same before and after it."""
        index, digest = self._index, _digests([name])

        def look() -> tuple[int, int, int]:
            page = int(self._unexpired(index.peek(digest))[0])
            return page, int(index.stamp[page]), int(index.size[page])

        for _ in range(3):
            page, _stamp, size = before = look()
            if not page:
                break
            if size <= slot.nbytes:
                _copy(slot, self.region.slot((page - 1) * PAGE, size))
            if look() == before:
                return size
        return None

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Keeps the loans through a `close`, or a copy could land in someone else's record."""
        with self._closing:
            self._copies += 1
        try:
            yield
        finally:
            with self._closing:
                self._copies -= 1
                last = self._closed and not self._copies
            if last:
                self.close()

    @contextlib.contextmanager
    def _locked(
        self, timeout: float | None = None, *, even_if_removed: bool = False
    ) -> Iterator[Index]:
        if not even_if_removed and self._segment.was_removed():
            raise ConnectionError(f"{self._segment.path} was removed or replaced")
        index, must_lock = self._index, self._holder != threading.get_ident()
        if must_lock:
            self._wait_for_lock(timeout or _LOCK_TIMEOUT)
        try:
            index.follow_history()
            if index.state[BUSY]:
                index.rebuild()
            # It stays set if this process dies, or is interrupted, halfway through a change.
            index.state[BUSY] = 1
            while self._returned:
                self._end_loans(self._returned.popleft())
            yield index
            index.state[BUSY] = 0
        finally:
            if must_lock:
                self.unlock()

    def _wait_for_lock(self, timeout: float) -> None:
        if not self._lock.acquire(timeout=timeout):
            raise DeadlineExceeded(f"{self._segment.path} stayed locked for {timeout:g} s")
        try:
            if self._closed and not self._copies:
                raise TransferError("this memory tier is closed")
            self._segment.lock(timeout)
        except BaseException:
            self._lock.release()
            raise

    def _lend(self, pages: Pages) -> list[Slot | None]:
        found = pages[pages > 0]
        np.add.at(self._loans, found, 1)
        slots = self.region.slots(((found - 1) * PAGE).tolist(), self._index.size[found].tolist())
        if len(found) == len(pages):
            return list(slots)
        in_turn = iter(slots)
        return [next(in_turn) if page else None for page in pages.tolist()]

    def _end_loans(self, pages: Pages) -> None:
        pages = pages[self._loans[pages] > 0]
        np.subtract.at(self._loans, pages, 1)
        ended = pages[self._loans[pages] <= 0]
        self._loans[ended] = 0
        self._index.end_loans(ended, self._own_bit)

    def _note_evicted(self, names: Names) -> None:
        with self._noting:
            self._evictions += len(names)
            self._evicted += names.tobytes()
            del self._evicted[:-_MAX_EVICTED_BYTES]

    def _borrower_bit(self) -> int:
        """This object's bit in a loan. The first call takes a free borrower number."""
        if not self._own_bit:
            self._drop_dead_borrowers()
            number = next(filter(self._segment.take_number, range(MAX_BORROWERS)), None)
            if number is None:
                raise TransferError(
                    f"{MAX_BORROWERS} connectors move data through {self._segment.path} already, "
                    "which is the limit. Close one, or set another memory.name."
                )
            if self._index.state[BORROWERS] >> number & 1:
                self._index.drop_borrowers(1 << number)
            self._own_bit = 1 << number
            self._index.state[BORROWERS] |= self._own_bit
        return self._own_bit

    def _drop_dead_borrowers(self) -> bool:
        """Ends the loans of those that have died. Gives whether there were any."""
        self._next_look_for_dead = time.monotonic() + _LOOK_FOR_DEAD_EVERY
        others = self._index.state[BORROWERS] & ~self._own_bit
        numbers = [number for number in range(others.bit_length()) if others >> number & 1]
        if dead := sum(1 << number for number in numbers if self._segment.number_is_free(number)):
            self._index.drop_borrowers(dead)
        return bool(dead)


def _digests(names: Sequence[str]) -> Names:
    if set(map(len, names)) - {2 * NAME.itemsize}:
        raise InputError("a record's name must be 64 hex digits")
    return np.frombuffer(bytes.fromhex("".join(names)), NAME, len(names))


def _pages(slots: Sequence[Slot]) -> Pages:
    return np.array(list(map(itemgetter(1), slots)), np.intp) // PAGE + 1


def _copy(target: Slot, source: Slot) -> None:
    """numpy gives up the GIL, and starts no threads."""
    into = np.frombuffer(target.view, dtype=np.uint8, count=source.nbytes)
    into[:] = np.frombuffer(source.view, dtype=np.uint8)
