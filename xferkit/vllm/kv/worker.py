"""The worker half: turns commands into connector calls, and reports how they ended.

Every method only enqueues or polls, but in a step that computes a request under its load, and but
for those that vLLM calls around a sleep.
"""

import concurrent.futures
import contextlib
import logging
import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import attrs
import torch

from xferkit import Blocks, Fault, Operation, Tag, backoff
from xferkit.prefix import shards
from xferkit.prefix.groups import GroupKind
from xferkit.prefix.shards import Heads, Topology
from xferkit.vllm.kv import revisions
from xferkit.vllm.kv.commands import (
    Commands,
    ExpectCommand,
    GiveUpCommand,
    KVReport,
    LoadCommand,
    Outbound,
    Prefix,
    RankInfo,
    RetainCommand,
    SaveCommand,
    SendCommand,
    SpareCommand,
    Values,
    first_port_offset,
    host_name,
)
from xferkit.vllm.kv.groups import EngineGroup
from xferkit.vllm.kv.layers import Arriving, LayerWaits
from xferkit.vllm.kv.layout import Layout
from xferkit.vllm.kv.pushes import RankHandoff
from xferkit.vllm.metrics import Deltas
from xferkit.vllm.revisions import Revision
from xferkit.vllm.setup import Setup
from xferkit.vllm.weights import Weights

log = logging.getLogger("xferkit")

# A value's place, its key, and its blocks. A place is the value's first token, with the number of
# its prefix in the high bits.
Row = tuple[int, str, Blocks]
# Takes a rank, a group and a number of shards, as `Topology.shards_for` does.
ShardsOf = Callable[[int, int, int], list[Heads]]


class _Form(NamedTuple):
    """Values that have the same layers, heads and number of blocks."""

    group: int
    layers: tuple[str, ...]
    heads: Heads
    width: int
    places: list[int]
    keys: list[str]
    ids: list[int]


@attrs.define
class _Progress:
    """Of a load from storage."""

    command: LoadCommand
    # Each key's first token and blocks.
    rows: list[Row] = attrs.Factory(list)
    arriving: Arriving | None = None
    began: float = attrs.Factory(time.monotonic)
    ended: float | None = None
    # The share of its layers that have landed, and when the last will by the pace of those.
    landed: float = 0.0
    due: float = math.inf

    def note_end(self, _: object) -> None:
        self.ended = time.monotonic()


@attrs.define
class _Inbound:
    futures: list[Operation[Any]]
    progress: _Progress | None = None
    # Whether vLLM holds its request back until this rank lets it go.
    is_awaited: bool = True
    given_up: bool = False
    # For a hand-off: what names its pushes, and whether the other instance will announce more.
    nonce: str | None = None
    expects_more: bool = False


@attrs.define
class _Outbound:
    futures: list[Operation[Any]]
    refused: bool = False
    reported_read: bool = False


