"""The rules for reservation and notify plugins. Most hold for both, under each one's name."""

import contextlib
import socket
import time
from typing import Any

import xferkit
from xferkit import MAX_MESSAGE_BYTES
from xferkit_conformance import leaks
from xferkit_conformance.data import KIB, ODD_SIZES
from xferkit_conformance.failures import Failure, Raised, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import GRACE, HOST, expect_shape, hold_port, spare_port
from xferkit_conformance.suites.control_ends import Callee, Caller
from xferkit_conformance.trial import PeerProcess, Trial, together


def _pair(trial: Trial, port: int = 0) -> tuple[PeerProcess, Caller]:
    listener = trial.peer(Callee, port)
    return listener, Caller(trial, listener.port())


def _awkward(trial: Trial) -> list[bytes]:
    sizes = [*ODD_SIZES[:-1], MAX_MESSAGE_BYTES]
    return [*map(trial.data, sizes), b"\0", bytes(5000), b"\r\n \0text\n", b"\xff" * 300]


def _numbered(count: int, prefix: object = "") -> list[bytes]:
    return [f"{prefix}:{index}".encode() for index in range(count)]


def _send_until_delivered(trial: Trial, caller: Caller, listener: Any, seen: str) -> list[bytes]:
    """Repeats a message until it gets through, as the core would. Gives all else that came."""
    came: list[bytes] = []

    def through() -> bool:
        caller.send(b"again")
        came.extend(listener.take())
        return b"again" in came

    trial.eventually(through, seen, pause=0.05)
    return [message for message in came if message != b"again"]


@rule("reservation.opens", "notify.opens")
def opens(trial: Trial) -> None:
    """The object has all of its protocol, and listens on a given port or on port 0."""
    expect_shape(trial, xferkit.Reservation if trial.hook == "reservation" else xferkit.Notify)
    Callee(trial)
    Callee(trial, spare_port())


@rule("reservation.exact-bytes", "notify.exact-bytes")
def exact_bytes(trial: Trial) -> None:
    """Messages arrive whole and exact."""
    listener, caller = _pair(trial)
    messages = _awkward(trial)
    caller.send(*messages)
    listener.expect(messages, "messages of odd sizes")


@rule("reservation.delivery", "notify.delivery")
def delivery(trial: Trial) -> None:
    """Between live peers, each arrives once and in order."""
    listener, caller = _pair(trial)
    for burst in range(20):
        messages = _numbered(100, burst)
        caller.send(*messages)
        listener.expect(messages, f"messages of burst {burst}")
    time.sleep(GRACE)
    expect(not listener.take(), "a message arrived twice")


@rule("reservation.oversize", "notify.oversize")
def oversize(trial: Trial) -> None:
    """A message over the limit is never delivered, and the channel lives on."""
    listener, caller = _pair(trial)
    with contextlib.suppress(Raised):
        caller.send(trial.data(MAX_MESSAGE_BYTES + 1))
    for message in _send_until_delivered(
        trial, caller, listener, "the channel is dead after a large message"
    ):
        raise Failure(f"{len(message)} bytes were delivered of a message over the limit")


@rule("reservation.threads", "notify.threads")
def threads(trial: Trial) -> None:
    """Several threads may send at once."""
    listener, shared = _pair(trial)
    callers = [shared] * 3 + [Caller(trial, listener.port(), shared.plugin) for _ in range(2)]
    batches = [
        [tag + trial.data(trial.random.choice([1, 100 * KIB])) for tag in _numbered(25, index)]
        for index in range(len(callers))
    ]
    together(lambda caller, batch: caller.send(*batch), callers, batches)
    found = listener.take(sum(map(len, batches)), "messages from five threads")
    for index, batch in enumerate(batches):
        own = [message for message in found if message.startswith(b"%d:" % index)]
        expect(own == batch, "with five threads sending, a thread's messages came mixed up")


@rule("reservation.late-listener", "notify.late-listener")
def late_listener(trial: Trial) -> None:
    """Messages wait for a listener that starts late."""
    holder, port = hold_port()
    with holder:
        caller = Caller(trial, port)
        caller.send(*_numbered(3))
        time.sleep(GRACE)
    trial.peer(Callee, port).expect(_numbered(3), "messages sent before the listener was up")


@rule("reservation.restart", "notify.restart")
def restart(trial: Trial) -> None:
    """A channel finds a restarted listener by itself."""
    port = spare_port()
    listener, caller = _pair(trial, port)
    _send_until_delivered(trial, caller, listener, "no message arrives")
    listener.kill()
    caller.send(b"again")
    successor = trial.peer(Callee, port)
    _send_until_delivered(trial, caller, successor, "a restarted listener gets no message")


@rule("reservation.never-blocks", "notify.never-blocks")
def never_blocks(trial: Trial) -> None:
    """`connect` and `send` never wait, even for a frozen listener."""
    (frozen, caller), healthy = _pair(trial), Callee(trial)
    port, message = frozen.port(), trial.data(MAX_MESSAGE_BYTES)
    _send_until_delivered(trial, caller, frozen, "no message arrives")
    frozen.freeze()
    caller.send(*[message] * 32)
    Caller(trial, port, caller.plugin).send(b"new")
    Caller(trial, healthy.port(), caller.plugin).send(b"past")
    healthy.expect([b"past"], "messages to a listener beside a frozen one")
    caller.channel.close()
    caller.plugin.close()


