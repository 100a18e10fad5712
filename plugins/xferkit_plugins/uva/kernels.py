"""The Triton kernels that copy and hash. Modules of kernels are imported at the first launch.

Every argument is an int64, addresses too, so one compiled kernel serves all tensors and is launched
without Triton's dispatch. `tables` describes what the addresses point to.

The checksum is XXH3-64 for inputs over 240 bytes. That hash adds up each 1 KiB block by itself,
which `copy_stripes` does for all blocks at once; `finish_hashes` then chains the sums in order.
"""

# Triton reads annotations as types of its own.
# mypy: disable-error-code="no-untyped-def, assignment, misc, var-annotated"

import triton
import triton.language as tl

from xferkit_plugins.uva import tables

_PIECE_WORDS = tl.constexpr(tables.PIECE_WORDS)
_SHORT = tl.constexpr(tables.SHORT)


@triton.jit
def _at(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def _words_at(address, WORD: tl.constexpr):
    if WORD == 8:
        pointer = _at(address, tl.int64)
    elif WORD == 4:
        pointer = _at(address, tl.int32)
    elif WORD == 2:
        pointer = _at(address, tl.int16)
    else:
        pointer = _at(address, tl.int8)
    return pointer


@triton.jit
def _stripes_at(addresses):
    return tl.multiple_of(_at(addresses, tl.uint64)[:, None] + tl.arange(0, 8)[None, :], (8, 16))


@triton.jit
def _locate(table, piece, offsets):
    """Where the bytes at these offsets of a piece lie in its value."""
    at = offsets + tl.load(piece + 2)
    layout = table + tl.load(piece + 3)
    ids = table + tl.load(piece + 4)
    count = tl.load(piece + 5)
    layers = tl.load(layout)
    axes = tl.load(layout + 1)
    width = 3 + 2 * axes
    layer = at // (count * tl.load(layout + 2))
    step = tl.load(layout + 3)
    while step > 0:
        probe = tl.minimum(layer + step, layers - 1)
        layer = tl.where(tl.load(layout + 4 + probe * width) * count <= at, probe, layer)
        step = step >> 1
    entry = layout + 4 + layer * width
    at -= tl.load(entry) * count
    address = tl.load(entry + 1)
    axis = axes
    while axis > 0:
        size = tl.load(entry + 1 + 2 * axis)
        outer = at // size
        address += (at - outer * size) * tl.load(entry + 2 + 2 * axis)
        at = outer
        axis -= 1
    return address + tl.load(ids + at) * tl.load(entry + 2)


@triton.jit
def _swap_pairs(lanes, ROWS: tl.constexpr):
    even, odd = tl.split(tl.reshape(lanes, (ROWS, 4, 2)))
    return tl.reshape(tl.join(odd, even), (ROWS, 8))


@triton.jit
def _halves_product(words):
    return words.to(tl.uint32).to(tl.uint64) * (words >> 32)


@triton.jit
def _add_stripe(plain, mixed, data, keys, counts):
    """A block's sum is `mixed + _swap_pairs(plain)`, once it has had all its stripes."""
    plain += tl.where(counts, data, 0)
    mixed += tl.where(counts, _halves_product(data ^ tl.load(keys)), 0)
    return plain, mixed


@triton.jit
def _scrambled(state, scramble):
    return (state ^ (state >> 47) ^ scramble) * 0x9E3779B1


@triton.jit
def _digest(state, keys, address, nbytes, live, ROWS: tl.constexpr):
    """The checksum of each row, from its chained sums. `keys` points at the first state."""
    lanes = tl.arange(0, 8)[None, :]
    # The last 64 bytes count once more. They may start at any address.
    tail = _at(address + nbytes - 64, tl.uint8)[:, None] + lanes * 8
    data = tl.full((ROWS, 8), 0, tl.uint64)
    for byte in tl.static_range(8):
        data |= tl.load(tail + byte, live[:, None]).to(tl.uint64) << (8 * byte)
    state += _swap_pairs(data, ROWS) + _halves_product(data ^ tl.load(keys + 16))

    left, right = tl.split(tl.reshape(state ^ tl.load(keys + 24), (ROWS, 4, 2)))
    left, right = tl.split(tl.reshape((left * right) ^ tl.umulhi(left, right), (ROWS, 2, 2)))
    left, right = tl.split(left + right)
    result = nbytes.to(tl.uint64) * 0x9E3779B185EBCA87 + left + right
    result = (result ^ (result >> 37)) * 0x165667919E3779F9
    return (result ^ (result >> 32)).to(tl.int64)


@triton.jit
def copy_stripes(
    table_at,
    keys_at,
    RUN: tl.constexpr,
    GATHER: tl.constexpr,
    SCATTER: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Copies pieces whose values are made of aligned runs of `RUN` bytes, 64 at least.

    Unless it scatters, it also sums each block. With neither direction it only does that, for any
    piece. A row of a program is one block, so that a sum never leaves its thread.
    """
    table = _at(table_at, tl.int64)
    piece = table + tl.program_id(1) * _PIECE_WORDS
    nbytes = tl.load(piece + 1)
    first = tl.program_id(0).to(tl.int64) * ROWS
    if first * 1024 < nbytes:
        blocks = first + tl.arange(0, ROWS)
        packed = tl.load(piece)
        summed = (nbytes - 1) // 64 * 64
        plain = tl.full((ROWS, 8), 0, tl.uint64)
        mixed = tl.full((ROWS, 8), 0, tl.uint64)
        for run in range(1024 // RUN):
            offsets = blocks * 1024 + run * RUN
            inside = offsets < nbytes
            slot = _stripes_at(packed + offsets)
            keys = _stripes_at(tl.full((ROWS,), 0, tl.int64) + keys_at + run * RUN)
            if GATHER or SCATTER:
                value = _stripes_at(_locate(table, piece, tl.where(inside, offsets, 0)))
            source = value if GATHER else slot
            # All loads come before the first store, so that they are in flight together.
            stripes = ()
            for stripe in tl.static_range(RUN // 64):
                there = inside if GATHER or SCATTER else offsets + stripe * 64 < summed
                stripes += (tl.load(source + stripe * 8, there[:, None]),)
            for stripe in tl.static_range(RUN // 64):
                data = stripes[stripe]
                if GATHER or SCATTER:
                    tl.store((slot if GATHER else value) + stripe * 8, data, inside[:, None])
                if not SCATTER:
                    counts = (offsets + stripe * 64 < summed)[:, None]
                    plain, mixed = _add_stripe(plain, mixed, data, keys + stripe * 8, counts)
        if not SCATTER:
            sums = _stripes_at(tl.load(piece + 6) + blocks * 64)
            tl.store(sums, mixed + _swap_pairs(plain, ROWS), (blocks * 1024 < nbytes)[:, None])


@triton.jit
def copy_words(table_at, WORD: tl.constexpr, GATHER: tl.constexpr, WORDS: tl.constexpr):
    """Copies pieces of any layout, `WORD` bytes at a time."""
    table = _at(table_at, tl.int64)
    piece = table + tl.program_id(1) * _PIECE_WORDS
    nbytes = tl.load(piece + 1)
    first = tl.program_id(0).to(tl.int64) * WORDS
    if first * WORD < nbytes:
        offsets = (first + tl.arange(0, WORDS)) * WORD
        inside = offsets < nbytes
        slot = _words_at(tl.load(piece) + offsets, WORD)
        value = _words_at(_locate(table, piece, tl.where(inside, offsets, 0)), WORD)
        if GATHER:
            tl.store(slot, tl.load(value, inside), inside)
        else:
            tl.store(value, tl.load(slot, inside), inside)


@triton.jit
def _sums_from(sums, block, last, COUNT: tl.constexpr):
    first = sums + block * 8
    found = ()
    for ahead in tl.static_range(COUNT):
        found += (tl.load(first + ahead * 8, ahead <= last - block),)
    return found


@triton.jit
def finish_hashes(
    table_at,
    keys_at,
    results_at,
    count,
    steps,
    CHECK: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Chains the block sums of `count` pieces, a piece a row, into their checksums.

    With `CHECK`, a piece with the wrong checksum gets the length 0, so no later kernel copies it.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    piece = _at(table_at, tl.int64) + tl.minimum(rows, count - 1) * _PIECE_WORDS
    nbytes = tl.load(piece + 1)
    live = (rows < count) & (nbytes > _SHORT)
    lanes = tl.arange(0, 8)[None, :] + tl.full((ROWS, 8), 0, tl.int32)
    keys = _at(keys_at, tl.uint64) + 128 + lanes
    sums = _at(tl.load(piece + 6), tl.uint64)[:, None] + lanes
    last = tl.where(live, (nbytes - 1) // 1024, -1).to(tl.int32)[:, None] + 0 * lanes

    state = tl.load(keys) + tl.load(sums, last >= 0)
    scramble = tl.load(keys + 8)
    # Each step needs the one before, so the sums are fetched a whole round ahead.
    coming = _sums_from(sums, 1, last, UNROLL)
    block = 1
    while block < steps:
        present = coming
        coming = _sums_from(sums, block + UNROLL, last, UNROLL)
        for ahead in tl.static_range(UNROLL):
            chained = _scrambled(state, scramble) + present[ahead]
            state = tl.where(ahead <= last - block, chained, state)
        block += UNROLL

    result = _digest(state, keys, tl.load(piece), nbytes, live, ROWS)
    tl.store(_at(results_at, tl.int64) + rows, result, live)
    if CHECK:
        wrong = live & (result != tl.load(piece + 7))
        tl.debug_barrier()
        tl.store(piece + 1, 0, wrong)


@triton.jit
def apply_writes(table_at, count, base, row_bytes, unit, WORD: tl.constexpr, WORDS: tl.constexpr):
    """The table holds `count + 1` edges, `count` rows, `count` columns, and then the data.

    Write `i` copies the data between edges `i` and `i + 1`. Edges and columns count `unit` bytes.
    """
    write = _at(table_at, tl.int64) + tl.program_id(0)
    start = tl.load(write)
    words = (tl.load(write + 1) - start) * unit // WORD
    row, column = tl.load(write + count + 1), tl.load(write + 2 * count + 1)
    target = _words_at(base + row * row_bytes + column * unit, WORD)
    source = _words_at(table_at + 24 * count + 8 + start * unit, WORD)
    first = tl.program_id(1).to(tl.int64) * WORDS
    while first < words:
        index = first + tl.arange(0, WORDS)
        data = tl.load(source + index, index < words)
        tl.store(target + index, data, index < words)
        first += tl.num_programs(1) * WORDS


def settle_cache_keys(names: dict[str, object]) -> None:
    """Triton's key for a function depends on which of its helpers had their keys before it. So a
    process that needed its kernels in another order would miss Triton's cache on the disk."""
    for function in list(names.values()):
        if isinstance(function, triton.JITFunction):
            _ = function.cache_key


settle_cache_keys(globals())
