"""The bytes here are those that release 0.1.0 sends and expects. They must never be changed."""

import contextlib
import hashlib
import socket
import struct

import msgspec
import pytest
import torch
import zmq

from tests.push.party import PATIENCE
from xferkit import Address
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.wire import Type, Wire

SECRET, DATA = "secret", b"12345678"
HELLO = bytes.fromhex(
    "7866657200010000000000000000000000000000000007c00252773cbec6eedebfc740108c2af13e"
)
QUESTION = bytes.fromhex(
    "79f3692273bf1a2a0192008ea17a0cfb63402cabd2781e1ad6960a0f7126afd2"
    "000102030405060708090a0b0c0d0e0f"
)
ANSWER = bytes.fromhex("95c779756b8fd309666cf5de6955a11c89a14f20c0b61102cee13a081fb5cd4863617264")
RESERVE = b"\x91\x96\xa7Reserve\t\xa2id\xa5uint8\x91\x08\xc2"
WRITTEN = b"\x91\x94\xa7Written\t\x00\xcfb\xe2\x9bL\xad\x9e.\xf6"
BODIES = [
    (
        Type.WELCOME,
        b"\x95\x05\xcb@>\x00\x00\x00\x00\x00\x00\xa3tcp\xa3zmq\xcd\x1c\xe9",
        m.Welcome(5, 30.0, "tcp", "zmq", 7401),
    ),
    (Type.REQUESTS, RESERVE, [m.Reserve(9, "id", "uint8", (8,))]),
    (Type.REQUESTS, b"\x91\x92\xa5Renew\t", [m.Renew(9)]),
    (Type.REQUESTS, b"\x91\x92\xa6Cancel\t", [m.Cancel(9)]),
    (Type.NOTICES, WRITTEN, [m.Written(9, 0, 0x62E29B4CAD9E2EF6)]),
    (Type.NOTICES, b"\x91\x93\xa9Abandoned\t\xc2", [m.Abandoned(9, False)]),
    (
        Type.REPLIES,
        b"\x92\x95\x93\xa6Queued\t\x00\x99\xa7Granted\t\x05\x06\xcd\x10\x00\xc4\x05token"
        b"\xce\x00\x10\x00\x00\x01\x00\x92\xa9Delivered\t\x93\xa7Refused\t\xa2no\x92\xa8Released\t"
        b"\x81\x06\xc4\ndescriptor",
        m.Replies(
            [
                m.Queued(9, m.Wait.ROOM),
                m.Granted(9, 5, 6, 4096, b"token", 1 << 20, 1, 0),
                m.Delivered(9),
                m.Refused(9, "no"),
                m.Released(9),
            ],
            {6: b"descriptor"},
        ),
    ),
]
HEADER = struct.Struct("!4sHBQQ")


def signed(type, session, number, body):
    key = hashlib.blake2b(SECRET.encode(), person=b"xferkit push").digest()
    data = HEADER.pack(b"xfer", 1, type, session, number)
    data += body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
    return data + hashlib.blake2b(data, key=key, digest_size=16).digest()


def opened(frame):
    """Its type, session, number and body."""
    type, session, number = HEADER.unpack_from(frame)[2:]
    assert frame == signed(type, session, number, frame[HEADER.size : -16])
    return type, session, number, msgspec.msgpack.decode(frame[HEADER.size : -16])


@pytest.fixture
def libzmq():
    """Opens sockets of the library that the release sends with."""
    context, sockets = zmq.Context(), []
    context.rcvtimeo = PATIENCE * 1000
    yield lambda kind: sockets.append(context.socket(kind)) or sockets[-1]
    context.destroy(linger=0)


@pytest.mark.parametrize(("type", "body", "meaning"), BODIES, ids=range(len(BODIES)))
def test_each_message_reads_and_is_written_as_it_was(type, body, meaning):
    wire = Wire(SECRET)
    assert wire.pack(Type.HELLO, 0, 7) == signed(0, 0, 7, None) == HELLO
    assert wire.unpack(signed(type, 3, 1, body)).body == meaning
    # The release skips a field that follows the ones that it knows.
    grown = body.replace(b"\x93\xa6Queued\t\x00", b"\x94\xa6Queued\t\x00\x00")
    grown = b"\x96" + body[1:] + b"\x90" if type is Type.WELCOME else grown
    assert wire.pack(type, 3, 1, meaning) == signed(type, 3, 1, grown)


def test_a_released_sender_greets_and_pushes(connect, libzmq):
    rx = connect(listen="127.0.0.1:0", secret=SECRET)
    rx.introduce(b"card")
    requests, notices = libzmq(zmq.DEALER), libzmq(zmq.PUSH)
    requests.connect(f"tcp://{rx.address}")
    requests.send(QUESTION)
    assert requests.recv() == ANSWER
    requests.send(HELLO)
    type, session, nonce, welcome = opened(requests.recv())
    assert (type, nonce, welcome[2:4]) == (2, 7, ["tcp", "zmq"])
    requests.send(signed(4, session, 1, RESERVE))
    [(name, _, _, pool, offset, token, *_)], descriptors = opened(requests.recv())[3]
    assert name == "Granted"

    port, key = struct.unpack("!H16s", descriptors[pool])
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as stream:
        stream.sendall(key + struct.pack("!I16sQQ", 1, token, offset, len(DATA)) + DATA)
        assert stream.recv(1) + stream.recv(1) == b"\0\0"
    notices.connect(f"tcp://127.0.0.1:{welcome[4]}")
    notices.send(signed(5, session, 2, WRITTEN))
    assert opened(requests.recv())[3][0] == [["Delivered", 9]]
    assert bytes(rx.receive("id").result(PATIENCE).numpy()) == DATA


def test_a_released_receiver_is_pushed_to(connect, libzmq):
    requests, notices = libzmq(zmq.ROUTER), libzmq(zmq.PULL)
    port, notify_port = (one.bind_to_random_port("tcp://127.0.0.1") for one in (requests, notices))
    value = torch.tensor(list(DATA), dtype=torch.uint8)
    future = connect(secret=SECRET).push("id", value, to=str(Address("127.0.0.1", port)))
    route, hello = requests.recv_multipart()
    welcome = [5, 1000.0, "tcp", "zmq", notify_port]
    requests.send_multipart([route, signed(2, 3, opened(hello)[2], welcome)])
    while (request := opened(requests.recv_multipart()[1]))[0] == 0:
        pass
    [(name, serial, *what)] = request[3]
    assert (name, what) == ("Reserve", ["id", "uint8", [8], False])

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        descriptor = struct.pack("!H16s", server.getsockname()[1], b"k" * 16)
        grant = ["Granted", serial, 5, 6, 4096, b"t" * 16, 1 << 20, 1, 0]
        requests.send_multipart([route, signed(6, 3, 1, [[grant], {6: descriptor}])])
        with contextlib.closing(server.accept()[0]) as stream:
            for expected in (b"k" * 16, struct.pack("!I16sQQ", 1, b"t" * 16, 4096, 8) + DATA):
                assert stream.recv(len(expected), socket.MSG_WAITALL) == expected
                stream.sendall(b"\0")
    assert opened(notices.recv())[3] == [["Written", serial, 0, 0x62E29B4CAD9E2EF6]]
    requests.send_multipart([route, signed(6, 3, 2, [[["Delivered", serial]], {}])])
    assert future.result(PATIENCE) is None
