"""A load: read each chunk from the fastest tier that has it, check it, and scatter it."""

import bisect
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import torch

from xferkit.errors import InputError
from xferkit.memory import Blocks, Piece, Slot, Value, check_fit
from xferkit.store import record
from xferkit.store.job import Job, Lane, Shared
from xferkit.store.record import HEADER_BYTES, MAX_RECORD_BYTES, PART_BYTES, Header, Kind
from xferkit.store.save import payload, write
from xferkit.store.tier import Lease, Tier, TierDown


@attrs.define(eq=False)
class Wanted:
    """One key of a load. Without `into`, its value and kind are unknown until part 0 arrives."""

    key: str
    value: Value | None
    kind: Kind | None
    # No list or set here: one for each key would set off the garbage collector again and again.
    names: dict[int, str]
    arrived: int = 0  # A bit for each part.
    save_id: int | None = None
    missed: bool = False

    def part(self, number: int) -> "Part":
        name = self.names[number] = record.name_of(record.encode_key(self.key), number)
        size = HEADER_BYTES + self.kind.part_bytes(number) if self.kind else MAX_RECORD_BYTES
        return Part(self, number, name, size)


@attrs.define(eq=False)
class Part:
    wanted: Wanted
    number: int
    name: str
    size: int
    # Set by the tier that is being asked: where its record lies, and how long that is.
    slot: Slot = attrs.field(init=False)
    found: int = 0

    def lies_in(self, slot: Slot, found: int) -> "Part":
        self.slot, self.found = slot, found
        return self


