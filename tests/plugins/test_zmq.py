"""What strangers can make a control port keep. The conformance suite covers what peers need."""

import contextlib
import os
import queue
import socket

import psutil
import pytest
import zmq

from tests.support import eventually
from xferkit import MAX_MESSAGE_BYTES
from xferkit_plugins.zmq import ZmqNotify, ZmqReservation, ends
from xferkit_plugins.zmq.curve import CurveKeys
from xferkit_plugins.zmq.sockets import PART_BYTES

HOST, SECRET, PATIENCE = "127.0.0.1", "correct horse battery staple", 20


def greeting(mechanism):
    return (b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism).ljust(64, b"\0")


def command_of(size):
    return b"\x06" + size.to_bytes(8)


def plain_opening(socket_type):
    ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
    return greeting(b"NULL") + command_of(len(ready)) + ready


class Port:
    """A listener of either hook, and the ways to reach it."""

    def __init__(self, stack, kind, secret, port=0):
        self._stack, self._kind, self._secret = stack, kind, secret
        self.heard, self.replies = queue.SimpleQueue(), queue.SimpleQueue()
        self.plugin = stack.enter_context(contextlib.closing(kind(secret)))
        self.port = self.plugin.listen(HOST, port, lambda message, *_: self.heard.put(message))

    def connect(self, secret, port=None):
        plugin = self._stack.enter_context(contextlib.closing(self._kind(secret)))
        more = [self.replies.put] if self._kind is ZmqReservation else []
        return plugin.connect(HOST, port or self.port, *more)

    def dial(self):
        return self._stack.enter_context(socket.create_connection((HOST, self.port), PATIENCE))

    def dealer(self, options):
        context = self._stack.enter_context(zmq.Context())
        dealer = self._stack.enter_context(context.socket(zmq.DEALER))
        for option, value in {zmq.LINGER: 0, **options}.items():
            dealer.set(option, value)
        return dealer

    def assert_serves_and_heard_nothing_else(self):
        self.connect(self._secret).send(b"a peer")
        assert self.heard.get(timeout=PATIENCE) == b"a peer"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=[ZmqReservation, ZmqNotify])
def port(stack, request):
    return Port(stack, request.param, SECRET)


@pytest.fixture
def server():
    with socket.create_server((HOST, 0)) as server:
        server.settimeout(PATIENCE)
        yield server


def await_hang_up(stream):
    with contextlib.suppress(ConnectionResetError):
        while stream.recv(1 << 20):
            pass


def has_hung_up(stream):
    stream.setblocking(False)
    try:
        await_hang_up(stream)
    except BlockingIOError:
        return False
    return True


@pytest.mark.parametrize("secret", [None, SECRET])
def test_messages_of_every_size_cross_and_come_back(stack, secret):
    plugin, heard = stack.enter_context(contextlib.closing(ZmqReservation(secret))), queue.Queue()
    port = plugin.listen(HOST, 0, lambda message, reply: reply(message))
    channel = plugin.connect(HOST, port, heard.put)
    for size in (1, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, MAX_MESSAGE_BYTES):
        channel.send(message := os.urandom(size))
        assert heard.get(timeout=PATIENCE) == message


@pytest.mark.parametrize(("ours", "theirs"), [(None, SECRET), ("other", SECRET), (SECRET, None)])
def test_a_refusal_is_an_empty_reply_and_the_channel_finds_a_better_listener(stack, ours, theirs):
    wrong = Port(stack, ZmqReservation, theirs)
    channel = wrong.connect(ours)
    channel.send(b"refused")
    assert wrong.replies.get(timeout=PATIENCE) == b""
    wrong.assert_serves_and_heard_nothing_else()
    wrong.plugin.close()
    right = Port(stack, ZmqReservation, ours, wrong.port)
    eventually(lambda: channel.send(b"again") or not right.heard.empty())


def test_a_listener_that_dies_in_a_handshake_has_not_refused(stack, server):
    other, number = Port(stack, ZmqReservation, SECRET), server.getsockname()[1]
    other.connect(SECRET, number).send(b"waiting")
    with server.accept()[0]:
        server.close()
    assert Port(stack, ZmqReservation, SECRET, number).heard.get(timeout=PATIENCE) == b"waiting"
    assert other.replies.empty()


def test_a_client_with_the_listeners_key_but_not_the_secret_is_refused(port):
    public, private = zmq.curve_keypair()
    own = {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: private}
    dealer = port.dealer(CurveKeys(SECRET).client_options | own)
    with dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
        dealer.connect(f"tcp://{HOST}:{port.port}")
        with contextlib.suppress(zmq.Again):  # It may have been refused already.
            dealer.send(b"a stranger", zmq.NOBLOCK)
        assert refusals.poll(PATIENCE * 1000)
        dealer.disable_monitor()
    port.assert_serves_and_heard_nothing_else()


