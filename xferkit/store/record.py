"""The record format: a 4 KiB header, then up to 4 MiB of one value. See docs/formats.md."""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

import torch
from xxhash import xxh3_64_intdigest as checksum

from xferkit.errors import XferkitError
from xferkit.regions import Slot
from xferkit.values import DTYPES, MAX_DIMENSIONS, Blocks, Value, dtype_name

VERSION = 1
HEADER_BYTES = 4096
PART_BYTES = 4 << 20
MAX_RECORD_BYTES = HEADER_BYTES + PART_BYTES
MAX_VALUE_BYTES = 1 << 40

_MAGIC = b"XFERKIT\0"
_SEAL = struct.Struct("<8sQ")  # Magic, and the checksum of the rest of the header.
_KIND = struct.Struct(f"<32sQ{MAX_DIMENSIONS}Q")  # Dtype, number of dimensions, shape.
_KEY_BYTES = 2048
# Version, part, payload checksum, save id, name, kind, key length, key, zeros to the end.
_FIELDS = f"<IIQQ32s{_KIND.size}sQ{_KEY_BYTES}s"
_BODY = struct.Struct(f"{_FIELDS}{HEADER_BYTES - _SEAL.size - struct.calcsize(_FIELDS)}x")
_FRONT = struct.Struct(f"<8sQIIQQ32s{_KIND.size}s")  # The seal and the fields before the key.


class BadRecord(XferkitError):
    """The bytes under a name are not the record that belongs there."""


class NewerRecord(BadRecord):
    """A sound header of a later format version. Not ours to read, and not ours to delete."""


class Kind(NamedTuple):
    """The dtype and shape of a whole value."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    packed: bytes
    parts: int

    def part_bytes(self, part: int) -> int:
        return PART_BYTES if part + 1 < self.parts else self.nbytes - part * PART_BYTES


class Header(NamedTuple):
    kind: Kind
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


@functools.lru_cache(maxsize=1024)
def kind_of(dtype: torch.dtype, shape: tuple[int, ...]) -> Kind:
    padding = [0] * (MAX_DIMENSIONS - len(shape))
    packed = _KIND.pack(dtype_name(dtype).encode(), len(shape), *shape, *padding)
    nbytes = math.prod(shape) * dtype.itemsize
    return Kind(dtype, tuple(shape), nbytes, packed, max(-(-nbytes // PART_BYTES), 1))


class Kinds:
    """`kind_of` for the values of one job, most of which are blocks of the same kind."""

    def __init__(self) -> None:
        self._cache: object = None
        self._count = -1
        self._kind = kind_of(torch.uint8, ())

    def of(self, value: Value) -> Kind:
        if not isinstance(value, Blocks):
            return kind_of(value.dtype, value.shape)
        if value.cache is not self._cache or len(value.ids) != self._count:
            self._cache, self._count = value.cache, len(value.ids)
            self._kind = kind_of(value.dtype, value.shape)
        return self._kind


def write_header(record: memoryview, name: str, header: tuple[Kind, int, int, int, bytes]) -> None:
    """`header` has the fields of a `Header`."""
    kind, part, payload_checksum, save_id, key = header
    body = _BODY.pack(
        VERSION, part, payload_checksum, save_id, bytes.fromhex(name), kind.packed, len(key), key
    )
    record[_SEAL.size : HEADER_BYTES] = body
    _SEAL.pack_into(record, 0, _MAGIC, checksum(body))


def read_expected(
    records: Sequence[Slot], names: Sequence[str], kinds: Iterable[Kind], parts: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]] | None:
    """The checksums and save ids of records of the right lengths in one region, if each has the
    sound header of that part of that kind. It takes half as long as `read_header` for each."""
    view, count = records[0].region.view, len(records)
    offsets = [record.offset for record in records]
    sealed = [checksum(view[at + 16 : at + HEADER_BYTES]) for at in offsets]
    fronts = zip(*[_FRONT.unpack_from(view, at) for at in offsets], strict=True)
    magics, seals, versions, numbers, checksums, save_ids, digests, packed = map(list, fronts)
    sound = (
        magics.count(_MAGIC) == versions.count(VERSION) == count
        and (seals, numbers, packed) == (sealed, list(parts), [kind.packed for kind in kinds])
        and b"".join(digests).hex() == "".join(names)
    )
    return (checksums, save_ids) if sound else None


def read_header(record: bytes | memoryview, name: str, size: int) -> Header:
    """Checks all but the payload of a record of `size` bytes, of which `record` is the start."""
    if size < HEADER_BYTES or len(record) < HEADER_BYTES:
        raise BadRecord("it is shorter than a header")
    magic, seal = _SEAL.unpack_from(record)
    if magic != _MAGIC or seal != checksum(record[_SEAL.size : HEADER_BYTES]):
        raise BadRecord("its header is damaged")
    version, part, payload_checksum, save_id, digest, packed, key_length, key = _BODY.unpack_from(
        record, _SEAL.size
    )
    if version != VERSION:
        raise NewerRecord(f"it has format version {version}, and this xferkit reads {VERSION}")
    if digest.hex() != name:
        raise BadRecord("it belongs under another name")
    kind = _unpack_kind(packed)
    if part >= kind.parts or size != HEADER_BYTES + kind.part_bytes(part):
        raise BadRecord("its length differs from what its header says")
    return Header(kind, part, payload_checksum, save_id, key[:key_length])


def verify(record: bytes | memoryview, name: str) -> Header:
    """Checks a whole record."""
    header = read_header(record, name, len(record))
    if checksum(memoryview(record)[HEADER_BYTES:]) != header.checksum:
        raise BadRecord("its payload is damaged")
    return header


@functools.lru_cache(maxsize=1024)
def _unpack_kind(packed: bytes) -> Kind:
    text, dimensions, *sizes = _KIND.unpack(packed)
    dtype = DTYPES.get(text.rstrip(b"\0").decode("latin-1"))
    if dtype is None:
        raise NewerRecord("its dtype is unknown to this torch")
    shape = tuple(sizes[:dimensions])
    reach = math.prod(max(size, 1) for size in shape) * dtype.itemsize
    if dimensions > MAX_DIMENSIONS or reach > MAX_VALUE_BYTES:
        raise BadRecord("its shape is past the limits")
    return kind_of(dtype, shape)