class Load(Job[Part, dict[str, Value]]):
    def __init__(
        self,
        shared: Shared,
        lane: Lane,
        keys: Sequence[str],
        into: Mapping[str, Value],
        on_layer: Callable[[int], None] | None,
    ) -> None:
        super().__init__(shared, lane, shared.stager.fences(into.values()))
        self._keys = keys
        self._into = into
        self._on_layer = on_layer
        self._wanted: list[Wanted] = []
        self._lock = threading.Lock()  # Guards changes to every `Wanted`, and the three below.
        self._misfit: InputError | None = None
        self._layers_done = 0
        self._laggard = -1

    def start(self) -> "Load":
        self.add(self._plan())
        return self

    def run(self, chunk: list[Part], deadline: float) -> None:
        for level, tier in enumerate(self.shared.tiers):
            chunk = [part for part in chunk if not part.wanted.missed]
            asked = [part for part in chunk if tier.trusts(part.name)]
            if asked and not tier.resting:
                with contextlib.suppress(TierDown):
                    self._load_from(level, asked, deadline)
                chunk = [part for part in chunk if not part.wanted.arrived >> part.number & 1]
                # Time lost to this tier is not held against the next.
                deadline = max(deadline, time.monotonic() + tier.timeout)
        for part in chunk:
            part.wanted.missed = True
        if self._on_layer:
            self._announce_layers(self._on_layer)

    def finish(self) -> dict[str, Value]:
        if self._misfit:
            raise self._misfit
        hits = [one for one in self._wanted if not one.missed]
        order = [name for one in hits for name in reversed(one.names.values())]
        for tier in self.shared.tiers:
            tier.touch(order)
        values = {one.key: one.value for one in hits if one.value is not None}
        self.shared.metrics.count(
            hits=len(hits),
            misses=len(self._wanted) - len(hits),
            bytes_loaded=sum([one.kind.nbytes for one in hits if one.kind]),
        )
        self.shared.metrics.observe("load_seconds", time.monotonic() - self.started_at)
        return values

    def release(self) -> None:
        self._into, self._wanted, self._on_layer = {}, [], None

    def _plan(self) -> Iterator[Part]:
        """Part 0 of every key, then part 1 of every key, and so on: blocks pack layer by layer, so
        the first layers of all of them arrive first."""
        longer, kinds = [], record.Kinds()
        for key in self._keys:
            value = self._into.get(key)
            kind = None if value is None else kinds.of(value)
            wanted = Wanted(key, value, kind, {})
            self._wanted.append(wanted)
            if kind and kind.parts > 1:
                longer.append((wanted, kind.parts))
            yield wanted.part(0)
        for number in itertools.count(1):
            longer = [(one, parts) for one, parts in longer if number < parts and not one.missed]
            if not longer:
                return
            yield from (wanted.part(number) for wanted, _ in longer)

    def _load_from(self, level: int, parts: list[Part], deadline: float) -> None:
        tier = self.shared.tiers[level]
        names = [part.name for part in parts]
        began = time.monotonic()
        if level == 0 and tier.lending:
            lent = tier.ask(tier.lending.borrow, names)
            try:
                tier.observe("read_seconds", began)
                found = [p.lies_in(s, s.nbytes) for p, s in zip(parts, lent, strict=True) if s]
                tier.count(misses=len(parts) - len(found))
                self._accept(tier, found, deadline)
            finally:
                tier.release([slot for slot in lent if slot])
            return
        with Lease(self.shared.pool, [part.size for part in parts], deadline) as lease:
            sizes = tier.start(tier.storage.read, names, lease.slots, lease=lease).result()
            tier.observe("read_seconds", began)
            found, larger = [], []
            for part, slot, size in zip(parts, lease.slots, sizes, strict=True):
                if size is None:
                    tier.count(misses=1)
                elif isinstance(size, Exception):
                    tier.report("failures", f"cannot read a record: {size}")
                elif part.size < size <= MAX_RECORD_BYTES:
                    larger.append(Part(part.wanted, part.number, part.name, size))
                else:
                    found.append(part.lies_in(slot, size))
            hits = self._accept(tier, found, deadline)
            if level and hits:
                slots = [hit.slot.cut(0, hit.found) for hit in hits]
                write(self.shared.tiers[:level], [hit.name for hit in hits], slots, lease)
        # Only the whole record can tell a wrong `into` from damage.
        for part in larger:
            if not part.wanted.missed:
                self._load_from(level, [part], deadline)

    def _accept(self, tier: Tier, found: list[Part], deadline: float) -> list[Part]:
        """Scatters the sound records, and removes the damaged ones so that they are saved anew."""
        usable, pieces, checksums, damaged = [], [], [], []
        for part in found:
            slot, size = part.slot, part.found
            try:
                header = record.read_header(slot.view, part.name, size)
            except record.NewerRecord as error:
                tier.report("failures", f"cannot read record {part.name}: {error}")
                continue
            except record.BadRecord as error:
                damaged.append((part.name, str(error)))
                continue
            if (value := self._destination(part, header)) is not None:
                usable.append(part)
                pieces.append(Piece(value, part.number * PART_BYTES, payload(slot, size)))
                checksums.append(header.checksum)
        self.await_caller(deadline)
        with self.copying():
            verdicts = self.shared.stager.scatter(pieces, checksums)
        hits = []
        with self._lock:
            for one, sound in zip(usable, verdicts, strict=True):
                if sound:
                    hits.append(one)
                    one.wanted.arrived |= 1 << one.number
                else:
                    damaged.append((one.name, "its payload is damaged"))
        tier.count(hits=len(hits), bytes_loaded=sum([hit.found for hit in hits]))
        for name, why in damaged:
            tier.report("corrupt", f"dropping record {name}: {why}")
        if damaged:
            tier.delete([name for name, _ in damaged])
        return hits

    def _destination(self, part: Part, header: Header) -> Value | None:
        """Where a sound record goes, or None if it does not belong to the value being loaded."""
        wanted, kind = part.wanted, header.kind
        discovered = wanted.kind is None
        if discovered:
            wanted.kind, wanted.value = kind, torch.empty(kind.shape, dtype=kind.dtype)
        assert wanted.kind is not None and wanted.value is not None
        if kind.packed != wanted.kind.packed:
            if part.number == 0 and wanted.key in self._into:
                try:
                    check_fit(wanted.value, kind.dtype, kind.shape, wanted.key)
                except InputError as error:
                    self._misfit, wanted.missed = error, True
            return None
        if kind.parts > 1:
            with self._lock:
                if wanted.save_id is None:
                    wanted.save_id = header.save_id
            if discovered:
                self.add(wanted.part(n) for n in range(1, kind.parts) if not wanted.missed)
            if header.save_id != wanted.save_id:
                return None
        return wanted.value if header.part == part.number else None

    def _announce_layers(self, on_layer: Callable[[int], None]) -> None:
        with self._lock:
            if len(self._wanted) < len(self._keys):
                return
            # Most calls end at the key that held up the last one, without asking all the others.
            if _whole_layers(self._wanted[self._laggard]) <= self._layers_done:
                return
            counts = list(map(_whole_layers, self._wanted))
            done = min(counts)
            self._laggard = len(counts) - 1 - counts[::-1].index(done)
            for layer in range(self._layers_done, done):
                on_layer(layer)
            self._layers_done = max(done, self._layers_done)


def _whole_layers(wanted: Wanted) -> int:
    assert isinstance(wanted.value, Blocks)
    parts = (wanted.arrived ^ (wanted.arrived + 1)).bit_length() - 1  # Up to the first gap.
    ends, count = wanted.value.cache.page_ends, len(wanted.value.ids)
    if not parts or not count:
        return len(ends) if parts else 0
    return bisect.bisect_right(ends, parts * PART_BYTES // count)
