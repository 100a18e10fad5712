"""The record format: a 4 KiB header, then up to 4 MiB of one value, as it is or packed.

See docs/formats.md.
"""

import functools
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest as checksum

from xferkit.staging.sections import MAX_PIECE_BYTES, TABLE_BYTES, Digest, Sections, packed_lengths
from xferkit.staging.values import DTYPES, MAX_DIMENSIONS, MAX_VALUE_BYTES, Blocks, dtype_name
from xferkit.store.header import BEFORE_TAG, KEY_BYTES, KIND, SEAL, read_fields
from xferkit.store.header import HEADER_BYTES as HEADER_BYTES
from xferkit.store.header import MAGIC as _MAGIC
from xferkit.store.header import PACKED as PACKED
from xferkit.store.header import PLAIN as PLAIN
from xferkit.store.header import BadRecord as BadRecord
from xferkit.store.header import NewerRecord as NewerRecord

PART_BYTES = MAX_PIECE_BYTES
MAX_RECORD_BYTES = HEADER_BYTES + PART_BYTES

# A packed record's table of sections takes the end of the room for the key.
_TABLE_END = SEAL.size + BEFORE_TAG.size
_TABLE_AT = _TABLE_END - TABLE_BYTES
# The seal, the fields before the key, and that table.
_FRONT = struct.Struct(f"<8sQIIQQ32s{KIND.size}s{8 + KEY_BYTES - TABLE_BYTES}x{TABLE_BYTES}s")


class StoredKind(NamedTuple):
    """The dtype and shape of a whole value."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    encoded: bytes
    parts: int

    def part_bytes(self, part: int) -> int:
        return PART_BYTES if part + 1 < self.parts else self.nbytes - part * PART_BYTES


class Header(NamedTuple):
    kind: StoredKind
    part: int
    digest: Digest
    # Random for each save, so that parts of two saves of one key are never put together.
    save_id: int
    # Cut to `KEY_BYTES`, for people. The name identifies the record.
    key: bytes


def encode_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")


def name_of(key: bytes, part: int = 0) -> str:
    return sha256(part.to_bytes(4, "little") + key).hexdigest()


def names_of(keys: Iterable[str], parts: Iterable[int]) -> list[str]:
    """As `name_of` for many, with no Python call for each."""
    return [
        sha256(part.to_bytes(4, "little") + key.encode("utf-8", "surrogatepass")).hexdigest()
        for key, part in zip(keys, parts, strict=True)
    ]


def count_parts(nbytes: int) -> int:
    return max(-(-nbytes // PART_BYTES), 1)


@functools.lru_cache(maxsize=1024)
def kind_of(dtype: torch.dtype, shape: tuple[int, ...]) -> StoredKind:
    padding = [0] * (MAX_DIMENSIONS - len(shape))
    encoded = KIND.pack(dtype_name(dtype).encode(), len(shape), *shape, *padding)
    nbytes = math.prod(shape) * dtype.itemsize
    return StoredKind(dtype, tuple(shape), nbytes, encoded, count_parts(nbytes))


# Stands for the kind of a value that has not been seen yet.
UNKNOWN = StoredKind(torch.uint8, (), PART_BYTES, b"", 1)


def kinds_of(values: Sequence[Any]) -> list[StoredKind]:
    """`kind_of` each value. An engine's are many blocks of one cache, and share one answer."""
    first = values[0]
    if set(map(type, values)) == {Blocks}:
        caches, counts = map(attrgetter("cache"), values), map(len, map(attrgetter("ids"), values))
        if len(set(caches)) == len(set(counts)) == 1:
            return [kind_of(first.dtype, first.shape)] * len(values)
    return [kind_of(value.dtype, value.shape) for value in values]


def part_sizes(kinds: Sequence[StoredKind], parts: Sequence[int]) -> list[int]:
    """How many bytes of its value each record holds."""
    if kinds.count(kinds[0]) == parts.count(parts[0]) == len(parts):
        return [kinds[0].part_bytes(parts[0])] * len(parts)
    return list(map(StoredKind.part_bytes, kinds, parts))


