"""No frames, even signed ones, make a receiver or a sender raise, leak, or leave its pool.

No mutator finds a tag, so an input is a list of a type byte and a body, and each is signed here.
"""

import itertools
import types

import msgspec

from xferkit.config.settings import Settings
from xferkit.push.driver.listener import Gate
from xferkit.push.driver.peer import Peer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol import wire
from xferkit.push.protocol.grants import Arena, Arenas
from xferkit.push.protocol.incoming import Receive
from xferkit.push.protocol.outgoing import Transfer, WriteResult
from xferkit.push.protocol.receiver_table import ReceiverTable
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.push.protocol.wire import Type, Wire
from xferkit.runtime.pool import Pool
from xferkit.staging.regions import Region
from xferkit.staging.sections import Sections

_NEXT = b"\xc1\xc1"  # Parts the frames of an input. msgpack never uses this byte as a type.
_WIRE = Wire("secret")
_SETTINGS = Settings(transport="tcp")
_REGION = Region.allocate(64 << 10)
_WELCOME = m.Welcome(b"card", m.Terms(1, 4.0, "tcp", "zmq", 7400, True))
_KIND = m.ValueKind("int64", (5000,))
_PACKED = Sections.of([bytes(4096)])


def _seed(*frames):
    return _NEXT.join(bytes([type]) + msgspec.msgpack.encode(body) for type, body in frames)


def _replies(*replies):
    return Type.REPLIES, m.Replies(list(replies), {1: b"descriptor"})


SEEDS = [
    _seed(
        (Type.REQUESTS, [m.Reserve(1, "a", *_KIND), m.Reserve(2, "b", "bool", (0, 3), True)]),
        (Type.NOTICES, [m.Written(1, 0, 2), m.Written(1, 2, 2), m.Written(2, 0, 2)]),
        (Type.REQUESTS, [m.Renew(1), m.Reserve(3, "c", *_KIND), m.Reserve(4, "d", *_KIND)]),
        (Type.NOTICES, [m.Written(1, 1, 2), m.Written(3, 0, 1)]),
    ),
    _seed(
        (Type.REQUESTS, [m.Reserve(1, "x", "uint8", (9,)), m.Cancel(1)]),
        (Type.NOTICES, [m.Abandoned(1, True)]),
    ),
    _seed(
        (Type.REQUESTS, [m.Enclosed(1, "a", "uint8", (2,), False, b"ab", 2)]),
        (Type.REQUESTS, [m.Reserve(2, "b", *_KIND), m.StillWaiting(0, [2, 3], [1, 2])]),
        (Type.WELCOME, _WELCOME),
        _replies(m.Queued(1, m.Wait.ROOM), m.Renewed(0, [1, 2])),
    ),
    _seed(
        (Type.WELCOME, _WELCOME),
        _replies(m.Queued(1, m.Wait.ROOM), m.Granted(1, 1, 1, 0, b"t", 1 << 14, 2, 0)),
        _replies(m.Granted(1, 1, 1, 0, b"t", 1 << 14, 2, 2)),
        _replies(m.Delivered(1), m.Refused(2, "no"), m.Released(2)),
    ),
    _seed(  # Packed fragments, both ways.
        (Type.REQUESTS, [m.Reserve(1, "a", *_KIND), m.Reserve(2, "b", "int64", (2000,))]),
        (Type.NOTICES, [m.Written(1, 0, bytes(_PACKED)), m.Written(1, 2, bytes(_PACKED))]),
        (Type.NOTICES, [m.Written(1, 1, 2), m.Written(2, 0, bytes(_PACKED))]),
        (Type.WELCOME, _WELCOME),
        _replies(m.Granted(1, 1, 1, 0, b"t", 1 << 14, 4, 0, True), m.Delivered(1)),
    ),
    _seed(  # A grant whose fragment size changes.
        (Type.WELCOME, _WELCOME),
        _replies(m.Granted(1, 1, 1, 0, b"t", 4096, 1, 0)),
        _replies(m.Granted(1, 1, 1, 0, b"t", 1 << 14, 4, 2)),
    ),
    _WIRE.pack(Type.HELLO, 0, 5),
    _seed((Type.REQUESTS, None)) + _NEXT + b"\x04" + b"\x91" * 3000,
]
WORDS = [_NEXT, b"xfer", b"\xcf" + b"\xff" * 8, b"\xce\x00\x10\x00\x00", b"\xdd\xff\xff\xff\xff"]
WORDS += (msgspec.msgpack.encode(one.__name__) for one in (*m._About.__subclasses__(), m.Enclosed))


