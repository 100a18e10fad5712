"""Tensors whose row writes are collected on the host, and applied by one kernel launch."""

import array
import contextlib
import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from xferkit import InputError
from xferkit_plugins.uva import cuda
from xferkit_plugins.uva.buffers import (
    Device,
    Ring,
    Shape,
    UvaBuffer,
    concurrency_of,
    find_gpu,
    numpy_dtype,
    shape_of,
)

# Pinned memory: as the host sees it, the address at which the GPU does, and its owner.
_Slot = tuple[memoryview, int, torch.Tensor]

_WORDS = 1024
_MAX_PACKERS = 4096
_MAX_PROGRAMS_A_WRITE = 64
_FIRST_SLOT_BYTES = 1 << 16
_CACHE_LINE = 128
# Lists of these dtypes go straight into an `array`, which refuses a number that does not fit.
_TYPECODES = {
    torch.uint8: "B",
    torch.int8: "b",
    torch.uint16: "H",
    torch.int16: "h",
    torch.uint32: "I",
    torch.int32: "i",
    torch.uint64: "Q",
    torch.int64: "q",
    torch.float32: "f",
    torch.float64: "d",
}

# `array` reads a list fastest, but only as unsigned numbers, and those then need a check.
_LONG = 512


class _Packers(dict[int, Callable[..., bytes]]):
    """For each count, a function that packs so many numbers."""

    def __init__(self, code: str) -> None:
        self._code = code

    def __missing__(self, count: int) -> Callable[..., bytes]:
        if len(self) >= _MAX_PACKERS:
            self.clear()
        pack = self[count] = struct.Struct(f"{count}{self._code}").pack
        return pack


_PACKERS = {code: _Packers(code) for code in _TYPECODES.values()}


class _Writes(NamedTuple):
    """What the kernel takes: see `kernels.apply_writes`. No two of these writes overlap."""

    edges: list[int]
    rows: list[int]
    columns: list[int]
    data: list[bytes]
    base: int
    row_bytes: int
    unit: int

    def addresses(self) -> list[int]:
        places = zip(self.rows, self.columns, strict=True)
        return [self.base + row * self.row_bytes + column * self.unit for row, column in places]


