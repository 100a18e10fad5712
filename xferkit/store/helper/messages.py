"""What an owner and its helper say to each other: MessagePack, each after its 4-byte length."""

from collections.abc import Iterator
from typing import Any

import msgspec


class HelperCall(msgspec.Struct, array_like=True):
    number: int
    method: str
    names: list[str]
    # For a read or a write: which of the shared regions each slot lies in, and where.
    regions: list[int] | None = None
    offsets: list[int] = []
    sizes: list[int] = []


class HelperError(msgspec.Struct, array_like=True):
    """An exception. `kind` names one of xferkit's, or is "ConnectionError"."""

    kind: str
    texts: list[str]


# What a plugin gives is not checked for its type here, so that every message can be decoded.
class Opened(msgspec.Struct, array_like=True, tag=True):
    failure: HelperError | None = None
    evicts: bool = False
    capacity: Any = None
    stats: dict[str, Any] = {}


class Reply(msgspec.Struct, array_like=True, tag=True):
    number: int
    # A text stands for an exception that was returned for that record.
    results: list[Any] | None
    failure: HelperError | None
    evicted: list[Any]
    stats: dict[str, Any]


class Logged(msgspec.Struct, array_like=True, tag=True):
    logger: str
    level: int
    text: str


def pack(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4, "little") + data


def printable(text: object) -> str:
    """A path in an error may hold bytes that are no valid text."""
    return str(text).encode(errors="backslashreplace").decode()


class Unpacker:
    def __init__(self, expected: Any) -> None:
        """`expected` is the type of the messages, or a union of several."""
        self._decoder = msgspec.msgpack.Decoder(expected)
        self._data = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._data += data
        while len(self._data) >= (end := 4 + int.from_bytes(self._data[:4], "little")):
            message = self._decoder.decode(self._data[4:end])
            del self._data[:end]
            yield message