@pytest.mark.parametrize("secret", [None, SECRET])
def test_only_a_secret_hides_a_message_on_the_wire(stack, server, secret):
    port, seen = Port(stack, ZmqNotify, secret), bytearray()
    port.connect(secret, server.getsockname()[1]).send(b"a private notice")
    near, far = stack.enter_context(server.accept()[0]), port.dial()

    def relay():
        for source, target in ((near, far), (far, near)):
            source.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                seen.extend(data := source.recv(4096))
                target.sendall(data)
        return not port.heard.empty()

    eventually(relay)
    assert port.heard.get() == b"a private notice"
    assert (b"private" in seen) == (secret is None) and SECRET.encode() not in seen


@pytest.mark.parametrize(
    "start",
    [
        greeting(b"CURVE") + command_of(PART_BYTES + 34),
        greeting(b"CURVE") + b"\x06" + b"\xff" * 8,
        greeting(b"CURVE") + b"\x01\x01a",
        plain_opening(b"DEALER") + b"\x00\x01a",
        b"\x01\x00\x02\x00a",
        b"\xff" + bytes(8) + b"\x7f\x01\x05\x00\x00\x00\x01a",
    ],
    ids=["long command", "endless command", "first of parts", "plain", "ZMTP 1", "ZMTP 2"],
)
def test_a_stranger_is_cut_off_at_its_first_wrong_step(port, start):
    stream = port.dial()
    stream.settimeout(ends.HANDSHAKE_SECONDS / 2)
    stream.sendall(start)
    await_hang_up(stream)
    port.assert_serves_and_heard_nothing_else()


def test_a_stranger_that_stalls_in_the_handshake_is_cut_off(stack, monkeypatch):
    monkeypatch.setattr(ends, "HANDSHAKE_SECONDS", 0.1)
    stream = Port(stack, ZmqReservation, SECRET).dial()
    stream.sendall(greeting(b"CURVE") + command_of(PART_BYTES) + bytes(PART_BYTES - 1))
    await_hang_up(stream)


def test_a_peers_message_past_the_limit_is_not_delivered(port):
    dealer = port.dealer(CurveKeys(SECRET).client_options)
    dealer.connect(f"tcp://{HOST}:{port.port}")
    dealer.send_multipart([bytes(PART_BYTES)] * (MAX_MESSAGE_BYTES // PART_BYTES) + [b"!"])
    dealer.send(b"next")
    assert port.heard.get(timeout=PATIENCE) == b"next"


def ports_of_callers(port):
    connections = psutil.Process().net_connections("tcp")
    return {one.raddr.port for one in connections if one.raddr and one.laddr.port == port.port}


def test_strangers_are_bounded_and_do_not_push_out_a_peer(port, monkeypatch):
    monkeypatch.setattr(ends, "MAX_STRANGERS", 8)
    admitted, admit = queue.SimpleQueue(), ends.ZmqListener._admit
    monkeypatch.setattr(ends.ZmqListener, "_admit", lambda *a: admitted.put(admit(*a)))
    port.connect(SECRET)
    admitted.get(timeout=PATIENCE)
    [peer] = ports_of_callers(port)
    streams = [port.dial() for _ in range(30)]
    for stream in streams[:-8]:
        stream.settimeout(ends.HANDSHAKE_SECONDS / 2)
        await_hang_up(stream)
    assert not any(map(has_hung_up, streams[-8:])) and peer in ports_of_callers(port)
    port.assert_serves_and_heard_nothing_else()


def test_peers_are_bounded_and_one_that_was_cut_off_comes_back(port, monkeypatch):
    monkeypatch.setattr(ends, "MAX_CONNECTIONS", 1)
    (first := port.connect(SECRET)).send(b"first")
    assert port.heard.get(timeout=PATIENCE) == b"first"
    [peer] = ports_of_callers(port)
    second = port.connect(SECRET)
    eventually(lambda: peer not in ports_of_callers(port))
    second.close()
    eventually(lambda: first.send(b"again") or not port.heard.empty())


def test_a_connection_that_makes_no_progress_is_made_anew(stack, server, monkeypatch):
    monkeypatch.setattr(ends, "_STUCK_MILLISECONDS", 200)
    channel = Port(stack, ZmqNotify, None).connect(None, server.getsockname()[1])
    with server.accept()[0] as stuck:
        stuck.sendall(plain_opening(b"ROUTER"))
        for _ in range(16):  # More than the kernel's buffers take.
            channel.send(bytes(MAX_MESSAGE_BYTES))
        server.accept()[0].close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_holds_neither_the_port_nor_its_connections(port):
    def held():
        return sum(one.laddr.port == port.port for one in psutil.Process().net_connections("tcp"))

    def held_by_a_child():
        if not (child := os.fork()):
            os._exit(held())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    port.assert_serves_and_heard_nothing_else()
    assert held() == 2 and held_by_a_child() == 0
    port.assert_serves_and_heard_nothing_else()
