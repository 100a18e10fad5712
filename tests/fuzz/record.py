"""A record is refused with `BadRecord`, or is within the limits and means one thing.

No mutator finds a checksum, so an input is the start of a header and a payload, and is sealed here.
"""

import contextlib
import math
import struct

import torch

from xferkit.memory import DTYPES, MAX_DIMENSIONS, checksum
from xferkit.store import record

# Offsets in a header, from docs/formats.md.
_BODY, _PAYLOAD_CHECKSUM, _NAME, _KEY = 16, 24, 40, 376
_GIVEN = _KEY + 16 - _BODY


def _seed(dtype, shape, part=0):
    kind = record.kind_of(dtype, shape)
    data = bytearray(record.HEADER_BYTES)
    header = record.Header(kind, part, 0, 7, b"kv/model/0")
    record.write_header(memoryview(data), record.name_of(header.key, part), header)
    return bytes(data[_BODY : _BODY + _GIVEN]) + bytes(kind.part_bytes(part))


SEEDS = [
    _seed(torch.float16, (2, 3)),
    _seed(torch.bool, ()),
    _seed(torch.complex128, (0, 1 << 30)),
    _seed(torch.uint8, (record.PART_BYTES + 5,), part=1),
    _seed(torch.int64, (1,) * MAX_DIMENSIONS),
]
WORDS = [name.encode() + b"\0" for name in DTYPES] + [
    struct.pack("<Q", n) for n in (0, 1, 32, 33, 2048, 2049, 1 << 22, 1 << 40, 1 << 63, 2**64 - 1)
]


def check(data):
    with contextlib.suppress(record.BadRecord):
        record.verify(data, "0" * 64)
        raise AssertionError("an unsealed record was accepted")

    payload = data[_GIVEN:]
    whole = bytearray((b"XFERKIT\0" + bytes(8) + data[:_GIVEN]).ljust(record.HEADER_BYTES, b"\0"))
    struct.pack_into("<Q", whole, _PAYLOAD_CHECKSUM, checksum(payload))
    struct.pack_into("<Q", whole, 8, checksum(whole[_BODY:]))
    name = whole[_NAME : _NAME + 32].hex()
    whole += payload
    try:
        header = record.verify(whole, name)
    except record.BadRecord:
        return

    kind = header.kind
    assert kind.nbytes == math.prod(kind.shape) * kind.dtype.itemsize <= record.MAX_VALUE_BYTES
    assert len(payload) == min(record.PART_BYTES, kind.nbytes - header.part * record.PART_BYTES)
    assert torch.empty(kind.shape, dtype=kind.dtype, device="meta").nbytes == kind.nbytes
    again = bytearray(whole)
    record.write_header(memoryview(again), name, header)
    assert record.verify(again, name) == header

    whole[header.save_id % len(whole)] ^= 1 << header.save_id % 8
    with contextlib.suppress(record.BadRecord):
        record.verify(whole, name)
        raise AssertionError("a flipped bit went unnoticed")
