"""Sends all the commands of a call in one round trip: as a pipeline, or several side by side.

In a cluster, redis-py splits a pipeline among the nodes, and follows MOVED and ASK.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import redis

from xferkit import Slot, Threads, TransferError
from xferkit_plugins.redis import direct, listing
from xferkit_plugins.redis.options import Options
from xferkit_plugins.redis.server import ERRORS, Server

log = logging.getLogger("xferkit.redis")

# A call gets a further connection for each this many bytes.
_BYTES_PER_CONNECTION = 8 << 20
# Replies that say nothing of their record: the server is busy, loading or failing over.
_NOT_NOW = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.exceptions.ClusterError,
)


class RedisStorage:
    def __init__(self, options: Options, read_only: bool) -> None:
        self._prefix, self._connections = options.prefix, options.connections
        self._server = server = Server(options)
        # Enough for several calls at once, so that none waits for another's round trip.
        self._threads = Threads("redis", 16 * options.connections)
        self._closed, self._read_only = False, read_only
        # The commands, and what follows the key or the value in each.
        self._get, self._get_ending = "GET", list[str]()
        self._set_ending: list[str] = []
        if not read_only and not server.evicts():
            log.warning(
                'storage "redis": %s never evicts these records, so it will fill up. Set its '
                "maxmemory, and its maxmemory-policy to allkeys-lru or allkeys-lfu.",
                server.address,
            )

    def expire_after(self, seconds: float) -> None:
        """The server does it. A load renews the record, unless this tier may change nothing."""
        self._set_ending = ["PX", str(math.ceil(seconds * 1000))]
        if not self._read_only:
            self._get, self._get_ending = "GETEX", self._set_ending

    def contains(self, names: Sequence[str]) -> list[bool]:
        replies = self._ask("EXISTS", names)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return [reply == 1 for reply in replies]

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        return self._side_by_side(lambda part: self._read(names[part], slots[part]), slots)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def write_some(part: slice) -> list[Exception | None]:
            views = [slot.view for slot in slots[part]]
            return _errors(self._ask("SET", names[part], views, ending=self._set_ending))

        return self._side_by_side(write_some, slots)

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return _errors(self._ask("DEL", names))

    def pages(self) -> Iterator[list[tuple[str, int, float | None]]]:
        try:
            yield from listing.pages(self._server, self._prefix)
        except ERRORS as error:
            raise ConnectionError(self._describe(error)) from None

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | Exception | None]:
        try:
            keys = [self._prefix + name for name in names]
            replies = listing.read_starts(self._server, keys, nbytes)
        except ERRORS as error:
            raise ConnectionError(self._describe(error)) from None
        return [self._refusal(one) if isinstance(one, Exception) else one for one in replies]

    def stats(self) -> dict[str, str]:
        mode = "cluster" if self._server.in_cluster else "single"
        return {"server": self._server.address, "mode": mode}

    def close(self) -> None:
        self._closed = True
        self._threads.close(timeout=0.2)
        self._server.client.close()

    def _read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        results: dict[int, Any] = {}
        by_node: dict[Any, dict[int, tuple[Sequence[str], Slot]]] = defaultdict(dict)
        try:
            for index, name in enumerate([] if self._closed else names):
                key = self._prefix + name
                by_node[self._server.pool_for(key)][index] = (
                    (self._get, key, *self._get_ending),
                    slots[index],
                )
            self._threads.map(lambda pool: direct.get(pool, by_node[pool], results), [*by_node])
        except (TimeoutError, redis.TimeoutError) as error:
            raise ConnectionError(self._describe(error)) from None
        except ERRORS:
            pass  # The pipeline below connects anew, follows a cluster's changes, or says why not.
        if left := [index for index in range(len(names)) if index not in results]:
            replies = self._ask(self._get, [names[i] for i in left], ending=self._get_ending)
            for index, reply in zip(left, replies, strict=True):
                if isinstance(reply, bytes) and len(reply) <= slots[index].nbytes:
                    slots[index].view[: len(reply)] = reply
                results[index] = len(reply) if isinstance(reply, bytes) else reply
        return [results[index] for index in range(len(names))]

    def _side_by_side(self, work: Callable[[slice], list[Any]], slots: Sequence[Slot]) -> list[Any]:
        wanted = math.ceil(sum(slot.nbytes for slot in slots) / _BYTES_PER_CONNECTION)
        step = max(math.ceil(len(slots) / max(min(wanted, self._connections), 1)), 1)
        parts = [slice(start, start + step) for start in range(0, len(slots), step)]
        return list(itertools.chain.from_iterable(self._threads.map(work, parts)))

    def _ask(
        self,
        command: str,
        names: Sequence[str],
        *values: Sequence[memoryview],
        ending: Sequence[str] = (),
    ) -> list[Any]:
        """Each command's reply, or an exception for one that was refused."""
        if self._closed:
            raise TransferError("it is closed")
        try:
            with self._server.client.pipeline(transaction=False) as pipeline:
                for name, *value in zip(names, *values, strict=True):
                    pipeline.execute_command(command, self._prefix + name, *value, *ending)
                replies = pipeline.execute(raise_on_error=False)
        except ERRORS as error:
            raise ConnectionError(self._describe(error)) from None
        return [self._refusal(one) if isinstance(one, Exception) else one for one in replies]

    def _refusal(self, reply: Exception) -> Exception:
        """The error of one record. Raises if the reply concerns the whole server."""
        if isinstance(reply, redis.ReadOnlyError):
            # After a failover the same name leads to the new primary. Reads still work here.
            self._server.reconnect()
            raise TransferError(self._describe(reply))
        if isinstance(reply, _NOT_NOW) or str(reply).startswith("BUSY"):
            raise ConnectionError(self._describe(reply))
        return TransferError(self._describe(reply))

    def _describe(self, error: Exception) -> str:
        return ". ".join(self._server.explain(error))


def _errors(replies: Sequence[object]) -> list[Exception | None]:
    return [reply if isinstance(reply, Exception) else None for reply in replies]