class Worker:
    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        setup: Setup,
        groups: Sequence[EngineGroup],
        rank: int,
    ) -> None:
        self._vllm_config = vllm_config
        self._layout_name = kv_cache_config.kv_cache_layout
        self._settings = setup.settings
        self._groups = groups
        self._rank = rank
        self._setup, self._receives = setup, receives_pushes(vllm_config.kv_transfer_config, setup)
        offset = first_port_offset(vllm_config.parallel_config) + 1 + rank
        self._port_offset = offset if self._receives else None
        self._connector = setup.open(self._port_offset)
        self._handoff: RankHandoff | None = None
        self.deltas = Deltas(f"{rank}", lambda: self._connector.stats())
        events = vllm_config.kv_events_config
        self._reports_evictions = bool(
            setup.settings.tiers and events and events.enable_kv_cache_events
        )
        self._is_closed = False
        self._loads_need_no_wait = _blocks_come_idle(vllm_config, kv_cache_config, groups)
        self._begun: Commands | None = None
        self._computed = False
        self._idle_stream: torch.cuda.Stream | None = None
        self._layout: Layout
        self._topology: Topology
        self._hosts: tuple[str, ...] = ()
        self._weights: Weights
        self._waits: LayerWaits
        self._first_revision: Revision | None = None
        self._name = uuid.uuid4().hex
        self._inbound: dict[str, _Inbound] = {}
        # The loads that this step's output must not leave without.
        self._unchecked: dict[str, _Inbound] = {}
        self._outbound: dict[int, _Outbound] = {}
        # When a load last ended, from a slow tier and from another.
        self._last_load_end = {True: 0.0, False: 0.0}
        self._report = KVReport()

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        position = self._rank % self._vllm_config.parallel_config.tensor_parallel_size
        self._layout = Layout(
            self._vllm_config, self._groups, kv_caches, self._layout_name, position
        )
        self._weights = Weights(self._vllm_config, self._settings.weights_id, self._rank)
        revisions.in_this_process[self._name] = self._weights
        _in_this_process[self._name] = self
        self._waits = LayerWaits(self._vllm_config, self._weights.model, self._layout.layers[0])
        self._prepare()

    def reconnect(self) -> None:
        """Undoes `close`, after a process checkpoint."""
        self._connector, self._is_closed = self._setup.open(self._port_offset), False
        self._prepare()

    def _prepare(self) -> None:
        # A plugin that cannot run should stop the start, and no request should wait for a compiler.
        samples = self._layout.samples()
        self._connector.prepare(samples)
        if self._settings.transport:
            timeout = self._settings.handoff_timeout
            self._handoff = RankHandoff(
                self._vllm_config, self._connector, self._layout, self._rank, timeout
            )
        if self._loads_need_no_wait and any(one.device.type == "cuda" for one in samples):
            self._idle_stream = torch.cuda.Stream(samples[0].device)

    def info(self) -> RankInfo:
        layout = self._layout
        # vLLM asks again when it wakes the KV cache, and the weights may still be asleep then.
        self._first_revision = self._first_revision or self._weights.revision()
        return RankInfo(
            layout.layers,
            layout.heads,
            layout.descriptions,
            layout.block_bytes,
            self._connector.address if self._receives else None,
            host_name(self._vllm_config),
            self._name,
            self._first_revision,
            self._waits.by_layer,
        )

    def begin_step(self, commands: Commands) -> None:
        """Loads start before the step's forward pass, so that they run beside it."""
        if commands is self._begun:
            return
        self._begun = commands
        if commands.topology:
            self._topology, self._hosts = commands.topology, commands.hosts
        if commands.idle:
            self.deltas.mark()
        if commands.cache_was_reset:
            self._weights.cache_was_reset()
        if commands.computes or commands.inbound or commands.check_weights:
            self._report.revisions += self._weights.check(commands)
        if self._handoff and self._handoff.marks:
            self._handoff.marks.begin_step(commands)
        for job in commands.cancelled_jobs:
            if outbound := self._outbound.get(job):
                _abandon(outbound.futures)
        for command in commands.inbound:
            if isinstance(command, LoadCommand):
                self._inbound[command.request] = self._load(command)
            elif isinstance(command, ExpectCommand):
                expected = _Inbound([], nonce=command.nonce, expects_more=True)
                self._inbound[command.request] = expected
            elif inbound := self._inbound.get(command.request):
                if isinstance(command, GiveUpCommand):
                    inbound.given_up = True
                elif self._weights.fit and self._handoff:
                    inbound.futures += self._handoff.receive(command, self._topology)
                    inbound.expects_more = not command.is_last
                else:
                    inbound.given_up = True

    def before_pass(self, commands: Commands) -> None:
        # A load that has been given up fails, whatever the pass makes of its pages.
        self._unchecked = {
            request: inbound
            for request in commands.unchecked
            if (inbound := self._inbound.get(request)) and not inbound.given_up
        }
        if self._unchecked:
            own = (inbound.progress for inbound in self._unchecked.values() if inbound.progress)
            self._waits.before_pass([progress.arriving for progress in own if progress.arriving])

    def before_layer(self, name: str) -> None:
        self._waits.before_layer(name)

    def after_pass(self) -> None:
        if self._unchecked and not self._waits.after_pass():
            for inbound in self._unchecked.values():
                inbound.given_up = True

    def layer_computed(self, name: str) -> None:
        if self._handoff and self._handoff.marks:
            self._handoff.marks.mark(name)

    def end_step(self, commands: Commands) -> None:
        for command in commands.outbound:
            self._outbound[command.job] = self._start_outbound(command)
        self._computed = commands.computes

    def poll(self) -> set[str]:
        """The requests that need wait no longer."""
        ended: set[str] = set()
        if not (self._inbound or self._outbound):
            return ended
        if self._unchecked:
            self._await_verdicts()
        self._connector.poll()
        for request, inbound in list(self._inbound.items()):
            if has_ended := self._has_ended(request, inbound):
                del self._inbound[request]
            if inbound.is_awaited and (has_ended or self._rest_fits(inbound)):
                inbound.is_awaited = False
                ended.add(request)
        for job, outbound in list(self._outbound.items()):
            self._poll_outbound(job, outbound)
        return ended

    def take_report(self) -> KVReport | None:
        if self._reports_evictions and not self._is_closed:  # vLLM may step in a checkpoint.
            self._report.evicted += self._connector.take_evicted()
        if self._report.is_empty():
            return None
        report, self._report = self._report, KVReport()
        return report

    def save_now(self, prefixes: Sequence[Prefix]) -> None:
        """Waits until the blocks have been read, or for `timeout`. None is read afterwards.

        One save of more than the tier holds would evict those of its first values that were stored
        already. So it saves the last half, then half of the rest, and so on."""
        deadline = time.monotonic() + self._settings.timeout
        while prefixes and time.monotonic() < deadline:
            half = len(prefixes) // 2
            futures = self._start_outbound(SaveCommand(-1, prefixes[half:], False)).futures
            prefixes = prefixes[:half]
            self._await_reads(futures, max(deadline - time.monotonic(), 0))
            for future in futures:
                if not future.values_free:
                    future.cancel()

    def release_caches(self) -> None:
        """vLLM is about to unmap the KV cache, so nothing may touch it afterwards."""
        reading = [future for one in self._outbound.values() for future in one.futures]
        self._await_reads(reading, self._settings.timeout)
        writing = [future for one in self._inbound.values() for future in one.futures]
        for future in (*reading, *writing):
            if not future.values_free:
                future.cancel()

    def close(self) -> None:
        for inbound in self._inbound.values():
            _abandon(inbound.futures)
        self._is_closed = True
        self._connector.close()

    def _await_reads(self, futures: Sequence[Operation[Any]], seconds: float) -> None:
        for _ in backoff(seconds):
            if all(future.values_free for future in futures):
                break

    def _await_verdicts(self) -> None:
        """The scheduler drops the output of a request whose load outlasts this."""
        unchecked, self._unchecked = self._unchecked, {}
        deadline = time.monotonic() + self._settings.timeout
        for inbound in unchecked.values():
            for future in inbound.futures:
                with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                    future.exception(max(deadline - time.monotonic(), 0))
                if not future.done():
                    inbound.given_up = True

    def _rest_fits(self, inbound: _Inbound) -> bool:
        """Whether a load in the background will end before its request's first step needs it."""
        progress = inbound.progress
        if not (progress and progress.arriving) or inbound.given_up:
            return False
        (load, layers), now = progress.arriving, time.monotonic()
        if (landed := load.layers_loaded / layers) > progress.landed:
            began = self._turn_began(progress)
            progress.landed, progress.due = landed, began + (now - began) / landed
        slack = progress.command.start.slack
        if progress.command.from_slow_tier:  # The other layers may all come at the very end.
            slack *= progress.landed
        # One that is overdue may be stuck.
        return 0 <= progress.due - now <= slack

    def _has_ended(self, request: str, inbound: _Inbound) -> bool:
        futures = inbound.futures
        # Until a future is done it may still write to the request's blocks.
        is_done = all(future.done() for future in futures)
        if broken := inbound.given_up or any(map(_failed, futures)):
            _abandon(futures)
        if not is_done:
            return False
        if broken:
            _log_failure(futures)
            self._report.sound_tokens.append((request, 0))
            if self._handoff and inbound.nonce:
                self._handoff.give_up(inbound.nonce)
        elif inbound.progress:
            self._report_load(inbound.progress, futures)
        if inbound.progress:
            for future in futures:
                # A load that was stuck has had no time to find the tier at fault.
                faults = future.faults or ({"": Fault.DOWN} if broken else {})
                self._report.faults += [(request, *fault) for fault in faults.items()]
            self._report.read.append(inbound.progress.command.job)
            self._report.done.append(inbound.progress.command.job)
        return broken or not inbound.expects_more

    def _report_load(self, progress: _Progress, futures: Sequence[Operation[Any]]) -> None:
        request, ended = progress.command.request, progress.ended or time.monotonic()
        if sum(len(future.result()) for future in futures) < len(progress.rows):
            hits = {key for future in futures for key in future.result()}
            sound = min(token for token, key, _ in progress.rows if key not in hits)
            self._report.sound_tokens.append((request, sound))
        elif (seconds := ended - self._turn_began(progress)) > 0:
            self._report.load_seconds.append((request, seconds))
        is_slow = progress.command.from_slow_tier
        self._last_load_end[is_slow] = max(self._last_load_end[is_slow], ended)

    def _turn_began(self, progress: _Progress) -> float:
        """The time in which a load waited for earlier ones says nothing of its speed."""
        return max(progress.began, self._last_load_end[progress.command.from_slow_tier])

    def _poll_outbound(self, job: int, outbound: _Outbound) -> None:
        report, futures = self._report, outbound.futures
        if failed := any(map(_failed, futures)):
            _abandon(futures)
        done = all(future.done() for future in futures)
        if not outbound.reported_read and (done or all(future.values_free for future in futures)):
            outbound.reported_read = True
            report.read.append(job)
        if done:
            _log_failure(futures)
            # A save's result says which keys were stored. A push has none.
            results = [future.result() or {} for future in futures if not _failed(future)]
            if failed or outbound.refused or not all(all(one.values()) for one in results):
                report.failed.append(job)
            report.done.append(job)
            del self._outbound[job]

    def _load(self, command: LoadCommand) -> _Inbound:
        progress, start, weights = _Progress(command), command.start, self._weights
        inbound = _Inbound([], progress, is_awaited=not start.within_step)
        if not (command.values and weights.fit and weights.runs_adapter(command.adapter)):
            inbound.given_up = True
            return inbound
        progress.rows = self._rows([command.values], self._topology.shards_for)
        into = {key: blocks for _, key, blocks in progress.rows}
        # A load waits for the work on the current stream, which may be a long prefill.
        stream = self._idle_stream if self._computed else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            if start.is_early:
                layers = len(self._layout.layers[0]) if start.by_layer else 1
                progress.arriving = Arriving(self._connector.load_by_layer(into, layers), layers)
                inbound.futures.append(progress.arriving.load)
            else:
                inbound.futures.append(self._connector.load(into, into))
        if command.from_slow_tier:  # It may be declined, so a late poll must not count against it.
            inbound.futures[-1].add_done_callback(progress.note_end)
        return inbound

    def _start_outbound(self, command: Outbound) -> _Outbound:
        if not self._weights.fit:
            return _Outbound([], refused=True)
        if isinstance(command, SendCommand):
            assert self._handoff
            return _Outbound(self._handoff.send(command, self._topology))
        prefixes = [one for one in command.prefixes if self._weights.runs_adapter(one.adapter)]
        refused = len(prefixes) < len(command.prefixes)
        if isinstance(command, SaveCommand):
            return _Outbound(self._save(prefixes, command.overwrite), refused)
        connector, sizes = self._connector, self._sizes(prefixes)
        if isinstance(command, RetainCommand):
            return _Outbound([connector.retain(sizes, command.seconds)], refused)
        mark = connector.mark_spare if isinstance(command, SpareCommand) else connector.touch
        return _Outbound([mark(sizes)], refused)

    def _save(self, prefixes: Iterable[Prefix], overwrite: bool) -> list[Operation[Any]]:
        """One call for each salt."""
        by_tag: dict[Tag, list[Sequence[Values]]] = {}
        for prefix in prefixes:
            by_tag.setdefault(prefix.tag, []).append(prefix.values)
        futures = []
        for tag, own in by_tag.items():
            values = {key: blocks for _, key, blocks in self._rows(own, self._shards_to_save)}
            saving = self._connector.save(values, overwrite=overwrite, tag=tag, write_behind=True)
            futures.append(saving)
        return futures

    def _shards_to_save(self, rank: int, group: int, _: int) -> list[Heads]:
        first = self._topology.is_first_replica(rank, group, self._hosts)
        return [self._topology.heads_of(rank, group)] if first else []

    def _forms(self, prefixes: Iterable[Sequence[Values]], shards_of: ShardsOf) -> Iterator[_Form]:
        """Gathers the values of one form from all prefixes, since each form has a fixed cost."""
        forms: dict[tuple[int, ...], tuple[list[int], list[str], list[int]]] = {}
        for number, prefix in enumerate(prefixes):
            for run, keys, blocks in prefix:
                size, origin = self._groups[run.group].block_size, number << 32
                places, all_keys, ids = forms.setdefault(run[:3], ([], [], []))
                places += range(
                    origin + run.start * size, origin + run.stop * size, run.width * size
                )
                all_keys += keys
                ids += blocks
        for (group, count, width), (places, all_keys, ids) in forms.items():
            layers = self._topology.layers(self._rank, group)
            for heads in shards_of(self._rank, group, count) if layers else ():
                suffix = shards.record_suffix(group, layers, heads)
                own_keys = [key + suffix for key in all_keys]
                yield _Form(group, layers, heads, width, places, own_keys, ids)

    def _rows(self, prefixes: Iterable[Sequence[Values]], shards_of: ShardsOf) -> list[Row]:
        """Prefix after prefix, and each from its head."""
        rows: list[Row] = []
        for form in self._forms(prefixes, shards_of):
            blocks = self._layout.values(form.layers, form.heads, form.ids, form.width)
            rows += zip(form.places, form.keys, blocks, strict=True)
        return sorted(rows, key=itemgetter(0))

    def _sizes(self, prefixes: Iterable[Prefix]) -> dict[str, int]:
        rows: list[tuple[int, str, int]] = []
        for form in self._forms((one.values for one in prefixes), self._shards_to_save):
            nbytes = form.width * self._layout.block_bytes[form.group]
            rows += zip(form.places, form.keys, [nbytes] * len(form.keys), strict=True)
        return {key: nbytes for _, key, nbytes in sorted(rows, key=itemgetter(0))}


