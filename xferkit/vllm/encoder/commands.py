"""What the scheduler half and the worker half of one instance tell each other, through vLLM."""

import enum
from typing import TypeGuard

import attrs
import torch
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorMetadata,
    ECConnectorWorkerMetadata,
)

from xferkit import Tag
from xferkit.vllm.identity import Adapter
from xferkit.vllm.revisions import Revision, Step


@attrs.frozen
class Output:
    """One encoder output. vLLM's cache knows it by `identifier`, and other instances by `key`."""

    identifier: str
    # None if its content is not known here. Then only a push with its transfer and alias will do.
    key: str | None
    alias: str
    rows: int
    adapter: Adapter | None

    def fits(self, value: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
        return value is not None and value.ndim == 2 and value.shape[0] == self.rows


@attrs.frozen
class Fetch:
    """Gets hold of an output, until a `Release`. With `promised`, it is worth waiting for."""

    job: int
    output: Output
    # Its key in the store, if it may be there.
    record: str | None
    transfers: tuple[str, ...]
    promised: bool


@attrs.frozen
class Install:
    """Puts the output that a fetch holds into vLLM's cache."""

    job: int
    identifier: str


@attrs.frozen
class Release:
    """A request needs neither its fetch, if it made one, nor its pushes any more."""

    job: int | None
    output: Output
    transfers: tuple[str, ...]


@attrs.frozen
class Push:
    """`width` is what the encoder is expected to give."""

    transfer: str
    to: tuple[str, ...]
    width: int | None


@attrs.frozen
class Publish:
    """Saves an output, pushes it, or both, as soon as it is in vLLM's cache."""

    request: str
    output: Output
    # Its key in the store, or None if it is not to be saved, and whose it is.
    record: str | None
    tag: Tag
    push: Push | None


@attrs.frozen
class Withdraw:
    """A request has ended, so what it has not encoded by now will not come."""

    request: str


Command = Fetch | Install | Release | Publish | Withdraw


@attrs.define
class EncoderCommands(Step, ECConnectorMetadata):
    commands: list[Command] = attrs.Factory(list)


class FetchResult(enum.Enum):
    HELD = enum.auto()
    MISSING = enum.auto()
    # The request's transfer id came with some other output.
    FOREIGN = enum.auto()


@attrs.frozen
class EncoderReport(ECConnectorWorkerMetadata):
    """A fetch appears once for each rank on which it has ended. With none, it says "busy"."""

    fetched: list[tuple[int, FetchResult]]
    revisions: list[tuple[int, Revision]]

    def aggregate(self, other: "EncoderReport") -> "EncoderReport":
        return EncoderReport(self.fetched + other.fetched, self.revisions + other.revisions)
