"""A save: gather each chunk into the hub or the pool, seal its records, and fill the tiers."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

import numpy as np

from xferkit.regions import Slot
from xferkit.store import record
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import MAX_RECORDS, Chunk, Mask, pick, windows
from xferkit.store.hub import Hub
from xferkit.store.job import Job
from xferkit.store.loop import Budget, Pending
from xferkit.store.record import UNKNOWN, Kind
from xferkit.store.room import Room
from xferkit.store.tier import TierDown
from xferkit.store.tiers import Tiers
from xferkit.values import Value

# How long a cancel waits for writes that have begun. One that lands later is removed again.
_WRITE_GRACE = 1.0
_MAX_RECORDS_BEHIND = 1 << 16


class Save(Job[dict[str, bool]]):
    """Keys are known by their place in `keys`."""

    def __init__(self, tiers: Tiers, keys: list[str], values: list[Value], overwrite: bool) -> None:
        super().__init__(tiers, values)
        self._keys, self._values, self._overwrite = keys, values, overwrite
        self._save_id = int.from_bytes(os.urandom(8), "little")
        self._kinds: list[Kind] = [UNKNOWN] * len(keys)
        self._planned: list[Chunk] = []
        self._kept: set[int] = set()  # Stored already.
        self._failed: set[int] = set()
        self._chunks_of: Counter[int] = Counter()  # For values of several records.
        self._unread = 1  # Chunks that have not been gathered, and one for the plan.
        self._writes: set[Pending[None]] = set()
        self._has_result = False
        # A cache's saves never wait for each other's slower tiers, only for their own.
        self._backlog = tiers.backlog if overwrite else Budget(4 * tiers.backlog.limit)

    async def run(self) -> dict[str, bool]:
        tiers, hub = self.tiers, self.tiers.hub
        async for chunk in self._new_chunks():
            await self.await_caller()
            self._chunks_of.update(set(chunk.owners[chunk.parts > 0].tolist()))
            self._unread += 1
            if hub and tiers.slow:
                await self._backlog.take(chunk.nbytes, self.rank)
            await (tiers.saving if hub else tiers.writing).take(chunk.nbytes, self.rank)
            self.spawn(self._through_hub(hub, chunk) if hub else self._through_pool(chunk))
            await self.loop.pause()
        self._count_read()
        await self.join()
        every = Chunk.join(self._keys, self._planned)
        await self._remove_torn(every)
        await tiers.touch(every.newest_first())
        return self._result()

    def drop_values(self) -> None:
        self._values = []

    def _plan(self) -> Iterator[Chunk]:
        """Last key first: if the store overflows meanwhile, a prefix keeps its head."""
        for places in windows(range(len(self._keys))[::-1]):
            self.check()
            low, high = places[-1], places[0] + 1
            kinds = self._kinds[low:high] = record.kinds_of(self._values[low:high])
            # Reversed whole, so that a value's first part, which `contains` looks for, comes last.
            chunk = Chunk.of_kinds(self._keys, range(low, high), kinds)[::-1]
            yield chunk.where(self._refuse_oversized(chunk))

    async def _new_chunks(self) -> AsyncIterator[Chunk]:
        plan = self._plan() if self._overwrite else iter(await self._skip_stored())
        for planned in plan:
            for chunk in planned.cut(
                self.hub_chunk_bytes if self.tiers.hub else self.tiers.chunk_bytes
            ):
                self._planned.append(chunk)
                yield chunk

    async def _skip_stored(self) -> list[Chunk]:
        """A value counts as stored only if all its records are. Gives the others."""
        tiers, chunks = self.tiers, []
        for chunk in self._plan():
            chunks.append(chunk)
            if len(chunk.names) >= MAX_RECORDS:
                await self.loop.pause()
        every = Chunk.join(self._keys, chunks)
        asked = [tiers.hub.tier] if tiers.hub else [tier for tier in tiers.all if tier.writable]
        answers = await tiers.each(tier.contains(every.names) for tier in asked)
        stored = every.whole(np.all(answers, axis=0) if asked else np.zeros(len(every), np.bool_))
        if stored.any():
            kept = every.where(stored)
            self._planned.append(kept)
            self._kept.update(kept.owners.tolist())
            if not stored.all():  # Or a prefix's new tail could evict its head.
                await tiers.each(tier.touch(kept.newest_first()) for tier in asked)
            if tiers.hub and tiers.slow:
                self.spawn(self._write_behind(tiers.hub, kept))
        return [every.where(~stored)]

    def _refuse_oversized(self, chunk: Chunk) -> Mask:
        fits = np.any([self._fits(tier, chunk) for tier in self.tiers.all], axis=0)
        for owner in set(chunk.owners[~fits].tolist()):
            self._failed.add(owner)
            problem = (
                f"a value of {self._kinds[owner].nbytes} bytes exceeds its capacity. Raise it."
            )
            self.tiers.all[-1].report("failures", problem)
        return fits

    def _fits(self, tier: OrderedTier, chunk: Chunk) -> Mask:
        return tier.fits(pick(self._kinds, chunk.owners))

    async def _through_hub(self, hub: Hub, chunk: Chunk) -> None:
        tiers, began = self.tiers, time.monotonic()
        with contextlib.ExitStack() as stack:
            if tiers.slow:
                stack.callback(self._backlog.give, chunk.nbytes)
                stack.enter_context(tiers.watchers.changing(chunk.names))
            try:
                self.check()
                in_hub = await self._fill_hub(hub, chunk, began)
            finally:
                tiers.saving.give(chunk.nbytes)
            await self._pass_by_hub(hub, chunk.where(~in_hub))
            self._count_read()
            if tiers.slow:
                await self._write_behind(hub, chunk.where(in_hub))

    async def _fill_hub(self, hub: Hub, chunk: Chunk, began: float) -> Mask:
        in_hub = self._fits(hub.tier, chunk)
        places = np.flatnonzero(in_hub)
        in_hub[places], room = await hub.claim(chunk.where(in_hub))
        with room:
            if room.slots:
                placed = chunk.where(in_hub)
                await self._fill(placed, room)
                self.check()
                with self._awaited_by_cancel():
                    if not await hub.publish(placed, room, np.arange(len(placed)), began):
                        in_hub[:] = False
        return in_hub

    async def _pass_by_hub(self, hub: Hub, chunk: Chunk) -> None:
        """For records that the hub could not take."""
        if len(chunk) and hub.tier.writable and self._fits(hub.tier, chunk).any():
            hub.tier.report("failures", "it has no room for a record. Raise its capacity.")
        if not self.tiers.slow:
            self._failed.update(chunk.owners.tolist())
            return
        for smaller in chunk.cut(self.tiers.chunk_bytes):
            self._unread += 1
            await self.tiers.writing.take(smaller.nbytes, self.rank)
            self.spawn(self._through_pool(smaller))

    async def _through_pool(self, chunk: Chunk) -> None:
        tiers = self.tiers
        try:
            if not any(tier.writable for tier in tiers.slow):
                self._count_read()
                self._failed.update(chunk.owners.tolist())
                return
            self.check()
            with await tiers.pool.take(chunk) as room:
                await self._fill(chunk, room)
                self._count_read()
                with tiers.watchers.changing(chunk.names):
                    written = await tiers.each(
                        self._write(tier, chunk, room) for tier in tiers.slow
                    )
        finally:
            tiers.writing.give(chunk.nbytes)
        anywhere = np.any(written, axis=0)
        self._failed.update(chunk.owners[~anywhere].tolist())
        if tiers.hub and self._overwrite and anywhere.any():
            await tiers.hub.tier.delete(chunk.where(anywhere).names)
        for tier, here in zip(tiers.slow, written, strict=True):
            self._note_missed(tier, chunk.where(anywhere & ~here))

    async def _write_behind(self, hub: Hub, chunk: Chunk) -> None:
        """Copies records from the hub to the slower tiers. They are not on loan while they wait
        their turn, so a slow tier can lose some, but can never clog the hub."""
        tiers = self.tiers
        if tiers.records_behind > _MAX_RECORDS_BEHIND and not self._overwrite:
            tiers.metrics.count(skipped_writes=len(chunk))
            return
        tiers.records_behind += len(chunk)
        try:
            await tiers.each(self._fill_tier(hub, tier, chunk) for tier in tiers.slow)
        finally:
            tiers.records_behind -= len(chunk)

    async def _fill_tier(self, hub: Hub, tier: OrderedTier, chunk: Chunk) -> None:
        if not self._overwrite and tier.writable:
            chunk = chunk.where(~chunk.whole(await tier.contains(chunk.names)))
        await self.tiers.each(
            self._copy_down(hub, tier, smaller) for smaller in chunk.cut(self.tiers.chunk_bytes)
        )

    async def _copy_down(self, hub: Hub, tier: OrderedTier, chunk: Chunk) -> None:
        written = np.zeros(len(chunk), np.bool_)
        await tier.behind.take(1, self.rank)
        try:
            if tier.writable and not self.stopped:
                found, room = await hub.borrow(chunk)
                with room:
                    if not found.all():
                        self.tiers.metrics.count(skipped_writes=int((~found).sum()))
                    written[found] = await self._write(tier, chunk.where(found), room)
        except TierDown:
            pass
        finally:
            tier.behind.give(1)
            self._note_missed(tier, chunk.where(~written))

    async def _write(self, tier: OrderedTier, chunk: Chunk, room: Room) -> Mask:
        stored = self._fits(tier, chunk)
        if stored.any():
            some = chunk.where(stored)
            slots: Sequence[Slot] = list(itertools.compress(room.slots, stored))
            with self._awaited_by_cancel():
                stored[stored] = await tier.write(
                    some.names, slots, room, lambda: self._is_void(some)
                )
        return stored

    def _is_void(self, chunk: Chunk) -> bool:
        """Whether the caller has been told that these records were not saved. Without `overwrite`
        that harms nothing, since the key then stands for one value only."""
        if not (self._overwrite and self.future.done()):
            return False
        return not self._has_result or not self._failed.isdisjoint(chunk.owners.tolist())

    def _note_missed(self, tier: OrderedTier, chunk: Chunk) -> None:
        if self._overwrite and len(chunk):
            tier.note(chunk.names, current=False)

    @contextlib.contextmanager
    def _awaited_by_cancel(self) -> Iterator[None]:
        """Encloses a write. A cancelled save is done only after it, or after a short grace, so
        that what the caller does next comes later for other connectors too."""
        if not self._overwrite:
            yield
            return
        if not self.outcome.start_copy():
            self.check()
        ended: Pending[None] = Pending()
        ended.then(self.outcome.end_copy)
        self._writes.add(ended)
        try:
            yield
        finally:
            self._writes.discard(ended)
            ended.set()

    def stop(
        self, result: dict[str, bool] | None = None, error: BaseException | None = None
    ) -> None:
        super().stop(result, error)
        for write in self._writes:
            self.loop.within(_WRITE_GRACE, write).then(write.set)

    async def _fill(self, chunk: Chunk, room: Room) -> None:
        self.check()
        checksums = await self.gather(chunk.pieces(self._values, room.region, room.offsets))
        keys, kinds = pick(self._keys, chunk.owners), pick(self._kinds, chunk.owners)
        columns = (room.offsets.tolist(), chunk.names, keys, kinds, chunk.parts.tolist(), checksums)
        record.write_headers(room.region.view, self._save_id, zip(*columns, strict=True))

    def _count_read(self) -> None:
        self._unread -= 1
        if not self._unread:
            self.drop_values()
            self.outcome.free_values()

    async def _remove_torn(self, every: Chunk) -> None:
        """A value of several records is stored whole or not at all."""
        # One that took several chunks may have evicted its own parts from a small store.
        if long := [owner for owner, chunks in self._chunks_of.items() if chunks > 1]:
            records = every.where(np.isin(every.owners, long))
            found = await self.tiers.each(tier.contains(records.names) for tier in self.tiers.all)
            self._failed.update(records.owners[~np.any(found, axis=0)].tolist())
        if torn := [owner for owner in self._failed if owner in self._chunks_of]:
            await self.tiers.delete(every.where(np.isin(every.owners, torn)).names)

    def _result(self) -> dict[str, bool]:
        metrics, skipped = self.tiers.metrics, self._failed | self._kept
        nbytes = sum(kind.nbytes for kind in self._kinds) - sum(
            self._kinds[i].nbytes for i in skipped
        )
        saves = len(self._keys) - len(skipped)
        metrics.count(saves=saves, failed_saves=len(self._failed), bytes_saved=nbytes)
        metrics.observe("save_seconds", time.monotonic() - self.started_at)
        self._has_result = not self.stopped
        return dict.fromkeys(self._keys, True) | {self._keys[i]: False for i in self._failed}
