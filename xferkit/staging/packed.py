"""The packed format's reference codec, for the CPU. docs/packing.md describes the bytes.

A section is read as rows of 256 values, so a column holds one channel of many tokens. Each column
of a *tile* of 32 rows has a *ceiling* just above its largest magnitude, and a value is stored as
its distance below that. The distance's upper bits are its *depth*. A depth is nearly always small,
so it is written in unary, and all other bits are kept as they are.

The rest of the layout suits a GPU, where one thread serves a *lane* of 8 columns and handles a
*group* of 4 values as one word. Each lane has a stream of depths of its own.

This module uses numpy, since torch would hand each step to its pool of threads.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from xferkit.errors import InputError, TransferError
from xferkit.staging.sections import SECTION_BYTES, TABLE_BYTES, Sections

_Array = np.ndarray[Any, Any]

_LANES, _TILE_ROWS, _BAND_ROWS = 32, 32, 4
_HEAD = np.dtype([("drops", "<u4", _LANES), ("start", "<u2", _LANES), ("top", "u1", _LANES)])
# A group with a depth over 7 is written as the depths 8, 0, 0, 0, and its own are kept apart.
_TOO_DEEP, _ESCAPE = 0x78787878, 8
# No start reaches further, with the longest stream behind it.
_MAX_STREAM_WORDS = (1 << 16) + 64
_EACH_BYTE, _EVEN_BYTES, _ODD_BYTES = map(np.uint32, (0x01010101, 0x00FF00FF, 0xFF00FF00))
# Where a column's drop lies in its lane's word, for the two words of each of the two groups.
_DROP_SHIFTS = np.array([[0, 8], [4, 12]], dtype=np.uint32)[:, None, None, None, :]
# Which bit of a plane's bytes belongs to each row of a band, and to each group.
_PLANE_SHIFTS = np.tile(np.arange(8, dtype=np.uint32).reshape(_BAND_ROWS, 2), _LANES)


@attrs.frozen
class Code:
    """How the values of one dtype are split."""

    width: int
    # How many low bits of a distance's high byte are no part of its depth.
    kept: int

    @property
    def planes(self) -> tuple[int, ...]:
        """The bits of the high byte that are stored as they are."""
        return (*range(self.kept), 7)

    @property
    def step(self) -> int:
        """A quarter of an octave, by which a ceiling can drop."""
        return 32 << self.kept

    def tile(self, rows: int) -> np.dtype[Any]:
        """The part of a tile whose length does not depend on its values."""
        low = ("low", "<u4", (_BAND_ROWS * (self.width - 1), 2 * _LANES))
        band = np.dtype([low, ("planes", "<u4", (len(self.planes), _LANES))])
        return np.dtype([("head", _HEAD), ("bands", band, (-(-rows // _BAND_ROWS),))])


_CODES = {
    torch.bfloat16: Code(2, 0),
    torch.float16: Code(2, 3),
    torch.float8_e4m3fn: Code(1, 4),
    # vLLM keeps fp8 in tensors of bytes.
    torch.uint8: Code(1, 4),
}


def code_for(dtype: torch.dtype) -> Code | None:
    return _CODES.get(dtype)


def pack(raw: memoryview, dtype: torch.dtype) -> list[bytes]:
    """The packed sections of a piece, whose length is a multiple of 1024."""
    code, data = code_for(dtype), np.frombuffer(raw, dtype=np.uint8)
    if code is None or len(data) % 1024:
        raise InputError(
            f"cannot pack {len(data)} bytes of {dtype}. Packing takes bf16, fp16 or fp8, "
            "in multiples of 1024 bytes."
        )
    return [_pack_section(section, code) for section in _cut(data)]


def unpack(packed: memoryview, sections: Sections, dtype: torch.dtype, into: memoryview) -> None:
    """Fills all of `into`. It checks no checksum, so damaged bytes may give any values."""
    code, target = code_for(dtype), np.frombuffer(into, dtype=np.uint8)
    parts = list(sections.cut(packed)) if len(sections) == TABLE_BYTES else []
    if code is None or len(target) % 1024 or len(parts) != -(-len(target) // SECTION_BYTES):
        raise TransferError(f"these packed bytes cannot be {len(target)} bytes of {dtype}")
    for section, values in zip(parts, _cut(target), strict=True):
        _unpack_section(section, code, values)


def _cut(data: _Array) -> Iterator[_Array]:
    return (data[at : at + SECTION_BYTES] for at in range(0, len(data), SECTION_BYTES))


def _stacks(section: _Array, code: Code) -> list[_Array]:
    """The whole tiles, and then the short one, each as words by tile, row, lane, group and word."""
    rows = section.view("<u4").reshape(-1, _LANES, 2, code.width)
    whole = len(rows) - len(rows) % _TILE_ROWS
    stacks = (rows[:whole].reshape(-1, _TILE_ROWS, *rows.shape[1:]), rows[None, whole:])
    return [stack for stack in stacks if stack.size]


def _ceilings(head: _Array, code: Code) -> _Array:
    """Two to a word, with the sign bit set, so that a subtraction never borrows from the next."""
    roofs = (head["top"].astype(np.uint32) << 7 | 0x807F) * 0x10001
    drops = head["drops"][:, None, :, None] >> _DROP_SHIFTS & 0x000F000F
    return np.asarray(roofs[:, None, :, None] - drops * code.step)


def _interleave(first: _Array, second: _Array) -> tuple[_Array, _Array]:
    """Turns two words of 16-bit values into their low bytes and their high bytes, and back."""
    low = first & _EVEN_BYTES | second << 8 & _ODD_BYTES
    return low, first >> 8 & _EVEN_BYTES | second & _ODD_BYTES


def _pack_section(section: _Array, code: Code) -> bytes:
    fixed, streams, words = [], [], 0
    for stack in _stacks(section, code):
        tiles, depths = _split(stack, code)
        stream, starts = _write_streams(depths)
        tiles["head"]["start"] = (words + starts).reshape(-1, _LANES)
        fixed.append(tiles.tobytes())
        streams.append(stream.tobytes())
        words += len(stream)
    packed = b"".join(fixed + streams)
    return packed + bytes(-len(packed) % 256)


def _split(stack: _Array, code: Code) -> tuple[_Array, _Array]:
    """The tiles without their starts, and a row of groups of depths for each lane."""
    count, rows = stack.shape[:2]
    tiles = np.zeros(count, dtype=code.tile(rows))
    head, bands = tiles["head"], tiles["bands"]
    if code.width == 2:
        pairs = np.ascontiguousarray(np.moveaxis(stack, -1, 0))
    else:
        pairs = np.stack([stack[..., 0] << 8, stack[..., 0]]) & _ODD_BYTES

    peaks = (pairs.view("<u2") & 0x7FFF).max(axis=2, keepdims=True)
    roofs = peaks.max(axis=(0, 4), keepdims=True) | 127
    drops = np.minimum((roofs - peaks) // code.step, 15).view("<u4")
    head["top"] = roofs.reshape(count, _LANES) >> 7
    head["drops"] = (drops << _DROP_SHIFTS).sum(axis=(0, 2, 4))

    distances = _ceilings(head, code) - pairs
    if missing := -rows % _BAND_ROWS:
        distances = np.concatenate([distances, *[distances[:, :, -1:]] * missing], axis=2)
    low, high = _interleave(*distances.reshape(2, count, -1, _BAND_ROWS, 2 * _LANES))
    if code.width == 2:
        bands["low"] = low
    for plane, bit in enumerate(code.planes):
        bits = np.bitwise_or.reduce((high >> bit & _EACH_BYTE) << _PLANE_SHIFTS, axis=2)
        bands["planes"][:, :, plane] = bits[..., ::2] | bits[..., 1::2]
    depths = high >> code.kept & _EACH_BYTE * (127 >> code.kept)
    by_lane = depths.view("<u8").reshape(count, -1, _LANES).transpose(0, 2, 1)
    return tiles, np.ascontiguousarray(by_lane).view("<u4").reshape(count * _LANES, -1)


def _write_streams(depths: _Array) -> tuple[_Array, _Array]:
    """The words of all lanes, and where each lane's codes start among them."""
    escaped = depths & _TOO_DEEP != 0
    lengths = np.where(escaped, np.uint32(_ESCAPE), depths).view(np.uint8) + 1
    ends = lengths.cumsum(axis=1, dtype=np.int32)
    words = (ends[:, -1] + 31) // 32
    room = words + escaped.sum(axis=1)
    starts = room.cumsum() - words
    bits = np.zeros(32 * (starts[-1] + words[-1]), dtype=np.bool_)
    bits[ends + (32 * starts - 1)[:, None]] = True
    stream = np.packbits(bits, bitorder="little").view("<u4")
    # Ones fill each lane's last word. Then each word becomes the sum of its lane's words so far.
    stream[starts + words - 1] |= (-2 << (ends[:, -1] - 1) % 32).view(np.uint32)
    stream = stream.cumsum(dtype=np.uint32)
    before = np.concatenate([np.zeros(1, dtype=np.uint32), stream[(starts + words - 1)[:-1]]])
    stream -= before.repeat(room)
    stream[_escape_places(escaped, starts)] = depths[escaped]
    return stream, starts


