"""The streams and buffers that copies in one direction take turns on.

A *lane* is a stream with a buffer on the GPU. A copy is cut into batches that fit a buffer, and
these are dealt to the lanes in turn, so one lane's DMA runs beside another's kernels. A stream runs
its batches in order, so a whole copy is queued at once, and nothing waits for a buffer.

A gather packs a batch into the buffer, and DMA takes it to its slots. A scatter goes the other way.
No kernel touches a slot on the host: one that does keeps its multiprocessor for as long as the link
takes, and that slows the model.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from xferkit import Pieces
from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Event, Gpu, Kernel
from xferkit_plugins.uva.plan import Batch, Plan
from xferkit_plugins.uva.tables import PIECE_WORDS, PageTable

MAX_PIECES = 512
_STRIPE_ROWS, _WORDS, _HASH_ROWS, _UNROLL = 32, 256, 16, 32
_TABLE_BYTES = 256 << 10
_RECEIPTS_AT_ONCE = 64
# Waking from a sleep takes about as long as moving this much.
_WORTH_SLEEPING = 4 << 20


class _Lane:
    def __init__(self, gpu: Gpu, name: object, buffer_bytes: int) -> None:
        self.stream = gpu.own_stream(name)
        self._gpu = gpu
        self._buffers: dict[str, torch.Tensor] = {}
        self._sizes: dict[str, int] = {}
        self.packed = self.sums = self.table = 0
        self.reserve(buffer_bytes, buffer_bytes // 16, _TABLE_BYTES)

    def reserve(self, packed: int, sums: int, table: int) -> None:
        """A buffer grows only for a single piece, or a list of blocks, that is larger than it."""
        for name, nbytes in (("packed", packed), ("sums", sums), ("table", table)):
            if self._sizes.get(name, -1) < nbytes:
                self._sizes[name] = nbytes
                self._buffers[name] = self._gpu.empty(max(nbytes, 1), self.stream)
                setattr(self, name, self._buffers[name].data_ptr())


class Receipt:
    """Where the GPU writes a copy's checksums, and the events that mark its end."""

    def __init__(self, host: torch.Tensor, on_gpu: torch.Tensor) -> None:
        self.checksums = host.numpy().data.cast("Q")
        self.address = on_gpu.data_ptr()
        self.events: dict[tuple[int, bool], Event] = {}


# Takes whether a thread will wait for the copy.
Launch = Callable[[bool], tuple[Receipt, list[Event]]]


class LaneCopy:
    def __init__(self, order: list[int], lanes: "Lanes", launch: Launch) -> None:
        self._order, self._lanes, self._launch = order, lanes, launch
        self._events: list[Event] = []

    def start(self) -> None:
        self._receipt, self._events = self._launch(False)

    def query(self) -> bool:
        with self._lanes.gpu:
            while self._events and self._events[-1].query():
                self._events.pop()
        return not self._events

    def run(self) -> None:
        self._receipt, self._events = self._launch(True)
        with self._lanes.gpu:
            while self._events:
                self._events.pop().wait()

    def checksums(self) -> list[int]:
        """Those of pieces over 240 bytes, if the copy hashed them."""
        found = [0] * len(self._order)
        for place, checksum in zip(self._order, self._receipt.checksums, strict=False):
            found[place] = checksum
        self._lanes.receipts.append(self._receipt)
        return found


