"""What an instance knows of the others, from their answers to its `Hello`."""

import concurrent.futures
import logging
import math
import threading
import time

import attrs

from xferkit import Address, backoff
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Hello, Sibling
from xferkit.vllm.handoff.recent import Recent
from xferkit.vllm.identity import refuse_if_different
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

_START_UP_SECONDS = 2.0
# An instance may be replaced by another release at the same address.
_FRESH_SECONDS = 10.0
_SECONDS_BETWEEN_HELLOS = 0.2
_VOUCHING_SECONDS = 5.0


@attrs.define
class _Contact:
    greeted_at: float = -math.inf
    answered_at: float = -math.inf
    answer: Hello | None = None


class Contacts:
    def __init__(
        self, setup: Setup, mailbox: Mailbox, identity: dict[str, str], ports_from_first: int
    ) -> None:
        """`ports_from_first` is how far this engine's port lies above the first data-parallel
        engine's. It is 0 in that one, and on other hosts."""
        self._setup, self._mailbox, self._identity = setup, mailbox, identity
        self._ports_from_first = ports_from_first if _has_fixed_port(setup) else 0
        self._told_first_at = -math.inf
        self._lock = threading.Lock()  # Guards the two below.
        self._known: Recent[str, _Contact] = Recent()
        self._sibling_ports: Recent[int, None] = Recent()

    @property
    def knows_siblings(self) -> bool:
        return bool(self._sibling_ports)

    def check_at_start_up(self) -> None:
        """Raises if a peer that is up differs. One that is not up is checked when it is used."""
        self.tell_first_engine()
        peers = map(str, self._setup.settings.peer_list.addresses())
        sent = {peer: self._mailbox.send(peer, self._question(peer)) for peer in peers}
        concurrent.futures.wait(sent.values(), _START_UP_SECONDS)
        silent = {peer for peer, future in sent.items() if future.cancel()}
        reached = [peer for peer in sent if peer not in silent and not sent[peer].exception()]
        for _ in backoff(_START_UP_SECONDS):
            if all(self._known[peer].answer for peer in reached):
                break
        for peer, future in sent.items():
            if answer := self._known[peer].answer:
                refuse_if_different(peer, self._identity, answer.identity)
            elif peer in silent:
                log.info("peer %s is not up yet", peer)
            elif error := future.exception():
                log.warning("cannot greet peer %s: %s", peer, error)
            else:
                log.warning("peer %s did not answer. Is this instance among its peers?", peer)

    def find(self, peer: str, *, fresh: float = _FRESH_SECONDS) -> Hello | None:
        """Its latest answer. It is greeted again if that was more than `fresh` seconds ago."""
        contact = self._known.get(peer)
        if contact is None or time.monotonic() - contact.greeted_at > fresh:
            self._mailbox.send(peer, self._question(peer))
        return contact.answer if contact else None

    def allows(self, peer: str, since: float) -> bool | None:
        """Whether `peers` lists it, or lists an instance of which it is a data-parallel engine.
        None while that instance, which is asked from `since` on, has not said."""
        if self._setup.allows(peer):
            return True
        where = Address.parse(peer)
        if not where or not (first := self._setup.settings.peer_list.listed_below(where)):
            return False
        answer = self.find(str(first))
        if answer and where.port in answer.sibling_ports:
            return True
        answered = self._known[str(first)].answered_at > since + _SECONDS_BETWEEN_HELLOS
        if answered or time.monotonic() > since + _VOUCHING_SECONDS:
            return False
        self.find(str(first), fresh=_SECONDS_BETWEEN_HELLOS)
        return None

    def tell_first_engine(self) -> None:
        """vLLM does not tell an engine of the others. The first may also restart by itself."""
        if self._ports_from_first and time.monotonic() - self._told_first_at > _FRESH_SECONDS:
            self._told_first_at = time.monotonic()
            own = Address.parse(self._mailbox.address)
            assert own
            first = own._replace(port=own.port - self._ports_from_first)
            self._mailbox.send(str(first), Sibling(own.port))

    def hear(self, message: Hello | Sibling) -> None:
        with self._lock:
            if isinstance(message, Sibling):
                self._sibling_ports[message.port] = None
            elif message.reply_to is None:
                if contact := self._known.get(message.to or message.address.lower()):
                    contact.answer, contact.answered_at = message, time.monotonic()
            elif self._mailbox.may_answer(message.reply_to):
                answer = Hello(
                    self._identity,
                    self._mailbox.address,
                    None,
                    message.to,
                    messages.FEATURES,
                    self._setup.settings.handoff_timeout,
                    tuple(self._sibling_ports),
                )
                self._mailbox.send(message.reply_to, answer)

    def _question(self, peer: str) -> Hello:
        with self._lock:
            self._known.setdefault(peer, _Contact()).greeted_at = time.monotonic()
        return Hello(self._identity, self._mailbox.address, self._mailbox.address, peer)


def _has_fixed_port(setup: Setup) -> bool:
    listen = Address.parse(setup.settings.listen or "", default_host="127.0.0.1")
    return bool(listen and listen.port)
