"""A load: find each chunk in the fastest tier that has it, check it, and scatter it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from xferkit.errors import InputError
from xferkit.store import record
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk, Mask, mask_of, pick, windows
from xferkit.store.hub import Hub, HubBusy
from xferkit.store.job import Checksums, Job
from xferkit.store.layers import Layers
from xferkit.store.loop import Pending
from xferkit.store.record import HEADER_BYTES, MAX_RECORD_BYTES, UNKNOWN, Header, Kind
from xferkit.store.room import Room
from xferkit.store.tier import TierDown
from xferkit.store.tiers import Tiers
from xferkit.values import Integers, Value, check_fit

_LAYERED_CHUNK_BYTES = 16 << 20


class Load(Job[dict[str, Value]]):
    """Keys are known by their place in `keys`. One with no destination has the value None and the
    kind `UNKNOWN`, until its first part arrives."""

    def __init__(
        self,
        tiers: Tiers,
        keys: list[str],
        values: list[Any],
        destinations: Sequence[Value],
        on_layer: Callable[[int], None] | None,
    ) -> None:
        super().__init__(tiers, destinations)
        self._keys, self._values = keys, values
        self._all_given = len(destinations) == len(keys)
        if not self._all_given:
            self.queueing = None  # The others go to new CPU tensors.
        self._kinds: list[Kind] = [UNKNOWN] * len(keys)
        self._layers = Layers(self, values, on_layer) if on_layer else None
        self._planned: list[Chunk] = []
        self._missed: set[int] = set()
        # For each value of several records, the save that its first sound record came from.
        self._save_ids: dict[int, int] = {}
        self._mixed: set[int] = set()
        self._made: set[int] = set()
        self._misfit: InputError | None = None
        self._served_by: set[OrderedTier] = set()
        self._all_answered = True
        self._order_changed = False

    async def run(self) -> dict[str, Value]:
        tiers = self.tiers
        for chunk in self._plan():
            await self._start(chunk)
        # The bytes are on their way, so marking them as used costs this load no time.
        touches = self._touch()
        await self.join()
        if self._order_changed:
            touches = self._touch()
        for tier in self._served_by:
            await touches[tier]
        await self._remove_torn()
        self.check()
        if self._misfit:
            raise self._misfit
        hits = dict(zip(self._keys, self._values, strict=True))
        for owner in self._missed:
            del hits[self._keys[owner]]
        nbytes = sum(kind.nbytes for kind in self._kinds)
        nbytes -= sum(self._kinds[owner].nbytes for owner in self._missed)
        tiers.metrics.count(hits=len(hits), misses=len(self._missed), bytes_loaded=nbytes)
        tiers.metrics.observe("load_seconds", time.monotonic() - self.started_at)
        return hits

    def drop_values(self) -> None:
        self._values, self._layers = [], None

    def _plan(self) -> Iterator[Chunk]:
        chunks = map(self._records_of, windows(range(len(self._keys))))
        limit = self.hub_chunk_bytes if self.tiers.hub else self.tiers.chunk_bytes
        if self._layers:
            # Blocks pack layer by layer, so the first part of every key has the first layers.
            every = Chunk.join(self._keys, list(chunks))
            yield from every[np.argsort(every.parts, kind="stable")].cut(
                min(limit, _LAYERED_CHUNK_BYTES)
            )
            return
        for chunk in chunks:
            yield from chunk.cut(limit)

    def _records_of(self, places: range) -> Chunk:
        self.check()
        some = slice(places.start, places.stop)
        if self._all_given:
            self._kinds[some] = record.kinds_of(self._values[some])
        else:
            self._kinds[some] = [
                UNKNOWN if value is None else record.kind_of(value.dtype, value.shape)
                for value in self._values[some]
            ]
        return Chunk.of_kinds(self._keys, places, self._kinds[some])

    async def _start(self, chunk: Chunk) -> None:
        self._planned.append(chunk)
        if hub := self.tiers.hub:
            await self.tiers.loading.take(chunk.nbytes, self.rank)
            self.spawn(self._from_hub(hub, chunk))
        else:
            self.spawn(self._from_tiers(self.tiers.slow, chunk))
        await self.loop.pause()

    async def _start_later_parts(self, owner: int) -> None:
        self._order_changed = True
        later = Chunk.of_kinds(self._keys, [owner], [self._kinds[owner]])[1:]
        await self.loop.pause()
        for chunk in later.cut(self.hub_chunk_bytes if self.tiers.hub else self.tiers.chunk_bytes):
            await self._start(chunk)

    async def _from_hub(self, hub: Hub, chunk: Chunk) -> None:
        tiers, began = self.tiers, time.monotonic()
        loaded, remaining = np.zeros(len(chunk), np.bool_), tiers.slow
        try:
            self.check()
            found, room = await hub.borrow(chunk)
            with room:
                hub.tier.observe("read_seconds", began)
                hub.tier.count(misses=len(chunk) - len(room.slots))
                offsets, sizes = np.zeros((2, len(chunk)), np.int64)
                offsets[found], sizes[found] = room.offsets, room.sizes
                loaded = await self._accept(hub.tier, chunk, found, room, offsets, sizes)
        except HubBusy:
            remaining = tiers.all
        except TierDown:
            self._all_answered = False
        finally:
            tiers.loading.give(chunk.nbytes)
        for smaller in chunk.where(~loaded).cut(tiers.chunk_bytes):
            self.spawn(self._from_tiers(remaining, smaller))

    async def _from_tiers(self, asked: Sequence[OrderedTier], chunk: Chunk) -> None:
        tiers, nbytes = self.tiers, chunk.nbytes
        await tiers.reading.take(nbytes, self.rank)
        try:
            with tiers.watchers.watch(chunk.names) as changed:
                for tier in asked:
                    self.check()
                    if self._missed:
                        chunk = chunk.where(~np.isin(chunk.owners, list(self._missed)))
                    loaded = tier.trusts(chunk.names)
                    try:
                        if loaded.any():
                            loaded[loaded] = await self._read(tier, chunk.where(loaded), changed)
                        chunk = chunk.where(~loaded)
                    except TierDown:
                        self._all_answered = False
        finally:
            tiers.reading.give(nbytes)
        self._missed.update(chunk.owners.tolist())

    async def _read(self, tier: OrderedTier, chunk: Chunk, changed: set[str]) -> Mask:
        """Reads records from one tier, and copies the sound ones to the faster tiers."""
        room, hub = await self._room_for(tier, chunk)
        with room:
            began = time.monotonic()
            results = await tier.call("read", chunk.names, room.slots, room)
            tier.observe("read_seconds", began)
            tier.count(misses=results.count(None))
            if errors := [one for one in results if isinstance(one, Exception)]:
                self._all_answered = False
                tier.report("failures", f"cannot read a record: {errors[0]}", len(errors))
            sizes = np.array(
                [-1 if isinstance(n, Exception | None) else n for n in results], np.int64
            )
            found = (sizes >= 0) & (sizes <= chunk.sizes)
            loaded = await self._accept(tier, chunk, found, room, room.offsets, sizes)
            places = np.flatnonzero(loaded & mask_of([name not in changed for name in chunk.names]))
            if len(places) and tier is not self.tiers.all[0]:
                await self._copy_up(tier, chunk[places], sizes[places], room, places, hub, changed)
        # Only the whole record can tell a wrong destination from damage.
        for place in np.flatnonzero(sizes > chunk.sizes).tolist():
            larger = chunk[place : place + 1]
            if sizes[place] > MAX_RECORD_BYTES:
                await self._drop(tier, {larger.names[0]: "it is longer than any record"})
            elif int(larger.owners[0]) not in self._missed:
                larger.sizes = sizes[place : place + 1]
                loaded[place] = (await self._read(tier, larger, changed))[0]
        return loaded

    async def _room_for(self, tier: OrderedTier, chunk: Chunk) -> tuple[Room, Hub | None]:
        """Room in the hub if possible, since the records are then copied up already."""
        tiers, hub = self.tiers, self.tiers.hub
        if not tier.readable:
            raise TierDown(f'storage "{tier.name}" is resting after a failure')
        if hub and tier is not hub.tier and tiers.reads_into_hub and self._all_given:
            placed, room = await hub.claim(chunk)
            if placed.all():
                return room, hub
            room.let_go()
        return await tiers.pool.take(chunk), None

    async def _copy_up(
        self,
        source: OrderedTier,
        chunk: Chunk,
        sizes: Integers,
        room: Room,
        places: Integers,
        hub: Hub | None,
        changed: set[str],
    ) -> None:
        self._order_changed = True
        faster = self.tiers.all[bool(hub) : self.tiers.all.index(source)]
        self._served_by.update(self.tiers.all[: self.tiers.all.index(source)])
        if hub:
            with hub.tier.hiding(chunk.names, changed):
                await hub.publish(chunk, room, places, time.monotonic())
                await hub.tier.delete([name for name in chunk.names if name in changed])
        slots = room.region.slots(room.offsets[places].tolist(), sizes.tolist())

        async def copy(tier: OrderedTier) -> None:
            fits = tier.fits(pick(self._kinds, chunk.owners))
            if fits.any():
                await tier.copy(
                    chunk.where(fits).names, list(itertools.compress(slots, fits)), room, changed
                )

        await self.tiers.each(map(copy, faster))

    async def _accept(
        self,
        tier: OrderedTier,
        chunk: Chunk,
        found: Mask,
        room: Room,
        offsets: Integers,
        sizes: Integers,
    ) -> Mask:
        """Scatters those of the records found that are sound, and says which they were."""
        self.check()
        if tier is not self.tiers.all[-1]:
            # The next tier may hold another save of a value, so its parts come from one tier.
            found = chunk.whole(found)
        loaded = np.zeros(len(chunk), np.bool_)
        if not found.any():
            return loaded
        places = np.flatnonzero(found)
        usable, checksums = await self._check(
            tier, chunk.where(found), room, offsets[places], sizes[places]
        )
        places = places[usable]
        if not len(places):
            return loaded
        records = chunk if len(places) == len(chunk) else chunk[places]
        records = Chunk(self._keys, records.owners, records.parts, sizes[places], records.names)
        await self.await_caller()
        sound = await self.scatter(
            records.pieces(self._values, room.region, offsets[places]), checksums[usable]
        )
        loaded[places] = sound
        hits = records.where(sound)
        self._served_by.add(tier)
        tier.count(hits=len(hits), bytes_loaded=int(hits.sizes.sum()))
        if self._layers:
            self._layers.arrived(hits)
        if len(hits) < len(records):
            await self._drop(
                tier, dict.fromkeys(records.where(~sound).names, "its payload is damaged")
            )
        return loaded

    async def _check(
        self, tier: OrderedTier, chunk: Chunk, room: Room, offsets: Integers, sizes: Integers
    ) -> tuple[Mask, Checksums]:
        """Which records have the header that their destination expects, and their checksums."""
        memory, kinds = room.region.view, pick(self._kinds, chunk.owners)
        if self._all_given and sizes.tolist() == chunk.sizes.tolist():
            expected = record.read_expected(memory, offsets, chunk.names, kinds, chunk.parts)
            if expected and self._lengths_fit(chunk, kinds):
                usable = np.ones(len(chunk), np.bool_)
                if max(map(attrgetter("parts"), kinds)) > 1:
                    pairs = zip(chunk.owners.tolist(), expected[1].tolist(), strict=True)
                    usable = mask_of([self._same_save(*pair) for pair in pairs])
                return usable, expected[0]
        checksums, damaged = np.zeros(len(chunk), np.uint64), {}
        usable = np.zeros(len(chunk), np.bool_)
        columns = (chunk.owners, chunk.parts, offsets, sizes)
        for at, (owner, part, offset, size) in enumerate(
            zip(*map(np.ndarray.tolist, columns), strict=True)
        ):
            name = chunk.names[at]
            try:
                header = record.read_header(memory[offset : offset + size], name, size)
            except record.NewerRecord as error:
                self._all_answered = False
                tier.report("failures", f"cannot read record {name}: {error}")
            except record.BadRecord as error:
                damaged[name] = str(error)
            else:
                usable[at] = header.part == part and self._belongs(owner, header)
                checksums[at] = header.checksum
        await self._drop(tier, damaged)
        return usable, checksums

    def _lengths_fit(self, chunk: Chunk, kinds: Sequence[Kind]) -> bool:
        """A record that was read anew, because it was longer than expected, is on its own."""
        return len(chunk) > 1 or chunk.sizes[0] == HEADER_BYTES + kinds[0].part_bytes(
            int(chunk.parts[0])
        )

    def _belongs(self, owner: int, header: Header) -> bool:
        """Whether a sound record is a part of the value being loaded."""
        kind = header.kind
        if self._values[owner] is None:
            # Whichever thread turns the loop, the caller gets an ordinary tensor.
            with torch.inference_mode(False):
                self._values[owner] = torch.empty(kind.shape, dtype=kind.dtype, device="cpu")
            self._kinds[owner] = kind
            self._made.add(owner)
            if kind.parts > 1:
                self.spawn(self._start_later_parts(owner))
        elif kind.packed != self._kinds[owner].packed:
            if header.part or owner in self._made:
                self._mixed.add(owner)
                return False
            try:
                check_fit(self._values[owner], kind.dtype, kind.shape, self._keys[owner])
            except InputError as error:
                self._misfit = error
                self._missed.add(owner)
            return False
        return self._same_save(owner, header.save_id)

    def _same_save(self, owner: int, save_id: int) -> bool:
        if self._kinds[owner].parts == 1 or self._save_ids.setdefault(owner, save_id) == save_id:
            return True
        self._mixed.add(owner)
        return False

    def _touch(self) -> dict[OrderedTier, Pending[None]]:
        names = Chunk.join(self._keys, self._planned).newest_first()
        self._order_changed = False
        return {tier: self.loop.spawn(tier.touch(names)) for tier in self.tiers.all}

    async def _remove_torn(self) -> None:
        """A value that has lost a part, or mixes two saves, can never load. Once its first record
        is gone, `contains` says so too, and the next save writes it anew."""
        torn = self._missed & (
            self._mixed | (self._save_ids.keys() if self._all_answered else set())
        )
        if torn and not self._misfit:
            heads = record.names_of([self._keys[owner] for owner in torn], [0] * len(torn))
            with self.tiers.watchers.watch(heads) as being_saved:
                heads = [name for name in heads if name not in being_saved]
            await self.tiers.delete(heads)

    async def _drop(self, tier: OrderedTier, damaged: dict[str, str]) -> None:
        """Removes damaged records, so that they are saved anew."""
        for name, why in damaged.items():
            tier.report("corrupt", f"dropping record {name}: {why}")
        if damaged:
            await tier.delete(list(damaged))
