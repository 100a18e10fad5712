"""A sender's ties to one receiver: a session on two control channels, and a writer for each of the
receiver's pools that is in use."""

import math
import secrets
from collections.abc import Callable, Mapping

from xferkit.config.options import fold
from xferkit.config.settings import Settings
from xferkit.contracts.push import Channel, Notify
from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import PeerState
from xferkit.push.protocol.wire import Frame, Session, Type, Wire, batches
from xferkit.runtime.address import Address

# A receiver that answers keeps its channels and its writer for this many timeouts of idleness.
_IDLE_TIMEOUTS = 10


class Incompatible(Exception):
    """The receiver can never take this sender's pushes."""


class Peer:
    """Used under the sender's lock."""

    def __init__(
        self,
        state: PeerState,
        settings: Settings,
        wire: Wire,
        notify: Notify,
        new_writer: Callable[["Peer", int, bytes], Writer],
    ) -> None:
        where = Address.parse(state.address)
        assert where
        self.state, self.where = state, where
        self.host = ""  # The numeric host that the channels lead to, once it is known.
        # Infinite for a numeric address, and while its name is being looked up.
        self.looked_up_at = math.inf
        self._settings = settings
        self._wire = wire
        self._notify = notify
        self._requests: Channel | None = None
        self._notices: Channel | None = None
        self._session: Session | None = None
        self._nonce = secrets.randbits(64)
        self._heard_at = self._used_at = self._hello_at = 0.0
        self._unanswered_since: float | None = None
        self._new_writer = new_writer
        self._descriptors: dict[int, bytes] = {}
        self._writers: dict[int, Writer] = {}
        # The pool of the latest grant keeps its writer, since the next grant is likely there too.
        self._kept_pool: int | None = None
        self._granted_at = 0.0

    def open(self, host: str, requests: Channel, now: float) -> None:
        """Starts a session on the channel. It is called again if the receiver has moved."""
        self._close_channels()
        self.host, self._requests = host, requests
        self._start_over(now)

    def is_silent(self, seconds: float, now: float) -> bool:
        return now - (self._unanswered_since or now) > seconds

    def flush(self, now: float) -> None:
        """Starts the writes and sends the messages that the table has left for this receiver."""
        state = self.state
        for pool in [*state.ready]:
            self._writer(pool).start_writing(now)
        if not (state.requests or state.notices):
            return
        self._used_at = now
        for requests in batches(state.requests):
            self._ask(requests, now)
        if self._session and self._notices:
            for notices in batches(state.notices):
                self._notices.send(self._session.pack(Type.NOTICES, notices))
        state.requests.clear()
        state.notices.clear()

    def hear(self, frame: Frame, now: float) -> m.Welcome | m.Replies | None:
        """What the frame brings for the table, if anything."""
        if self._session is None:
            return self._hear_welcome(frame, now) if frame.number == self._nonce else None
        if not frame.authentic or frame.session != self._session.id:
            return None
        if frame.type == Type.STALE:
            self._start_over(now)
        elif frame.type == Type.REPLIES and self._session.accept(frame.number):
            self._heard_at, self._unanswered_since = now, None
            return frame.body
        return None

    def prepare_for(self, reply: m.Reply, descriptors: Mapping[int, bytes], now: float) -> bool:
        """Called before the table hears a reply. False if the reply cannot be acted on."""
        if isinstance(reply, m.Queued) and now - self._granted_at > self._settings.timeout / 2:
            # The receiver may lack the memory for a new pool until its retired one is unmapped.
            self._kept_pool = None
        elif isinstance(reply, m.Granted) and (delivery := self.state.deliveries.get(reply.serial)):
            if reply.pool not in descriptors:
                return False
            self._descriptors[reply.pool] = descriptors[reply.pool]
            if delivery.grant is None:
                self._kept_pool, self._granted_at = reply.pool, now
                self._writer(reply.pool)  # It connects while the value is still being computed.
        return True

    def keep_up(self, repeat_interval: float, now: float) -> bool:
        """Repeats what has had no answer. False if the receiver should be forgotten."""
        state, timeout = self.state, self._settings.timeout
        if not state.deliveries:
            silent = not state.in_session or self.is_silent(timeout / 2, now)
            if silent or now - self._used_at > _IDLE_TIMEOUTS * timeout:
                return False
            # A writer that maps a dead receiver's pool keeps that memory in use. So an idle
            # receiver is sent a request for an unknown serial, which it refuses if it is alive.
            if not self._unanswered_since and now - self._heard_at > timeout / 2:
                self._ask([m.Renew(0)], now)
        if not state.in_session and now - self._hello_at >= repeat_interval:
            self._say_hello(now)
        self._close_unused_writers(now)
        return True

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
        self._close_channels()

    def _writer(self, pool: int) -> Writer:
        writer = self._writers.get(pool)
        if writer is None or writer.stopped:
            if writer:
                writer.close()
            writer = self._writers[pool] = self._new_writer(self, pool, self._descriptors[pool])
        return writer

    def _close_unused_writers(self, now: float) -> None:
        """Also closes a writer that has failed, or is stuck in its plugin."""
        if unused := self._descriptors.keys() - {self._kept_pool}:
            unused -= {one.grant.pool for one in self.state.deliveries.values() if one.grant}
        for pool in unused:
            del self._descriptors[pool]
            self.state.ready.pop(pool, None)
        for pool, writer in list(self._writers.items()):
            stuck = now - (writer.in_call_since or now) > 2 * self._settings.timeout
            if stuck or writer.stopped or pool not in self._descriptors:
                self._writers.pop(pool).close()

    def _close_channels(self) -> None:
        for channel in filter(None, (self._requests, self._notices)):
            channel.close()
        self._requests = self._notices = None

    def _start_over(self, now: float) -> None:
        self._session, self._nonce, self.state.in_session = None, secrets.randbits(64), False
        self._say_hello(now)

    def _say_hello(self, now: float) -> None:
        if self._requests:
            self._hello_at, self._unanswered_since = now, self._unanswered_since or now
            self._requests.send(self._wire.pack(Type.HELLO, 0, self._nonce))

    def _ask(self, requests: list[m.Request], now: float) -> None:
        if self._session and self._requests:
            self._unanswered_since = self._unanswered_since or now
            self._requests.send(self._session.pack(Type.REQUESTS, requests))

    def _hear_welcome(self, frame: Frame, now: float) -> m.Welcome | None:
        if frame.type == Type.REJECT and frame.version != m.VERSION:
            raise Incompatible(
                f"speaks protocol version {frame.version}, and this xferkit speaks {m.VERSION}. "
                "Install the same release on both sides."
            )
        if frame.type == Type.REJECT:
            has = "has another secret, or none" if self._settings.secret else "needs a secret"
            raise Incompatible(f"{has}. Set the same secret on both sides.")
        if frame.type != Type.WELCOME or not frame.authentic:
            return None
        welcome: m.Welcome = frame.body
        for key in ("transport", "notify"):
            ours, theirs = getattr(self._settings, key), getattr(welcome, key)
            if fold(ours) != fold(theirs):
                raise Incompatible(
                    f"uses {key} {theirs!r}, and this connector uses {ours!r}. "
                    f"Set the same {key} on both sides."
                )
        if self._notices:
            self._notices.close()
        self._notices = self._notify.connect(self.host, welcome.notify_port)
        self._session = Session(self._wire, frame.session)
        self._heard_at, self._unanswered_since = now, None
        if welcome.boot != self.state.boot:
            self._kept_pool = None
        return welcome
