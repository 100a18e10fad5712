"""A stream and its buffers, which take one batch of pieces at a time.

A gather packs the pieces into a buffer on the GPU, and DMA takes them to their slots; a scatter
goes the other way. No kernel touches a slot on the host: one that does keeps its multiprocessor for
as long as the link takes, and that slows the model.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from xferkit import Blocks, PagedCache, Piece, Region
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Gpu, Kernel
from xferkit_plugins.uva.tables import PIECE_WORDS, Layout, Words

MAX_PIECES = 1024
_ALIGNMENT = 1024
_STRIPE_ROWS, _WORDS, _HASH_ROWS, _UNROLL = 32, 256, 16, 32
# Waking from a sleep takes about as long as moving this much.
_WORTH_SLEEPING = 4 << 20
_ONE_BLOCK = np.zeros(1, dtype=np.int64)

_layouts: weakref.WeakKeyDictionary[PagedCache, Layout] = weakref.WeakKeyDictionary()


class Lane:
    """Its owner calls `gather` or `scatter`, then `finish`, all inside `with gpu:`."""

    def __init__(self, gpu: Gpu, name: object) -> None:
        self._gpu = gpu
        self._stream = gpu.own_stream(name)
        self._done = gpu.event()
        self._kernels: dict[object, Kernel] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        host, self._results = gpu.mapped(8 * MAX_PIECES)
        self._checksums = host.numpy().view(np.uint64)
        self._keys = self._upload("keys", tables.KEYS)
        self._table = _ONE_BLOCK
        self._count = self._longest = self._moving = 0

    def gather(self, pieces: Sequence[Piece], hashed: bool) -> None:
        table, run, copies = self._prepare(pieces, None)
        self._copy(table, run, gather=True)
        # DMA first: beside a busy model, each kernel waits its turn.
        for slots, packed, nbytes, rows in copies:
            self._dma(slots, packed, nbytes, rows)
        if hashed:
            self._hash(table, summed=run >= 64, check=False)

    def scatter(self, pieces: Sequence[Piece], checksums: Sequence[int] | None) -> None:
        table, run, copies = self._prepare(pieces, checksums)
        for slots, packed, nbytes, rows in copies:
            self._dma(packed, slots, nbytes, rows)
        if checksums is not None:
            self._hash(table, summed=False, check=True)
        self._copy(table, run, gather=False)

    def finish(self) -> list[int]:
        """Waits for the batch. Gives the checksums of its long pieces, if it hashed them."""
        if self._moving >= _WORTH_SLEEPING:
            self._done.record(self._stream)
            self._done.wait()
        else:
            self._gpu.drain(self._stream)
        return self._checksums[: self._count].tolist()

    def _prepare(
        self, pieces: Sequence[Piece], checksums: Sequence[int] | None
    ) -> tuple[int, int, list[tuple[tuple[int, int], tuple[int, int], int, int]]]:
        """Uploads the table. Gives its address, the bytes that can be copied as one, and DMAs."""
        layouts, ids = _describe(pieces)
        places: dict[Layout, int] = {}
        end = len(pieces) * PIECE_WORDS
        for layout in dict.fromkeys(layouts):
            places[layout] = end
            end += len(layout.words)
        slots = [piece.slot for piece in pieces]
        lengths = [slot.nbytes for slot in slots]
        starts = [piece.start for piece in pieces]
        addresses = [slot.region.address + slot.offset for slot in slots]
        regions = [slot.region for slot in slots]
        near = {region for region in set(regions) if self._is_near(region)}
        far = [i for i, region in enumerate(regions) if region not in near or addresses[i] % 16]
        far.sort(key=addresses.__getitem__)
        self._moving = sum([lengths[i] for i in far]) + _ALIGNMENT * len(far)
        packed, at = addresses.copy(), self._buffer("packed", self._moving)
        for i in far:
            packed[i] = at
            at += -(-lengths[i] // _ALIGNMENT) * _ALIGNMENT
        sums = [-(-length // 1024) * 64 for length in lengths]
        counts = list(map(len, ids))
        rows = np.zeros((len(pieces), PIECE_WORDS), dtype=np.int64)
        rows.T[:7] = (
            packed,
            lengths,
            starts,
            [places[layout] for layout in layouts],
            list(itertools.accumulate(counts[:-1], initial=end)),
            counts,
            list(itertools.accumulate(sums[:-1], initial=self._buffer("sums", sum(sums)))),
        )
        if checksums is not None:
            rows.view(np.uint64)[:, 7] = np.array(checksums, dtype=np.uint64)
        # Joined as bytes, since numpy would give up the GIL for each array.
        joined = b"".join([rows.data, *[one.words.data for one in places], *[i.data for i in ids]])
        self._table = np.frombuffer(joined, dtype=np.int64)
        self._count, self._longest = len(pieces), max(lengths)
        run = math.gcd(*(one.run for one in places), *lengths, *starts)
        alignment = min(one.alignment for one in places)
        if run < 64 or alignment < 16:
            run = min(run, alignment, 8)
        copies = [
            ((addresses[i], pitch), (packed[i], -(-size // _ALIGNMENT) * _ALIGNMENT), size, count)
            for i, size, pitch, count in _even_runs(far, addresses, lengths, regions)
        ]
        return self._upload("table", self._table), run, copies

    def _is_near(self, region: Region) -> bool:
        return not region.on_host and region.device == self._gpu.device

    def _copy(self, table: int, run: int, *, gather: bool) -> None:
        if run >= 64:
            # Few variants, since each takes a second to compile.
            self._stripes(table, 1024 if run == 1024 else 256 if run >= 256 else 64, gather)
        else:
            launch = self._kernel("copy_words", WORD=run, GATHER=gather, WORDS=_WORDS)
            launch(self._stream, -(-self._longest // (run * _WORDS)), self._count, table)

    def _stripes(self, table: int, run: int, gather: bool | None) -> None:
        ways = {"GATHER": gather is True, "SCATTER": gather is False}
        launch = self._kernel("copy_stripes", RUN=run, **ways, ROWS=_STRIPE_ROWS)
        programs = -(-self._longest // (1024 * _STRIPE_ROWS))
        launch(self._stream, programs, self._count, table, self._keys)

    def _hash(self, table: int, *, summed: bool, check: bool) -> None:
        if not summed:
            self._stripes(table, 1024, None)
        launch = self._kernel("finish_hashes", CHECK=check, ROWS=_HASH_ROWS, UNROLL=_UNROLL)
        arguments = (self._results.data_ptr(), self._count, -(-self._longest // 1024))
        launch(self._stream, -(-self._count // _HASH_ROWS), 1, table, self._keys, *arguments)

    def _dma(self, target: tuple[int, int], source: tuple[int, int], size: int, rows: int) -> None:
        if rows == 1 or target[1] == source[1] == size:
            self._gpu.copy(self._stream, target[0], source[0], size * rows)
        else:
            self._gpu.copy_rows(self._stream, target, source, size, rows)

    def _kernel(self, name: str, **constants: int) -> Kernel:
        key = (name, *constants.values())
        if key not in self._kernels:
            self._kernels[key] = self._gpu.kernel(name, **constants)
        return self._kernels[key]

    def _buffer(self, name: str, nbytes: int) -> int:
        if name not in self._buffers or self._buffers[name].numel() < nbytes:
            self._buffers.pop(name, None)
            step = 1 << max(nbytes.bit_length() - 4, 16)
            self._buffers[name] = self._gpu.empty((nbytes // step + 1) * step, self._stream)
        return self._buffers[name].data_ptr()

    def _upload(self, name: str, words: Words) -> int:
        address = self._buffer(name, words.nbytes)
        self._gpu.copy(self._stream, address, words.__array_interface__["data"][0], words.nbytes)
        return address


def _describe(pieces: Sequence[Piece]) -> tuple[list[Layout], list[Words]]:
    known: dict[int, Layout] = {}
    layouts, ids = [], []
    for piece in pieces:
        value = piece.value
        if isinstance(value, Blocks):
            cache = value.cache
            if (layout := known.get(id(cache))) is None:
                if (layout := _layouts.get(cache)) is None:
                    layout = _layouts[cache] = tables.describe(cache.layers)
                known[id(cache)] = layout
            ids.append(value.ids)
        else:
            if (layout := known.get(id(value))) is None:
                layout = known[id(value)] = tables.describe([value.unsqueeze(0)])
            ids.append(_ONE_BLOCK)
        layouts.append(layout)
    return layouts, ids


def _even_runs(
    order: Sequence[int], addresses: Sequence[int], sizes: Sequence[int], regions: Sequence[object]
) -> Iterator[tuple[int, int, int, int]]:
    """`(first, size, pitch, count)` for each run of equal slots at even steps in one region."""
    at = 0
    while at < len(order):
        first = previous = order[at]
        size, region, pitch, end = sizes[first], regions[first], 0, at + 1
        while end < len(order):
            i = order[end]
            step = addresses[i] - addresses[previous]
            pitch = pitch or step
            if step != pitch or step < size or sizes[i] != size or regions[i] is not region:
                break
            previous = i
            end += 1
        yield first, size, pitch, end - at
        at = end
