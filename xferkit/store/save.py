"""A save: gather each chunk into the hub or the pool, seal its records, and fill the tiers."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

from xferkit.runtime.loop import Budget
from xferkit.staging.device import worth_packing
from xferkit.staging.sections import Sections
from xferkit.staging.values import Value
from xferkit.store import copies, record
from xferkit.store.backend import Method
from xferkit.store.behind import Ticket, WriteBehind
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import MAX_RECORDS, Chunk, pick, windows
from xferkit.store.hub import Hub
from xferkit.store.job import Job
from xferkit.store.record import HEADER_BYTES, MAX_RECORD_BYTES, UNKNOWN, StoredKind
from xferkit.store.room import Room
from xferkit.store.tag import Tag
from xferkit.store.tiers import Tiers


class Save(Job[dict[str, bool]]):
    """Keys are known by their place in `keys`.

    Without `overwrite` a key stands for one value only, so a slower tier that falls behind only
    loses records. With it, a tier that misses a record must not serve the older one.

    Its records go to the slower tiers' queues when the hub has them all, so that the head goes
    first. But a save that *streams* hands over each chunk and waits for it, which keeps it from
    evicting its own records. It does so if it is large or replaces values, and is to `wait`.
    """

    def __init__(
        self,
        tiers: Tiers,
        keys: list[str],
        values: list[Value],
        overwrite: bool,
        tag: Tag | None,
        wait: bool,
    ) -> None:
        super().__init__(tiers, values)
        self._keys, self._values, self._overwrite = keys, values, overwrite
        self._chunk_bytes = self.chunk_limit(tiers.gpu_save_chunk_bytes)
        self._tag = tag.packed if tag else b""
        self._save_id = int.from_bytes(os.urandom(8), "little")
        self._kinds: list[StoredKind] = [UNKNOWN] * len(keys)
        self._planned: list[Chunk] = []
        self._kept: set[int] = set()  # Stored already.
        self._failed: set[int] = set()
        self._written: set[int] = set()  # Some tier took a record of these.
        self._packs = tiers.stager.may_pack
        # By name: the tables of the records that are to be packed, and the records whose values
        # were changed after they had been measured.
        self._measured: dict[str, Sections] = {}
        self._outgrown: set[str] = set()
        self._unread = 1  # Chunks that have not been gathered, and one for the plan.
        self._waits = wait
        self._streams = bool(tiers.queues) and wait and overwrite
        self._backlog = tiers.backlog if overwrite else Budget(2 * tiers.backlog.limit)
        self._in_hub: list[Chunk] = []  # What has not been handed over to the queues.
        self._tickets: list[tuple[WriteBehind, Ticket]] = []
        # Lets saves without `overwrite` follow, unless a record has passed the hub by.
        self._admit_additions: Callable[[], None] | None = None

    async def run(self) -> dict[str, bool]:
        tiers, order = self.tiers, self.tiers.key_order
        async with (order.change if self._overwrite else order.addition)(self._keys) as admit:
            self._admit_additions = admit if tiers.hub else None
            used = await self._save()
        if tiers.hub and tiers.queues:
            await tiers.hub.tier.touch(used)
            await tiers.each(self._mark_when_written(queue, used) for queue in tiers.queues)
        else:
            await tiers.touch(used)
        return self._result()

    def stop(
        self, result: dict[str, bool] | None = None, error: BaseException | None = None
    ) -> None:
        super().stop(result, error)
        while error and self._tickets:
            queue, ticket = self._tickets.pop()
            queue.cancel(ticket)

    def drop_values(self) -> None:
        self._values = []

    async def _save(self) -> list[str]:
        """Gives its records' names in the order for marking them as used."""
        tiers = self.tiers
        for planned in self._plan() if self._overwrite else [await self._skip_stored()]:
            for chunk in planned.cut(self._chunk_bytes):
                self.check()
                if not tiers.hub:
                    await self.await_caller()  # Waiting with room would soon fill the pool.
                self._planned.append(chunk)
                await self._start(chunk)
                await self.loop.pause()
        self._count_read()
        every = Chunk.join(self._keys, self._planned)
        order = every.newest_first()  # While the copies run.
        await self.join()
        if self._in_hub:
            in_hub = Chunk.join(self._keys, self._in_hub).of_values(self._failed, wanted=False)
            for queue in tiers.queues:
                self._hand_over(queue, in_hub)
        await self._remove_torn(every)
        return order

    async def _start(self, chunk: Chunk) -> None:
        tiers, hub = self.tiers, self.tiers.hub
        self._unread += 1
        if self._streams:
            await self._backlog.take(chunk.nbytes, self.rank)
        await (tiers.saving if hub else tiers.writing).take(chunk.nbytes, self.rank)
        self.spawn(self._through_hub(hub, chunk) if hub else self._through_pool(chunk))

    def _plan(self) -> Iterator[Chunk]:
        """Last key first: if the store overflows meanwhile, a prefix keeps its head. And a value's
        first part last, since that is the one that `contains` looks for."""
        for places in windows(
            range(len(self._keys))[::-1], short_first=bool(self.queueing) and self._overwrite
        ):
            self.check()
            low, high = places[-1], places[0] + 1
            kinds = self._kinds[low:high] = record.kinds_of(self._values[low:high])
            chunk = Chunk.of_kinds(self._keys, range(low, high), kinds)[::-1]
            yield self._refuse_oversized(chunk)

    def _refuse_oversized(self, chunk: Chunk) -> Chunk:
        nbytes = max(map(attrgetter("nbytes"), pick(self._kinds, chunk.owners)))
        if any(tier.holds(nbytes) for tier in self.tiers.all):
            return chunk
        for owner in set(chunk.owners):
            nbytes = self._kinds[owner].nbytes
            if not any(tier.holds(nbytes) for tier in self.tiers.all):
                self._failed.add(owner)
                problem = f"a value of {nbytes} bytes exceeds its capacity. Raise that."
                self.tiers.all[-1].report("failures", problem)
        return chunk.of_values(self._failed, wanted=False)

    async def _skip_stored(self) -> Chunk:
        """A value counts as stored only if all its records are. Gives the others."""
        tiers, chunks = self.tiers, []
        for chunk in self._plan():
            chunks.append(chunk)
            if len(chunk.names) >= MAX_RECORDS:
                await self.loop.pause()
        every = Chunk.join(self._keys, chunks)
        asked = [tiers.hub.tier] if tiers.hub else [tier for tier in tiers.all if tier.writable]
        answers = await tiers.each(tier.contains(every.names) for tier in asked or tiers.all)
        kept = every.whole_values(every.where(list(map(all, zip(*answers, strict=True)))))
        if len(kept):
            self._planned.append(kept)
            self._kept.update(kept.owners)
            if len(kept) < len(every):  # Otherwise a prefix's new tail could evict its head.
                await tiers.each(tier.touch(kept.newest_first()) for tier in asked)
        new = every.without(kept)
        self._streams = bool(tiers.queues) and self._waits and new.nbytes > self._backlog.limit
        if len(kept):
            self.spawn(self._write_behind(kept))
        return new

    async def _through_hub(self, hub: Hub, chunk: Chunk) -> None:
        tiers = self.tiers
        with contextlib.ExitStack() as stack:
            if self._streams:
                stack.callback(self._backlog.give, chunk.nbytes)
            if tiers.slow and self._overwrite:
                stack.enter_context(tiers.watchers.changing(chunk.names))
            try:
                in_hub = await self._fill_hub(hub, chunk, stack)
            finally:
                tiers.saving.give(chunk.nbytes)
            chunk = self._restart_outgrown(chunk)
            if len(in_hub) < len(chunk):
                await self._pass_by_hub(hub, chunk.without(in_hub))
            self._count_read()
            await self._write_behind(in_hub)
            if self._overwrite and len(in_hub):
                await self._shut_out_copies(hub, in_hub)

    async def _fill_hub(self, hub: Hub, chunk: Chunk, stack: contextlib.ExitStack) -> Chunk:
        """Gives the records that it took. Those that replace a value stay on loan until `stack`
        closes, so that no copy of the older value takes their place meanwhile."""
        self.check()
        with await hub.claim(await self._measure(hub.tier.fitting(chunk, self._kinds))) as room:
            if self._overwrite:
                room.hold()
                stack.callback(room.let_go)
            await self._fill(room)
            if not len(room.chunk):
                return room.chunk
            return await self._write("publish", hub.tier, room.chunk, room)

    async def _shut_out_copies(self, hub: Hub, chunk: Chunk) -> None:
        """A neighbour may have read the older value before the slower tiers had this one."""
        if hub.mark:
            await hub.note_changed(chunk)
        elif self.tiers.slow and len(replaced := chunk.without(await hub.unchanged(chunk))):
            # This hub cannot say whether a later save replaced them, or a copy of the older value.
            await self.tiers.delete(replaced.names)

    async def _pass_by_hub(self, hub: Hub, chunk: Chunk) -> None:
        if hub.tier.writable and len(hub.tier.fitting(chunk, self._kinds)):
            hub.tier.report("failures", "it has no room for a record. Raise its capacity.")
        if not self.tiers.slow:
            self._failed.update(chunk.owners)
            return
        self._admit_additions = None
        for smaller in chunk.cut(self.tiers.chunk_bytes):
            self._unread += 1
            await self.tiers.writing.take(smaller.nbytes, self.rank)
            self.spawn(self._through_pool(smaller))

    async def _through_pool(self, chunk: Chunk) -> None:
        tiers = self.tiers
        seals: copies.Seals = {}
        nbytes = chunk.nbytes
        try:
            self.check()
            if not any(tier.writable for tier in tiers.slow):
                self._count_read()
                self._failed.update(chunk.owners)
                return
            if self._overwrite:
                await tiers.withdraw(chunk.names)
            with self.loop.urgent(), await tiers.pool.take(await self._measure(chunk)) as room:
                await self._fill(room)
                chunk = self._restart_outgrown(chunk)
                self._count_read()
                if self._overwrite and len(tiers.slow) > 1:
                    seals = copies.seals_of(room.chunk)
                with tiers.watchers.changing(chunk.names):
                    written = await tiers.each(self._write_to(tier, room) for tier in tiers.slow)
        finally:
            tiers.writing.give(nbytes)
        anywhere = set().union(*(some.names for some in written))
        stored = chunk.where([name in anywhere for name in chunk.names])
        self._failed.update(chunk.without(stored).owners)
        taken = dict(zip(tiers.slow, written, strict=True))
        for tier in reversed(tiers.all):
            await self._drop_older(tier, stored.without(taken.get(tier, chunk[:0])))
        if seals:
            await copies.confirm_save(tiers, taken, seals)

    async def _write_behind(self, chunk: Chunk) -> None:
        """For records that the hub has."""
        tiers = self.tiers
        if not (tiers.queues and len(chunk)):
            return
        if not self._streams:
            self._in_hub.append(chunk)
            for tier in tiers.slow if self._overwrite else ():
                tier.hide(chunk.names)
        elif self._overwrite:
            # The slowest first, or its older value could be copied up over this one.
            for queue in reversed(tiers.queues):
                await self._hand_over(queue, chunk).ended
                await self._drop_older(queue.tier, chunk.without(self._for_tier(queue.tier, chunk)))
        else:
            for ticket in [self._hand_over(queue, chunk) for queue in tiers.queues]:
                await ticket.ended

    def _hand_over(self, queue: WriteBehind, chunk: Chunk) -> Ticket:
        self.check()
        too_late = self.future.cancelled if self._waits else lambda: False
        ticket = Ticket(replaces=self._overwrite, awaited=self._waits, too_late=too_late)
        self._tickets.append((queue, ticket))
        if self._waits:
            writing = contextlib.ExitStack()
            writing.enter_context(self.awaited_by_cancel())
            ticket.ended.then(writing.close)
        queue.add(self._for_tier(queue.tier, chunk), self._kinds, ticket)
        return ticket

    def _for_tier(self, tier: OrderedTier, chunk: Chunk) -> Chunk:
        return chunk[:0] if tier.read_only else tier.fitting(chunk, self._kinds)

    async def _mark_when_written(self, queue: WriteBehind, names: list[str]) -> None:
        """A prefix is written from its head, which would otherwise be the first to be evicted."""
        tier, loop = queue.tier, self.loop
        tickets = [ticket for own, ticket in self._tickets if own is queue]
        if tickets and not self._waits:
            tickets[-1].ended.then(lambda: loop.spawn(tier.touch(names)))
        else:
            for ticket in tickets:
                await ticket.ended
            await tier.touch(names)

    async def _write_to(self, tier: OrderedTier, room: Room) -> Chunk:
        chunk = tier.fitting(room.chunk, self._kinds)
        return await self._write("write", tier, chunk, room) if len(chunk) else chunk

    async def _write(self, method: Method, tier: OrderedTier, chunk: Chunk, room: Room) -> Chunk:
        """Gives the records that the tier stored."""
        with self.awaited_by_cancel():
            stored = await tier.write(method, chunk, room, self.future.done)
        self._written.update(stored.owners)
        return stored

    async def _drop_older(self, tier: OrderedTier, missed: Chunk) -> None:
        if self._overwrite and len(missed) and not self.stopped:
            await tier.drop_older(missed.names)

    async def _measure(self, chunk: Chunk) -> Chunk:
        """The same records, with the sizes that they will have once they are packed."""
        for name in self._measured.keys() & chunk.names if self._measured else ():
            del self._measured[name]  # It was measured for the hub, which had no room.
        if not (self._packs and self.queueing and len(chunk)):
            return chunk
        self.check()
        pieces = chunk.pieces(self._values, self._kinds)
        if not (measuring := self.queueing.plan_measure(pieces)):
            return chunk
        names, chunk = chunk.names, chunk[:]  # In this order, the copy has the names too.
        found = await self.run_copy(measuring, self.tiers.gathering)
        for place, table in enumerate(worth_packing(found, pieces.sizes)):
            if table:
                self._measured[names[place]] = table
                chunk.sizes[place] = HEADER_BYTES + table.nbytes
        return chunk

    async def _fill(self, room: Room) -> None:
        """Leaves in `room.chunk` the records that it has filled."""
        self.check()
        if not len(chunk := room.chunk):
            return
        tiers, pieces = self.tiers, chunk.pieces(self._values, self._kinds)
        digests: Sequence[Any]
        if self.queueing:
            measured = [self._measured.pop(name, None) for name in chunk.names]
            copy = self.queueing.plan_gather(pieces, measured)
            digests = await self.run_copy(copy, tiers.gathering)
        else:
            digests = await self.stage_on_thread(tiers.gathering, tiers.stager.gather, pieces)
        if None in digests:
            room.chunk = chunk.where([digest is not None for digest in digests])
            self._outgrown.update(chunk.without(room.chunk).names)
            chunk, digests = room.chunk, [digest for digest in digests if digest is not None]
        keys, kinds = pick(self._keys, chunk.owners), pick(self._kinds, chunk.owners)
        rows = zip(chunk.offsets(), chunk.names, keys, kinds, chunk.parts, digests, strict=True)
        record.write_headers(pieces.region.view, self._save_id, rows, self._tag)

    def _restart_outgrown(self, chunk: Chunk) -> Chunk:
        """Gives the other records. An engine may save a block to which it is still adding tokens,
        so such a record is saved again, as it is."""
        if not self._outgrown:
            return chunk
        again = chunk.where([name in self._outgrown for name in chunk.names])
        if len(again):
            self._outgrown.difference_update(again.names)
            self._packs = False
            self.spawn(self._start(again))
        return chunk.without(again)

    def _count_read(self) -> None:
        self._unread -= 1
        if not self._unread:
            self.drop_values()
            self.outcome.free_values()
            if self._admit_additions:
                self._admit_additions()

    async def _remove_torn(self, every: Chunk) -> None:
        """A value of several records is stored whole or not at all."""
        if not any(every.parts):
            return
        several = {owner for owner in self._written if self._kinds[owner].parts > 1}
        # One that took several chunks may have evicted its own parts from a small store.
        most_parts = self._chunk_bytes // MAX_RECORD_BYTES
        if long := [owner for owner in several if self._kinds[owner].parts > most_parts]:
            records = every.of_values(long)
            found = await self.tiers.each(tier.contains(records.names) for tier in self.tiers.all)
            nowhere = [not any(answers) for answers in zip(*found, strict=True)]
            self._failed.update(compress(records.owners, nowhere))
        self.check()
        if torn := self._failed & several:
            await self.tiers.delete(every.of_values(torn).names)

    def _result(self) -> dict[str, bool]:
        metrics, skipped = self.tiers.metrics, self._failed | self._kept
        sizes = list(map(attrgetter("nbytes"), self._kinds))
        nbytes, saves = sum(sizes) - sum(pick(sizes, skipped)), len(sizes) - len(skipped)
        metrics.count(saves=saves, failed_saves=len(self._failed), bytes_saved=nbytes)
        metrics.observe("save_seconds", time.monotonic() - self.started_at)
        result = dict.fromkeys(self._keys, True)
        return result | dict.fromkeys(pick(self._keys, self._failed), False)
