"""The reference codec of the packed format."""

import random
import struct

import pytest
import torch

from tests.staging.samples import PACKED_DTYPES, every_pattern, kv_like
from tests.support import pattern, raw
from xferkit import InputError, TransferError
from xferkit.staging import packed
from xferkit.staging.sections import SECTION_BYTES, Sections

BF16 = torch.bfloat16


def unpacked(sections, dtype, nbytes):
    back = bytearray([0xA5]) * nbytes
    packed.unpack(memoryview(b"".join(sections)), Sections.of(sections), dtype, memoryview(back))
    return back


def round_trip(values):
    data = raw(values)
    sections = packed.pack(memoryview(data), values.dtype)
    assert all(section and len(section) % 256 == 0 for section in sections)
    assert unpacked(sections, values.dtype, len(data)) == data
    return sections


@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_every_bit_pattern_comes_back(dtype):
    round_trip(every_pattern(dtype))


@pytest.mark.parametrize("dtype", [*PACKED_DTYPES, torch.uint8], ids=str)
@pytest.mark.parametrize("kib", [1, 2, 7, 16, 18, 255, 256, 257, 531])
def test_any_multiple_of_1024_bytes_comes_back(dtype, kib):
    shape = (kib * 1024 // dtype.itemsize,)
    for values in (kv_like(shape, dtype), pattern(shape, dtype), torch.zeros(shape, dtype=dtype)):
        assert len(round_trip(values)) == -(-kib * 1024 // SECTION_BYTES)


@pytest.mark.parametrize(
    ("dtype", "ratio"), [(BF16, 1.455), (torch.float16, 1.14), (torch.float8_e4m3fn, 1.15)], ids=str
)
def test_gaussian_values_shrink(dtype, ratio):
    values = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert values.nbytes / sum(map(len, round_trip(values))) > ratio


def read_as_documented(section, width, kept, rows):
    """One value at a time, by the text of docs/packing.md."""
    band_bytes = 1024 * (width - 1) + 128 * (kept + 1)
    streams = -(-rows // 32) * 224 + -(-rows // 4) * band_bytes
    values = [0] * (256 * rows)

    def number(at, size=4):
        return int.from_bytes(section[at : at + size], "little")

    for tile, lane in ((t, lane) for t in range(-(-rows // 32)) for lane in range(32)):
        head = tile * (224 + 8 * band_bytes)
        drops, top = number(head + 4 * lane), section[head + 192 + lane]
        start = behind = streams + 4 * number(head + 128 + 2 * lane, 2)
        sums = [0] + [number(start + 4 * i) for i in range(64)]
        words = [(sums[i + 1] - sums[i]) % 2**32 for i in range(64)]
        codes = iter("".join(f"{word:032b}"[::-1] for word in words).split("1"))
        for row, group in ((r, g) for r in range(min(32, rows - 32 * tile)) for g in range(2)):
            depths = [len(next(codes)) for _ in range(4)]
            if depths == [8, 0, 0, 0]:
                behind -= 4
                depths = section[behind : behind + 4]
            band = head + 224 + row // 4 * band_bytes
            for place, column in enumerate((0, 2, 1, 3) if width == 2 else range(4)):
                high = depths[place] << kept
                for plane, bit in enumerate([*range(kept), 7]):
                    byte = section[band + 1024 * (width - 1) + 128 * plane + 4 * lane + place]
                    high |= (byte >> 2 * (row % 4) + group & 1) << bit
                drop = drops >> 4 * (4 * (place // 2) + 2 * group + place % 2) & 15
                ceiling = 0x807F + 128 * top - drop * (32 << kept)
                first = 8 * lane + 4 * group
                if width == 2:
                    value = ceiling - 256 * high - section[band + row % 4 * 256 + first + place]
                else:
                    value = (ceiling >> 8) - high
                values[256 * (32 * tile + row) + first + column] = value
    return struct.pack(f"<{len(values)}{'BH'[width - 1]}", *values)


@pytest.mark.parametrize(
    ("dtype", "kept", "rows"),
    [(BF16, 0, 38), (torch.float16, 3, 34), (torch.uint8, 4, 36)],
    ids=str,
)
def test_the_bytes_are_those_of_the_documented_format(dtype, kept, rows):
    values = kv_like((rows, 256), dtype)
    values[3, 40:50] = 0
    (section,) = round_trip(values)
    assert read_as_documented(section, dtype.itemsize, kept, rows) == raw(values)


@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_any_bytes_of_a_possible_length_give_some_values(dtype):
    for section in (random.Random(0).randbytes(16384), bytes(16384), b"\xff" * 16384):
        assert set(unpacked([section], dtype, 18 << 10)) != {0xA5}


@pytest.mark.parametrize(
    ("sections", "dtype", "nbytes"),
    [
        ([bytes(256)], BF16, 16384),
        ([bytes(2049)], BF16, 1024),
        ([bytes(2048)], BF16, 1000),
        ([bytes(2048)], torch.float32, 1024),
        ([bytes(2048)] * 2, BF16, 1024),
        ([], BF16, 1024),
    ],
    ids=["short", "odd", "odd target", "dtype", "too many", "too few"],
)
def test_sections_that_cannot_hold_the_values_are_refused(sections, dtype, nbytes):
    with pytest.raises(TransferError, match="cannot"):
        unpacked(sections, dtype, nbytes)


@pytest.mark.parametrize(("dtype", "nbytes"), [(torch.float32, 1024), (BF16, 1000)], ids=str)
def test_packing_says_what_it_takes(dtype, nbytes):
    with pytest.raises(InputError, match="bf16, fp16 or fp8, in multiples of 1024"):
        packed.pack(memoryview(bytes(nbytes)), dtype)
