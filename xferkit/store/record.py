"""The record format: a 4 KiB header, then up to 4 MiB of one value. See docs/formats.md."""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest as checksum

from xferkit.errors import XferkitError
from xferkit.staging.values import DTYPES, MAX_DIMENSIONS, MAX_VALUE_BYTES, Blocks, dtype_name
from xferkit.store.tag import TAG_BYTES, Tag

VERSION = 1
HEADER_BYTES = 4096
PART_BYTES = 4 << 20
MAX_RECORD_BYTES = HEADER_BYTES + PART_BYTES

_MAGIC = b"XFERKIT\0"
_SEAL = struct.Struct("<8sQ")  # Magic, and the checksum of the rest of the header.
_KIND = struct.Struct(f"<32sQ{MAX_DIMENSIONS}Q")  # Dtype, number of dimensions, shape.
_KEY_BYTES = 2048
# Version, part, payload checksum, save id, name, kind, key length, key, tag, zeros to the end.
_BEFORE_TAG = struct.Struct(f"<IIQQ32s{_KIND.size}sQ{_KEY_BYTES}s")
_BODY = struct.Struct(f"{_BEFORE_TAG.format}{TAG_BYTES}s")
_FRONT = struct.Struct(f"<8sQIIQQ32s{_KIND.size}s")  # The seal and the fields before the key.


class BadRecord(XferkitError):
    """The bytes under a name are not the record that belongs there."""


class NewerRecord(BadRecord):
    """A sound header of a later format version. Not ours to read, and not ours to delete."""


class StoredKind(NamedTuple):
    """The dtype and shape of a whole value."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    packed: bytes
    parts: int

    def part_bytes(self, part: int) -> int:
        return PART_BYTES if part + 1 < self.parts else self.nbytes - part * PART_BYTES


class Header(NamedTuple):
    kind: StoredKind
    part: int
    checksum: int
    # Random for each save, so that parts of two saves of one key are never put together.
    save_id: int
    # Cut to `_KEY_BYTES`, for people. The name identifies the record.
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
    packed = _KIND.pack(dtype_name(dtype).encode(), len(shape), *shape, *padding)
    nbytes = math.prod(shape) * dtype.itemsize
    return StoredKind(dtype, tuple(shape), nbytes, packed, count_parts(nbytes))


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


def write_headers(
    memory: memoryview,
    save_id: int,
    rows: Iterable[tuple[int, str, str, StoredKind, int, int]],
    tag: bytes = b"",
) -> None:
    """Each row is a record's offset, name, key, kind, part number and payload checksum."""
    header = bytearray(bytes(_SEAL.size + _BEFORE_TAG.size) + tag).ljust(HEADER_BYTES, b"\0")
    body, from_hex = memoryview(header)[_SEAL.size :], bytes.fromhex
    fill, seal = _BEFORE_TAG.pack_into, _SEAL.pack_into
    for offset, name, text, kind, part, payload_sum in rows:
        key = text.encode("utf-8", "surrogatepass")
        digest = from_hex(name)
        fill(body, 0, VERSION, part, payload_sum, save_id, digest, kind.packed, len(key), key)
        seal(header, 0, _MAGIC, checksum(body))
        memory[offset : offset + HEADER_BYTES] = header


def read_expected(
    memory: memoryview, rows: Iterable[tuple[int, int, str, StoredKind, int]]
) -> tuple[list[int], list[int]] | None:
    """The checksums and save ids of records, if each has the sound header that it is expected to.
    A row is an offset, size, name, kind and part. It takes half the time of `read_header`."""
    checksums, save_ids, unpack = [], [], _FRONT.unpack_from
    for at, size, name, kind, expected_part in rows:
        if size != HEADER_BYTES + min(kind.nbytes - expected_part * PART_BYTES, PART_BYTES):
            return None
        magic, seal, version, part, payload_checksum, save_id, digest, packed = unpack(memory, at)
        if not (
            packed == kind.packed
            and part == expected_part
            and version == VERSION
            and magic == _MAGIC
            and digest.hex() == name
            and seal == checksum(memory[at + 16 : at + HEADER_BYTES])
        ):
            return None
        checksums.append(payload_checksum)
        save_ids.append(save_id)
    return checksums, save_ids


def read_header(record: bytes | memoryview, name: str, size: int) -> Header:
    """Checks all but the payload of a record of `size` bytes, of which `record` is the start."""
    _, part, payload_checksum, save_id, _, packed, key_length, key, _ = _fields(record[:size], name)
    kind = _unpack_kind(packed)
    if part >= kind.parts or size != HEADER_BYTES + kind.part_bytes(part):
        raise BadRecord("its length differs from what its header says")
    return Header(kind, part, payload_checksum, save_id, key[:key_length])


def read_key_and_tag(record: bytes, name: str) -> tuple[bytes, Tag | None]:
    """`record` need only be the header."""
    *_, key_length, key, tag = _fields(record, name)
    return key[:key_length], Tag.unpack(tag)


def verify(record: bytes | memoryview, name: str) -> Header:
    """Checks a whole record."""
    header = read_header(record, name, len(record))
    if checksum(memoryview(record)[HEADER_BYTES:]) != header.checksum:
        raise BadRecord("its payload is damaged")
    return header


def _fields(record: bytes | memoryview, name: str) -> tuple[Any, ...]:
    """Those of a sound header of this format version and this name."""
    if len(record) < HEADER_BYTES:
        raise BadRecord("it is shorter than a header")
    magic, seal = _SEAL.unpack_from(record)
    if magic != _MAGIC or seal != checksum(record[_SEAL.size : HEADER_BYTES]):
        raise BadRecord("its header is damaged")
    version, _, _, _, digest, *_ = fields = _BODY.unpack_from(record, _SEAL.size)
    if version != VERSION:
        raise NewerRecord(f"it has format version {version}, and this xferkit reads {VERSION}")
    if digest.hex() != name:
        raise BadRecord("it belongs under another name")
    return fields


@functools.lru_cache(maxsize=1024)
def _unpack_kind(packed: bytes) -> StoredKind:
    text, dimensions, *sizes = _KIND.unpack(packed)
    dtype = DTYPES.get(text.rstrip(b"\0").decode("latin-1"))
    if dtype is None:
        raise NewerRecord("its dtype is unknown to this torch")
    shape = tuple(sizes[:dimensions])
    reach = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if dimensions > MAX_DIMENSIONS or reach > MAX_VALUE_BYTES:
        raise BadRecord("its shape is past the limits")
    return kind_of(dtype, shape)
