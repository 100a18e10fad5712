"""The Triton kernels that pack and unpack. docs/packing.md describes the bytes and the terms.

A warp takes a tile, and each of its threads a lane. Threads work on whole words of two or four
values, and each writes and reads a stream of its own, so they hardly need each other. Only the
streams vary in length. A warp takes room for them from its section's count, with one atomic add.

`WIDTH` is a value's bytes, and `KEPT` the low bits of a high byte that are no part of a depth.
`RUN` bytes are contiguous in the pages, and are at most one row. Programs on axis 1 are pieces.
A few helpers are PTX on a GPU, and spell out what that does for Triton's interpreter.
"""

# Triton reads annotations as types of its own.
# mypy: disable-error-code="no-untyped-def, assignment, misc, var-annotated"

import triton
import triton.language as tl

from xferkit_plugins.uva import tables
from xferkit_plugins.uva.kernels import (
    _add_stripe,
    _at,
    _digest,
    _locate,
    _scrambled,
    _stripes_at,
    _swap_pairs,
    settle_cache_keys,
)

_PIECE_WORDS = tl.constexpr(tables.PACKED_PIECE_WORDS)
# Where a piece's row has the sections' ends, their checksums, and their counts of stream words.
_ENDS, _CHECKSUMS, _COUNTS = tl.constexpr(6), tl.constexpr(14), tl.constexpr(30)
_TABLE_BYTES = tl.constexpr(192)
_HEAD_BYTES = tl.constexpr(224)
_TOO_DEEP, _ESCAPE = tl.constexpr(0x78787878), tl.constexpr(8)
_EACH_BYTE = tl.constexpr(0x01010101)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _piece(table_at, first):
    return _at(table_at, tl.int64) + (first + tl.program_id(1)) * _PIECE_WORDS


