"""The threads and the memory that carry chunks to one pool of one receiver.

Each writer has its own, so a receiver that stalls holds up nothing that another needs.
"""

import ctypes
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from xferkit.contracts.push import Extent, Sharing
from xferkit.errors import InputError
from xferkit.push.call import borrowed
from xferkit.push.driver import join, log, spawn
from xferkit.push.end import End
from xferkit.push.messages import MAX_CHUNK_BYTES
from xferkit.push.sender import Chunk, Outcome
from xferkit.regions import ALIGNMENT, Region, Slot, aligned, checksum
from xferkit.staging import Stager
from xferkit.values import Piece, Value

# One gathers a batch while the other writes one.
THREADS = 2
# A CPU's batch should stay in its cache. A GPU's must be worth the fixed cost of starting a copy.
CPU_BATCH_BYTES = MAX_CHUNK_BYTES
GPU_BATCH_BYTES = 64 << 20

_EMPTY = Outcome(checksum(b""))


class Feed(Protocol):
    def exchange(
        self, writer: "Writer", chunks: Sequence[Chunk], outcomes: Sequence[Outcome]
    ) -> list[Chunk]:
        """Takes the outcomes of a batch, and gives the next batch."""

    def unreachable(self, writer: "Writer", problem: str) -> None: ...


