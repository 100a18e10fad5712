"""The staging object: queues copies on a GPU's lanes, and hashes tiny pieces on the CPU."""

from collections.abc import Callable, Sequence

import torch

import xferkit
from xferkit import Blocks, Fence, Piece, Pieces, Region, Sections, Slot
from xferkit_plugins.uva.cuda import Gpu
from xferkit_plugins.uva.lanes import Lanes, lanes_of
from xferkit_plugins.uva.packed import Measuring, Packing, Unpacking
from xferkit_plugins.uva.pieces import Description, layout_of, pinned_parts
from xferkit_plugins.uva.plain import PlainCopy
from xferkit_plugins.uva.tables import SHORT, common_run


class _WithShortPieces:
    """A copy of which some pieces are too short for the GPU's hash, or are empty."""

    def __init__(
        self,
        lanes: Lanes,
        pieces: Pieces,
        outward: bool,
        hashed: bool,
        expected: Sequence[int] | None,
    ) -> None:
        self._gpu, self._pieces = lanes.gpu, pieces
        self._found = [0] * len(pieces)
        short = [place for place, size in enumerate(pieces.sizes) if size <= SHORT and hashed]
        self._hashed_last = short if outward else []
        wrong = set()
        if expected is not None:
            self._hash(short)
            wrong = {place for place in short if self._found[place] != expected[place]}
        self._moved = [at for at, size in enumerate(pieces.sizes) if size and at not in wrong]
        self._copy: PlainCopy | None = None
        if self._moved:
            sums = expected and [expected[place] for place in self._moved]
            self._copy = PlainCopy(lanes, pieces.take(self._moved), hashed=hashed, expected=sums)

    def start(self) -> None:
        if self._copy:
            self._copy.start()

    def query(self) -> bool:
        return not self._copy or self._copy.query()

    def run(self) -> None:
        if self._copy:
            self._copy.run()

    def checksums(self) -> list[int]:
        if self._copy:
            for place, checksum in zip(self._moved, self._copy.checksums(), strict=True):
                if self._pieces.sizes[place] > SHORT:
                    self._found[place] = checksum
        self._hash(self._hashed_last)
        return self._found

    def _hash(self, places: list[int]) -> None:
        pieces = self._pieces
        for place in places:
            slot = pieces.region.slot(pieces.offsets[place], pieces.sizes[place])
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
        self._pinned: dict[Region, list[Slot]] = {}  # The parts of each that are ours to unpin.

    def register(self, region: Region) -> None:
        if not region.on_host:
            return
        parts = self._pinned.setdefault(region, [])
        try:
            for part in pinned_parts(region.slot(0, region.nbytes)):
                if self._home.pin(part.address, part.nbytes):
                    parts.append(part)
        except BaseException:
            self.unregister(region)
            raise

    def unregister(self, region: Region) -> None:
        for part in self._pinned.pop(region, ()):
            self._home.unpin(part.address)

    def fence(self, device: torch.device) -> Fence:
        return self._open_gpu(device.index).fence()

    def prepare(self, values: Sequence[Blocks | torch.Tensor]) -> None:
        for value in values:
            for outward in (True, False):
                lanes = self._lanes_of(value.device, outward)
                if not value.nbytes:
                    continue
                run = common_run(
                    [layout_of(value.cache if isinstance(value, Blocks) else value)], ()
                )
                with lanes.launching():
                    lanes.mover.compile(run)
                    if lanes.packer.can_pack(value.dtype, run):
                        lanes.packer.compile(value.dtype, run, outward=outward)

    def plan_gather(self, pieces: Pieces) -> xferkit.Copy:
        return self._plan(pieces, outward=True, hashed=True, expected=None)

    def plan_scatter(self, pieces: Pieces, checksums: Sequence[int]) -> xferkit.Copy:
        return self._plan(pieces, outward=False, hashed=True, expected=checksums)

    def plan_measure(self, pieces: Pieces) -> Measuring | None:
        lanes, description = self._lanes_of(pieces.values[0].device, True), Description(pieces)
        can_pack = lanes.packer.can_pack(pieces.values[0].dtype, description.run)
        return Measuring(lanes, pieces, description) if can_pack else None

    def plan_pack(self, pieces: Pieces, measured: Sequence[Sections]) -> Packing:
        lanes = self._lanes_of(pieces.values[0].device, True)
        return Packing(lanes, pieces, Description(pieces), measured)

    def plan_unpack(self, pieces: Pieces, sections: Sequence[Sections]) -> Unpacking | None:
        lanes, description = self._lanes_of(pieces.values[0].device, False), Description(pieces)
        can_unpack = lanes.packer.can_pack(pieces.values[0].dtype, description.run)
        return Unpacking(lanes, pieces, description, sections) if can_unpack else None

    def mark(self, device: torch.device) -> xferkit.Mark:
        lanes = self._lanes_of(device, False)
        return lanes.gpu.fence(lanes.work)

    def gather(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=True)

    def scatter(self, pieces: Sequence[Piece]) -> None:
        self._move(pieces, outward=False)

    def stats(self) -> dict[str, int]:
        pinned = [part.nbytes for parts in list(self._pinned.values()) for part in parts]
        return {"pinned_bytes": sum(pinned), "batched_dma": int(self._home.batches_copies)}

    def close(self) -> None:
        for region in list(self._pinned):
            self.unregister(region)
        self._lanes.clear()

    def _lanes_of(self, device: torch.device, outward: bool) -> Lanes:
        if (lanes := self._lanes.get((device.index, outward))) is None:
            # Only a load must keep the link busy while its kernels wait behind a model's.
            count = min(self._streams, 2) if outward else self._streams
            lanes = lanes_of(self._open_gpu(device.index), outward, count, self._batch_bytes)
            self._lanes[device.index, outward] = lanes
        return lanes

    def _plan(
        self,
        pieces: Pieces,
        *,
        outward: bool,
        hashed: bool,
        expected: Sequence[int] | None,
    ) -> PlainCopy | _WithShortPieces:
        lanes = self._lanes_of(pieces.values[0].device, outward)
        if min(pieces.sizes) > SHORT:
            return PlainCopy(lanes, pieces, hashed=hashed, expected=expected)
        return _WithShortPieces(lanes, pieces, outward, hashed, expected)

    def _move(self, pieces: Sequence[Piece], *, outward: bool) -> None:
        for _, group in Pieces.grouped(pieces):
            copy = self._plan(group, outward=outward, hashed=False, expected=None)
            copy.run()
            copy.checksums()  # This gives its receipt back.