def write_headers(
    memory: memoryview,
    save_id: int,
    rows: Iterable[tuple[int, str, str, StoredKind, int, Digest]],
    tag: bytes = b"",
) -> None:
    """Each row is a record's offset, name, key, kind, part number and its payload's digest."""
    header = bytearray(bytes(SEAL.size + BEFORE_TAG.size) + tag).ljust(HEADER_BYTES, b"\0")
    body, from_hex = memoryview(header)[SEAL.size :], bytes.fromhex
    fill, seal = BEFORE_TAG.pack_into, SEAL.pack_into
    for offset, name, text, kind, part, digest in rows:
        key = text.encode("utf-8", "surrogatepass")
        fields = save_id, from_hex(name), kind.encoded, len(key), key
        if isinstance(digest, Sections):
            fill(body, 0, PACKED, part, 0, *fields)
            header[_TABLE_AT:_TABLE_END] = digest
        else:
            fill(body, 0, PLAIN, part, digest, *fields)
        seal(header, 0, _MAGIC, checksum(body))
        memory[offset : offset + HEADER_BYTES] = header


def read_expected(
    memory: memoryview,
    offsets: Sequence[int],
    sizes: Sequence[int],
    names: Sequence[str],
    kinds: Sequence[StoredKind],
    parts: Sequence[int],
) -> tuple[list[Digest], Sequence[int]] | None:
    """The digests and save ids of records, if each has the sound header that it is expected to.
    It works by column, and takes a fifth of the time of `read_header`."""
    if min(sizes) < HEADER_BYTES:
        return None
    fronts = map(_FRONT.unpack_from, itertools.repeat(memory), offsets)
    magics, seals, versions, own_parts, checksums, save_ids, own_names, own_kinds, tables = zip(
        *fronts, strict=True
    )
    if not (
        set(magics) == {_MAGIC}
        and set(versions) <= {PLAIN, PACKED}
        and own_parts == tuple(parts)
        and own_kinds == tuple(map(attrgetter("encoded"), kinds))
        and b"".join(own_names).hex() == "".join(names)
        and list(seals) == [checksum(memory[at + 16 : at + HEADER_BYTES]) for at in offsets]
    ):
        return None
    digests, lengths = list[Digest](checksums), part_sizes(kinds, parts)
    packed = defaultdict(list)  # The places of the packed records, by their length before packing.
    for place in itertools.compress(itertools.count(), map(PACKED.__eq__, versions)):
        packed[lengths[place]].append(place)
    for nbytes, places in packed.items():
        if not (found := packed_lengths([tables[place] for place in places], nbytes)):
            return None
        for place, length in zip(places, found, strict=True):
            digests[place], lengths[place] = Sections(tables[place]), length
    return (digests, save_ids) if [HEADER_BYTES + n for n in lengths] == list(sizes) else None


def read_header(record: bytes | memoryview, name: str, size: int) -> Header:
    """Checks all but the payload of a record of `size` bytes, of which `record` is the start."""
    version, part, digest, save_id, encoded, key, _ = read_fields(record[:size], name)
    kind = _decode_kind(encoded)
    nbytes = kind.part_bytes(part)
    if version == PACKED:
        digest = Sections(record[_TABLE_AT:_TABLE_END])
        if not digest.fits(nbytes):
            raise BadRecord("its table of sections is malformed")
        nbytes = digest.nbytes
    if part >= kind.parts or size != HEADER_BYTES + nbytes:
        raise BadRecord("its length differs from what its header says")
    return Header(kind, part, digest, save_id, key)


def verify(record: bytes | memoryview, name: str) -> Header:
    """Checks a whole record. It unpacks nothing, since the checksums are of the stored bytes."""
    header, payload = read_header(record, name, len(record)), memoryview(record)[HEADER_BYTES:]
    digest = header.digest
    if not (
        digest.matches(payload) if isinstance(digest, Sections) else digest == checksum(payload)
    ):
        raise BadRecord("its payload is damaged")
    return header


@functools.lru_cache(maxsize=1024)
def _decode_kind(encoded: bytes) -> StoredKind:
    text, dimensions, *sizes = KIND.unpack(encoded)
    dtype = DTYPES.get(text.rstrip(b"\0").decode("latin-1"))
    if dtype is None:
        raise NewerRecord("its dtype is unknown to this torch")
    shape = tuple(sizes[:dimensions])
    reach = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if dimensions > MAX_DIMENSIONS or reach > MAX_VALUE_BYTES:
        raise BadRecord("its shape is past the limits")
    return kind_of(dtype, shape)
