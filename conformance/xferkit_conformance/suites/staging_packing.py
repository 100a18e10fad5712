"""The rules for staging that is `Packing`. The oracle is `xferkit.pack` and `xferkit.unpack`."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import xferkit
from xferkit import PagedCache, Region, Sections, Slot, SplitSlot
from xferkit_conformance import data
from xferkit_conformance.data import KIB, MIB, expect_bytes, poison
from xferkit_conformance.failures import Skip, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import one_each
from xferkit_conformance.suites.staging import StagingClient
from xferkit_conformance.suites.values import Layout, Sample
from xferkit_conformance.trial import SLOW_START, Trial

_SECTION, _MAX_SECTIONS, _FRAME = 256 * KIB, 16, 4 * KIB
# A table of sections starts with their ends.
_ENDS = slice(4 * _MAX_SECTIONS)
_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint8)
_IDS = [9, 2, 11, 3, 0]


def _pages(raw: torch.Tensor, *shape: int) -> torch.Tensor:
    return raw.view(torch.bfloat16).view(shape)


# Three layers of twelve blocks, with pages of 32 KiB.
_CACHE_BYTES = 3 * 12 * 32 * KIB
_CACHES = {
    "layers one after another": lambda raw: _pages(raw, 3, 12, 2, 32, 256),
    "layers inside each block": lambda raw: _pages(raw, 12, 3, 2, 32, 256).transpose(0, 1),
    "tokens before heads": lambda raw: _pages(raw, 3, 12, 16, 4, 256).transpose(2, 3),
    "K apart from V": lambda raw: _pages(raw, 3, 2, 12, 32, 256).transpose(1, 2),
    "padded pages": lambda raw: _pages(raw, 3, 12, 16384)[..., :12288],
}


class _Cut(NamedTuple):
    """A piece of the sample, as it is before packing."""

    start: int
    raw: bytes

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.raw))


def _like_kv(seed: int, nbytes: int, dtype: torch.dtype) -> bytes:
    kind = torch.float8_e4m3fn if dtype == torch.uint8 else dtype
    numbers = np.random.default_rng(seed).standard_normal(nbytes // kind.itemsize, np.float32)
    return torch.from_numpy(numbers).to(kind).view(torch.uint8).numpy().tobytes()


def _with_every_pattern(seed: int, nbytes: int, dtype: torch.dtype) -> bytes:
    """KV that still shrinks, with all bit patterns in one run, and some strewn over the rest."""
    chance = np.random.default_rng(seed)
    words = np.frombuffer(_like_kv(seed, nbytes, dtype), np.uint16).copy()
    words[chance.integers(len(words), size=300)] = chance.integers(1 << 16, size=300)
    words[_SECTION // 4 :][: 1 << 16] = chance.permutation(1 << 16)
    return words.tobytes()


def _tensor(nbytes: int, dtype: torch.dtype, device: str) -> Sample:
    backing = torch.empty(nbytes + 2 * _FRAME, dtype=torch.uint8, device=device)
    places = slice(_FRAME, _FRAME + nbytes)
    return Sample(f"a tensor of {dtype}", backing, backing[places].view(dtype), places, nbytes)


def _caches(device: str) -> Iterator[Sample]:
    def blocks(layers: Layout, raw: torch.Tensor) -> xferkit.Blocks:
        return PagedCache(list(layers(raw))).blocks(_IDS)  # type: ignore[arg-type]

    for name, layers in _CACHES.items():
        yield Sample.of(name, functools.partial(blocks, layers), device, _CACHE_BYTES)


def _cuts(raw: bytes, *bounds: int) -> list[_Cut]:
    return [_Cut(start, raw[start:stop]) for start, stop in itertools.pairwise(bounds)]


def _read(slot: Slot) -> bytes:
    return b"".join(run.view for run in slot.runs)


class _PackingClient(StagingClient):
    """It works on one sample at a time, and poisons all that a copy should leave alone."""

    sample: Sample

    def __init__(self, trial: Trial, *, split: bool = False) -> None:
        super().__init__(trial, Region.allocate(6 * MIB))
        self._split = split

    def each(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Takes up those of the samples that the plugin does not decline."""
        taken = False
        for sample in samples:
            self.sample, cuts = sample, [_Cut(0, bytes(16 * KIB))]
            if self.planned("plan_measure", cuts, self.slots([16 * KIB])):
                taken = True
                yield sample
        if not taken:
            raise Skip("plan_measure() declines all values of this rule")

    def of_bf16(self, nbytes: int) -> Sample:
        [sample] = self.each(iter([_tensor(nbytes, torch.bfloat16, self.device)]))
        return sample

    def slots(self, sizes: Sequence[int]) -> list[Slot]:
        """Poisons the region. The slots have gaps between them, and so have a split one's runs."""
        self.hold(poison(self.region.nbytes))
        chance, slots, at = self._trial.random, [], _FRAME
        for size in sizes:
            frames = range(_FRAME, size if self._split else 0, _FRAME)
            bounds = [0, *sorted(chance.sample(frames, min(len(frames), 5))), size]
            runs: list[Slot] = []
            for start, stop in reversed(list(itertools.pairwise(bounds))):
                runs.insert(0, self.region.slot(at, stop - start))
                at += (stop - start) // _FRAME * _FRAME + 2 * _FRAME
            slots.append(SplitSlot.of(runs))
        return slots

    def holding(self, contents: Sequence[bytes]) -> list[Slot]:
        slots = self.slots(list(map(len, contents)))
        for slot, content in zip(slots, contents, strict=True):
            at = 0
            for run in slot.runs:
                run.view[:] = content[at : at + run.nbytes]
                at += run.nbytes
        return slots

    def planned(self, method: str, cuts: Sequence[_Cut], slots: Sequence[Slot], *more: Any) -> Any:
        pieces = xferkit.Pieces(
            [self.sample.value] * len(cuts),
            [cut.start for cut in cuts],
            self.region,
            [slot.offset for slot in slots],
            [len(cut.raw) for cut in cuts],
            {place: slot for place, slot in enumerate(slots) if len(slot.runs) > 1},
        )
        copy = self.call(method, pieces, *more)
        return copy and self._trial.watch(copy, SLOW_START)

    def results(self, copy: Any, cuts: Sequence[_Cut], *, run: bool = True) -> list[Any]:
        with torch.inference_mode():
            if run:
                copy.run()
            self._trial.eventually(copy.query, "a queued copy never ends")
            return one_each("checksums", copy.checksums(), cuts)

    def measure(self, cuts: Sequence[_Cut]) -> list[Sections]:
        slots = self.slots([len(cut.raw) for cut in cuts])
        measured = self.results(self.planned("plan_measure", cuts, slots), cuts)
        self.expect(poison(self.region.nbytes), "the region, after measuring")
        for cut, table in zip(cuts, measured, strict=True):
            shrinks = isinstance(table, Sections) and table.fits(len(cut.raw))
            expect(shrinks, f"measuring gave no table that fits {self._name(cut)}, which shrinks")
        return measured

    def pack(self, cuts: Sequence[_Cut], measured: Sequence[Sections]) -> list[Sections | None]:
        """Gives the tables, and checks that the reference reads `cuts` from those that came."""
        slots = self.slots([table.nbytes for table in measured])
        tables = self.results(self.planned("plan_pack", cuts, slots, measured), cuts)
        for cut, slot, table, ends in zip(cuts, slots, tables, measured, strict=True):
            if table is None:
                continue
            what, stored = self._name(cut), memoryview(_read(slot))
            expect(table[_ENDS] == ends[_ENDS], f"{what} has other ends than were measured")
            expect(Sections(table).matches(stored), f"wrong checksums for the sections of {what}")
            found = bytearray(len(cut.raw))
            xferkit.unpack(stored, Sections(table), self.sample.value.dtype, memoryview(found))
            expect_bytes(bytes(found), cut.raw, f"{what}, as the reference unpacks it")
        self.expect_only(slots, "packing")
        return tables

    def expect_only(self, slots: Sequence[Slot], when: str) -> None:
        for run in (run for slot in slots for run in slot.runs):
            run.view[:] = poison(run.nbytes)
        self.expect(poison(self.region.nbytes), f"the region outside the slots, after {when}")

    def reference(self, cuts: Sequence[_Cut]) -> list[list[bytes]]:
        return [xferkit.pack(memoryview(cut.raw), self.sample.value.dtype) for cut in cuts]

    def unpacking(
        self, cuts: Sequence[_Cut], packed: Sequence[Sequence[bytes]]
    ) -> tuple[Any, list[Slot], list[Sections]]:
        """Plans to unpack these sections, under their right checksums, into a poisoned sample."""
        slots = self.holding([b"".join(sections) for sections in packed])
        tables = [Sections.of(sections) for sections in packed]
        self.sample.fill(None)
        if not (copy := self.planned("plan_unpack", cuts, slots, tables)):
            raise Skip(f"plan_unpack() declines {self.sample.name}, which plan_measure() takes")
        return copy, slots, tables

    def expect_written(self, cuts: Sequence[_Cut], when: str) -> None:
        wanted = bytearray(poison(self.sample.nbytes))
        for cut in cuts:
            wanted[cut.span] = cut.raw
        self.sample.expect(bytes(wanted), when)

    def check_packs(self, raw: bytes, *bounds: int) -> None:
        cuts = _cuts(raw, *bounds)
        self.sample.put(raw)
        tables = self.pack(cuts, self.measure(cuts))
        expect(None not in tables, f"packing gave None for {self.sample.name}, which is unchanged")
        self.sample.expect(raw, "after packing")

    def check_unpacks(self, raw: bytes, *bounds: int) -> None:
        cuts = _cuts(raw, *bounds)
        copy, _, tables = self.unpacking(cuts, self.reference(cuts))
        expect(self.results(copy, cuts) == tables, "unpacking did not give a sound table back")
        self.expect_written(cuts, "after unpacking")

    def _name(self, cut: _Cut) -> str:
        return f"{len(cut.raw)} bytes of {self.sample.name}"


