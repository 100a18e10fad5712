"""Reads the replies to GET from the socket straight into slots.

redis-py would copy each record several times, with the GIL held. It still makes the connections,
and it gets every key whose reply is anything but a value or an absence.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import redis

from xferkit import Slot

_MAX_LINE = 4096
_SKIP_AT_ONCE = 1 << 20


def get(
    pool: Any, wanted: Mapping[int, tuple[Sequence[str], Slot]], sizes: dict[int, int | None]
) -> None:
    """Sends one server each GET or GETEX in one round trip. Adds its answers to `sizes`."""
    connection = pool.get_connection()
    try:
        commands = connection.pack_commands([command for command, _ in wanted.values()])
        connection.send_packed_command(commands)
        # redis-py has no public way to its socket.
        with connection._sock.makefile("rb") as replies:
            for index, (_, slot) in wanted.items():
                line = replies.readline(_MAX_LINE)
                if line == b"$-1\r\n":
                    sizes[index] = None
                elif line.startswith(b"$") and line.endswith(b"\r\n") and line[1:-2].isdigit():
                    sizes[index] = _take(replies, int(line[1:-2]), slot)
                elif not (line.startswith(b"-") and line.endswith(b"\r\n")):
                    raise redis.ConnectionError("its reply broke off")
    except BaseException:
        connection.disconnect()  # Or the next call would read the rest of these replies.
        raise
    finally:
        pool.release(connection)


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
