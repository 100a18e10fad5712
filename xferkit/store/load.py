"""A load: read each chunk from the fastest tier that has it, check it, and scatter it."""

import bisect
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from operator import neg

import torch

from xferkit.errors import InputError
from xferkit.regions import Slot
from xferkit.store import record
from xferkit.store.job import Job, Lane, Part, Parts, Shared
from xferkit.store.record import HEADER_BYTES, MAX_RECORD_BYTES, PART_BYTES, Header, Kind
from xferkit.store.save import write
from xferkit.store.tier import Lease, Tier, TierDown, copying_up
from xferkit.values import Blocks, Value, check_fit


class Load(Job[dict[str, Value]]):
    """Keys are known by their place in `keys`. One with no destination in `into` has no value and
    no kind until its part 0 arrives."""

    def __init__(
        self,
        shared: Shared,
        lane: Lane,
        keys: Sequence[str],
        into: dict[str, Value],
        on_layer: Callable[[int], None] | None,
    ) -> None:
        super().__init__(shared, lane, shared.stager.fences(into.values()))
        self._keys = keys
        self._into = into
        self._on_layer = on_layer
        self._values = list(map(into.get, keys))
        self._kinds: dict[int, Kind] = {}
        self._asked: list[Parts] = []
        self._missed: set[int] = set()
        self._save_ids: dict[int, int] = {}
        self._misfit: InputError | None = None
        self._lock = threading.Lock()  # Guards changes to the three below.
        self._arrived = [0] * len(keys)  # A bit for each part.
        self._layers_done = 0
        self._laggard = len(keys) - 1

    def start(self) -> "Load":
        self.add(self._plan())
        return self

    def run(self, chunk: list[Part], deadline: float) -> None:
        sizes, indices, numbers = zip(*chunk, strict=True)
        keys = [record.encode_key(self._keys[index]) for index in indices]
        parts = Parts(sizes, indices, numbers, list(map(record.name_of, keys, numbers)))
        self._asked.append(parts)
        with self.shared.changes.watch() as changed:
            for level, tier in enumerate(self.shared.tiers):
                if self._missed:
                    parts = parts.where(index not in self._missed for index in parts.indices)
                asked = parts.where(map(tier.trusts, parts.names))
                if asked.names and not tier.resting:
                    with contextlib.suppress(TierDown):
                        self._load_from(level, asked, changed, deadline)
                    places = zip(parts.indices, parts.numbers, strict=True)
                    parts = parts.where([not self._arrived[i] >> n & 1 for i, n in places])
                    # Time lost to this tier is not held against the next.
                    deadline = max(deadline, time.monotonic() + tier.timeout)
        self._missed.update(parts.indices)
        if self._on_layer:
            self._announce_layers(self._on_layer)

    def finish(self) -> dict[str, Value]:
        if self._misfit:
            raise self._misfit
        missed = self._missed
        # The first key is the newest, and within a value the last part.
        order = (zip(p.indices, map(neg, p.numbers), p.names, strict=True) for p in self._asked)
        rows = sorted(itertools.chain.from_iterable(order))
        self.shared.touch([name for index, _, name in rows if index not in missed])
        pairs = enumerate(zip(self._keys, self._values, strict=True))
        hits = {key: value for i, (key, value) in pairs if i not in missed and value is not None}
        self.shared.metrics.count(
            hits=len(hits),
            misses=len(missed),
            bytes_loaded=sum([kind.nbytes for i, kind in self._kinds.items() if i not in missed]),
        )
        self.shared.metrics.observe("load_seconds", time.monotonic() - self.started_at)
        return hits

    def release(self) -> None:
        self._into, self._values, self._asked, self._on_layer = {}, [], [], None

    def _plan(self) -> Iterator[Part]:
        """Part 0 of every key, then part 1 of every key, and so on: blocks pack layer by layer, so
        the first layers of all of them arrive first."""
        longer, kind_of = [], record.Kinds().of
        for index, value in enumerate(self._values):
            if value is None:
                yield MAX_RECORD_BYTES, index, 0
                continue
            kind = self._kinds[index] = kind_of(value)
            if kind.parts == 1:
                yield HEADER_BYTES + kind.nbytes, index, 0
            else:
                longer.append((index, kind))
                yield MAX_RECORD_BYTES, index, 0
        for number in itertools.count(1):
            longer = [(i, one) for i, one in longer if number < one.parts and i not in self._missed]
            if not longer:
                return
            for index, kind in longer:
                yield HEADER_BYTES + kind.part_bytes(number), index, number

    def _load_from(self, level: int, parts: Parts, changed: set[str], deadline: float) -> None:
        tier, began = self.shared.tiers[level], time.monotonic()
        if level == 0 and tier.lending:
            lent = tier.ask(tier.lending.borrow, parts.names)
            records = list(filter(None, lent))
            try:
                tier.observe("read_seconds", began)
                tier.count(misses=len(lent) - len(records))
                self._accept(tier, parts.where(lent), records, deadline)
            finally:
                tier.release(records)
            return
        self.start_next_chunk()
        with Lease(self.shared.pool, parts.sizes, deadline) as lease:
            sizes = tier.start(tier.storage.read, parts.names, lease.slots, lease=lease).result()
            tier.observe("read_seconds", began)
            read: list[Slot | None] = [None] * len(sizes)
            larger = []
            for at, (slot, size) in enumerate(zip(lease.slots, sizes, strict=True)):
                if size is None:
                    tier.count(misses=1)
                elif isinstance(size, Exception):
                    tier.report("failures", f"cannot read a record: {size}")
                elif size <= slot.nbytes:
                    read[at] = slot if size == slot.nbytes else slot.cut(0, size)
                elif size <= MAX_RECORD_BYTES:
                    larger.append(
                        Parts([size], [parts.indices[at]], [parts.numbers[at]], [parts.names[at]])
                    )
                else:
                    _drop(tier, {parts.names[at]: "it is longer than any record"})
            hits = self._accept(tier, parts.where(read), list(filter(None, read)), deadline)
            if level and (names := [name for name in hits if name not in changed]):
                faster, slots = self.shared.tiers[:level], dict(zip(parts.names, read, strict=True))
                with copying_up(faster, names, changed):
                    write(faster, names, list(filter(None, map(slots.get, names))), lease)
        # Only the whole record can tell a wrong `into` from damage.
        for one in larger:
            if one.indices[0] not in self._missed:
                self._load_from(level, one, changed, deadline)

    def _accept(
        self, tier: Tier, parts: Parts, records: Sequence[Slot], deadline: float
    ) -> Sequence[str]:
        """Scatters the sound records, and gives their names."""
        if not records:
            return ()
        checksums = self._check_all(parts, records)
        if checksums is None:
            each = self._check_each(tier, parts, records)
            usable = [one is not None for one in each]
            parts = parts._replace(sizes=[one.nbytes for one in records]).where(usable)
            records = list(itertools.compress(records, usable))
            checksums = [one for one in each if one is not None]
        pieces = parts.pieces(self._values, records)
        self.await_caller(deadline)
        with self.copying():
            verdicts = self.shared.stager.scatter(pieces, checksums)
        hits = parts.where(verdicts)
        with self._lock:
            for index, number in zip(hits.indices, hits.numbers, strict=True):
                self._arrived[index] |= 1 << number
        tier.count(hits=len(hits.names), bytes_loaded=sum(hits.sizes))
        if hits is not parts:
            damaged = parts.where(not sound for sound in verdicts)
            _drop(tier, dict.fromkeys(damaged.names, "its payload is damaged"))
        return hits.names

    def _check_all(self, parts: Parts, records: Sequence[Slot]) -> Sequence[int] | None:
        """The usual case: the checksums, if every record is just what its destination expects."""
        kinds = list(filter(None, map(self._kinds.get, parts.indices)))
        if len(kinds) < len(records):
            return None
        expected = [HEADER_BYTES + size for size in map(Kind.part_bytes, kinds, parts.numbers)]
        if not [one.nbytes for one in records] == expected == list(parts.sizes):
            return None
        if not (found := record.read_expected(records, parts.names, kinds, parts.numbers)):
            return None
        for index, kind, save_id in zip(parts.indices, kinds, found[1], strict=True):
            if kind.parts > 1 and self._save_ids.setdefault(index, save_id) != save_id:
                return None
        return found[0]

    def _check_each(self, tier: Tier, parts: Parts, records: Sequence[Slot]) -> list[int | None]:
        """The checksum of each record that belongs in its destination."""
        checksums: list[int | None] = []
        damaged = {}
        for slot, _, index, number, name in zip(records, *parts, strict=True):
            checksums.append(None)
            try:
                header = record.read_header(slot.view, name, slot.nbytes)
            except record.NewerRecord as error:
                tier.report("failures", f"cannot read record {name}: {error}")
            except record.BadRecord as error:
                damaged[name] = str(error)
            else:
                if header.part == number and self._belongs(index, header):
                    checksums[-1] = header.checksum
        _drop(tier, damaged)
        return checksums

    def _belongs(self, index: int, header: Header) -> bool:
        """Whether a sound record is a part of the value being loaded."""
        kind, key, value = header.kind, self._keys[index], self._values[index]
        if value is None:
            self._values[index] = torch.empty(kind.shape, dtype=kind.dtype, device="cpu")
            self._kinds[index], self._save_ids[index] = kind, header.save_id
            if kind.parts > 1:
                self.add(
                    (HEADER_BYTES + kind.part_bytes(number), index, number)
                    for number in range(1, kind.parts)
                    if index not in self._missed
                )
        elif kind.packed != self._kinds[index].packed:
            if header.part == 0 and key in self._into:
                try:
                    check_fit(value, kind.dtype, kind.shape, key)
                except InputError as error:
                    self._misfit = error
                    self._missed.add(index)
            return False
        return kind.parts == 1 or self._save_ids.setdefault(index, header.save_id) == header.save_id

    def _announce_layers(self, on_layer: Callable[[int], None]) -> None:
        with self._lock:
            # Most calls end at the key that held up the last one, without asking all the others.
            if self._whole_layers(self._laggard) <= self._layers_done:
                return
            counts = list(map(self._whole_layers, range(len(self._keys))))
            done = min(counts)
            self._laggard = len(counts) - 1 - counts[::-1].index(done)
            for layer in range(self._layers_done, done):
                self._layers_done = layer + 1
                on_layer(layer)

    def _whole_layers(self, index: int) -> int:
        value, arrived = self._values[index], self._arrived[index]
        assert isinstance(value, Blocks)
        parts = (arrived ^ (arrived + 1)).bit_length() - 1  # Up to the first gap.
        ends, count = value.cache.page_ends, len(value.ids)
        if not parts or not count:
            return len(ends) if parts else 0
        return bisect.bisect_right(ends, parts * PART_BYTES // count)


def _drop(tier: Tier, damaged: dict[str, str]) -> None:
    """Removes damaged records, so that they are saved anew."""
    for name, why in damaged.items():
        tier.report("corrupt", f"dropping record {name}: {why}")
    if damaged:
        tier.delete(list(damaged))
