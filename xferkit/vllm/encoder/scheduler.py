"""The scheduler half: decides what each request waits for, claims and publishes.

vLLM's engine dies of a hit that its worker then lacks, and of an item that it has to encode with
no media. So a request is held back until each of its items is held, or can be encoded here.
"""

import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
from vllm.distributed.ec_transfer.ec_connector.utils import collect_ec_item_metadata
from vllm.v1.request import RequestStatus

from xferkit import Address, InputError, Metrics, XferkitError
from xferkit.prefix.recent import Recent
from xferkit.vllm import client_params, identity, internals
from xferkit.vllm.encoder import keys, params
from xferkit.vllm.encoder.commands import (
    Command,
    EncoderCommands,
    EncoderReport,
    FetchResult,
    Install,
    Output,
    Publish,
    Push,
    Withdraw,
)
from xferkit.vllm.encoder.fetches import Fetches
from xferkit.vllm.encoder.holder import REMEMBERED_TRANSFERS
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.encoder.requests import EncoderRequest, Item, ItemStatus
from xferkit.vllm.identity import Adapter, Adapters
from xferkit.vllm.media import Media, Name
from xferkit.vllm.metrics import Deltas
from xferkit.vllm.revisions import Revisions
from xferkit.vllm.startup import Survey

log = logging.getLogger("xferkit")


