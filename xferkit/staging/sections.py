"""How packed bytes are laid out. See docs/packing.md.

A piece of up to 4 MiB is cut into *sections* of 256 KiB. Each is packed and checksummed by itself,
so the first layers of a record can be checked and used while its last are still on the link. The
packed sections lie one after another, and the length of each is a multiple of 256.
"""

import operator
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from xferkit.staging.regions import aligned, checksum

SECTION_BYTES = 256 << 10
MAX_SECTIONS = 16
MAX_PIECE_BYTES = MAX_SECTIONS * SECTION_BYTES

_TABLE = struct.Struct(f"<{MAX_SECTIONS}I{MAX_SECTIONS}Q")
_ENDS = struct.Struct(f"<{MAX_SECTIONS}I")
TABLE_BYTES = _TABLE.size


class Sections(bytes):
    """The table of one packed piece, as records and pushes carry it.

    It has 16 ends of 4 bytes, counted from the start of the packed bytes, and then 16 checksums of
    8 bytes. A piece with fewer sections repeats its last end, with checksums of 0.
    """

    __slots__ = ()

    @classmethod
    def of(cls, packed: Sequence[bytes | memoryview]) -> "Sections":
        unused = [0] * (MAX_SECTIONS - len(packed))
        ends = accumulate([*map(len, packed), *unused])
        return cls(_TABLE.pack(*ends, *map(checksum, packed), *unused))

    @property
    def nbytes(self) -> int:
        """Of all packed sections."""
        return int.from_bytes(self[_ENDS.size - 4 : _ENDS.size], "little")

    def padded(self) -> "Sections":
        """With the last section longer, so that all of them fill whole pages of memory or disk."""
        ends = _ENDS.unpack_from(self)
        last = ends.index(ends[-1])
        padded = aligned(ends[last]).to_bytes(4, "little") * (MAX_SECTIONS - last)
        return Sections(self[: 4 * last] + padded + self[_ENDS.size :])

    def fits(self, nbytes: int) -> bool:
        """Whether it can be the table of a piece that had `nbytes` before packing. Ask this of
        every table from a disk or a peer, before any other use."""
        return len(self) == TABLE_BYTES and packed_lengths([self], nbytes) is not None

    def cut(self, packed: memoryview) -> Iterator[memoryview]:
        spans = pairwise((0, *_ENDS.unpack_from(self)))
        return (packed[start:end] for start, end in spans if start < end)

    def matches(self, packed: memoryview) -> bool:
        """Whether these are the packed bytes that it was made for."""
        return len(packed) == self.nbytes and Sections.of(list(self.cut(packed))) == self


def packed_lengths(tables: Sequence[bytes], nbytes: int) -> list[int] | None:
    """The `nbytes` of each table, if all of them fit pieces of this length. It works by column,
    since a load has to read hundreds before its first layer can start."""
    if not 0 < nbytes <= MAX_PIECE_BYTES:
        return None
    joined, count = b"".join(tables), -(-nbytes // SECTION_BYTES)
    words, starts = memoryview(joined).cast("I"), [0] * len(tables)
    for section in range(MAX_SECTIONS):
        ends = words[section :: TABLE_BYTES // 4].tolist()
        in_order = all(map(operator.lt, starts, ends)) if section < count else starts == ends
        # The lowest byte of a multiple of 256 is 0.
        if not in_order or joined[4 * section :: TABLE_BYTES].count(0) < len(tables):
            return None
        starts = ends
    return starts if max(starts) < nbytes else None


# What a piece's stored bytes are checked against: their checksum, or their table if it is packed.
Digest = int | Sections