@rule("reservation.bad-callers", "notify.bad-callers")
def bad_callers(trial: Trial) -> None:
    """Garbage, and a frozen or killed caller, do not stop the listener."""
    listener = Callee(trial, spare_port())
    port, message = listener.port(), trial.data(MAX_MESSAGE_BYTES)
    doomed = trial.peer(Caller, port)
    doomed.begin("send", *[message] * 16)
    trial.eventually(listener.count, "no message arrives", pause=0.001)
    doomed.freeze()
    _send_until_delivered(trial, Caller(trial, port), listener, "a frozen caller holds up another")
    doomed.kill()
    time.sleep(GRACE)
    for found in listener.take():
        expect(found in (message, b"again"), f"a killed caller left a part: {len(found)} bytes")
    with contextlib.ExitStack() as stack:
        for garbage in (b"", b"\0", b"\xff" * 64, b"GET / HTTP/1.1\r\n\r\n", trial.data(9000)):
            with contextlib.suppress(OSError):  # It need not listen on TCP.
                stack.enter_context(socket.create_connection((HOST, port), 1)).sendall(garbage)
        listener.take()
        _send_until_delivered(
            trial, Caller(trial, port), listener, "garbage on its port stops the listener"
        )


@rule("reservation.callbacks", "notify.callbacks")
def callbacks(trial: Trial) -> None:
    """A callback may send, and open and close channels."""
    far, relay = trial.peer(Callee), Callee(trial)
    port = far.port()
    onward = Caller(trial, port, relay.plugin)

    def forward(message: bytes) -> None:
        Caller(trial, port, relay.plugin).channel.close()
        onward.send(message)

    relay.then = forward
    Caller(trial, relay.port(), relay.plugin).send(*_numbered(3))
    far.expect(_numbered(3), "messages sent by a callback that also opens and closes a channel")


@rule("reservation.port-taken", "notify.port-taken")
def port_taken(trial: Trial) -> None:
    """A port in use raises `OSError`."""
    listener, caller = _pair(trial)
    try:
        Callee(trial, listener.port())
    except Raised as failure:
        expect(isinstance(failure.__cause__, OSError), f"no OSError for a port in use: {failure}")
    else:
        raise Failure("listen() succeeded on the port of another listener")
    caller.send(b"still")
    listener.expect([b"still"], "messages to the first listener")


@rule("reservation.close", "notify.close")
def close(trial: Trial) -> None:
    """`close` lets queued messages leave and frees the port. No callback runs after it."""
    trial.open().close()
    listener = Callee(trial, spare_port())
    caller, leaving = trial.peer(Caller, listener.port()), Caller(trial, listener.port())
    for one in (caller, leaving):
        one.send(b"first")
        listener.expect([b"first"], "messages")
    leaving.send(*_numbered(3))
    for closable in (leaving.plugin, leaving.plugin, leaving.channel, leaving.channel):
        closable.close()
    leaving.send(b"dropped")
    listener.expect(_numbered(3), "messages sent just before close()")

    listener.then = lambda _: time.sleep(0.002)
    caller.send(*_numbered(100))
    trial.eventually(listener.count, "no message arrives", pause=0.001)
    listener.plugin.close()
    listener.plugin.close()
    listener.take()
    caller.send(b"late")
    time.sleep(GRACE)
    expect(not listener.take(), "a callback ran after close() returned")
    Callee(trial, listener.port())


@rule("reservation.no-leaks", "notify.no-leaks")
def no_leaks(trial: Trial) -> None:
    """Descriptors, threads and memory do not grow with channels or objects."""
    message = trial.data(256 * KIB)

    def use(listener: Callee, plugin: Any) -> None:
        caller = Caller(trial, listener.port(), plugin)
        caller.send(message)
        listener.expect([message], "messages on a new channel")
        caller.channel.close()

    def cycle() -> list[Any]:
        listener = Callee(trial)
        Caller(trial, listener.port(), listener.plugin).send(b"left open")
        listener.take(1, "messages")
        return [listener.plugin]

    leaks.expect_none_per_cycle(trial, cycle)
    listener, plugin = Callee(trial), trial.open()
    leaks.expect_none_per_call(trial, lambda: use(listener, plugin), len(message))


@rule("reservation.replies")
def replies(trial: Trial) -> None:
    """Replies reach the channel that asked, at any later time."""
    listener = Callee(trial)
    port, plugin = listener.port(), trial.open()
    callers: dict[bytes, Any] = {b"far": trial.peer(Caller, port)}
    callers |= {name: Caller(trial, port, plugin) for name in (b"one", b"two")}
    for name, caller in callers.items():
        caller.send(name)
    listener.take(len(callers), "requests")
    answers = {name: [*_numbered(50, name), *_awkward(trial)] for name in callers}
    for name, messages in answers.items():
        listener.reply(name, *messages)
    for name, caller in callers.items():
        caller.expect(answers[name], "replies, sent after the callback returned")

    listener.then = lambda message: listener.reply(message, message)
    near = callers[b"one"]
    near.then = lambda message: near.send(message + b"!") if len(message) < 4 else None
    near.send(b"!")
    near.expect([b"!", b"!!", b"!!!", b"!!!!"], "replies sent from callbacks")


@rule("reservation.reply-to-the-dead")
def reply_to_the_dead(trial: Trial) -> None:
    """A reply to a dead caller neither blocks nor reaches another."""
    listener = Callee(trial)
    doomed, message = trial.peer(Caller, listener.port()), trial.data(MAX_MESSAGE_BYTES)
    doomed.send(b"doomed")
    listener.take(1, "requests")
    doomed.freeze()
    listener.reply(b"doomed", *[message] * 32)
    doomed.kill()
    time.sleep(GRACE)
    heir = Caller(trial, listener.port())
    heir.send(b"heir")
    listener.take(1, "requests after a caller's death")
    listener.reply(b"doomed", b"for the dead")
    listener.reply(b"heir", b"for the heir")
    heir.expect([b"for the heir"], "replies to a caller that came after a killed one")
    listener.plugin.close()
    listener.reply(b"doomed", b"after close")