class EncoderScheduler:
    """Used on the step thread."""

    def __init__(self, instance: EncoderInstance) -> None:
        self._instance = instance
        settings, vllm_config = instance.settings, instance.vllm_config
        self._metrics = Metrics()
        self._metrics.count(recomputes=0, rejections=0, failures=0)
        core = internals.Core()
        model = keys.describe_encoder(vllm_config, settings.weights_id)
        self._namespace = identity.namespace(vllm_config, "encoder", model)
        self._survey: Survey | None = None
        with contextlib.ExitStack() as stack:
            self._adapters = stack.enter_context(contextlib.closing(Adapters()))
            self._media = stack.enter_context(contextlib.closing(Media(vllm_config, "encoder")))
            if settings.transport:
                self._contacts = instance.open_contacts(model)
                stack.callback(self._contacts.close)
                if instance.produces:
                    self._contacts.check_at_start_up()
                instance.log_peers()
            stack.callback(lambda: self._survey.close() if self._survey else None)
            if model["weights"] != identity.RESIDENT:
                self._log_namespace(model)
            self.close = stack.pop_all().close
        self.deltas = Deltas("scheduler", self._metrics.snapshot)
        # How many rows vLLM's own cache has for an item. vLLM sets this before the first request.
        self.cached_rows: Callable[[Any, int], int | None]
        self._commands: list[Command] = []
        self._fetches = Fetches(instance, self._commands.append)
        self._revisions = Revisions(core, model, [None] * instance.ranks, self._rename_all)
        self._requests: dict[str, EncoderRequest] = {}
        self._current: EncoderRequest | None = None
        # Requests that ended before their items were listed. They have pushes to give up.
        self._abandoned: list[EncoderRequest] = []
        self._allocated: list[tuple[Any, int, Install]] = []
        # The key that each transfer id was used for.
        self._transfers: Recent[str, str] = Recent(REMEMBERED_TRANSFERS)
        self._failed: set[str] = set()
        # A worker's report asks for one more step, so that what is under way gets counted.
        self._busy = False

    @property
    def busy(self) -> bool:
        return self._busy or bool(self._commands or self._abandoned)

    def add(self, request: Any) -> None:
        if request.mm_features:
            self._state_of(request)

    def is_ready(self, request: Any, computed: int) -> bool:
        state = self._current = self._state_of(request)
        try:
            if state.failed or not self._prepare(state):
                return False
        except XferkitError as error:
            self._fail(state, f"ec_transfer_params: {error}", rejections=1)
            return False
        if request.status == RequestStatus.RUNNING:
            for item in state.items.values():
                if item.end <= computed:
                    self._fetches.release(item)
        return self._obtain(state, [item for item in state.items.values() if item.end > computed])

    def is_held(self, identifier: str) -> bool:
        """For the request that `is_ready` has just let through."""
        item = self._current.items.get(identifier) if self._current else None
        return item is not None and item.status is ItemStatus.HELD

    def needs_fetch(self, request: Any, index: int) -> bool:
        """Whether an item was left to vLLM's cache, which has evicted it since."""
        item = self._item(request, index)
        return (
            item is not None
            and item.status is ItemStatus.IDLE
            and self._fetches.is_worth_trying(item)
        )

    def allocated(self, request: Any, index: int) -> None:
        item = self._item(request, index)
        if item and item.job is not None and item.status is ItemStatus.HELD:
            install = Install(item.job, request.mm_features[index].identifier)
            self._allocated.append((request, index, install))

    def freed(self, request: Any, index: int) -> None:
        position = request.mm_features[index].mm_position
        if (item := self._item(request, index)) and item.end <= position.offset + position.length:
            self._fetches.release(item)

    def build(self, scheduler_output: Any) -> EncoderCommands:
        self._current = None
        # Installs go before releases. A preemption may have undone an allocation.
        self._commands[:0] = [
            install
            for request, index, install in self._allocated
            if self.cached_rows(request, index) is not None
        ]
        self._allocated.clear()
        if self._instance.produces:
            for request in self._requests.keys() & scheduler_output.num_scheduled_tokens.keys():
                self._publish(self._requests[request])
        self._absorb([])
        self._abandoned = [state for state in self._abandoned if not self._let_go(state)]
        computes = bool(scheduler_output.total_num_scheduled_tokens)
        commands = EncoderCommands(self._commands.copy(), computes=computes)
        self._commands.clear()
        self._revisions.describe(commands)
        return commands

    def hear(self, report: EncoderReport | None) -> None:
        if report:
            self._busy = True
            self._revisions.hear(report.revisions)
            self._absorb(report.fetched)

    def cache_was_reset(self) -> None:
        self._adapters.forget()
        self._revisions.suspect()

    def take_failed(self) -> set[str]:
        """vLLM calls this once a step, before `hear`."""
        self._busy = False
        failed, self._failed = self._failed, set()
        return failed

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Gives a producer's `ec_transfer_params`."""
        if (state := self._requests.pop(request.request_id, None)) is None:
            return None
        if not self._let_go(state):
            self._abandoned.append(state)
        if state.published:
            self._commands.append(Withdraw(request.request_id))
        if not self._instance.produces or state.failed:
            return None
        return self._answer(state) or None

    def _answer(self, state: EncoderRequest) -> dict[str, Any]:
        """It has each item under the identifier that it came with."""
        features = [one for one in state.request.mm_features if one.identifier in state.items]
        features = [
            dataclasses.replace(one, identifier=state.items[one.identifier].name.given)
            for one in features
        ]
        answer: dict[str, Any] = collect_ec_item_metadata(features, self._media.resolver)
        for identifier, item in state.items.items():
            entry = answer[item.name.given]
            entry.update(content=item.name.content, stored_as=item.saved_as)
            if identifier in state.pushes:
                entry["transfer_id"] = state.pushes[identifier]
        return answer

    def _let_go(self, state: EncoderRequest) -> bool:
        """Releases what an ended request holds, and its pushes. False if they are not known yet."""
        has_pushes = self._instance.receives and state.params.promises and not state.consumer
        unlisted = has_pushes and not (state.listed or state.failed)
        # While the weights are in doubt, which may be for long, its pushes are left to expire.
        if unlisted and self._revisions.check() and not self._prepare(state):
            return False
        for item in state.items.values():
            self._fetches.release(item)
        return True

    def _state_of(self, request: Any) -> EncoderRequest:
        if (state := self._requests.get(request.request_id)) is None:
            state = self._requests[request.request_id] = EncoderRequest(request)
            try:
                identifiers = self._media.given_identifiers(request)
                state.params = params.parse(request.ec_transfer_params, identifiers, self._instance)
                if request.lora_request and self._instance.adapts_encoder:
                    state.adapter = self._adapters.read(request.lora_request)
                    state.adapter_deadline = time.monotonic() + self._instance.settings.timeout
                if state.params.consumer:
                    state.consumer = self._contacts.find(str(state.params.consumer)).card
                    # vLLM encodes no item that a cached prefix covers, and so would push none.
                    request.prefix_cache_hit_limit = 0
                self._media.start(request)
            except XferkitError as error:
                self._fail(state, f"ec_transfer_params: {error}", rejections=1)
        return state

    def _item(self, request: Any, index: int) -> Item | None:
        state = self._requests.get(request.request_id)
        return state.items.get(request.mm_features[index].identifier) if state else None

    def _prepare(self, state: EncoderRequest) -> bool:
        """Lists the request's items, once the weights, its media, its adapter and its consumer
        are known."""
        if not self._revisions.check():
            return False
        if state.listed == len(state.request.mm_features):
            return True
        if (names := self._media.names(state.request)) is None:
            return False
        if state.adapter and not state.adapter.done():
            if time.monotonic() < state.adapter_deadline:
                return False
            state.adapter = Future()
            state.adapter.set_result(None)
        if state.consumer and not state.consumer.done():
            return False
        adapter = (
            state.adapter.result() if state.adapter and not state.adapter.exception() else None
        )
        most_saved = client_params.max_saved(state.request)
        for index, feature in enumerate(state.request.mm_features):
            if (item := state.items.get(feature.identifier)) is None:
                item = self._new_item(state, index, names[index], adapter)
                state.items[feature.identifier] = item
                if item.end > most_saved:
                    item.saved_as = None
            item.index, item.end = index, feature.mm_position.offset + feature.mm_position.length
        if state.consumer:
            card = state.consumer.result()
            self._contacts.refuse_if_different(str(state.params.consumer), card)
            self._plan_pushes(state, card.pool_size)
        state.listed = len(names)
        return True

    def _new_item(
        self, state: EncoderRequest, index: int, name: Name, adapter: Adapter | None
    ) -> Item:
        feature, label = state.request.mm_features[index], self._namespace.label
        place = feature.mm_position
        item = Item(index, place.offset + place.length, name, None)
        if state.adapter and not adapter:
            return item
        key = keys.key(label, feature, name.content, adapter) if name.content else None
        alias = keys.alias(label, feature, adapter)
        item.output = Output(feature.identifier, key, alias, place.get_num_embeds(), adapter)
        if name.content and self._instance.settings.tiers:
            salt = state.request.cache_salt
            item.loaded_from = item.saved_as = keys.key(label, feature, name.content, adapter, salt)
        if state.consumer or (promise := state.params.promise_for(name)) is None:
            return item
        item.transfers = tuple(dict.fromkeys(promise.transfers))
        if item.loaded_from and promise.stored_as == key:
            item.loaded_from = key  # The producer was told of no salt.
        is_saved = item.loaded_from and promise.stored_as in (item.loaded_from, msgspec.UNSET)
        item.promised = bool(is_saved or (item.transfers and self._instance.receives))
        return item

    def _rename_all(self) -> None:
        """The weights have changed, so every request lists its items again, under new keys."""
        model = self._revisions.model
        self._namespace = identity.namespace(self._instance.vllm_config, "encoder", model)
        self._log_namespace(model)
        self._transfers.clear()
        for state in self._requests.values():
            while state.items:
                self._fetches.release(state.items.popitem()[1])
            if state.published:
                self._commands.append(Withdraw(state.request.request_id))
            state.listed, state.published = 0, set()

    def _log_namespace(self, model: Mapping[str, str]) -> None:
        instance, ours = self._instance, self._namespace
        if tiers := instance.settings.tiers:
            log.info("xferkit's namespace for encoder outputs is %s", ours.name)
            self._survey = self._survey or identity.survey(
                instance.vllm_config, instance.setup.config, tiers, ours, model
            )

    def _plan_pushes(self, state: EncoderRequest, pool_size: int) -> None:
        for identifier, item in state.items.items():
            if item.output is None:
                raise InputError("its adapter's files have changed, or cannot be read")
            if item.output.key is None:
                raise InputError("an item with no media cannot be pushed")
            width, dtype = self._width(state, item), self._instance.vllm_config.model_config.dtype
            if (nbytes := item.output.rows * (width or 0) * dtype.itemsize) > pool_size:
                raise InputError(f"an item of {nbytes} bytes needs a larger pool_size there")
            offered = state.params.promises.get(item.name.given, params.Promise()).transfers
            # Two items that a client has given one `uuid` need a transfer each.
            unused = (one for one in offered if one not in state.pushes.values())
            transfer = next(unused, None) or uuid.uuid4().hex
            transfer = state.pushes.setdefault(identifier, transfer)
            if self._transfers.get(transfer, item.output.key) != item.output.key:
                raise InputError(f"transfer_id {transfer!r} belongs to another request")
            self._transfers[transfer] = item.output.key

    def _width(self, state: EncoderRequest, item: Item) -> int | None:
        widths = self._instance.vllm_config.ec_transfer_config.mm_encoder_output_widths
        return widths.get(state.request.mm_features[item.index].modality)

    def _obtain(self, state: EncoderRequest, items: Sequence[Item]) -> bool:
        wanted = []
        for item in items:
            if item.status is not ItemStatus.IDLE:
                continue
            cached = self.cached_rows(state.request, item.index)
            if cached and item.name.has_media:
                continue
            if self._fetches.is_worth_trying(item):
                wanted.append(item)
            elif not (item.name.has_media or cached):
                self._give_up(state, item, FetchResult.MISSING)
        # A running request has its blocks, and others may be waiting for them.
        if state.request.status == RequestStatus.RUNNING or self._fetches.has_room(wanted):
            for item in wanted:
                self._fetches.start(state, item)
        return not (state.failed or wanted or any(i.status is ItemStatus.FETCHING for i in items))

    def _publish(self, state: EncoderRequest) -> None:
        if len(state.published) == len(state.items):
            return
        for identifier, item in state.items.items():
            if item.output and identifier not in state.published:
                push = None
                if state.consumer and (where := state.params.consumer):
                    # The host is the one that `peers` allows: a card cannot point anywhere else.
                    ports = range(where.port + 1, where.port + 1 + state.consumer.result().ranks)
                    to = tuple(str(Address(where.host, port)) for port in ports)
                    push = Push(state.pushes[identifier], to, self._width(state, item))
                if push or item.saved_as:
                    name, salt = state.request.request_id, state.request.cache_salt
                    tag = identity.tag(self._instance.vllm_config, salt, self._namespace)
                    self._commands.append(Publish(name, item.output, item.saved_as, tag, push))
            state.published.add(identifier)

    def _absorb(self, fetched: Sequence[tuple[int, FetchResult]]) -> None:
        if fetched:
            self.deltas.mark()
        for state, item, outcome in self._fetches.absorb(fetched):
            self._give_up(state, item, outcome)

    def _give_up(self, state: EncoderRequest, item: Item, outcome: FetchResult) -> None:
        name = repr(item.name.given[:80])
        if outcome is FetchResult.FOREIGN:
            problem = f"the transfer_id for {name} came with another item, or another model's"
            self._fail(state, f"ec_transfer_params: {problem}", rejections=1)
        elif not item.name.has_media:
            self._fail(state, f"it has no media for {name}, whose output did not come", failures=1)
        elif item.promised:
            log.warning("the encoder output %s did not come, so it is encoded here", name)
            self._count(recomputes=1)
        self._fetches.release(item)
        item.status = ItemStatus.MISSING

    def _fail(self, state: EncoderRequest, reason: str, **counts: int) -> None:
        if not state.failed:
            log.warning("request %r fails: %s", state.request.request_id[:80], reason)
            state.failed = True
            self._failed.add(state.request.request_id)
            self._count(**counts)

    def _count(self, **counts: int) -> None:
        self._metrics.count(**counts)
        self.deltas.mark()