# The longest piece, one with a short last section and a short last tile, and the shortest.
_BOUNDS = tuple(itertools.accumulate((KIB, 4 * MIB, 299 * KIB, 16 * KIB)))


def _of_each_dtype(client: _PackingClient, seed: int) -> Iterator[bytes]:
    size = _BOUNDS[-1] + KIB
    for sample in client.each(_tensor(size, dtype, client.device) for dtype in _DTYPES):
        yield _with_every_pattern(seed, size, sample.value.dtype)


@rule("staging.packs", needs=xferkit.Packing)
def packs(trial: Trial) -> None:
    """The reference unpacks every bit pattern of what it packs. Measuring touches no slot, and
    packing writes nothing outside the slots."""
    client = _PackingClient(trial)
    for raw in _of_each_dtype(client, trial.seed()):
        client.check_packs(raw, *_BOUNDS)


@rule("staging.unpacks", needs=xferkit.Packing)
def unpacks(trial: Trial) -> None:
    """It unpacks every bit pattern of what the reference packs, and writes nothing else."""
    client = _PackingClient(trial)
    for raw in _of_each_dtype(client, trial.seed()):
        client.check_unpacks(raw, *_BOUNDS)


@rule("staging.packed-blocks", needs=xferkit.Packing)
def packed_blocks(trial: Trial) -> None:
    """Blocks are packed and unpacked exactly, in any layout that it takes."""
    client = _PackingClient(trial)
    for sample in client.each(_caches(client.device)):
        raw = _like_kv(trial.seed(), sample.nbytes, torch.bfloat16)
        for bounds in ((0, sample.nbytes), (3 * KIB, 45 * KIB, sample.nbytes - 5 * KIB)):
            client.check_packs(raw, *bounds)
            client.check_unpacks(raw, *bounds)


