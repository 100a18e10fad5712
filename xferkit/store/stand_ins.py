"""Whole slots that stand in for the hub's split ones, in a slower tier's reads and writes.

Their memory is not the pool's. Whoever holds room in the pool may be waiting for a write of the
same records, which must then not wait for the pool. Each tier has its own for each direction, so a
call that hangs keeps nothing from other tiers, and a write nothing from reads.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region, Slot, SplitSlot, copy_slot
from xferkit.store.backend import Backend, Method
from xferkit.store.chunk import Chunk
from xferkit.store.room import PoolRooms, Room

# The most bytes of one read or write. Memory is taken only as far as it is used.
MAX_CALL_BYTES = 64 << 20
_THREADS = 4


class StandIns:
    def __init__(self, loop: Loop, allocate: Callable[[int], Region], timeout: float) -> None:
        self._loop = loop
        self._rooms = {
            method: PoolRooms(loop, allocate(MAX_CALL_BYTES), timeout)
            for method in ("read", "write")
        }
        self.regions = [rooms.region for rooms in self._rooms.values()]
        self._threads = Threads("stand-ins", _THREADS)

    @property
    def busy(self) -> bool:
        """Whether a copy to or from the hub is running."""
        return self._threads.busy

    def start(self, backend: Backend, method: Method, *arguments: Any) -> Pending[Any]:
        """As `backend.start`. The result is set only when nothing can touch the slots any more."""
        if method not in self._rooms or SplitSlot not in map(type, arguments[1]):
            return backend.start(method, *arguments)
        result: Pending[Any] = Pending()
        begun = self._loop.spawn(self._begin(backend, method, result, *arguments))
        begun.then(lambda: result.set(error=begun.error) if begun.error else None)
        return result

    def close(self) -> None:
        self._threads.close(timeout=1)

    async def _begin(
        self,
        backend: Backend,
        method: Method,
        result: Pending[Any],
        names: Sequence[str],
        slots: Sequence[Slot],
    ) -> None:
        """No task waits for the plugin, since closing waits for tasks."""
        places = [place for place, slot in enumerate(slots) if isinstance(slot, SplitSlot)]
        sizes = [slots[place].nbytes for place in places]
        wanted = Chunk((), places, [0] * len(places), sizes, [names[place] for place in places])
        room, whole = await self._rooms[method].take(wanted), list(slots)
        for place, stand_in in zip(places, room.chunk.slots, strict=True):
            whole[place] = stand_in
        try:
            if method == "write":
                await self._copy([(whole[place], slots[place]) for place in places])
            call = backend.start(method, names, whole)
        except BaseException:
            room.let_go()
            raise

        def end() -> None:
            ended = self._loop.spawn(self._end(method, call, room, slots))
            ended.then(lambda: result.set(ended.value, ended.error))

        call.then(end)

    async def _end(
        self, method: Method, call: Pending[Any], room: Room, slots: Sequence[Slot]
    ) -> list[Any]:
        with room:
            results = list(await call)
            if method == "read" and len(results) == len(slots):
                filled = [
                    (slots[place], stand_in.cut(0, size))
                    for place, stand_in in zip(room.chunk.owners, room.chunk.slots, strict=True)
                    if not isinstance(size := results[place], Exception | None)
                    and size <= stand_in.nbytes
                ]
                await self._copy(filled)
        return results

    async def _copy(self, pairs: Sequence[tuple[Slot, Slot]]) -> None:
        """Each pair is a target and its source."""
        if pairs:
            threads = self._threads
            await self._loop.on_thread(threads, threads.map, lambda pair: copy_slot(*pair), pairs)
