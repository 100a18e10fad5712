"""How an instance learns what stands behind a peer's address, and whether the two can pair."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Annotated

import msgspec

from xferkit import ConfigError, Connector, DeadlineExceeded, Threads, TransferError
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

_THREADS = 32
_START_UP_SECONDS = 2.0


class Card(msgspec.Struct, frozen=True):
    """What an instance says of itself. A field may be added, with a default."""

    model: dict[str, str]
    transport: str
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1024)] = msgspec.field(name="shards")
    pool_size: int


class Greeter:
    def __init__(self, connector: Connector, setup: Setup, card: Card, *, listens: bool) -> None:
        self._connector = connector
        self._settings = setup.settings
        self._card = card
        self._threads = Threads("greet", _THREADS)
        if listens:
            connector.introduce(msgspec.msgpack.encode(card))

    def greet(self, peer: str, patience: float) -> Future[Card]:
        """Fails if the peer is silent, or differs from this instance. It never waits."""
        deadline = time.monotonic() + min(patience, self._settings.timeout)
        return self._threads.submit(self._greet, peer, deadline)

    def check_peers(self) -> None:
        """Raises if a peer that is up differs. One that is not up is checked when it is used."""
        listed = self._settings.peer_list.addresses()
        for future in [self.greet(str(peer), _START_UP_SECONDS) for peer in listed]:
            try:
                future.result()
            except DeadlineExceeded as error:
                log.info("%s", error)
            except TransferError as error:
                log.warning("%s", error)

    def close(self) -> None:
        self._threads.close(0)

    def _greet(self, peer: str, deadline: float) -> Card:
        answer = self._connector.greet(peer, timeout=max(deadline - time.monotonic(), 1e-3))
        try:
            card = msgspec.msgpack.decode(answer, type=Card)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise TransferError(f"{peer!r} is not a vLLM instance. Check the address.") from None
        ours, theirs = ({**one.model, "transport": one.transport} for one in (self._card, card))
        if different := difference(ours, theirs):
            raise ConfigError(
                f"peer {peer!r} differs from this instance in: {different}. Run both with the same "
                "model and settings, or take it out of peers."
            )
        return card


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The parts of two identities that differ, as text. Empty if none does."""
    return ", ".join(name for name in ours if ours[name] != theirs.get(name))
