"""Any bytes are refused with `TransferError` or unpack to something, and any values come back.

An input is a dtype, a number of KiB, a number of repeats, and the bytes of a packed section.
"""

import contextlib

import torch

from tests.staging.samples import PACKED_DTYPES, kv_like
from xferkit.errors import TransferError
from xferkit.staging import packed
from xferkit.staging.sections import Sections

_GUARD = b"\xa5" * 64


def _seed(kind, kib):
    dtype = PACKED_DTYPES[kind]
    values = kv_like((kib * 1024 // dtype.itemsize,), dtype).view(torch.uint8)
    return bytes([kind, kib - 1, 0]) + packed.pack(values.numpy().data, dtype)[0]


SEEDS = [_seed(kind, kib) for kind in range(3) for kib in (1, 3)]
SEEDS += [bytes([0, 17, 63]) + bytes(range(256)), bytes([2, 255, 255]) + b"\xff" * 1024]
WORDS = [b"\x00\x0f\x00\x00", b"\xff\xff", b"\x00\x80", b"\x80\x7f", bytes(8), b"\xff" * 8]


def _unpack(sections, dtype, nbytes):
    target = bytearray(_GUARD + bytes(nbytes) + _GUARD)
    into = memoryview(target)[len(_GUARD) : -len(_GUARD)]
    packed.unpack(memoryview(b"".join(sections)), Sections.of(sections), dtype, into)
    assert target.startswith(_GUARD) and target.endswith(_GUARD)
    return into


def check(data):
    if len(data) < 4:
        return
    dtype, nbytes = PACKED_DTYPES[data[0] % 3], (data[1] + 1) * 1024
    section = data[3:] * (data[2] + 1)
    for one in (section, section + bytes(-len(section) % 256)):
        with contextlib.suppress(TransferError):
            _unpack([one], dtype, nbytes)

    values = section[:nbytes]
    values += bytes(-len(values) % 1024)
    assert _unpack(packed.pack(memoryview(values), dtype), dtype, len(values)) == values
