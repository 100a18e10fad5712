"""Reads and writes tensors at offsets of one file on 3FS."""

import contextlib
import errno
import fcntl
import itertools
import operator
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch

from xferkit import DeadlineExceeded, Fence, InputError, Unavailable
from xferkit_plugins.hf3fs.direction import Direction
from xferkit_plugins.hf3fs.mount import Mount, poll, within

_MAX_ENTRIES = 1 << 16


class Hf3fsClient:
    """A file of `size` bytes, moved in batches of up to `entries` tensors, each of up to
    `bytes_per_page`. Thread-safe; reads and writes have a ring and pages each, and run at once.

    A batch gives one result a tensor, in the caller's order: its bytes, or `-errno`. A read that
    gives anything but the tensor's size has left the tensor unchanged. No call takes much longer
    than `timeout`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: int,
        bytes_per_page: int,
        entries: int,
        *,
        timeout: float = 30.0,
    ) -> None:
        self.path = Path(path)
        self.size = _whole(size, "size", 1, 1 << 62)
        self.bytes_per_page = _whole(bytes_per_page, "bytes_per_page", 1, 1 << 30)
        self.entries = _whole(entries, "entries", 1, _MAX_ENTRIES)
        if not isinstance(timeout, int | float) or not 0 < timeout <= 1e6:
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r:.80}")
        self._timeout = timeout
        stack = within(timeout, f"open {self.path}", self._open, contextlib.ExitStack.close)
        self._close = weakref.finalize(self, stack.close)
        self._close.atexit = False  # An overdue request must not keep the process from ending.

    def batch_read(self, offsets: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[int]:
        """Fills each tensor from its offset. On a GPU, that is after the work on the current
        stream. Bytes that were never written give zeros, or a short count."""
        offsets = self._checked(offsets, tensors)
        for index, tensor in enumerate(tensors):
            if any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)):
                raise InputError(f"tensor {index} is an expanded view, which cannot be filled")
        return self._transfer(self._reads, offsets, tensors, time.monotonic() + self._timeout)

    def batch_write(
        self, offsets: Sequence[int], tensors: Sequence[torch.Tensor], event: Fence | None = None
    ) -> list[int]:
        """Writes each tensor at its offset, once `event` has happened. Without one, a GPU tensor is
        read after the work on the current stream."""
        offsets = self._checked(offsets, tensors)
        spans = sorted((at, at + t.nbytes) for at, t in zip(offsets, tensors, strict=True))
        spans = [(start, stop) for start, stop in spans if start < stop]
        for (_, stop), (start, _) in itertools.pairwise(spans):
            if start < stop:
                raise InputError(f"two writes overlap at offset {start}. Put them in two batches.")
        deadline = time.monotonic() + self._timeout
        with contextlib.ExitStack() as stack:
            if event is not None:
                poll(event.query, deadline, "the event did not happen")
                # The tensors are ready, so the copies need not queue behind later work.
                for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
            return self._transfer(self._writes, offsets, tensors, deadline)

    def check(self, offsets: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        """Raises `InputError` for a batch that is out of bounds. The client stays open."""
        self._checked(offsets, tensors)

    def get_size(self) -> int:
        return self.size

    def flush(self) -> None:
        """Makes the file's length known to other hosts. Written bytes are stored already."""
        self._check_open()
        fd = os.dup(self._fd)

        def sync() -> None:
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

        within(self._timeout, f"flush {self.path}", sync)

    def close(self) -> None:
        """May be called twice. What an overdue request still uses is released when it ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> contextlib.ExitStack:
        mount = Mount(self.path, "Choose a path under one.")
        directions: list[Direction] = []
        fds: list[int] = []
        with contextlib.ExitStack() as stack:
            stack.callback(_release, mount, directions, fds)
            try:
                for reading in (True, False):
                    directions.append(Direction(mount, self.bytes_per_page, self.entries, reading))
                fds.append(mount.register(_open_or_create(self.path)))
                for direction in directions:
                    direction.check_memory(directions[0].ring, fds[0])
                _grow(mount, fds[0], self.size, time.monotonic() + self._timeout)
            except OSError as error:
                raise Unavailable(
                    f"cannot open {self.path} for ring I/O ({error.strerror or error})",
                    "Check that its directory exists, and that this user may write there.",
                ) from None
            (self._reads, self._writes), self._fd = directions, fds[0]
            return stack.pop_all()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("this client is closed. Make a new one.")

    def _checked(self, offsets: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[int]:
        self._check_open()
        if len(offsets) != len(tensors):
            raise InputError(f"{len(offsets)} offsets for {len(tensors)} tensors. Give one each.")
        if len(offsets) > self.entries:
            raise InputError(
                f"a batch of {len(offsets)} exceeds the {self.entries} entries. "
                "Split it, or raise entries."
            )
        checked = []
        for index, (offset, tensor) in enumerate(zip(offsets, tensors, strict=True)):
            dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
            if not dense or tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda):
                raise InputError(f"tensor {index} is not a dense tensor on a CPU or a CUDA device")
            if tensor.nbytes > self.bytes_per_page:
                raise InputError(
                    f"tensor {index} has {tensor.nbytes} bytes, and a page has "
                    f"{self.bytes_per_page}. Split it, or raise bytes_per_page."
                )
            checked.append(_whole(offset, f"offset {index}", 0, self.size - tensor.nbytes))
        return checked

    def _transfer(
        self,
        direction: Direction,
        offsets: list[int],
        tensors: Sequence[torch.Tensor],
        deadline: float,
    ) -> list[int]:
        results = [0] * len(tensors)
        waiting = []
        doubtful = self._writes.doubtful_spans()
        for index, (at, tensor) in enumerate(zip(offsets, tensors, strict=True)):
            # An overdue write could land on top of a later one, or under a read.
            if any(start < at + tensor.nbytes and at < stop for start, stop in doubtful):
                results[index] = -errno.EBUSY
            elif tensor.nbytes:
                results[index] = -errno.ETIMEDOUT
                waiting.append(index)
        # More than one turn is needed only while pages are in quarantine or with other threads.
        while waiting and (pages := direction.take(len(waiting), deadline)):
            turn, waiting = waiting[: len(pages)], waiting[len(pages) :]
            moved = direction.move(
                self._fd, pages, [(offsets[i], tensors[i]) for i in turn], deadline
            )
            for index, result in zip(turn, moved, strict=True):
                results[index] = result
        return results


def _release(mount: Mount, directions: list[Direction], fds: list[int]) -> None:
    """The file must stay registered while a request is in flight, however long that is."""

    def finish() -> None:
        for direction in directions:
            direction.ring.close(threading.TIMEOUT_MAX / 2)
            direction.release()
        for fd in fds:
            with contextlib.suppress(OSError):
                mount.close(fd, written=True)

    for direction in directions:
        direction.ring.close(0)
    with contextlib.suppress(DeadlineExceeded):
        within(2.0, "close", finish)


def _open_or_create(path: Path) -> int:
    """A new file gives its directory's group what the directory does, and other users nothing."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # The file then stays private.
        folder = path.parent.stat()
        os.fchown(fd, -1, folder.st_gid)
        os.fchmod(fd, 0o600 | folder.st_mode & 0o060)
    return fd


def _grow(mount: Mount, fd: int, size: int, deadline: float) -> None:
    def lock() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    poll(lock, deadline, "another process did not unlock the file")
    try:
        # The length that 3FS reports may be old, and going by that could shorten the file.
        mount.refresh_length(fd)
        if os.fstat(fd).st_size < size:
            os.ftruncate(fd, size)
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)


def _whole(value: Any, name: str, low: int, high: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    raise InputError(
        f"{name} is out of range: it must be a whole number from {low} to {high}, not {value!r:.80}"
    )
