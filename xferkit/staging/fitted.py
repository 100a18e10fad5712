"""Fits a plugin that has only `gather` and `scatter` to `Queueing`, which the core uses.

No device runs these copies. The thread that starts one does the work and computes the checksums, so
the core starts them only on threads that may wait.
"""

from collections.abc import Iterable, Sequence

import torch

from xferkit.contracts.staging import Copy, Staging
from xferkit.staging.copies import CopyOnThread
from xferkit.staging.regions import Region, Slot, checksum
from xferkit.staging.values import Piece, Pieces, Value


class FittedStaging:
    def __init__(self, plugin: Staging) -> None:
        self._plugin = plugin

    def prepare(self, values: Sequence[Value]) -> None:
        pass

    def plan_gather(self, pieces: Pieces) -> Copy:
        return CopyOnThread(lambda: self._gather(pieces))

    def plan_scatter(self, pieces: Pieces, checksums: Sequence[int]) -> Copy:
        return CopyOnThread(lambda: self._scatter(pieces, checksums))

    def _gather(self, pieces: Pieces) -> list[int]:
        found = []
        for batch in self._batches(pieces):
            near = [_within_reach(piece, fill=False) for piece in batch]
            self._plugin.gather(near)
            for piece, copy in zip(batch, near, strict=True):
                found.append(_checksum(copy.slot))
                if copy is not piece:
                    piece.slot.tensor.copy_(copy.slot.tensor)
        return found

    def _scatter(self, pieces: Pieces, expected: Sequence[int]) -> list[int]:
        found: list[int] = []
        for batch in self._batches(pieces):
            sound = []
            for piece in (_within_reach(piece, fill=True) for piece in batch):
                found.append(_checksum(piece.slot))
                if found[-1] == expected[len(found) - 1]:
                    sound.append(piece)
            self._plugin.scatter(sound)
        return found

    def _batches(self, pieces: Pieces) -> Iterable[list[Piece]]:
        """One by one on a CPU, so that each is hashed while it is still in the cache."""
        if self._plugin.device_type == "cpu":
            return ([piece] for piece in pieces)
        return [list(pieces)]


def _within_reach(piece: Piece, *, fill: bool) -> Piece:
    """The piece itself, or for a CPU value and a slot on a GPU, a stand-in on the host."""
    if piece.slot.region.on_host or piece.value.device.type != "cpu":
        return piece
    nbytes = piece.slot.nbytes
    host = piece.slot.tensor.cpu() if fill else torch.empty(nbytes, dtype=torch.uint8)
    return piece._replace(slot=Region(host).slot(0, nbytes))


def _checksum(slot: Slot) -> int:
    return checksum(slot.view if slot.region.on_host else slot.tensor.cpu().numpy().data)
