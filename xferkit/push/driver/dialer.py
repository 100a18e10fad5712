"""The end of a session that makes the contact. Pushes, greetings and messages all start here."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Callable
from typing import Any

from xferkit.contracts.push import Channel, Reservation
from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.wire import Frame, Session, Type, Wire
from xferkit.registry import Registry
from xferkit.runtime.address import Address, is_numeric, resolve
from xferkit.runtime.future import Operation, Outcome
from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.threads import Threads

_MAX_LOOKUPS = 256
# How often a greeting is repeated.
_GREETING_INTERVAL = 1.0


class Incompatible(Exception):
    """The listener can never take what this side sends."""


class Control:
    """What all sessions of one connector or messenger share."""

    def __init__(self, registry: Registry, prepare_thread: Callable[[], object] | None = None):
        self.settings = registry.settings
        self.wire = Wire(self.settings.secret)
        self.lookups = Threads("resolve", _MAX_LOOKUPS)
        self.closed = False
        with contextlib.ExitStack() as stack:
            self.loop = Loop(
                "push",
                interruptible=registry.settings.interruptible,
                eager=True,
                prepare_thread=prepare_thread,
            )
            stack.callback(self.loop.close_when_idle)
            stack.callback(self.lookups.close, 0)
            self.reservation: Reservation = registry.open("reservation", self.settings.reservation)
            stack.callback(self.reservation.close)
            self._stack = stack.pop_all()

    def greet(self, address: object, timeout: object) -> bytes:
        request = _CardRequest(self, canonical_address(address))
        seconds = self.checked_timeout(timeout)
        outcome = Outcome(future := Operation[bytes]())

        def begin() -> None:
            task = self.loop.spawn(request.ask(seconds))
            task.then(lambda: outcome.decide(task.value, task.error))

        self.loop.call(begin)
        return future.result()

    def checked_timeout(self, timeout: object) -> float:
        if timeout is None:
            return self.settings.timeout
        if not isinstance(timeout, int | float) or not 0 < timeout <= 1e6:
            raise InputError(f"timeout must be above 0 and up to 1000000, not {timeout!r:.80}")
        return timeout

    def close(self) -> None:
        self.closed = True
        self._stack.close()


class Dialer:
    """Finds a listener, and keeps a session with it. It lives on the loop. A subclass says what
    becomes of the listener's answers."""

    def __init__(self, control: Control, address: str) -> None:
        where = Address.parse(address)
        assert where
        self._control, self._where = control, where
        self._host = ""  # The numeric host that the channel leads to, once it is known.
        self._channel: Channel | None = None
        self._session: Session | None = None
        self._nonce = secrets.randbits(64)
        self._closed = False
        # Infinite for a numeric address, and while its name is being looked up.
        self._looked_up_at = math.inf
        self._heard_at = self._hello_at = 0.0
        self._unanswered_since: float | None = None

    def open(self, now: float) -> None:
        if is_numeric(self._where.host):
            self._connect(self._where.host, now)
        else:
            self._look_up()

    def close(self) -> None:
        self._closed = True
        if self._channel:
            self._channel.close()

    def hear(self, frame: Frame, now: float) -> None:
        if self._closed:
            return
        if self._session is None:
            if frame.number == self._nonce:
                self._hear_handshake(frame, now)
        elif frame.authentic and frame.session == self._session.id:
            if frame.type == Type.STALE:
                self._start_over(now)
            elif frame.type in (Type.REPLIES, Type.RECEIPT) and self._session.accept(frame.number):
                self._heard_at, self._unanswered_since = now, None
                self._on_answer(frame.body, now)

    def _on_welcome(self, welcome: m.Welcome, now: float) -> None:
        """A session has begun. Raising `Incompatible` ends it."""
        raise NotImplementedError

    def _on_answer(self, answer: m.Replies | m.MessageReceipt, now: float) -> None:
        """The listener has answered what `_ask` sent."""

    def _on_failure(self, problem: str, now: float) -> None:
        """`problem` is the rest of a sentence that begins with the listener's address."""
        raise NotImplementedError

    def _ask(self, type: Type, body: object, now: float) -> None:
        """Outside a session, nothing is sent."""
        if self._session and self._channel:
            self._unanswered_since = self._unanswered_since or now
            self._channel.send(self._session.pack(type, body))

    def _is_silent(self, seconds: float, now: float) -> bool:
        return now - (self._unanswered_since or now) > seconds

    def _keep_dialing(self, interval: float, now: float) -> None:
        if self._session is None and now - self._hello_at >= interval:
            self._say_hello(now)
        # A listener that is silent may be back under its name, at another address.
        if self._is_silent(interval, now) and self._looked_up_at < now - interval:
            self._look_up()

    def _start_over(self, now: float) -> None:
        self._session, self._nonce = None, secrets.randbits(64)
        self._say_hello(now)

    def _say_hello(self, now: float) -> None:
        if self._channel:
            self._hello_at, self._unanswered_since = now, self._unanswered_since or now
            self._channel.send(self._control.wire.pack(Type.HELLO, 0, self._nonce))

    def _look_up(self) -> None:
        def ended() -> None:
            self._looked_up_at = now = time.monotonic()
            if self._closed:
                return
            if found.value and found.value != self._host:
                self._connect(found.value, now)
            elif not self._host:
                self._on_failure(f"cannot be resolved ({found.error}). Check the host name.", now)

        self._looked_up_at = math.inf
        found = self._control.loop.on_thread(self._control.lookups, resolve, self._where.host)
        found.then(ended)

    def _connect(self, host: str, now: float) -> None:
        try:
            channel = self._control.reservation.connect(host, self._where.port, self._on_reply)
            if self._channel:
                self._channel.close()
            self._host, self._channel = host, channel
            self._start_over(now)
        except Exception as error:
            self._on_failure(f"cannot be connected to: {error}", now)

    def _on_reply(self, data: bytes) -> None:
        """Runs on the plugin's thread. An empty reply says that its own handshake was refused."""
        if not data:
            self._control.loop.post(self._hear_refusal)
        elif frame := self._control.wire.unpack(data):
            self._control.loop.post(lambda: self.hear(frame, time.monotonic()))

    def _hear_refusal(self) -> None:
        if not self._closed:
            self._on_failure(
                f"refused the connection: it {self._other_secret()}, or is not this release of "
                "xferkit. Set the same secret on both sides, and install the same release.",
                time.monotonic(),
            )

    def _hear_handshake(self, frame: Frame, now: float) -> None:
        try:
            if frame.type == Type.REJECT and frame.version != m.VERSION:
                raise Incompatible(
                    f"speaks protocol version {frame.version}, and this xferkit speaks "
                    f"{m.VERSION}. Install the same release on both sides."
                )
            if frame.type == Type.REJECT:
                raise Incompatible(f"{self._other_secret()}. Set the same secret on both sides.")
            if frame.type == Type.WELCOME and frame.authentic:
                self._session = Session(self._control.wire, frame.session)
                self._heard_at, self._unanswered_since = now, None
                self._on_welcome(frame.body, now)
        except Incompatible as error:
            self._session = None
            self._on_failure(str(error), now)

    def _other_secret(self) -> str:
        return "has another secret, or none" if self._control.settings.secret else "needs a secret"


