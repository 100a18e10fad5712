"""The records of a segment: how they are found by name, and how they come and go.

An extent is a record from its publication until it is removed or evicted. It keeps its frames for
as long as it is a record or anyone has it on loan.

The ring has the start of each name that was changed lately. It tells whether a copy from a slower
tier comes too late.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from xferkit import UseHistory
from xferkit_plugins.memory import migration
from xferkit_plugins.memory.extents import Extents
from xferkit_plugins.memory.recency import Recency
from xferkit_plugins.memory.retention import Retention
from xferkit_plugins.memory.spares import Spares
from xferkit_plugins.memory.tables import (
    BATCH,
    BORROWERS,
    BUSY,
    CHANGES,
    DAMAGED,
    EVICTED_AT,
    HOLDERS,
    MARKERS,
    MIGRATING,
    NAME,
    RECORDS,
    Heads,
    Names,
    Tables,
    frames_for,
    ticks_now,
)

_LONGEST_CHAIN = 16

Evicted = Callable[[Names], None]


class Index:
    """Every method but `peek` needs the segment's lock."""

    def __init__(self, tables: Tables, history: UseHistory, node: int | None) -> None:
        self.history = history
        self._spares, self._retention = Spares(tables), Retention(tables)
        self.extents, self.recency = (
            Extents(tables, node),
            Recency(tables, history, self._retention),
        )
        self._tables, self._state = tables, tables.state

    def catch_up(self) -> None:
        """Follows each taking of the lock."""
        self.recency.follow_history()
        if self._state[BUSY]:
            self.rebuild()

    def find(self, names: Names) -> Heads:
        """Each record's head, or 0."""
        tables = self._tables
        heads = tables.buckets[self._bucket(names)].astype(np.intp)
        while np.count_nonzero(others := (tables.names[heads] != names) & (heads > 0)):
            heads[others] = tables.chain[heads[others]]
        return heads

    def peek(self, names: Names) -> Heads:
        """As `find`, while another process may be in mid-change. It can miss a record."""
        tables = self._tables
        if self._state[MIGRATING]:
            return np.zeros(len(names), np.intp)
        heads = tables.buckets[self._bucket(names)].astype(np.intp)
        for _ in range(_LONGEST_CHAIN):
            others = tables.names[heads] != names
            heads[others] = tables.chain[heads[others]]
        return np.where((tables.names[heads] == names) & (tables.stamp[heads] > 0), heads, 0)

    def touch(self, heads: Heads) -> None:
        """Makes each record in turn the newest."""
        with self._tables.changing():
            self.recency.touch(heads)

    def mark_spare(self, heads: Heads, borrower_bit: int) -> None:
        """The last is evicted first."""
        tables = self._tables
        heads = heads[tables.has_note(heads) & ~self._retention.holds(heads)]
        with tables.changing():
            self.recency.touch(heads)
            self._spares.mark(heads, borrower_bit)
        self.history.note_spare(tables.names[heads].tobytes())

    def end_marks(self, borrower_bits: int) -> None:
        """Their spare records become the newest, and the one that would have gone first, oldest."""
        if self._state[MARKERS] & borrower_bits:
            with self._tables.changing():
                for heads in self._spares.of(borrower_bits):
                    self.recency.log_anew(heads)
                self._state[MARKERS] &= ~borrower_bits

    def retain(self, heads: Heads, seconds: float, limit: int) -> None:
        """The first is kept longest. `limit` is the most frames that may be retained."""
        heads = np.array(list(dict.fromkeys(heads[self._tables.has_note(heads)].tolist())), np.intp)
        with self._tables.changing():
            if seconds:
                self.recency.touch(heads[::-1])
                self._retention.retain(heads, seconds, limit, self.recency.records)
            else:
                self._retention.release(heads)

    def lend(self, heads: Heads, borrower_bit: int) -> None:
        self._state[HOLDERS] |= borrower_bit
        self._tables.loans[heads] |= np.uint64(borrower_bit)

    def claim(self, sizes: Sequence[int], borrower_bit: int, evicted: Evicted) -> Heads:
        """New extents on loan to that borrower, by eviction if need be. 0 where there is none."""
        self._state[HOLDERS] |= borrower_bit
        with self._tables.changing():
            return self.extents.claim(sizes, borrower_bit, functools.partial(self._evict, evicted))

    def shorten(self, heads: Heads, sizes: Heads) -> None:
        with self._tables.changing():
            self.extents.shorten(heads, sizes)

    def publish(self, heads: Heads, names: Names) -> None:
        """Makes claimed extents records. No two may have one name."""
        replaced = self.find(names)
        with self._tables.changing():
            self._retention.inherit(heads, replaced)
            self._remove(replaced)
            self._tables.names[heads] = names
            self._state[RECORDS] += len(heads)
            self.recency.touch(heads)
            self._link(heads, names)
        self.history.note_written(names.tobytes())

    def note_changed(self, names: Names | None) -> None:
        """None stands for every name."""
        count, ring = self._state[CHANGES], self._tables.ring
        if names is None or len(names) > len(ring):
            self._state[CHANGES] += len(ring) + 1
        else:
            ring[np.arange(count, count + len(names)) % len(ring)] = _starts(names)
            self._state[CHANGES] += len(names)

    def may_take_copies(self, names: Names, mark: int) -> npt.NDArray[np.bool_]:
        """False for a name that may have changed since `CHANGES` was `mark`, or is on loan."""
        count, ring = self._state[CHANGES], self._tables.ring
        if count - mark > len(ring):
            return np.zeros(len(names), bool)
        allowed: npt.NDArray[np.bool_] = self._tables.loans[self.find(names)] == 0
        if count != mark:
            changed = set(ring[np.arange(mark, count) % len(ring)].tolist())
            allowed &= np.array([start not in changed for start in _starts(names).tolist()], bool)
        return allowed

    def remove(self, heads: Heads) -> None:
        """Takes records' names away. Their frames stay until nobody has them on loan."""
        with self._tables.changing():
            self._remove(heads)

    def end_loans(self, heads: Heads, borrower_bits: int, *, all_of_them: bool) -> None:
        """The heads must differ."""
        tables = self._tables
        loans = tables.loans[heads] & ~np.uint64(borrower_bits)
        unused = heads[(loans | tables.stamp[heads]) == 0]
        if len(unused):
            with tables.changing():
                tables.loans[heads] = loans
                self.extents.free(unused)
        else:
            tables.loans[heads] = loans
        if all_of_them:
            self._state[HOLDERS] &= ~borrower_bits

    def drop_borrowers(self, borrower_bits: int) -> None:
        """Frees their numbers. Only if one has left loans behind is the table searched for them."""
        if self._state[HOLDERS] & borrower_bits:
            self.end_loans(np.flatnonzero(self._tables.loans), borrower_bits, all_of_them=True)
        self.end_marks(borrower_bits)
        self._state[BORROWERS] &= ~borrower_bits

    def rebuild(self) -> None:
        tables = self._tables
        with tables.changing():
            if self._state[MIGRATING]:
                migration.convert(tables)
            self.extents.rebuild()
            records = self.recency.rebuild()
            self._state[RECORDS] = len(records)
            self._retention.rebuild(records)
            tables.buckets[:] = 0
            self._link(records, tables.names[records])

    def _remove(self, heads: Heads) -> None:
        if np.count_nonzero(heads):
            heads = np.array(list(set(heads.tolist()) - {0}), np.intp)
            self._unlink(heads)
            self.extents.free(heads[self._tables.loans[heads] == 0])

    def _evict(self, evicted: Evicted, frames: int) -> bool:
        tables, any_evicted = self._tables, False
        while frames > 0 and (records := self._state[RECORDS]):
            likely = frames * records // (tables.usable - sum(tables.free))
            count = min(likely + likely // 8 + 16, BATCH)
            spare = self._spares.newest(count)
            victims = spare if len(spare) else self.recency.victims(count)
            if not len(victims):
                break
            freed = list(accumulate(frames_for(tables.size[victims].astype(np.intp)).tolist()))
            victims = victims[: bisect_left(freed, frames) + 1]
            evicted(self._unlink(victims))
            self.extents.free(victims)
            self.recency.note_evicted(0 if len(spare) else len(victims))
            self._state[EVICTED_AT] = ticks_now()
            frames, any_evicted = frames - freed[len(victims) - 1], True
        return any_evicted

    def _bucket(self, names: Names) -> Heads:
        words = names.view(np.int64)
        return (words[::4] ^ words[3::4]) % len(self._tables.buckets)

    def _link(self, heads: Heads, names: Names) -> None:
        tables, buckets = self._tables, self._bucket(names)
        while len(heads):
            tables.chain[heads] = tables.buckets[buckets]
            tables.buckets[buckets] = heads
            beaten = tables.buckets[buckets] != heads
            heads, buckets = heads[beaten], buckets[beaten]

    def _unlink(self, heads: Heads) -> Names:
        tables, chain = self._tables, self._tables.chain
        tables.stamp[heads] = 0
        self._retention.release(heads)
        names: Names = tables.names[heads]
        buckets = self._bucket(names)
        first = tables.buckets[buckets] == heads
        tables.buckets[buckets[first]] = chain[heads[first]]
        for at, head in zip(buckets[~first].tolist(), heads[~first].tolist(), strict=True):
            links = tables.buckets
            while (following := int(links[at])) != head:
                if not following:
                    raise LookupError(DAMAGED)
                links, at = chain, following
            links[at] = chain[head]
        self._state[RECORDS] -= len(heads)
        return names


def _starts(names: Names) -> npt.NDArray[np.uint32]:
    return names.view(np.uint32)[:: NAME.itemsize // 4]
