"""Records by column, and how a job's values are cut into chunks of them.

The columns are lists. A chunk mostly has a few dozen records, and at that size numpy's fixed costs
are larger than its gains. numpy also gives up the GIL, which takes 5 ms to win back.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import attrs

from xferkit.staging.regions import Region, Slot, aligned
from xferkit.staging.values import Pieces, splits_among
from xferkit.store.record import HEADER_BYTES, PART_BYTES, StoredKind, names_of, part_sizes

T = TypeVar("T")

MAX_RECORDS = 480
_FIRST_WINDOW = 16
_NOWHERE = Region(bytearray(1))


@attrs.define(eq=False, repr=False, slots=False)
class Chunk:
    """Record `i` is part `parts[i]` of the value of `keys[owners[i]]`, and has `sizes[i]` bytes.
    Once it has room, it lies in `slots[i]`. Until it has been measured or found, its size is the
    most that it can have."""

    keys: Sequence[str]
    owners: list[int]
    parts: list[int]
    sizes: list[int]
    _names: list[str] | None = None
    slots: Sequence[Slot] = ()

    @classmethod
    def of(cls, keys: Sequence[str], owners: Sequence[int], nbytes: Sequence[int]) -> Chunk:
        """Every record of values of these sizes, value after value."""
        if max(nbytes, default=0) <= PART_BYTES:
            return cls(keys, list(owners), [0] * len(owners), [n + HEADER_BYTES for n in nbytes])
        chunk = cls(keys, [], [], [])
        for owner, size in zip(owners, nbytes, strict=True):
            full, rest = divmod(max(size, 1) - 1, PART_BYTES)
            chunk.owners += [owner] * (full + 1)
            chunk.parts += range(full + 1)
            chunk.sizes += [HEADER_BYTES + PART_BYTES] * full + [HEADER_BYTES + min(rest + 1, size)]
        return chunk

    @classmethod
    def of_kinds(
        cls, keys: Sequence[str], owners: Sequence[int], kinds: Sequence[StoredKind]
    ) -> Chunk:
        return cls.of(keys, owners, list(map(attrgetter("nbytes"), kinds)))

    @classmethod
    def join(cls, keys: Sequence[str], chunks: Sequence[Chunk]) -> Chunk:
        if len(chunks) == 1:
            return chunks[0]
        owners, parts, sizes, names = (
            list(chain.from_iterable(map(attrgetter(column), chunks)))
            for column in ("owners", "parts", "sizes", "names")
        )
        return cls(keys, owners, parts, sizes, names)

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, some: slice) -> Chunk:
        names = self._names and self._names[some]
        columns = self.owners[some], self.parts[some], self.sizes[some]
        return Chunk(self.keys, *columns, names, self.slots[some])

    @property
    def names(self) -> list[str]:
        """Worked out when first needed, so that the first chunk waits for no other's."""
        if self._names is None:
            self._names = names_of(pick(self.keys, self.owners), self.parts)
        return self._names

    @functools.cached_property
    def ends(self) -> list[int]:
        """Where each record's room ends, if they lie side by side."""
        room = {size: aligned(size) for size in set(self.sizes)}
        return list(accumulate(map(room.__getitem__, self.sizes)))

    @property
    def nbytes(self) -> int:
        return self.ends[-1] if self.owners else 0

    def where(self, keep: Sequence[object]) -> Chunk:
        if all(keep):
            return self
        columns = (self.owners, self.parts, self.sizes, self._names or (), self.slots)
        owners, parts, sizes, names, slots = (list[Any](compress(one, keep)) for one in columns)
        return Chunk(self.keys, owners, parts, sizes, names or None, slots)

    def without(self, some: Chunk) -> Chunk:
        """`some` are records of this chunk."""
        if len(some) in (0, len(self)):
            return self[:0] if len(some) else self
        gone = set(some.names)
        return self.where([name not in gone for name in self.names])

    def of_values(self, owners: Iterable[int], *, wanted: bool = True) -> Chunk:
        """The records of these values, or those of all the others."""
        chosen = set(owners)
        return self.where([(owner in chosen) == wanted for owner in self.owners])

    def whole_values(self, some: Chunk) -> Chunk:
        """Those of `some` whose value has no other record in this chunk."""
        if len(some) == len(self) or not any(self.parts):
            return some
        return some.of_values(self.without(some).owners, wanted=False)

    def placed(self, slots: Sequence[Any]) -> Chunk:
        """The records that have a slot and not None, each of its slot's size."""
        self._names = self.names  # Worked out once, for both chunks.
        kept = self.where(slots)
        slots = slots if kept is self else list(filter(None, slots))
        sizes = list(map(itemgetter(2), slots))
        return Chunk(self.keys, kept.owners, kept.parts, sizes, kept.names, slots)

    def cut(self, limit: int) -> Iterator[Chunk]:
        """Chunks of up to `limit` bytes. A value that fits in one is never cut, so a tier that
        publishes a batch at once never mixes it with a rival save's."""
        ends, first = self.ends, 0
        while first < len(self):
            reach = (ends[first - 1] if first else 0) + limit
            stop = min(bisect.bisect_right(ends, reach), first + MAX_RECORDS)
            stop = boundary = max(stop, first + 1)
            while first < boundary < len(self) and self.owners[boundary - 1] == self.owners[stop]:
                boundary -= 1
            stop = boundary if boundary > first else stop
            yield self if stop - first == len(self) else self[first:stop]
            first = stop

    def offsets(self) -> list[int]:
        return list(map(itemgetter(1), self.slots))

    def pieces(self, values: Sequence[Any], kinds: Sequence[StoredKind]) -> Pieces:
        """The payloads of these records, in their slots. `values` and `kinds` are by key."""
        starts = [part * PART_BYTES for part in self.parts]
        sizes = part_sizes(pick(kinds, self.owners), self.parts)
        if not self.slots:  # They are only to be measured.
            return Pieces(pick(values, self.owners), starts, _NOWHERE, [0] * len(self), sizes)
        splits = {
            place: slot.cut(HEADER_BYTES, slot.nbytes - HEADER_BYTES)
            for place, slot in splits_among(self.slots).items()
        }
        offsets = [slot[1] + HEADER_BYTES for slot in self.slots]
        return Pieces(
            pick(values, self.owners), starts, self.slots[0].region, offsets, sizes, splits
        )

    def newest_first(self) -> list[str]:
        """The order for marking as used. The first key is the newest, so a prefix loses its tail
        first. A value's first part is its oldest, so `contains` turns false when it loses any."""
        ranks = self.owners
        if any(self.parts):
            ranks = [(owner << 20) - part for owner, part in zip(ranks, self.parts, strict=True)]
        return pick(self.names, sorted(range(len(ranks)), key=ranks.__getitem__))


def pick(items: Sequence[T], places: Iterable[int]) -> list[T]:
    return [items[place] for place in places]


def windows(places: range, *, short_first: bool) -> Iterator[range]:
    """Runs of values to plan at once. A short first run lets its copy start sooner."""
    start, length = 0, _FIRST_WINDOW if short_first else MAX_RECORDS
    while start < len(places):
        yield places[start : start + length]
        start, length = start + length, min(4 * length, MAX_RECORDS)