class Lanes:
    def __init__(self, gpu: Gpu, outward: bool, count: int, buffer_bytes: int) -> None:
        self.gpu = gpu
        self.receipts: list[Receipt] = []  # Those that no copy is using.
        self._outward = outward
        self._buffer_bytes = buffer_bytes
        self._lock = threading.Lock()  # Held while a copy is launched. Guards all that follows.
        self._kernels: dict[object, Kernel] = {}
        self._next = 0
        with gpu:
            self._lanes = [_Lane(gpu, (outward, number), buffer_bytes) for number in range(count)]
            self._keys = gpu.empty(len(tables.KEYS), self._lanes[0].stream)
            self._keys_at = self._keys.data_ptr()
            gpu.upload(self._lanes[0].stream, self._keys_at, tables.KEYS)
            gpu.drain(self._lanes[0].stream)
        self._make_receipts()

    def compile(self, layout: PageTable) -> None:
        with self._lock:
            self._copier(tables.common_run([layout], ()))
            self._stripes(1024, None)
            self._finisher()

    def plan(self, pieces: Pieces, *, hashed: bool, expected: Sequence[int] | None) -> LaneCopy:
        """No piece may be empty. A scatter with `expected` writes only the pieces that have it."""
        plan = Plan(pieces, self.gpu.device, self._buffer_bytes)
        with self._lock:
            lanes = (self._lanes[self._next :] + self._lanes[: self._next])[: len(plan.batches)]
            self._next = (self._next + len(plan.batches)) % len(self._lanes)
            for lane in lanes:
                lane.reserve(*plan.room)
            buffers = [(lane.packed, lane.sums) for lane in lanes]
        table = plan.table(buffers, expected)
        is_long = not plan.in_place and sum(pieces.sizes) >= _WORTH_SLEEPING

        def launch(awaited: bool) -> tuple[Receipt, list[Event]]:
            with self._lock, self.gpu, self._drained_after_errors(lanes):
                now = [(lane.packed, lane.sums) for lane in lanes]  # A buffer may have grown.
                current = table if now == buffers else plan.table(now, expected)
                return self._launch(plan, current, lanes, hashed=hashed, sleeps=awaited and is_long)

        return LaneCopy(plan.order, self, launch)

    def _launch(
        self, plan: Plan, table: bytes, lanes: Sequence[_Lane], *, hashed: bool, sleeps: bool
    ) -> tuple[Receipt, list[Event]]:
        if not self.receipts:
            self._make_receipts()
        receipt, events = self.receipts.pop(), []
        for number, batch in enumerate(plan.batches):
            lane = lanes[number % len(lanes)]
            if not self._outward:
                self._dma(lane, batch)
            if number < len(lanes):
                self.gpu.upload(lane.stream, lane.table, table)
            self._run(lane, batch, plan.run, receipt if hashed else None)
        for number, lane in enumerate(lanes):
            if (number, sleeps) not in receipt.events:
                receipt.events[number, sleeps] = self.gpu.event(sleeps=sleeps)
            events.append(receipt.events[number, sleeps])
            events[-1].mark(lane.stream)
        return receipt, events

    def _run(self, lane: _Lane, batch: Batch, run: int, receipt: Receipt | None) -> None:
        rows, keys = lane.table + 8 * PIECE_WORDS * batch.first, self._keys_at
        blocks = -(-batch.longest // 1024)

        def copy() -> None:
            programs = (
                -(-blocks // _STRIPE_ROWS) if run >= 64 else -(-batch.longest // (run * _WORDS))
            )
            arguments = (rows, keys) if run >= 64 else (rows,)
            self._copier(run)(lane.stream, programs, batch.count, *arguments)

        if self._outward:
            copy()
            # This goes before the hash, since beside a busy model each kernel waits its turn.
            self._dma(lane, batch)
        if receipt:
            if not (self._outward and run >= 64):  # That gather has summed each block already.
                self._stripes(1024, None)(
                    lane.stream, -(-blocks // _STRIPE_ROWS), batch.count, rows, keys
                )
            results, programs = receipt.address + 8 * batch.first, -(-batch.count // _HASH_ROWS)
            self._finisher()(lane.stream, programs, 1, rows, keys, results, batch.count, blocks)
        if not self._outward:
            copy()

    def _dma(self, lane: _Lane, batch: Batch) -> None:
        for address, pitch, offset, step, size, rows in batch.dmas:
            slots, buffer = (address, pitch), (lane.packed + offset, step)
            target, source = (slots, buffer) if self._outward else (buffer, slots)
            if rows == 1 or pitch == step == size:
                self.gpu.copy(lane.stream, target[0], source[0], size * rows)
            else:
                self.gpu.copy_rows(lane.stream, target, source, size, rows)

    def _copier(self, run: int) -> Kernel:
        if run < 64:
            return self._kernel("copy_words", WORD=run, GATHER=self._outward, WORDS=_WORDS)
        # Few variants, since each takes a second to compile.
        return self._stripes(1024 if run == 1024 else 256 if run >= 256 else 64, self._outward)

    def _stripes(self, run: int, gather: bool | None) -> Kernel:
        ways = {"GATHER": gather is True, "SCATTER": gather is False}
        return self._kernel("copy_stripes", RUN=run, **ways, ROWS=_STRIPE_ROWS)

    def _finisher(self) -> Kernel:
        return self._kernel(
            "finish_hashes", CHECK=not self._outward, ROWS=_HASH_ROWS, UNROLL=_UNROLL
        )

    def _kernel(self, name: str, **constants: int) -> Kernel:
        key = (name, *constants.values())
        if key not in self._kernels:
            streams = [lane.stream for lane in self._lanes]
            self._kernels[key] = self.gpu.side_kernel(name, streams, **constants)
        return self._kernels[key]

    def _make_receipts(self) -> None:
        size = 8 * MAX_PIECES
        host, on_gpu = self.gpu.mapped(size * _RECEIPTS_AT_ONCE)
        self.receipts += map(Receipt, host.split(size), on_gpu.split(size))

    @contextlib.contextmanager
    def _drained_after_errors(self, lanes: Sequence[_Lane]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for lane in lanes:
                self.gpu.drain(lane.stream)
            raise


_shared: weakref.WeakValueDictionary[object, Lanes] = weakref.WeakValueDictionary()
_making = threading.Lock()  # Guards additions to `_shared`.


def lanes_of(gpu: Gpu, outward: bool, count: int, buffer_bytes: int) -> Lanes:
    """All connectors of a process share their lanes, since they share the link too."""
    key = (gpu, outward, count, buffer_bytes)
    with _making:
        if (lanes := _shared.get(key)) is None:
            lanes = _shared[key] = Lanes(*key)
    return lanes
