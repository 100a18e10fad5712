"""The streams and buffers that copies in one direction take turns on.

A *lane* is a buffer on the GPU. A copy is cut into batches that fit a buffer, and these are dealt
to the lanes in turn. All DMA runs in order on the stream `link`, and all kernels on `work`. Events
hand each buffer from one to the other, so a whole copy is queued at once, and the link stays busy
while kernels wait for a model to leave them room.

A gather fills the buffer, and DMA takes it to its slots. A scatter goes the other way. No kernel
touches a slot on the host: one that does keeps its multiprocessor for as long as the link takes,
and that slows the model.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch

from xferkit_plugins.uva.cuda import Event, Gpu
from xferkit_plugins.uva.movers import Mover
from xferkit_plugins.uva.packer import Packer

MAX_PIECES = 512
TABLE_BYTES = 192  # Of `xferkit.Sections`.
# A kernel that unpacks damaged bytes may read this far past them.
_SLACK = 64 << 10
_FIRST_TABLE_BYTES = 256 << 10
_RECEIPTS_AT_ONCE = 32


class Buffer:
    """GPU memory that grows only for a piece, or a list of blocks, that is larger than it."""

    def __init__(self, lanes: "Lanes", nbytes: int) -> None:
        self._lanes, self._nbytes, self.address = weakref.proxy(lanes), -1, 0
        self.reserve(nbytes)

    def reserve(self, nbytes: int) -> None:
        if self._nbytes < nbytes:
            lanes = self._lanes
            lanes.drain()
            self._memory = lanes.gpu.empty(nbytes + _SLACK, lanes.work)
            self._nbytes, self.address = nbytes, self._memory.data_ptr()


class Lane(Buffer):
    def __init__(self, lanes: "Lanes", nbytes: int) -> None:
        super().__init__(lanes, nbytes)
        self.filled, self.emptied = lanes.gpu.event(), lanes.gpu.event()


class Receipt:
    """Where the GPU writes a copy's results, and the events that mark its end. Each piece has a
    word, and on the way out a table of sections too."""

    def __init__(self, host: torch.Tensor, on_gpu: torch.Tensor) -> None:
        view, self.words_at = host.numpy().data, on_gpu.data_ptr()
        self.words, self.tables = view[: 8 * MAX_PIECES].cast("Q"), view[8 * MAX_PIECES :]
        self.tables_at = self.words_at + 8 * MAX_PIECES
        self.events: dict[tuple[int, bool], Event] = {}


class Lanes:
    """All but `launching` and `give_back` is for use inside `launching`."""

    def __init__(self, gpu: Gpu, outward: bool, count: int, buffer_bytes: int) -> None:
        self.gpu, self.outward, self.buffer_bytes = gpu, outward, buffer_bytes
        self._receipts: list[Receipt] = []  # Those that no copy is using.
        self._lock = threading.Lock()  # Held while a copy is launched. Guards all that follows.
        self._next = 0
        with gpu:
            self.link, self.work = (gpu.own_stream((outward, name)) for name in ("link", "work"))
            self._lanes = [Lane(self, buffer_bytes) for _ in range(count)]
            self.sums = Buffer(self, buffer_bytes // 16)
            self.table = Buffer(self, _FIRST_TABLE_BYTES)
            self.mover, self.packer = Mover(gpu, self.work, outward), Packer(gpu, self.work)
        self._make_receipts()

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """After an error, nothing is left running."""
        with self._lock, self.gpu:
            try:
                yield
            except BaseException:
                self.drain()
                raise

    def drain(self) -> None:
        self.gpu.drain(self.link)
        self.gpu.drain(self.work)

    def take(self, batches: int, nbytes: int) -> list[Lane]:
        """The lane of each of the next batches, with room for so many bytes."""
        first, self._next = self._next, (self._next + batches) % len(self._lanes)
        lanes = [self._lanes[(first + number) % len(self._lanes)] for number in range(batches)]
        for lane in lanes:
            lane.reserve(nbytes)
        return lanes

    def begin_filling(self, lane: Lane) -> None:
        lane.emptied.hold(self.work if self.outward else self.link)

    def begin_emptying(self, lane: Lane) -> None:
        filler, emptier = (self.work, self.link) if self.outward else (self.link, self.work)
        lane.filled.mark(filler)
        lane.filled.hold(emptier)

    def end_emptying(self, lane: Lane) -> None:
        lane.emptied.mark(self.link if self.outward else self.work)

    def receipt(self) -> Receipt:
        if not self._receipts:
            self._make_receipts()
        return self._receipts.pop()

    def give_back(self, receipt: Receipt) -> None:
        self._receipts.append(receipt)

    def mark_end(self, receipt: Receipt, *, uses_link: bool, sleeps: bool) -> list[Event]:
        """The events that follow all that has been queued. On the way in, kernels come last."""
        streams = [self.work, self.link] if self.outward and uses_link else [self.work]
        for stream in streams:
            if (stream, sleeps) not in receipt.events:
                receipt.events[stream, sleeps] = self.gpu.event(sleeps=sleeps)
            receipt.events[stream, sleeps].mark(stream)
        return [receipt.events[stream, sleeps] for stream in streams]

    def _make_receipts(self) -> None:
        size = MAX_PIECES * (8 + TABLE_BYTES if self.outward else 8)
        host, on_gpu = self.gpu.mapped(size * _RECEIPTS_AT_ONCE)
        self._receipts += map(Receipt, host.split(size), on_gpu.split(size))


class LaneCopy:
    """A copy on the lanes. A subclass queues its work, and reads its results from the receipt."""

    # Waking from a sleep takes about as long as moving this much.
    WORTH_SLEEPING = 4 << 20

    def __init__(self, lanes: Lanes, link_bytes: int) -> None:
        self.lanes, self._link_bytes = lanes, link_bytes
        self._receipt: Receipt | None = None
        self._events: list[Event] = []

    def queue_all(self, receipt: Receipt) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def queueing(self, *, awaited: bool = False) -> Iterator[Receipt]:
        lanes, sleeps = self.lanes, awaited and self._link_bytes >= self.WORTH_SLEEPING
        with lanes.launching():
            self._receipt = receipt = self._receipt or lanes.receipt()
            yield receipt
            self._events = lanes.mark_end(receipt, uses_link=self._link_bytes > 0, sleeps=sleeps)

    def start(self) -> None:
        with self.queueing() as receipt:
            self.queue_all(receipt)

    def run(self) -> None:
        with self.queueing(awaited=True) as receipt:
            self.queue_all(receipt)
        with self.lanes.gpu:
            while self._events:
                self._events.pop().wait()

    def query(self) -> bool:
        with self.lanes.gpu:
            while self._events and self._events[-1].query():
                self._events.pop()
        return not self._events

    @contextlib.contextmanager
    def results(self) -> Iterator[Receipt]:
        """For one look, after the copy has ended."""
        receipt, self._receipt = self._receipt, None
        assert receipt
        yield receipt
        self.lanes.give_back(receipt)


_shared: weakref.WeakValueDictionary[object, Lanes] = weakref.WeakValueDictionary()
_making = threading.Lock()  # Guards additions to `_shared`.


def lanes_of(gpu: Gpu, outward: bool, count: int, buffer_bytes: int) -> Lanes:
    """All connectors of a process share their lanes, since they share the link too."""
    key = (gpu, outward, count, buffer_bytes)
    with _making:
        if (lanes := _shared.get(key)) is None:
            lanes = _shared[key] = Lanes(*key)
    return lanes
