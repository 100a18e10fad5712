"""Chooses victims among the records that a survey has seen, by the policy of `store.eviction`."""

import threading
from collections.abc import Iterable
from itertools import compress
from operator import attrgetter, not_

from xferkit.store.directory.survey import Record
from xferkit.store.eviction.history import UseHistory

_REMEMBERED = 65536
# Where a store is listed in steps, this many records are seen for each that is evicted. So a victim
# is at worst among the oldest eighth, and is the very oldest once the survey has been round. While
# records are put on probation a small store is listed as often, to find the new ones.
_SEEN_PER_VICTIM = 8
# Records of the same second stay in the order they were seen, which mixes their folders.
_last_use = attrgetter("used_at")


class EvictionOrder:
    """A victim may have been used or removed since it was seen. Whoever evicts checks that."""

    def __init__(self, history: UseHistory) -> None:
        self._history = history
        self._lock = threading.Lock()  # Guards all that follows.
        # Both have the oldest last.
        self._on_probation: list[Record] = []
        self._others: list[Record] = []
        self._allowance = 0  # How many may be evicted before more must be seen.

    @property
    def exhausted(self) -> bool:
        return not (self._on_probation or self._others) or self._allowance <= 0

    def learn(self, seen: Iterable[Record], *, whole_store: bool) -> None:
        records = {record.name: record for record in seen}
        on_probation = [False] * len(records)
        if selective := bool(self._history.uses_to_end_probation):
            on_probation = self._history.on_probation(bytes.fromhex("".join(records)))

        def merged(earlier: list[Record], chosen: Iterable[bool]) -> list[Record]:
            kept = [] if whole_store else [one for one in earlier if one.name not in records]
            kept += compress(records.values(), chosen)
            kept.sort(key=_last_use, reverse=True)
            return kept if whole_store else kept[-_REMEMBERED:]

        with self._lock:
            self._on_probation = merged(self._on_probation, on_probation)
            self._others = merged(self._others, map(not_, on_probation))
            self._allowance = len(records)
            if selective or not whole_store:
                self._allowance = -(-len(records) // _SEEN_PER_VICTIM)

    def take(self, nbytes: float, count: int, most_bytes: float, most: int) -> list[Record]:
        """Victims of `nbytes` and of `count` records, as far as the two limits allow."""
        victims: list[Record] = []
        overdue = self._history.overdue
        with self._lock:
            while len(victims) < min(most, self._allowance) and (queue := self._next(overdue)):
                size = queue[-1].size
                if size > most_bytes or (nbytes <= 0 and len(victims) >= count):
                    break
                victims.append(queue.pop())
                nbytes, most_bytes = nbytes - size, most_bytes - size
        return victims

    def note_eviction(self) -> None:
        with self._lock:
            self._allowance -= 1

    def _next(self, overdue: int) -> list[Record]:
        """The list whose last record goes next."""
        first, others = self._on_probation, self._others
        if first and (not others or first[-1].used_at <= max(overdue, others[-1].used_at)):
            return first
        return others
