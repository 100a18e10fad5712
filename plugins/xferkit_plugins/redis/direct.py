"""Talks on a connection's socket: reads the replies to GET straight into slots, and sends changes.

redis-py would copy each record several times, with the GIL held, and spend more time on a command
than the server does. It still makes the connections, and it gets every command that is redirected,
or refused for the time being.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import redis

from xferkit import Slot

Command = Sequence[Any]

_MAX_LINE = 4096
# A value up to this size is copied to the commands around it, which saves a system call.
_SMALL_VALUE = 16 << 10
_SEND_AT = 256 << 10
_SKIP_AT_ONCE = 1 << 20


def get(pool: Any, wanted: Mapping[int, tuple[Command, Slot]], sizes: dict[int, Any]) -> None:
    """Sends one server each GET or GETEX in one round trip. Adds its answers to `sizes`."""
    with _exchange(pool, [command for command, _ in wanted.values()]) as replies:
        for index, (_, slot) in wanted.items():
            line = _line(replies)
            if line == b"$-1":
                sizes[index] = None
            elif not line.startswith(b"-"):
                sizes[index] = _take(replies, _size(line), slot)


def send(pool: Any, commands: Mapping[int, Command], answers: dict[int, Any]) -> None:
    """As `get`, for commands whose reply is a status, a number or a short text."""
    with _exchange(pool, list(commands.values())) as replies:
        for index in commands:
            line = _line(replies)
            if line.startswith((b"+", b":")):
                answers[index] = line[1:]
            elif line.startswith((b"-ERR ", b"-NOPERM ")):
                # A script may have run in part, and would give another answer the second time.
                answers[index] = redis.ResponseError(line[1:].decode(errors="replace"))
            elif not line.startswith(b"-"):
                if len(text := _line(replies)) != _size(line):
                    raise redis.ConnectionError("its reply broke off")
                answers[index] = text


@contextlib.contextmanager
def _exchange(pool: Any, commands: Sequence[Command]) -> Iterator[io.BufferedReader]:
    connection = pool.get_connection()
    try:
        # redis-py has no public way to its socket.
        for piece in _packed(commands):
            connection._sock.sendall(piece)
        with connection._sock.makefile("rb") as replies:
            yield replies
    except BaseException:
        connection.disconnect()  # Or the next call would read the rest of these replies.
        raise
    finally:
        pool.release(connection)


def _packed(commands: Sequence[Command]) -> Iterator[bytes | bytearray | memoryview]:
    """An argument is a str, or else bytes or a view of them."""
    packed = bytearray()
    for command in commands:
        packed += b"*%d\r\n" % len(command)
        for argument in command:
            data = argument.encode() if type(argument) is str else argument
            if len(data) <= _SMALL_VALUE:
                packed += b"$%d\r\n%b\r\n" % (len(data), data)
            else:
                yield packed + b"$%d\r\n" % len(data)
                yield data
                packed = bytearray(b"\r\n")
        if len(packed) > _SEND_AT:
            yield packed
            packed = bytearray()
    yield packed


def _line(replies: io.BufferedReader) -> bytes:
    line = replies.readline(_MAX_LINE)
    if not line.endswith(b"\r\n"):
        raise redis.ConnectionError("its reply broke off")
    return line[:-2]


def _size(line: bytes) -> int:
    if not (line.startswith(b"$") and line[1:].isdigit()):
        raise redis.ConnectionError("its reply broke off")
    return int(line[1:])


def _take(replies: io.BufferedReader, size: int, slot: Slot) -> int:
    if size <= slot.nbytes:
        left = size - replies.readinto(slot.view[:size])
    else:
        left = size
        while left and (skipped := len(replies.read(min(left, _SKIP_AT_ONCE)))):
            left -= skipped
    if left or replies.read(2) != b"\r\n":
        raise redis.ConnectionError("its reply broke off")
    return size