def _escape_places(escaped: _Array, starts: _Array) -> _Array:
    """A lane's escaped groups lie before its start, the first of them nearest."""
    lanes = np.flatnonzero(escaped) // escaped.shape[1]
    earlier = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
    return np.asarray(starts[lanes] - 1 - earlier)


def _unpack_section(section: memoryview, code: Code, values: _Array) -> None:
    stacks, at = _stacks(values, code), 0
    fixed = sum(len(stack) * code.tile(stack.shape[1]).itemsize for stack in stacks)
    if len(section) <= fixed or len(section) % 256:
        raise TransferError(f"a packed section of {len(section)} bytes cannot hold {len(values)}")
    stream = np.frombuffer(section, dtype="<u4", offset=fixed)[:_MAX_STREAM_WORDS]
    for stack in stacks:
        tiles = np.frombuffer(section, code.tile(stack.shape[1]), len(stack), at)
        at += tiles.nbytes
        starts = np.minimum(tiles["head"]["start"].astype(np.intp).ravel(), len(stream) - 1)
        groups = 2 * _BAND_ROWS * tiles["bands"].shape[1]
        _join(tiles, _read_streams(stream, starts, groups), code, stack)


def _read_streams(stream: _Array, starts: _Array, groups: int) -> _Array:
    """A row of groups of depths for each lane."""
    # With ones behind it, even a damaged stream holds enough codes.
    words = np.full(len(stream) + 8, 0xFFFFFFFF, dtype=np.uint32)
    np.subtract(stream[1:], stream[:-1], out=words[1 : len(stream)])
    words[starts] = stream[starts]
    ones = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_))
    firsts = np.searchsorted(ones, 32 * starts)
    zeros = np.diff(ones.astype(np.uint8), prepend=np.uint8(0)) - 1
    zeros[firsts] = ones[firsts] - 32 * starts
    depths = sliding_window_view(zeros, 4 * groups)[firsts].view("<u4")
    escaped = depths == _ESCAPE
    depths[escaped] = stream.take(_escape_places(escaped, starts), mode="clip")
    return np.asarray(depths)


def _join(tiles: _Array, depths: _Array, code: Code, stack: _Array) -> None:
    count, rows = stack.shape[:2]
    bands = tiles["bands"]
    by_row = depths.view("<u8").reshape(count, _LANES, -1).transpose(0, 2, 1)
    high = np.ascontiguousarray(by_row).view("<u4").reshape(count, -1, _BAND_ROWS, 2 * _LANES)
    high <<= code.kept
    for plane, bit in enumerate(code.planes):
        bits = bands["planes"][:, :, plane, None].repeat(2, axis=-1)
        high |= (bits >> _PLANE_SHIFTS & _EACH_BYTE) << bit

    ceilings = _ceilings(tiles["head"], code)
    if code.width == 2:
        distances = _interleave(bands["low"], high)
    else:
        ceilings, distances = _interleave(*ceilings)[1][None], (high,)  # type: ignore[assignment]
    for word, distance in enumerate(distances):
        own = distance.reshape(count, -1, _LANES, 2)[:, :rows]
        np.subtract(ceilings[word], own, out=stack[..., word])
