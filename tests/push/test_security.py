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
import torch

from tests.push.party import MIB, PATIENCE
from tests.support import eventually, pattern, same
from xferkit import MAX_MESSAGE_BYTES, ConfigError, Extent, TransferError, open_plugin
from xferkit.push import messages as m
from xferkit.push.listener import locate
from xferkit.push.wire import Session, Type, Wire
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit_plugins import zmq

SECRET = "correct horse battery staple"
VALUE = pattern((2048,))


class Caller:
    """Speaks the protocol by hand."""

    def __init__(self, stack, rx, secret):
        self.wire = Wire(secret)
        self.replies = queue.SimpleQueue()
        where, welcome = Address.parse(rx.address), rx._transport().receiving._gate.welcome
        plugins = [open_plugin(key, "zmq") for key in ("reservation", "notify")]
        for plugin in plugins:
            stack.callback(plugin.close)
        self.requests = plugins[0].connect(*where, self.replies.put)
        self.notices = plugins[1].connect(where.host, welcome.notify_port)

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
    sent, send = [], zmq._Socket.send
    monkeypatch.setattr(zmq._Socket, "send", lambda *a: sent.append(a[1]) or send(*a))
    caplog.set_level(logging.DEBUG)
    rx, tx = connect(listen="127.0.0.1:0", secret=SECRET), connect(secret=SECRET)
    assert_serves(tx, rx)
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


def test_an_oversized_message_ends_its_connection_before_it_is_read(tx, rx):
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL".ljust(55, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    with socket.create_connection(Address.parse(rx.address), PATIENCE) as stream:
        stream.sendall(greeting + b"\x04%c%s" % (len(ready), ready))
        stream.sendall(b"\x02" + struct.pack("!Q", MAX_MESSAGE_BYTES + 1))
        stream.settimeout(10)  # Less than ZeroMQ's own patience with a greeting.
        with contextlib.suppress(ConnectionResetError):
            while stream.recv(4096):
                pass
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


@contextlib.contextmanager
def ends(name):
    with (
        contextlib.closing(open_plugin("transport", name)) as target,
        contextlib.closing(open_plugin("transport", name)) as writer,
    ):
        pool, source = target.allocate(MIB), writer.allocate(MIB)
        source.tensor.fill_(1)
        yield target, pool, target.listen("127.0.0.1", "127.0.0.1"), writer, source


def test_tcp_refuses_a_write_outside_its_grant():
    with ends("tcp") as (target, pool, descriptor, writer, source):
        writer.connect("127.0.0.1", descriptor, PATIENCE)
        token, revoked = target.grant([pool.slot(4096, 4096), pool.slot(8192, 4096)])
        target.revoke([revoked])
        page = source.slot(0, 4096)
        outside = [Extent(page, offset, token) for offset in (0, 4095, 4097, MIB, -1, 2**63)]
        outside += [Extent(source.slot(0, 4097), 4096, token), Extent(page, 8192, revoked)]
        outside += [Extent(page, 4096), Extent(page, 4096, secrets.token_bytes(16))]
        assert all(isinstance(result, TransferError) for result in writer.write(outside))
        assert not pool.tensor.any()
        assert writer.write([Extent(page, 4096, token)]) == [None]
        assert torch.equal(pool.tensor.nonzero().ravel(), torch.arange(4096, 8192))


@pytest.mark.parametrize("name", ["tcp", "shm"])
def test_a_writer_that_knows_the_address_but_not_the_key_gets_no_way_in(name):
    with ends(name) as (_, _, descriptor, writer, _), pytest.raises(TransferError):
        writer.connect("127.0.0.1", descriptor[:-16] + bytes(16), PATIENCE)


def test_idle_strangers_on_the_tcp_port_are_bounded_and_keep_nobody_out(tx, rx):
    port = rx._transport().receiving._table.arenas.current.handle.transport._target.port
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            for _ in range(100)
        ]
        assert_serves(tx, rx)
        assert streams[0].recv(1) == b""
        eventually(lambda: sum(t.name == "xferkit-tcp" for t in threading.enumerate()) <= 66)
