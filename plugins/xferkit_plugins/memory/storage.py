"""The storage object: loans and copies, on top of the index."""

import contextlib
import errno
import logging
import math
import operator
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xferkit import (
    DeadlineExceeded,
    Entry,
    InputError,
    Pressure,
    Region,
    Slot,
    SplitSlot,
    TransferError,
    UseHistory,
    copy_slot,
)
from xferkit_plugins.memory.index import Index
from xferkit_plugins.memory.segment import Segment
from xferkit_plugins.memory.tables import (
    BATCH,
    BORROWERS,
    BUSY,
    CHANGES,
    DAMAGED,
    EVICTED_AT,
    FRAME,
    MARKERS,
    MAX_BORROWERS,
    MIGRATING,
    NAME,
    RECORDS,
    RETAINED,
    TICKS_A_SECOND,
    Heads,
    Names,
    Tables,
    ticks_now,
)

log = logging.getLogger("xferkit")

_LOCK_TIMEOUT = 5.0
# Readers need no lock, so they do not wait long for one whose holder may be stopped.
_READERS_PATIENCE = 0.05
_SPIN = 200e-6
# How often a claim looks for borrowers that have died.
_LOOK_FOR_DEAD_EVERY = 0.2
# The tier counts as full while less than this share is free, and for so long after an eviction.
_NEARLY_FULL, _FULL_FOR = 1 / 16, 10.0
# A listing looks through this many frames at once.
_STRETCH = 4096
_MAX_SIZE = (1 << 32) - 1
_MAX_EVICTED_BYTES = NAME.itemsize << 16


