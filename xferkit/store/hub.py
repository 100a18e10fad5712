"""The first tier, when it lends its memory: records are staged in place."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from xferkit.contracts.storage import Framed, Ranking
from xferkit.runtime.loop import Budget, Loop, Pending
from xferkit.staging.regions import Region, Slot
from xferkit.store.backend import InProcess, Locked, Method
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk
from xferkit.store.room import Room
from xferkit.store.tier import TierDown


class Hub:
    def __init__(
        self, loop: Loop, tier: OrderedTier, region: Region, mark: Callable[[], int] | None
    ) -> None:
        self.mark = mark  # None unless it is `Guarding`.
        self.tier = tier
        self.region = region
        # Whether its slots may be split, and its claims can be shortened.
        self.framed = isinstance(tier.backend, InProcess) and tier.backend.offers(Framed)
        self.ranking: Ranking | None = None
        if isinstance(tier.backend, InProcess) and tier.backend.ranks:
            self.ranking = tier.backend.storage
        self._loop = loop
        self._releasing = Budget(4)

    async def borrow(self, chunk: Chunk, *, patient: bool = False) -> Room:
        """Lends those of the records that it holds. Raises `TierDown`, or `Locked`, which takes
        `tier_timeout` if `patient`."""
        names = chunk.names
        lent = chunk.placed(await (self.lend(names) if patient else self._lend("borrow", names)))
        return self._room(lent.where(self.tier.trusts(lent.names)), lent.slots)

    async def lend(self, names: Sequence[str]) -> list[Slot | None]:
        """As a patient `borrow`, for a caller that will `release` the loans."""
        deadline = time.monotonic() + self.tier.timeout
        while True:
            try:
                return await self._lend("borrow", names)
            except Locked:
                if time.monotonic() > deadline:
                    raise

    def release(self, loans: Sequence[Slot]) -> None:
        if loans:
            self._loop.spawn(self._release(loans))

    def count_users(self) -> int:
        """The connectors that move data through it, or 1 if it cannot say."""
        return max(self.ranking.pressure().users, 1) if self.ranking else 1

    async def unchanged(self, chunk: Chunk) -> Chunk:
        """Those of these records on loan that it still holds under their names. A loan keeps a
        record from eviction and its slot from reuse, so the others were replaced or removed."""
        try:
            with await self.borrow(chunk, patient=True) as room:
                now = dict(zip(room.chunk.names, room.chunk.offsets(), strict=True))
        except (TierDown, Locked):
            return chunk[:0]
        rows = zip(chunk.names, chunk.offsets(), strict=True)
        return chunk.where([now.get(name) == offset for name, offset in rows])

    async def note_changed(self, chunk: Chunk) -> None:
        with contextlib.suppress(TierDown):
            await self.tier.call("note_changed", chunk.names)

    async def claim(self, chunk: Chunk) -> Room:
        """Lends room for as many of the records as possible."""
        try:
            claimed = chunk.placed(await self._lend("claim", chunk.sizes)) if len(chunk) else chunk
        except TierDown:
            claimed = chunk[:0]
        return self._room(claimed, claimed.slots)

    async def shorten(self, chunk: Chunk) -> bool:
        """Each of the chunk's slots is the start of a claim, and the rest of that is freed. Only
        for a hub that is `framed`. Gives False if the tier failed, and then publish none."""
        try:
            await self.tier.call("shorten", chunk.slots)
        except TierDown:
            return False
        return True

    async def _lend(self, method: Method, items: Sequence[Any]) -> list[Slot | None]:
        try:
            return await self.tier.call(method, items)
        except TierDown as down:
            if late := down.overdue:
                late.then(lambda: self._loop.spawn(self._release_late(late)))
            raise

    def _room(self, chunk: Chunk, loans: Sequence[Slot]) -> Room:
        return Room(chunk, lambda: self.release(loans))

    async def _release_late(self, call: Pending[list[Slot | None]]) -> None:
        if not call.error:
            await self._release(list(filter(None, call.value)))

    async def _release(self, slots: Sequence[Slot]) -> None:
        """It has no deadline and ignores a rest, since a loan must end in any case."""
        await self._releasing.take(1)
        try:
            await self.tier.backend.start("release", slots)
        except Exception as error:
            self.tier.fail(error, reading=False)
        finally:
            self._releasing.give(1)
