"""One direction of a client: a ring, its pages, and their quarantine."""

import errno
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from xferkit import InputError, Unavailable
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import Mount, poll
from xferkit_plugins.hf3fs.ring import IoRing, RingBatch, RingEntry

_ALIGNMENT = 4096
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


class _Held(NamedTuple):
    """A page in quarantine, and the bytes of the file that are in doubt with it."""

    page: int
    is_over: Callable[[], bool]
    span: tuple[int, int] | None = None


class Direction:
    """Tensors pass through pages of one buffer. A page is known by its offset there."""

    def __init__(self, mount: Mount, page_bytes: int, entries: int, reading: bool) -> None:
        stride = math.ceil(page_bytes / _ALIGNMENT) * _ALIGNMENT
        self._reading = reading
        self._changed = threading.Condition()  # Guards the three below.
        self._free = list(range(0, stride * entries, stride))
        self._held: list[_Held] = []
        self._pinned = False
        buffer = Buffer(mount, stride * entries)
        self.ring = IoRing(mount, entries, buffer, reading=reading)
        self._buffer: Buffer | None = buffer

    def check_memory(self, reader: IoRing, fd: int) -> None:
        if self._buffer:
            reader.check_memory(self._buffer, fd)

    def take(self, count: int, deadline: float) -> list[int]:
        """Up to `count` pages, or none at the deadline."""
        with self._changed:
            while time.monotonic() < deadline:
                self._reclaim()
                if self._free:
                    pages, self._free = self._free[:count], self._free[count:]
                    return pages
                self._changed.wait(0.005)
            return []

    def doubtful_spans(self) -> list[tuple[int, int]]:
        with self._changed:
            self._reclaim()
            return [held.span for held in self._held if held.span]

    def move(
        self, fd: int, pages: list[int], items: list[tuple[int, torch.Tensor]], deadline: float
    ) -> list[int]:
        """Moves each `(position in the file, tensor)` through its page, and frees the pages."""
        pairs = [(page, tensor) for page, (_, tensor) in zip(pages, items, strict=True)]
        requests = [
            RingEntry(fd, at, page, tensor.nbytes)
            for page, (at, tensor) in zip(pages, items, strict=True)
        ]
        held: dict[int, _Held] = {}
        try:
            if not self._reading:
                self._copy(pairs, held, deadline)
            results = self._run(requests, held, deadline)
            if self._reading:
                whole = [p for p, moved in zip(pairs, results, strict=True) if moved == p[1].nbytes]
                self._copy(whole, held, deadline)
            return results
        finally:
            with self._changed:
                self._held += held.values()
                self._free += [page for page in pages if page not in held]
                self._changed.notify_all()

    def release(self) -> None:
        """Call it only when the ring's thread has ended."""
        with self._changed:
            if self._buffer and self._pinned:
                torch.cuda.cudart().cudaHostUnregister(self._buffer.region.address)
            # The memory is unmapped with its last user, which a call under way may still be.
            self._buffer, self._held = None, []

    def _run(self, requests: list[RingEntry], held: dict[int, _Held], deadline: float) -> list[int]:
        if (buffer := self._buffer) is None:
            return [-errno.ECANCELED] * len(requests)
        batch = self.ring.start(buffer, requests)
        try:
            batch.done.wait(max(deadline - time.monotonic(), 0))
        finally:
            batch.abandoned = True
            results = list(batch.results)
            for index, (_, at, page, nbytes) in enumerate(requests):
                if results[index] is None:
                    held[page] = _Held(page, _settled(batch, index), (at, at + nbytes))
        return [-errno.ETIMEDOUT if result is None else result for result in results]

    def _copy(
        self, pairs: list[tuple[int, torch.Tensor]], held: dict[int, _Held], deadline: float
    ) -> None:
        devices = {tensor.device for _, tensor in pairs if tensor.is_cuda}
        memory = self._memory(pin=bool(devices))
        try:
            # Engines make their caches in inference mode, and only that mode may write to those.
            with torch.inference_mode():
                for page, tensor in pairs:
                    packed = memory[page : page + tensor.nbytes].view(tensor.dtype)
                    packed = packed.view(tensor.shape)
                    target, source = (tensor, packed) if self._reading else (packed, tensor)
                    target.copy_(source, non_blocking=True)
        finally:
            events = [torch.cuda.current_stream(device).record_event() for device in devices]

            def landed() -> bool:
                return all(event.query() for event in events)

            if events:
                held.update((page, _Held(page, landed)) for page, _ in pairs)
        if events:
            poll(landed, deadline, "the GPU did not finish its copies")
            for page, _ in pairs:
                del held[page]

    def _memory(self, *, pin: bool) -> torch.Tensor:
        with self._changed:
            if self._buffer is None:
                raise InputError("this client is closed. Make a new one.")
            region = self._buffer.region
            if pin and not self._pinned:
                cuda = torch.cuda.cudart()
                if code := int(cuda.cudaHostRegister(region.address, region.nbytes, _PORTABLE)):
                    raise Unavailable(
                        f"cannot pin {region.nbytes} bytes (CUDA error {code})",
                        "Lower entries or bytes_per_page.",
                    )
                self._pinned = True
            return region.tensor

    def _reclaim(self) -> None:
        for held in [held for held in self._held if held.is_over()]:
            self._held.remove(held)
            self._free.append(held.page)


def _settled(batch: RingBatch, index: int) -> Callable[[], bool]:
    return lambda: batch.results[index] is not None