@rule("staging.split-slots", needs=xferkit.Packing)
def split_slots(trial: Trial) -> None:
    """Every plan takes slots that lie in several runs."""
    client = _PackingClient(trial, split=True)
    sample = client.of_bf16(MIB)
    raw = _like_kv(trial.seed(), MIB, torch.bfloat16)
    client.check_packs(raw, 0, 600 * KIB, MIB)
    client.check_unpacks(raw, 0, 600 * KIB, MIB)
    cuts = _cuts(raw, 1, 100, 600 * KIB + 3, MIB)
    checksums = [xferkit.checksum(cut.raw) for cut in cuts]
    sample.put(raw)
    slots = client.slots([len(cut.raw) for cut in cuts])
    found = client.results(client.planned("plan_gather", cuts, slots), cuts)
    for cut, slot in zip(cuts, slots, strict=True):
        expect_bytes(_read(slot), cut.raw, "a split slot, after a gather")
    expect(found == checksums, "plan_gather() gave a wrong checksum for a split slot")
    sample.fill(None)
    found = client.results(client.planned("plan_scatter", cuts, slots, checksums), cuts)
    expect(found == checksums, "plan_scatter() gave a wrong checksum for a split slot")
    client.expect_written(cuts, "after a scatter from split slots")
    client.expect_only(slots, "a gather and a scatter")


