"""What an instance knows of the others: the card with which each answers a greeting."""

import logging
import time
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

import msgspec

from xferkit import ConfigError, DeadlineExceeded, Threads, TransferError
from xferkit.prefix.recent import Recent
from xferkit.vllm.identity import difference
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

_THREADS = 32
_START_UP_SECONDS = 2.0
_ANSWER_SECONDS = 10.0
# A card is asked for again in the background after the first, and no longer used after the second.
# A stale one can make pushes fail, but never gives wrong bytes, because keys cover the model.
_FRESH_SECONDS, _USABLE_SECONDS = 1.0, 10.0


class Card(msgspec.Struct, frozen=True):
    """What an instance says of itself. Each of the two connectors adds fields of its own."""

    # Two instances can pair only if all of this is equal.
    identity: dict[str, str]


C = TypeVar("C", bound=Card)


class Greeting(NamedTuple, Generic[C]):
    # It fails if the peer is silent, refuses this instance, or runs another kind of connector.
    card: Future[C]
    began: float


class Contacts(Generic[C]):
    """`find` is for the step thread, and never waits."""

    def __init__(self, setup: Setup, port_offset: int | None, card: C) -> None:
        """`port_offset` is that of `Setup.open`."""
        self._settings, self.messenger = setup.settings, setup.open_messenger(port_offset)
        self._threads = Threads("greet", _THREADS)
        self._asked: dict[str, Greeting[C]] = {}
        self._known: Recent[str, Greeting[C]] = Recent()
        self.card = card
        if port_offset is not None:
            self.introduce(card)

    def introduce(self, card: C) -> None:
        self.card = card
        self.messenger.introduce(msgspec.msgpack.encode(card))

    def find(self, peer: str) -> Greeting[C]:
        """A recent greeting that was answered, or else one that is under way."""
        now = time.monotonic()
        for name, greeting in list(self._asked.items()):
            if greeting.card.done():
                self._known[name] = self._asked.pop(name)
                if greeting.card.exception():
                    del self._known[name]
        known = self._known.get(peer)
        if peer not in self._asked and (not known or now - known.began >= _FRESH_SECONDS):
            self._asked[peer] = self._start(peer, _ANSWER_SECONDS)
        return known if known and now - known.began < _USABLE_SECONDS else self._asked[peer]

    def refuse_if_different(self, peer: str, card: C) -> None:
        if different := difference(self.card.identity, card.identity):
            raise ConfigError(
                f"peer {peer!r} differs from this instance in: {different}. Run both with the same "
                "model and settings, or take it out of peers."
            )

    def check_at_start_up(self) -> None:
        """Raises if a peer that is up differs. One that is not up is checked when it is used."""
        listed = map(str, self._settings.peer_list.addresses())
        for peer, greeting in [(peer, self._start(peer, _START_UP_SECONDS)) for peer in listed]:
            try:
                self.refuse_if_different(peer, greeting.card.result())
            except DeadlineExceeded as error:
                log.info("%s", error)
            except TransferError as error:
                log.warning("%s", error)

    def close(self) -> None:
        self._threads.close(0)
        self.messenger.close()

    def _start(self, peer: str, patience: float) -> Greeting[C]:
        now = time.monotonic()
        deadline = now + min(patience, self._settings.timeout)
        return Greeting(self._threads.submit(self._greet, peer, deadline), now)

    def _greet(self, peer: str, deadline: float) -> C:
        answer = self.messenger.greet(peer, timeout=max(deadline - time.monotonic(), 1e-3))
        try:
            return msgspec.msgpack.decode(answer, type=type(self.card))
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise TransferError(
                f"{peer!r} is not a vLLM instance with this connector. Check the address."
            ) from None
