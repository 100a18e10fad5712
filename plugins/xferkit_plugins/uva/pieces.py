"""What every copy works out about its pieces: where their values lie, and where their slots do."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from xferkit import Blocks, PagedCache, Pieces, Slot, SplitSlot
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.tables import PageTable

# The driver cannot pin 512 GiB at once, so a region is pinned in parts of this size. One DMA must
# stay within one part.
PINNED_BYTES = 64 << 30

_ONE_BLOCK = np.zeros(1, dtype=np.int64)

_layouts: weakref.WeakKeyDictionary[PagedCache, PageTable] = weakref.WeakKeyDictionary()


class Description:
    """The `tail` that follows a table's rows: each layout once, and each value's block ids."""

    def __init__(self, pieces: Pieces) -> None:
        end = 0
        parts: list[Any] = []
        layouts: dict[int, tuple[int, PageTable]] = {}
        # For each value, by its `id`: the words of the tail at which its layout and its ids start,
        # and how many ids it has.
        self.places: dict[int, tuple[int, int, int]] = {}
        for key, value in dict(zip(map(id, pieces.values), pieces.values, strict=True)).items():
            owner, ids = (
                (value.cache, value.ids) if isinstance(value, Blocks) else (value, _ONE_BLOCK)
            )
            if id(owner) not in layouts:
                layouts[id(owner)] = end, (layout := layout_of(owner))
                parts.append(layout.words)
                end += len(layout.words) // 8
            self.places[key] = layouts[id(owner)][0], end, len(ids)
            parts.append(ids.tobytes())
            end += len(ids)
        self.tail = b"".join(parts)
        # How many bytes can be copied as one.
        edges = {*pieces.sizes, *pieces.starts}
        self.run = tables.common_run([layout for _, layout in layouts.values()], edges)


def layout_of(owner: PagedCache | torch.Tensor) -> PageTable:
    if isinstance(owner, torch.Tensor):
        layout = tables.describe([owner.unsqueeze(0)])
        # Its one run may have any length, which matters only to the piece that ends it.
        return attrs.evolve(layout, run=1024) if owner.is_contiguous() else layout
    if (layout := _layouts.get(owner)) is None:
        layout = _layouts[owner] = tables.describe(owner.layers)
    return layout


def split_slots(pieces: Pieces, sizes: Sequence[int]) -> dict[int, Slot]:
    """The slots, of these sizes, that take more than one DMA. They are given by their places."""
    places: Any = pieces.splits
    if pieces.region.nbytes > PINNED_BYTES:
        rows = enumerate(zip(pieces.offsets, sizes, strict=True))
        places = {
            *places,
            *(at for at, (start, n) in rows if start % PINNED_BYTES + n > PINNED_BYTES),
        }
    slots = {place: pieces.slot(place, sizes[place]) for place in places}
    return {
        place: SplitSlot.of([part for run in slot.runs for part in pinned_parts(run)])
        for place, slot in slots.items()
    }


def pinned_parts(run: Slot) -> Iterator[Slot]:
    """Cuts a contiguous slot wherever a pinned part of its region ends."""
    while (room := PINNED_BYTES - run.offset % PINNED_BYTES) < run.nbytes:
        yield run.cut(0, room)
        run = run.cut(room, run.nbytes - room)
    yield run
