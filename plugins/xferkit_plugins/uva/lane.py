"""A stream and its buffers, which take one batch of pieces at a time.

A gather packs the pieces into a buffer on the GPU, and DMA takes them to their slots; a scatter
goes the other way. No kernel touches a slot on the host: one that does keeps its multiprocessor for
as long as the link takes, and that slows the model.
"""

import itertools
import math
import struct
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch

from xferkit import Blocks, PagedCache, Piece, Region
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Gpu, Kernel
from xferkit_plugins.uva.tables import PIECE_WORDS, Layout

Ids = npt.NDArray[np.int64]
# Slots and buffer as `(address, pitch)`, then the bytes in a row, and the rows.
Copy = tuple[tuple[int, int], tuple[int, int], int, int]

MAX_PIECES = 1024
_ROW = struct.Struct(f"{PIECE_WORDS}Q")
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
        self._count = self._longest = self._moving = 0

    def gather(self, pieces: Sequence[Piece], hashed: bool) -> None:
        packed, lengths, copies = self._place(pieces)
        table, run = self._describe(pieces, packed, lengths, None)
        self._copy(table, run, gather=True)
        # DMA first: beside a busy model, each kernel waits its turn.
        for slots, buffer, nbytes, rows in copies:
            self._dma(slots, buffer, nbytes, rows)
        if hashed:
            self._hash(table, summed=run >= 64, check=False)

    def scatter(self, pieces: Sequence[Piece], checksums: Sequence[int] | None) -> None:
        packed, lengths, copies = self._place(pieces)
        for slots, buffer, nbytes, rows in copies:
            self._dma(buffer, slots, nbytes, rows)
        table, run = self._describe(pieces, packed, lengths, checksums)
        if checksums is not None:
            self._hash(table, summed=False, check=True)
        self._copy(table, run, gather=False)

    def finish(self) -> list[int]:
        """Waits for the batch. Gives the checksums of its long pieces, if it hashed them."""
        if self._moving >= _WORTH_SLEEPING:
            self._done.wait_for(self._stream)
        else:
            self._gpu.drain(self._stream)
        return self._checksums[: self._count].tolist()

    # The two below use lists, not numpy, which would give up the GIL at every other step.

    def _place(self, pieces: Sequence[Piece]) -> tuple[list[int], list[int], list[Copy]]:
        """Where on the GPU each piece is packed, its length, and the DMAs to or from there."""
        slots = [piece.slot for piece in pieces]
        lengths = [slot.nbytes for slot in slots]
        regions = [slot.region for slot in slots]
        addresses = [slot.region.address + slot.offset for slot in slots]
        far: Sequence[int] = range(len(slots))
        if near := {region for region in set(regions) if self._is_near(region)}:
            far = [i for i in far if regions[i] not in near or addresses[i] % 16]
        far = sorted(far, key=addresses.__getitem__)
        self._moving = sum(map(lengths.__getitem__, far)) + _ALIGNMENT * len(far)
        packed, at, copies = addresses.copy(), self._buffer("packed", self._moving), []
        for run, pitch in _even_runs(far, addresses, lengths, regions):
            size = lengths[run[0]]
            step = -(-size // _ALIGNMENT) * _ALIGNMENT
            copies.append(((addresses[run[0]], pitch), (at, step), size, len(run)))
            for i in run:
                packed[i] = at
                at += step
        return packed, lengths, copies

    def _describe(
        self,
        pieces: Sequence[Piece],
        packed: list[int],
        lengths: list[int],
        checksums: Sequence[int] | None,
    ) -> tuple[int, int]:
        """Uploads the table. Gives its address, and how many bytes can be copied as one."""
        layouts, ids = _layouts_and_ids(pieces)
        places = dict.fromkeys(layouts, 0)
        end = len(pieces) * PIECE_WORDS
        for layout in places:
            places[layout] = end
            end += len(layout.words) // 8
        starts, counts = [piece.start for piece in pieces], list(map(len, ids))
        sums = [-(-length // 1024) * 64 for length in lengths]
        columns = (
            packed,
            lengths,
            starts,
            map(places.__getitem__, layouts),
            itertools.accumulate(counts[:-1], initial=end),
            counts,
            itertools.accumulate(sums[:-1], initial=self._buffer("sums", sum(sums))),
            checksums or lengths,
        )
        rows = map(_ROW.pack, *columns)
        table = b"".join([*rows, *[one.words for one in places], *[one.tobytes() for one in ids]])
        self._count, self._longest = len(pieces), max(lengths)
        run = math.gcd(*(one.run for one in places), *set(lengths), *set(starts))
        alignment = min(one.alignment for one in places)
        if run < 64 or alignment < 16:
            run = min(run, alignment, 8)
        return self._upload("table", table), run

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

    def _upload(self, name: str, data: bytes) -> int:
        address = self._buffer(name, len(data))
        self._gpu.upload(self._stream, address, data)
        return address


def _layouts_and_ids(pieces: Sequence[Piece]) -> tuple[list[Layout], list[Ids]]:
    known: dict[int, Layout] = {}
    layouts, ids = [], []
    for piece in pieces:
        value = piece.value
        if isinstance(value, Blocks):
            if (layout := known.get(id(cache := value.cache))) is None:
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
    order: list[int], addresses: Sequence[int], sizes: Sequence[int], regions: Sequence[Region]
) -> Iterator[tuple[list[int], int]]:
    """Cuts `order` into runs of equal slots at even steps in one region, each with its step."""
    run: list[int] = []
    previous = pitch = size = 0
    region = None
    for i in order:
        step = addresses[i] - previous
        if sizes[i] == size and regions[i] is region and step == (pitch or max(step, size)):
            run.append(i)
            pitch = step
        else:
            if run:
                yield run, pitch
            run, pitch, size, region = [i], 0, sizes[i], regions[i]
        previous += step
    if run:
        yield run, pitch
