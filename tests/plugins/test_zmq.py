"""What strangers can make a control port keep. The conformance suite covers what peers need."""

import contextlib
import queue
import socket

import pytest
import torch
import zmq

from tests.push.driver.test_listener import assert_serves
from tests.push.party import MIB, PATIENCE
from tests.support import eventually
from xferkit import MAX_MESSAGE_BYTES, Address, open_plugin
from xferkit.push.protocol.wire import Type, Wire
from xferkit_plugins.zmq import hub, zmtp

OPENING = zmtp.opening(b"DEALER")


@pytest.fixture
def dial():
    with contextlib.ExitStack() as stack:
        yield lambda where: stack.enter_context(socket.create_connection(where, PATIENCE))


@pytest.fixture(params=["listen", "notify_port"])
def port(rx, request):
    where = Address.parse(rx.address)
    notify_port = rx._transport().receiver._gate.welcome.notify_port
    return where if request.param == "listen" else where._replace(port=notify_port)


def await_hang_up(stream):
    with contextlib.suppress(ConnectionResetError):
        while stream.recv(MIB):
            pass


def has_hung_up(stream):
    stream.setblocking(False)
    try:
        await_hang_up(stream)
    except BlockingIOError:
        return False
    return True


@pytest.mark.parametrize(
    "start",
    [b"\x02" + (MAX_MESSAGE_BYTES + 1).to_bytes(8), b"\x06" + b"\xff" * 8, b"\x01\x01"],
    ids=["oversized message", "oversized command", "first of several parts"],
)
def test_a_frame_past_the_limits_ends_its_connection_before_it_is_read(tx, rx, port, dial, start):
    stream = dial(port)
    stream.sendall(OPENING + start)
    await_hang_up(stream)
    assert_serves(tx, rx)


def test_a_sender_hangs_up_on_a_listener_that_answers_in_several_parts(tx):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        tx.reserve("id", [1], torch.uint8, to=str(Address(*server.getsockname())))
        with server.accept()[0] as stream:
            stream.settimeout(PATIENCE)
            stream.sendall(zmtp.opening(b"ROUTER") + b"\x01\x01")
            await_hang_up(stream)


def test_unfinished_messages_of_many_connections_are_bounded_together(tx, rx, port, dial):
    assert_serves(tx, rx)
    streams = [dial(port) for _ in range(40)]
    for stream in streams:
        with contextlib.suppress(ConnectionError):
            stream.sendall(OPENING + zmtp.frame(bytes(MIB))[:-1])
    eventually(lambda: sum(not has_hung_up(one) for one in streams) <= hub.MAX_KEPT_BYTES // MIB)
    assert_serves(tx, rx)


def test_a_stranger_that_never_reads_its_replies_is_cut_off(connect, dial, monkeypatch):
    monkeypatch.setattr(hub, "MAX_KEPT_BYTES", 1 << 16)
    rx = connect(listen="127.0.0.1:0", secret="secret")
    stream = dial(Address.parse(rx.address))
    stream.sendall(OPENING)
    hellos = zmtp.frame(Wire("a guess").pack(Type.HELLO, 0, 1)) * 10_000
    with pytest.raises(ConnectionError):
        for _ in range(200):  # Far more replies than the kernel's buffers take.
            stream.sendall(hellos)
    assert_serves(connect(secret="secret"), rx)


def test_connections_are_bounded_and_a_peer_that_was_cut_off_comes_back(
    tx, rx, port, dial, monkeypatch
):
    assert_serves(tx, rx)
    monkeypatch.setattr(hub, "MAX_CONNECTIONS", 8)
    streams = [dial(port) for _ in range(30)]
    eventually(lambda: sum(not has_hung_up(one) for one in streams) <= 8)
    assert_serves(tx, rx)


def test_a_connection_that_makes_no_progress_is_made_anew(monkeypatch):
    monkeypatch.setattr(hub, "_STUCK_MILLISECONDS", 200)
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.closing(hub.Hub()) as own:
        server.settimeout(PATIENCE)
        channel = own.connect(b"DEALER", *server.getsockname(), lambda *_: None)
        with server.accept()[0] as stuck:
            stuck.sendall(zmtp.opening(b"ROUTER"))
            for _ in range(16):  # More than the kernel's buffers take.
                channel.send(bytes(MAX_MESSAGE_BYTES))
            server.accept()[0].close()


def test_a_stream_reads_the_same_however_it_is_cut():
    messages = [b"a", bytes(255), b"\xff" * 256, b"b" * 70_000]
    data = OPENING + b"".join(map(zmtp.frame, messages))
    for step in (1, 7, 64, len(data)):
        parser = zmtp.Parser()
        pieces = (data[at : at + step] for at in range(0, len(data), step))
        assert [message for piece in pieces for message in parser.feed(piece)] == messages


def test_messages_of_every_size_cross_to_libzmq_and_back():
    messages, heard = [bytes(n) for n in (1, 255, 256, 70_000, MAX_MESSAGE_BYTES)], queue.Queue()
    with zmq.Context() as context, contextlib.closing(open_plugin("reservation", "zmq")) as ours:
        context.rcvtimeo, context.linger = PATIENCE * 1000, 0
        with context.socket(zmq.DEALER) as dealer, context.socket(zmq.ROUTER) as router:
            port = ours.listen("127.0.0.1", 0, lambda message, reply: reply(message))
            dealer.connect(f"tcp://127.0.0.1:{port}")
            port = router.bind_to_random_port("tcp://127.0.0.1")
            channel = ours.connect("127.0.0.1", port, heard.put)
            for message in messages:
                dealer.send(message)
                channel.send(message)
                router.send_multipart(router.recv_multipart())
                assert dealer.recv() == heard.get(timeout=PATIENCE) == message
