"""The push half of a connector: checks each call's arguments, and owns both drivers."""

import contextlib
import functools
import operator
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from xferkit.contracts import Reporting
from xferkit.errors import ConfigError, InputError
from xferkit.metrics import Metrics
from xferkit.push.end import End
from xferkit.push.messages import MAX_ID_BYTES, Kind
from xferkit.push.receiving import Receiving
from xferkit.push.sender import Transfer
from xferkit.push.sending import Sending, Ticket
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit.runtime.future import Operation
from xferkit.staging import Stager
from xferkit.values import Value, as_destination, as_source, dtype_name


class Pushes:
    def __init__(self, registry: Registry, stager: Stager, metrics: Metrics) -> None:
        self._settings = settings = registry.settings
        self._receiving: Receiving | None = None
        with contextlib.ExitStack() as stack:
            # It moves nothing. It shows at once whether the transport can run, and by which path.
            self._idle = End(registry, stager)
            stack.callback(self._idle.close, doubt=False)
            reservation = registry.open("reservation", settings.reservation)
            stack.callback(reservation.close)
            notify = registry.open("notify", settings.notify)
            stack.callback(notify.close)
            self._control = [(settings.reservation, reservation), (settings.notify, notify)]
            if settings.listen is not None:
                self._receiving = Receiving(registry, stager, metrics, reservation, notify)
                stack.callback(self._receiving.close)
            self._sending = Sending(registry, stager, metrics, reservation, notify)
            stack.callback(self._sending.close)
            self._stack = stack.pop_all()

    @property
    def receiving(self) -> Receiving:
        if self._receiving is None:
            raise ConfigError('this connector does not listen. Set listen, such as "127.0.0.1:0".')
        return self._receiving

    def push(self, id: object, value: object, to: object, request: object) -> Operation[None]:
        source = as_source(value, name := _id(id))
        transfer = _transfer(name, Kind(dtype_name(source.dtype), tuple(source.shape)), to, request)
        return self._sending.begin(transfer, source).future

    def reserve(self, id: object, shape: Any, dtype: object, to: object, request: object) -> Ticket:
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"dtype must be a torch.dtype, like torch.float16, not {dtype!r:.80}")
        try:
            kind = Kind(dtype_name(dtype), tuple(map(operator.index, shape)))
        except TypeError:
            raise InputError(f"shape must be a list of whole numbers, not {shape!r:.80}") from None
        return self._sending.begin(_transfer(_id(id), kind, to, request), None)

    def probe(self, to: object, nbytes: int = 4096) -> Operation[None]:
        """A push through every plugin, which the receiver checks and drops."""
        value = torch.from_numpy(np.arange(nbytes // 8, dtype=np.int64))
        transfer = _transfer(
            f"probe-{secrets.token_hex(8)}", Kind("int64", (len(value),)), to, None
        )
        transfer.probe = True
        return self._sending.begin(transfer, value).future

    def cancel(self, request: object) -> list[str]:
        if not isinstance(request, str):
            raise InputError(f"request must be a str, not a {type(request).__name__}")
        return self._sending.cancel_where(lambda transfer: transfer.request == request)

    def receive(self, id: object, into: object, timeout: object) -> Operation[Value]:
        if timeout is None:
            timeout = self._settings.timeout
        if not isinstance(timeout, int | float) or not 0 < timeout <= 1e6:
            raise InputError(f"timeout must be above 0 and up to 1000000, not {timeout!r:.80}")
        destination = None if into is None else as_destination(into, _id(id))
        return self.receiving.receive(_id(id), destination, timeout)

    def tally(self) -> None:
        """Brings the metrics up to date."""
        self._sending.tally()
        if self._receiving:
            self._receiving.tally()

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the gauges to a snapshot of the metrics."""
        own = stats["plugins"].setdefault(self._settings.transport, {})
        own.update(self._idle.stats())
        for gauges, ends in (one.stats() for one in (self._sending, self._receiving) if one):
            for name, value in gauges.items():
                stats[name] = stats.get(name, 0) + value
                own[name] = own.get(name, 0) + value
            for end in ends:
                own.update(end.stats())
        for name, plugin in self._control:
            if isinstance(plugin, Reporting):
                stats["plugins"].setdefault(name, {}).update(plugin.stats())

    def close(self) -> None:
        self._stack.close()


def _id(id: object) -> str:
    if not isinstance(id, str):
        raise InputError(f"an id must be a str, not the {type(id).__name__} {id!r:.80}")
    try:
        if len(id.encode()) <= MAX_ID_BYTES:
            return id
    except UnicodeError:
        pass
    raise InputError(f"id {id!r:.80} is not valid UTF-8 of up to {MAX_ID_BYTES} bytes. Hash it.")


def _transfer(id: str, kind: Kind, to: object, request: object) -> Transfer:
    if not isinstance(request, str | None):
        raise InputError(f"request must be a str, not a {type(request).__name__}")
    try:
        nbytes = kind.measure()
    except ValueError as error:
        raise InputError(f"cannot push {id!r:.80}: {error}.") from None
    return Transfer(id, kind, nbytes, _addresses(to), request)


@functools.lru_cache(maxsize=1024)
def _canonical(text: str) -> str | None:
    parsed = Address.parse(text)
    return str(parsed) if parsed and parsed.port else None


def _addresses(to: object) -> tuple[str, ...]:
    if isinstance(to, str) and (one := _canonical(to)):
        return (one,)
    given: Sequence[object] = (
        [to] if isinstance(to, str | bytes) or not isinstance(to, Iterable) else [*to]
    )
    found = []
    for text in given:
        if not (isinstance(text, str) and (one := _canonical(text))):
            raise InputError(
                f'to takes a receiver\'s address, like "10.0.0.2:7400" or "[::1]:7400", or a list '
                f"of them, not {text!r:.80}"
            )
        found.append(one)
    if not found or len(set(found)) < len(found):
        raise InputError("to must list at least one address, and each address once")
    return tuple(found)
