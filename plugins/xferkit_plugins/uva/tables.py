"""What the staging kernels read: int64 tables that describe pieces, values and the hash's keys.

A copy's table holds a row for each piece, then the layouts of their values, then their block ids.

    row:     packed address, length, start, layout index, ids index, number of ids,
             address of its block sums, expected checksum
    layout:  layers, axes, page size (if all are alike), first step of a search (if not),
             and for each layer: its offset in a block, address, block stride,
             and a size and a stride for each axis, the outermost first

A tensor is described as one block of one layer. A piece that is packed has a longer row:

    row:     a zeroed word, then length, start, layout index, ids index and number of ids as above,
             its table of sections, and a zeroed count of 2 bytes for each section
"""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence

import attrs
import torch

PIECE_WORDS = 8
PACKED_PIECE_WORDS = 34
# XXH3 treats inputs up to this length in other ways. They are left to the CPU.
SHORT = 240

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_FIRST_STATE = struct.pack(
    "<8Q",
    *(0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
# XXH3's constants, 64 bytes each: a key for each of a block's 16 stripes, the first state, and the
# keys for the scramble, the last stripe and the merge.
KEYS = (
    b"".join(_SECRET[at : at + 64] for at in range(0, 128, 8))
    + _FIRST_STATE
    + b"".join(_SECRET[at : at + 64] for at in (128, 121, 11))
)


@attrs.frozen(eq=False)
class PageTable:
    words: bytes
    # The largest powers of two that divide every contiguous run, and every address and stride.
    run: int
    alignment: int


def describe(layers: Sequence[torch.Tensor]) -> PageTable:
    """The layout of tensors with blocks on axis 0. At least one must hold something."""
    layers = [layer for layer in layers if layer.numel()]
    axes = [_byte_axes(layer) for layer in layers]
    pages = [math.prod(size for size, _ in own) for own in axes]
    depth = max(map(len, axes))
    alike = len(set(pages)) == 1
    # With pages of several sizes, this "page size" is so large that every search starts at layer 0.
    search = (pages[0], 0) if alike else (sum(pages), 1 << (len(layers).bit_length() - 1))
    words = [len(layers), depth, *search]
    run, alignment = 1024, 16
    for layer, own, offset in zip(layers, axes, itertools.accumulate([0, *pages]), strict=False):
        block_stride = layer.stride(0) * layer.element_size() if len(layer) > 1 else 0
        words += (offset, layer.data_ptr(), block_stride)
        words += itertools.chain(*[(1, 0)] * (depth - len(own)), *own)
        run = math.gcd(run, own[-1][0])
        strides = (stride for _, stride in own[:-1])
        alignment = math.gcd(alignment, layer.data_ptr(), block_stride, *strides)
    return PageTable(struct.pack(f"{len(words)}q", *words), run, alignment)


def common_run(layouts: Sequence[PageTable], edges: Iterable[int]) -> int:
    """How many bytes a kernel may copy as one, for pieces that start and end at these offsets."""
    run = math.gcd(*(one.run for one in layouts), *edges)
    alignment = min(one.alignment for one in layouts)
    return run if run >= 64 and alignment >= 16 else min(run, alignment, 8)


def _byte_axes(layer: torch.Tensor) -> list[tuple[int, int]]:
    """A page's `(size, stride)` in bytes, merged where possible. The last stride is 1."""
    width = layer.element_size()
    axes = [(width, 1)]
    for size, stride in zip(layer.shape[:0:-1], layer.stride()[:0:-1], strict=True):
        inner_size, inner_stride = axes[0]
        if stride * width == inner_size * inner_stride:
            axes[0] = (size * inner_size, inner_stride)
        elif size != 1:
            axes.insert(0, (size, stride * width))
    return axes
