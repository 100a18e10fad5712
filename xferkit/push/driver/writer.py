"""The threads and the memory that carry fragments to one pool of one receiver.

Each writer has its own, so a receiver that stalls holds up nothing that another needs. Its work is
cut into jobs that end, because an exiting interpreter may refuse new threads. `Threads` then runs
each job in its caller, and the last pushes still arrive.
"""

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Sequence

import torch

from xferkit.contracts.push import Extent, Multiplexing, Sharing
from xferkit.errors import InputError
from xferkit.push.driver.base import INLINE_BYTES, Parts, log
from xferkit.push.driver.call import borrowed
from xferkit.push.driver.endpoint import Endpoint
from xferkit.push.protocol.messages import MAX_FRAGMENT_BYTES
from xferkit.push.protocol.outgoing import Fragment, PeerState, WriteResult
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.runtime.loop import Pending
from xferkit.runtime.pool import Pool
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import ALIGNMENT, Region, Slot, aligned, checksum
from xferkit.staging.sections import Digest, Sections
from xferkit.staging.values import Piece

# One gathers a batch while the other writes one.
_THREADS_A_STREAM = 2
_MAX_STREAMS = 16
# A CPU's batch should stay in its cache. A GPU's costs a millisecond however small it is, so it
# takes half of the buffers, and all streams share in writing it.
_CPU_BATCH_BYTES = MAX_FRAGMENT_BYTES
_GPU_BATCH_BYTES = 64 << 20

_EMPTY, _NOT_STARTED = WriteResult(checksum(b"")), WriteResult()


