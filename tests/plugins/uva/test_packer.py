"""The packing kernels against the reference codec, on a GPU and under Triton's interpreter."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.staging.samples import PACKED_DTYPES, every_pattern, kv_like
from tests.support import POISON, pattern, poisoned, raw
from xferkit.staging import packed
from xferkit.staging.sections import SECTION_BYTES, TABLE_BYTES, Sections
from xferkit.staging.values import DTYPES
from xferkit_plugins.uva import packer, tables

BF16 = torch.bfloat16
SLACK = 64 << 10


class Copy:
    """Drives a `Packer` over pieces of one cache, each `(block ids, start, length)`."""

    def __init__(self, gpu, layers, pieces):
        self.gpu, self.pieces, self.dtype = gpu, pieces, layers[0].dtype
        self.layout = tables.describe(layers)
        self.run = tables.common_run([self.layout], [n for _, *edges in pieces for n in edges])
        self.high = -(-max(nbytes for *_, nbytes in pieces) // SECTION_BYTES)
        with gpu:
            self.stream = gpu.own_stream("test")
            self.packer = packer.Packer(gpu, self.stream)
        assert self.packer.can_pack(self.dtype, self.run)

    def measure(self):
        return self._call(self.packer.measure, [bytes(TABLE_BYTES)] * len(self.pieces))[0]

    def pack(self, measured):
        """Each piece's table and bytes, or None if it failed."""
        found, failed, rooms = self._call(self.packer.pack, measured)
        for table, room in zip(measured, rooms, strict=True):
            assert set(room[table.nbytes :]) == {POISON}, "it wrote outside its room"
        return [
            None if bad else (table, room[: table.nbytes])
            for table, bad, room in zip(found, failed, rooms, strict=True)
        ]

    def unpack(self, stored, low=0, high=None):
        """Whether each piece failed."""
        parts = [b"".join([*table.cut(memoryview(data))][low:high]) for table, data in stored]
        return self._call(self.packer.unpack, [t for t, _ in stored], parts, low, high)[1]

    def _call(self, method, sections, parts=(), low=0, high=None):
        # The batch leaves out the table's first row.
        gpu, count = self.gpu, len(self.pieces)
        layout_index = (count + 1) * packer.ROW_BYTES // 8
        rows, tail = [bytes([POISON]) * packer.ROW_BYTES], self.layout.words
        for (ids, start, nbytes), table in zip(self.pieces, sections, strict=True):
            ids_index = layout_index + len(tail) // 8
            rows.append(packer.row(nbytes, start, layout_index, ids_index, len(ids), table))
            tail += np.array(ids, dtype=np.int64).tobytes()
        pitch = max(Sections(table).nbytes for table in sections) + 256
        rooms = b"".join(part.ljust(pitch, bytes([POISON])) for part in parts)
        rooms = rooms.ljust(count * pitch + SLACK, bytes([POISON]))
        table, buffer = (tensor_of(data).to(gpu.device) for data in (b"".join(rows) + tail, rooms))
        host, seen = gpu.mapped((count + 1) * (TABLE_BYTES + 8))
        split = (count + 1) * TABLE_BYTES
        batch = packer.Batch(
            *(table.data_ptr(), 1, count, low, high or self.high, buffer.data_ptr(), pitch),
            *(seen.data_ptr(), seen.data_ptr() + split),
        )
        if gpu.device.type == "cuda":
            torch.cuda.synchronize()
        with gpu:
            method(self.dtype, self.run, batch)
            gpu.drain(self.stream)
        found, failed = host[:split].view(-1, TABLE_BYTES), host[split:].view(torch.int64)
        assert not found[0].any() and not failed[0]
        assert set(raw(buffer[-SLACK:])) == {POISON}
        return (
            [Sections(raw(one)) for one in found[1:]],
            [bool(one) for one in failed[1:]],
            [raw(room) for room in buffer[:-SLACK].view(count, pitch)],
        )


