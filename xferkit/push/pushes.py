"""The push half of a connector: checks each call's arguments, and owns both drivers."""

import contextlib
import operator
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import torch

from xferkit.contracts import Reporting
from xferkit.errors import ConfigError, InputError
from xferkit.push.driver.base import Figures, Parts
from xferkit.push.driver.dialer import Control, canonical_address
from xferkit.push.driver.endpoint import Endpoint
from xferkit.push.driver.receiver import Receiver
from xferkit.push.driver.sender import Sender, Ticket
from xferkit.push.protocol.messages import MAX_ID_BYTES, ValueKind
from xferkit.push.protocol.outgoing import Transfer
from xferkit.registry import Registry
from xferkit.runtime.future import Operation
from xferkit.runtime.metrics import Metrics
from xferkit.staging.stager import Stager
from xferkit.staging.values import Value, as_destination, as_source, dtype_name


class Pushes:
    def __init__(self, registry: Registry, stager: Stager, metrics: Metrics) -> None:
        self._settings = settings = registry.settings
        self._receiver: Receiver | None = None
        with contextlib.ExitStack() as stack:
            select_gpu = _selector_of_current_gpu()
            self.control = Control(registry, select_gpu)
            stack.callback(self.control.close)
            notify = registry.open("notify", settings.notify)
            stack.callback(notify.close)
            self._parts = parts = Parts(registry, stager, metrics, self.control, notify, select_gpu)
            # This endpoint moves nothing, but shows at once if the transport can run, and how.
            # A plugin may also rely on its first object being made on the caller's thread.
            self._idle = Endpoint(parts)
            stack.callback(self._idle.close, doubt=False)
            if settings.listen is not None:
                self._receiver = Receiver(parts)
                stack.callback(self._receiver.close)
            self._sender = Sender(parts)
            stack.callback(self._sender.close)
            self.drain = self._sender.drain
            self.close = stack.pop_all().close

    @property
    def receiver(self) -> Receiver:
        if self._receiver is None:
            raise ConfigError('this connector does not listen. Set listen, such as "127.0.0.1:0".')
        return self._receiver

    def push(self, id: object, value: object, to: object, request: object) -> Operation[None]:
        source = as_source(value, name := _id(id))
        transfer = _transfer(name, ValueKind.of(source), to, request)
        return self._sender.begin(transfer, source).future

    def reserve(self, id: object, shape: Any, dtype: object, to: object, request: object) -> Ticket:
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"dtype must be a torch.dtype, like torch.float16, not {dtype!r:.80}")
        try:
            kind = ValueKind(dtype_name(dtype), tuple(map(operator.index, shape)))
        except TypeError:
            raise InputError(f"shape must be a list of whole numbers, not {shape!r:.80}") from None
        return self._sender.begin(_transfer(_id(id), kind, to, request), None)

    def probe(self, to: object, nbytes: int = 4096) -> Operation[None]:
        """A push through every plugin, which the receiver checks and drops."""
        value = torch.arange(nbytes // 8, dtype=torch.int64, device="cpu")
        transfer = _transfer(f"probe-{secrets.token_hex(8)}", ValueKind.of(value), to, None)
        transfer.probe = True
        return self._sender.begin(transfer, value).future

    def cancel(self, request: object) -> list[str]:
        if not isinstance(request, str):
            raise InputError(f"request must be a str, not a {type(request).__name__}")
        return self._sender.cancel_where(lambda transfer: transfer.request == request)

    def receive(self, id: object, into: object, timeout: object) -> Operation[Value]:
        name, destination, kind = _id(id), None, None
        if into is not None:
            destination = as_destination(into, name)
            _measure(name, kind := ValueKind.of(destination))
        return self.receiver.receive(name, destination, kind, self.control.checked_timeout(timeout))

    def discard(self, id: object) -> bool:
        return self.receiver.discard(_id(id))

    def tally(self) -> list[Figures]:
        """Brings the metrics up to date, and gives what `report` needs."""

        def read() -> list[Figures]:
            drivers = [driver for driver in (self._sender, self._receiver) if driver]
            for driver in drivers:
                driver.flush()
                driver.tally()
            return [driver.stats() for driver in drivers]

        with contextlib.suppress(InputError):  # Another thread has just closed the connector.
            return self.control.loop.call(read)
        return []

    def report(self, stats: dict[str, Any], figures: list[Figures]) -> None:
        """Adds the gauges to a snapshot of the metrics."""
        parts, settings = self._parts, self._settings
        own = stats["plugins"].setdefault(settings.transport, {})
        plugins: list[tuple[Any, Any]] = [
            (settings.reservation, self.control.reservation),
            (settings.notify, parts.notify),
            (settings.transport, self._idle.transport),
        ]
        for gauges, transports in figures:
            for name, value in gauges.items():
                stats[name] = stats.get(name, 0) + value
                own[name] = own.get(name, 0) + value
            plugins += [(settings.transport, transport) for transport in transports]
        for name, plugin in plugins:
            if parts.registry.traits(name).offers(plugin, Reporting):
                stats["plugins"].setdefault(name, {}).update(plugin.stats())


def _selector_of_current_gpu() -> Callable[[], None]:
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def select() -> None:
        if gpu:
            torch.cuda.set_device(gpu)

    return select


def _id(id: object) -> str:
    if not isinstance(id, str):
        raise InputError(f"an id must be a str, not the {type(id).__name__} {id!r:.80}")
    try:
        if len(id.encode()) <= MAX_ID_BYTES:
            return id
    except UnicodeError:
        pass
    raise InputError(f"id {id!r:.80} is not valid UTF-8 of up to {MAX_ID_BYTES} bytes. Hash it.")


def _transfer(id: str, kind: ValueKind, to: object, request: object) -> Transfer:
    if not isinstance(request, str | None):
        raise InputError(f"request must be a str, not a {type(request).__name__}")
    return Transfer(id, kind, _measure(id, kind), _addresses(to), request)


def _measure(id: str, kind: ValueKind) -> int:
    try:
        return kind.measure()
    except ValueError as error:
        raise InputError(f"{id!r:.80} cannot be pushed: {error}.") from None


def _addresses(to: object) -> tuple[str, ...]:
    if isinstance(to, (str, bytes)) or not isinstance(to, Iterable):
        return (canonical_address(to),)
    found = tuple(map(canonical_address, to))
    if not found or len(set(found)) < len(found):
        raise InputError("to must list at least one address, and each address once")
    return found
