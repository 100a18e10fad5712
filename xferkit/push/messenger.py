"""Greetings and small messages between instances, in the sessions that pushes use.

A messenger numbers what it sends to each peer, and repeats what has no receipt. The peer takes only
the number that it expects next, so each message arrives once and in order. A message also names
the oldest one that has no receipt, which is where a peer that has restarted begins.
"""

import contextlib
import logging
import os
import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import islice
from typing import Any, Self

from xferkit.config.files import merge_file
from xferkit.errors import ConfigError, DeadlineExceeded, InputError, TransferError
from xferkit.push.driver.dialer import Control, Dialer, Incompatible, canonical_address
from xferkit.push.driver.listener import Gate, Send, bind, locate
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.states import Tombstones
from xferkit.push.protocol.wire import Frame, Type
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation, Outcome
from xferkit.runtime.loop import Pending
from xferkit.runtime.threads import Threads

log = logging.getLogger("xferkit.push")

# How many messages may be on their way to one peer. Later ones wait their turn.
_WINDOW = 16
# With this many messages unread, a messenger takes no more, and their senders repeat them.
_MAX_UNREAD = 1024
# How long `close` waits for receipts, and for a watcher.
_CLOSING_SECONDS = 1.0

Watcher = Callable[[bytes], object]


class Messenger:
    """Exchanges greetings and small messages with other messengers. Thread-safe.

    The keywords are those of a `Connector`. It uses `listen`, `advertise`, `secret`, `insecure`,
    `timeout` and `reservation`, and opens no pool, transport or staging. Without `listen` it can
    still greet and send.
    """

    def __init__(self, **config: Any) -> None:
        # A config that listens must name a transport. This one is never opened.
        registry = Registry({"transport": "tcp", **merge_file(config)})
        self._pid = os.getpid()
        self._outboxes: dict[str, _MessageOutbox] = {}  # Only the loop changes it.
        self._inbox: _MessageInbox | None = None
        with contextlib.ExitStack() as stack:
            self._control = stack.enter_context(contextlib.closing(Control(registry)))
            if registry.settings.listen is not None:
                self._inbox = stack.enter_context(contextlib.closing(_MessageInbox(self._control)))
            stack.callback(_close_outboxes, self._control, self._outboxes)
            self._stack = stack.pop_all()
        # The garbage collector may run on the loop, which closing has to wait for.
        self._dropped = weakref.finalize(self, _close_aside, self._stack, self._pid)
        self._dropped.atexit = False

    @property
    def address(self) -> str:
        """HOST:PORT, for others to greet and to send to."""
        return self._listening().address

    def introduce(self, card: bytes) -> None:
        """Sets what this messenger answers to `greet`."""
        self._listening().gate.introduce(card)

    def greet(self, address: str, *, timeout: float | None = None) -> bytes:
        """The card of the messenger or connector that listens there. Waits for it."""
        self._check_open()
        return self._control.greet(address, timeout)

    def send(self, to: str, message: bytes) -> Operation[None]:
        """Done when the peer has the message. Each peer gets its messages once and in order.

        It fails if the peer takes nothing for `timeout`. A message cannot be called back, so one
        that has failed or was cancelled may still arrive.
        """
        self._check_open()
        if not isinstance(message, bytes) or len(message) > m.MAX_SMALL_MESSAGE_BYTES:
            raise InputError(
                f"a message must be bytes, and up to {m.MAX_SMALL_MESSAGE_BYTES} of them"
            )
        address, control, outboxes = canonical_address(to), self._control, self._outboxes
        future: Operation[None] = Operation(lambda: control.loop.post(cancel))
        outcome = Outcome(future)

        def cancel() -> None:
            outcome.decide(error=CancelledError())

        def add() -> None:
            if outbox := outboxes.get(address):
                outbox.add(message, outcome)
            else:
                outboxes[address] = outbox = _MessageOutbox(control, address)
                outbox.ended.then(lambda: outboxes.pop(address))
                outbox.add(message, outcome)
                control.loop.spawn(outbox.serve())

        control.loop.call(add)
        return future

    def watch(self, callback: Watcher) -> None:
        """Calls back with each message, in order, on a thread that does nothing else. Messages are
        kept until the first callback is set."""
        self._control.loop.call(self._listening().watch, callback)

    def close(self) -> None:
        """Gives messages a second to arrive, and releases everything. May be called twice."""
        if self._dropped.detach() and self._pid == os.getpid():
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listening(self) -> "_MessageInbox":
        self._check_open()
        if self._inbox is None:
            raise ConfigError('this messenger does not listen. Set listen, such as "127.0.0.1:0".')
        return self._inbox

    def _check_open(self) -> None:
        if not self._dropped.alive or self._pid != os.getpid():
            raise InputError("this messenger is closed, or was forked. Make a new one.")