def _sections_before(cuts: Sequence[_Cut], stop: int) -> list[_Cut]:
    return [_Cut(cut.start, cut.raw[: stop * _SECTION]) for cut in cuts]


def _three_pieces(client: _PackingClient, seed: int) -> list[_Cut]:
    """Of five sections, of two, and of four."""
    bounds = list(itertools.accumulate((0, 1100 * KIB, 300 * KIB, MIB)))
    client.of_bf16(bounds[-1])
    return _cuts(_like_kv(seed, bounds[-1], torch.bfloat16), *bounds)


@rule("staging.sections", needs=xferkit.Packing)
def sections(trial: Trial) -> None:
    """`start_sections` unpacks just the sections that it is asked for, and none of them twice."""
    client = _PackingClient(trial)
    cuts = _three_pieces(client, trial.seed())
    copy, _, tables = client.unpacking(cuts, client.reference(cuts))
    for start, stop in itertools.pairwise((0, 1, 1, 3, _MAX_SECTIONS)):
        client.sample.fill(None)
        with torch.inference_mode():
            copy.start_sections(stop)
        trial.eventually(copy.query, "queued sections never end")
        skip = start * _SECTION
        new = [_Cut(cut.start + skip, cut.raw[skip:]) for cut in _sections_before(cuts, stop)]
        client.expect_written(new, f"after start_sections({stop}) that followed {start}")
    expect(client.results(copy, cuts, run=False) == tables, "a sound table did not come back")


@rule("staging.mark", needs=xferkit.Packing)
def mark(trial: Trial) -> None:
    """A mark is reached only when what was queued before it has landed, and a stream that it holds
    sees those bytes."""
    client = _PackingClient(trial)
    cuts = _three_pieces(client, trial.seed())
    packed = client.reference(cuts)
    for holds in (False, True):
        copy, _, _ = client.unpacking(cuts, packed)
        for stop in (2, _MAX_SECTIONS):
            with torch.inference_mode():
                copy.start_sections(stop)
            point = trial.watch(client.call("mark", client.sample.backing.device), SLOW_START)
            if holds:
                point.hold_stream()
            else:
                trial.eventually(point.query, "a mark is never reached")
            when = "behind hold_stream()" if holds else "once its mark was reached"
            client.expect_written(_sections_before(cuts, stop), when)
        client.results(copy, cuts, run=False)


