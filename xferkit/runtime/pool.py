"""A bounded pool of slots. It never waits: a caller that finds no room tries again later."""

import bisect
import threading

from xferkit.staging.regions import ALIGNMENT, Region, Slot, aligned


class Pool:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.capacity = region.nbytes // ALIGNMENT * ALIGNMENT
        self._lock = threading.Lock()  # Guards all that follows.
        self._free = [(0, self.capacity)]  # Sorted (start, stop), no two adjacent.
        self._taken: dict[int, int] = {}
        self._quarantined: set[int] = set()

    def try_take(self, nbytes: int) -> Slot | None:
        """A page-aligned slot, or None if there is no room."""
        size = aligned(max(nbytes, 1))
        with self._lock:
            for at, (start, stop) in enumerate(self._free):
                if stop - start >= size:
                    self._free[at : at + 1] = [(start + size, stop)] if stop - start > size else []
                    self._taken[start] = size
                    return Slot(self.region, start, nbytes)
        return None

    def quarantine(self, slot: Slot) -> None:
        """Notes that a slot's request has ended, but that something may still touch it."""
        with self._lock:
            if slot.offset in self._taken:
                self._quarantined.add(slot.offset)

    def give(self, slot: Slot) -> None:
        """Takes back a slot that nothing can touch any more."""
        with self._lock:
            start = slot.offset
            stop = start + self._taken.pop(start)
            self._quarantined.discard(start)
            at = bisect.bisect(self._free, (start, stop))
            if at < len(self._free) and self._free[at][0] == stop:
                stop = self._free.pop(at)[1]
            if at and self._free[at - 1][1] == start:
                at -= 1
                start = self._free.pop(at)[0]
            self._free.insert(at, (start, stop))

    def stats(self) -> dict[str, int]:
        with self._lock:
            return {
                "pool_bytes": self.capacity,
                "pool_used_bytes": sum(self._taken.values()),
                "quarantined_bytes": sum(self._taken[start] for start in self._quarantined),
            }
