"""The `uva` staging object and its kernels, on a GPU and under Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import xxhash

import xferkit
from tests.support import POISON, pattern, poisoned, raw, same
from xferkit import PagedCache, Piece, Region
from xferkit_plugins.uva.staging import UvaStaging

BLOCKS = 6


def gather_hashed(staging, pieces):
    ((_, group),) = xferkit.Pieces.grouped(pieces)
    (copy := staging.plan_gather(group)).run()
    return list(copy.checksums())


def scatter_checked(staging, pieces, checksums):
    ((_, group),) = xferkit.Pieces.grouped(pieces)
    (copy := staging.plan_scatter(group, checksums)).run()
    return [found == expected for found, expected in zip(copy.checksums(), checksums, strict=True)]


@pytest.fixture
def staging(gpu):
    staging = UvaStaging(lambda _: gpu, streams=2, batch=32 << 10)
    yield staging
    staging.close()


@pytest.fixture(params=["host", pytest.param("device", marks=pytest.mark.gpu)])
def region(request, gpu, staging):
    if request.param == "host":
        region = Region.allocate(256 << 10)
    else:
        region = Region(torch.empty(256 << 10, dtype=torch.uint8, device=gpu.device))
    region.tensor.fill_(POISON)
    settle(gpu)
    staging.register(region)
    return region


def settle(gpu):
    if gpu.device.type == "cuda":
        torch.cuda.synchronize()


def slots_for(region, sizes, first=0, gap=4096):
    slots = []
    for size in sizes:
        slots.append(region.slot(first, size))
        first += -(-size // 16) * 16 + gap
    return slots


def separate(make):
    return [make((BLOCKS, 2, 4, 64), torch.bfloat16, seed) for seed in range(3)]


def cross_layer(make):
    return list(make((BLOCKS, 3, 2, 8, 64), torch.bfloat16, 0).unbind(1))


def keys_apart_from_values(make):
    return [make((2, BLOCKS, 4, 64), torch.float16, seed).transpose(0, 1) for seed in range(2)]


def one_layer_a_head(make):
    heads = make((2, BLOCKS, 4, 3, 128), torch.bfloat16, 0)
    return [layer[:, :, head] for layer in heads for head in range(3)]


def permuted_and_padded(make):
    return [make((BLOCKS, 3, 5, 40), torch.float16, 0)[..., :32].permute(0, 2, 1, 3)]


def transposed(make):
    return [make((BLOCKS, 10, 9), torch.float16, seed).transpose(1, 2) for seed in range(2)]


def odd_bytes(make):
    return [make((BLOCKS, 7, 20), torch.uint8, seed)[..., 1:18] for seed in range(3)]


def unlike_layers(make):
    return [
        make((BLOCKS, 256), torch.float32, 0),
        make((BLOCKS, 0), torch.float32, 1),
        make((BLOCKS, 2, 128), torch.float8_e4m3fn, 2)[..., :64],
        make((BLOCKS, 64), torch.int64, 3),
        make((BLOCKS, 3, 32), torch.float16, 4),
    ]


LAYOUTS = [
    separate,
    cross_layer,
    keys_apart_from_values,
    one_layer_a_head,
    permuted_and_padded,
    transposed,
    odd_bytes,
    unlike_layers,
]


def packed(layers, ids):
    return b"".join(raw(layer[block]) for layer in layers for block in ids)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_of_any_layout_pack_hash_and_come_back(gpu, staging, region, layout):
    bases = []

    def blank(shape, dtype, _):
        bases.append(poisoned(shape, dtype, gpu.device))
        return bases[-1]

    source = PagedCache(layout(lambda *kind: pattern(*kind, device=gpu.device)))
    target = PagedCache(layout(blank))
    settle(gpu)
    size = source.block_bytes
    cut = size + (64 if size % 64 == 0 else 7)  # Within a page, or between two.
    spans = [([4], [0], 0, size), ([1, 5, 2], [3, 1, 4], 0, cut)]
    spans += [([1, 5, 2], [3, 1, 4], cut, 3 * size)]
    slots = slots_for(region, [stop - start for *_, start, stop in spans])
    expected = [packed(source.layers, ids)[start:stop] for ids, _, start, stop in spans]

    rows = list(zip(spans, slots, strict=True))
    checksums = gather_hashed(staging, [Piece(source.blocks(s[0]), s[2], slot) for s, slot in rows])
    whole = bytearray([POISON]) * region.nbytes
    for slot, data in zip(slots, expected, strict=True):
        whole[slot.offset : slot.offset + slot.nbytes] = data
    assert raw(region.tensor) == whole
    assert checksums == list(map(xxhash.xxh3_64_intdigest, expected))

    back = [Piece(target.blocks(span[1]), span[2], slot) for span, slot in rows]
    assert scatter_checked(staging, back, checksums) == [True] * 3
    assert packed(target.layers, [0, 3, 1, 4]) == packed(source.layers, [4, 1, 5, 2])
    for pages in target.pages:
        pages[[0, 3, 1, 4]] = POISON
    assert all(set(raw(base)) <= {POISON} for base in bases), "it wrote outside the blocks"


@pytest.mark.parametrize("offset", [0, 3])
def test_the_checksum_is_xxh3_at_every_boundary(gpu, staging, region, offset):
    sizes = [0, 1, 240, 241, 256, 257, 1023, 1024, 1025, 1088, 1089, 2048]
    values = [pattern((size,), torch.uint8, size, gpu.device) for size in sizes]
    settle(gpu)
    slots = slots_for(region, sizes, offset)
    checksums = gather_hashed(staging, [Piece(v, 0, s) for v, s in zip(values, slots, strict=True)])
    assert checksums == [xxhash.xxh3_64_intdigest(raw(value)) for value in values]
    assert [raw(slot.tensor) for slot in slots] == list(map(raw, values))


def test_a_piece_longer_than_a_batch_or_a_program_is_hashed_whole(gpu, staging, region):
    value = pattern((70, 512), device=gpu.device)
    settle(gpu)
    checksums = gather_hashed(staging, [Piece(value, 0, region.slot(0, value.nbytes))])
    assert checksums == [xxhash.xxh3_64_intdigest(raw(value))]


@pytest.mark.parametrize("size", [100, 2048])
def test_a_damaged_slot_is_not_scattered_and_its_neighbours_are(gpu, staging, region, size):
    values = [pattern((size,), torch.uint8, seed, gpu.device) for seed in range(4)]
    targets = [poisoned((size,), torch.uint8, gpu.device) for _ in values]
    slots = slots_for(region, [size] * 4)
    for slot, value in zip(slots, values, strict=True):
        slot.tensor.copy_(value)
    slots[0].tensor[0] ^= 1
    slots[2].tensor[-1] ^= 0x80
    settle(gpu)
    pieces = [Piece(target, 0, slot) for target, slot in zip(targets, slots, strict=True)]
    verdicts = scatter_checked(staging, pieces, [xferkit.checksum(raw(value)) for value in values])
    assert verdicts == [False, True, False, True]
    for target, value, sound in zip(targets, values, verdicts, strict=True):
        assert raw(target) == (raw(value) if sound else bytes([POISON]) * size)


def test_tensors_of_any_strides_share_a_call(gpu, staging, region):
    base = pattern((6, 10, 4), torch.float32, device=gpu.device)
    values = [
        base,
        base.permute(2, 0, 1),
        base[::2, 1:, 1],
        base[0, 0, 0],
        base[0].expand(3, -1, -1),
    ]
    targets = [poisoned(v.shape[::-1], v.dtype, gpu.device) for v in values]
    targets = [one.permute(tuple(reversed(range(one.dim())))) for one in targets]
    settle(gpu)
    slots = slots_for(region, [value.nbytes for value in values], gap=0)[::-1]
    values, targets = values[::-1], targets[::-1]
    staging.gather([Piece(value, 0, slot) for value, slot in zip(values, slots, strict=True)])
    assert [raw(slot.tensor) for slot in slots] == list(map(raw, values))
    staging.scatter([Piece(target, 0, slot) for target, slot in zip(targets, slots, strict=True)])
    assert all(map(same, targets, values))


def test_more_batches_than_streams_all_land_in_order(gpu, staging, region):
    cache = PagedCache([pattern((20, 4096), device=gpu.device)])
    settle(gpu)
    slots = slots_for(region, [8192] * 20)[::-1]
    checksums = gather_hashed(staging, [Piece(cache.blocks([i]), 0, slots[i]) for i in range(20)])
    assert [raw(slot.tensor) for slot in slots] == list(map(raw, cache.layers[0]))
    assert checksums == [xferkit.checksum(raw(page)) for page in cache.layers[0]]


def test_every_kernel_compiles_for_hopper_and_copies_16_bytes_at_a_time(tmp_path):
    program = """
from xferkit_plugins.uva.cuda import compile_kernel
gather = compile_kernel("copy_stripes", dict(RUN=64, GATHER=True, SCATTER=False, ROWS=32), 90)
ptx = gather.asm["ptx"]
assert "ld.global.v2.b64" in ptx and "st.global.b64" not in ptx
compile_kernel("copy_words", dict(WORD=2, GATHER=False, WORDS=128), 90)
compile_kernel("finish_hashes", dict(CHECK=True, ROWS=16, UNROLL=2), 90)
compile_kernel("apply_writes", dict(WORD=4, WORDS=1024), 90)
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=240)


def test_uva_says_why_it_cannot_run_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(xferkit.Unavailable, match=r'"uva".*no CUDA device.*nvidia-smi'):
        xferkit.Connector(staging="uva")
