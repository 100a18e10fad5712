"""When each record was last used, and which ones the eviction policy gives up next.

Each use of a record appends its head to the log, and its stamp is that entry's place. So the
entries that their stamps still point to are the records, the least recently used first.

Eviction takes the log's oldest record, unless the history has an overdue one. A second place in the
log, `SIFTED`, says up to where there is none. A retained record that comes up is logged anew.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from xferkit import UseHistory
from xferkit_plugins.memory.retention import Retention
from xferkit_plugins.memory.tables import (
    BATCH,
    HISTORY,
    LOG_END,
    LOG_START,
    MARKERS,
    RECORDS,
    RENUMBERINGS,
    SIFTED,
    SIFTED_FOR,
    SPARE_FLAG,
    TICKS_A_SECOND,
    Heads,
    Tables,
    ticks_now,
)

# Only so many batches of the log are sifted for one victim.
_MOST_SIFTED = 16
_NONE = np.zeros(0, np.intp)


class Recency:
    def __init__(self, tables: Tables, history: UseHistory, retention: Retention) -> None:
        self._tables, self._history, self._retention = tables, history, retention
        self._state, self._log, self._stamp = tables.state, tables.log, tables.stamp
        self._followed = 0
        # Overdue records that have been found, the oldest first, and the stamp that each had.
        self._overdue = self._overdue_stamps = _NONE

    def follow_history(self) -> None:
        """Opens the history that another process has made."""
        if self._state[HISTORY] != self._followed:
            self._followed = self._state[HISTORY]
            self._history.refresh()

    def touch(self, heads: Heads) -> None:
        """Makes each extent in turn the newest record."""
        self._tables.used[heads] = ticks_now() % (1 << 32)
        self.log_anew(heads)

    def used_at(self, heads: Heads, untimed: float) -> npt.NDArray[np.float64]:
        """Each record's last use, as `time.time()`. That is `untimed` for one that was migrated
        with none, and that nobody has used since."""
        now, used = ticks_now(), self._tables.used[heads]
        ages = (np.uint32(now % (1 << 32)) - used).view(np.int32)
        return np.where(used > 0, (float(now) - ages) / TICKS_A_SECOND, untimed)

    def records(self) -> Iterator[Heads]:
        """All records in batches, the least recently used first. Log nothing meanwhile."""
        state, after = self._state, self._state[LOG_START]
        while after < state[LOG_END]:
            last = min(after + BATCH, state[LOG_END])
            heads = self._records_in_log(after, last)
            if after == state[LOG_START]:
                state[LOG_START] = int(self._stamp[heads[0]]) - 1 if len(heads) else last
            yield heads
            after = last

    def oldest(self, count: int) -> Heads:
        """Up to `count` of the least recently used records. None only if there are none."""
        found = _NONE
        for heads in self.records():
            if len(found := np.concatenate((found, heads[: count - len(found)]))) == count:
                break
        return found

    def victims(self, count: int) -> Heads:
        """Up to `count` records to evict next. None only if all are on loan or retained."""
        last = self._history.overdue
        if not 0 < last <= self._state[LOG_END]:
            return self._oldest_evictable(count)
        heads, stamps = self._overdue, self._overdue_stamps
        still = (self._stamp[heads] == stamps) & self._evictable(heads)
        self._overdue = heads[still] if np.count_nonzero(still) else self._sift(last)
        self._overdue_stamps = self._stamp[self._overdue].astype(np.intp)
        if len(self._overdue):
            return self._overdue[:count]
        # Only a few, since more records fall overdue as these are evicted.
        return self._oldest_evictable(min(count, self._state[RECORDS] // 64 + 1))

    def note_evicted(self, count: int) -> None:
        """Call it once they are no longer counted as records. Spare ones do not count."""
        self._history.note_evicted(count, self._state[RECORDS] + count, self._state[LOG_END])
        if identity := self._history.identity:
            self._state[HISTORY] = self._followed = identity

    def rebuild(self) -> Heads:
        """Gives the records. None is spare afterwards."""
        state, records = self._state, np.flatnonzero(self._stamp)
        state[LOG_START] = state[LOG_END] = state[SIFTED] = state[MARKERS] = 0
        self._note_renumbered()
        self._history.move_positions(lambda places: [0] * len(places))
        self._append(records[np.argsort(self._stamp[records])])
        return records

    def log_anew(self, heads: Heads) -> None:
        """As `touch`, but their time of last use stays."""
        state, room = self._state, len(self._log) - 1
        step = room - self._tables.frames
        for at in range(0, len(heads), step):
            some = heads[at : at + step]
            # Early, so that the pause grows with the records and not with the tier.
            if state[LOG_END] + len(some) > min(4 * state[RECORDS] + 4096, room):
                self._compact_log()
            self._append(some)

    def _evictable(self, heads: Heads) -> npt.NDArray[np.bool_]:
        return np.logical_and(self._tables.loans[heads] == 0, ~self._retention.holds(heads))

    def _oldest_evictable(self, count: int) -> Heads:
        found, retained = _NONE, []
        for heads in self.records():
            holds = self._retention.holds(heads)
            places = np.flatnonzero((self._tables.loans[heads] == 0) & ~holds)[: count - len(found)]
            found = np.concatenate((found, heads[places]))
            passed = places[-1] if len(found) == count else len(heads)
            retained.append(heads[:passed][holds[:passed]])
            if len(found) == count:
                break
        for heads in retained:  # Or every eviction would have to pass them again.
            self.log_anew(heads)
        return found

    def _note_renumbered(self) -> None:
        self._state[RENUMBERINGS] = (self._state[RENUMBERINGS] + 1) % (1 << 64)

    def _append(self, heads: Heads) -> None:
        first = self._state[LOG_END] + 1
        self._log[first : first + len(heads)] = heads
        self._stamp[heads] = np.arange(first, first + len(heads), dtype=np.uint32)
        self._state[LOG_END] += len(heads)

    def _compact_log(self) -> None:
        state = self._state
        records = self._records_in_log(state[LOG_START], state[LOG_END])
        stamps = self._stamp[records].astype(np.uint64)

        def moved(places: Sequence[int]) -> list[int]:
            return list(stamps.searchsorted(np.array(places, np.uint64), "right").tolist())

        self._history.move_positions(moved)
        (state[SIFTED],) = moved([state[SIFTED]])
        entries = self._log[stamps]
        state[LOG_START] = state[LOG_END] = 0
        self._note_renumbered()
        self._append(records)
        self._log[1 : len(entries) + 1] = entries  # These have the flags.

    def _records_in_log(self, after: int, last: int) -> Heads:
        heads = (self._log[after + 1 : last + 1] & ~SPARE_FLAG).astype(np.intp)
        return heads[self._stamp[heads] == np.arange(after + 1, last + 1, dtype=np.uint32)]

    def _sift(self, last: int) -> Heads:
        """The next records on probation, among the log's entries up to `last`."""
        state, tables, uses = self._state, self._tables, self._history.uses_to_end_probation
        if state[SIFTED_FOR] != uses or state[SIFTED] > state[LOG_END]:
            state[SIFTED_FOR], state[SIFTED] = uses, 0
        for _ in range(_MOST_SIFTED):
            if (after := max(state[SIFTED], state[LOG_START])) >= last:
                break
            state[SIFTED] = min(after + BATCH, last)
            heads = self._records_in_log(after, state[SIFTED])
            on_probation = np.array(self._history.on_probation(tables.names[heads].tobytes()), bool)
            if len(heads := heads[on_probation & self._evictable(heads)]):
                state[SIFTED] = int(self._stamp[heads[0]]) - 1
                return heads
        return _NONE