@triton.jit
def _rows_in(piece, section, WIDTH: tl.constexpr):
    rows = tl.load(piece + 1).to(tl.int32) // (256 * WIDTH) - section * (1024 // WIDTH)
    return tl.minimum(tl.maximum(rows, 0), 1024 // WIDTH)


@triton.jit
def _own_tiles(piece, low, WIDTH: tl.constexpr, WARPS: tl.constexpr):
    """This program's section, the rows of that, and the first of the program's tiles in it."""
    tile = tl.program_id(0) * WARPS
    section = low.to(tl.int32) + tile // (32 // WIDTH)
    return section, _rows_in(piece, section, WIDTH), tile % (32 // WIDTH)


@triton.constexpr_function
def _band_bytes(width, kept):
    return 1024 * (width - 1) + 128 * (kept + 1)


@triton.jit
def _fixed_bytes(rows, WIDTH: tl.constexpr, KEPT: tl.constexpr):
    """What this many rows take without their streams."""
    return (rows + 31) // 32 * _HEAD_BYTES + (rows + 3) // 4 * _band_bytes(WIDTH, KEPT)


@triton.jit
def _room(piece, section, low, buffer_at, pitch):
    """The address and the length of a packed section."""
    ends = _at(piece + _ENDS, tl.int32)
    begin = tl.load(ends + section - 1, section > 0, 0)
    address = buffer_at + tl.program_id(1).to(tl.int64) * pitch
    return address + begin - tl.load(ends + low - 1, low > 0, 0), tl.load(ends + section) - begin


@triton.jit
def _take_words(piece, section, words):
    """Adds to a section's count, and gives what it was. No section has 65,536 words of streams."""
    shift = section % 2 * 16
    counts = _at(piece + _COUNTS, tl.int32) + section // 2
    return tl.atomic_add(counts, words << shift, sem="relaxed") >> shift & 0xFFFF


@triton.jit
def _length(piece, section, WIDTH: tl.constexpr, KEPT: tl.constexpr):
    """A section's bytes before its padding, once all its tiles have taken their words."""
    words = tl.load(_at(piece + _COUNTS, tl.uint16) + section, volatile=True).to(tl.int32)
    return _fixed_bytes(_rows_in(piece, section, WIDTH), WIDTH, KEPT) + 4 * words


@triton.jit
def _locate_runs(
    table_at,
    piece,
    section,
    rows,
    tile,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    WARPS: tl.constexpr,
):
    """The address of every run of these tiles. Rows past the end repeat the last."""
    runs = tl.arange(0, WARPS * 8192 * WIDTH // RUN)
    row = tl.minimum(tile * 32 + runs // (256 * WIDTH // RUN), rows - 1)
    offsets = (section << 18) + row * (256 * WIDTH) + runs % (256 * WIDTH // RUN) * RUN
    return _locate(_at(table_at, tl.int64), piece, offsets.to(tl.int64))


@triton.jit
def _words_from(addresses, COUNT: tl.constexpr):
    """Pointers to `COUNT` words from an address for each row and lane, by row.

    Only with two axes does every version of Triton give a lane to a thread.
    """
    words = _at(addresses, tl.uint32)[:, :, None] + tl.arange(0, COUNT)[None, None, :]
    words = tl.reshape(words, (addresses.shape[0], addresses.shape[1] * COUNT))
    return tl.max_contiguous(tl.multiple_of(words, (4, 4 * COUNT)), (1, COUNT))


@triton.jit
def _exist(row, rows, COUNT: tl.constexpr, WARPS: tl.constexpr):
    """The mask for `_words_from`, where `rows` are left from the program's first tile."""
    return row + tl.arange(0, 32 * WARPS * COUNT)[None, :] // (32 * COUNT) * 32 < rows


@triton.jit
def _put(base, index, words, mask):
    """A store that leaves each word with its thread. Triton's own would deal them out anew."""
    if _INTERPRETED:
        tl.store(base + index, words, mask)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b64 a; setp.ne.b32 p, $4, 0; mad.wide.s32 a, $2, 4, $1;"
            "@p st.global.b32 [a], $3; }",
            "=r,l,r,r,r",
            [base, index, words, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _funnel(low, high, shift):
    """The upper word of `high:low << shift % 32`."""
    if _INTERPRETED:
        word = ((high.to(tl.uint64) << 32 | low) << (shift & 31) >> 32).to(tl.uint32)
    else:
        word = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, shift], tl.uint32, True, 1
        )
    return word


@triton.jit
def _values_at(
    runs, row, WIDTH: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr, ROWS: tl.constexpr
):
    """Pointers to the words of `ROWS` rows from `row`, by row."""
    lanes = tl.arange(0, 32 * WARPS)[None, :]
    offsets = ((lanes // 32 * 32 + row + tl.arange(0, ROWS)[:, None]) * 32 + lanes % 32) * 8 * WIDTH
    found = tl.gather(runs, tl.reshape(offsets // RUN, (ROWS * 32 * WARPS,)), 0)
    return _words_from(tl.reshape(found, offsets.shape) + lanes * 8 * WIDTH % RUN, 2 * WIDTH)


@triton.jit
def _interleave(first, second):
    """Turns two words of 16-bit values into their low bytes and their high bytes, and back."""
    if _INTERPRETED:
        low = first & 0x00FF00FF | second << 8 & 0xFF00FF00
        high = first >> 8 & 0x00FF00FF | second & 0xFF00FF00
    else:
        low, high = tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, $3, 0x6240; prmt.b32 $1, $2, $3, 0x7351;",
            "=&r,=&r,r,r",
            [first, second],
            dtype=(tl.uint32, tl.uint32),
            is_pure=True,
            pack=1,
        )
    return low, high


@triton.jit
def _ceilings(top, drops, KEPT: tl.constexpr):
    """For the first and the second word of both groups of each lane."""
    roofs = ((top << 7 | 0x807F) * 0x10001)[None, :, None]
    drops = drops[None, :, None] >> (8 * tl.arange(0, 2)).to(tl.uint32)[None, None, :]
    first = roofs - (drops & 0x000F000F) * (32 << KEPT)
    return first, roofs - (drops >> 4 & 0x000F000F) * (32 << KEPT)


@triton.jit
def _distances(words, WIDTH: tl.constexpr, KEPT: tl.constexpr, LANES: tl.constexpr):
    """Each lane's top and drops, and the low and the high bytes by row, lane and group."""
    if WIDTH == 2:
        first, second = tl.split(tl.reshape(words, (32, LANES, 2, 2)))
    else:
        words = tl.reshape(words, (32, LANES, 2))
        first, second = words << 8 & 0xFF00FF00, words & 0xFF00FF00
    peaks = (
        tl.max(first << 17, 0) >> 17,
        tl.max(second << 17, 0) >> 17,
        tl.max(first << 1, 0) >> 17,
        tl.max(second << 1, 0) >> 17,
    )
    roof = tl.max(tl.maximum(tl.maximum(peaks[0], peaks[1]), tl.maximum(peaks[2], peaks[3])), 1)
    roof |= 127
    drops = tl.zeros((LANES, 2), tl.uint32)
    for place in tl.static_range(4):
        drop = tl.minimum((roof[:, None] - peaks[place]) >> (5 + KEPT), 15)
        drops |= drop << (place // 2 * 16 + place % 2 * 4)
    drops = tl.sum(drops << (8 * tl.arange(0, 2)).to(tl.uint32)[None, :], 1)
    over_first, over_second = _ceilings(roof >> 7, drops, KEPT)
    if WIDTH == 2:
        low, high = _interleave(over_first - first, over_second - second)
    else:
        low, high = words, _interleave(over_first, over_second)[1] - words
    return roof >> 7, drops, low, high


@triton.jit
def _sum_bytes(depths):
    """Of each lane, if no byte is over 7."""
    sums = tl.sum(depths, 0)
    sums = (sums & 0x00FF00FF) + (sums >> 8 & 0x00FF00FF)
    return tl.sum(sums * 0x10001 >> 16, 1).to(tl.int32)


@triton.jit
def _depths(high, rows, KEPT: tl.constexpr):
    """The depths of a tile with `rows` rows, and each lane's words of escapes and of codes."""
    bands = tl.minimum(tl.maximum(rows + 3, 0) // 4, 8)
    there = tl.arange(0, 32)[:, None, None] // 4 < bands[None, :, None]
    depths = high >> KEPT & tl.where(there, _EACH_BYTE * (127 >> KEPT), 0).to(tl.uint32)
    zeros, escapes = _sum_bytes(depths), tl.zeros(rows.shape, tl.int32)
    # Most tiles have no escape.
    if tl.max(tl.max(tl.max(depths & _TOO_DEEP, 0), 1)) != 0:
        escaped = depths & _TOO_DEEP != 0
        escapes = tl.sum(tl.sum(escaped.to(tl.int32), 0), 1)
        zeros = _sum_bytes(tl.where(escaped, 0, depths)) + _ESCAPE * escapes
    return depths, escapes, (zeros + 32 * bands + 31) // 32


@triton.jit
def measure_tiles(
    table_at,
    first,
    tables_at,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    RUN: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Counts the words of each section's streams. A piece's last program writes its ends."""
    piece = _piece(table_at, first)
    section, rows, tile = _own_tiles(piece, tl.full((), 0, tl.int32), WIDTH, WARPS)
    if tile * 32 < rows:
        runs = _locate_runs(table_at, piece, section, rows, tile, WIDTH, RUN, WARPS)
        values = tl.load(_values_at(runs, 0, WIDTH, RUN, WARPS, 32))
        high = _distances(values, WIDTH, KEPT, 32 * WARPS)[3]
        _, escapes, words = _depths(high, rows - (tile + tl.arange(0, 32 * WARPS) // 32) * 32, KEPT)
        _take_words(piece, section, tl.sum(escapes + words))

        programs = tl.cdiv(tl.load(piece + 1).to(tl.int32), WARPS * 8192 * WIDTH)
        if tl.atomic_add(piece, 1, sem="acq_rel") + 1 == tl.minimum(programs, tl.num_programs(0)):
            sections = tl.arange(0, 16)
            lengths = (_length(piece, sections, WIDTH, KEPT) + 255) // 256 * 256
            ends = _at(tables_at + (first + tl.program_id(1)) * _TABLE_BYTES, tl.int32)
            tl.store(ends + sections, tl.cumsum(lengths, 0))


@triton.jit
def _write_streams(depths, starts, escapes, words, LANES: tl.constexpr):
    """Each lane writes its escapes before the pointer in `starts`, and `words` of codes from it."""
    depths = tl.reshape(tl.permute(depths, (0, 2, 1)), (64, LANES))
    if tl.max(escapes) > 0:
        escaped = depths & _TOO_DEEP != 0
        _put(starts[None, :], tl.cumsum(tl.where(escaped, -1, 0), 0), depths, escaped)
        depths = tl.where(escaped, _ESCAPE, depths)

    # Each byte of this product is the place of a code's closing one.
    places = (depths + 0x01010100) * _EACH_BYTE
    zero, codes = tl.full((), 0, tl.uint32), tl.zeros(depths.shape, tl.uint32)
    for byte in tl.static_range(4):
        codes |= _funnel(zero, zero + 1, places >> 8 * byte)
    lengths = (places >> 24).to(tl.int32) + 1
    ends = tl.cumsum(lengths, 0)
    begins = ends - lengths
    spilled = _funnel(codes, zero, begins)
    codes = _funnel(zero, codes, begins) + spilled
    # A stream holds running sums of its words, so the group that fills a word has it all.
    at = begins >> 5
    fills = (at != ends >> 5) & (at < words[None, :])
    _put(starts[None, :], at, tl.cumsum(codes, 0) - spilled, fills)
    end = tl.sum(lengths, 0)
    _put(starts, end >> 5, tl.sum(codes, 0) - _funnel(zero, zero + 1, end), end >> 5 < words)


@triton.jit
def pack_tiles(
    table_at,
    first,
    buffer_at,
    pitch,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    RUN: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Reads each value once, so one that changes meanwhile cannot spoil the others.

    Tiles that no longer fit are counted but not written, and `seal_sections` reports them.
    """
    LANES: tl.constexpr = 32 * WARPS
    piece, low = _piece(table_at, first), tl.full((), 0, tl.int32)
    section, rows, tile = _own_tiles(piece, low, WIDTH, WARPS)
    if tile * 32 < rows:
        address, length = _room(piece, section, low, buffer_at, pitch)
        runs = _locate_runs(table_at, piece, section, rows, tile, WIDTH, RUN, WARPS)
        values = tl.load(_values_at(runs, 0, WIDTH, RUN, WARPS, 32))
        top, drops, lows, high = _distances(values, WIDTH, KEPT, LANES)

        lane, above = tl.arange(0, LANES) % 32, (tile + tl.arange(0, LANES) // 32) * 32
        fixed = _fixed_bytes(rows, WIDTH, KEPT)
        left = tl.where(fixed < length, rows - above, 0)
        head = address + above // 32 * _fixed_bytes(32, WIDTH, KEPT)
        BAND: tl.constexpr = _band_bytes(WIDTH, KEPT)
        if WIDTH == 2:
            row = tl.arange(0, 32)[:, None]
            lows_at = (head + _HEAD_BYTES + lane * 8)[None, :] + (row // 4 * BAND + row % 4 * 256)
            there = _exist(row // 4 * 4, tl.where(fixed < length, rows - tile * 32, 0), 2, WARPS)
            tl.store(_words_from(lows_at, 2), tl.reshape(lows, (32, 2 * LANES)), there)
        band = tl.arange(0, 8)[:, None]
        planes = (_at(head + _HEAD_BYTES + 1024 * (WIDTH - 1), tl.uint32) + lane)[None, :]
        shifts = tl.reshape(tl.arange(0, 8), (1, 4, 1, 2)).to(tl.uint32)
        for plane in tl.static_range(KEPT + 1):
            bits = tl.reshape(high, (8, 4, LANES, 2)) >> (plane if plane < KEPT else 7) & _EACH_BYTE
            bits = tl.sum(tl.sum(bits << shifts, 3), 1)
            _put(planes, band * (BAND // 4) + plane * 32, bits, band * 4 < left[None, :])

        depths, escapes, words = _depths(high, rows - above, KEPT)
        total = tl.sum(escapes + words)
        taken = _take_words(piece, section, total)
        if fixed + 4 * (taken + total) <= length:
            at = taken + tl.cumsum(escapes + words, 0) - words
            tl.store(_at(head, tl.uint32) + lane, drops, left > 0)
            tl.store(_at(head + 128, tl.uint16) + lane, at.to(tl.uint16), left > 0)
            tl.store(_at(head + 192, tl.uint8) + lane, top.to(tl.uint8), left > 0)

            _write_streams(depths, _at(address + fixed, tl.uint32) + at, escapes, words, LANES)


@triton.jit
def _load_blocks(address, first, whole, BLOCKS: tl.constexpr):
    """The 16 stripes of `BLOCKS` blocks. Block 0 stands in for those that are not `whole`."""
    blocks = first + tl.arange(0, BLOCKS)
    source, stripes = _stripes_at(address + tl.where(blocks < whole, blocks, 0) * 1024), ()
    for stripe in tl.static_range(16):
        stripes += (tl.load(source + stripe * 8),)
    return stripes


@triton.jit
def _chain(state, scramble, sums, block, stop, UNROLL: tl.constexpr):
    """Takes in the sums from `block`, as long as `UNROLL` more lie before `stop`."""
    while block + UNROLL <= stop:
        index = tl.full((1, 8), block, tl.int32)
        for ahead in tl.static_range(UNROLL):
            state = _scrambled(state + tl.gather(sums, index + ahead, 0), scramble)
        block += UNROLL
    return state, block


@triton.jit
def _checksum(address, nbytes, keys_at, BLOCKS: tl.constexpr):
    """Of one packed section. It chains the sums of `BLOCKS` blocks while it loads the next."""
    last = (nbytes - 1) // 1024
    stripes = _load_blocks(address, 0, last, BLOCKS)
    lanes = tl.arange(0, 8)[None, :]
    keys = _at(keys_at, tl.uint64) + 128 + lanes
    state, scramble = tl.load(keys), tl.load(keys + 8)

    # The last block is not scrambled, and its last stripe is left to `_digest`.
    offsets, zero = 64 * tl.arange(0, 16), tl.zeros((16, 8), tl.uint64)
    counts = (last * 1024 + offsets < nbytes - 64)[:, None]
    data = tl.load(_stripes_at(address + last * 1024 + offsets), counts)
    plain, mixed = _add_stripe(zero, zero, data, _stripes_at(keys_at + offsets), counts)
    rest = tl.sum(mixed + _swap_pairs(plain, 16), 0, keep_dims=True)

    stripe_keys, first = _stripes_at(tl.zeros((BLOCKS,), tl.int64) + keys_at), 0
    while first < last:
        plains, mixes = tl.zeros((BLOCKS, 8), tl.uint64), tl.zeros((BLOCKS, 8), tl.uint64)
        for stripe in tl.static_range(16):
            own = stripe_keys + stripe * 8
            plains, mixes = _add_stripe(plains, mixes, stripes[stripe], own, True)
        sums, stop = mixes + _swap_pairs(plains, BLOCKS), tl.minimum(last - first, BLOCKS)
        first += BLOCKS
        stripes = _load_blocks(address, first, last, BLOCKS)
        state, block = _chain(state, scramble, sums, stop * 0, stop, 8)
        state, block = _chain(state, scramble, sums, block, stop, 1)
    none = tl.zeros((1,), tl.int64)
    return tl.sum(_digest(state + rest, keys, none + address, none + nbytes, none == 0, 1))


@triton.jit
def seal_sections(
    table_at,
    first,
    buffer_at,
    pitch,
    keys_at,
    tables_at,
    failed_at,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Pads and hashes each of the 16 sections, and writes its part of the piece's table."""
    piece, section = _piece(table_at, first), tl.program_id(0)
    address, length = _room(piece, section, tl.full((), 0, tl.int32), buffer_at, pitch)
    used = _length(piece, section, WIDTH, KEPT)
    checksum = tl.full((), 0, tl.int64)
    if used > length:
        tl.store(_at(failed_at, tl.int64) + first + tl.program_id(1), 1)
    elif used > 0:
        while used < length:
            offsets = used + 4 * tl.arange(0, 128)
            tl.store(_at(address + offsets, tl.int32), 0, offsets < length)
            used += 512
        tl.debug_barrier()
        checksum = _checksum(address, length, keys_at, BLOCKS)
    table = tables_at + (first + tl.program_id(1)) * _TABLE_BYTES
    tl.store(_at(table, tl.int32) + section, tl.load(_at(piece + _ENDS, tl.int32) + section))
    tl.store(_at(table + 64, tl.int64) + section, checksum)


@triton.jit
def check_sections(
    table_at,
    first,
    low,
    buffer_at,
    pitch,
    keys_at,
    failed_at,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Sets a bit in the first word of a piece's row for each section that is not sound."""
    piece, section = _piece(table_at, first), low.to(tl.int32) + tl.program_id(0)
    rows = _rows_in(piece, section, WIDTH)
    if rows > 0:
        address, length = _room(piece, section, low, buffer_at, pitch)
        sound = length > _fixed_bytes(rows, WIDTH, KEPT)
        if sound:
            sound = _checksum(address, length, keys_at, BLOCKS) == tl.load(
                piece + _CHECKSUMS + section
            )
        if not sound:
            tl.atomic_or(_at(piece, tl.int32), 1 << section, sem="relaxed")
            tl.store(_at(failed_at, tl.int64) + first + tl.program_id(1), 1)


@triton.jit
def _read_group(streams, at, word, total, ahead, used):
    """`used` bits of `word` are read. `total` is its running sum, and `ahead`, from `at`, the next.

    Whatever the bits are, this moves on by at most one word.
    """
    following = ahead - total
    codes = ((following.to(tl.uint64) << 32 | word) >> used).to(tl.uint32)
    # As a float, a single bit has 127 plus its place in the exponent, and nothing else.
    places = tl.zeros(at.shape, tl.uint32)
    for byte in tl.static_range(4):
        rest = codes & (codes - 1)
        exponent = (codes ^ rest).to(tl.float32).to(tl.uint32, bitcast=True)
        places += exponent >> (23 - 8 * byte) if byte < 3 else exponent << 1
        codes = rest
    used += (places >> 24) - 126
    spent = used >= 32
    at += spent.to(tl.int32)
    word, total = tl.where(spent, following, word), tl.where(spent, ahead, total)
    ahead = tl.load(streams + at, spent, ahead)
    # A depth is the gap between a place and the one before it.
    return places * 0xFFFFFF01 - 0x0101017F, at, word, total, ahead, used & 31


@triton.jit
def _load_band(head, row, rows, WIDTH: tl.constexpr, KEPT: tl.constexpr, WARPS: tl.constexpr):
    """The low bytes and the planes of the band from `row`, if the tile has one there."""
    lanes, rows = tl.arange(0, 32 * WARPS), tl.where(row < 32, rows, 0)
    band = head + (_HEAD_BYTES + row // 4 * _band_bytes(WIDTH, KEPT))
    planes_at, planes = _at(band + 1024 * (WIDTH - 1), tl.uint32) + lanes % 32, ()
    for plane in tl.static_range(KEPT + 1):
        planes += (tl.load(planes_at + plane * 32, row + lanes // 32 * 32 < rows),)
    if WIDTH == 2:
        lows = _words_from((band + lanes % 32 * 8)[None, :] + tl.arange(0, 4)[:, None] * 256, 2)
        lows = tl.load(lows, _exist(row, rows, 2, WARPS))
    else:
        lows = planes[0]  # Values of one byte have none, and nothing reads this.
    return lows, planes


@triton.jit
def unpack_tiles(
    table_at,
    first,
    low,
    high,
    buffer_at,
    pitch,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    RUN: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Unpacks the pieces whose sections from `low` to `high` are all sound.

    Packed bytes never choose where it writes. They choose where a stream is read, but that stays
    within 65 words of a place in the section.
    """
    LANES: tl.constexpr = 32 * WARPS
    piece = _piece(table_at, first)
    section, rows, tile = _own_tiles(piece, low, WIDTH, WARPS)
    # The row's first word has the bits of `check_sections`.
    if (tile * 32 < rows) & (tl.load(piece) % (1 << high) >> low == 0):
        address, length = _room(piece, section, low, buffer_at, pitch)
        lane, above = tl.arange(0, LANES) % 32, (tile + tl.arange(0, LANES) // 32) * 32
        left, fixed = rows - above, _fixed_bytes(rows, WIDTH, KEPT)
        head = address + above // 32 * _fixed_bytes(32, WIDTH, KEPT)
        drops = tl.load(_at(head, tl.uint32) + lane, left > 0)
        start = tl.load(_at(head + 128, tl.uint16) + lane, left > 0, 0).to(tl.int32)
        top = tl.load(_at(head + 192, tl.uint8) + lane, left > 0).to(tl.uint32)
        coming = _load_band(head, 0, rows - tile * 32, WIDTH, KEPT, WARPS)
        streams, behind = _at(address + fixed, tl.uint32), tl.minimum(start, (length - fixed) // 4)
        at, used = behind + 1, tl.zeros((LANES,), tl.uint32)
        word, ahead = tl.load(streams + behind), tl.load(streams + at)
        total = word
        runs = _locate_runs(table_at, piece, section, rows, tile, WIDTH, RUN, WARPS)
        over_first, over_second = _ceilings(top, drops, KEPT)

        four = tl.arange(0, 4)[:, None]
        shifts = tl.reshape(tl.arange(0, 8), (4, 1, 2)).to(tl.uint32)
        row, stop = 0, tl.minimum(rows - tile * 32, 32)
        while row < stop:
            lows, planes = coming
            coming = _load_band(head, row + 4, rows - tile * 32, WIDTH, KEPT, WARPS)
            groups, deepest = (), tl.zeros((LANES,), tl.uint32)
            for _ in tl.static_range(8):
                depths, at, word, total, ahead, used = _read_group(
                    streams, at, word, total, ahead, used
                )
                groups += (depths,)
                deepest |= depths
            # Most bands have no escape.
            if tl.max(deepest & _ESCAPE) != 0:
                whole = ()
                for group in tl.static_range(8):
                    escaped = groups[group] == _ESCAPE
                    behind -= escaped.to(tl.int32)
                    whole += (tl.load(streams + behind, escaped, groups[group]),)
                groups = whole
            even = tl.join(tl.join(groups[0], groups[4]), tl.join(groups[2], groups[6]))
            odd = tl.join(tl.join(groups[1], groups[5]), tl.join(groups[3], groups[7]))
            highs = tl.permute(tl.reshape(tl.join(even, odd), (LANES, 4, 2)), (1, 0, 2)) << KEPT
            for plane in tl.static_range(KEPT + 1):
                bits = planes[plane][None, :, None] >> shifts & _EACH_BYTE
                highs |= bits << (plane if plane < KEPT else 7)
            if WIDTH == 2:
                under_first, under_second = _interleave(tl.reshape(lows, highs.shape), highs)
                values = tl.join(over_first - under_first, over_second - under_second)
            else:
                values = _interleave(over_first, over_second)[1] - highs
            values = tl.reshape(values, (4, LANES * 2 * WIDTH))
            there = _exist(row + four, rows - tile * 32, 2 * WIDTH, WARPS)
            tl.store(_values_at(runs, row, WIDTH, RUN, WARPS, 4), values, there)
            row += 4


settle_cache_keys(globals())
