"""What the scheduler half and the worker half of one instance tell each other, through vLLM."""

import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from xferkit import Tag
from xferkit.prefix.shards import Topology
from xferkit.prefix.spans import Run
from xferkit.vllm.identity import Adapter
from xferkit.vllm.revisions import Revision, Step


@attrs.frozen
class RankInfo(KVConnectorHandshakeMetadata):
    """What a worker tells its scheduler at the start. The first four are from its `Layout`."""

    layers: Sequence[tuple[str, ...]]
    heads: Sequence[int]
    descriptions: Mapping[str, str]
    block_bytes: Sequence[int]
    address: str | None
    host: str
    # A random name for the rank, and the weights that it started with.
    name: str
    revision: Revision
    # Whether a step that prefills can wait for a load layer by layer.
    waits_by_layer: bool


def host_name(vllm_config: Any) -> str:
    """Containers on one machine may share its name, and not its tiers."""
    return f"{socket.gethostname()}/{vllm_config.parallel_config.node_rank}"


def first_port_offset(parallel: Any) -> int:
    """Each data-parallel engine has a port for its scheduler, and then one for each rank."""
    return int(parallel.data_parallel_index * (parallel.world_size + 1))


class Values(NamedTuple):
    """A run's key for each value, and its block ids. Each rank adds its own suffix to the keys."""

    run: Run
    keys: list[str]
    blocks: list[int]

    def part(self, first: int, stop: int) -> "Values":
        """Its values from number `first` up to `stop`."""
        run, low, high = self.run, first * self.run.width, stop * self.run.width
        own = run._replace(start=run.start + low, stop=run.start + high)
        return Values(own, self.keys[first:stop], self.blocks[low:high])


class Prefix(NamedTuple):
    """Values of one request, the adapter that they were named after, and whose they are."""

    values: Sequence[Values]
    adapter: Adapter | None
    tag: Tag


class BlockRange(NamedTuple):
    """Consecutive blocks of one group, of which the first is number `start` in its request."""

    group: int
    start: int
    ids: list[int]


@attrs.frozen
class SaveCommand:
    job: int
    prefixes: Sequence[Prefix]
    overwrite: bool


@attrs.frozen
class TouchCommand:
    job: int
    prefixes: Sequence[Prefix]


@attrs.frozen
class SpareCommand:
    job: int
    prefixes: Sequence[Prefix]


@attrs.frozen
class RetainCommand:
    job: int
    prefixes: Sequence[Prefix]
    seconds: float


@attrs.frozen
class SendCommand:
    job: int
    nonce: str
    ranges: Sequence[BlockRange]
    target: Topology
    addresses: Sequence[str]


class Start(NamedTuple):
    """When a request that loads is started. By default, that is after its load has ended."""

    within_step: bool = False
    by_layer: bool = False
    # For a load by layer in the background: how many seconds of it fit under the first step.
    slack: float = 0.0

    @property
    def is_early(self) -> bool:
        return self.within_step or self.by_layer


@attrs.frozen
class LoadCommand:
    request: str
    job: int
    # Empty for a load that must fail.
    values: Sequence[Values]
    adapter: Adapter | None
    from_slow_tier: bool
    start: Start


@attrs.frozen
class ExpectCommand:
    """Starts a load that a `ReceiveCommand` will fill or a `GiveUpCommand` will end."""

    request: str
    nonce: str


@attrs.frozen
class ReceiveCommand:
    request: str
    nonce: str
    ranges: Sequence[BlockRange]
    source: Topology
    # Whether these are the last of the request's blocks.
    is_last: bool


@attrs.frozen
class GiveUpCommand:
    """Gives up a load, if it still runs."""

    request: str


Inbound = LoadCommand | ExpectCommand | ReceiveCommand | GiveUpCommand
Outbound = SaveCommand | TouchCommand | SpareCommand | RetainCommand | SendCommand


@attrs.define
class Commands(Step, KVConnectorMetadata):
    inbound: list[Inbound] = attrs.Factory(list)
    # The requests that this step computes, although their loads may not have ended.
    unchecked: list[str] = attrs.Factory(list)
    # These read what this step computes, so they start after its forward pass.
    outbound: list[Outbound] = attrs.Factory(list)
    # Jobs of earlier steps whose pushes are no longer wanted.
    cancelled_jobs: list[int] = attrs.Factory(list)
    # Whether this step computes enough for a hand-off that its layers are worth pushing one by one.
    marks_layers: bool = False
    # Sent once, with the host of each rank.
    topology: Topology | None = None
    hosts: tuple[str, ...] = ()
    # Whether there is no request at all.
    idle: bool = False
    # Whether vLLM's prefix cache has been reset since the step before.
    cache_was_reset: bool = False


@attrs.define
class KVReport(KVConnectorWorkerMetadata):
    """Jobs appear once for each rank that has got that far."""

    read: list[int] = attrs.Factory(list)
    done: list[int] = attrs.Factory(list)
    failed: list[int] = attrs.Factory(list)
    # For each load that failed, how many of its request's tokens are sound all the same.
    sound_tokens: list[tuple[str, int]] = attrs.Factory(list)
    # For such a load, each tier that was at fault, or "" if that is not known, and its `Fault`.
    faults: list[tuple[str, str, str]] = attrs.Factory(list)
    load_seconds: list[tuple[str, float]] = attrs.Factory(list)
    evicted: list[str] = attrs.Factory(list)
    revisions: list[tuple[int, Revision]] = attrs.Factory(list)

    def is_empty(self) -> bool:
        return self == _EMPTY_REPORT

    def aggregate(self, other: "KVReport") -> "KVReport":
        pairs = zip(*(attrs.astuple(one, recurse=False) for one in (self, other)), strict=True)
        return KVReport(*(mine + theirs for mine, theirs in pairs))


_EMPTY_REPORT = KVReport()
