"""Sends the commands for all the records of a call at once: as a pipeline, or several side by side.

In a cluster, redis-py splits a pipeline among the nodes, and follows MOVED and ASK.
"""

import contextlib
import itertools
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import redis

from xferkit import Entry, Slot, Threads, TransferError
from xferkit_plugins.redis import direct, listing
from xferkit_plugins.redis.changes import RedisChanges
from xferkit_plugins.redis.direct import Command
from xferkit_plugins.redis.eviction import Eviction
from xferkit_plugins.redis.options import Options
from xferkit_plugins.redis.server import ERRORS, Server, pipelined

log = logging.getLogger("xferkit.redis")

# A call gets a further connection for each this many bytes.
_BYTES_PER_CONNECTION = 8 << 20
# Replies that say nothing of their record: the server is busy, loading or failing over.
_NOT_NOW = (redis.ConnectionError, redis.TimeoutError, redis.exceptions.ClusterError)
# How a server says that it will not run a command, or the scripts of `RedisChanges`.
_NOT_ALLOWED = re.compile(r"permission|can't run this command|unknown command|same slot", re.I)
# After a read could not renew its record, reads do not try to for so many seconds.
_PAUSE_IN_RENEWING = 5.0


class RedisStorage:
    def __init__(self, options: Options, read_only: bool) -> None:
        self._prefix, self._connections = options.prefix, options.connections
        self._server = server = Server(options)
        # Enough for several calls at once, so that none waits for another's round trip.
        self._threads = Threads("redis", 16 * options.connections)
        self._closed, self._read_only = False, read_only
        self._changes: RedisChanges | None = None
        # A proxy may spread the keys of one script over several servers.
        if not server.is_proxy:
            self._changes = RedisChanges(self._send_directly, options.prefix, server.in_cluster)
        elif not read_only:
            self._warn_of_late_commands("it is a proxy")
        # From when on a read renews its record. Until then `touch` does.
        self._renews_from = math.inf
        self._ttl_ms: str | None = None
        self._may_touch, self._has_warned_of_touch = not read_only, False
        # The records that the server has seen used just now, which need no `touch` for a while.
        self._fresh, self._fresh_until, self._fresh_seconds = set[str](), 0.0, 1.0
        self._eviction = None if read_only else Eviction(server)

    def expire_after(self, seconds: float) -> None:
        """The server expires the records. A load renews one, unless this tier is read-only."""
        self._ttl_ms = str(math.ceil(seconds * 1000))
        self._fresh_seconds = min(seconds / 10, 1.0)
        if not self._read_only:
            self._renews_from = 0.0

    def contains(self, names: Sequence[str]) -> list[bool]:
        replies = self._explained(self._send([("EXISTS", key) for key in self._keys(names)]))
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return [reply == 1 for reply in replies]

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        return self._side_by_side(lambda part: self._read(names[part], slots[part]), slots)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def write_some(part: slice) -> list[Exception | None]:
            return self._change(names[part], [slot.view for slot in slots[part]])

        if self._eviction and not self._ttl_ms:
            try:
                self._eviction.check_lasting_save(sum(slot.nbytes for slot in slots))
            except TransferError as error:
                return [error] * len(names)  # To raise it would hold up deletes too.
        errors = self._side_by_side(write_some, slots)
        self._freshen([name for name, error in zip(names, errors, strict=True) if not error])
        return errors

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return self._change(names, None)

    def touch(self, names: Sequence[str]) -> None:
        """With `ttl` it renews them too. The server notes a use only to the second."""
        if not (self._may_touch and (names := self._freshen(names))):
            return
        command, *ending = ("PEXPIRE", self._ttl_ms) if self._ttl_ms else ("TOUCH",)
        keys = self._keys(names)[::-1]
        replies = self._send_directly([(command, key, *ending) for key in keys], keys)
        refusal = next((one for one in replies if isinstance(one, Exception)), None)
        if not refusal:
            return
        # A server that takes no writes renews nothing either, and that fails no load.
        self._raise_if_unreachable(refusal)
        if _NOT_ALLOWED.search(str(refusal)):
            self._may_touch = False
        if not self._has_warned_of_touch:
            self._has_warned_of_touch = True
            log.warning(
                'storage "redis" cannot run %s, so the server may drop records that are in use: %s',
                *(command, self._describe(refusal)),
            )

    def pages(self) -> Iterator[list[Entry]]:
        with self._talking():
            yield from listing.pages(self._server, self._prefix)

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | Exception | None]:
        with self._talking():
            replies = listing.read_starts(self._server, self._keys(names), nbytes)
        return self._explained(replies)

    def drop_unfinished(self) -> None:
        """Removes the queues and drafts that killed writers have left, before they expire."""
        with self._talking():
            for _, keys in listing.scan(self._server, self._prefix + "{"):
                self._send([("DEL", key) for key in keys])

    def stats(self) -> dict[str, str]:
        mode = "cluster" if self._server.in_cluster else "single"
        return {"server": self._server.address, "mode": mode}

    def close(self) -> None:
        self._closed = True
        self._threads.close(timeout=0.2)
        self._server.client.close()

    def _freshen(self, names: Sequence[str]) -> list[str]:
        """Notes that these are used now, and gives those that had not just been."""
        if (now := time.monotonic()) > self._fresh_until:
            self._fresh, self._fresh_until = set(), now + self._fresh_seconds
        others = list(itertools.filterfalse(self._fresh.__contains__, names))
        self._fresh.update(others)
        return others

    def _read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        """GETEX renews a record, but counts as a write. What it does not get is left to GET."""
        keys, renews = self._keys(names), time.monotonic() >= self._renews_from
        commands = [("GETEX", key, "PX", self._ttl_ms) if renews else ("GET", key) for key in keys]
        results = self._on_each_node(direct.get, keys, list(zip(commands, slots, strict=True)))
        if renews or not self._ttl_ms:
            self._freshen([names[index] for index in results])
        if left := [index for index in range(len(names)) if index not in results]:
            if renews:
                self._renews_from = time.monotonic() + _PAUSE_IN_RENEWING
            replies = self._explained(self._send([("GET", keys[index]) for index in left]))
            for index, reply in zip(left, replies, strict=True):
                if isinstance(reply, bytes) and len(reply) <= slots[index].nbytes:
                    slots[index].view[: len(reply)] = reply
                results[index] = len(reply) if isinstance(reply, bytes) else reply
        return [results[index] for index in range(len(names))]

    def _send_directly(self, commands: Sequence[Command], keys: Sequence[str]) -> list[Any]:
        replies = self._on_each_node(direct.send, keys, commands)
        if left := [index for index in range(len(keys)) if index not in replies]:
            replies.update(zip(left, self._send([commands[i] for i in left]), strict=True))
        return [replies[index] for index in range(len(keys))]

    def _on_each_node(
        self, exchange: Callable[..., None], keys: Sequence[str], requests: Sequence[Any]
    ) -> dict[int, Any]:
        """The answers by index. Requests that have none are left to a pipeline, which connects
        anew, follows a cluster's changes, or says why not."""
        answers: dict[int, Any] = {}
        by_node: dict[Any, dict[int, Any]] = defaultdict(dict)
        try:
            for index, key in enumerate([] if self._closed else keys):
                by_node[self._server.client_for(key).connection_pool][index] = requests[index]
            self._threads.map(lambda pool: exchange(pool, by_node[pool], answers), [*by_node])
        except (TimeoutError, redis.TimeoutError) as error:
            raise ConnectionError(self._describe(error)) from None
        except ERRORS:
            pass
        return answers

    def _side_by_side(self, work: Callable[[slice], list[Any]], slots: Sequence[Slot]) -> list[Any]:
        wanted = math.ceil(sum(slot.nbytes for slot in slots) / _BYTES_PER_CONNECTION)
        step = max(math.ceil(len(slots) / max(min(wanted, self._connections), 1)), 1)
        parts = [slice(start, start + step) for start in range(0, len(slots), step)]
        return list(itertools.chain.from_iterable(self._threads.map(work, parts)))

    def _change(
        self, names: Sequence[str], values: Sequence[memoryview] | None
    ) -> list[Exception | None]:
        """Stores the values, or with None deletes the records."""
        keys, refusal = self._keys(names), None
        if changes := self._changes:
            errors = changes.apply(keys, values, self._ttl_ms)
            refusal = next((one for one in errors if one and _NOT_ALLOWED.search(str(one))), None)
            if not refusal:
                return self._explained(errors)
        commands: list[Command] = [("DEL", key) for key in keys]
        if values is not None:
            ending = ["PX", self._ttl_ms] if self._ttl_ms else []
            commands = [("SET", *pair, *ending) for pair in zip(keys, values, strict=True)]
        replies = self._send_directly(commands, keys)
        errors = [one if isinstance(one, Exception) else None for one in replies]
        if refusal and not any(errors) and self._changes:
            self._changes = None
            self._warn_of_late_commands(self._describe(refusal))
        return self._explained(errors)

    def _warn_of_late_commands(self, reason: str) -> None:
        log.warning(
            'storage "redis" cannot run its scripts, so a save or a delete that times out may '
            "still undo a later one: %s",
            reason,
        )

    def _keys(self, names: Sequence[str]) -> list[str]:
        return [self._prefix + name for name in names]

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """Whatever the client raises here says that the server cannot be reached."""
        try:
            yield
        except ERRORS as error:
            raise ConnectionError(self._describe(error)) from None

    def _send(self, commands: Sequence[Command]) -> list[Any]:
        """Each command's reply, or an exception for one that was refused."""
        if self._closed:
            raise TransferError("it is closed")
        with self._talking():
            replies = pipelined(self._server.client, commands)
        for reply in replies:
            if isinstance(reply, _NOT_NOW):
                raise ConnectionError(self._describe(reply))
        return replies

    def _explained(self, replies: Sequence[Any]) -> list[Any]:
        return [self._refusal(one) if isinstance(one, Exception) else one for one in replies]

    def _refusal(self, reply: Exception) -> Exception:
        """The error of one record. Raises if the reply concerns the whole server."""
        if isinstance(reply, redis.ReadOnlyError):
            # After a failover the same name leads to the new primary. Reads still work here.
            self._server.reconnect()
            raise TransferError(self._describe(reply))
        self._raise_if_unreachable(reply)
        return TransferError(self._describe(reply))

    def _raise_if_unreachable(self, reply: Exception) -> None:
        if isinstance(reply, _NOT_NOW) or str(reply).startswith("BUSY"):
            raise ConnectionError(self._describe(reply))

    def _describe(self, error: Exception) -> str:
        return ". ".join(self._server.explain(error))
