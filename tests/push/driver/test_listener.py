"""Who may listen where, and what a peer without the secret, or with a bad message, achieves."""

import contextlib
import logging
import queue
import random
import secrets
import socket
import struct
import threading

import pytest

from tests.push.party import PATIENCE
from tests.support import eventually, pattern, same
from xferkit import (
    MAX_MESSAGE_BYTES,
    ConfigError,
    InputError,
    TransferError,
    open_plugin,
)
from xferkit.push.driver.listener import locate
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.wire import Session, Type, Wire
from xferkit.registry import Registry
from xferkit.runtime.address import Address

SECRET = "correct horse battery staple"
VALUE = pattern((2048,))


class Caller:
    """Speaks the protocol by hand. Its plugins have the listener's secret, to reach the core."""

    def __init__(self, stack, rx, secret):
        self.wire = Wire(secret)
        self.replies = queue.SimpleQueue()
        where, terms = Address.parse(rx.address), rx._transport().receiver.gate.terms
        registry = Registry({"secret": rx._transport()._settings.secret})
        plugins = [registry.open(key, "zmq") for key in ("reservation", "notify")]
        for plugin in plugins:
            stack.callback(plugin.close)
        self.requests = plugins[0].connect(*where, self.replies.put)
        self.notices = plugins[1].connect(where.host, terms.notify_port)

    def hear(self):
        return self.wire.unpack(self.replies.get(timeout=PATIENCE))

    def greet(self):
        self.requests.send(self.wire.pack(Type.HELLO, 0, 1))
        self.session = Session(self.wire, self.hear().session)
        return self

    def ask(self, *requests):
        self.requests.send(frame := self.session.pack(Type.REQUESTS, requests))
        return frame


@pytest.fixture
def call():
    with contextlib.ExitStack() as stack:
        yield lambda rx, secret=None: Caller(stack, rx, secret)


def await_bad(rx, count):
    eventually(lambda: rx.stats()["bad_messages"] == count)


def assert_serves(tx, rx):
    tx.push(id := secrets.token_hex(), VALUE, to=rx.address)
    assert same(rx.receive(id).result(PATIENCE), VALUE)


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"])
def test_an_address_beyond_loopback_needs_a_secret_or_insecure(listen):
    def where(**more):
        return locate(Registry({"transport": "tcp", "listen": listen, **more}).settings)

    with pytest.raises(ConfigError, match=r"Set the same secret.*insecure = true"):
        where()
    assert where(secret="s") == where(insecure=True)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_every_port_is_on_loopback_unless_told_otherwise(fork, config):
    process = fork()
    process.open(**config)
    assert process.system.net_connections("tcp") == []
    process.open(**config, listen=":0")
    assert {one.laddr.ip for one in process.system.net_connections("tcp")} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [(None, SECRET, "needs a secret"), ("other", SECRET, "another secret"), (SECRET, None, "none")],
)
def test_a_push_without_the_same_secret_fails_at_once(connect, ours, theirs, message):
    rx = connect(listen="127.0.0.1:0", secret=theirs)
    with pytest.raises(TransferError, match=f"{message}.*Set the same secret on both sides"):
        connect(secret=ours).push("id", VALUE, to=rx.address).result(PATIENCE)
    assert rx.stats()["pool_used_bytes"] == 0
    assert_serves(connect(secret=theirs), rx)


def test_a_peer_without_the_secret_cannot_reserve_or_notify_even_in_a_session_it_saw(connect, call):
    rx = connect(listen="127.0.0.1:0", secret=SECRET)
    member, stranger = call(rx, SECRET).greet(), call(rx, "a guess")
    member.ask(m.Reserve(1, "id", "uint8", (0,)))
    assert isinstance(member.hear().body.replies[0], m.Granted)

    forged = Session(stranger.wire, member.session.id)
    forged.pack(Type.REQUESTS, [])
    stranger.requests.send(forged.pack(Type.REQUESTS, [m.Reserve(2, "x", "uint8", (9,))]))
    stranger.requests.send(forged.pack(Type.REQUESTS, [m.Cancel(1)]))
    stranger.notices.send(forged.pack(Type.NOTICES, [m.Written(1, 0, 0)]))
    stranger.notices.send(forged.pack(Type.NOTICES, [m.Abandoned(1, False)]))
    await_bad(rx, 4)

    assert stranger.replies.empty()
    assert [rx.stats()[name] for name in ("pool_used_bytes", "receipts")] == [4096, 0]
    member.ask(m.Renew(1))
    assert isinstance(member.hear().body.replies[0], m.Granted)


