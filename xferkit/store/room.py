"""Where a chunk's records lie in host memory: in the pool, or on loan from the hub."""

import os
import weakref
from collections.abc import Callable

from xferkit.errors import DeadlineExceeded
from xferkit.runtime.loop import Loop
from xferkit.runtime.pool import Pool
from xferkit.staging.regions import Region, Slot
from xferkit.store.chunk import Chunk


class Room:
    """A chunk with its slots. They go back when their owner and every call have let go."""

    def __init__(self, chunk: Chunk, give_back: Callable[[], object]) -> None:
        self.chunk = chunk
        # The bytes that it takes of the pool, and what to call if its owner leaves a call behind.
        self.pool_bytes = 0
        self.quarantine: Callable[[], object] = lambda: None
        self._give_back = give_back
        self._holders = 1

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._give_back()

    def __enter__(self) -> "Room":
        return self

    def __exit__(self, *_: object) -> None:
        if self._holders > 1:
            self.quarantine()
        self.let_go()


class PoolRooms:
    """The connector's pool, for records that do not lie in the hub."""

    def __init__(self, loop: Loop, region: Region, timeout: float) -> None:
        self.region = region
        self._loop = loop
        self._pool = Pool(region)
        self._timeout = timeout
        self.capacity, self.stats = self._pool.capacity, self._pool.stats
        # Shared memory gets huge pages only on request. A pool that is never used takes none.
        self._huge_until = 0 if region.file else region.nbytes

    async def take(self, chunk: Chunk) -> Room:
        taken: list[Slot] = []
        nbytes = chunk.nbytes

        def try_take() -> bool:
            taken.extend(filter(None, [self._pool.try_take(nbytes)]))
            return bool(taken)

        if not await self._loop.until(try_take, self._timeout):
            raise DeadlineExceeded(
                f"the pool had no room for {nbytes} bytes in time. Raise pool_size or timeout."
            )
        run = taken[0]
        self.use_huge_pages(run.offset + nbytes)
        offsets = [run.offset + start for start in (0, *chunk.ends[:-1])]
        room = Room(
            chunk.placed(self.region.slots(offsets, chunk.sizes)), lambda: self._pool.give(run)
        )
        room.pool_bytes, room.quarantine = nbytes, lambda: self._pool.quarantine(run)
        return room

    def use_huge_pages(self, stop: int) -> None:
        if stop > self._huge_until:
            start, self._huge_until = self._huge_until, stop
            self.region.use_huge_pages(start, stop)


def shared_region(nbytes: int) -> Region:
    """Memory that a helper process can map. It has no name, so no crash leaves it behind."""
    fd = os.memfd_create("xferkit-pool")
    try:
        os.ftruncate(fd, nbytes)
        region = Region.map(fd, nbytes)
    except BaseException:
        os.close(fd)
        raise
    weakref.finalize(region, os.close, fd).atexit = False
    return region
