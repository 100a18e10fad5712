"""The hand-off's messages between schedulers, and which instances they may go to."""

import contextlib
import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec

from xferkit import Address, InputError, XferkitError
from xferkit.prefix.handoff import messages
from xferkit.prefix.handoff.messages import (
    Accept,
    BlockRequest,
    ClaimsRenewed,
    Decline,
    Message,
    Port,
    Refuse,
    RenewClaims,
    Sibling,
)
from xferkit.prefix.recent import Recent
from xferkit.vllm.contacts import Card, Contacts
from xferkit.vllm.kv.commands import first_port_offset
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

MAX_UNREAD = 4096
_SECONDS_BETWEEN_WARNINGS = 10.0
_SECONDS_BETWEEN_REMINDERS = 10.0
# An engine has told the first one of its port by this long after it answered a request.
_TELLING_SECONDS = 0.2
_VOUCHING_SECONDS = 5.0


class HandoffCard(Card, frozen=True):
    # Where the other data-parallel engines of its instance listen, on its own host.
    sibling_ports: tuple[Port, ...]


class Mailbox:
    def __init__(self, parallel: Any, setup: Setup, identity: Mapping[str, str]) -> None:
        """`parallel` is vLLM's config of that name, and `identity` is a live view."""
        self._setup, self._identity = setup, identity
        self._offset = first_port_offset(parallel)
        # An engine can tell the first one of its port only if it knows where that one listens.
        listen = Address.parse(setup.settings.listen or "", default_host="127.0.0.1")
        on_first_host = parallel.data_parallel_rank_local in (None, parallel.data_parallel_index)
        self._tells_first = bool(self._offset and on_first_host and listen and listen.port)
        self._told_first_at = self._warned_at = -math.inf
        self._vouched_for: Recent[Address, None] = Recent()
        self._lock = threading.Lock()  # Guards the card, and the ports in it.
        self._sibling_ports: Recent[int, None] = Recent()
        # For the step thread to take: answers to the decode side, and for each message that did
        # not arrive its address, the reason, and when it was sent.
        self.answers: deque[Accept | Refuse | ClaimsRenewed] = deque(maxlen=MAX_UNREAD)
        self.undelivered: deque[tuple[str, str, float]] = deque(maxlen=MAX_UNREAD)
        self._contacts = Contacts(setup, self._offset, HandoffCard(dict(identity), ()))
        self.address, self.close = self._contacts.messenger.address, self._contacts.close

    def start(self, hear: Callable[[BlockRequest | Decline | RenewClaims], None]) -> None:
        """An engine that is idle, or in a long step, reads nothing. So `hear` gets each message for
        the prefill side at once, on the messenger's thread."""
        self._contacts.messenger.watch(functools.partial(self._deliver, hear))
        self.tell_first_engine()
        self._contacts.check_at_start_up()

    def update_card(self) -> None:
        with self._lock:
            self._contacts.introduce(HandoffCard(dict(self._identity), tuple(self._sibling_ports)))

    def send_all(self, outbox: list[tuple[str, Message]]) -> None:
        """Empties a table's outbox."""
        for to, message in outbox:
            self._send(to, message)
        outbox.clear()

    def allows(self, peer: str, since: float) -> bool | None:
        """Whether `peers` lists it, or lists an instance of which it is a data-parallel engine.
        None while that instance, which is asked from `since` on, has not said."""
        if self._setup.allows(peer) or (where := Address.parse(peer)) in self._vouched_for:
            return True
        if not where or not (first := self._setup.settings.peer_list.listed_below(where)):
            return False
        card, began = self._contacts.find(str(first))
        if card.done() and not card.exception():
            if where.port in card.result().sibling_ports:
                self._vouched_for[where] = None
                return True
            if began > since + _TELLING_SECONDS:
                return False
        return False if time.monotonic() > since + _VOUCHING_SECONDS else None

    def tell_first_engine(self) -> None:
        """vLLM does not tell an engine of the others. The first may also restart by itself."""
        now = time.monotonic()
        if self._tells_first and now - self._told_first_at > _SECONDS_BETWEEN_REMINDERS:
            self._told_first_at, own = now, Address.parse(self.address)
            assert own
            self._send(str(own._replace(port=own.port - self._offset)), Sibling(own.port))

    def _send(self, to: str, message: Message) -> None:
        sent_at = time.monotonic()

        def ended(sent: Future[None]) -> None:
            if not sent.cancelled() and (error := sent.exception()):
                self.undelivered.append((to, str(error), sent_at))

        try:
            self._contacts.messenger.send(to, messages.encode(message)).add_done_callback(ended)
        except XferkitError as error:  # It is too large, or the mailbox has been closed.
            self.undelivered.append((to, str(error), sent_at))

    def _deliver(
        self, hear: Callable[[BlockRequest | Decline | RenewClaims], None], data: bytes
    ) -> None:
        try:
            message = messages.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return log.warning("ignoring what is no message of an XferkitConnector: %.200r", error)
        if isinstance(message, Accept | Refuse | ClaimsRenewed):
            self.answers.append(message)
        elif isinstance(message, Sibling):
            with self._lock:
                self._sibling_ports[message.port] = None
            with contextlib.suppress(InputError):  # The mailbox is closing.
                self.update_card()
        elif isinstance(message, Decline) or self._may_answer(message.reply_to):
            hear(message)

    def _may_answer(self, address: str) -> bool:
        """Whoever has the secret may name any port of a listed host."""
        if self._setup.allows(address, any_port=True):
            return True
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("ignoring the instance at %.300r, which is not listed under peers", address)
        return False
