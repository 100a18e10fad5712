"""Frames: a header, a typed body, and a tag that only holders of the secret can make.

A sender says HELLO with a random number, and the receiver's WELCOME echoes it and names a new
random session. Frames in a session are numbered, and each number is accepted once. So a recorded
frame is of no use later, to this receiver or to another.
"""

import enum
import hashlib
import hmac
import struct
from typing import Any, NamedTuple, TypeVar

import msgspec

from xferkit.contracts.push import MAX_MESSAGE_BYTES
from xferkit.push.protocol import messages

T = TypeVar("T")

# Every version keeps this header and the numbers of HELLO and REJECT, to tell of a mismatch.
_HEADER = struct.Struct("!4sHBQQ")
_MAGIC = b"xfer"
_TAG_BYTES = 16
# How many of the latest frame numbers a session remembers, and a mask of as many bits.
_REORDERING = 4096
_WINDOW = (1 << _REORDERING) - 1
# The most bytes of each kind of message that can be large, and how many of those fill a frame.
_SHARES: dict[type, int] = {
    messages.Enclosed: messages.MAX_ENCLOSED_BYTES,
    messages.StillWaiting: 2 * 9 * messages.MAX_SERIALS,
    messages.Renewed: 9 * messages.MAX_SERIALS,
}
_LARGE_BYTES = MAX_MESSAGE_BYTES // 4


class Type(enum.IntEnum):
    HELLO = 0
    REJECT = 1  # Answers a HELLO with the wrong version or tag. Its own tag cannot be checked.
    WELCOME = 2
    STALE = 3  # The receiver does not know this session.
    REQUESTS = 4
    NOTICES = 5
    REPLIES = 6
    MESSAGE = 7
    RECEIPT = 8


_DECODERS: dict[int, msgspec.msgpack.Decoder[Any]] = {
    Type.WELCOME: msgspec.msgpack.Decoder(messages.Welcome),
    Type.REQUESTS: msgspec.msgpack.Decoder(messages.Requests),
    Type.NOTICES: msgspec.msgpack.Decoder(messages.Notices),
    Type.REPLIES: msgspec.msgpack.Decoder(messages.Replies),
    Type.MESSAGE: msgspec.msgpack.Decoder(messages.SmallMessage),
    Type.RECEIPT: msgspec.msgpack.Decoder(messages.MessageReceipt),
}


class Frame(NamedTuple):
    version: int
    type: int
    session: int
    number: int
    # Whether the version and the tag are right. If not, the body has not been parsed.
    authentic: bool
    body: Any


class Wire:
    def __init__(self, secret: str | None) -> None:
        material = (secret or "").encode(errors="surrogatepass")
        key = hashlib.blake2b(material, person=b"xferkit push").digest()
        self._keyed = hashlib.blake2b(key=key, digest_size=_TAG_BYTES)

    def pack(self, type: Type, session: int, number: int, body: object = None) -> bytes:
        header = _HEADER.pack(_MAGIC, messages.VERSION, type, session, number)
        data = header + msgspec.msgpack.encode(body)
        # A stranger can ask for a REJECT, and must get nothing to test guesses against.
        return data + (bytes(_TAG_BYTES) if type is Type.REJECT else self._tag(data))

    def unpack(self, data: bytes) -> Frame | None:
        """None for garbage."""
        if not _HEADER.size <= len(data) <= MAX_MESSAGE_BYTES:
            return None
        magic, version, type, session, number = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            return None
        signed, tag = data[:-_TAG_BYTES], data[-_TAG_BYTES:]
        authentic = version == messages.VERSION and hmac.compare_digest(self._tag(signed), tag)
        body = None
        if authentic and type in _DECODERS:
            try:
                body = _DECODERS[type].decode(signed[_HEADER.size :])
            except (msgspec.DecodeError, ValueError, RecursionError):
                return None
        return Frame(version, type, session, number, authentic, body)

    def _tag(self, data: bytes) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(data)
        return keyed.digest()


class Session:
    """One end's frame numbers."""

    def __init__(self, wire: Wire, id: int) -> None:
        self.id = id
        self._wire = wire
        self._sent = 0
        self._highest = 0
        self._seen = 1  # Bit `i` stands for the number `_highest - i`.

    def pack(self, type: Type, body: object) -> bytes:
        self._sent += 1
        return self._wire.pack(type, self.id, self._sent, body)

    def accept(self, number: int) -> bool:
        """False for a number that was seen before, or is too old to tell."""
        if number > self._highest:
            ahead = min(number - self._highest, _REORDERING)
            self._seen = (self._seen << ahead | 1) & _WINDOW
            self._highest = number
            return True
        behind = self._highest - number
        if behind >= _REORDERING or self._seen >> behind & 1:
            return False
        self._seen |= 1 << behind
        return True


def batches(items: list[T]) -> list[list[T]]:
    """Cuts a list of messages into runs that each fit in a frame."""
    if len(items) == 1:  # As for most small pushes.
        return [items]
    runs, start, large = [], 0, 0
    for stop, item in enumerate(items, 1):
        large += _SHARES.get(type(item), 0)
        if stop == len(items) or stop - start == messages.MAX_BATCH or large >= _LARGE_BYTES:
            runs.append(items[start:stop])
            start, large = stop, 0
    return runs