class Writer:
    def __init__(
        self,
        feed: Feed,
        open_end: Callable[[], End],
        stager: Stager,
        *,
        address: str,
        pool: int,
        plain_copies: bool,
        pool_bytes: int,
        connect_to: tuple[str, bytes, float],
    ) -> None:
        self.address = address
        self.pool = pool
        self.end: End | None = None
        # Once set, it gets no more chunks.
        self.stopped = False
        self.in_call_since: float | None = time.monotonic()
        self._feed = feed
        self._stager = stager
        self._plain_copies = plain_copies
        self._buffer_bytes = min(max(aligned(pool_bytes // 16), CPU_BATCH_BYTES), GPU_BATCH_BYTES)
        self._direct: Region | None = None
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._writing = threading.Lock()  # Guards the transport, and the doubt below.
        self._doubt: str | None = None
        self._thread = spawn("write", self._run, open_end, connect_to)

    def room(self, value: Value | None) -> int:
        """The size of a batch that starts with this value."""
        if value is None or value.device.type == "cpu":
            return CPU_BATCH_BYTES
        if direct := self._direct:
            return GPU_BATCH_BYTES if direct.on_host else 4 * GPU_BATCH_BYTES
        return self._buffer_bytes

    def can_copy(self, value: Value | None) -> bool:
        """Whether `copy` will do. It stays so until `stop`."""
        direct = self._direct
        return bool(self.end and direct and direct.on_host and self._is_plain(value))

    def copy(self, chunk: Chunk, value: Value) -> Outcome:
        """Writes a chunk on the caller's thread. It never waits for the receiver."""
        assert self._direct
        try:
            slot = self._direct.slot(chunk.offset, chunk.nbytes)
        except InputError as error:
            return Outcome(error=_explain(error))
        return Outcome(_copy(Piece(value, chunk.start, slot)))

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def stop(self) -> None:
        self.stopped = True
        for _ in range(THREADS):
            self._wakes.put(None)

    def join(self, timeout: float) -> bool:
        """Whether it has released everything."""
        join(self._thread, timeout)
        return not self._thread.is_alive()

    def _run(self, open_end: Callable[[], End], connect_to: tuple[str, bytes, float]) -> None:
        end = None
        try:
            end = open_end()
            buffers = self._connect(end, connect_to)
        except Exception as error:
            self._feed.unreachable(self, _explain(error))
        else:
            self.end, self.in_call_since = end, None
            others = [spawn("write", self._pump, one) for one in buffers[1:]]
            self._pump(buffers[0])
            for thread in others:
                thread.join()
        finally:
            self.end = self._direct = None
            if end:
                end.close(doubt=self._doubt is not None)

    def _connect(self, end: End, connect_to: tuple[str, bytes, float]) -> list[Slot]:
        sharing = end.transport if isinstance(end.transport, Sharing) else None
        size = ALIGNMENT if sharing else self._buffer_bytes
        region = end.allocate(THREADS * size)
        end.transport.connect(*connect_to)
        self._direct = sharing.target_region() if sharing else None
        end.stage_in(self._direct or region)
        return [region.slot(index * size, size) for index in range(THREADS)]

    def _pump(self, buffer: Slot) -> None:
        while not self.stopped:
            self._wakes.get()
            chunks = self._feed.exchange(self, (), ())
            while chunks:
                chunks = self._feed.exchange(self, chunks, self._carry(chunks, buffer))

    def _carry(self, chunks: Sequence[Chunk], buffer: Slot) -> list[Outcome]:
        outcomes = [Outcome() if chunk.nbytes else _EMPTY for chunk in chunks]
        try:
            gathered = self._gather(chunks, buffer)
        except Exception as error:
            # A copy that failed on a GPU may not have ended.
            failed = Outcome(error=_explain(error), doubt=self._direct is not None)
            return [failed] * len(chunks)
        for index, _, digest in gathered:
            outcomes[index] = Outcome(digest)
        if gathered and not self._direct:
            extents = [Extent(slot, chunks[i].offset, chunks[i].token) for i, slot, _ in gathered]
            for (index, _, _), failure in zip(gathered, self._write(extents), strict=True):
                if failure:
                    outcomes[index] = failure
        return outcomes

    def _gather(self, chunks: Sequence[Chunk], buffer: Slot) -> list[tuple[int, Slot, int]]:
        """`(index, slot, checksum)` for each chunk whose transfer still lends its source."""
        indices, pieces, at = [], [], 0
        with borrowed({chunk.shard.transfer.handle for chunk in chunks}) as values:
            for index, chunk in enumerate(chunks):
                call = chunk.shard.transfer.handle
                if chunk.nbytes and call in values:
                    if self._direct:
                        slot = self._direct.slot(chunk.offset, chunk.nbytes)
                    else:
                        slot = buffer.cut(at, chunk.nbytes)
                    at += aligned(chunk.nbytes)
                    indices.append(index)
                    pieces.append(Piece(values[call], chunk.start, slot))
            if (self._direct or buffer.region).on_host and all(
                map(self._is_plain, values.values())
            ):
                digests = list(map(_copy, pieces))
            else:
                digests = self._stager.gather(pieces)
            slots = [piece.slot for piece in pieces]
            pieces.clear()
        return list(zip(indices, slots, digests, strict=True))

    def _is_plain(self, value: Value | None) -> bool:
        packed = isinstance(value, torch.Tensor) and value.is_cpu and value.is_contiguous()
        return packed and self._plain_copies

    def _write(self, extents: Sequence[Extent]) -> list[Outcome | None]:
        assert self.end
        with self._writing:
            if self._doubt is not None:
                return [Outcome(error=self._doubt)] * len(extents)
            self.in_call_since = time.monotonic()
            try:
                results = zip(extents, self.end.transport.write(extents), strict=True)
                return [Outcome(error=_explain(error)) if error else None for _, error in results]
            except Exception as error:
                # Its buffers may still be read, so they are retired with it.
                self._doubt = _explain(error)
                self.stop()
                stalled = isinstance(error, TimeoutError)
                return [Outcome(error=self._doubt, doubt=True, stalled=stalled)] * len(extents)
            finally:
                self.in_call_since = None


def _copy(piece: Piece) -> int:
    """Staging takes a tenth of a small push's time to find out that this is all there is to do."""
    assert isinstance(piece.value, torch.Tensor)
    ctypes.memmove(piece.slot.address, piece.value.data_ptr() + piece.start, piece.slot.nbytes)
    return checksum(piece.slot.view)


def _explain(error: Exception) -> str:
    """Text, because an exception's frames would keep the source alive."""
    log.debug("a write failed", exc_info=error)
    return str(error) or type(error).__name__