# By the name in their `RankInfo`.
_in_this_process: weakref.WeakValueDictionary[str, Worker] = weakref.WeakValueDictionary()


def save_now(_: object, ranks: Sequence[str], prefixes: Sequence[Prefix]) -> None:
    """A scheduler has vLLM call this in each worker, when there will be no step to save in."""
    for worker in filter(None, map(_in_this_process.get, ranks)):
        worker.save_now(prefixes)


def receives_pushes(kv_transfer_config: Any, setup: Setup) -> bool:
    return bool(setup.settings.transport and kv_transfer_config.is_kv_consumer)


def _blocks_come_idle(
    vllm_config: Any, kv_cache_config: Any, groups: Sequence[EngineGroup]
) -> bool:
    """Whether no step in flight can still touch the blocks that vLLM allocates for a load.

    For a consumer, vLLM frees a block only after the last step that used it has ended. That leaves
    out a drafter's work, the zeroing of blocks, and what windows and states do with theirs.
    """
    return (
        vllm_config.kv_transfer_config.is_kv_consumer
        and vllm_config.speculative_config is None
        and not kv_cache_config.needs_kv_cache_zeroing
        and all(group.kind is GroupKind.FULL for group in groups)
    )


def _failed(future: Operation[Any]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


def _abandon(futures: Iterable[Operation[Any]]) -> None:
    for future in futures:
        future.abandon()


def _log_failure(futures: Iterable[Operation[Any]]) -> None:
    for future in futures:
        if not future.cancelled() and (error := future.exception()):
            log.warning("a KV transfer failed: %s", error)
            return
