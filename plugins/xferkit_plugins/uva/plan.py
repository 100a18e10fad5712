"""Turns a copy's pieces into batches, DMAs and one table, with no Python for each piece."""

import bisect
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from xferkit import Blocks, PagedCache, Pieces
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.tables import PIECE_WORDS, Layout

_ALIGNMENT = 1024
_ONE_BLOCK = np.zeros(1, dtype=np.int64)

_layouts: weakref.WeakKeyDictionary[PagedCache, Layout] = weakref.WeakKeyDictionary()


class Batch(NamedTuple):
    """The pieces that a lane takes at once."""

    first: int
    count: int  # type: ignore[assignment]
    longest: int
    # Equal slots at even steps take one DMA. Each has their address and pitch, their offset and
    # pitch in the lane's buffer, their size, and how many they are.
    dmas: list[tuple[int, int, int, int, int, int]]


class Plan:
    """The pieces are taken in `order`, which is that of their slots."""

    def __init__(
        self,
        pieces: Pieces,
        expected: npt.NDArray[np.uint64] | None,
        device: torch.device,
        buffer_bytes: int,
    ) -> None:
        self.order = np.argsort(pieces.offsets, kind="stable")
        self._pieces = pieces = pieces.take(self.order)
        self._expected = None if expected is None else expected[self.order].view(np.int64)
        self._addresses = pieces.offsets + pieces.region.address
        # Slots on this GPU are worked on in place, and only their block sums need room.
        on_this_gpu = not pieces.region.on_host and pieces.region.device == device
        self._in_place = on_this_gpu and not (self._addresses % 16).any()
        padded = -(-pieces.sizes // _ALIGNMENT) * _ALIGNMENT
        ends = np.cumsum(padded)
        self.nbytes = 0 if self._in_place else int(ends[-1])
        edges = _edges(ends, buffer_bytes)
        self._counts = np.diff(edges)
        self._firsts = np.repeat(edges[:-1], self._counts)
        # Where each piece starts among the bytes of its batch.
        self._packed = ends - padded
        self._packed -= self._packed[self._firsts]
        self.batches = self._batches(edges, padded)
        self._describe()
        most = int((self._packed + padded).max())
        table_bytes = 8 * PIECE_WORDS * len(pieces) + len(self._tail)
        # What a lane needs for its packed bytes, its block sums and the table.
        self.room = (0 if self._in_place else most, most // 16, table_bytes)

    def table(self, lanes: Sequence[tuple[int, int]]) -> bytes:
        """`lanes` has the address of the packed bytes and of the sums of each lane, in turn."""
        pieces = self._pieces
        turns = [lanes[number % len(lanes)] for number in range(len(self.batches))]
        packed, sums = np.repeat(np.array(turns, np.int64), self._counts, axis=0).T
        # A kernel is given its batch's first row, so indices count from there.
        tail = PIECE_WORDS * (len(pieces) - self._firsts)
        rows = np.empty((len(pieces), PIECE_WORDS), np.int64)
        rows[:, 0] = self._addresses if self._in_place else packed + self._packed
        rows[:, 1] = pieces.sizes
        rows[:, 2] = pieces.starts
        rows[:, 3] = tail + self._layout_at
        rows[:, 4] = tail + self._ids_at
        rows[:, 5] = self._id_counts
        rows[:, 6] = sums + self._packed // 16
        rows[:, 7] = 0 if self._expected is None else self._expected
        return rows.tobytes() + self._tail

    def _batches(self, edges: list[int], padded: npt.NDArray[np.int64]) -> list[Batch]:
        sizes, addresses = self._pieces.sizes, self._addresses
        longest = np.maximum.reduceat(sizes, edges[:-1]).tolist()
        batches = [
            Batch(first, stop - first, size, [])
            for (first, stop), size in zip(itertools.pairwise(edges), longest, strict=True)
        ]
        if self._in_place:
            return batches
        steps = addresses[1:] - addresses[:-1]
        alike = (sizes[1:] == sizes[:-1]) & (steps >= sizes[1:])
        pitch = int(steps[alike].min()) if alike.any() else 0
        joined = alike & (steps == pitch) & (self._firsts[1:] == self._firsts[:-1])
        starts = [0, *(np.flatnonzero(~joined) + 1).tolist()]
        columns = (self._firsts, addresses, self._packed, padded, sizes)
        rows = np.diff([*starts, len(sizes)]).tolist()
        by_first = {batch.first: batch.dmas for batch in batches}
        for first, address, offset, step, size, count in zip(
            *(column[starts].tolist() for column in columns), rows, strict=True
        ):
            by_first[first].append((address, pitch, offset, step, size, count))
        return batches

    def _describe(self) -> None:
        """Works out what follows the table's rows: each layout once, then each value's ids."""
        pieces = self._pieces
        keys = list(map(id, pieces.values))
        values: list[Any] = list(dict(zip(keys, pieces.values, strict=True)).values())
        owners = [one.cache if isinstance(one, Blocks) else one for one in values]
        ids = [one.ids if isinstance(one, Blocks) else _ONE_BLOCK for one in values]
        layouts, places, end = [], {}, 0
        for key, owner in dict(zip(map(id, owners), owners, strict=True)).items():
            layouts.append(layout_of(owner))
            places[key] = end
            end += len(layouts[-1].words) // 8
        counts = np.array(list(map(len, ids)))
        which: Any = slice(None)
        if len(values) < len(keys):  # Some value has several pieces.
            which = list(map(dict(zip(map(id, values), itertools.count())).__getitem__, keys))
        self._layout_at = np.array(list(map(places.__getitem__, map(id, owners))))[which]
        self._ids_at = (end + np.cumsum(counts) - counts)[which]
        self._id_counts = counts[which]
        self._tail = b"".join([*(one.words for one in layouts), *map(np.ndarray.tobytes, ids)])
        # How many bytes can be copied as one.
        self.run = tables.common_run(layouts, {*pieces.sizes.tolist(), *pieces.starts.tolist()})


def layout_of(owner: PagedCache | torch.Tensor) -> Layout:
    if isinstance(owner, torch.Tensor):
        return tables.describe([owner.unsqueeze(0)])
    if (layout := _layouts.get(owner)) is None:
        layout = _layouts[owner] = tables.describe(owner.layers)
    return layout


def _edges(ends: npt.NDArray[np.int64], limit: int) -> list[int]:
    """Where each batch starts, and where the last one ends."""
    edges, totals = [0], [0, *ends.tolist()]
    while edges[-1] < len(ends):
        stop = bisect.bisect_right(totals, totals[edges[-1]] + limit) - 1
        edges.append(max(stop, edges[-1] + 1))
    return edges
