"""The segment's tables: which record lies where, who has it on loan, and which was used last.

The data is cut into pages, numbered from 1; 0 stands for none. An *extent* is a run of pages that
holds a record or is claimed for one, and each table has its entry at the extent's first page.

Four tables are the truth, and are written so that they are true after every single store: `size`,
`stamp` (0 unless it is a record), `names` and `loans`. The rest only makes things fast, and is
rebuilt from those if a process dies while it holds the lock.

Each use of a record appends its page to the log, and its stamp is that entry's place. So the
entries that their stamps still point to are the records, the least recently used first.

Eviction takes the log's oldest record, unless the history has an overdue one. A second place in the
log, `SIFTED`, says up to where there is none. Release 0.1.0 knows nothing of the history, and when
it compacts the log that place and the history's are wrong for a while. That only costs hits.

The layout has no table for the time of a record's last use. So that lies in `names`, at its second
page, XORed with the start of its name. What is there for a record of release 0.1.0 then reads as no
plausible time. A record of one page has none.

The rest of the first page is a ring with the start of each name that was changed lately. It tells
whether a copy from a slower tier comes too late. It holds zeros in a segment of an earlier release.
"""

import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from xferkit import UseHistory

PAGE = 4096
MAX_BORROWERS = 64
NAME = np.dtype("S32")

# The words of `state`. The log's entries are those after `LOG_START`, up to `LOG_END`.
BUSY, BORROWERS, LOG_START, LOG_END, RECORDS, USED_PAGES, CURSOR, NO_HOLE_OF = range(8)
# The history's identity, its `uses_to_end_probation` at the last sifting, and where that stopped.
HISTORY, SIFTED_FOR, SIFTED = range(8, 11)
# How many names have ever been put into the ring of changes.
CHANGES = 11

_STATE_AT, _RING_AT = 64, 256
_TABLE_BYTES_A_PAGE = 8 + NAME.itemsize + 6 * 4 + 1
_LONGEST_CHAIN = 12
# The log is sifted in windows for which numpy keeps the GIL, and only so many for one victim.
_WINDOW, _MOST_WINDOWS = 480, 16
# The plausible times, in milliseconds: from 2001 to 2286.
_EARLIEST, _LATEST = 10**12, 10**13
_TAKEN = b"\1"

Pages = npt.NDArray[np.intp]
Names = npt.NDArray[np.bytes_]
Note = Callable[[Names], None]


