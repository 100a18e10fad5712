"""Opens a receiver's pools, and replaces those that a late write may still reach."""

import contextlib
import secrets
import time

from xferkit.contracts.push import Revoking
from xferkit.push.driver.base import Driver, Parts, log
from xferkit.push.driver.endpoint import Endpoint
from xferkit.push.driver.listener import Where
from xferkit.push.protocol.grants import Arena
from xferkit.push.protocol.receiver_table import ReceiverTable
from xferkit.regions import aligned
from xferkit.runtime.pool import Pool
from xferkit.runtime.threads import Threads

_RETRY_SECONDS = 1.0


def open_arena(parts: Parts, where: Where) -> Arena:
    endpoint = Endpoint(parts)
    try:
        region = endpoint.allocate(aligned(parts.registry.settings.pool_size))
        descriptor = endpoint.transport.listen(where.host, where.advertised)
        endpoint.stage_in(region)
    except BaseException:
        endpoint.close(doubt=False)
        raise
    revoking = endpoint.offering(Revoking)
    return Arena(secrets.randbits(63), Pool(region), descriptor, revoking, endpoint)


class ArenaKeeper:
    """It works on a thread of its own, because opening and closing a transport may take long."""

    def __init__(self, receiver: Driver, table: ReceiverTable, where: Where) -> None:
        self._receiver, self._table, self._where = receiver, table, where
        self._thread: Threads | None = None
        self._busy = self._closed = False  # The receiver's lock guards these.

    def tick(self) -> None:
        if self._table.arenas.need_upkeep and not (self._busy or self._closed):
            self._thread = Threads.spawn("retire", self._receiver.parts.run, self._replace)
            self._busy = True

    def take_all(self, _: float) -> contextlib.ExitStack:
        """Called under the receiver's lock. Gives what closes every arena."""
        self._closed, stack = True, contextlib.ExitStack()
        for arena in self._table.arenas.take_all():
            doubt = not arena.revoking and bool(arena.tainted or arena.in_use)
            stack.callback(arena.endpoint.close, doubt=doubt)
        if self._thread:
            stack.callback(self._thread.close, self._receiver.parts.registry.settings.timeout)
        return stack

    def _replace(self) -> None:
        """Closes before it opens, so that an idle pool is never held twice."""
        arenas = self._table.arenas
        try:
            with self._receiver:
                retired, another = arenas.take_retired(), arenas.need_another
                self._receiver.counts["retirements"] += len(retired)
            while retired:
                retired.pop().endpoint.close(doubt=True)
            if another and not self._closed:
                arena = open_arena(self._receiver.parts, self._where)
                with self._receiver:
                    if wanted := not self._closed:
                        arenas.add(arena)
                        self._table.admit()
                if not wanted:
                    arena.endpoint.close(doubt=False)
        except Exception as error:
            log.warning("cannot replace the pool that holds quarantined memory: %s", error)
            time.sleep(_RETRY_SECONDS)
        finally:
            self._busy = False
