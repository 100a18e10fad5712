"""Messages between schedulers. Each is a small push, so it has a push's secret and limits."""

import logging
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError

import msgspec
import torch

from xferkit import InputError, Operation, XferkitError, backoff
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.messages import Message
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

MAX_MESSAGE_BYTES = 1 << 20
MAX_UNREAD = 4096
_POOL_BYTES = 16 << 20
_SECONDS_BETWEEN_WARNINGS = 10.0
_PARTING_SECONDS = 1.0


class Mailbox:
    def __init__(self, setup: Setup, offset: int) -> None:
        self._setup = setup
        self._unread: deque[Message] = deque(maxlen=MAX_UNREAD)
        self._next_warning = 0.0
        self._closing = False
        # Always over tcp: the configured transport may need a GPU, and a scheduler has none.
        changes = {"transport": "tcp", "storage": (), "staging": (), "pool_size": _POOL_BYTES}
        self._connector = setup.open(**setup.config.ports(offset), **changes)
        self.address = self._connector.address

    def listen(self, hear: Callable[[Message], bool]) -> None:
        """An engine that is idle, or in a long step, reads nothing. So `hear` gets each message at
        once, on a thread of xferkit's. Those for which it gives False are kept for `take`."""

        def deliver(id: str) -> None:
            try:
                if (message := self._read(id)) and not hear(message):
                    self._unread.append(message)
            except InputError:
                if not self._closing:  # Then no answer can be sent any more, and none is owed.
                    raise

        self._connector.watch_arrivals(deliver)

    def may_answer(self, address: str) -> bool:
        """Whoever has the secret may name any port of a listed host."""
        if self._setup.allows(address, any_port=True):
            return True
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("ignoring the instance at %.300r, which is not listed under peers", address)
        return False

    def send(self, to: str, message: Message) -> Operation[None]:
        data = torch.frombuffer(bytearray(messages.encode(message)), dtype=torch.uint8)
        return self._connector.push(uuid.uuid4().hex, data, to=to, request="mail")

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def take(self) -> list[Message]:
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def close(self) -> None:
        """A message to an instance that is down must not hold up a shutdown."""
        for _ in backoff(_PARTING_SECONDS):
            if not self._connector.stats().get("pending_pushes"):
                break
        else:
            self._connector.cancel("mail")
        self._closing = True
        self._connector.close()

    def _read(self, id: str) -> Message | None:
        try:
            data = self._connector.receive(id).result()
            if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
                raise ValueError("it is not bytes")
            if data.nbytes > MAX_MESSAGE_BYTES:
                raise ValueError(f"it has more than {MAX_MESSAGE_BYTES} bytes")
            return messages.decode(data.numpy().data)
        except (XferkitError, CancelledError):
            return None  # The mailbox is closing.
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            log.warning("ignoring a push that is no message of an XferkitConnector: %.200r", error)
            return None
