"""Copies CPU tensors and pages to and from slots, one strided view at a time."""

from collections.abc import Iterator, Sequence

import torch

import xferkit
from xferkit import Piece, Region

CONTRACT = 2
# List here each capability that you add, such as `xferkit.Queueing`.
TRAITS = xferkit.Traits(capabilities=())


class StridedStaging:
    """An `xferkit.Staging`. Copies come from several threads, and return when they have landed."""

    device_type = "cpu"

    def register(self, region: Region) -> None:
        """The time to pin a region for a device."""

    def unregister(self, region: Region) -> None:
        """No slot of the region will be passed again."""

    def fence(self, device: torch.device) -> xferkit.Fence | None:
        """A CPU has no stream to wait for. For a GPU, record an event on the current stream."""
        return None

    def gather(self, pieces: Sequence[Piece]) -> None:
        for strided, packed in _pairs(pieces):
            packed.copy_(strided)

    def scatter(self, pieces: Sequence[Piece]) -> None:
        for strided, packed in _pairs(pieces):
            strided.copy_(packed)

    def close(self) -> None:
        """Releases everything, registered regions too. May be called twice."""


def _pairs(pieces: Sequence[Piece]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each view of a value, and the part of the slot that holds its bytes."""
    for piece in pieces:
        slot, at = piece.slot.tensor, 0
        for view in piece.views():
            yield view, slot[at : at + view.numel()].view(view.shape)
            at += view.numel()


@xferkit.hookimpl
def xferkit_staging() -> xferkit.Staging:
    return StridedStaging()