class _CardRequest(Dialer):
    """A handshake and no more, since a listener's card comes with its welcome."""

    def __init__(self, control: Control, address: str) -> None:
        super().__init__(control, address)
        self._card: Pending[bytes] = Pending()

    async def ask(self, timeout: float) -> bytes:
        control, deadline = self._control, time.monotonic() + timeout
        with contextlib.closing(self):
            self.open(time.monotonic())
            while (left := deadline - time.monotonic()) > 0 and not control.closed:
                if await control.loop.within(min(left, _GREETING_INTERVAL), self._card):
                    return await self._card
                self._start_over(time.monotonic())  # The listener may have a card by now.
        if not self._host:
            raise DeadlineExceeded(
                f"cannot reach {self._where}: its name was not resolved in time. Check the address."
            )
        raise DeadlineExceeded(
            f"nobody answers at {self._where}. Check that it runs, that this is its listen "
            "address, and that both have the same secret."
        )

    def _on_welcome(self, welcome: m.Welcome, now: float) -> None:
        if welcome.card is not None:
            self._card.set(welcome.card)

    def _on_failure(self, problem: str, now: float) -> None:
        self._card.set(error=TransferError(f"{self._where} {problem}"))


def canonical_address(text: Any) -> str:
    """Checks an address that a caller gave."""
    if isinstance(text, str) and (canonical := _canonical(text)):
        return canonical
    raise InputError(
        f'to takes a receiver\'s address, like "10.0.0.2:7400" or "[::1]:7400", or a list '
        f"of them, not {text!r:.80}"
    )


@functools.lru_cache(maxsize=1024)
def _canonical(text: str) -> str | None:
    parsed = Address.parse(text)
    return str(parsed) if parsed and parsed.port else None
