"""The staging object: queues copies on a GPU's lanes, and hashes tiny pieces on the CPU."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

import xferkit
from xferkit import Blocks, Fence, Piece, Pieces, Region, Slot
from xferkit_plugins.uva.cuda import Gpu
from xferkit_plugins.uva.lanes import MAX_PIECES, Checksums, Copy, Lanes, lanes_of
from xferkit_plugins.uva.plan import layout_of
from xferkit_plugins.uva.tables import SHORT


class _WithShortPieces:
    """A copy of which some pieces are too short for the GPU's hash, or are empty."""

    def __init__(
        self,
        lanes: Lanes,
        pieces: Pieces,
        outward: bool,
        hashed: bool,
        expected: Checksums | None,
        awaited: bool,
    ) -> None:
        self._gpu, self._pieces = lanes.gpu, pieces
        self._found = np.zeros(len(pieces), np.uint64)
        short = np.flatnonzero(pieces.sizes <= SHORT).tolist() if hashed else []
        self._hashed_last = short if outward else []
        moved = pieces.sizes > 0
        if expected is not None:
            self._hash(short)
            moved[short] &= self._found[short] == expected[short]
        self._moved = np.flatnonzero(moved)
        self._copy: Copy | None = None
        if len(self._moved):
            some = None if expected is None else expected[self._moved]
            self._copy = lanes.queue(
                pieces.take(self._moved), hashed=hashed, expected=some, awaited=awaited
            )

    def query(self) -> bool:
        return not self._copy or self._copy.query()

    def wait(self) -> None:
        if self._copy:
            self._copy.wait()

    def checksums(self) -> Checksums:
        if self._copy:
            long = self._pieces.sizes[self._moved] > SHORT
            self._found[self._moved[long]] = self._copy.checksums()[long]
        self._hash(self._hashed_last)
        return self._found

    def _hash(self, places: list[int]) -> None:
        pieces = self._pieces
        for place in places:
            slot = pieces.region.slot(int(pieces.offsets[place]), int(pieces.sizes[place]))
            self._found[place] = xferkit.checksum(self._bytes_of(slot))

    def _bytes_of(self, slot: Slot) -> bytes | memoryview:
        if slot.region.on_host or not slot.nbytes:
            return slot.view if slot.nbytes else b""
        copy, gpu = torch.empty(slot.nbytes, dtype=torch.uint8, device="cpu"), self._gpu
        with gpu:
            stream = gpu.own_stream("short")
            gpu.copy(stream, copy.data_ptr(), slot.address, slot.nbytes)
            gpu.drain(stream)
        return copy.numpy().data


class UvaStaging:
    def __init__(self, open_gpu: Callable[[int | None], Gpu], streams: int, batch: int) -> None:
        self._open_gpu = open_gpu
        self._streams = streams
        self._batch_bytes = batch
        self._home = open_gpu(None)
        self.device_type = self._home.device_type
        self._lanes: dict[tuple[int | None, bool], Lanes] = {}
        self._pinned: set[Region] = set()

    def register(self, region: Region) -> None:
        if region.on_host and self._home.pin(region.address, region.nbytes):
            self._pinned.add(region)

    def unregister(self, region: Region) -> None:
        if region in self._pinned:
            self._pinned.remove(region)
            self._home.unpin(region.address)

    def fence(self, device: torch.device) -> Fence:
        return self._open_gpu(device.index).fence()

    def prepare(self, values: Sequence[Blocks | torch.Tensor]) -> None:
        for value in values:
            for outward in (True, False):
                lanes = self._lanes_of(value.device, outward)
                if value.nbytes:
                    lanes.compile(layout_of(value.cache if isinstance(value, Blocks) else value))

    def queue_gather(self, pieces: Pieces) -> xferkit.Copy:
        return self._queue(pieces, outward=True, hashed=True, expected=None, awaited=False)

    def queue_scatter(self, pieces: Pieces, checksums: Checksums) -> xferkit.Copy:
        return self._queue(pieces, outward=False, hashed=True, expected=checksums, awaited=False)

    def gather(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=True, hashed=False, expected=None)

    def scatter(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=False, hashed=False, expected=None)

    def gather_hashed(self, pieces: Sequence[Piece]) -> list[int]:
        return self._move(pieces, outward=True, hashed=True, expected=None)

    def scatter_checked(self, pieces: Sequence[Piece], checksums: Sequence[int]) -> list[bool]:
        expected = np.array(checksums, np.uint64)
        found = self._move(pieces, outward=False, hashed=True, expected=expected)
        return list(map(operator.eq, found, checksums))

    def stats(self) -> dict[str, int]:
        return {"pinned_bytes": sum(region.nbytes for region in list(self._pinned))}

    def close(self) -> None:
        for region in list(self._pinned):
            self.unregister(region)
        self._lanes.clear()

    def _lanes_of(self, device: torch.device, outward: bool) -> Lanes:
        if (lanes := self._lanes.get((device.index, outward))) is None:
            lanes = lanes_of(
                self._open_gpu(device.index), outward, self._streams, self._batch_bytes
            )
            self._lanes[device.index, outward] = lanes
        return lanes

    def _queue(
        self,
        pieces: Pieces,
        *,
        outward: bool,
        hashed: bool,
        expected: Checksums | None,
        awaited: bool,
    ) -> Copy | _WithShortPieces:
        lanes = self._lanes_of(pieces.values[0].device, outward)
        if pieces.sizes.min() > SHORT:
            return lanes.queue(pieces, hashed=hashed, expected=expected, awaited=awaited)
        return _WithShortPieces(lanes, pieces, outward, hashed, expected, awaited)

    def _move(
        self, pieces: Sequence[Piece], outward: bool, hashed: bool, expected: Checksums | None
    ) -> list[int]:
        """Queues all, and waits. Gives the checksums, if `hashed`."""
        groups = defaultdict(list)
        for place, (value, _, slot) in enumerate(pieces):
            groups[value.device, slot.region].append(place)
        found, queued = np.zeros(len(pieces), np.uint64), []
        try:
            for (_, region), group in groups.items():
                for at in range(0, len(group), MAX_PIECES):
                    places = group[at : at + MAX_PIECES]
                    values, starts, slots = zip(*map(pieces.__getitem__, places), strict=True)
                    _, offsets, sizes = zip(*slots, strict=True)
                    some = Pieces(
                        values, np.array(starts), region, np.array(offsets), np.array(sizes)
                    )
                    sums = None if expected is None else expected[places]
                    copy = self._queue(
                        some, outward=outward, hashed=hashed, expected=sums, awaited=True
                    )
                    queued.append((places, copy))
        finally:
            for places, copy in queued:
                copy.wait()
                found[places] = copy.checksums()
        return list(found.tolist())
