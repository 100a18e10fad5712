"""Decides which of a receiver's pools have a writer."""

from collections.abc import Callable, Mapping

from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import PeerState


class Writers:
    """Used under the sender's lock."""

    def __init__(
        self, peer: PeerState, timeout: float, new: Callable[[int, bytes], Writer]
    ) -> None:
        self._peer = peer
        self._timeout = timeout
        self._new = new
        self._descriptors: dict[int, bytes] = {}
        self._writers: dict[int, Writer] = {}
        # The pool of the latest grant keeps its writer, since the next grant is likely there too.
        self.kept_pool: int | None = None
        self._granted_at = 0.0

    def get(self, pool: int) -> Writer:
        writer = self._writers.get(pool)
        if writer is None or writer.stopped:
            if writer:
                writer.close()
            writer = self._writers[pool] = self._new(pool, self._descriptors[pool])
        return writer

    def prepare_for(self, reply: m.Reply, descriptors: Mapping[int, bytes], now: float) -> bool:
        """Called before the table hears a reply. False if the reply cannot be acted on."""
        if isinstance(reply, m.Queued) and now - self._granted_at > self._timeout / 2:
            # The receiver may lack the memory for a new pool until its retired one is unmapped.
            self.kept_pool = None
        elif isinstance(reply, m.Granted) and (delivery := self._peer.deliveries.get(reply.serial)):
            if reply.pool not in descriptors:
                return False
            self._descriptors[reply.pool] = descriptors[reply.pool]
            if delivery.grant is None:
                self.kept_pool, self._granted_at = reply.pool, now
                self.get(reply.pool)  # It connects while the value is still being computed.
        return True

    def close_unused(self, now: float) -> None:
        """Also closes a writer that has failed, or is stuck in its plugin."""
        if unused := self._descriptors.keys() - {self.kept_pool}:
            unused -= {one.grant.pool for one in self._peer.deliveries.values() if one.grant}
        for pool in unused:
            del self._descriptors[pool]
            self._peer.ready.pop(pool, None)
        for pool, writer in list(self._writers.items()):
            stuck = now - (writer.in_call_since or now) > 2 * self._timeout
            if stuck or writer.stopped or pool not in self._descriptors:
                self._writers.pop(pool).close()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
