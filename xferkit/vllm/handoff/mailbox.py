"""Messages between schedulers. Each is a small push, so it has a push's secret and limits."""

import contextlib
import logging
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError

import msgspec
import torch

from xferkit import Operation, XferkitError
from xferkit.vllm.greeting import Card, Greeter
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.messages import Hello, Message
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

MAX_MESSAGE_BYTES = 1 << 20
MAX_UNREAD = 4096
_POOL_BYTES = 16 << 20


class Mailbox:
    def __init__(self, setup: Setup, offset: int, identity: dict[str, str]) -> None:
        self._setup = setup
        self._identity = identity
        # An idle engine takes no steps, and so reads nothing. What must be answered all the same
        # is answered by `screen`, on a thread of xferkit's, which says whether to keep the message.
        self.screen: Callable[[Message], bool] = lambda message: True
        self._unread: deque[Message] = deque(maxlen=MAX_UNREAD)
        # Always over tcp: the configured transport may need a GPU, and a scheduler has none.
        changes = {"transport": "tcp", "storage": (), "staging": (), "pool_size": _POOL_BYTES}
        with contextlib.ExitStack() as stack:
            self._connector = stack.enter_context(setup.open(**setup.ports(offset), **changes))
            self.address = self._connector.address
            self._connector.watch_arrivals(self._read)
            card = Card(identity, "tcp", 1, _POOL_BYTES)
            with contextlib.closing(Greeter(self._connector, setup, card, listens=True)) as greeter:
                greeter.check_peers()
            self.close = stack.pop_all().close

    def send(self, to: str, message: Message) -> Operation[None]:
        data = torch.frombuffer(bytearray(messages.encode(message)), dtype=torch.uint8)
        return self._connector.push(uuid.uuid4().hex, data, to=to)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def take(self) -> list[Message]:
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def _read(self, id: str) -> None:
        try:
            data = self._connector.receive(id).result()
            if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
                raise ValueError("it is not bytes")
            if data.nbytes > MAX_MESSAGE_BYTES:
                raise ValueError(f"it has more than {MAX_MESSAGE_BYTES} bytes")
            message = messages.decode(data.numpy().data)
        except (XferkitError, CancelledError):
            return  # The mailbox is closing.
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            log.warning("ignoring a push that is no message of an XferkitConnector: %.200r", error)
            return
        if not isinstance(message, Hello):
            if self.screen(message):
                self._unread.append(message)
        elif message.reply_to and self._setup.allows(message.reply_to, any_port=True):
            self.send(message.reply_to, Hello(self._identity, self.address, None))