class _MessageOutbox(Dialer):
    """The messages for one peer that have no receipt yet."""

    def __init__(self, control: Control, address: str) -> None:
        super().__init__(control, address)
        self.waiting: deque[tuple[bytes, Outcome]] = deque()
        self._series = secrets.randbits(63)
        self._oldest = 0  # The number of the first of `waiting`.
        self._sent = 0  # How many of `waiting` are on their way.
        self._progressed_at = 0.0
        self.ended: Pending[None] = Pending()

    async def serve(self) -> None:
        """Runs until it fails, or has been idle for the timeout."""
        timeout = self._control.settings.timeout
        interval = min(timeout / 4, 1.0)
        self.open(time.monotonic())
        while not await self._control.loop.within(interval, self.ended):
            now = time.monotonic()
            if now - self._progressed_at >= timeout:
                problem = "took no message. Check that a messenger listens there, and watches."
                self.end(DeadlineExceeded(f"{self._where} {problem} Waited {timeout:g} s."))
            elif now - self._progressed_at >= interval and not self._closed:
                self._keep_dialing(interval, now)
                self._send_again(now)

    def add(self, message: bytes, outcome: Outcome) -> None:
        now = time.monotonic()
        if not self.waiting:
            self._progressed_at = now
        self.waiting.append((message, outcome))
        self._send_more(now)

    def end(self, error: BaseException) -> None:
        self.ended.set()
        self.close()
        while self.waiting:
            self.waiting.popleft()[1].decide(error=error)

    def _on_welcome(self, welcome: m.Welcome, now: float) -> None:
        if welcome.terms:
            raise Incompatible("is a connector. Send messages to the address of a messenger.")
        self._send_again(now)

    def _on_answer(self, answer: m.Replies | m.MessageReceipt, now: float) -> None:
        if not isinstance(answer, m.MessageReceipt):
            return
        while self.waiting and self._oldest < answer.expected:
            self.waiting.popleft()[1].decide()
            self._oldest += 1
            self._sent = max(self._sent - 1, 0)
            self._progressed_at = now
        self._send_more(now)

    def _on_failure(self, problem: str, now: float) -> None:
        self.end(TransferError(f"a message was not sent: {self._where} {problem}"))

    def _send_again(self, now: float) -> None:
        self._sent = 0
        self._send_more(now)

    def _send_more(self, now: float) -> None:
        for message, _ in islice(self.waiting, self._sent, _WINDOW):
            note = m.SmallMessage(self._series, self._oldest + self._sent, self._oldest, message)
            self._ask(Type.MESSAGE, note, now)
            self._sent += 1


class _MessageInbox:
    """A messenger's port, and the messages that its watchers have not been given yet."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self.gate = Gate(control.wire)
        self._expected: Tombstones[int, int] = Tombstones()  # The next number of each series.
        self._unread: deque[bytes] = deque()
        self._watchers: list[Watcher] = []
        self._announcer = Threads("messages", 1)
        self._closed = False
        where = locate(control.settings)
        listen_at = Address(where.host, where.port)
        port = bind(control.reservation.listen, "listen", listen_at, self._hear)
        self.address = str(Address(where.advertised, port))

    def watch(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)
        self._announcer.submit(self._announce)

    def close(self) -> None:
        self._closed = True
        self._announcer.close(_CLOSING_SECONDS)

    def _hear(self, data: bytes, reply: Send) -> None:
        if frame := self._control.wire.unpack(data):
            self._control.loop.post(lambda: self._admit(frame, reply))

    def _admit(self, frame: Frame, reply: Send) -> None:
        admitted = not self._closed and self.gate.admit(frame, Type.MESSAGE, reply)
        if not admitted or frame.type != Type.MESSAGE:
            return
        note: m.SmallMessage = frame.body
        expected = max(self._expected.pop(note.series, 0), note.oldest)
        if note.number == expected and len(self._unread) < _MAX_UNREAD:
            expected += 1
            self._unread.append(note.data)
            self._announcer.submit(self._announce)
        self._expected.add(note.series, expected)
        self.gate.send(frame.session, Type.RECEIPT, m.MessageReceipt(expected))

    def _announce(self) -> None:
        while self._unread and self._watchers:
            message = self._unread.popleft()
            for watcher in self._watchers:
                try:
                    watcher(message)
                except Exception:
                    log.exception("a watcher of messages raised")


def _close_outboxes(control: Control, outboxes: dict[str, _MessageOutbox]) -> None:
    def cancel_all() -> None:
        for outbox in [*outboxes.values()]:
            outbox.end(CancelledError())

    try:
        for _ in backoff(_CLOSING_SECONDS):
            if not any(outbox.waiting for outbox in [*outboxes.values()]):
                break
    finally:
        control.loop.call(cancel_all)


def _close_aside(stack: contextlib.ExitStack, owner: int) -> None:
    if owner == os.getpid():
        Threads.spawn("close", stack.close)
