"""The first tier, when it lends its memory: records are staged in place."""

import contextlib
from collections.abc import Sequence
from typing import Any

from xferkit.regions import Region, Slot
from xferkit.store.backend import InProcess
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk, Mask, mask_of, pick
from xferkit.store.loop import Loop, Pending
from xferkit.store.room import Room
from xferkit.store.tier import TierDown
from xferkit.values import Integers

# A healthy process holds the hub's lock for far less than this.
_LOCK_PATIENCE = 0.05


class HubBusy(TierDown):
    """Another process keeps the hub locked. Its records can still be read into the pool."""


class Hub:
    def __init__(self, loop: Loop, tier: OrderedTier, backend: InProcess) -> None:
        self.tier = tier
        self.region: Region = backend.storage.region
        self._loop = loop
        self._backend = backend

    async def borrow(self, chunk: Chunk) -> tuple[Mask, Room]:
        """Which of the records it holds, and where those lie."""
        if not self.tier.readable:
            raise TierDown(f'storage "{self.tier.name}" is resting after a failure')
        lent = await self._call("borrow", chunk.names)
        found = mask_of(lent)
        trusted = found & self.tier.trusts(chunk.names)
        return trusted, self._room(lent, trusted)

    async def claim(self, chunk: Chunk) -> tuple[Mask, Room]:
        """Which of the records there is room for, and that room."""
        claimed: Sequence[Slot | None] = [None] * len(chunk)
        if self.tier.writable:
            with contextlib.suppress(TierDown):
                claimed = await self._call("claim", chunk.sizes.tolist())
        placed = mask_of(claimed)
        return placed, self._room(claimed, placed)

    async def publish(self, chunk: Chunk, room: Room, places: Integers, began: float) -> bool:
        """Makes some of the claimed slots records. `chunk` describes those."""
        try:
            await self._call("publish", chunk.names, pick(room.slots, places))
        except TierDown:
            return False
        self.tier.note(chunk.names, current=True)
        self.tier.count(bytes_saved=int(chunk.sizes.sum()))
        self.tier.observe("write_seconds", began)
        return True

    def _room(self, lent: Sequence[Slot | None], used: Mask) -> Room:
        loans = list(filter(None, lent))
        slots = loans if used.all() else [s for s, use in zip(lent, used, strict=True) if s and use]
        return Room(self.region, slots, lambda: loans and self._loop.spawn(self._release(loans)))

    async def _release(self, slots: Sequence[Slot]) -> None:
        with contextlib.suppress(TierDown):
            await self._call("release", slots)

    async def _call(self, method: str, *arguments: object) -> Any:
        """No deadline is put around it, since a loan that came late would never be ended."""
        calls: list[Pending[Any]] = []

        def try_at_once() -> bool:
            calls.extend(filter(None, [self._backend.at_once(method, *arguments)]))
            return bool(calls)

        if self._backend.immediate:
            await self._loop.until(try_at_once, _LOCK_PATIENCE)
            if not calls and method == "borrow":
                raise HubBusy(f'storage "{self.tier.name}" is locked')
        try:
            return await (calls[0] if calls else self._backend.on_thread(method, *arguments))
        except Exception as error:
            raise self.tier.fail(error, reading=method == "borrow") from error