@rule("staging.packed-checked", needs=xferkit.Packing)
def packed_checked(trial: Trial) -> None:
    """A section with a wrong checksum fails its piece alone. Neither it nor a section that was
    started with it is written."""
    client = _PackingClient(trial)
    cuts = _three_pieces(client, trial.seed())
    packed = client.reference(cuts)
    # The damaged piece and section, and how many sections are started by themselves before it.
    for place, number, before in ((0, 0, 0), (1, 1, 0), (2, 2, 0), (0, 3, 2)):
        copy, slots, tables = client.unpacking(cuts, packed)
        at = sum(map(len, packed[place][:number]))
        slots[place].view[at + trial.random.randrange(len(packed[place][number]))] ^= 4
        with torch.inference_mode():
            for stop in (before, _MAX_SECTIONS) if before else ():
                copy.start_sections(stop)
        found = client.results(copy, cuts, run=not before)
        damage = f"section {number} of piece {place} had a flipped bit"
        wanted = [None if other == place else table for other, table in enumerate(tables)]
        refused = [one is None for one in found]
        expect(found == wanted, f"the pieces were refused as {refused}, where {damage}")
        written = [*cuts[:place], *_sections_before([cuts[place]], before), *cuts[place + 1 :]]
        client.expect_written(written, f"after {damage}")


@rule("staging.packed-bounds", needs=xferkit.Packing)
def packed_bounds(trial: Trial) -> None:
    """Whatever a slot holds under a right checksum, unpacking ends, and writes nothing outside its
    piece."""
    client, chance = _PackingClient(trial), trial.random
    tensors = (_tensor(400 * KIB, dtype, client.device) for dtype in _DTYPES[:3])

    def speckled(section: bytes) -> bytes:
        changed = bytearray(section)
        for at in chance.sample(range(len(section)), len(section) // 50):
            changed[at] = chance.randrange(256)
        return bytes(changed)

    spoilers = {
        "zeros": lambda section: bytes(len(section)),
        "ones": lambda section: b"\xff" * len(section),
        "noise": lambda section: data.pattern(trial.seed(), len(section)),
        "scattered damage": speckled,
        "a cut end": lambda section: section[:-2048],
        "only its start": lambda section: section[:256],
    }
    for sample in client.each(
        itertools.chain(tensors, itertools.islice(_caches(client.device), 1))
    ):
        raw = _like_kv(trial.seed(), sample.nbytes, sample.value.dtype)
        hostile, sound = cuts = _cuts(raw, 32 * KIB, 331 * KIB, 363 * KIB)
        first, second = client.reference(cuts)
        for name, spoil in spoilers.items():
            copy, _, tables = client.unpacking(cuts, [list(map(spoil, first)), second])
            found = client.results(copy, cuts)
            expect(found[1] == tables[1], f"a sound piece was refused beside sections of {name}")
            anything = hostile._replace(raw=sample.read()[hostile.span])
            client.expect_written([anything, sound], f"after unpacking sections of {name}")


@rule("staging.changed-value", needs=xferkit.Packing)
def changed_value(trial: Trial) -> None:
    """A value that changes after it was measured is packed as it is then, or gives None. Its
    neighbours are packed, and nothing is written outside the slots."""
    client = _PackingClient(trial)
    cuts = _three_pieces(client, trial.seed())
    size = len(cuts[1].raw)
    other = _like_kv(trial.seed(), size, torch.bfloat16)
    noise = data.pattern(trial.seed(), size)
    for new in (noise, cuts[1].raw[: size - 16 * KIB] + noise[: 16 * KIB], other, bytes(size)):
        client.sample.put(b"".join(cut.raw for cut in cuts))
        measured = client.measure(cuts)
        changed = [cuts[0], cuts[1]._replace(raw=new), cuts[2]]
        client.sample.put(b"".join(cut.raw for cut in changed))
        tables = client.pack(changed, measured)
        expect(tables[0] and tables[2], "packing gave None for a neighbour of a changed value")
