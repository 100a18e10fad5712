"""A record is refused with `BadRecord`, or is within the limits and means one thing.

No mutator finds a checksum, so an input is the start of a header and a payload, and is sealed here.
"""

import contextlib
import math
import struct

import torch

from xferkit.staging.regions import Region, checksum
from xferkit.staging.values import DTYPES, MAX_DIMENSIONS
from xferkit.store import record

# Offsets in a header, from docs/formats.md.
_BODY, _PAYLOAD_CHECKSUM, _NAME, _KEY = 16, 24, 40, 376
_GIVEN = _KEY + 16 - _BODY
_REGION = Region.allocate(record.HEADER_BYTES)


def _seed(kind, part):
    data = bytearray(record.HEADER_BYTES)
    row = (0, record.name_of(b"kv/model/0", part), "kv/model/0", kind, part, 0)
    record.write_headers(memoryview(data), 7, [row])
    return bytes(data[_BODY : _BODY + _GIVEN]) + bytes(kind.part_bytes(part))


_EXPECTED = [
    (record.kind_of(torch.float16, (2, 3)), 0),
    (record.kind_of(torch.bool, ()), 0),
    (record.kind_of(torch.complex128, (0, 1 << 30)), 0),
    (record.kind_of(torch.uint8, (record.PART_BYTES + 5,)), 1),
    (record.kind_of(torch.int64, (1,) * MAX_DIMENSIONS), 0),
]
SEEDS = [_seed(*one) for one in _EXPECTED]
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
    _compare_readers(whole, name)
    try:
        header = record.verify(whole, name)
    except record.BadRecord:
        return

    kind = header.kind
    assert kind.nbytes == math.prod(kind.shape) * kind.dtype.itemsize <= record.MAX_VALUE_BYTES
    assert len(payload) == min(record.PART_BYTES, kind.nbytes - header.part * record.PART_BYTES)
    assert torch.empty(kind.shape, dtype=kind.dtype, device="meta").nbytes == kind.nbytes
    again = bytearray(whole)
    row = (0, name, "key", kind, header.part, header.digest)
    record.write_headers(memoryview(again), header.save_id, [row])
    assert record.verify(again, name) == header._replace(key=b"key")

    whole[header.save_id % len(whole)] ^= 1 << header.save_id % 8
    _compare_readers(whole, name)
    with contextlib.suppress(record.BadRecord):
        record.verify(whole, name)
        raise AssertionError("a flipped bit went unnoticed")


def _compare_readers(whole, name):
    """A load that knows what to expect has a faster reader. It must accept nothing more."""
    slot = _REGION.slot(0, record.HEADER_BYTES)
    slot.view[:] = whole[: record.HEADER_BYTES]
    for kind, part in _EXPECTED:
        row = (0, record.HEADER_BYTES + kind.part_bytes(part), name, kind, part)
        if found := record.read_expected(slot.view, *zip(row)):
            header = record.read_header(whole, name, record.HEADER_BYTES + kind.part_bytes(part))
            assert (header.kind, header.part) == (kind, part)
            assert found == ([header.digest], (header.save_id,))
