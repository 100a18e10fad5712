"""The two ends of a reservation or notify plugin, alike for both hooks."""

import queue
from collections.abc import Callable, Sequence
from typing import Any

from xferkit_conformance.data import expect_bytes
from xferkit_conformance.failures import Failure, expect
from xferkit_conformance.suites.common import HOST
from xferkit_conformance.trial import Trial

Reply = Callable[[bytes], None]


class Inbox:
    def __init__(self, trial: Trial) -> None:
        # What else to do with a message, on the plugin's thread.
        self.then: Callable[[bytes], None] | None = None
        self._trial = trial
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def add(self, message: bytes) -> None:
        self._messages.put(message)
        if self.then:
            self.then(message)

    def count(self) -> int:
        return self._messages.qsize()

    def take(self, count: int = 0, what: str = "") -> list[bytes]:
        """All that has come, once that is `count` or more."""
        try:
            self._trial.eventually(lambda: self.count() >= count, f"of {count} {what} arrived")
        except Failure as failure:
            raise Failure(f"only {self.count()} {failure}") from None
        taken = [self._messages.get() for _ in range(self.count())]
        for message in taken:
            expect(isinstance(message, bytes), f"a message came as {type(message).__name__}")
        return taken

    def expect(self, wanted: Sequence[bytes], what: str) -> None:
        """Exactly these come, in this order."""
        found = self.take(len(wanted), what)
        expect(len(found) == len(wanted), f"{len(found)} arrived of {len(wanted)} {what}")
        expect(found == wanted or sorted(found) != sorted(wanted), f"{what} came out of order")
        for index, (message, sent) in enumerate(zip(found, wanted, strict=True)):
            expect_bytes(message, sent, f"number {index} of {len(wanted)} {what}")


class Callee(Inbox):
    def __init__(self, trial: Trial, port: int = 0) -> None:
        super().__init__(trial)
        self._replies: dict[bytes, Reply] = {}
        self.plugin = trial.open()
        self._port = self.plugin.listen(HOST, port, self._on_message)
        sound = isinstance(self._port, int) and self._port > 0 and port in (0, self._port)
        expect(sound, f"listen() gave {self._port!r:.80} when asked for port {port}")

    def port(self) -> int:
        return self._port

    def reply(self, request: bytes, *messages: bytes) -> None:
        """Answers a short request that has come."""
        for message in messages:
            with self._trial.watchdog.watching("reply()"):
                self._replies[request](message)

    def _on_message(self, message: bytes, reply: Reply | None = None) -> None:
        if reply and len(message) < 16:
            self._replies[bytes(message)] = reply
        self.add(message)


class Caller(Inbox):
    """One channel, and the replies that come on it."""

    def __init__(self, trial: Trial, port: int, plugin: Any = None) -> None:
        super().__init__(trial)
        self.plugin = plugin or trial.open()
        more = [self.add] if trial.hook == "reservation" else []
        self.channel = trial.watch(self.plugin.connect(HOST, port, *more))

    def send(self, *messages: bytes) -> None:
        for message in messages:
            self.channel.send(message)