class Writer:
    """It lives on the loop. Only connecting, carrying and releasing run on its threads."""

    def __init__(
        self, parts: Parts, table: SenderTable, counts: Counter[str], peer: PeerState, pool: int
    ) -> None:
        self._parts, self._table, self._counts = parts, table, counts
        self._peer, self._pool = peer, pool
        self._settings = parts.registry.settings
        self._threads = Threads("write", _THREADS_A_STREAM)
        self.released = threading.Event()
        self.endpoint: Endpoint | None = None
        # The receiver's pool, if the transport maps it. Fragments are then gathered straight in.
        self._mapped: Region | None = None
        # Once set, it takes no more fragments, and should be closed.
        self.stopped = False
        # When each call of the transport that is under way began, by thread. 0 is for connecting.
        self._calls = {0: time.monotonic()}
        self._streams = 0  # How many writes the transport takes at once. 0 until it is connected.
        self._free_streams = threading.Semaphore()  # Held during a write.
        self._doubt: WriteResult | None = None  # Of a write whose bytes may still land.
        self._buffers: Pool | None = None
        self._batches: set[Pending[None]] = set()  # Those that are being carried.
        self._closed: Pending[None] = Pending()

    @property
    def in_call_since(self) -> float | None:
        return min([*self._calls.values()], default=None)

    async def serve(self, host: str, descriptor: bytes) -> None:
        """Connects, and releases the transport once it is closed and its last batch has ended."""
        await self._open(host, descriptor)
        await self._closed
        for batch in list(self._batches):
            await batch
        try:
            await self._parts.on_thread(self._threads, self._release)
        except Exception:
            log.exception("a transport raised as it closed")
        self._threads.close(0)
        self.released.set()

    def start_writing(self, now: float) -> None:
        """Copies small values at once, and leaves all else to the threads. No transfer can end
        during a step of the loop, so the values need no borrowing here."""
        while delivery := self._peer.next_ready(self._pool):
            value = delivery.transfer.call.value
            small = delivery.transfer.nbytes <= INLINE_BYTES and self._parts.is_plain(value)
            if not (small and self._mapped and self._mapped.on_host):
                if not self._start_batch(value.device):
                    return
                continue
            fragment = delivery.take_fragment()
            assert fragment
            try:
                slot = self._mapped.slot(fragment.offset, fragment.nbytes)
                result = WriteResult(_copy(Piece(value, fragment.start, slot)))
            except InputError as error:
                result = WriteResult(error=_explain(error))
            self._table.on_write(fragment, result, now)

    def close(self) -> None:
        self.stopped = True
        self._closed.set()

    def join(self, timeout: float) -> None:
        """Called after `close`. It does not wait for a call that may be stuck in the plugin."""
        if self.in_call_since is None and self.released.wait(timeout):
            self._threads.close(timeout)

    async def _open(self, host: str, descriptor: bytes) -> None:
        try:
            opened = await self._parts.on_thread(self._threads, self._connect, host, descriptor)
        except Exception as error:
            transport = self._settings.transport
            problem = f'cannot be reached by transport "{transport}": {_explain(error)}'
            if not self.stopped:
                self.stopped = True
                deliveries = self._peer.deliveries.values()
                lost = (one for one in deliveries if one.grant and one.grant.pool == self._pool)
                self._table.fail_deliveries(lost, problem, time.monotonic())
        else:
            if not self.stopped:
                self._mapped, self._buffers, self._streams = opened
                if self._streams > 1:
                    self._free_streams.release(self._streams - 1)
                    self._threads.close(0)
                    self._threads = Threads("write", _THREADS_A_STREAM * self._streams)
                self._table.with_work[self._peer] = None
        del self._calls[0]

    def _connect(self, host: str, descriptor: bytes) -> tuple[Region | None, Pool, int]:
        """Gives the receiver's pool if the transport maps it, the buffers, and the streams."""
        self.endpoint = endpoint = Endpoint(self._parts)
        sharing = endpoint.offering(Sharing)
        multiplexing = endpoint.offering(Multiplexing)
        streams = min(multiplexing.streams(), _MAX_STREAMS) if multiplexing else 1
        half = min(aligned(self._settings.pool_size // 8), _GPU_BATCH_BYTES)
        size = max(2 * half, _THREADS_A_STREAM * streams * _CPU_BATCH_BYTES)
        region = endpoint.allocate(ALIGNMENT if sharing else size)
        endpoint.transport.connect(host, descriptor, self._settings.timeout)
        mapped = sharing.target_region() if sharing else None
        endpoint.stage_in(mapped or region)
        return mapped, Pool(region), streams

    def _release(self) -> None:
        endpoint, self.endpoint, self._mapped, self._buffers = self.endpoint, None, None, None
        if endpoint:
            endpoint.close(doubt=self._doubt is not None)

    def _start_batch(self, device: torch.device) -> bool:
        """False if it must wait for a connection, a thread or a buffer."""
        buffers, threads = self._buffers, _THREADS_A_STREAM * self._streams
        if self.stopped or not buffers or len(self._batches) >= threads:
            return False
        if not self._parts.stager.on(device).queues:
            room = _CPU_BATCH_BYTES
        elif self._mapped:
            room = _GPU_BATCH_BYTES if self._mapped.on_host else 4 * _GPU_BATCH_BYTES
        else:
            room = buffers.capacity // 2
        buffer = None if self._mapped else buffers.try_take(room)
        if not (buffer or self._mapped):
            return False
        batch = self._peer.take_batch(self._pool, room)
        self._counts["write_batches"] += 1
        task = self._parts.control.loop.spawn(self._write_batch(batch, buffer))
        self._batches.add(task)
        task.then(lambda: self._batches.discard(task))
        return True

    async def _write_batch(self, batch: Sequence[Fragment], buffer: Slot | None) -> None:
        try:
            results = await self._parts.on_thread(self._threads, self._carry, batch, buffer)
        except Exception as error:
            # A copy that failed on a GPU may not have ended.
            failure = WriteResult(error=_explain(error), doubt=bool(self._mapped))
            results = dict.fromkeys(batch, failure)
        now = time.monotonic()
        for fragment, result in results.items():
            self._table.on_write(fragment, result, now)
        if buffer and self._buffers:
            self._buffers.give(buffer)
        if self._peer.ready and not self.stopped:
            self._table.with_work[self._peer] = None

    def _carry(self, batch: Sequence[Fragment], buffer: Slot | None) -> dict[Fragment, WriteResult]:
        """Gathers and writes a batch. Gives a result for every fragment."""
        results = {fragment: _NOT_STARTED if fragment.nbytes else _EMPTY for fragment in batch}
        slots, digests = self._gather(batch, buffer)
        for fragment, digest in digests.items():
            results[fragment] = WriteResult(digest)
            if isinstance(digest, Sections):
                slots[fragment] = slots[fragment].cut(0, digest.nbytes)
        if slots and buffer:
            rows, nbytes = list(slots.items()), sum(slot.nbytes for slot in slots.values())
            count = min(self._streams, len(rows), -(-nbytes // _CPU_BATCH_BYTES))
            shares = [dict(rows[first::count]) for first in range(count)]
            for failures in self._threads.map(self._write, shares):
                results.update(failures)
        return results

    def _gather(
        self, batch: Sequence[Fragment], buffer: Slot | None
    ) -> tuple[dict[Fragment, Slot], dict[Fragment, Digest]]:
        """Fills a slot for each fragment whose transfer has not ended, and gives the digests."""
        stager, slots, pieces, at = self._parts.stager, {}, {}, 0
        with borrowed({fragment.delivery.transfer.call for fragment in batch}) as values:
            for fragment in batch:
                call = fragment.delivery.transfer.call
                if fragment.nbytes and call in values:
                    if buffer:
                        slots[fragment] = buffer.cut(at, fragment.nbytes)
                    else:
                        assert self._mapped
                        slots[fragment] = self._mapped.slot(fragment.offset, fragment.nbytes)
                    at += aligned(fragment.nbytes)
                    pieces[fragment] = Piece(values[call], fragment.start, slots[fragment])
            on_host = all(slot.region.on_host for slot in slots.values())
            digests: dict[Fragment, Digest] = {}
            if on_host and all(map(self._parts.is_plain, values.values())):
                digests.update(zip(pieces, map(_copy, pieces.values()), strict=True))
            else:
                for packed, fill in ((True, stager.pack), (False, stager.gather)):
                    if some := [one for one in pieces if one.may_be_packed == packed]:
                        digests.update(zip(some, fill([pieces[one] for one in some]), strict=True))
            pieces.clear()  # Nothing may keep a value once its future is done.
        return slots, digests

    def _write(self, slots: dict[Fragment, Slot]) -> dict[Fragment, WriteResult]:
        """Gives the fragments that failed."""
        assert self.endpoint
        extents = [Extent(slot, one.offset, one.token) for one, slot in slots.items()]
        self._parts.select_gpu()
        with self._free_streams:
            if self._doubt is not None:
                return dict.fromkeys(slots, self._doubt._replace(doubt=False))
            self._calls[threading.get_ident()] = time.monotonic()
            try:
                errors = zip(slots, self.endpoint.transport.write(extents), strict=True)
                return {one: WriteResult(error=_explain(error)) for one, error in errors if error}
            except Exception as error:
                # The transport may still read the buffers, so they are retired with it.
                late = isinstance(error, TimeoutError)
                failure = WriteResult(error=_explain(error), doubt=True, timed_out=late)
                self._doubt, self.stopped = failure, True
                return dict.fromkeys(slots, failure)
            finally:
                del self._calls[threading.get_ident()]


def _copy(piece: Piece) -> int:
    assert isinstance(piece.value, torch.Tensor)
    ctypes.memmove(piece.slot.address, piece.value.data_ptr() + piece.start, piece.slot.nbytes)
    return checksum(piece.slot.view)


def _explain(error: Exception) -> str:
    """Gives text, because an exception's frames would keep the source alive."""
    log.debug("a write failed", exc_info=error)
    return str(error) or type(error).__name__