class MemoryStorage:
    """To hold loans, an object takes one of the segment's 64 borrower numbers. A loan is that
    number's bit on an extent, and counts only while the object's process lives."""

    def __init__(self, segment: Segment, node: int | None) -> None:
        """`node` is the NUMA node of the GPU that it serves."""
        self._segment = segment
        self._tables = tables = Tables(segment.memory)
        self._index = Index(tables, UseHistory(segment.history_path), node)
        self.region = Region(tables.data, file=(segment.fileno(), tables.data_at))
        self.capacity = tables.usable * FRAME
        # A record that has no time of last use expires as if it had been used when `ttl` was set.
        self._ttl, self._ttl_since = 0.0, math.nan
        self._lock = threading.Lock()  # Guards the segment's lock, and all that follows.
        self._holder: int | None = None  # The thread whose `try_lock` has both locks.
        self._own_bit = 0
        self._loans = Counter[int]()  # This object's, on each extent.
        self._noting = threading.Lock()  # Guards the two below, and is never held for long.
        self._evicted, self._evictions = bytearray(), 0
        self._next_look_for_dead = 0.0
        # For `pressure`: the other borrowers, when they were last looked at, and how many lived.
        self._seen_alive = (0, -math.inf, 0)
        self._closing = threading.Lock()  # Guards changes to the two below.
        self._copies = 0
        self._closed = False
        # Needs no lock. Loans wait here if the segment's lock is not to be had.
        self._returned: deque[list[int]] = deque()
        if node is not None and tables.nodes and node not in tables.nodes:
            log.warning(
                "%s lies on NUMA nodes %s, and this GPU is on node %d. Name all in "
                "memory.numa_node and make the tier anew, or set another memory.name.",
                *(segment.path, tables.nodes, node),
            )
        if tables.state[MIGRATING] or not (tables.state[RECORDS] or any(tables.free)):
            # A new or migrated segment has no index yet, and no request should wait for that.
            with contextlib.suppress(DeadlineExceeded), self._locked(even_if_removed=True):
                pass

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
                        copy_slot(slot, record)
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
        return self._tables.state[CHANGES]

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
        self._touch(names, self._index.history.note_used)

    def reorder(self, names: Sequence[str]) -> None:
        self._touch(names, self._index.history.note_reordered)

    def mark_spare(self, names: Sequence[str]) -> None:
        digests = _digests(names)
        with self._locked() as index:
            bit = self._borrower_bit()
            index.mark_spare(self._unexpired(index.find(digests)), bit)

    def retain(self, names: Sequence[str], seconds: float, share: float) -> None:
        digests, limit = _digests(names), int(share * self._tables.usable)
        with self._locked() as index:
            index.retain(self._unexpired(index.find(digests)), seconds, limit)

    def pressure(self) -> Pressure:
        tables, now = self._tables, time.monotonic()
        others = tables.state[BORROWERS] & ~self._own_bit
        seen, seen_at, alive = self._seen_alive
        if others != seen or now - seen_at >= _LOOK_FOR_DEAD_EVERY:
            alive = (others & ~self._dead_among(others)).bit_count()
            self._seen_alive = others, now, alive
        has_evicted = 0 <= ticks_now() - tables.state[EVICTED_AT] < _FULL_FOR * TICKS_A_SECOND
        is_full = has_evicted or sum(tables.free) < _NEARLY_FULL * tables.usable
        return Pressure(is_full, alive + bool(self._own_bit))

    def take_evicted(self) -> list[str]:
        with self._noting:
            evicted, self._evicted = self._evicted, bytearray()
        return evicted.hex(" ", NAME.itemsize).split()

    def borrow(self, names: Sequence[str]) -> list[Slot | None]:
        return self._borrow(names, _LOCK_TIMEOUT)

    def claim(self, sizes: Sequence[int]) -> list[Slot | None]:
        if min(sizes, default=1) < 1:
            raise InputError("a record holds 1 byte at least")
        if max(sizes, default=1) > _MAX_SIZE:
            raise InputError("a record holds less than 4 GiB")
        sizes = list(map(operator.index, sizes))
        with self._locked() as index:
            bit = self._borrower_bit()
            if time.monotonic() >= self._next_look_for_dead:
                self._drop_dead_borrowers()
            heads = index.claim(sizes, bit, self._note_evicted)
            if np.count_nonzero(heads) < len(heads) and self._drop_dead_borrowers():
                again = np.array(sizes)[heads == 0].tolist()
                heads[heads == 0] = index.claim(again, bit, self._note_evicted)
            return self._lend(heads)

    def shorten(self, slots: Sequence[Slot]) -> None:
        heads, sizes = _heads(slots), np.array(list(map(operator.itemgetter(2), slots)), np.intp)
        with self._locked() as index:
            self._check_claimed(heads)
            if np.count_nonzero((sizes < 1) | (sizes > self._tables.size[heads])):
                raise InputError("a claim can be shortened to 1 byte at least, and cannot grow")
            index.shorten(heads, sizes)

    def publish(self, names: Sequence[str], slots: Sequence[Slot]) -> None:
        if len(set(names)) < len(names):  # The last counts.
            latest = dict(zip(names, slots, strict=True))
            names, slots = list(latest), list(latest.values())
        self._publish(names, slots, None)

    def release(self, slots: Sequence[Slot]) -> None:
        if slots and (self._copies or not self._closed):
            self._returned.append(_heads(slots).tolist())
            # If the lock is not to be had, the next call that gets it ends these loans.
            with contextlib.suppress(DeadlineExceeded), self._locked(even_if_removed=True):
                pass

    def pages(self) -> Iterator[list[Entry]]:
        """The least recently used come first, since `ttl` judges a tier by its first records."""
        with self._locked() as index:
            oldest = index.recency.oldest(BATCH)
            entries = self._entries(oldest)
        yield entries
        stamp, listed, found = self._tables.stamp, set(oldest.tolist()), list[int]()
        for start in range(0, len(stamp), _STRETCH):
            heads = np.flatnonzero(stamp[start : start + _STRETCH]) + start
            found += [head for head in heads.tolist() if head not in listed]
            while len(found) >= BATCH or (found and start + _STRETCH >= len(stamp)):
                with self._locked():
                    entries = self._entries(np.array(found[:BATCH], np.intp))
                yield entries
                del found[:BATCH]

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | None]:
        """It copies under the lock and takes no loan, so it does only a few records at a time."""
        starts: list[bytes | None] = []
        for at in range(0, len(names), 64):
            digests = _digests(names[at : at + 64])
            with self._locked() as index:
                for record in self._slots(index.find(digests)):
                    runs = record.cut(0, min(nbytes, record.nbytes)).runs if record else ()
                    starts.append(b"".join(run.view for run in runs) if record else None)
        return starts

    def stats(self) -> dict[str, str | int]:
        tables = self._tables
        return {
            "path": str(self._segment.path),
            "capacity_bytes": self.capacity,
            "used_bytes": self.capacity - sum(tables.free) * FRAME,
            "records": tables.state[RECORDS],
            "retained_bytes": tables.state[RETAINED] * FRAME,
            "evictions": self._evictions,
        }

    def close(self) -> None:
        with self._lock, self._closing:
            self._closed = True
            if not self._copies:
                try:
                    self._end_all_loans()
                finally:
                    self._segment.close()

    def _end_all_loans(self) -> None:
        """Its marks end too. If this fails, both end as a dead process's do."""
        heads, self._loans = np.array(list(self._loans), np.intp), Counter()
        with contextlib.suppress(DeadlineExceeded, OSError):
            if len(heads) or self._tables.state[MARKERS] & self._own_bit:
                self._segment.lock(_READERS_PATIENCE)
                try:
                    if not self._tables.state[BUSY]:
                        self._index.end_loans(heads, self._own_bit, all_of_them=True)
                        self._index.end_marks(self._own_bit)
                finally:
                    self._segment.unlock()

    def _touch(self, names: Sequence[str], note: Callable[[bytes], None]) -> None:
        digests = _digests(names)
        with self._locked() as index:
            heads = self._unexpired(index.find(digests))
            if np.count_nonzero(heads) < len(heads):
                heads, digests = heads[heads > 0], digests[heads > 0]
            index.touch(heads[::-1])
            note(digests.tobytes())

    def _write(
        self, names: Sequence[str], slots: Sequence[Slot], publish: Callable[[str, Slot], bool]
    ) -> list[bool]:
        """One by one, so that a batch larger than the tier evicts its own start."""
        stored = [False] * len(names)
        with self._copying():
            for at, (name, slot) in enumerate(zip(names, slots, strict=True)):
                if room := self.claim([slot.nbytes])[0]:
                    try:
                        copy_slot(room, slot)
                        stored[at] = publish(name, room)
                    finally:
                        self.release([room])
        return stored

    def _publish(self, names: Sequence[str], slots: Sequence[Slot], mark: int | None) -> list[bool]:
        """With a `mark` they are copies from a slower tier, and late ones are refused."""
        digests, heads = _digests(names), _heads(slots)
        if not len(heads) == len(set(names)) == len(names):
            raise InputError("each name needs a claimed slot of its own")
        with self._locked() as index:
            self._check_claimed(heads)
            if mark is None:
                index.publish(heads, digests)
                return [True] * len(names)
            allowed = index.may_take_copies(digests, mark)
            index.publish(heads[allowed], digests[allowed])
            return list(allowed.tolist())

    def _check_claimed(self, heads: Heads) -> None:
        distinct = set(heads.tolist())
        lent = len(distinct) == len(heads) and distinct <= self._loans.keys()
        if not lent or np.count_nonzero(self._tables.stamp[heads]):
            raise InputError("this needs claimed slots that have not been published, each once")

    def _unexpired(self, heads: Heads) -> Heads:
        if self._ttl:
            used_at = self._index.recency.used_at(heads, self._ttl_since)
            heads[used_at < time.time() - self._ttl] = 0
        return heads

    def _entries(self, heads: Heads) -> list[Entry]:
        tables = self._tables
        heads = heads[tables.stamp[heads] > 0]
        names = tables.names[heads].tobytes().hex(" ", NAME.itemsize).split()
        used_at = self._index.recency.used_at(heads, self._ttl_since).tolist()
        times = [None if math.isnan(one) else one for one in used_at]
        return list(zip(names, tables.size[heads].tolist(), times, strict=True))

    def _borrow(self, names: Sequence[str], timeout: float) -> list[Slot | None]:
        digests = _digests(names)
        with self._locked(timeout) as index:
            bit = self._borrower_bit()
            heads = self._unexpired(index.find(digests))
            if np.count_nonzero(heads):
                index.lend(heads[heads > 0], bit)
            return self._lend(heads)

    def _read_unlocked(self, name: str, slot: Slot) -> int | None:
        """With no loan, the copy counts only if the record was the same before and after it."""
        digest = _digests([name])

        def look() -> tuple[int, int]:
            head = int(self._unexpired(self._index.peek(digest))[0])
            return head, int(self._tables.stamp[head])

        for _ in range(3):
            head, _stamp = before = look()
            if not head:
                break
            with contextlib.suppress(InputError, LookupError):  # Its entry was changed just now.
                (record,) = self._slots(np.array([head]))
                if record and record.nbytes <= slot.nbytes:
                    copy_slot(slot, record)
                if record and look() == before:
                    return record.nbytes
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
            index.catch_up()
            while self._returned:
                self._end_loans(self._returned.popleft())
            yield index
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

    def _lend(self, heads: Heads) -> list[Slot | None]:
        try:
            slots = self._slots(heads)
        except LookupError:
            self._tables.state[BUSY] = 1
            raise
        self._loans.update(heads[heads > 0].tolist())
        return slots

    def _slots(self, heads: Heads) -> list[Slot | None]:
        tables, region = self._tables, self.region
        sizes, offsets, split = tables.size[heads], (heads - 1) * FRAME, tables.split[heads] > 0
        if np.count_nonzero((offsets + sizes > region.nbytes) & ~split):
            raise LookupError(DAMAGED)
        slots: list[Any] = region.unchecked_slots(offsets.tolist(), sizes.tolist())
        for at in np.flatnonzero(split).tolist():
            slots[at] = self._split_slot(*slots[at][1:])
        for at in np.flatnonzero(heads == 0).tolist():
            slots[at] = None
        return slots

    def _split_slot(self, offset: int, nbytes: int) -> Slot:
        offsets, sizes = [], []
        for start, length in self._index.extents.runs(offset // FRAME + 1):
            offsets.append((start - 1) * FRAME)
            sizes.append(length * FRAME)
        if not sizes:
            raise LookupError(DAMAGED)
        sizes[-1] -= -nbytes % FRAME
        return SplitSlot.of(self.region.unchecked_slots(offsets, sizes))

    def _end_loans(self, heads: list[int]) -> None:
        """Slots that are not on loan are passed over."""
        loans, ended = self._loans, []
        for head in heads:
            count = loans.pop(head, 0)
            if count == 1:
                ended.append(head)
            elif count:
                loans[head] = count - 1
        self._index.end_loans(np.array(ended, np.intp), self._own_bit, all_of_them=not loans)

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
            if self._tables.state[BORROWERS] >> number & 1:
                self._index.drop_borrowers(1 << number)
            self._own_bit = 1 << number
            self._tables.state[BORROWERS] |= self._own_bit
        return self._own_bit

    def _drop_dead_borrowers(self) -> bool:
        """Ends the loans and marks of those that have died. Gives whether there were any."""
        self._next_look_for_dead = time.monotonic() + _LOOK_FOR_DEAD_EVERY
        if dead := self._dead_among(self._tables.state[BORROWERS] & ~self._own_bit):
            self._index.drop_borrowers(dead)
        return bool(dead)

    def _dead_among(self, bits: int) -> int:
        numbers = [number for number in range(bits.bit_length()) if bits >> number & 1]
        return sum(1 << number for number in numbers if self._segment.number_is_free(number))


def _digests(names: Sequence[str]) -> Names:
    if set(map(len, names)) - {2 * NAME.itemsize}:
        raise InputError("a record's name must be 64 hex digits")
    return np.frombuffer(bytes.fromhex("".join(names)), NAME, len(names))


def _heads(slots: Sequence[Slot]) -> Heads:
    return np.array(list(map(operator.itemgetter(1), slots)), np.intp) // FRAME + 1
