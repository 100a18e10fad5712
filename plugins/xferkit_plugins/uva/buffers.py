"""Host memory that a GPU reads in place, and rings of it that are safe to write on every step."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from xferkit import DeadlineExceeded, InputError
from xferkit_plugins.uva import cuda

T = TypeVar("T")
Shape = int | Sequence[int]
Device = torch.device | str | None

DEFAULT_CONCURRENCY = 2
# Behind a stalled stream a ring grows by this many slots. After that, its caller waits.
MAX_BACKLOG = 64
TIMEOUT = 300.0

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def find_gpu(device: Device) -> cuda.Gpu | None:
    """None for the CPU. With no device given: the current GPU, if the machine has one."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the UVA toolkit works on cuda and cpu, not on {device}")
    return cuda.gpu(device.index) if device.type == "cuda" else None


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return None


def as_numpy(tensor: torch.Tensor) -> npt.NDArray[Any]:
    """For a dtype that numpy lacks, such as bfloat16, the same bits as integers."""
    if numpy_dtype(tensor.dtype) is None:
        tensor = tensor.view(_INTEGERS[tensor.element_size()])
    return tensor.numpy()


def shape_of(size: Shape) -> tuple[int, ...]:
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    if not shape or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise InputError(f"size must be one or more whole numbers, none negative, not {size!r:.80}")
    return tuple(map(int, shape))


def concurrency_of(limit: int | None) -> int:
    if limit is not None and limit < 1:
        raise InputError(f"max_concurrency must be 1 or more, not {limit}")
    return limit or DEFAULT_CONCURRENCY


class UvaBuffer:
    """One zeroed, pinned allocation, seen as `cpu`, `np` and `uva()`. On a CPU it is not pinned."""

    def __init__(self, size: Shape, dtype: torch.dtype, *, device: Device = None) -> None:
        shape = shape_of(size)
        nbytes = math.prod(shape) * dtype.itemsize
        # Not an inference tensor, which could be written only in inference mode.
        with torch.inference_mode(False):
            if gpu := find_gpu(device):
                views = gpu.mapped(nbytes)
                self.cpu, self._uva = (one.view(dtype).view(shape) for one in views)
            else:
                self.cpu = self._uva = torch.zeros(shape, dtype=dtype, device="cpu")
        self.np = as_numpy(self.cpu)

    def uva(self, n: int | None = None) -> torch.Tensor:
        """The device's view, of the first `n` rows or of all."""
        return self._uva if n is None else self._uva[:n]


class Ring(Generic[T]):
    """Slots that come back into use only after the streams that read them have moved on."""

    def __init__(self, gpu: cuda.Gpu | None, make: Callable[[int], T], size: int, count: int):
        self._gpu, self._make, self._size = gpu, make, size
        self._limit = count + MAX_BACKLOG
        self._retired: deque[tuple[int, T, list[cuda.Event]]] = deque(
            (size, make(size), []) for _ in range(count)
        )
        self._count = count
        # Slots that became too small. Freeing pinned memory would wait for the whole device.
        self._outgrown: list[T] = []

    def take(self, size: int) -> tuple[int, T, list[cuda.Event]]:
        """`(size, slot, events)`, to be handed to `retire`. Call both inside `with gpu:`."""
        if size > self._size:
            self._size = 1 << (size - 1).bit_length()
        if not self._oldest_is_free():
            if self._count < self._limit:
                entry = self._size, self._make(self._size), list[cuda.Event]()
                self._count += 1
                return entry
            self._wait()
        capacity, slot, events = self._retired[0]
        if capacity < size:
            capacity, old, slot = self._size, slot, self._make(self._size)
            if self._gpu:
                self._outgrown.append(old)
        self._retired.popleft()
        return capacity, slot, events

    def retire(self, entry: tuple[int, T, list[cuda.Event]], *streams: int) -> None:
        """Everything that reads the slot has been enqueued on these streams."""
        events = entry[2]
        for index, stream in enumerate(streams):
            if index == len(events) and self._gpu:
                events.append(self._gpu.event())
            events[index].record(stream)
        self._retired.append(entry)

    def _oldest_is_free(self) -> bool:
        for event in self._retired[0][2]:  # noqa: SIM110 (`all` costs more than the query)
            if not event.query():
                return False
        return True

    def _wait(self) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not self._oldest_is_free():
            if time.monotonic() > deadline:
                raise DeadlineExceeded(
                    f"the GPU has read none of {self._count} staged buffers for {TIMEOUT:g} s. "
                    "Look for a kernel that hangs on the current stream."
                )
            time.sleep(1e-4)


