"""What every copy works out about its pieces: where their values lie, and where their slots do."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from xferkit import Blocks, PagedCache, Pieces, Slot, SplitSlot
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.tables import PageTable

# The driver cannot pin 512 GiB at once, so a region is pinned in parts of this size. One DMA must
# stay within one part.
PINNED_BYTES = 64 << 30

_BLOCK_0 = bytes(8)

_layouts: weakref.WeakKeyDictionary[PagedCache, PageTable] = weakref.WeakKeyDictionary()


class Description:
    """The `tail` that follows a table's rows: each layout once, and then each value's block ids.
    For each piece, it has the word of the tail at which its layout starts, the same for its ids,
    and how many those are."""

    def __init__(self, pieces: Pieces) -> None:
        keys = list(map(id, pieces.values))
        values: dict[int, Any] = dict(zip(keys, pieces.values, strict=True))
        owners = [one.cache if isinstance(one, Blocks) else one for one in values.values()]
        ids = [
            one.ids.tobytes() if isinstance(one, Blocks) else _BLOCK_0 for one in values.values()
        ]
        distinct = dict(zip(map(id, owners), owners, strict=True))
        layouts = list(map(layout_of, distinct.values()))
        parts = [layout.words for layout in layouts] + ids
        self.tail = b"".join(parts)
        words = [len(part) // 8 for part in parts]
        starts = list(itertools.accumulate(words, initial=0))
        layout_starts = dict(zip(distinct, starts, strict=False))
        columns = [
            list(map(layout_starts.__getitem__, map(id, owners))),
            starts[len(layouts) : -1],
            words[len(layouts) :],
        ]
        if len(values) < len(keys):
            places = list(map(dict(zip(values, itertools.count())).__getitem__, keys))
            columns = [list(map(column.__getitem__, places)) for column in columns]
        self.layout_starts, self.id_starts, self.id_counts = columns
        # How many bytes can be copied as one.
        self.run = tables.common_run(layouts, {*pieces.sizes, *pieces.starts})


def layout_of(owner: PagedCache | torch.Tensor) -> PageTable:
    if isinstance(owner, torch.Tensor):
        own = tables.describe([owner.unsqueeze(0)])
        # Its one run may have any length, which matters only to the piece that ends it.
        return attrs.evolve(own, run=1024) if owner.is_contiguous() else own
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
