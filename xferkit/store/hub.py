"""The first tier, when it lends its memory: records are staged in place."""

import contextlib
from collections.abc import Sequence
from typing import Any

from xferkit.regions import Region, Slot
from xferkit.store.backend import InProcess
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk
from xferkit.store.loop import Loop, Pending
from xferkit.store.room import Room
from xferkit.store.tier import TierDown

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

    async def borrow(self, chunk: Chunk) -> Room:
        """Those of the records that it holds."""
        if not self.tier.readable:
            raise TierDown(f'storage "{self.tier.name}" is resting after a failure')
        lent = chunk.placed(await self._call("borrow", chunk.names))
        return self._room(lent.where(self.tier.trusts(lent.names)), lent.slots)

    async def claim(self, chunk: Chunk) -> Room:
        """Room for as many of the records as possible."""
        claimed = chunk[:0]
        if self.tier.writable and len(chunk):
            with contextlib.suppress(TierDown):
                claimed = chunk.placed(await self._call("claim", chunk.sizes))
        return self._room(claimed, claimed.slots)

    async def publish(self, chunk: Chunk, began: float) -> bool:
        """Makes claimed slots records."""
        try:
            await self._call("publish", chunk.names, chunk.slots)
        except TierDown:
            return False
        self.tier.note(chunk.names, current=True)
        self.tier.count(bytes_saved=sum(chunk.sizes))
        self.tier.observe("write_seconds", began)
        return True

    def _room(self, chunk: Chunk, loans: Sequence[Slot]) -> Room:
        return Room(chunk, lambda: loans and self._loop.spawn(self._release(loans)))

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