class UvaBufferPool:
    """Hands small arrays to the GPU without waiting for it. For one thread at a time.

    A result may be given to kernels until `max_concurrency` more copies have been made. Its memory
    is reused only after those kernels have run, however far behind the GPU is.
    """

    def __init__(
        self,
        size: Shape,
        dtype: torch.dtype,
        max_concurrency: int | None = None,
        *,
        device: Device = None,
    ) -> None:
        self.size, self.dtype = size, dtype
        self.max_concurrency = concurrency_of(max_concurrency)
        rows, *row = shape_of(size)
        self._row = tuple(row)
        self._gpu = find_gpu(device)
        where = self._gpu.device if self._gpu else "cpu"
        self._ring = Ring(
            self._gpu,
            lambda rows: UvaBuffer((rows, *row), dtype, device=where),
            rows,
            self.max_concurrency + 1,
        )
        self._lent: deque[tuple[tuple[int, UvaBuffer, list[cuda.Event]], int]] = deque()
        self._numpy_dtype = numpy_dtype(dtype)

    def copy_to_uva(self, x: torch.Tensor | npt.NDArray[Any] | list[Any]) -> torch.Tensor:
        """A copy of `x` in pinned memory, as the device sees it."""
        source = self._convert(x)
        buffer = self._next(len(source))
        if isinstance(source, torch.Tensor):
            buffer.cpu[: len(source)] = source
        else:
            buffer.np[: len(source)] = source
        return buffer.uva(len(source))

    def copy_to_gpu(
        self, x: torch.Tensor | npt.NDArray[Any] | list[Any], out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A copy of `x` in the device's own memory, made on the current stream."""
        staged = self.copy_to_uva(x)
        return staged.clone() if out is None else out.copy_(staged, non_blocking=True)

    def _convert(self, x: Any) -> torch.Tensor | npt.NDArray[Any]:
        try:
            if isinstance(x, torch.Tensor):
                x = x.detach()
            elif self._numpy_dtype is None:
                x = torch.from_numpy(np.array(x))
            elif not isinstance(x, np.ndarray) or x.dtype.kind not in "biufc":
                x = np.array(x, dtype=self._numpy_dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"cannot copy these values as {self.dtype}: {error}") from None
        if x.shape == (0,):
            return x.reshape(0, *self._row)
        if not x.ndim or tuple(x.shape[1:]) != self._row:
            raise InputError(
                f"this pool takes rows of shape {list(self._row)}, not an array of {list(x.shape)}"
            )
        return x

    def _next(self, rows: int) -> UvaBuffer:
        if self._gpu is None:
            entry = self._ring.take(rows)
            self._ring.retire(entry)
            return entry[1]
        stream = self._gpu.current_stream()
        with self._gpu:
            entry = self._ring.take(rows)
            self._lent.append((entry, stream))
            if len(self._lent) > self.max_concurrency:
                oldest, its_stream = self._lent.popleft()
                self._ring.retire(oldest, *{stream, its_stream, *(s for _, s in self._lent)})
        return entry[1]


class UvaBackedTensor:
    """`cpu` and `np` hold the truth, and `gpu` is the last snapshot that `copy_to_uva` took."""

    def __init__(
        self,
        size: Shape,
        dtype: torch.dtype,
        max_concurrency: int | None = None,
        *,
        device: Device = None,
    ) -> None:
        self.dtype = dtype
        self.cpu = torch.zeros(shape_of(size), dtype=dtype, device="cpu")
        self.np = as_numpy(self.cpu)
        self.pool = UvaBufferPool(size, dtype, max_concurrency, device=device)
        self._source = self.cpu if numpy_dtype(dtype) is None else self.np
        self.gpu = self.pool.copy_to_uva(self._source)

    def copy_to_uva(self, n: int | None = None) -> torch.Tensor:
        """Takes a snapshot of the first `n` rows, or of all."""
        self.gpu = self.pool.copy_to_uva(self._source[:n])
        return self.gpu
