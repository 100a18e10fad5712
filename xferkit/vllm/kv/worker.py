"""The worker half: turns commands into connector calls, and reports how they ended.

Every method only enqueues or polls.
"""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import attrs
import torch

from xferkit.values import Blocks
from xferkit.vllm.kv import shards
from xferkit.vllm.kv.commands import (
    Chunk,
    Commands,
    End,
    Expect,
    Load,
    RankInfo,
    Receive,
    Report,
    Save,
    Send,
)
from xferkit.vllm.kv.groups import Group
from xferkit.vllm.kv.layout import Layout
from xferkit.vllm.kv.shards import Route, Topology
from xferkit.vllm.metrics import Deltas
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")


@attrs.define
class _Inbound:
    # None until the other instance has said what it will send.
    futures: list[Future[Any]] | None
    # For a load from storage, the first token of each key's block.
    tokens: Mapping[str, int] = attrs.Factory(dict)
    ended: End | None = None


@attrs.define
class _Outbound:
    futures: list[Future[Any]]
    # A save has read its blocks long before they are stored.
    read: Any = None
    reported_read: bool = False


class Worker:
    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        setup: Setup,
        groups: Sequence[Group],
        rank: int,
    ) -> None:
        self._vllm_config = vllm_config
        self._layout_name = kv_cache_config.kv_cache_layout
        self._settings = setup.settings
        self._groups = groups
        self._rank = rank
        parallel = vllm_config.parallel_config
        receives = bool(setup.settings.transport) and vllm_config.kv_transfer_config.is_kv_consumer
        offset = parallel.data_parallel_index * (parallel.world_size + 1) + 1 + rank
        self._connector = setup.open(**(setup.ports(offset) if receives else {"listen": None}))
        self._address = self._connector.address if receives else None
        self.deltas = Deltas(f"{rank}", self._connector.stats)
        events = vllm_config.kv_events_config
        self._reports_evictions = bool(
            setup.settings.tiers and events and events.enable_kv_cache_events
        )
        self._layout: Layout
        self._topology: Topology
        self._inbound: dict[str, _Inbound] = {}
        self._outbound: dict[int, _Outbound] = {}
        self._report = Report()

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        position = self._rank % self._vllm_config.parallel_config.tensor_parallel_size
        self._layout = Layout(
            self._vllm_config, self._groups, kv_caches, self._layout_name, position
        )
        # Opens the staging plugin now: one that cannot run should stop the start, not a request.
        self._connector._stager.fences(kv_caches.values())

    def info(self) -> RankInfo:
        layout = self._layout
        return RankInfo(layout.layers, layout.heads, layout.descriptions, self._address)

    def start_inbound(self, commands: Commands) -> None:
        if commands.topology:
            self._topology = commands.topology
        for command in commands.inbound:
            if isinstance(command, Load):
                self._inbound[command.request] = self._load(command)
            elif isinstance(command, Expect):
                self._inbound[command.request] = _Inbound(None)
            elif inbound := self._inbound.get(command.request):
                if isinstance(command, End):
                    inbound.ended = inbound.ended or command
                else:
                    inbound.futures = self._receive(command)

    def start_outbound(self, commands: Commands) -> None:
        for command in commands.outbound:
            started = self._save(command) if isinstance(command, Save) else self._send(command)
            self._outbound[command.job] = started

    def poll(self) -> tuple[set[str], set[str]]:
        """The requests whose load has ended, and those among them that must fail."""
        report, ended, fatal = self._report, set(), set()
        for request, inbound in list(self._inbound.items()):
            futures = inbound.futures
            broken = inbound.ended or any(map(_failed, futures or ()))
            if not broken and (futures is None or not all(f.done() for f in futures)):
                continue
            if broken:
                _abandon(futures or ())
                report.sound_tokens.append((request, 0))
            elif futures and inbound.tokens:
                missing = inbound.tokens.keys() - futures[0].result().keys()
                if missing:
                    report.sound_tokens.append((request, min(inbound.tokens[k] for k in missing)))
            if inbound.ended and inbound.ended.fatal:
                fatal.add(request)
            ended.add(request)
            del self._inbound[request]
        for job, outbound in list(self._outbound.items()):
            if failed := any(map(_failed, outbound.futures)):
                _abandon(outbound.futures)
            done = all(future.done() for future in outbound.futures)
            if not outbound.reported_read and (
                done or (outbound.read and outbound.read.values_free)
            ):
                outbound.reported_read = True
                report.read.append(job)
            if done:
                if failed or (outbound.read and not all(outbound.futures[0].result().values())):
                    report.failed.append(job)
                report.done.append(job)
                del self._outbound[job]
        if ended or report.done:
            self.deltas.mark()
            if self._reports_evictions:
                report.evicted += self._connector._storage().take_evicted()
        return ended, fatal

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report != self._report else None

    def close(self) -> None:
        for inbound in self._inbound.values():
            _abandon(inbound.futures or ())
        self._connector.close()

    def _load(self, command: Load) -> _Inbound:
        into, tokens = {}, {}
        for row in command.rows:
            layers = self._topology.layers(self._rank, row.group)
            own = self._topology.heads_of(self._rank, row.group)
            for heads in shards.cut(self._topology.heads[row.group], row.shards):
                if layers and shards.overlap(heads, own):
                    key = row.key + shards.record_suffix(row.group, layers, heads)
                    into[key] = self._layout.blocks(layers, heads, [row.block])
                    tokens[key] = row.first_token
        return _Inbound([self._connector.load(into, into)], tokens)

    def _save(self, command: Save) -> _Outbound:
        mine = {}
        for group in range(len(self._groups)):
            layers = self._topology.layers(self._rank, group)
            if layers and self._topology.is_first_replica(self._rank, group):
                heads = self._topology.heads_of(self._rank, group)
                mine[group] = (shards.record_suffix(group, layers, heads), layers, heads)
        values = {}
        for row in command.rows:
            if row.group in mine:
                suffix, layers, heads = mine[row.group]
                values[row.key + suffix] = self._layout.blocks(layers, heads, [row.block])
        job = self._connector.save(values, overwrite=command.overwrite)
        return _Outbound([job], job)

    def _send(self, command: Send) -> _Outbound:
        return _Outbound(
            [
                self._connector.push(
                    _push_id(command.nonce, chunk, route),
                    self._blocks(chunk, route),
                    to=command.addresses[route.target],
                )
                for chunk in command.chunks
                for route in shards.routes(self._topology, command.target, chunk.group)
                if route.source == self._rank
            ]
        )

    def _receive(self, command: Receive) -> list[Future[Any]]:
        return [
            self._connector.receive(
                _push_id(command.nonce, chunk, route),
                into=self._blocks(chunk, route),
                timeout=self._settings.handoff_timeout,
            )
            for chunk in command.chunks
            for route in shards.routes(command.source, self._topology, chunk.group)
            if route.target == self._rank
        ]

    def _blocks(self, chunk: Chunk, route: Route) -> Blocks:
        return self._layout.blocks(route.layers, route.heads, chunk.blocks)


def _push_id(nonce: str, chunk: Chunk, route: Route) -> str:
    return f"{nonce}/{chunk.group}/{chunk.start}/{route.source}/{route.target}"


def _failed(future: Future[Any]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


def _abandon(futures: Sequence[Future[Any]]) -> None:
    """Afterwards none of them touches the engine's blocks."""
    errors = [f.exception() for f in futures if _failed(f) and not f.cancelled()]
    if errors:
        log.warning("a KV transfer failed: %s", errors[0])
    for future in futures:
        future.cancel()