def tensor_of(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def whole(gpu, values):
    """A copy with a piece for each row of a tensor."""
    return Copy(gpu, [values], [([i], 0, values[0].nbytes) for i in range(len(values))])


def stored_form(sections):
    return Sections.of(sections), b"".join(sections)


def by_reference(data, dtype):
    return stored_form(packed.pack(memoryview(data), dtype))


def assert_packs(copy, expected):
    """The kernels give the reference's lengths, and bytes that the reference reads."""
    measured = copy.measure()
    stored = copy.pack(measured)
    for ends, (table, data), values in zip(measured, stored, expected, strict=True):
        assert ends[:64] == table[:64] == by_reference(values, copy.dtype)[0][:64]
        assert table.matches(memoryview(data))
        back = bytearray(len(values))
        packed.unpack(memoryview(data), table, copy.dtype, memoryview(back))
        assert back == values
    return stored


@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_every_bit_pattern_agrees_with_the_reference_both_ways(gpu, dtype):
    values = every_pattern(dtype)[None].to(gpu.device)
    (ours,) = assert_packs(whole(gpu, values), [raw(values)])
    target = poisoned((2, values.numel()), dtype, gpu.device)
    assert whole(gpu, target).unpack([ours, by_reference(raw(values), dtype)]) == [False] * 2
    assert raw(target) == raw(values) * 2


@pytest.mark.parametrize(("dtype", "kib"), [(BF16, 1), (BF16, 15), (torch.uint8, 3)], ids=str)
def test_one_short_tile_is_byte_for_byte_what_the_reference_writes(gpu, dtype, kib):
    values = kv_like((1, kib * 1024 // dtype.itemsize), dtype).to(gpu.device)
    copy = whole(gpu, values)
    assert copy.pack(copy.measure()) == [by_reference(raw(values), dtype)]


def pages_of_18_kib(make):
    return [make((6, 16, 576), BF16) for _ in range(2)]


def one_layer_a_head(make):
    return list(make((6, 16, 2, 128), torch.float16).unbind(2))


def keys_apart_from_values(make):
    return [make((2, 6, 3, 16, 64), BF16).permute(1, 2, 3, 0, 4)]


def padded_rows_and_unlike_layers(make):
    return [make((6, 48, 80), torch.uint8)[..., :64], make((6, 9216), torch.uint8)]


@pytest.mark.parametrize(
    "layout",
    [pages_of_18_kib, one_layer_a_head, keys_apart_from_values, padded_rows_and_unlike_layers],
)
def test_pieces_of_any_layout_come_back_into_their_own_pages_only(gpu, layout):
    def gathered(layers, ids):
        return b"".join(raw(layer[block]) for layer in layers for block in ids)

    def blank(shape, dtype):
        bases.append(poisoned(shape, dtype, gpu.device))
        return bases[-1]

    bases = []
    source, target = layout(lambda *kind: kv_like(*kind).to(gpu.device)), layout(blank)
    data, cut = gathered(source, [4, 1, 5]), 5 << 10
    spans = [(0, cut), (cut, len(data) - cut)]
    copy = Copy(gpu, source, [([4, 1, 5], *span) for span in spans])
    stored = assert_packs(copy, [data[:cut], data[cut:]])
    # The later piece goes first, so that one which wrote past its end would spoil it.
    back = Copy(gpu, target, [([0, 3, 2], *span) for span in spans[::-1]])
    assert back.unpack(stored[::-1]) == [False, False]
    assert gathered(target, [0, 3, 2]) == data
    for layer in target:
        layer[[0, 3, 2]] = poisoned(layer.shape[1:], layer.dtype, gpu.device)
    assert all(set(raw(base)) == {POISON} for base in bases), "it wrote outside the blocks"


def test_a_range_of_sections_is_unpacked_by_itself(gpu):
    sizes = [2 * SECTION_BYTES + 3072, 2048]
    values = kv_like((2, sizes[0] // 2), BF16).to(gpu.device)
    pieces = [([i], 0, size) for i, size in enumerate(sizes)]
    expected = [raw(one)[:size] for one, size in zip(values, sizes, strict=True)]
    stored = assert_packs(Copy(gpu, [values], pieces), expected)
    target, blank = poisoned(values.shape, BF16, gpu.device), bytes([POISON])
    assert Copy(gpu, [target], pieces).unpack(stored, 1, 3) == [False, False]
    assert raw(target) == blank * SECTION_BYTES + expected[0][SECTION_BYTES:] + blank * sizes[0]


def test_a_damaged_piece_is_not_unpacked_and_its_neighbour_is(gpu):
    values = kv_like((SECTION_BYTES // 2 + 512,), BF16)
    table, data = by_reference(raw(values), BF16)
    first, last = bytearray(data), bytearray(data)
    first[0] ^= 1
    last[-1] ^= 0x80
    target = poisoned((3, len(values)), BF16, gpu.device)
    failed = whole(gpu, target).unpack([(table, first), (table, data), (table, last)])
    assert failed == [True, False, True]
    blank = bytes([POISON]) * values.nbytes
    assert raw(target) == blank + raw(values) + blank


@pytest.mark.parametrize("dtype", [BF16, torch.uint8], ids=str)
def test_hostile_bytes_with_a_right_checksum_stay_in_their_pages(gpu, dtype):
    nbytes = 19 << 10
    length = by_reference(bytes(nbytes), dtype)[0].nbytes
    escapes = (np.arange(1, length // 4 + 1, dtype=np.uint32) * 0x0F000F00).tobytes()
    hostile = [random.Random(0).randbytes(length), b"\xff" * length, bytes(length), escapes]
    base = poisoned((5, (1024 + nbytes + 1024) // dtype.itemsize), dtype, gpu.device)
    copy = Copy(gpu, [base], [([i], 1024, nbytes) for i in range(5)])
    # The last is too short even for the part of fixed length.
    failed = copy.unpack([stored_form([one]) for one in (*hostile, bytes(256))])
    assert failed == [False] * 4 + [True]
    for row in map(raw, base):
        assert set(row[:1024] + row[-1024:]) == {POISON}
    assert set(raw(base[4])) == {POISON} != set(raw(base[0]))


def test_a_value_that_changed_since_it_was_measured_fails_or_comes_back_as_it_is_now(gpu):
    values = kv_like((3, 10 << 10), BF16).to(gpu.device)
    copy = whole(gpu, values)
    measured = copy.measure()
    values[0] = pattern(values[0].shape, BF16, device=gpu.device)
    values[1] = 1
    grown, *others = copy.pack(measured)
    assert grown is None
    for (table, data), now in zip(others, values[1:], strict=True):
        assert table.matches(memoryview(data))
        back = bytearray(now.nbytes)
        packed.unpack(memoryview(data), table, BF16, memoryview(back))
        assert back == raw(now)
    assert others[0][1].endswith(bytes(1024)), "the room that is left over is zeroed"


def test_the_kernels_take_the_dtypes_of_the_reference_in_aligned_runs(gpu):
    own = whole(gpu, poisoned((1, 512), BF16, gpu.device)).packer
    for dtype in DTYPES.values():
        assert own.can_pack(dtype, 64) == (packed.code_for(dtype) is not None)
    assert not own.can_pack(BF16, 8)


def test_every_kernel_compiles_for_hopper_and_keeps_a_lane_in_its_thread(tmp_path):
    program = """
from xferkit_plugins.uva.cuda import compile_kernel
for name in ("pack_tiles", "unpack_tiles"):
    kernel = compile_kernel(f"packing_kernels.{name}", dict(WIDTH=2, KEPT=0, RUN=512, WARPS=1), 90)
    assert ".global.v4.b32" in kernel.asm["ptx"] and kernel.metadata.shared <= 1024
compile_kernel("packing_kernels.measure_tiles", dict(WIDTH=1, KEPT=4, RUN=128, WARPS=1), 90)
for name in ("seal_sections", "check_sections"):
    compile_kernel(f"packing_kernels.{name}", dict(WIDTH=2, KEPT=3, BLOCKS=32, WARPS=4), 90)
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=240)
