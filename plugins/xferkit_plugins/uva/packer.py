"""Launches the kernels that measure, pack and unpack pieces. See docs/packing.md."""

import struct
from typing import NamedTuple

import torch

from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Gpu, Kernel

ROW_BYTES = 8 * tables.PACKED_PIECE_WORDS
_ROW = struct.Struct("<8x5Q192s32x")

# A value's bytes, and how many low bits of its high byte are no part of its depth.
_CODES = {
    torch.bfloat16: (2, 0),
    torch.float16: (2, 3),
    torch.float8_e4m3fn: (1, 4),
    torch.uint8: (1, 4),
}
_SECTIONS = 16
_HASHING = {"BLOCKS": 32, "WARPS": 4}


def row(
    nbytes: int, start: int, layout_index: int, ids_index: int, count: int, sections: bytes
) -> bytes:
    """A piece's row, as `tables` describes it. Indices count words from the table's start.

    The kernels write to a row, so it serves one measuring, one packing or one unpacking.
    """
    return _ROW.pack(nbytes, start, layout_index, ids_index, count, sections)


class Batch(NamedTuple):
    """Sections `low` to `high` of `count` rows from `first`. A piece may have fewer sections.

    Those of row `first + i` lie back to back from `buffer_at + i * pitch`, and the buffer has slack
    behind it. Each row of the whole table has 192 bytes from `tables_at`, for its table of
    sections, and 8 zeroed bytes from `failed_at`.
    """

    table_at: int
    first: int
    count: int  # type: ignore[assignment]
    low: int
    high: int
    buffer_at: int
    pitch: int
    tables_at: int
    failed_at: int


class Packer:
    """Only enqueues on its stream. For one thread at a time, inside `with gpu:`.

    A piece's start and length are multiples of 1024, and `run` is what `tables.common_run` gives.
    """

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._keys = gpu.empty(len(tables.KEYS), stream)
        self._keys_at = self._keys.data_ptr()
        gpu.upload(stream, self._keys_at, tables.KEYS)
        # Triton's interpreter takes as long for a program of 16 tiles as for a program of one.
        self._warps = 1 if gpu.device_type == "cuda" else 16
        self._kernels: dict[tuple[str, torch.dtype, int], Kernel] = {}

    def can_pack(self, dtype: torch.dtype, run: int) -> bool:
        return dtype in _CODES and run >= 64

    def compile(self, dtype: torch.dtype, run: int, *, outward: bool) -> None:
        """Builds the kernels of one direction now, which would else hold up their first use."""
        for name in ("measure_tiles", "pack_tiles") if outward else ("unpack_tiles",):
            self._kernel(name, dtype, run)
        self._kernel("seal_sections" if outward else "check_sections", dtype)

    def measure(self, dtype: torch.dtype, run: int, batch: Batch) -> None:
        """Writes the ends that each row's packed sections will have. `low` is 0."""
        self._over_tiles("measure_tiles", dtype, run, batch, batch.tables_at)

    def pack(self, dtype: torch.dtype, run: int, batch: Batch) -> None:
        """Packs whole pieces up to the ends in their rows, and writes their tables of sections.

        A row fails if its value has changed since it was measured, and no longer fits.
        """
        table_at, first, count, _, _, buffer_at, pitch, tables_at, failed_at = batch
        self._over_tiles("pack_tiles", dtype, run, batch, buffer_at, pitch)
        arguments = (table_at, first, buffer_at, pitch, self._keys_at, tables_at, failed_at)
        self._kernel("seal_sections", dtype)(self._stream, _SECTIONS, count, *arguments)

    def unpack(self, dtype: torch.dtype, run: int, batch: Batch) -> None:
        """A row with a wrong checksum in this batch fails, and the batch leaves its pages alone."""
        table_at, first, count, low, high, buffer_at, pitch, _, failed_at = batch
        arguments = (table_at, first, low, buffer_at, pitch, self._keys_at, failed_at)
        self._kernel("check_sections", dtype)(self._stream, high - low, count, *arguments)
        self._over_tiles("unpack_tiles", dtype, run, batch, low, high, buffer_at, pitch)

    def _over_tiles(
        self, name: str, dtype: torch.dtype, run: int, batch: Batch, *arguments: int
    ) -> None:
        programs = (batch.high - batch.low) * 32 // (dtype.itemsize * self._warps)
        launch = self._kernel(name, dtype, run)
        launch(self._stream, programs, batch.count, batch.table_at, batch.first, *arguments)

    def _kernel(self, name: str, dtype: torch.dtype, run: int = 0) -> Kernel:
        """Without `run`, one that hashes sections."""
        if (kernel := self._kernels.get((name, dtype, run))) is None:
            width, kept = _CODES[dtype]
            shape = {"RUN": min(run, 256 * width), "WARPS": self._warps} if run else _HASHING
            kernel = self._kernels[name, dtype, run] = self._gpu.side_kernel(
                f"packing_kernels.{name}", [self._stream], WIDTH=width, KEPT=kept, **shape
            )
        return kernel
