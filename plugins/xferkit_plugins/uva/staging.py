"""The staging object: cuts each call into batches, and deals them to lanes."""

import bisect
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

import xferkit
from xferkit import Fence, Piece, Region, Slot
from xferkit_plugins.uva.cuda import Gpu
from xferkit_plugins.uva.lane import MAX_PIECES, Batch, Lane
from xferkit_plugins.uva.tables import SHORT

_LANE_TIMEOUT = 600


class _Lanes:
    """The lanes of one direction on one GPU. They are made when needed."""

    def __init__(self, gpu: Gpu, name: str, limit: int) -> None:
        self._gpu = gpu
        self._limit = limit
        self._changed = threading.Condition()  # Guards the two below.
        self._idle: list[Lane] = []
        self._unmade = [(name, number) for number in range(limit)]

    @property
    def idle(self) -> bool:
        return len(self._idle) + len(self._unmade) == self._limit

    def take(self, *, wait: bool) -> Lane | None:
        with self._changed:
            if wait and not self._changed.wait_for(self._any, _LANE_TIMEOUT):
                raise xferkit.DeadlineExceeded(
                    f"copies on {self._gpu.device} have hung. Check the GPU with nvidia-smi."
                )
            if not self._idle and self._unmade:
                self._idle.append(Lane(self._gpu, self._unmade[-1]))
                self._unmade.pop()
            return self._idle.pop() if self._idle else None

    def give(self, lane: Lane) -> None:
        with self._changed:
            self._idle.append(lane)
            self._changed.notify()

    def _any(self) -> bool:
        return bool(self._idle or self._unmade)


class UvaStaging:
    def __init__(self, open_gpu: Callable[[int | None], Gpu], streams: int, batch: int) -> None:
        self._open_gpu = open_gpu
        self._streams = streams
        self._batch_bytes = batch
        self._home = open_gpu(None)
        self.device_type = self._home.device_type
        self._lanes: dict[tuple[Gpu, bool], _Lanes] = {}
        self._pinned: set[Region] = set()

    def register(self, region: Region) -> None:
        if region.device.type == "cpu" and self._home.pin(region.address, region.nbytes):
            self._pinned.add(region)

    def unregister(self, region: Region) -> None:
        if region in self._pinned:
            self._pinned.remove(region)
            self._home.unpin(region.address)

    def fence(self, device: torch.device) -> Fence:
        return self._open_gpu(device.index).fence()

    def gather(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=True, hashed=False, expected=None)

    def scatter(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=False, hashed=False, expected=None)

    def gather_hashed(self, pieces: Sequence[Piece]) -> list[int]:
        return self._move(pieces, outward=True, hashed=True, expected=None)

    def scatter_checked(self, pieces: Sequence[Piece], checksums: Sequence[int]) -> list[bool]:
        found = self._move(pieces, outward=False, hashed=True, expected=checksums)
        return list(map(operator.eq, found, checksums))

    def stats(self) -> dict[str, int]:
        return {"pinned_bytes": sum(region.nbytes for region in list(self._pinned))}

    def close(self) -> None:
        for region in list(self._pinned):
            self.unregister(region)
        self._lanes.clear()

    def _move(
        self, pieces: Sequence[Piece], outward: bool, hashed: bool, expected: Sequence[int] | None
    ) -> list[int]:
        """Gives the checksums, if `hashed`."""
        if not pieces:
            return []
        whole = Batch.of(pieces)
        sizes, devices = whole.lengths, [value.device for value in whole.values]
        if min(sizes) > SHORT and devices.count(devices[0]) == len(devices):
            return self._run(whole, outward, hashed, expected)
        short = [index for index, size in enumerate(sizes) if size <= SHORT and hashed]
        found, wrong = [0] * len(pieces), set()
        if expected is not None:
            for index in short:
                found[index] = self._checksum_on_cpu(pieces[index].slot)
            wrong = {index for index in short if found[index] != expected[index]}
        for device in set(devices):
            own = [
                i for i, one in enumerate(devices) if one == device and sizes[i] and i not in wrong
            ]
            if not own:
                continue
            some = None if expected is None else [expected[i] for i in own]
            results = self._run(Batch.of([pieces[i] for i in own]), outward, hashed, some)
            for index, checksum in zip(own, results, strict=True):
                if sizes[index] > SHORT:
                    found[index] = checksum
        if outward:
            for index in short:
                found[index] = self._checksum_on_cpu(pieces[index].slot)
        return found

    def _run(
        self, whole: Batch, outward: bool, hashed: bool, expected: Sequence[int] | None
    ) -> list[int]:
        gpu = self._open_gpu(whole.values[0].device.index)
        if (lanes := self._lanes.get((gpu, outward))) is None:
            fresh = _Lanes(gpu, "gather" if outward else "scatter", self._streams)
            lanes = self._lanes.setdefault((gpu, outward), fresh)
        found: list[int] = []
        flying: deque[Lane] = deque()
        with gpu:
            try:
                for some in self._batches(whole, lanes.idle):
                    # A thread waits for a lane only while it holds none.
                    while (lane := lanes.take(wait=not flying)) is None:
                        _land(flying, lanes, found)
                    flying.append(lane)
                    if outward:
                        lane.gather(whole.cut(some), hashed)
                    else:
                        lane.scatter(whole.cut(some), None if expected is None else expected[some])
            finally:
                _land(flying, lanes, found, all_of_them=True)
        return found

    def _batches(self, whole: Batch, alone: bool) -> Iterator[slice]:
        """A long call that is `alone` starts and ends with a small batch: the link idles while the
        first is made ready, and while the last is checked."""
        sizes = whole.lengths
        if not all(region.on_host for region in set(whole.regions)):
            # A slot on the GPU is worked on in place, and only its block sums take room.
            sizes = [n if r.on_host else n // 16 for r, n in zip(whole.regions, sizes, strict=True)]
        ends = [0, *itertools.accumulate(sizes)]
        small = self._batch_bytes // 8 if ends[-1] > self._batch_bytes and alone else 0
        first, room = 0, small or self._batch_bytes
        while first < len(sizes):
            if (left := ends[-1] - ends[first]) > 2 * small:
                room = min(room, left - small)
            stop = bisect.bisect_right(ends, ends[first] + room) - 1
            stop = min(max(stop, first + 1), first + MAX_PIECES)
            yield slice(first, stop)
            first, room = stop, min(4 * room, self._batch_bytes)

    def _checksum_on_cpu(self, slot: Slot) -> int:
        if slot.region.on_host or not slot.nbytes:
            return xferkit.checksum(slot.view if slot.nbytes else b"")
        gpu = self._open_gpu(slot.region.device.index)
        copy = torch.empty(slot.nbytes, dtype=torch.uint8, device="cpu")
        with gpu:
            stream = gpu.own_stream("short")
            gpu.copy(stream, copy.data_ptr(), slot.address, slot.nbytes)
            gpu.drain(stream)
        return xferkit.checksum(copy.numpy().data)


def _land(flying: deque[Lane], lanes: _Lanes, found: list[int], all_of_them: bool = False) -> None:
    """Waits for the oldest batch, or for all. An error in one leaves no other running."""
    if flying:
        lane = flying.popleft()
        try:
            found += lane.finish()
        finally:
            lanes.give(lane)
            if all_of_them:
                _land(flying, lanes, found, all_of_them)