class Index:
    """Every method but `peek` needs the segment's lock."""

    def __init__(self, memory: mmap.mmap, history: UseHistory) -> None:
        self.history = history
        self._followed = 0
        # Overdue records that have been found, the oldest first, and the stamp that each had.
        self._overdue = self._overdue_stamps = np.zeros(0, np.intp)
        self._memory = memory
        self.pages = (len(memory) - 3 * PAGE) // (PAGE + _TABLE_BYTES_A_PAGE)
        view, at = memoryview(memory), PAGE

        def table(dtype: npt.DTypeLike, entries_a_page: int = 1) -> npt.NDArray[Any]:
            nonlocal at
            entries = np.frombuffer(memory, dtype, entries_a_page * (self.pages + 1), at)
            at += entries.nbytes
            return entries

        self.state = view[_STATE_AT:_RING_AT].cast("Q")
        self._ring = np.frombuffer(memory, np.uint32, (PAGE - _RING_AT) // 4, _RING_AT)
        self.loans, self._names = table(np.uint64), table(NAME)
        self._name_starts = self._names.view(np.uint64)[:: NAME.itemsize // 8]
        self.size, self.stamp, self._buckets, self._chain = (table(np.uint32) for _ in range(4))
        self._log = table(np.uint32, 2)
        self._map_at = at
        self._map = table(np.uint8)
        self.data_at = -(-at // PAGE) * PAGE
        self.data = view[self.data_at : self.data_at + self.pages * PAGE]

    def follow_history(self) -> None:
        """Opens the history that another process has made."""
        if self.state[HISTORY] != self._followed:
            self._followed = self.state[HISTORY]
            self.history.refresh()

    def find(self, names: Names) -> Pages:
        """Each record's first page, or 0."""
        pages = self._buckets[self._bucket(names)].astype(np.intp)
        while np.count_nonzero(others := (self._names[pages] != names) & (pages > 0)):
            pages[others] = self._chain[pages[others]]
        return pages

    def peek(self, names: Names) -> Pages:
        """As `find`, while another process may be in mid-change. It can miss a record."""
        pages = self._buckets[self._bucket(names)].astype(np.intp)
        for _ in range(_LONGEST_CHAIN):
            others = self._names[pages] != names
            pages[others] = self._chain[pages[others]]
        return np.where((self._names[pages] == names) & (self.stamp[pages] > 0), pages, 0)

    def touch(self, pages: Pages) -> None:
        """Makes each record in turn the newest."""
        self._note_time(pages)
        self._log_all(pages)

    def used_at(self, pages: Pages, untimed: float) -> npt.NDArray[np.float64]:
        """Each record's last use, as `time.time()`. That is `untimed` for one that release 0.1.0
        wrote and nobody has used since, and NaN for one that can have no time."""
        words = self._name_starts[np.minimum(pages + 1, self.pages)] ^ self._name_starts[pages]
        times = np.where((words > _EARLIEST) & (words < _LATEST), words / 1000, untimed)
        return np.where(self.size[pages] > PAGE, times, np.nan)

    def names(self, pages: Pages) -> list[str]:
        return self._names[pages].tobytes().hex(" ", NAME.itemsize).split()

    def claim(self, sizes: Sequence[int], borrower_bit: int, evicted: Note) -> Pages:
        """New extents on loan to that borrower, by eviction if need be. 0 where there is none."""
        claimed, wanted = np.zeros(len(sizes), np.intp), np.array(sizes)
        for size in dict.fromkeys(sizes):
            places = np.flatnonzero(wanted == size)
            while len(places) and len(pages := self._room(-(-size // PAGE), len(places), evicted)):
                self.loans[pages] = borrower_bit
                self.size[pages] = size
                claimed[places[: len(pages)]], places = pages, places[len(pages) :]
        return claimed

    def publish(self, pages: Pages, names: Names) -> None:
        """Makes claimed extents records. No two may have one name."""
        self.remove(self.find(names))
        self._names[pages] = names
        self._note_time(pages)
        self._enter(pages, names)
        self.history.note_written(names.tobytes())

    def note_changed(self, names: Names | None) -> None:
        """None stands for every name."""
        count, length = self.state[CHANGES], len(self._ring)
        if names is None or len(names) > length:
            self.state[CHANGES] += length + 1
        else:
            self._ring[np.arange(count, count + len(names)) % length] = _starts(names)
            self.state[CHANGES] += len(names)

    def may_take_copies(self, names: Names, mark: int) -> npt.NDArray[np.bool_]:
        """False for a name that may have changed since `CHANGES` was `mark`, or is on loan."""
        count, length = self.state[CHANGES], len(self._ring)
        if count - mark > length:
            return np.zeros(len(names), bool)
        allowed: npt.NDArray[np.bool_] = self.loans[self.find(names)] == 0
        if count != mark:
            changed = set(self._ring[np.arange(mark, count) % length].tolist())
            allowed &= np.array([start not in changed for start in _starts(names).tolist()], bool)
        return allowed

    def remove(self, pages: Pages) -> None:
        """Takes records' names away. Their pages stay until nobody has them on loan."""
        if np.count_nonzero(pages):
            pages = np.unique(pages[pages > 0])
            self._unlink(pages)
            self._free_unused(pages)

    def end_loans(self, pages: Pages, borrower_bits: int) -> None:
        self.loans[pages] &= ~np.uint64(borrower_bits)
        self._free_unused(pages)

    def drop_borrowers(self, borrower_bits: int) -> None:
        """Ends every loan to these borrowers, and frees their numbers."""
        self.end_loans(np.flatnonzero(self.loans), borrower_bits)
        self.state[BORROWERS] &= ~borrower_bits

    def rebuild(self) -> None:
        size, stamp, loans = self.size, self.stamp, self.loans
        size[(stamp == 0) & (loans == 0)] = 0
        loans[size == 0] = 0
        self._buckets[:] = self._map[:] = 0
        for word in range(LOG_START, NO_HOLE_OF + 1):
            self.state[word] = 0
        self.state[SIFTED] = 0
        self.history.move_positions(lambda places: [0] * len(places))
        for page in np.flatnonzero(size).tolist():
            self._mark(page, -(-int(size[page]) // PAGE))
        records = np.flatnonzero(stamp)
        records = records[np.argsort(stamp[records])]
        self._enter(records, self._names[records])

    def _bucket(self, names: Names) -> Pages:
        words = names.view(np.int64)
        return (words[::4] ^ words[3::4]) % self.pages

    def _note_time(self, pages: Pages) -> None:
        timed, now = pages[self.size[pages] > PAGE], np.uint64(time.time_ns() // 10**6)
        self._name_starts[1:][timed] = self._name_starts[timed] ^ now

    def _log_all(self, pages: Pages) -> None:
        state = self.state
        for at in range(0, len(pages), self.pages):
            some = pages[at : at + self.pages]
            # Early, so that the pause grows with the records and not with the tier.
            if state[LOG_END] + len(some) > min(4 * state[RECORDS] + 4096, 2 * self.pages):
                self._compact_log()
            self._append(some)

    def _append(self, pages: Pages) -> None:
        first = self.state[LOG_END] + 1
        self._log[first : first + len(pages)] = pages
        self.stamp[pages] = np.arange(first, first + len(pages), dtype=np.uint32)
        self.state[LOG_END] += len(pages)

    def _compact_log(self) -> None:
        state = self.state
        records = self._records_in_log(state[LOG_START], state[LOG_END])
        stamps = self.stamp[records].astype(np.uint64)

        def moved(places: Sequence[int]) -> list[int]:
            return list(stamps.searchsorted(np.array(places, np.uint64), "right").tolist())

        self.history.move_positions(moved)
        (state[SIFTED],) = moved([state[SIFTED]])
        state[LOG_START] = state[LOG_END] = 0
        self._append(records)

    def _records_in_log(self, after: int, last: int) -> Pages:
        pages = self._log[after + 1 : last + 1].astype(np.intp)
        return pages[self.stamp[pages] == np.arange(after + 1, last + 1, dtype=np.uint32)]

    def _victims(self, count: int) -> Pages:
        """Up to `count` records to evict next. None only if all are on loan."""
        last = self.history.overdue
        if not 0 < last <= self.state[LOG_END]:
            return self._oldest(count)
        pages, stamps = self._overdue, self._overdue_stamps
        still = (self.stamp[pages] == stamps) & (self.loans[pages] == 0)
        self._overdue = pages[still] if np.count_nonzero(still) else self._sift(last)
        self._overdue_stamps = self.stamp[self._overdue].astype(np.intp)
        if len(self._overdue):
            return self._overdue[:count]
        # Only a few, since more records fall overdue as these are evicted.
        return self._oldest(min(count, self.state[RECORDS] // 64 + 1))

    def _sift(self, last: int) -> Pages:
        """The next records on probation, among the log's entries up to `last`."""
        state, uses = self.state, self.history.uses_to_end_probation
        if state[SIFTED_FOR] != uses or state[SIFTED] > state[LOG_END]:
            state[SIFTED_FOR], state[SIFTED] = uses, 0
        for _ in range(_MOST_WINDOWS):
            if (after := max(state[SIFTED], state[LOG_START])) >= last:
                break
            state[SIFTED] = min(after + _WINDOW, last)
            pages = self._records_in_log(after, state[SIFTED])
            on_probation = np.array(self.history.on_probation(self._names[pages].tobytes()), bool)
            if len(pages := pages[on_probation & (self.loans[pages] == 0)]):
                state[SIFTED] = int(self.stamp[pages[0]]) - 1
                return pages
        return np.zeros(0, np.intp)

    def _evict_now(self, pages: Pages, evicted: Note) -> None:
        records = self.state[RECORDS]
        evicted(self._unlink(pages))
        self.history.note_evicted(len(pages), records, self.state[LOG_END])
        if identity := self.history.identity:
            self.state[HISTORY] = self._followed = identity

    def _oldest(self, count: int) -> Pages:
        """Up to `count` of the least recently used records that are not on loan."""
        state, reach = self.state, max(2 * count, 64)
        while True:
            last = min(state[LOG_START] + reach, state[LOG_END])
            pages = self._records_in_log(state[LOG_START], last)
            state[LOG_START] = int(self.stamp[pages[0]]) - 1 if len(pages) else last
            pages = pages[self.loans[pages] == 0]
            if len(pages) >= count or last == state[LOG_END]:
                return pages[:count]
            reach *= 2

    def _enter(self, pages: Pages, names: Names) -> None:
        self.state[RECORDS] += len(pages)
        self._log_all(pages)
        buckets = self._bucket(names)
        while len(pages):
            self._chain[pages] = self._buckets[buckets]
            self._buckets[buckets] = pages
            beaten = self._buckets[buckets] != pages
            pages, buckets = pages[beaten], buckets[beaten]

    def _unlink(self, pages: Pages) -> Names:
        self.stamp[pages] = 0
        names = self._names[pages]
        buckets, chain = self._bucket(names), self._chain
        first = self._buckets[buckets] == pages
        self._buckets[buckets[first]] = chain[pages[first]]
        for at, page in zip(buckets[~first].tolist(), pages[~first].tolist(), strict=True):
            links = self._buckets
            while (following := int(links[at])) != page:
                if not following:
                    raise LookupError("the index is damaged, and will be rebuilt")
                links, at = chain, following
            links[at] = chain[page]
        self.state[RECORDS] -= len(pages)
        return names

    def _mark(self, page: int, count: int) -> None:
        self._map[page : page + count] = 1
        self.state[USED_PAGES] += count

    def _free(self, page: int) -> int:
        count = -(-int(self.size[page]) // PAGE)
        self.size[page] = self._map[page : page + count] = 0
        self.state[USED_PAGES] -= count
        return count

    def _free_unused(self, pages: Pages) -> None:
        for page in pages[(self.loans[pages] | self.stamp[pages]) == 0].tolist():
            self._free(page)
            self.state[NO_HOLE_OF] = 0

    def _room(self, count: int, wanted: int, evicted: Note) -> Pages:
        """Up to `wanted` extents of `count` pages, in a row where possible, for one DMA."""
        if not (page := self._hole(count)) and count <= self.pages:
            # Most records are alike, so victims usually hand over their pages as they are.
            victims = self._victims(wanted)
            fits = ((self.size[victims] + (PAGE - 1)) // PAGE == count).tolist()
            if alike := [*fits, False].index(False):
                self._evict_now(victims[:alike], evicted)
                return np.sort(victims[:alike])
            page = self._evict(count, evicted)
        if not page:
            return np.zeros(0, np.intp)
        length = (self._hole_around(page, count, (wanted - 1) * count)[1] - page) // count * count
        self._mark(page, length)
        self.state[CURSOR] = page + length
        return np.arange(page, page + length, count)

    def _hole(self, count: int) -> int:
        """Looks from where the last claim ended."""
        state, base = self.state, self._map_at
        # A search that fails reads the whole map, so its failure is remembered.
        if self.pages - state[USED_PAGES] >= count and not 0 < state[NO_HOLE_OF] <= count:
            for start in (state[CURSOR] or 1, 1):
                at = self._memory.find(bytes(count), base + start, base + self.pages + 1)
                if at >= 0:
                    return at - base
            state[NO_HOLE_OF] = count
        return 0

    def _evict(self, count: int, evicted: Note) -> int:
        """Drops records until they leave a hole of `count` pages."""
        freed = 0
        while len(victims := self._victims(1)):
            page = int(victims[0])
            while True:
                self._evict_now(np.array([page]), evicted)
                length = self._free(page)
                freed += length
                start, end = self._hole_around(page, length, 2 * count)
                fits = end - start >= count
                left_over = end - start - count if fits else end - start
                if 0 < self.state[NO_HOLE_OF] <= left_over:
                    self.state[NO_HOLE_OF] = 0
                if fits:
                    return start
                # Old records that are small and far apart would all go before a hole formed. So
                # past a few times the need, this hole is widened at the cost of its neighbours.
                page = end
                if freed < 4 * count or page > self.pages or self.loans[page]:
                    break
        return 0

    def _hole_around(self, page: int, length: int, reach: int) -> tuple[int, int]:
        """The free run that these free pages lie in, followed for `reach` pages each way."""
        base, memory = self._map_at, self._memory
        low, high = max(page - reach, 1), min(page + length + reach, self.pages + 1)
        before = memory.rfind(_TAKEN, base + low, base + page)
        after = memory.find(_TAKEN, base + page + length, base + high)
        return before + 1 - base if before >= 0 else low, after - base if after >= 0 else high


def _starts(names: Names) -> npt.NDArray[np.uint32]:
    return names.view(np.uint32)[:: NAME.itemsize // 4]
