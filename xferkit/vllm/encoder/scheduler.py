"""The scheduler half: decides what each request waits for, claims and publishes.

vLLM's engine dies of a hit that its worker then lacks, and of an item that it has to encode with
no media. So a request is held back until each of its items is held, or can be encoded here.
"""

import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed.ec_transfer.ec_connector.utils import (
    PlaceholderMetadataResolver,
    collect_ec_item_metadata,
)
from vllm.v1.request import RequestStatus

from xferkit.errors import InputError, XferkitError
from xferkit.metrics import Metrics
from xferkit.push.machine import Tombstones
from xferkit.vllm.encoder import params
from xferkit.vllm.encoder.commands import (
    Command,
    Commands,
    Fetch,
    Install,
    Outcome,
    Output,
    Publish,
    Push,
    Release,
    Report,
    Withdraw,
)
from xferkit.vllm.encoder.directory import Directory
from xferkit.vllm.encoder.fetches import Fetches
from xferkit.vllm.encoder.holder import Holder
from xferkit.vllm.encoder.instance import Instance
from xferkit.vllm.encoder.keys import Keys
from xferkit.vllm.encoder.track import Item, State, Track
from xferkit.vllm.metrics import Deltas

log = logging.getLogger("xferkit")


class Scheduler:
    """Used on the step thread."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        settings, vllm_config = instance.settings, instance.vllm_config
        self._metrics = Metrics()
        self._metrics.count(recomputes=0, rejections=0, failures=0)
        sources = [self._metrics.snapshot]
        self._holder: Holder | None = None
        with contextlib.ExitStack() as stack:
            self._keys = Keys(vllm_config, settings.weights_id)
            stack.callback(self._keys.close)
            if not instance.workers_fetch and (settings.tiers or instance.receives):
                connector, cpu = stack.enter_context(instance.open(0)), torch.device("cpu")
                self._holder = Holder(connector, settings, cpu, receives=instance.receives)
                stack.callback(self._holder.close)
                sources.append(connector.stats)
            if settings.transport:
                self._directory = Directory(instance, self._keys.model)
                stack.callback(self._directory.close)
            self.close = stack.pop_all().close
        self.deltas = Deltas("scheduler", *sources)
        # How many rows vLLM's own cache has for an item. vLLM 0.33 does not tell.
        self.cached_rows: Callable[[Any, int], int | None] | None = None
        self._resolver = PlaceholderMetadataResolver(vllm_config.model_config)
        self._fetches = Fetches(instance, self._send)
        self._tracks: dict[str, Track] = {}
        self._current: Track | None = None
        self._commands: list[Command] = []
        self._allocated: list[tuple[Any, int, Install]] = []
        self._transfers: Tombstones[str, str] = Tombstones()
        self._failed: set[str] = set()
        # A worker's report asks for one more step, so that what is under way gets counted.
        self._busy = False

    @property
    def busy(self) -> bool:
        return self._instance.workers_fetch and (self._busy or bool(self._commands))

    def add(self, request: Any) -> None:
        if request.mm_features:
            self._track(request)

    def is_ready(self, request: Any, computed: int) -> bool:
        seen = request.request_id in self._tracks
        track = self._current = self._track(request)
        if track.consumer and not seen and computed:
            return False  # vLLM 0.33 has looked at its prefix cache before `_track` could say no.
        try:
            if track.failed or not self._prepare(track):
                return False
        except XferkitError as error:
            self._fail(track, f"ec_transfer_params: {error}", rejections=1)
            return False
        if request.status == RequestStatus.RUNNING:
            for item in track.items.values():
                if item.end <= computed:
                    self._fetches.release(item)
        return self._obtain(track, [item for item in track.items.values() if item.end > computed])

    def is_held(self, identifier: str) -> bool:
        """For the request that `is_ready` has just let through."""
        item = self._current.items.get(identifier) if self._current else None
        return item is not None and item.state is State.HELD

    def needs_fetch(self, request: Any, index: int) -> bool:
        """Whether an item was left to vLLM's cache, which has evicted it since."""
        item = self._item(request, index)
        return item is not None and item.state is State.IDLE and self._fetches.is_worth_trying(item)

    def allocated(self, request: Any, index: int) -> None:
        item = self._item(request, index)
        if item and item.output and item.state is State.HELD:
            value = self._holder.value(item.output) if self._holder else None
            self._allocated.append((request, index, Install(item.output, value)))

    def freed(self, request: Any, index: int) -> None:
        position = request.mm_features[index].mm_position
        if (item := self._item(request, index)) and item.end <= position.offset + position.length:
            self._fetches.release(item)

    def build(self, scheduler_output: Any) -> Commands:
        self._current = None
        # First, while all are still held. A preemption may have undone an allocation.
        self._commands[:0] = [
            install
            for request, index, install in self._allocated
            if self.cached_rows is None or self.cached_rows(request, index) is not None
        ]
        self._allocated.clear()
        if self._instance.produces:
            for request in self._tracks.keys() & scheduler_output.num_scheduled_tokens.keys():
                self._publish(self._tracks[request])
        self._absorb(self._holder.poll({}) if self._holder else [])
        if not (self._instance.workers_fetch or scheduler_output.total_num_scheduled_tokens):
            return Commands()  # The V1 model runner would not pass them on.
        commands, self._commands = self._commands, []
        return Commands(commands)

    def hear(self, report: Report | None) -> None:
        if report:
            self._busy = True
            self._absorb(report.fetched)

    def take_failed(self) -> set[str]:
        """vLLM calls this once a step, before `hear`."""
        self._busy = False
        failed, self._failed = self._failed, set()
        return failed

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Gives a producer's `ec_transfer_params`."""
        if self._instance.receives:
            self.add(request)  # vLLM 0.33 may abort a request that it has never shown us.
        if (track := self._tracks.pop(request.request_id, None)) is None:
            return None
        for item in track.items.values():
            self._fetches.release(item)
        if track.published:
            self._send(Withdraw(request.request_id))
        if not self._instance.produces or track.failed:
            return None
        answer = collect_ec_item_metadata(request.mm_features, self._resolver)
        for identifier in track.pushes.keys() & answer.keys():
            answer[identifier]["transfer_id"] = track.pushes[identifier]
        return answer or None

    def _track(self, request: Any) -> Track:
        if (track := self._tracks.get(request.request_id)) is None:
            track = self._tracks[request.request_id] = Track(request)
            try:
                identifiers = [feature.identifier for feature in request.mm_features]
                track.params = params.parse(request.ec_transfer_params, identifiers, self._instance)
                track.adapter = self._keys.adapter(request.lora_request)
                if track.params.consumer:
                    track.consumer = self._directory.find(track.params.consumer)
                    _skip_prefix_cache(request)
                self._prepare(track)
            except XferkitError as error:
                self._fail(track, f"ec_transfer_params: {error}", rejections=1)
        return track

    def _item(self, request: Any, index: int) -> Item | None:
        track = self._tracks.get(request.request_id)
        return track.items.get(request.mm_features[index].identifier) if track else None

    def _prepare(self, track: Track) -> bool:
        """Lists the request's items, once its adapter has been read and its consumer found."""
        features = track.request.mm_features
        extent = (len(features), features[-1].mm_position.offset)
        if track.extent == extent:
            return True
        assert track.adapter
        if not track.adapter.done() or (track.consumer and not track.consumer.done()):
            return False
        adapter = None if track.adapter.exception() else track.adapter.result()
        for index, feature in enumerate(features):
            rows, identifier = feature.mm_position.get_num_embeds(), feature.identifier
            output = None
            if adapter is not None:
                output = Output(identifier, self._keys.key(feature, adapter), rows)
            promised = identifier in track.params.items and not track.consumer
            transfers = track.params.items[identifier] if promised else ()
            new = Item(index, 0, output, self._has_media(feature), promised, transfers)
            item = track.items.setdefault(identifier, new)
            if item.output != output:
                raise InputError(f"two different items are named {identifier!r:.80}")
            item.index, item.has_media = index, item.has_media and new.has_media
            item.end = feature.mm_position.offset + feature.mm_position.length
        named = {feature.identifier for feature in features}
        for identifier in track.items.keys() - named:
            self._fetches.release(track.items.pop(identifier))
        if track.consumer:
            self._plan_pushes(track, track.consumer.result().pool_size)
        track.extent = extent
        return True

    def _has_media(self, feature: Any) -> bool:
        if getattr(feature, "is_metadata_only", False) or not feature.data:
            return False
        if not self._instance.consumes:
            return True
        sizes = self._resolver.fields_for(feature.modality)
        return any(field.data is not None for n, field in feature.data.items() if n not in sizes)

    def _plan_pushes(self, track: Track, pool_size: int) -> None:
        for identifier, item in track.items.items():
            if item.output is None:
                raise InputError("its adapter's files have changed, or cannot be read")
            width, dtype = self._expect(track, item)
            if (nbytes := item.output.rows * (width or 0) * dtype.itemsize) > pool_size:
                raise InputError(f"an item of {nbytes} bytes needs a larger pool_size there")
            transfer = (*track.params.items.get(identifier, ()), uuid.uuid4().hex)[0]
            transfer = track.pushes.setdefault(identifier, transfer)
            if self._transfers.get(transfer, item.output.key) != item.output.key:
                raise InputError(f"transfer_id {transfer!r} belongs to another request")
            self._transfers.bury(transfer, item.output.key)

    def _expect(self, track: Track, item: Item) -> tuple[int | None, torch.dtype]:
        config = self._instance.vllm_config
        widths = config.ec_transfer_config.mm_encoder_output_widths
        return widths.get(track.request.mm_features[item.index].modality), config.model_config.dtype

    def _obtain(self, track: Track, items: Sequence[Item]) -> bool:
        wanted = []
        for item in items:
            if item.state is not State.IDLE:
                continue
            cached = self.cached_rows and self.cached_rows(track.request, item.index)
            if cached and item.has_media:
                continue
            if self._fetches.is_worth_trying(item):
                wanted.append(item)
            elif not (item.has_media or cached):
                self._give_up(track, item, Outcome.MISSING)
        # A running request has its blocks, and others may be waiting for them.
        if track.request.status == RequestStatus.RUNNING or self._fetches.has_room(wanted):
            for item in wanted:
                self._fetches.start(track, item)
        return not (track.failed or wanted or any(i.state is State.FETCHING for i in items))

    def _publish(self, track: Track) -> None:
        if len(track.published) == len(track.items):
            return
        for identifier, item in track.items.items():
            if item.output and identifier not in track.published:
                push = None
                if track.consumer:
                    shards = track.consumer.result().shards
                    push = Push(track.pushes[identifier], shards, *self._expect(track, item))
                if push or self._instance.settings.tiers:
                    self._send(Publish(track.request.request_id, item.output, push))
            track.published.add(identifier)

    def _absorb(self, fetched: Sequence[tuple[int, Outcome]]) -> None:
        if fetched:
            self.deltas.mark()
        for track, item, outcome in self._fetches.absorb(fetched):
            self._give_up(track, item, outcome)

    def _give_up(self, track: Track, item: Item, outcome: Outcome) -> None:
        name = repr(track.request.mm_features[item.index].identifier[:80])
        if outcome is Outcome.FOREIGN:
            problem = f"the transfer_id for {name} came with another item, or another model's"
            self._fail(track, f"ec_transfer_params: {problem}", rejections=1)
        elif not item.has_media:
            self._fail(track, f"it has no media for {name}, whose output did not come", failures=1)
        elif item.promised:
            log.warning("the encoder output %s did not come, so it is encoded here", name)
            self._count(recomputes=1)
        self._fetches.release(item)
        item.state = State.MISSING

    def _fail(self, track: Track, reason: str, **counts: int) -> None:
        if not track.failed:
            log.warning("request %r fails: %s", track.request.request_id[:80], reason)
            track.failed = True
            self._failed.add(track.request.request_id)
            self._count(**counts)

    def _count(self, **counts: int) -> None:
        self._metrics.count(**counts)
        self.deltas.mark()

    def _send(self, command: Command) -> None:
        if self._holder and isinstance(command, Fetch):
            self._holder.fetch(command)
        elif self._holder and isinstance(command, Release):
            self._holder.release(command)
        else:
            self._commands.append(command)


def _skip_prefix_cache(request: Any) -> None:
    """vLLM encodes no item that a cached prefix covers, so there would be nothing to push."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = 0
    else:
        request.skip_reading_prefix_cache = True