def check(data):
    stranger = _WIRE.unpack(data)
    if stranger and not stranger.authentic:
        assert stranger.body is None
        assert not Gate(_WIRE).admit(stranger, Type.REQUESTS, lambda _: None)

    receiving, sending = _Receiving(), _Sending()
    for now, part in enumerate(filter(None, data.split(_NEXT)[:16]), 1):
        header = wire._HEADER.pack(b"xfer", m.VERSION, part[0] % 10, receiving.session, now)
        signed = header + part[1:]
        if frame := _WIRE.unpack(signed + _WIRE._tag(signed)):
            receiving.hear(frame, now)
            sending.hear(frame, now)
    for now in (100, 200, 300):
        receiving.table.tick(now)
        sending.table.tick(now)
    table = receiving.table
    assert not table.incoming and not table.receives
    assert table.arenas.stats()["pool_used_bytes"] == table.arenas.stats()["quarantined_bytes"]
    assert not sending.table.live and not sending.peer.deliveries


class _Receiving:
    def __init__(self):
        self.table = ReceiverTable(1, Arenas(Arena(1, Pool(_REGION), b"", None)), 4, 4)
        self.table.unpacks = True
        self.table.receive(Receive("a", _KIND, 8, 0, unpacks=True), 0)
        self.table.receive(Receive("b", None, 8, 0), 0)
        self._gate, said = Gate(_WIRE), []
        self._gate.terms = _WELCOME.terms
        self._gate.admit(_HELLO, Type.REQUESTS, said.append)
        self.session = wire._HEADER.unpack_from(said[0])[3]

    def hear(self, frame, now):
        table = self.table
        reply = None if frame.type == Type.NOTICES else lambda _: None
        expected = Type.REQUESTS if reply else Type.NOTICES
        if self._gate.admit(frame, expected, reply) and frame.type == expected:
            for message in frame.body:
                table.on_message(frame.session, message, now)
        while job := table.checks.take(2):
            for slot, digest in zip(job.slots, job.digests, strict=True):
                assert isinstance(digest, int) or digest.fits(slot.nbytes)
            table.on_check(job, job.digests[0] != 1, now)
        assert table.counts["bytes_received"] >= 0
        table.tick(now)
        for replies in wire.batches(table.replies.pop(frame.session, [])):
            # Whatever it was told, what it answers must be readable.
            assert _WIRE.unpack(_WIRE.pack(Type.REPLIES, 0, 0, m.Replies(replies, {})))


class _Nowhere:
    """A notify plugin and its channel, and a sender and its writer."""

    stopped = False

    def connect(self, host, port):
        assert 0 < port <= 65535
        return self

    def new_writer(self, *_):
        return self

    def close(self, *_):
        pass

    forget = tick_soon = close


class _Sending:
    def __init__(self):
        self.table = table = SenderTable(4, itertools.count(1).__next__)
        for id in "ab":
            transfer = table.begin(Transfer(id, _KIND, _KIND.measure(), ("peer:1",)), 0)
            table.supply(transfer, 0)
            table.source_ready(transfer, 0)
        self.peer = table.peers["peer:1"]
        control = types.SimpleNamespace(settings=_SETTINGS, wire=_WIRE)
        self._peer = Peer(control, _Nowhere(), table, self.peer, _Nowhere())

    def hear(self, frame, now):
        table, peer = self.table, self.peer
        self._peer._nonce = frame.number  # No mutator finds that either.
        self._peer.hear(frame, now)
        for pool in list(peer.ready):
            for fragment in peer.take_batch(pool, 64 << 10):
                assert 0 <= fragment.start < fragment.start + fragment.nbytes <= _KIND.measure()
                packed = fragment.may_be_packed and _PACKED.fits(fragment.nbytes)
                table.on_write(fragment, WriteResult(_PACKED if packed else 2), now)
        for notices in wire.batches(peer.notices):
            assert _WIRE.unpack(_WIRE.pack(Type.NOTICES, 0, 0, notices))
        table.tick(now)


_HELLO = _WIRE.unpack(_WIRE.pack(Type.HELLO, 0, 5))
