"""The fields of a record's header. It needs no torch, so a listing of a store starts quickly.

See docs/formats.md.
"""

import struct
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from xferkit.errors import XferkitError
from xferkit.staging.sections import TABLE_BYTES
from xferkit.store.tag import TAG_BYTES

# The format versions. A record is written in the first that can hold it.
PLAIN, PACKED = 1, 2
HEADER_BYTES = 4096
KEY_BYTES = 2048

MAGIC = b"XFERKIT\0"
SEAL = struct.Struct("<8sQ")  # Magic, and the checksum of the rest of the header.
KIND = struct.Struct("<32sQ32Q")  # Dtype, number of dimensions, shape.
# Version, part, payload checksum, save id, name, kind, key length, key. The tag takes the rest.
BEFORE_TAG = struct.Struct(f"<IIQQ32s{KIND.size}sQ{KEY_BYTES}s")
_BODY = struct.Struct(f"{BEFORE_TAG.format}{TAG_BYTES}s")


class BadRecord(XferkitError):
    """The bytes under a name are not the record that belongs there."""


class NewerRecord(BadRecord):
    """A sound header of a later format version. Not ours to read, and not ours to delete."""


def read_fields(record: bytes | memoryview, name: str) -> tuple[Any, ...]:
    """The version, part, checksum, save id, kind, key and tag of a sound header of this name."""
    if len(record) < HEADER_BYTES:
        raise BadRecord("it is shorter than a header")
    magic, seal = SEAL.unpack_from(record)
    if magic != MAGIC or seal != checksum(record[SEAL.size : HEADER_BYTES]):
        raise BadRecord("its header is damaged")
    version, *numbers, own_name, kind, key_length, key, tag = _BODY.unpack_from(record, SEAL.size)
    if version not in (PLAIN, PACKED):
        raise NewerRecord(f"it has format version {version}, and this xferkit reads up to {PACKED}")
    if own_name.hex() != name:
        raise BadRecord("it belongs under another name")
    if version == PACKED:
        key = key[:-TABLE_BYTES]
    return version, *numbers, kind, key[:key_length], tag
