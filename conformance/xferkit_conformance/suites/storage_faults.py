"""The rules for storage whose back end fails, refuses, or gets a request late."""

import contextlib
import functools
import itertools
import re
import time
from collections.abc import Callable
from typing import Any

from xferkit_conformance.data import expect_bytes
from xferkit_conformance.failures import Failure, Raised, Skip, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import one_each
from xferkit_conformance.suites.outages import Outages
from xferkit_conformance.suites.relay import relayed
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.trial import Trial

_SIZE = 5000
# How long a rule watches for a write that must not land.
_WATCH = 1.2
# A write that takes more round trips than this has only its first ones delayed.
_MOST_STEPS = 6
_HTTP = re.compile(rb"[A-Z]+ \S+ HTTP/1")
_REDIS_COMMAND = re.compile(rb"\*\d+\r\n\$")

# Makes a call under a fault. Gives its result, or None if it raised.
Attempt = Callable[..., Any]


@rule("storage.outage")
def outage(trial: Trial) -> None:
    """While the back end cannot be reached, a stored record is no miss, and a change that did not
    happen is no success."""
    outages = Outages(trial)
    client = Client(trial)
    for kind in outages.kinds:
        _expect_honest(trial, client, functools.partial(outages.call, kind), kind)


@rule("storage.refusals")
def refusals(trial: Trial) -> None:
    """The same holds while its server answers with errors. The suite has those of HTTP and
    Redis."""
    relay, client = relayed(trial)
    answers: dict[str, Callable[[bytes], bytes]]
    if _HTTP.match(relay.greeting()):
        answers = {f"HTTP {one}": functools.partial(_http_error, one) for one in (400, 403, 500)}
    elif _REDIS_COMMAND.match(relay.greeting()):
        answers = {"-ERR": _redis_error}
    else:
        raise Skip("needs a server that speaks HTTP or Redis's protocol, without TLS")

    def attempt(answer: Callable[[bytes], bytes], method: Callable[..., Any], *rest: Any) -> Any:
        relay.answer_with(answer)
        try:
            return method(*rest)
        except Raised:
            return None
        finally:
            relay.answer_with(None)

    for name, answer in answers.items():
        when = f"while its server answered {name}"
        _expect_honest(trial, client, functools.partial(attempt, answer), when)


def _http_error(status: int, request: bytes) -> bytes:
    """A body that comes after its request's head gets no reply of its own."""
    reply = f"HTTP/1.1 {status} Refused\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    return reply.encode() if _HTTP.match(request) else b""


def _redis_error(request: bytes) -> bytes:
    return b"-ERR refused by the conformance suite\r\n" * len(_REDIS_COMMAND.findall(request))


def _expect_honest(trial: Trial, client: Client, attempt: Attempt, when: str) -> None:
    """The right answer passes too, since a plugin may get by without what was taken from it."""
    storage, data, (stored, new) = client.storage, trial.data(_SIZE), trial.names(2)
    _recover(trial, lambda: client.put({stored: data}))

    def result_of(method: str, name: str, *slots: Any) -> Any:
        """Gives an exception for a failure of either kind."""
        results = attempt(getattr(storage, method), [name], *slots)
        _recover(trial, lambda: client.contains([stored]))
        return Raised() if results is None else one_each(method, results, [name])[0]

    found = result_of("contains", stored)
    expect(isinstance(found, Exception) or found, f"{when}, contains() hid a failure as a miss")
    slots = client.slots([_SIZE])
    size = result_of("read", stored, slots)
    expect(size is not None, f"{when}, read() hid a failure as a miss")
    if not isinstance(size, Exception):
        expect_bytes(bytes(slots[0].view[:size]), data, f"{when}, a read")
    if result_of("write", new, client.filled([data])) is None:
        expect(client.contains([new])[0], f"{when}, write() hid a failure as a success")
    if result_of("delete", stored) is None:
        expect(not client.contains([stored])[0], f"{when}, delete() hid a failure as a success")


def _recover(trial: Trial, call: Callable[[], object]) -> None:
    def works() -> bool:
        with contextlib.suppress(Failure):
            call()
            return True
        return False

    trial.eventually(works, "it did not work again once its back end was back", pause=0.05)


@rule("storage.late-writes")
def late_writes(trial: Trial) -> None:
    """A write does not land after a later write or delete, nor after it failed without reaching the
    back end."""
    outages = Outages(trial)
    client, other = Client(trial), trial.peer(Client)
    older, newer = trial.data(_SIZE), trial.data(_SIZE)
    # What each record holds from now on, and what has happened to it.
    settled: dict[str, tuple[bytes | None, str]] = {}
    for kind in (None, *outages.kinds):
        names = replaced, deleted, left = trial.names(3)
        if kind:
            outages.call(kind, client.storage.write, names, client.filled([older] * 3))
        else:
            client.put(dict.fromkeys(names, older))
        what = f"a write {kind or 'that succeeded'}"
        if not other.contains([left])[0]:
            settled[left] = None, f"{what} landed after it had returned"
        other.put({replaced: newer})
        other.delete([deleted])
        settled[replaced] = newer, f"{what} landed after a later write"
        settled[deleted] = None, f"{what} landed after a later delete"
        # A plugin may send what it has kept with its next write.
        _recover(trial, lambda: client.put({trial.names(1)[0]: newer}))
    time.sleep(_WATCH)
    held = other.get(list(settled), [_SIZE] * len(settled))
    for found, (expected, seen) in zip(held, settled.values(), strict=True):
        expect(found != older, seen)
        expect_bytes(found, expected, "after a later change")


@rule("storage.late-requests")
def late_requests(trial: Trial) -> None:
    """A request of a write that reaches the server after its connection was cut undoes nobody's
    later write, and no later delete by the same object."""
    (relay, client), other = relayed(trial), Client(trial)
    first, older, newer = (trial.data(_SIZE) for _ in range(3))
    for before, later in itertools.product((None, first), (newer, None)):
        for step in range(_MOST_STEPS):
            (name,) = trial.names(1)
            if before:
                other.put({name: before})
            _recover(trial, lambda: client.contains(trial.names(1)))
            relay.hold(step)
            with contextlib.suppress(Raised):
                client.storage.write([name], client.filled([older]))
            if not relay.stop_holding():
                break
            if later:
                other.put({name: later})
            else:
                _recover(trial, functools.partial(client.delete, [name]))
            relay.deliver()
            expect(
                other.get([name], [_SIZE])[0] in (later, None),
                f"request {step + 1} of a write came late, and undid a later "
                f"{'write' if later else 'delete'}",
            )
