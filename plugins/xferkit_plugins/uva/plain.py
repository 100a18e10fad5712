"""Turns a copy's pieces into batches, DMAs and one table."""

import struct
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

from xferkit import Blocks, PagedCache, Pieces
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.tables import PIECE_WORDS, PageTable

_ALIGNMENT = 1024
_ONE_BLOCK = np.zeros(1, dtype=np.int64)
_ROW = struct.Struct(f"{PIECE_WORDS}Q")

_layouts: weakref.WeakKeyDictionary[PagedCache, PageTable] = weakref.WeakKeyDictionary()


@attrs.define
class Batch:
    """The pieces that a lane takes at once."""

    first: int
    count: int = 0
    longest: int = 0
    nbytes: int = 0
    # Equal slots at even steps take one DMA. Each has their address and pitch, their offset and
    # pitch in the lane's buffer, their size, and how many they are.
    dmas: list[list[int]] = attrs.Factory(list)


class Plan:
    """The pieces are taken in `order`, which is that of their slots."""

    def __init__(self, pieces: Pieces, device: torch.device, buffer_bytes: int) -> None:
        self._pieces, region = pieces, pieces.region
        self.order = sorted(range(len(pieces)), key=pieces.offsets.__getitem__)
        # Slots on this GPU are worked on in place, and only their block sums need room.
        self.in_place = (
            not region.on_host
            and region.device == device
            and not any((region.address + offset) % 16 for offset in pieces.offsets)
        )
        self.batches = self._batches(buffer_bytes)
        self._describe()
        most = max(batch.nbytes for batch in self.batches)
        # What a lane needs for its packed bytes, its block sums and the table.
        self.room = (
            0 if self.in_place else most,
            most // 16,
            _ROW.size * len(pieces) + len(self._tail),
        )

    def table(self, lanes: Sequence[tuple[int, int]], expected: Sequence[int] | None) -> bytes:
        """`lanes` has the address of the packed bytes and of the sums of each lane, in turn."""
        pieces, pack, rows = self._pieces, _ROW.pack, []
        values, starts, offsets, sizes = pieces.values, pieces.starts, pieces.offsets, pieces.sizes
        checksums, described, origin = expected or sizes, self._described, pieces.region.address
        for number, batch in enumerate(self.batches):
            packed, sums = lanes[number % len(lanes)]
            # A kernel is given its batch's first row, so indices count from there.
            tail = PIECE_WORDS * (len(pieces) - batch.first)
            for i in self.order[batch.first : batch.first + batch.count]:
                layout, ids, count = described[id(values[i])]
                address, size = origin + offsets[i] if self.in_place else packed, sizes[i]
                rows.append(
                    pack(
                        address,
                        size,
                        starts[i],
                        tail + layout,
                        tail + ids,
                        count,
                        sums,
                        checksums[i],
                    )
                )
                step = -(-size // _ALIGNMENT) * _ALIGNMENT
                packed, sums = packed + step, sums + step // 16
        return b"".join(rows) + self._tail

    def _batches(self, limit: int) -> list[Batch]:
        offsets, sizes, origin = (
            self._pieces.offsets,
            self._pieces.sizes,
            self._pieces.region.address,
        )
        batch, dma, previous = Batch(0), [0] * 6, 0
        batches = [batch]
        for place, i in enumerate(self.order):
            size, pitch, previous = sizes[i], offsets[i] - previous, offsets[i]
            step = -(-size // _ALIGNMENT) * _ALIGNMENT
            if batch.count and batch.nbytes + step > limit:
                batches.append(batch := Batch(place))
            if batch.count and size == dma[4] and pitch == (dma[1] or max(pitch, size)):
                dma[1] = pitch
                dma[5] += 1
            else:
                dma = [origin + previous, 0, batch.nbytes, step, size, 1]
                batch.dmas += [] if self.in_place else [dma]
                batch.longest = max(batch.longest, size)
            batch.count += 1
            batch.nbytes += step
        return batches

    def _describe(self) -> None:
        """Works out what follows the table's rows: each layout once, and each value's block ids."""
        pieces, end = self._pieces, 0
        parts: list[Any] = []
        layouts: dict[int, tuple[int, PageTable]] = {}
        # For each value: where its layout and its ids are, and how many ids it has.
        self._described: dict[int, tuple[int, int, int]] = {}
        for key, value in dict(zip(map(id, pieces.values), pieces.values, strict=True)).items():
            owner, ids = (
                (value.cache, value.ids) if isinstance(value, Blocks) else (value, _ONE_BLOCK)
            )
            if id(owner) not in layouts:
                layouts[id(owner)] = end, (layout := layout_of(owner))
                parts.append(layout.words)
                end += len(layout.words) // 8
            self._described[key] = layouts[id(owner)][0], end, len(ids)
            parts.append(ids.tobytes())
            end += len(ids)
        self._tail = b"".join(parts)
        # How many bytes can be copied as one.
        edges = {*pieces.sizes, *pieces.starts}
        self.run = tables.common_run([layout for _, layout in layouts.values()], edges)


def layout_of(owner: PagedCache | torch.Tensor) -> PageTable:
    if isinstance(owner, torch.Tensor):
        return tables.describe([owner.unsqueeze(0)])
    if (layout := _layouts.get(owner)) is None:
        layout = _layouts[owner] = tables.describe(owner.layers)
    return layout
