"""A producer's outbound work. Every method only enqueues."""

import contextlib
import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import attrs
import torch

from xferkit import Connector, InputError, Tag, Ticket, XferkitError
from xferkit.vllm.encoder.commands import Output, Publish

log = logging.getLogger("xferkit")

_UNDELIVERED = "an encoder output was not delivered: %s"


class Label(NamedTuple):
    """What a push's id says of it, so that it can only be taken for what it is."""

    transfer: str
    alias: str
    key: str

    @classmethod
    def read(cls, id: str) -> "Label":
        _, transfer, alias, key = [*id.split(" ", 3), "", "", ""][:4]
        return cls(transfer, alias, key)


def _push_id(output: Output, transfer: str) -> str:
    """Fresh for each attempt."""
    return f"{uuid.uuid4().hex} {transfer} {output.alias} {output.key}"


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """An error that left a callback would end vLLM's engine."""
    try:
        yield
    except XferkitError as error:
        log.warning(_UNDELIVERED, error)


@attrs.frozen
class _Waiting:
    command: Publish
    ticket: Ticket | None

    def abandon(self) -> None:
        if self.ticket:
            self.ticket.future.abandon()


class Publisher:
    def __init__(self, connector: Connector, vllm_config: Any) -> None:
        self._connector = connector
        self._vllm_config = vllm_config
        self._waiting: list[_Waiting] = []
        self._started: list[Future[Any]] = []

    def add(self, command: Publish) -> None:
        """Reserves at once, so that the consumer answers while the encoder runs."""
        output, push, ticket = command.output, command.push, None
        if push and push.width:
            id, shape = _push_id(output, push.transfer), (output.rows, push.width)
            dtype = self._vllm_config.model_config.dtype
            with contextlib.suppress(XferkitError):  # The push itself will say what is wrong.
                ticket = self._connector.reserve(id, shape, dtype, to=push.to)
        self._waiting.append(_Waiting(command, ticket))

    def publish(self, cache: Mapping[str, torch.Tensor], allowed: Callable[[Output], bool]) -> None:
        """Starts on all that `cache` has. A future keeps its tensor, even if vLLM evicts it."""
        waiting, self._waiting = self._waiting, []
        by_tag: dict[Tag, dict[str, torch.Tensor]] = defaultdict(dict)
        for one in waiting:
            output = one.command.output
            if not output.fits(value := cache.get(output.identifier)):
                self._waiting.append(one)
            elif allowed(output):
                if one.command.record:
                    by_tag[one.command.tag][one.command.record] = value
                with _logging_errors():
                    self._push(one, value)
            else:
                log.warning(_UNDELIVERED, "vLLM's encoder cache must be reset after a reload")
                one.abandon()
        for tag, values in by_tag.items():
            with _logging_errors():
                self._started.append(self._connector.save(values, overwrite=False, tag=tag))

    def withdraw(self, request: str | None) -> None:
        """Gives up what a request waits to publish, or with None what any does."""
        waiting, self._waiting = self._waiting, []
        for one in waiting:
            if request in (None, one.command.request):
                one.abandon()
            else:
                self._waiting.append(one)

    def poll(self) -> bool:
        """Whether anything is still on its way."""
        started, self._started = self._started, []
        for future in started:
            if not future.done():
                self._started.append(future)
            elif not future.cancelled() and future.exception():
                log.warning(_UNDELIVERED, future.exception())
        return bool(self._started)

    def _push(self, one: _Waiting, value: torch.Tensor) -> None:
        if one.ticket:
            try:
                self._started.append(one.ticket.send(value))
                return
            except InputError:  # This encoder's width or dtype is not the one that was expected.
                one.abandon()
        if push := one.command.push:
            id = _push_id(one.command.output, push.transfer)
            self._started.append(self._connector.push(id, value, to=push.to))