def test_the_secret_is_never_sent_logged_or_shown(connect, monkeypatch, caplog):
    sent, unpack = [], Wire.unpack
    monkeypatch.setattr(Wire, "unpack", lambda *a: sent.append(a[1]) or unpack(*a))
    caplog.set_level(logging.DEBUG)
    rx, tx = connect(listen="127.0.0.1:0", secret=SECRET), connect(secret=SECRET)
    assert_serves(tx, rx)
    tx.push("written", VALUE.new_zeros(20_000), to=rx.address).result(PATIENCE)
    error = connect(secret=SECRET + "!").push("id", VALUE, to=rx.address).exception(PATIENCE)
    with pytest.raises(ConfigError) as wrong:
        connect(secret=[SECRET])
    shown = (error, wrong.value, caplog.text, rx.stats(), tx._transport()._settings)
    assert len(sent) > 6 and SECRET.encode() not in b"".join(sent)
    assert SECRET not in repr(shown)


def test_a_recorded_frame_is_refused_here_and_at_any_other_receiver(connect, call):
    rx, other = (connect(listen="127.0.0.1:0", secret=SECRET) for _ in range(2))
    member = call(rx, SECRET).greet()
    frame = member.ask(m.Reserve(1, "id", "uint8", (9,)))
    member.hear()
    for target in (rx, other):
        call(target).requests.send(frame)
        await_bad(target, 1)
    assert member.replies.empty() and other.stats()["pool_used_bytes"] == 0


def test_a_frame_number_is_accepted_once_in_any_order():
    session, numbers = Session(Wire(None), 0), list(range(1, 3000))
    random.Random(0).shuffle(numbers)
    assert all(map(session.accept, numbers)) and not any(map(session.accept, [0, *numbers]))
    assert session.accept(2**64 - 1) and not session.accept(3000)


def test_garbage_is_counted_and_the_receiver_keeps_serving(tx, rx, call):
    caller, rng = call(rx).greet(), random.Random(0)
    frame = caller.session.pack(Type.REQUESTS, [m.Renew(1)])
    garbage = [rng.randbytes(size) for size in (1, 22, 23, 100, MAX_MESSAGE_BYTES)]
    garbage += [frame[:-1], frame + b"!", caller.wire.pack(Type.REPLIES, caller.session.id, 9)]
    bodies = [None, "text", [["Nonsense", 1]], [["Renew", -1]], [m.Renew(1)] * (m.MAX_BATCH + 1)]
    bodies += [[m.Reserve(1, "x" * 5000, "uint8", ())], [m.Reserve(1, "x", "uint8", (1,) * 99)]]
    garbage += [caller.session.pack(Type.REQUESTS, body) for body in bodies]
    for message in garbage:
        caller.requests.send(message)
        caller.notices.send(message)
    await_bad(rx, 2 * len(garbage))
    assert_serves(tx, rx)


@pytest.mark.parametrize(
    ("dtype", "shape", "reason"),
    [
        ("float64", (2**62, 2**62), "exceeds the limit"),
        ("uint8", (0, 2**63 - 1), "exceeds the limit"),
        ("uint8", (-1, -4096), "none of them negative"),
        ("__class__", (1,), "unknown"),
    ],
)
def test_an_absurd_reservation_is_refused(tx, rx, call, dtype, shape, reason):
    caller = call(rx).greet()
    caller.ask(m.Reserve(1, "id", dtype, shape))
    assert reason in caller.hear().body.replies[0].reason
    assert_serves(tx, rx)


