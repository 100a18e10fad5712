"""Chooses victims: the least recently used of the records that a survey has seen."""

import threading
from collections.abc import Iterable
from operator import attrgetter

from xferkit.store.directory.survey import Record

_REMEMBERED = 65536
# Where a store is listed in steps, this many records are seen for each that is evicted. So a victim
# is at worst among the oldest eighth, and is the very oldest once the survey has been round.
_SEEN_PER_VICTIM = 8
# Records of the same second stay in the order they were seen, which mixes their folders.
_last_use = attrgetter("used_at")


class EvictionOrder:
    """A victim may have been used or removed since it was seen. Whoever evicts checks that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two below.
        self._oldest_last: list[Record] = []
        self._allowance = 0  # How many may be evicted before more must be seen.

    @property
    def exhausted(self) -> bool:
        return not self._oldest_last or self._allowance <= 0

    def learn(self, seen: Iterable[Record], *, whole_store: bool) -> None:
        records = {record.name: record for record in seen}
        with self._lock:
            if whole_store:
                self._oldest_last = sorted(records.values(), key=_last_use, reverse=True)
                self._allowance = len(records)
            else:
                earlier = [record for record in self._oldest_last if record.name not in records]
                merged = sorted([*earlier, *records.values()], key=_last_use, reverse=True)
                self._oldest_last = merged[-_REMEMBERED:]
                self._allowance = len(records) // _SEEN_PER_VICTIM

    def take(self, nbytes: float, count: int, most_bytes: float, most: int) -> list[Record]:
        """Victims of `nbytes` and of `count` records, as far as the two limits allow."""
        victims: list[Record] = []
        with self._lock:
            while self._oldest_last and len(victims) < min(most, self._allowance):
                size = self._oldest_last[-1].size
                if size > most_bytes or (nbytes <= 0 and len(victims) >= count):
                    break
                victims.append(self._oldest_last.pop())
                nbytes, most_bytes = nbytes - size, most_bytes - size
        return victims

    def note_eviction(self) -> None:
        with self._lock:
            self._allowance -= 1
