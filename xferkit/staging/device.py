"""One device's staging plugin, made to take every piece that the core has.

A slot may be split, and its bytes may be packed. A plugin that is `Packing` takes both as they are.
For any other, such pieces pass one by one through a scratch slot, where a CPU joins and unpacks
them.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from xferkit.contracts.staging import Packing, Queueing
from xferkit.errors import TransferError
from xferkit.staging import packed
from xferkit.staging.copies import AnyCopy, CopyOnThread, as_one, run
from xferkit.staging.fitted import FittedStaging
from xferkit.staging.regions import Region, Slot, aligned, checksum, copy_slot
from xferkit.staging.sections import MAX_PIECE_BYTES, Digest, Sections
from xferkit.staging.values import Pieces

# A piece is packed only if its start and its length are multiples of this, and it is not tiny.
_PACKED_UNIT, _SHORTEST_PACKED = 1024, 16 << 10
# Packing must save this part of a piece's room, or it is not worth unpacking.
_LEAST_GAIN = 1 / 16


class DeviceStaging:
    def __init__(
        self, queueing: Queueing, packing: Packing | None, register: Callable[[Region], None]
    ) -> None:
        self.queueing, self.packing = queueing, packing
        # Whether the device runs copies with no thread of ours.
        self.queues = not isinstance(queueing, FittedStaging)
        self._register = register
        self._idle_scratch: list[Region] = []

    def plan_measure(self, pieces: Pieces) -> AnyCopy | None:
        """Its results are for `worth_packing`. None if no piece could be packed."""
        if not self.packing:
            return None
        rows = zip(pieces.starts, pieces.sizes, strict=True)
        fit = [
            _SHORTEST_PACKED <= size <= MAX_PIECE_BYTES and not (start | size) % _PACKED_UNIT
            for start, size in rows
        ]
        parts: list[tuple[Sequence[int], AnyCopy]] = []
        for places, some, packs in _by_form(pieces, fit):
            if packs and (copy := self.packing.plan_measure(some)):
                parts.append((places, copy))
        return as_one(parts, len(pieces)) if parts else None

    def plan_gather(self, pieces: Pieces, measured: Sequence[Sections | None] = ()) -> AnyCopy:
        """Packs the pieces that have a table. The result is None for one that no longer fits it."""
        parts: list[tuple[Sequence[int], AnyCopy]] = []
        for places, some, packs in _by_form(pieces, list(map(bool, measured))):
            if packs:
                assert self.packing
                tables: list[Any] = [measured[place] for place in places]
                parts.append((places, self.packing.plan_pack(some, tables)))
            elif some.splits and not self.packing:
                parts.append((places, CopyOnThread(functools.partial(self._gather_each, some))))
            else:
                parts.append((places, self.queueing.plan_gather(some)))
        return as_one(parts, len(pieces))

    def plan_scatter(self, pieces: Pieces, digests: Sequence[Digest]) -> AnyCopy:
        """A piece was sound, and has been written, if its result equals its digest."""
        parts: list[tuple[Sequence[int], AnyCopy]] = []
        for places, some, is_packed in _by_form(pieces, [type(one) is Sections for one in digests]):
            own: Sequence[Any] = digests if some is pieces else [digests[at] for at in places]
            copy: AnyCopy | None = None
            if is_packed and self.packing:
                copy = self.packing.plan_unpack(some, own)
            elif not is_packed and (self.packing or not some.splits):
                copy = self.queueing.plan_scatter(some, own)
            copy = copy or CopyOnThread(functools.partial(self._scatter_each, some, own))
            parts.append((places, copy))
        return as_one(parts, len(pieces))

    def _gather_each(self, pieces: Pieces) -> list[int]:
        found: list[int] = []
        with self._scratch() as (scratch, _):
            for place, size in enumerate(pieces.sizes):
                slot = pieces.slot(place, size)
                whole = scratch.cut(0, size) if place in pieces.splits else slot
                found += run(self.queueing.plan_gather(pieces.one(place, whole)))
                if whole is not slot:
                    copy_slot(slot, whole)
        return found

    def _scatter_each(self, pieces: Pieces, digests: Sequence[Digest]) -> list[Digest | None]:
        with self._scratch() as scratch:
            rows = enumerate(digests)
            return [
                one if self._scatter_one(pieces, at, one, *scratch) else None for at, one in rows
            ]

    def _scatter_one(
        self, pieces: Pieces, place: int, digest: Digest, joined: Slot, unpacked: Slot
    ) -> bool:
        size = pieces.sizes[place]
        slot = pieces.slot(place, digest.nbytes if isinstance(digest, Sections) else size)
        if place in pieces.splits:
            copy_slot(joined, slot)
            slot = joined.cut(0, slot.nbytes)
        if isinstance(digest, Sections):
            if not digest.matches(slot.view):
                return False
            try:
                packed.unpack(slot.view, digest, pieces.values[place].dtype, unpacked.view[:size])
            except TransferError:
                return False
            slot = unpacked.cut(0, size)
            digest = checksum(slot.view)
        return run(self.queueing.plan_scatter(pieces.one(place, slot), [digest]))[0] == digest

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[tuple[Slot, Slot]]:
        """Two slots for this thread. After an error they are not used again, since a copy may
        still touch them."""
        try:
            region = self._idle_scratch.pop()
        except IndexError:
            self._register(region := Region.allocate(2 * MAX_PIECE_BYTES))
        yield region.slot(0, MAX_PIECE_BYTES), region.slot(MAX_PIECE_BYTES, MAX_PIECE_BYTES)
        self._idle_scratch.append(region)


def worth_packing(measured: Sequence[Any], sizes: Sequence[int]) -> list[Sections | None]:
    """The tables to pack with, and None for the pieces that do not shrink enough. A packed piece
    fills whole pages, since direct I/O moves nothing else."""
    return [
        table.padded() if table and aligned(table.nbytes) <= (1 - _LEAST_GAIN) * size else None
        for table, size in zip(measured, sizes, strict=True)
    ]


def _by_form(pieces: Pieces, packs: Sequence[bool]) -> list[tuple[Sequence[int], Pieces, bool]]:
    """Groups that one copy can take: the plain pieces, and the packed ones of each dtype."""
    if not any(packs):
        return [(range(len(pieces)), pieces, False)]
    dtypes = list(map(attrgetter("dtype"), pieces.values))
    if all(packs) and len(set(dtypes)) == 1:
        return [(range(len(pieces)), pieces, True)]
    groups = defaultdict(list)
    for place, dtype in enumerate(dtypes):
        groups[dtype if packs[place] else None].append(place)
    return [(places, pieces.take(places), dtype is not None) for dtype, places in groups.items()]
