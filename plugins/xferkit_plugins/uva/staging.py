"""The staging object: cuts each call into batches, and deals them to lanes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

import xferkit
from xferkit import Fence, Piece, Region, Slot
from xferkit_plugins.uva.cuda import Gpu
from xferkit_plugins.uva.lane import MAX_PIECES, Lane
from xferkit_plugins.uva.tables import SHORT

_LANE_TIMEOUT = 600


class _Lanes:
    """The lanes of one direction on one GPU. They are made when needed."""

    def __init__(self, gpu: Gpu, name: str, limit: int) -> None:
        self._gpu = gpu
        self._changed = threading.Condition()  # Guards the two below.
        self._idle: list[Lane] = []
        self._unmade = [(name, number) for number in range(limit)]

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
        self._move(pieces, True, lambda lane, batch, _: lane.gather(batch, hashed=False))

    def scatter(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, False, lambda lane, batch, _: lane.scatter(batch, None))

    def gather_hashed(self, pieces: Sequence[Piece]) -> list[int]:
        found = self._move(pieces, True, lambda lane, batch, _: lane.gather(batch, hashed=True))
        for index in _short(pieces):
            found[index] = self._checksum_on_cpu(pieces[index].slot)
        return found

    def scatter_checked(self, pieces: Sequence[Piece], checksums: Sequence[int]) -> list[bool]:
        short = {i: self._checksum_on_cpu(pieces[i].slot) for i in _short(pieces)}
        found = self._move(
            pieces,
            False,
            lambda lane, batch, indices: lane.scatter(batch, [checksums[i] for i in indices]),
            skip=frozenset(i for i in short if short[i] != checksums[i]),
        )
        for index, checksum in short.items():
            found[index] = checksum
        return [one == other for one, other in zip(found, checksums, strict=True)]

    def stats(self) -> dict[str, int]:
        return {"pinned_bytes": sum(region.nbytes for region in list(self._pinned))}

    def close(self) -> None:
        for region in list(self._pinned):
            self.unregister(region)
        self._lanes.clear()

    def _move(
        self,
        pieces: Sequence[Piece],
        outward: bool,
        start: Callable[[Lane, list[Piece], list[int]], None],
        skip: frozenset[int] = frozenset(),
    ) -> list[int]:
        found = [0] * len(pieces)
        by_device: dict[int | None, list[int]] = {}
        for index, piece in enumerate(pieces):
            if piece.slot.nbytes and index not in skip:
                by_device.setdefault(piece.value.device.index, []).append(index)
        for device, indices in by_device.items():
            gpu = self._open_gpu(device)
            if (lanes := self._lanes.get((gpu, outward))) is None:
                fresh = _Lanes(gpu, "gather" if outward else "scatter", self._streams)
                lanes = self._lanes.setdefault((gpu, outward), fresh)
            flying: deque[tuple[Lane, list[int]]] = deque()
            with gpu:
                try:
                    for batch in self._batches(pieces, indices):
                        # A thread waits for a lane only while it holds none.
                        while (lane := lanes.take(wait=not flying)) is None:
                            _land(flying, lanes, found)
                        flying.append((lane, batch))
                        start(lane, [pieces[index] for index in batch], batch)
                finally:
                    _land(flying, lanes, found, all_of_them=True)
        return found

    def _batches(self, pieces: Sequence[Piece], indices: list[int]) -> Iterator[list[int]]:
        first = size = 0
        for at, index in enumerate(indices):
            slot = pieces[index].slot
            # A slot on the GPU is worked on in place, and only its block sums take room.
            nbytes = slot.nbytes if slot.region.on_host else slot.nbytes // 16
            if at > first and (size + nbytes > self._batch_bytes or at - first == MAX_PIECES):
                yield indices[first:at]
                first, size = at, 0
            size += nbytes
        yield indices[first:]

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


def _short(pieces: Sequence[Piece]) -> list[int]:
    return [index for index, piece in enumerate(pieces) if piece.slot.nbytes <= SHORT]


def _land(
    flying: deque[tuple[Lane, list[int]]],
    lanes: _Lanes,
    found: list[int],
    all_of_them: bool = False,
) -> None:
    """Waits for the oldest batch, or for all. An error in one leaves no other running."""
    if flying:
        lane, batch = flying.popleft()
        try:
            for index, checksum in zip(batch, lane.finish(), strict=False):
                found[index] = checksum
        finally:
            lanes.give(lane)
            if all_of_them:
                _land(flying, lanes, found, all_of_them)
