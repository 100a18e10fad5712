"""Tensors whose row writes are collected on the host, and applied by one kernel launch."""

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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

_WORDS = 1024
_MAX_PACKERS = 4096
_MAX_PROGRAMS_A_WRITE = 64
_FIRST_SLOT_BYTES = 1 << 16
# `struct` turns Python numbers into bytes three times as fast as numpy does.
_STRUCT_CODES = {
    torch.bool: "?",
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

# Writes are kept as one run of bytes, and a flat list of two numbers for each write: where its
# bytes start in that run, and the address that they go to.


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
        self._columns, self._width = math.prod(shape[1:]), dtype.itemsize
        self._address, self._row_bytes = self._tensor.data_ptr(), self._columns * self._width
        self._numpy_dtype = numpy_dtype(dtype)
        self._packers: dict[int, Callable[..., bytes]] = {}
        self._writer = _Writer(gpu, self.max_concurrency)
        self._writer.prepare(self._width)
        self._writes: list[int] = []
        self._data = bytearray()
        self._rows: set[int] = set()

    @property
    def gpu(self) -> torch.Tensor:
        return self._tensor

    def stage_write(self, index: int, start: int, x: Iterable[Any]) -> None:
        """Stages `gpu[index, start : start + len(x)] = x`. The values are copied at once."""
        # The usual call takes the first branch of each step, and calls no Python function.
        if type(x) is list:
            try:
                count = len(x)
                data = self._packers[count](*x)
            except (KeyError, struct.error, OverflowError, TypeError):
                count, data = self._encode(x)
        else:
            count, data = self._encode(x)
        if type(index) is not int or type(start) is not int:
            index, start = _whole(index), _whole(start)
        if not (0 <= index < self.num_rows and 0 <= start <= self._columns - count):
            raise OutOfBounds(
                f"cannot write {count} values to row {index} from column {start}: this tensor has "
                f"{self.num_rows} rows of {self._columns}"
            )
        address = self._address + index * self._row_bytes + start * self._width
        self._writes += (len(self._data), address)
        self._data += data
        self._rows.add(index)

    def stage_write_elem(self, index: int, x: complex) -> None:
        """Stages a write of one value to the start of a row."""
        self.stage_write(index, 0, [x])

    def apply_write(self) -> None:
        """Enqueues the staged writes on the current stream. Where they overlap, the last wins."""
        if self._data:
            self._writer.apply(*self._disjoint(), self._width)
        self.clear_staged_writes()

    def clear_staged_writes(self) -> None:
        self._writes, self._data, self._rows = [], bytearray(), set()

    def _disjoint(self) -> tuple[list[int], bytes | bytearray]:
        if 2 * len(self._rows) == len(self._writes):
            return self._writes, self._data
        return _last_wins(self._writes, self._data, self._width)

    def _encode(self, x: Any) -> tuple[int, Any]:
        """Arrays and tensors are cast as torch casts. Python's numbers must fit the dtype."""
        try:
            if not isinstance(x, np.ndarray | torch.Tensor):
                x = list(x)
                if code := _STRUCT_CODES.get(self.dtype):
                    if len(self._packers) >= _MAX_PACKERS:
                        self._packers.clear()
                    self._packers[len(x)] = pack = _packer(len(x), code)
                    return len(x), pack(*x)
                x = np.array(x)
            if x.ndim != 1:
                raise ValueError(f"they have {x.ndim} dimensions, not 1")
            if isinstance(x, np.ndarray):
                if x.dtype.kind not in "biufc":
                    raise ValueError(f"they are {x.dtype}, not numbers")
                if self._numpy_dtype is not None:
                    return len(x), x.astype(self._numpy_dtype, copy=False).tobytes()
                x = torch.from_numpy(x.copy())
            flat = torch.empty(len(x), dtype=self.dtype, device="cpu").copy_(x.detach())
            return len(x), flat.view(torch.uint8).numpy().tobytes() if len(x) else b""
        except (TypeError, ValueError, OverflowError, struct.error) as error:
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
        self._writer = _Writer(gpu, concurrency_of(max_concurrency), 32 * max_writes)

    def apply(
        self,
        tensors: Sequence[StagedWriteTensor],
        output_ptrs: torch.Tensor | None = None,
        output_strides: torch.Tensor | None = None,
    ) -> None:
        """The last two arguments are vLLM's. They are not read: each tensor knows its address."""
        writes: list[int] = []
        data = bytearray()
        width = 8
        for tensor in dict.fromkeys(tensors):
            if tensor.device != self.device:
                raise InputError(f"this writer is on {self.device}, a tensor on {tensor.device}")
            if tensor._data:
                own_writes, own_data = tensor._disjoint()
                first, shift = len(writes), len(data)
                writes += own_writes
                writes[first::2] = [start + shift for start in own_writes[::2]]
                data += own_data
                width = min(width, tensor._width)
        if data:
            self._writer.apply(writes, data, width)
        for tensor in tensors:
            tensor.clear_staged_writes()


class _Writer:
    """Packs writes and their data into one fenced slot, and launches the kernel on it."""

    def __init__(self, gpu: cuda.Gpu | None, slots: int, slot_bytes: int = 0) -> None:
        self._gpu = gpu
        self._kernels: dict[int, cuda.Kernel] = {}
        if gpu:
            make = functools.partial(_slot, gpu)
            self._ring = Ring(gpu, make, max(slot_bytes, _FIRST_SLOT_BYTES), slots)

    def prepare(self, width: int) -> None:
        if self._gpu:
            self._kernels[width] = self._gpu.kernel(
                "apply_writes", may_wait=True, WORD=min(width, 8), WORDS=_WORDS
            )

    def apply(self, writes: list[int], data: bytes | bytearray, width: int) -> None:
        gpu, size = self._gpu, len(data)
        if gpu is None:
            whole = bytes(data)
            ends = [*writes[2::2], size]
            for start, address, end in zip(writes[::2], writes[1::2], ends, strict=True):
                ctypes.memmove(address, whole[start:end], end - start)
            return
        if width not in self._kernels:
            self.prepare(width)
        count, data_at = len(writes) // 2, 8 * len(writes) + 8
        # Each write gets as many programs as one of average length needs. Longer ones loop.
        programs = min(-(-size // (count * width * _WORDS)), _MAX_PROGRAMS_A_WRITE)
        stream = gpu.current_stream()
        with gpu:
            entry = self._ring.take(data_at + size)
            try:
                view, address, _ = entry[1]
                view[: data_at - 8] = _packer(2 * count, "q")(*writes)
                view[data_at - 8 : data_at] = size.to_bytes(8, "little")
                view[data_at : data_at + size] = data
                self._kernels[width](stream, count, programs, address, address + data_at)
            finally:
                self._ring.retire(entry, stream)


def _slot(gpu: cuda.Gpu, nbytes: int) -> tuple[memoryview, int, torch.Tensor]:
    host, seen = gpu.mapped(nbytes)
    return host.numpy().data, seen.data_ptr(), seen


@functools.lru_cache(maxsize=_MAX_PACKERS)
def _packer(count: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{count}{code}").pack


def _whole(number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InputError(f"a row or a column must be an integer, not {number!r:.80}") from None


def _last_wins(
    writes: list[int], data: bytearray, width: int
) -> tuple[list[int], bytes | bytearray]:
    """The same outcome from writes that do not overlap, since the kernel runs them in any order."""
    starts, addresses = np.array(writes, dtype=np.int64).reshape(-1, 2).T
    lengths = np.diff(starts, append=len(data))
    order = np.argsort(addresses)
    if ((addresses + lengths)[order[:-1]] <= addresses[order[1:]]).all():
        return writes, data
    targets = np.repeat(addresses - starts, lengths // width) + np.arange(0, len(data), width)
    # `unique` gives the first of equal targets, so it is asked backwards.
    targets, from_end = np.unique(targets[::-1], return_index=True)
    values = np.frombuffer(data, dtype=f"V{width}")[::-1][from_end]
    heads = np.flatnonzero(np.diff(targets, prepend=targets[0]) != width)
    return np.stack([heads * width, targets[heads]], axis=1).ravel().tolist(), values.tobytes()
