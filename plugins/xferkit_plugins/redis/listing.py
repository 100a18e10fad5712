"""Goes through the keys under a prefix, without making them look used to the server."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xferkit import Entry
from xferkit_plugins.redis.server import Server, pipelined

_PAGE = 1000
_NAME = re.compile(rb"[0-9a-f]{64}")


def scan(server: Server, prefix: str) -> Iterator[tuple[Any, list[bytes]]]:
    """A server's client, and some of its keys: any number, none included."""
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
    for client in server.primaries():
        cursor = None
        while cursor != 0:
            cursor, found = client.scan(cursor or 0, pattern, _PAGE)
            yield client, found


def pages(server: Server, prefix: str) -> Iterator[list[Entry]]:
    skip = len(prefix.encode())
    for client, found in scan(server, prefix):
        keys = [key for key in found if _NAME.fullmatch(key[skip:])]
        for at in range(0, len(keys), _PAGE):
            yield list(_describe(client, keys[at : at + _PAGE], skip))


def read_starts(server: Server, keys: Sequence[str], nbytes: int) -> list[Any]:
    by_client: dict[Any, list[str]] = defaultdict(list)
    for key in keys:
        by_client[server.client_for(key)].append(key)
    replies: dict[str, Any] = {}
    for client, own in by_client.items():
        commands = [("GETRANGE", key, 0, nbytes - 1) for key in own]
        replies.update(zip(own, _ask_unnoticed(client, commands), strict=True))
    return [replies[key] or None for key in keys]  # An absent key gives an empty reply.


def _describe(client: Any, keys: Sequence[bytes], skip: int) -> Iterator[Entry]:
    """Neither command counts as a use, as STRLEN would. Under an LFU policy the first is refused,
    and a managed service may refuse either."""
    now = time.time()
    idle = _ask_unnoticed(client, [("OBJECT IDLETIME", key) for key in keys])
    sizes = _ask_unnoticed(client, [("MEMORY USAGE", key) for key in keys])
    if any(isinstance(size, Exception) for size in sizes):
        sizes = _ask_unnoticed(client, [("STRLEN", key) for key in keys])
    for key, seconds, size in zip(keys, idle, sizes, strict=True):
        if size:
            used_at = now - seconds if isinstance(seconds, int) else None
            yield key[skip:].decode(), size if isinstance(size, int) else 0, used_at


def _ask_unnoticed(client: Any, commands: Sequence[Sequence[object]]) -> list[Any]:
    """A server older than 7.2 refuses NO-TOUCH, and takes a read for a use all the same."""
    unnoticed = [("CLIENT", "NO-TOUCH", "ON"), *commands, ("CLIENT", "NO-TOUCH", "OFF")]
    return pipelined(client, unnoticed)[1:-1]
