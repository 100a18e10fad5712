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
from typing import NamedTuple

import numpy as np
import torch

from xferkit import Blocks, PagedCache, Piece, Region
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Gpu, Kernel
from xferkit_plugins.uva.tables import PIECE_WORDS, Layout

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


class Batch(NamedTuple):
    """Pieces by column."""

    values: Sequence[Blocks | torch.Tensor]
    starts: Sequence[int]
    regions: Sequence[Region]
    offsets: Sequence[int]
    lengths: Sequence[int]

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Batch":
        values, starts, slots = zip(*pieces, strict=True)
        return cls(values, starts, *zip(*slots, strict=True))

    def cut(self, some: slice) -> "Batch":
        return Batch(*(column[some] for column in self))  # type: ignore[arg-type]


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

    def gather(self, batch: Batch, hashed: bool) -> None:
        packed, copies = self._place(batch)
        table, run = self._describe(batch, packed, None)
        self._copy(table, run, gather=True)
        # DMA first: beside a busy model, each kernel waits its turn.
        for slots, buffer, nbytes, rows in copies:
            self._dma(slots, buffer, nbytes, rows)
        if hashed:
            self._hash(table, summed=run >= 64, check=False)

    def scatter(self, batch: Batch, checksums: Sequence[int] | None) -> None:
        packed, copies = self._place(batch)
        for slots, buffer, nbytes, rows in copies:
            self._dma(buffer, slots, nbytes, rows)
        table, run = self._describe(batch, packed, checksums)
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

    def _place(self, batch: Batch) -> tuple[list[int], list[Copy]]:
        """Where on the GPU each piece is packed, and the DMAs to or from there."""
        _, _, regions, offsets, lengths = batch
        packed, far, copies = list(offsets), [], []
        for region in (distinct := set(regions)):
            own: Sequence[int] = range(len(packed))
            if len(distinct) > 1:
                own = [i for i in own if regions[i] is region]
            if not region.on_host and region.device == self._gpu.device:
                for i in own:
                    packed[i] += region.address
                own = [i for i in own if packed[i] % 16]
            far += [(region, *run) for run in _even_runs(own, offsets, lengths)]
        self._moving = sum(_padded(lengths[run[0]]) * len(run) for _, run, _ in far)
        at = self._buffer("packed", self._moving)
        for region, run, pitch in far:
            size = lengths[run[0]]
            step = _padded(size)
            copies.append(((region.address + offsets[run[0]], pitch), (at, step), size, len(run)))
            for i in run:
                packed[i] = at
                at += step
        return packed, copies

    def _describe(
        self, batch: Batch, packed: list[int], checksums: Sequence[int] | None
    ) -> tuple[int, int]:
        """Uploads the table. Gives its address, and how many bytes can be copied as one."""
        values, starts, _, _, lengths = batch
        owners = [one.cache if isinstance(one, Blocks) else one for one in values]
        ids = [one.ids if isinstance(one, Blocks) else _ONE_BLOCK for one in values]
        keys, counts = list(map(id, owners)), list(map(len, ids))
        layouts, places, end = [], {}, len(values) * PIECE_WORDS
        for key, owner in dict(zip(keys, owners, strict=True)).items():
            layouts.append(_layout(owner))
            places[key] = end
            end += len(layouts[-1].words) // 8
        sizes = {length: _padded(length) // 16 for length in set(lengths)}
        sums = list(map(sizes.__getitem__, lengths))
        rows = map(
            _ROW.pack,
            packed,
            lengths,
            starts,
            map(places.__getitem__, keys),
            itertools.accumulate(counts, initial=end),
            counts,
            itertools.accumulate(sums, initial=self._buffer("sums", sum(sums))),
            checksums or lengths,
        )
        table = b"".join([*rows, *[one.words for one in layouts], *map(np.ndarray.tobytes, ids)])
        self._count, self._longest = len(values), max(sizes)
        run = math.gcd(*(one.run for one in layouts), *sizes, *set(starts))
        alignment = min(one.alignment for one in layouts)
        if run < 64 or alignment < 16:
            run = min(run, alignment, 8)
        return self._upload("table", table), run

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
            self._kernels[key] = self._gpu.kernel(name, may_wait=False, **constants)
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


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _layout(owner: PagedCache | torch.Tensor) -> Layout:
    if isinstance(owner, torch.Tensor):
        return tables.describe([owner.unsqueeze(0)])
    if (layout := _layouts.get(owner)) is None:
        layout = _layouts[owner] = tables.describe(owner.layers)
    return layout


def _even_runs(
    which: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> Iterator[tuple[list[int], int]]:
    """Cuts these slots of one region into runs of equal ones at even steps, each with its step."""
    run: list[int] = []
    previous = pitch = size = 0
    for i in sorted(which, key=offsets.__getitem__):
        step = offsets[i] - previous
        if sizes[i] == size and step == (pitch or max(step, size)):
            run.append(i)
            pitch = step
        else:
            if run:
                yield run, pitch
            run, pitch, size = [i], 0, sizes[i]
        previous += step
    if run:
        yield run, pitch