def test_an_id_is_limited_in_bytes_whoever_sends_it(rx, call):
    caller = call(rx).greet()
    caller.ask(m.Reserve(1, "é" * 513, "uint8", (1,)))
    assert "longer than 1024 bytes" in caller.hear().body.replies[0].reason


def test_transfers_past_the_limit_are_refused_until_others_end(rx, call, monkeypatch):
    monkeypatch.setattr("xferkit.push.protocol.receiver_table.MAX_INCOMING", 2)
    caller = call(rx).greet()
    caller.ask(*(m.Reserve(serial, str(serial), "uint8", (1,)) for serial in range(3)))
    *granted, refused = caller.hear().body.replies
    assert [type(one) for one in granted] == [m.Granted] * 2 and "2 transfers" in refused.reason
    caller.notices.send(caller.session.pack(Type.NOTICES, [m.Abandoned(0, False)]))
    caller.hear()
    caller.ask(m.Reserve(3, "3", "uint8", (1,)))
    assert isinstance(caller.hear().body.replies[0], m.Granted)


def test_past_the_limit_the_sender_that_was_silent_longest_must_say_hello_again(
    rx, call, monkeypatch
):
    monkeypatch.setattr("xferkit.push.driver.listener._MAX_SESSIONS", 2)
    callers = []
    for _ in range(3):
        callers.append(call(rx).greet())
        callers[-1].ask(m.Renew(0))
        callers[-1].hear()
    for caller in callers:
        caller.ask(m.Renew(0))
    assert [caller.hear().type for caller in callers] == [Type.STALE, Type.REPLIES, Type.REPLIES]


@pytest.mark.parametrize(
    "reply",
    [m.Granted(1, 1, 1, 0, b"", m.MAX_FRAGMENT_BYTES + 1, 1, 0), m.Refused(1, "x" * 401)],
    ids=["fragment", "refusal"],
)
def test_a_reply_past_a_limit_is_dropped(reply):
    wire = Wire(None)
    assert wire.unpack(wire.pack(Type.REPLIES, 0, 1, m.Replies([reply], {}))) is None


def test_a_card_goes_only_to_those_who_have_the_secret(connect, call):
    rx = connect(listen="127.0.0.1:0", secret=SECRET)
    for card in ("text", bytes((64 << 10) + 1)):
        with pytest.raises(InputError, match="a card must be bytes"):
            rx.introduce(card)
    rx.introduce(b"a model")
    assert connect(secret=SECRET).greet(rx.address, timeout=PATIENCE) == b"a model"
    with pytest.raises(TransferError, match=r"has another secret.*Set the same secret"):
        connect(secret="a guess").greet(rx.address, timeout=PATIENCE)
    stranger = call(rx, "a guess")
    stranger.requests.send(stranger.wire.pack(Type.HELLO, 0, 1))
    assert stranger.hear().type == Type.REJECT
    eventually(lambda: rx.stats()["bad_messages"])


def test_a_greeting_ends_in_time_though_the_name_server_never_answers(tx, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer.wait(PATIENCE))
    with pytest.raises(
        TransferError, match="cannot reach slow:1: its name was not resolved in time"
    ):
        tx.greet("slow:1", timeout=0.05)
    answer.set()


def of_next_version(frame):
    return frame[:4] + struct.pack("!H", m.VERSION + 1) + frame[6:]


def test_a_sender_of_another_version_is_told_ours(rx, call):
    caller = call(rx)
    caller.requests.send(of_next_version(caller.wire.pack(Type.HELLO, 0, 7)))
    assert caller.hear()[:4] == (m.VERSION, Type.REJECT, 0, 7)


def test_a_receiver_of_another_version_is_named(tx):
    def reject(hello, reply):
        reply(of_next_version(Wire(None).pack(Type.REJECT, 0, Wire(None).unpack(hello).number)))

    with contextlib.closing(open_plugin("reservation", "zmq")) as listener:
        future = tx.push("id", VALUE, to=f"127.0.0.1:{listener.listen('127.0.0.1', 0, reject)}")
        with pytest.raises(TransferError, match=f"speaks protocol version {m.VERSION + 1}"):
            future.result(PATIENCE)
