"""What the scheduler half and the worker half of one instance tell each other, through vLLM."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from xferkit.vllm.kv.shards import Topology


@attrs.frozen
class RankInfo(KVConnectorHandshakeMetadata):
    """See `Layout` for the first three."""

    layers: Sequence[tuple[str, ...]]
    heads: Sequence[int]
    descriptions: Mapping[str, str]
    address: str | None


class Row(NamedTuple):
    """One block of one group in the store. Each rank adds its own suffix to `key`."""

    key: str
    group: int
    block: int
    first_token: int
    shards: int


class Chunk(NamedTuple):
    """Consecutive blocks of one group, of which the first is number `start` in its request."""

    group: int
    start: int
    blocks: list[int]


@attrs.frozen
class Save:
    job: int
    rows: Sequence[Row]
    overwrite: bool


@attrs.frozen
class Send:
    job: int
    nonce: str
    chunks: Sequence[Chunk]
    target: Topology
    addresses: Sequence[str]


@attrs.frozen
class Load:
    request: str
    rows: Sequence[Row]


@attrs.frozen
class Expect:
    """Starts a load that a `Receive` will fill or an `End` will end."""

    request: str


@attrs.frozen
class Receive:
    request: str
    nonce: str
    chunks: Sequence[Chunk]
    source: Topology


@attrs.frozen
class End:
    """Gives up a load, if it still runs. With `fatal`, vLLM is told that the request failed."""

    request: str
    fatal: bool = False


Inbound = Load | Expect | Receive | End
Outbound = Save | Send


@attrs.define
class Commands(KVConnectorMetadata):
    inbound: list[Inbound] = attrs.Factory(list)
    # These read what this step computes, so they start after its forward pass.
    outbound: list[Outbound] = attrs.Factory(list)
    # Sent once.
    topology: Topology | None = None


@attrs.define
class Report(KVConnectorWorkerMetadata):
    """Jobs appear once for each rank that has got that far."""

    read: list[int] = attrs.Factory(list)
    done: list[int] = attrs.Factory(list)
    failed: list[int] = attrs.Factory(list)
    # For each load that failed, how many of its request's tokens are sound all the same.
    sound_tokens: list[tuple[str, int]] = attrs.Factory(list)
    evicted: list[str] = attrs.Factory(list)

    def aggregate(self, other: "Report") -> "Report":
        pairs = zip(*(attrs.astuple(one, recurse=False) for one in (self, other)), strict=True)
        return Report(*(mine + theirs for mine, theirs in pairs))
