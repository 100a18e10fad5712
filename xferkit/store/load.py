"""A load: find each chunk in the fastest tier that has it, check it, and scatter it."""

import functools
import time
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, eq, not_
from typing import Any

from xferkit.runtime.future import Fault, Operation
from xferkit.runtime.loop import Pending
from xferkit.staging.copies import CopyOnThread
from xferkit.staging.regions import Slot
from xferkit.staging.sections import Digest
from xferkit.staging.values import Value
from xferkit.store import copies, record
from xferkit.store.backend import Locked, Method
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk, pick, windows
from xferkit.store.destinations import Destinations
from xferkit.store.hub import Hub
from xferkit.store.job import Job
from xferkit.store.layers import Announcer, LayeredLoad, Layers, Stages
from xferkit.store.record import MAX_RECORD_BYTES
from xferkit.store.room import Room
from xferkit.store.tier import TierDown
from xferkit.store.tiers import Tiers

# A load that announces its layers takes about this many chunks, of at least this size. With more,
# starting them would take longer than moving them.
_LAYERED_CHUNKS, _LAYERED_CHUNK_BYTES = 16, 16 << 20
# A tier with a longer round trip is far away.
_NEAR_SECONDS = 0.01


class Load(Job[dict[str, Value]]):
    """Keys are known by their place in `keys`. A key with no destination has the value None."""

    def __init__(
        self,
        tiers: Tiers,
        keys: list[str],
        values: list[Any],
        given: Sequence[Value],
        layers: Layers | None = None,
        on_layer: Callable[[int], None] | None = None,
    ) -> None:
        """With `layers`, it announces them to `on_layer`, or else its future is a `LayeredLoad`."""
        self._layers, self._is_staged = layers, bool(layers and not on_layer)
        super().__init__(tiers, given)
        self._keys = keys
        self._into = Destinations(keys, values, all_given=len(given) == len(keys))
        if not self._into.all_given:
            self.queueing = None  # The others go to new CPU tensors.
        self._chunk_bytes = self.chunk_limit(tiers.gpu_load_chunk_bytes)
        self._announcer = Announcer(self, layers, on_layer) if layers and on_layer else None
        self._stages: Stages | None = None
        if layers and isinstance(self.future, LayeredLoad):
            packing = self.queueing and self.queueing.packing
            new_mark = functools.partial(packing.mark, given[0].device) if packing else None
            self._stages = Stages(self, layers, self.future, new_mark)
        # The tiers that it asks, and the hub if that is among them.
        self._sources, self._hub = tiers.all, tiers.hub
        self._planned: list[Chunk] = []
        self._missed: set[int] = set()
        self._begun: set[int] = set()  # Values of several records whose first one was found.
        self._used_tiers: set[OrderedTier] = set()
        self._locked: OrderedTier | None = None  # The hub's tier, if it was found locked.
        self._bytes_asked: dict[OrderedTier, int] = {}
        self._all_answered = True
        self._needs_touch = False  # Records have been added since they were marked as used.

    def make_future(self) -> Operation[dict[str, Value]]:
        if self._layers and self._is_staged:
            return LayeredLoad(self.withdraw, self.loop, self._layers.count)
        return super().make_future()

    async def run(self) -> dict[str, Value]:
        with self.loop.urgent():
            await (self._start_by_layer(self._layers) if self._layers else self._start_by_key())
        # The bytes are on their way, so marking them as used costs this load no time.
        touches = self._touch()
        await self.join()
        if not self._into.misfit and (torn := self._missed & self._begun):
            await self._retry(torn)
        if self._needs_touch:
            touches = self._touch()
        for tier in self._used_tiers - {self._locked}:
            await touches[tier]
        if self._into.misfit:
            raise self._into.misfit
        self.check()
        hits = dict(zip(self._keys, self._into.values, strict=True))
        for key in pick(self._keys, self._missed):
            del hits[key]
        sizes, metrics = list(map(attrgetter("nbytes"), self._into.kinds)), self.tiers.metrics
        nbytes = sum(sizes) - sum(pick(sizes, self._missed))
        metrics.count(hits=len(hits), misses=len(self._missed), bytes_loaded=nbytes)
        metrics.observe("load_seconds", time.monotonic() - self.started_at)
        return hits

    def drop_values(self) -> None:
        self._into.values = []
        self._forget_layers()

    def _forget_layers(self) -> None:
        self._layers = self._announcer = self._stages = None

    async def _start_by_key(self) -> None:
        # A short first chunk starts an idle device sooner. Behind other loads it only costs.
        device_idle = bool(self.queueing) and self.tiers.loading.idle
        for places in windows(range(len(self._keys)), short_first=device_idle):
            self.check()
            for chunk in self._into.records(places).cut(self._chunk_bytes):
                await self._start(chunk)

    async def _start_by_layer(self, layers: Layers) -> None:
        for form in layers.forms:
            self._into.expect_alike(form.owners)
        if self._hub:
            await self.await_caller()  # Chunks that waited for this would all start in one go.
        limit = min(self._chunk_bytes, max(layers.nbytes // _LAYERED_CHUNKS, _LAYERED_CHUNK_BYTES))
        if self._hub and self._promises_early:
            limit = layers.nbytes * 2  # The stages cut it across its records.
        if self._stages:
            await self._stages.drive(self._keys, limit, self._start)
            return
        for _, chunk in layers.chunks(self._keys, limit):
            await self._start(chunk)
            await self.loop.next_poll()  # The first layers are announced meanwhile.

    @property
    def _promises_early(self) -> bool:
        """Whether a layer is handed over before its records have been checked."""
        return bool(self._stages and self.queueing and self.queueing.packing)

    async def _start(self, chunk: Chunk) -> None:
        self._planned.append(chunk)
        if hub := self._hub:
            # Stages need all their chunks at once, and none of those ends before the others begin.
            in_flight = 0 if self._promises_early else chunk.nbytes
            if in_flight:
                await self.tiers.loading.take(in_flight, self.rank)
            self.spawn(self._from_hub(hub, chunk, in_flight))
        else:
            self.spawn(self._from_tiers(self._sources, chunk))
        await self.loop.pause()

    async def _start_later_parts(self, owner: int) -> None:
        """For a value whose size has only just been learnt."""
        self._needs_touch = True
        later = Chunk.of_kinds(self._keys, [owner], [self._into.kinds[owner]])[1:]
        await self.loop.pause()
        for chunk in later.cut(self._chunk_bytes):
            await self._start(chunk)

    async def _from_hub(self, hub: Hub, chunk: Chunk, in_flight: int) -> None:
        tiers, began = self.tiers, time.monotonic()
        loaded, remaining = chunk[:0], tiers.slow
        try:
            self.check()
            with await hub.borrow(chunk) as room:
                hub.tier.observe("read_seconds", began)
                loaded = await self._accept(hub.tier, chunk, room.chunk)
                hub.tier.count(misses=len(chunk) - len(room.chunk))
        except Locked:
            self._locked, remaining = hub.tier, tiers.all
        except TierDown:
            self._got_no_answer(hub.tier)
        finally:
            tiers.loading.give(in_flight)
        if len(loaded) < len(chunk):
            for smaller in chunk.without(loaded).cut(tiers.chunk_bytes):
                self.spawn(self._from_tiers(remaining, smaller))

    async def _from_tiers(self, asked: Sequence[OrderedTier], chunk: Chunk) -> None:
        tiers, nbytes = self.tiers, chunk.nbytes
        await tiers.reading.take(nbytes, self.rank)
        try:
            with tiers.watchers.watch(chunk.names) as changed, self.loop.urgent():
                for tier in asked:
                    self.check()
                    if self._missed:
                        chunk = chunk.of_values(self._missed, wanted=False)
                    trusted = chunk.where(tier.trusts(chunk.names))
                    try:
                        if len(trusted):
                            await self._stagger(tier, trusted.nbytes)
                            chunk = chunk.without(await self._read(tier, trusted, changed))
                    except TierDown:
                        self._got_no_answer(tier)
        finally:
            tiers.reading.give(nbytes)
        self._missed.update(chunk.owners)

    def _got_no_answer(self, tier: OrderedTier) -> None:
        self._all_answered = False
        self.blame(tier, Fault.DOWN)

    async def _stagger(self, tier: OrderedTier, nbytes: int) -> None:
        """Reads that start together share the link and end together, and it would then idle for a
        round trip. So the second half of the first reads starts late, and the halves take turns."""
        self._bytes_asked[tier] = asked = self._bytes_asked.get(tier, 0) + nbytes
        limit = self.tiers.reading.limit
        if limit // 2 < asked - nbytes // 2 and asked <= limit and tier.round_trip > _NEAR_SECONDS:
            await self.loop.within(1.5 * tier.round_trip, Pending[None]())
            self.check()

    async def _read(
        self, tier: OrderedTier, chunk: Chunk, changed: set[str], *, may_guess: bool = True
    ) -> Chunk:
        """Loads what it can from one tier, and copies that to the faster tiers."""
        room, hub = await self._room_for(tier, chunk, may_guess)
        cramped = chunk[:0]  # The values of which a record is longer than was guessed.
        with room:
            began, mark = time.monotonic(), self._mark()
            sizes = await tier.call("read", chunk.names, room.chunk.slots, room=room)
            tier.observe("read_seconds", began)
            found = room.chunk
            if sizes != found.sizes:
                found = found.placed(self._filled(tier, found.slots, sizes))
            if hub:
                self.tiers.size_guesses.note(chunk, sizes)
                rows = zip(chunk.owners, room.chunk.sizes, sizes, chunk.sizes, strict=True)
                if owners := [o for o, had, n, most in rows if type(n) is int and had < n <= most]:
                    cramped, found = chunk.of_values(owners), found.of_values(owners, wanted=False)
            loaded = await self._accept(tier, chunk, found)
            may_copy_up = tier is not self.tiers.all[0]
            if hub and len(loaded) and found is not room.chunk:
                may_copy_up = await hub.shorten(loaded)  # A packed record leaves room unused.
            if may_copy_up:
                current = loaded.where([name not in changed for name in loaded.names])
                await self._copy_up(tier, current, room, hub, changed, mark)
        if found is room.chunk:
            return loaded
        if len(cramped):
            again = await self._read(tier, cramped, changed, may_guess=False)
            loaded = Chunk.join(self._keys, [loaded, again])
        # Only the whole record can tell a wrong destination from damage.
        for at, size in enumerate(sizes):
            if type(size) is int and size > chunk.sizes[at]:
                larger = chunk[at : at + 1]
                larger.sizes = [size]
                if size > MAX_RECORD_BYTES:
                    await self._drop(tier, {larger.names[0]: "it is longer than any record"})
                elif larger.owners[0] not in self._missed:
                    again = await self._read(tier, larger, changed, may_guess=False)
                    loaded = Chunk.join(self._keys, [loaded, again])
        return loaded

    def _filled(
        self, tier: OrderedTier, slots: Sequence[Slot], sizes: Sequence[Any]
    ) -> list[Slot | None]:
        """The part of each slot that a read has filled with a whole record."""
        tier.count(misses=sizes.count(None))
        if errors := [one for one in sizes if isinstance(one, Exception)]:
            self._got_no_answer(tier)
            tier.report("failures", f"cannot read a record: {errors[0]}", len(errors))
        return [
            None if isinstance(size, Exception | None) or size > slot.nbytes else slot.cut(0, size)
            for slot, size in zip(slots, sizes, strict=True)
        ]

    async def _room_for(
        self, tier: OrderedTier, chunk: Chunk, may_guess: bool
    ) -> tuple[Room, Hub | None]:
        """Room in the hub if possible, since the records are then copied up already."""
        tiers, hub = self.tiers, self.tiers.hub
        if not tier.readable:
            raise TierDown(f'storage "{tier.name}" is resting after a failure')
        may_claim = tiers.reads_into_hub and self._into.all_given
        if hub and hub.framed and may_claim and hub.tier not in (tier, self._locked):
            wanted = tiers.size_guesses.guess(chunk) if may_guess else chunk
            room = await hub.claim(hub.tier.fitting(wanted, self._into.kinds))
            if len(room.chunk) == len(chunk):
                return room, hub
            room.let_go()
        return await tiers.pool.take(chunk), None

    def _mark(self) -> int | None:
        """The hub's, if it guards against late copies."""
        hub = self.tiers.hub
        return hub.mark() if hub and hub.mark else None

    async def _copy_up(
        self,
        source: OrderedTier,
        chunk: Chunk,
        room: Room,
        hub: Hub | None,
        changed: set[str],
        mark: int | None,
    ) -> None:
        """`hub` is given if the room is on loan from it. `mark` was taken before the read."""
        if not len(chunk):
            return
        tiers, kinds = self.tiers, self._into.kinds
        faster = [one for one in tiers.all[: tiers.all.index(source)] if one is not self._locked]
        self._needs_touch = True
        self._used_tiers.update(faster)
        faster = [tier for tier in faster if tier.writable]

        async def copy_to(tier: OrderedTier) -> None:
            method: Method = "publish" if hub and tier is hub.tier else "write"
            if len(fitting := tier.fitting(chunk, kinds)):
                await tier.copy(method, fitting, room, self.future.done, changed)

        with self.awaited_by_cancel():
            if mark is not None and tiers.all[0] in faster:
                guard, fitting = faster.pop(0), tiers.all[0].fitting(chunk, kinds)
                method: Method = "publish_copies" if hub else "write_copies"
                taken = await guard.offer(method, fitting, room, mark, changed)
                chunk = chunk.without(fitting.without(taken))
            elif faster:
                chunk = await copies.still_in(tiers, source, chunk)
            if faster and len(chunk := chunk.where([name not in changed for name in chunk.names])):
                await tiers.each(map(copy_to, faster))
                self.spawn(copies.confirm_copies(tiers, source, chunk, copies.seals_of(chunk)))

    async def _accept(self, tier: OrderedTier, asked: Chunk, found: Chunk) -> Chunk:
        """Scatters those of the records found that are sound, and gives them."""
        self.check()
        kinds = self._into.kinds
        heads = compress(found.owners, map(not_, found.parts))
        self._begun.update([owner for owner in heads if kinds[owner].parts > 1])
        if tier is not self.tiers.all[-1]:
            # The next tier may hold another save of a value, so its parts come from one tier.
            found = asked.whole_values(found)
        if not len(found):
            return found
        verdict = self._into.check(found)
        for owner in verdict.longer:
            self._begun.add(owner)
            self.spawn(self._start_later_parts(owner))
        for problem in verdict.unreadable:
            self._got_no_answer(tier)
            tier.report("failures", problem)
        loaded, damaged = verdict.usable, verdict.damaged
        if len(loaded):
            loaded = loaded.where(await self._scatter(loaded, verdict.digests))
            damaged |= dict.fromkeys(verdict.usable.without(loaded).names, "its payload is damaged")
            self._used_tiers.add(tier)
            tier.count(hits=len(loaded), bytes_loaded=sum(loaded.sizes))
            if listener := self._announcer or self._stages:
                listener.arrived(loaded)
        if damaged:
            await self._drop(tier, damaged)
        return loaded

    async def _scatter(self, chunk: Chunk, digests: Sequence[Digest]) -> list[bool]:
        """Fills the values from those records that match their digest, and says which did."""
        tiers, pieces = self.tiers, chunk.pieces(self._into.values, self._into.kinds)
        if not self.queueing:
            scatter = tiers.stager.scatter
            return await self.stage_on_thread(tiers.scattering, scatter, pieces, digests)
        copy = self.queueing.plan_scatter(pieces, digests)
        if not (self._stages and self._promises_early) or isinstance(copy, CopyOnThread):
            return list(map(eq, await self.run_copy(copy, tiers.scattering), digests))
        sound = list(map(eq, await self._stages.run(copy, chunk), digests))
        # The caller may have used these pages, so no other tier can make up for them.
        self._missed.update(compress(chunk.owners, map(not_, sound)))
        return sound

    def _touch(self) -> dict[OrderedTier, Pending[None]]:
        names = Chunk.join(self._keys, self._planned).newest_first()
        self._needs_touch = False
        return {tier: self.loop.spawn(tier.touch(names)) for tier in self.tiers.all}

    async def _retry(self, torn: set[int]) -> None:
        """These values have lost a part, or mix two saves. Each tier is asked alone for them, since
        it may hold a whole one. If it does not, the value's first record is removed there, so that
        `contains` turns false and the next save writes it anew."""
        # The layers that were announced may come from another save, so these stay a miss.
        still_missed = set(torn) if self._layers else set()
        self._forget_layers()
        self._hub = None
        judged: list[OrderedTier] = []
        heads = {owner: record.name_of(record.encode_key(self._keys[owner])) for owner in torn}
        with self.tiers.watchers.watch(list(heads.values())) as changed:
            for tier in self.tiers.all:
                self._sources, self._begun, self._all_answered = [tier], set(), True
                self._missed -= torn
                self.check()
                for chunk in self._into.start_again(sorted(torn)).cut(self.tiers.chunk_bytes):
                    await self._start(chunk)
                await self.join()
                torn &= self._missed
                if self._all_answered and tier is not self._locked:
                    judged.append(tier)
                    names = [heads[owner] for owner in torn & self._begun]
                    await tier.delete([name for name in names if name not in changed])
            # Reading a slower tier has copied its first record up, next to another save's parts.
            names = [heads[owner] for owner in torn if heads[owner] not in changed]
            for tier in judged:
                if tier is not self.tiers.all[-1]:
                    await tier.delete(names)
        self._missed |= still_missed

    async def _drop(self, tier: OrderedTier, damaged: dict[str, str]) -> None:
        """Removes damaged records, so that they are saved anew."""
        self.blame(tier, Fault.DAMAGED)
        for name, why in damaged.items():
            tier.report("corrupt", f"dropping record {name}: {why}")
        await tier.delete(list(damaged))
