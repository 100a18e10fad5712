"""Records by column, and how a job's values are cut into chunks of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from xferkit.regions import ALIGNMENT, Region
from xferkit.store.record import HEADER_BYTES, PART_BYTES, Kind, names_of
from xferkit.values import Integers, Pieces

T = TypeVar("T")
Mask = npt.NDArray[np.bool_]

MAX_RECORDS = 512
_FIRST_WINDOW = 32


class Chunk:
    """Record `i` is part `parts[i]` of the value of `keys[owners[i]]`, and has `sizes[i]` bytes."""

    def __init__(
        self,
        keys: Sequence[str],
        owners: Integers,
        parts: Integers,
        sizes: Integers,
        names: list[str] | None = None,
    ) -> None:
        self.keys, self.owners, self.parts, self.sizes = keys, owners, parts, sizes
        self._names = names

    @classmethod
    def of(cls, keys: Sequence[str], owners: Sequence[int], nbytes: Sequence[int]) -> Chunk:
        """Every record of values of these sizes, value after value."""
        places, sizes = np.array(owners, np.int64), np.array(nbytes, np.int64)
        if max(nbytes, default=0) <= PART_BYTES:
            return cls(keys, places, np.zeros(len(places), np.int64), sizes + HEADER_BYTES)
        counts = np.maximum(-(-sizes // PART_BYTES), 1)
        parts = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        payloads = np.minimum(np.repeat(sizes, counts) - parts * PART_BYTES, PART_BYTES)
        return cls(keys, np.repeat(places, counts), parts, payloads + HEADER_BYTES)

    @classmethod
    def of_kinds(cls, keys: Sequence[str], owners: Sequence[int], kinds: Sequence[Kind]) -> Chunk:
        return cls.of(keys, owners, list(map(attrgetter("nbytes"), kinds)))

    @classmethod
    def join(cls, keys: Sequence[str], chunks: Sequence[Chunk]) -> Chunk:
        if len(chunks) < 2:
            return chunks[0] if chunks else cls.of(keys, (), ())
        columns = zip(*((one.owners, one.parts, one.sizes) for one in chunks), strict=True)
        owners, parts, sizes = map(np.concatenate, columns)
        names = list(itertools.chain.from_iterable(one.names for one in chunks))
        return cls(keys, owners, parts, sizes, names)

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, some: slice | Integers) -> Chunk:
        names = self._names
        if names is not None:
            names = names[some] if isinstance(some, slice) else pick(names, some)
        return Chunk(self.keys, self.owners[some], self.parts[some], self.sizes[some], names)

    @property
    def names(self) -> list[str]:
        """Worked out when first needed, so that the first chunk waits for no other's."""
        if self._names is None:
            self._names = names_of(pick(self.keys, self.owners), self.parts.tolist())
        return self._names

    @property
    def room_sizes(self) -> Integers:
        return -(-self.sizes // ALIGNMENT) * ALIGNMENT

    @property
    def nbytes(self) -> int:
        """The room that it takes."""
        return int(self.room_sizes.sum())

    def where(self, keep: Mask) -> Chunk:
        return self if keep.all() else self[np.flatnonzero(keep)]

    def whole(self, mask: Mask) -> Mask:
        """The mask, less the records of any value for which it does not hold throughout."""
        if mask.all() or not self.parts.any():
            return mask
        return ~np.isin(self.owners, self.owners[~mask])

    def cut(self, limit: int) -> Iterator[Chunk]:
        """Chunks of up to `limit` bytes. A value that fits in one is never cut, so a tier that
        publishes a batch at once never mixes it with a rival save's."""
        ends, first = np.cumsum(self.room_sizes), 0
        while first < len(self):
            reach = (int(ends[first - 1]) if first else 0) + limit
            stop = min(int(ends.searchsorted(reach, "right")), first + MAX_RECORDS)
            stop = boundary = max(stop, first + 1)
            while first < boundary < len(self) and self.owners[boundary - 1] == self.owners[stop]:
                boundary -= 1
            stop = boundary if boundary > first else stop
            yield self if stop - first == len(self) else self[first:stop]
            first = stop

    def pieces(self, values: Sequence[Any], region: Region, offsets: Integers) -> Pieces:
        """The payloads of these records, if they lie at these offsets."""
        own, starts = pick(values, self.owners), self.parts * PART_BYTES
        return Pieces(own, starts, region, offsets + HEADER_BYTES, self.sizes - HEADER_BYTES)

    def newest_first(self) -> list[str]:
        """The order for marking as used. The first key is the newest, so a prefix loses its tail
        first. A value's first part is its oldest, so `contains` turns false when it loses any."""
        return pick(self.names, np.lexsort((-self.parts, self.owners)))


def pick(items: Sequence[T], places: Integers) -> list[T]:
    return list(map(items.__getitem__, places.tolist()))


def mask_of(flags: Sequence[object]) -> Mask:
    return np.frombuffer(bytearray(map(bool, flags)), np.bool_)


def windows(places: range) -> Iterator[range]:
    """Runs of values to plan at once. The first is short, so that the first copy starts soon."""
    start, length = 0, _FIRST_WINDOW
    while start < len(places):
        yield places[start : start + length]
        start, length = start + length, min(2 * length, MAX_RECORDS)
