"""How a producer learns what stands behind a consumer's address, and whether the two can pair."""

import logging
import time
from concurrent.futures import Future
from typing import Annotated

import msgspec

from xferkit import Connector, DeadlineExceeded, Threads, TransferError
from xferkit.vllm.encoder.instance import Instance
from xferkit.vllm.identity import refuse_if_different

log = logging.getLogger("xferkit")

_THREADS = 32
_START_UP_SECONDS = 2.0
_ANSWER_SECONDS = 10.0
# A card is asked for again in the background after the first, and no longer used after the second.
# A stale one can make pushes fail, but never gives wrong bytes, because keys cover the model.
_FRESH_SECONDS, _USABLE_SECONDS = 1.0, 10.0


class Card(msgspec.Struct, frozen=True):
    """What an instance says of itself. A field may be added, with a default."""

    model: dict[str, str]
    transport: str
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1024)] = msgspec.field(name="shards")
    pool_size: int


class Greeter:
    """Used on the step thread, which only ever finds answers that are already there."""

    def __init__(self, connector: Connector, instance: Instance, model: dict[str, str]) -> None:
        self._connector = connector
        self._settings = settings = instance.settings
        self._card = Card(model, settings.transport or "", instance.ranks, settings.pool_size)
        self._threads = Threads("greet", _THREADS)
        # Each holds a greeting's future, and when that greeting began.
        self._asked: dict[str, tuple[Future[Card], float]] = {}
        self._known: dict[str, tuple[Future[Card], float]] = {}
        if instance.receives:
            connector.introduce(msgspec.msgpack.encode(self._card))

    def find(self, peer: str) -> Future[Card]:
        """Fails if the peer is silent, or could not use what this instance encodes."""
        now = time.monotonic()
        for name, (greeting, _) in list(self._asked.items()):
            if greeting.done():
                self._known[name] = self._asked.pop(name)
                if greeting.exception():
                    del self._known[name]
        known, asked_at = self._known.get(peer, (None, now))
        if peer not in self._asked and (not known or now - asked_at >= _FRESH_SECONDS):
            self._asked[peer] = (self._start(peer, _ANSWER_SECONDS), now)
        return known if known and now - asked_at < _USABLE_SECONDS else self._asked[peer][0]

    def check_peers(self) -> None:
        """Raises if a peer that is up differs. One that is not up is checked when it is used."""
        listed = self._settings.peer_list.addresses()
        for future in [self._start(str(peer), _START_UP_SECONDS) for peer in listed]:
            try:
                future.result()
            except DeadlineExceeded as error:
                log.info("%s", error)
            except TransferError as error:
                log.warning("%s", error)

    def close(self) -> None:
        self._threads.close(0)

    def _start(self, peer: str, patience: float) -> Future[Card]:
        deadline = time.monotonic() + min(patience, self._settings.timeout)
        return self._threads.submit(self._greet, peer, deadline)

    def _greet(self, peer: str, deadline: float) -> Card:
        answer = self._connector.greet(peer, timeout=max(deadline - time.monotonic(), 1e-3))
        try:
            card = msgspec.msgpack.decode(answer, type=Card)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise TransferError(f"{peer!r} is not a vLLM instance. Check the address.") from None
        ours, theirs = ({**one.model, "transport": one.transport} for one in (self._card, card))
        refuse_if_different(peer, ours, theirs)
        return card