class StagedWriteTensor:
    """A zeroed tensor, `gpu`, that is changed by staged writes. For one thread at a time.

    A row is all that lies under one index of axis 0, flattened. With `uva_instead_of_gpu` the
    tensor lives in pinned host memory, which suits a large one that is seldom read.
    """

    def __init__(
        self,
        size: Shape,
        dtype: torch.dtype,
        device: Device,
        max_concurrency: int | None = None,
        uva_instead_of_gpu: bool = False,
    ) -> None:
        shape = shape_of(size)
        gpu = find_gpu(device)
        self.num_rows, self.dtype = shape[0], dtype
        self.device = gpu.device if gpu else torch.device("cpu")
        self.max_concurrency = concurrency_of(max_concurrency)
        if uva_instead_of_gpu:
            self._tensor = UvaBuffer(shape, dtype, device=self.device).uva()
        else:
            self._tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self._width = math.prod(shape[1:])
        self._address, self._unit = self._tensor.data_ptr(), dtype.itemsize
        self._numpy_dtype = numpy_dtype(dtype)
        self._code = _TYPECODES.get(dtype, "B")
        self._packers = _PACKERS[self._code]
        self._quick_type = list if dtype in _TYPECODES else None
        self._writer = _WriteLauncher(gpu, self.max_concurrency)
        self._writer.prepare(dtype.itemsize)
        self.clear_staged_writes()

    @property
    def gpu(self) -> torch.Tensor:
        return self._tensor

    def stage_write(self, index: int, start: int, x: Iterable[Any]) -> None:
        """Stages `gpu[index, start : start + len(x)] = x`. The values are copied at once."""
        given: Any = x
        # The usual call. Anything else, and anything wrong, goes the long way below.
        if type(given) is self._quick_type and type(index) is int and type(start) is int:
            count = len(given)
            if 0 <= index < self.num_rows and 0 <= start <= self._width - count and count < _LONG:
                try:
                    self._data.append(self._packers[count](*given))
                except (TypeError, OverflowError, struct.error):
                    pass
                else:
                    self._places += index, start, count
                    return
        index, start, data = _whole(index), _whole(start), self._encode(x)
        count = len(data) // self._unit
        if not (0 <= index < self.num_rows and 0 <= start <= self._width - count):
            raise OutOfBounds(
                f"cannot write {count} values to row {index} from column {start}: this tensor has "
                f"{self.num_rows} rows of {self._width}"
            )
        self._data.append(data)
        self._places += index, start, count

    def stage_write_elem(self, index: int, x: complex) -> None:
        """Stages a write of one value to the start of a row."""
        self.stage_write(index, 0, [x])

    def apply_write(self) -> None:
        """Enqueues the staged writes on the current stream. Where they overlap, the last wins."""
        if self._data:
            self._writer.apply(self._staged())
            self.clear_staged_writes()

    def clear_staged_writes(self) -> None:
        self._places: list[int] = []  # A row, a column and a length for each write.
        self._data: list[bytes] = []

    def _staged(self) -> _Writes:
        unit, places = self._unit, self._places
        edges, rows = [0, *accumulate(places[2::3])], places[::3]
        writes = _Writes(
            edges, rows, places[1::3], self._data, self._address, self._width * unit, unit
        )
        return writes if len(set(rows)) == len(rows) else _last_wins(writes)

    def _encode(self, x: Any) -> bytes:
        """Arrays and tensors are cast as torch casts. Python's numbers must fit the dtype."""
        try:
            if not isinstance(x, np.ndarray | torch.Tensor | array.array):
                if self._quick_type:
                    return _pack(x if type(x) is list else list(x), self._code)
                x = list(x)
            if not isinstance(x, torch.Tensor) and (x := np.asarray(x)).dtype.kind not in "biufc":
                raise ValueError(f"they are {x.dtype}, not numbers")
            if x.ndim != 1:
                raise ValueError(f"they have {x.ndim} dimensions, not 1")
            if isinstance(x, np.ndarray):
                if self._numpy_dtype is not None:
                    return x.astype(self._numpy_dtype, copy=False).tobytes()
                x = torch.from_numpy(x.copy())
            flat = torch.empty(len(x), dtype=self.dtype, device="cpu").copy_(x.detach())
            return flat.view(torch.uint8).numpy().tobytes() if len(x) else b""
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"cannot stage these values as {self.dtype}: {error}") from None


class OutOfBounds(InputError, IndexError):
    """A staged write does not lie within its tensor."""


class FusedStagedWriter:
    """Applies the staged writes of several tensors, of any dtypes, with one launch."""

    def __init__(
        self, device: Device, max_writes: int = 0, max_concurrency: int | None = None
    ) -> None:
        gpu = find_gpu(device)
        self.device = gpu.device if gpu else torch.device("cpu")
        self._writer = _WriteLauncher(gpu, concurrency_of(max_concurrency), 32 * max_writes)

    def apply(
        self,
        tensors: Sequence[StagedWriteTensor],
        output_ptrs: torch.Tensor | None = None,
        output_strides: torch.Tensor | None = None,
    ) -> None:
        """The last two arguments are vLLM's. They are not read: each tensor knows its address."""
        for tensor in tensors:
            if tensor.device != self.device:
                raise InputError(f"this writer is on {self.device}, a tensor on {tensor.device}")
        if each := [tensor._staged() for tensor in dict.fromkeys(tensors) if tensor._data]:
            unit, edges, addresses = min(writes.unit for writes in each), [0], []
            for writes in each:
                shift, scale = edges.pop(), writes.unit // unit
                edges += [shift + edge * scale for edge in writes.edges]
                addresses += writes.addresses()
            data = [one for writes in each for one in writes.data]
            self._writer.apply(_Writes(edges, addresses, [0] * len(addresses), data, 0, 1, unit))
        for tensor in tensors:
            tensor.clear_staged_writes()


