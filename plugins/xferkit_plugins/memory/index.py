"""The segment's tables: which record lies where, who has it on loan, and which was used last.

The data is cut into pages, numbered from 1; 0 stands for none. An *extent* is a run of pages that
holds a record or is claimed for one, and each table has its entry at the extent's first page.

Four tables are the truth, and are written so that they are true after every single store: `size`,
`stamp` (0 unless it is a record), `names` and `loans`. The rest only makes things fast, and is
rebuilt from those if a process dies while it holds the lock.
"""

import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from zlib import crc32

import numpy as np

PAGE = 4096
SEATS = 64
NAME_BYTES = 32

# The words of `state`.
BUSY, SEATED, CLOCK, RECORDS, USED_PAGES, CURSOR, NO_HOLE_OF = range(7)

_STATE_AT = 64
_TABLE_BYTES_A_PAGE = 2 * 8 + 5 * 4 + NAME_BYTES + 1
_TAKEN = b"\1"

Note = Callable[[bytes], None]


class Index:
    """Every method needs the segment's lock."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.pages = (len(memory) - 3 * PAGE) // (PAGE + _TABLE_BYTES_A_PAGE)
        view, at = memoryview(memory), PAGE

        def table(width: int) -> memoryview:
            nonlocal at
            at += width * (self.pages + 1)
            return view[at - width * (self.pages + 1) : at]

        self.state = view[_STATE_AT:PAGE].cast("Q")
        self.stamp, self.loans = (table(8).cast("Q") for _ in range(2))
        self.size, self._buckets, self._chain, self._older, self._newer = (
            table(4).cast("I") for _ in range(5)
        )
        self._names_at = at
        table(NAME_BYTES)
        self._map_at = at
        table(1)
        self._map_end = at
        start = -(-at // PAGE) * PAGE
        self.data = view[start : start + self.pages * PAGE]

    # These loops run for every record, so they take batches and call no methods on the usual path.

    def find(self, names: Iterable[bytes]) -> list[int]:
        """Each record's first page, or 0."""
        memory, base, buckets, pages = self._memory, self._names_at, self._buckets, self.pages
        found = []
        for name in names:
            page = buckets[crc32(name) % pages]
            while page and memory[(at := base + page * NAME_BYTES) : at + NAME_BYTES] != name:
                page = self._chain[page]
            found.append(page)
        return found

    def touch(self, pages: Iterable[int]) -> None:
        """Makes each record in turn the newest. They form a ring through entry 0, so `newer[0]` is
        the oldest. A page that is in no ring yet must be linked to itself."""
        older, newer, stamp, clock = self._older, self._newer, self.stamp, self.state[CLOCK]
        for page in pages:
            before, after = older[page], newer[page]
            newer[before], older[after] = after, before
            newest = older[page] = older[0]
            newer[page] = 0
            newer[newest] = older[0] = page
            stamp[page] = clock = clock + 1
        self.state[CLOCK] = clock

    def claim(self, sizes: Iterable[int], seat_bit: int, evicted: Note) -> list[int]:
        """New extents on loan to that seat, made by eviction if need be. 0 where there is none."""
        loans, state, claimed = self.loans, self.state, []
        for size in sizes:
            count = -(-size // PAGE)
            room = self.pages - state[USED_PAGES] >= count
            page = self._hole(count) if room else 0
            if not page and (oldest := self._newer[0]):
                # Most records are alike, so the oldest usually hands over its pages as they are.
                if self.size[oldest] == size and not loans[oldest]:
                    evicted(self._unlink(oldest))
                    loans[oldest] = seat_bit
                    claimed.append(oldest)
                    continue
                page = self._evict(count, evicted) if count <= self.pages else 0
            if page:
                loans[page] = seat_bit
                self.size[page] = size
                self._memory[self._map_at + page : self._map_at + page + count] = _TAKEN * count
                state[USED_PAGES] += count
                state[CURSOR] = page + count
            claimed.append(page)
        return claimed

    def publish(self, pages: Sequence[int], names: Sequence[bytes]) -> None:
        """Makes claimed extents records. Of two with one name, the later one counts."""
        records = dict(zip(names, pages, strict=True))
        for earlier in filter(None, self.find(records)):
            self.remove(earlier)
        for name, page in records.items():
            at = self._names_at + page * NAME_BYTES
            self._memory[at : at + NAME_BYTES] = name
        self._enter(records)

    def remove(self, page: int) -> None:
        """Takes a record's name away. Its pages stay until nobody has it on loan."""
        self._unlink(page)
        if not self.loans[page]:
            self._free(page)
            self.state[NO_HOLE_OF] = 0

    def end_loans(self, pages: Iterable[int], seat_bits: int) -> None:
        loans, stamp, others = self.loans, self.stamp, ~seat_bits
        for page in pages:
            left = loans[page] = loans[page] & others
            if not left and not stamp[page]:
                self._free(page)
                self.state[NO_HOLE_OF] = 0

    def unseat(self, seat_bits: int) -> None:
        """Ends every loan to these seats."""
        on_loan = np.flatnonzero(np.asarray(self.loans))
        self.end_loans(on_loan.tolist(), seat_bits)
        self.state[SEATED] &= ~seat_bits

    def rebuild(self) -> None:
        size, stamp, loans = map(np.asarray, (self.size, self.stamp, self.loans))
        size[(stamp == 0) & (loans == 0)] = 0
        loans[size == 0] = 0
        for derived in (self._buckets, self._older, self._newer):
            np.asarray(derived)[:] = 0
        self._memory[self._map_at : self._map_end] = bytes(self.pages + 1)
        for word in (RECORDS, USED_PAGES, CURSOR, NO_HOLE_OF):
            self.state[word] = 0
        extents = np.flatnonzero(size)
        self.state[CLOCK] = max(self.state[CLOCK], int(stamp.max()))
        for page in extents[np.argsort(stamp[extents])].tolist():
            count = -(-self.size[page] // PAGE)
            self._memory[self._map_at + page : self._map_at + page + count] = _TAKEN * count
            self.state[USED_PAGES] += count
            if self.stamp[page]:
                self._enter({self._name(page): page})

    def _name(self, page: int) -> bytes:
        at = self._names_at + page * NAME_BYTES
        return self._memory[at : at + NAME_BYTES]

    def _enter(self, records: Mapping[bytes, int]) -> None:
        buckets, chain, older, newer = self._buckets, self._chain, self._older, self._newer
        for name, page in records.items():
            bucket = crc32(name) % self.pages
            chain[page] = buckets[bucket]
            buckets[bucket] = older[page] = newer[page] = page
        self.touch(records.values())
        self.state[RECORDS] += len(records)

    def _unlink(self, page: int) -> bytes:
        self.stamp[page] = 0
        name = self._name(page)
        links, at = self._buckets, crc32(name) % self.pages
        while (following := links[at]) != page:
            if not following:
                raise LookupError("the index is damaged, and will be rebuilt")
            links, at = self._chain, following
        links[at] = self._chain[page]
        before, after = self._older[page], self._newer[page]
        self._newer[before], self._older[after] = after, before
        self.state[RECORDS] -= 1
        return name

    def _free(self, page: int) -> int:
        count = -(-self.size[page] // PAGE)
        self.size[page] = 0
        self._memory[self._map_at + page : self._map_at + page + count] = bytes(count)
        self.state[USED_PAGES] -= count
        return count

    def _hole(self, count: int) -> int:
        """Looks from where the last claim ended, so that a batch lies in a row, for one DMA."""
        state = self.state
        hole, cursor = bytes(count), self._map_at + (state[CURSOR] or 1)
        if cursor + count <= self._map_end and self._memory[cursor : cursor + count] == hole:
            return cursor - self._map_at
        # A search that fails reads the whole map, so its failure is remembered.
        if not 0 < state[NO_HOLE_OF] <= count:
            for start in (cursor, self._map_at + 1):
                if (at := self._memory.find(hole, start, self._map_end)) >= 0:
                    return at - self._map_at
            state[NO_HOLE_OF] = count
        return 0

    def _evict(self, count: int, evicted: Note) -> int:
        """Drops the oldest records until they leave a hole of `count` pages."""
        spared = freed = 0
        while page := self._newer[spared]:
            if self.loans[page]:
                spared = page
                continue
            while True:
                evicted(self._unlink(page))
                length = self._free(page)
                if length == count:
                    return page
                freed += length
                start, end = self._hole_around(page, length, 2 * count)
                if 0 < self.state[NO_HOLE_OF] <= end - start - count * (end - start >= count):
                    self.state[NO_HOLE_OF] = 0
                if end - start >= count:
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
