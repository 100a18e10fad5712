"""A bounded pool of slots. A full pool makes its callers wait, in the order they came."""

import bisect
import threading
import time
from collections import deque

from xferkit.errors import DeadlineExceeded, InputError
from xferkit.regions import ALIGNMENT, Region, Slot, aligned


class Pool:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.capacity = region.nbytes // ALIGNMENT * ALIGNMENT
        self._changed = threading.Condition()  # Guards all that follows.
        self._free = [(0, self.capacity)]  # Sorted (start, stop), no two adjacent.
        self._taken: dict[int, int] = {}
        self._quarantined: set[int] = set()
        self._waiting: deque[object] = deque()

    def try_take(self, nbytes: int) -> Slot | None:
        """A page-aligned slot, or None if there is no room or others are waiting for it."""
        with self._changed:
            return None if self._waiting else self._cut(nbytes)

    def take(self, nbytes: int, deadline: float) -> Slot:
        """A page-aligned slot, by a deadline on the monotonic clock."""
        if nbytes > self.capacity:
            raise InputError(f"{nbytes} bytes exceed the pool's {self.capacity}. Raise pool_size.")
        turn = object()
        with self._changed:
            self._waiting.append(turn)
            try:
                slot = self._changed.wait_for(
                    lambda: self._cut(nbytes) if self._waiting[0] is turn else None,
                    deadline - time.monotonic(),
                )
            finally:
                self._waiting.remove(turn)
                self._changed.notify_all()
        if slot is None:
            raise DeadlineExceeded(
                f"the pool had no room for {nbytes} bytes in time. Raise pool_size or timeout."
            )
        return slot

    def quarantine(self, slot: Slot) -> None:
        """Notes that a slot's request has ended, but that something may still touch it."""
        with self._changed:
            if slot.offset in self._taken:
                self._quarantined.add(slot.offset)

    def give(self, slot: Slot) -> None:
        """Takes back a slot that nothing can touch any more."""
        with self._changed:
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
            self._changed.notify_all()

    def stats(self) -> dict[str, int]:
        with self._changed:
            return {
                "pool_bytes": self.capacity,
                "pool_used_bytes": sum(self._taken.values()),
                "quarantined_bytes": sum(self._taken[start] for start in self._quarantined),
            }

    def _cut(self, nbytes: int) -> Slot | None:
        size = aligned(max(nbytes, 1))
        for at, (start, stop) in enumerate(self._free):
            if stop - start >= size:
                self._free[at : at + 1] = [(start + size, stop)] if stop - start > size else []
                self._taken[start] = size
                return Slot(self.region, start, nbytes)
        return None