class _WriteLauncher:
    """Packs writes and their data into pinned memory, and launches the kernel on it.

    A slot serves launch after launch until it is full, so few of them pay for a fence.
    """

    def __init__(self, gpu: cuda.Gpu | None, slots: int, slot_bytes: int = 0) -> None:
        self._gpu = gpu
        self._kernels: dict[int, cuda.Kernel] = {}
        self._entry: tuple[int, _Slot, list[cuda.Event]] | None = None
        self._used = self._stream = 0
        if gpu:
            make = functools.partial(_slot, gpu)
            self._ring = Ring(gpu, make, max(slot_bytes, _FIRST_SLOT_BYTES), slots)

    def prepare(self, unit: int) -> None:
        if self._gpu:
            self._kernels[unit] = self._gpu.kernel("apply_writes", WORD=min(unit, 8), WORDS=_WORDS)

    def apply(self, writes: _Writes) -> None:
        edges, rows, columns, values, base, row_bytes, unit = writes
        gpu, count, data = self._gpu, len(rows), b"".join(values)
        if gpu is None:
            for address, (start, end) in zip(writes.addresses(), pairwise(edges), strict=True):
                ctypes.memmove(address, data[start * unit : end * unit], (end - start) * unit)
            return
        if not data:
            return
        if unit not in self._kernels:
            self.prepare(unit)
        table = _PACKERS["Q"][3 * count + 1](*edges, *rows, *columns)
        size = len(table) + len(data)
        # Each write gets as many programs as one of average length needs. Longer ones loop.
        programs = min(-(-edges[-1] // (count * _WORDS)), _MAX_PROGRAMS_A_WRITE)
        stream = gpu.current_stream()
        with gpu:
            if self._entry and (stream != self._stream or self._used + size > self._entry[0]):
                self._ring.retire(self._entry, self._stream)
                self._entry = None
            if not self._entry:
                self._entry, self._used, self._stream = self._ring.take(size), 0, stream
            (view, address, _), at = self._entry[1], self._used
            self._used += size + -size % _CACHE_LINE
            view[at : at + len(table)], view[at + len(table) : at + size] = table, data
            self._kernels[unit](stream, count, programs, address + at, count, base, row_bytes, unit)


def _slot(gpu: cuda.Gpu, nbytes: int) -> _Slot:
    host, seen = gpu.mapped(nbytes)
    return host.numpy().data, seen.data_ptr(), seen


def _pack(numbers: list[Any], code: str) -> bytes:
    if code in "iq" and len(numbers) >= _LONG:
        with contextlib.suppress(OverflowError):
            data = array.array(code.upper(), numbers)
            if np.frombuffer(data, code).min() >= 0:
                return data.tobytes()
    return array.array(code, numbers).tobytes()


def _whole(number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InputError(f"a row or a column must be an integer, not {number!r:.80}") from None


def _last_wins(writes: _Writes) -> _Writes:
    """The same outcome from writes that do not overlap, since the kernel runs them in any order."""
    edges = np.array(writes.edges)
    places = np.array(writes.rows) * (writes.row_bytes // writes.unit) + writes.columns
    lengths, order = np.diff(edges), np.argsort(places)
    if not edges[-1] or ((places + lengths)[order[:-1]] <= places[order[1:]]).all():
        return writes
    targets = np.repeat(places - edges[:-1], lengths) + np.arange(edges[-1])
    # `unique` gives the first of equal targets, so it is asked backwards.
    targets, from_end = np.unique(targets[::-1], return_index=True)
    data = np.frombuffer(b"".join(writes.data), dtype=f"V{writes.unit}")[::-1][from_end].tobytes()
    heads = np.flatnonzero(np.diff(targets, prepend=targets[0]) != 1)
    starts = targets[heads].tolist()
    return writes._replace(
        edges=[*heads.tolist(), len(targets)], rows=[0] * len(starts), columns=starts, data=[data]
    )
