"""Fits a plugin that has only `gather` and `scatter` to `Queueing`, which the core uses.

No device runs these copies. The thread that starts one does the work and computes the checksums, so
the core starts them only on threads that may wait.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import eq

import torch

from xferkit.contracts.staging import Copy, Staging
from xferkit.runtime.threads import Threads
from xferkit.staging.copies import CopyOnThread
from xferkit.staging.regions import Region, Slot, checksum
from xferkit.staging.values import Piece, Pieces, Value

# A piece that takes longer than this has waited for the GIL.
_SLOW_PIECE = 0.004


class FittedStaging:
    def __init__(self, plugin: Staging, spare_threads: Threads) -> None:
        self._plugin, self._spare_threads = plugin, spare_threads

    def prepare(self, values: Sequence[Value]) -> None:
        pass

    def plan_gather(self, pieces: Pieces) -> Copy:
        given = list(pieces)
        return self._plan(lambda some: self._gather(given[some]), len(pieces))

    def plan_scatter(self, pieces: Pieces, checksums: Sequence[int]) -> Copy:
        given = list(pieces)
        return self._plan(lambda some: self._scatter(given[some], checksums[some]), len(pieces))

    def _plan(self, move: Callable[[slice], list[int]], count: int) -> Copy:
        """On a CPU it moves one piece at a time, so that each is hashed while it is in the cache.

        Each copy and each hash gives up the GIL, which a busy thread then keeps for 5 ms. Threads
        that wait for it together get it one right after the other, so a slow piece calls for more.
        """
        if self._plugin.device_type != "cpu":
            return CopyOnThread(lambda: move(slice(count)))

        def move_one(place: int) -> int:
            with torch.inference_mode():  # The mode of the thread that started it does not pass on.
                return move(slice(place, place + 1))[0]

        return CopyOnThread(
            lambda: self._spare_threads.map(move_one, range(count), if_slower_than=_SLOW_PIECE)
        )

    def _gather(self, pieces: Sequence[Piece]) -> list[int]:
        near = [_within_reach(piece, fill=False) for piece in pieces]
        self._plugin.gather(near)
        for piece, copy in zip(pieces, near, strict=True):
            if copy is not piece:
                piece.slot.tensor.copy_(copy.slot.tensor)
        return [_checksum(piece.slot) for piece in near]

    def _scatter(self, pieces: Sequence[Piece], expected: Sequence[int]) -> list[int]:
        near = [_within_reach(piece, fill=True) for piece in pieces]
        found = [_checksum(piece.slot) for piece in near]
        self._plugin.scatter(list(compress(near, map(eq, found, expected))))
        return found


def _within_reach(piece: Piece, *, fill: bool) -> Piece:
    """The piece itself, or for a CPU value and a slot on a GPU, a stand-in on the host."""
    if piece.slot.region.on_host or piece.value.device.type != "cpu":
        return piece
    nbytes = piece.slot.nbytes
    host = piece.slot.tensor.cpu() if fill else torch.empty(nbytes, dtype=torch.uint8)
    return piece._replace(slot=Region(host).slot(0, nbytes))


def _checksum(slot: Slot) -> int:
    return checksum(slot.view if slot.region.on_host else slot.tensor.cpu().numpy().data)
