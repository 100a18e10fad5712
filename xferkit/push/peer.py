"""A sender's control channels to one receiver, and the session on them."""

import secrets
from collections.abc import Callable

from xferkit.config import Settings
from xferkit.contracts.push import Channel, Notify, Reservation
from xferkit.options import fold
from xferkit.push import messages as m
from xferkit.push.sender import Line
from xferkit.push.wire import Frame, Session, Type, Wire, batches
from xferkit.push.writer import Writer


class Incompatible(Exception):
    """The receiver can never take this sender's pushes."""


class Peer:
    """Used under the sender's lock."""

    def __init__(self, line: Line, settings: Settings, wire: Wire, notify: Notify) -> None:
        self.line = line
        self.host = ""
        self.writers: dict[int, Writer] = {}
        self.descriptors: dict[int, bytes] = {}
        self.newest_pool: int | None = None
        self.heard_at = self.used_at = self.greeted_at = 0.0
        self.unanswered_since: float | None = None
        self._settings = settings
        self._wire = wire
        self._notify = notify
        self._requests: Channel | None = None
        self._notices: Channel | None = None
        self._session: Session | None = None
        self._nonce = secrets.randbits(64)

    def connect(
        self, reservation: Reservation, host: str, port: int, on_reply: Callable[[bytes], None]
    ) -> None:
        self.host = host
        self._requests = reservation.connect(host, port, on_reply)

    def greet(self, now: float) -> None:
        if self._requests:
            self.greeted_at = now
            self._requests.send(self._wire.pack(Type.HELLO, 0, self._nonce))

    def ask(self, requests: list[m.Request], now: float) -> None:
        if self._session and self._requests:
            self.unanswered_since = self.unanswered_since or now
            self._requests.send(self._session.pack(Type.REQUESTS, requests))

    def send(self, now: float) -> None:
        line, self.used_at = self.line, now
        for requests in batches(line.requests):
            self.ask(requests, now)
        if self._session and self._notices:
            for notices in batches(line.notices):
                self._notices.send(self._session.pack(Type.NOTICES, notices))
        line.requests.clear()
        line.notices.clear()

    def hear(self, frame: Frame, now: float) -> m.Welcome | m.Replies | None:
        """What the frame brings for the table, if anything."""
        if self._session is None:
            return self._hear_greeting(frame, now) if frame.number == self._nonce else None
        if not frame.authentic or frame.session != self._session.id:
            return None
        if frame.type == Type.STALE:
            self._session, self._nonce, self.line.open = None, secrets.randbits(64), False
            self.greet(now)
        elif frame.type == Type.REPLIES and self._session.accept(frame.number):
            self.heard_at, self.unanswered_since = now, None
            return frame.body
        return None

    def close(self) -> None:
        for channel in (self._requests, self._notices):
            if channel:
                channel.close()
        self._requests = self._notices = None

    def _hear_greeting(self, frame: Frame, now: float) -> m.Welcome | None:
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
        self.heard_at, self.unanswered_since = now, None
        if welcome.boot != self.line.boot:
            self.newest_pool = None
        return welcome
