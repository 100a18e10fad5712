"""Messages between schedulers, as small pushes: so they share the secret and the limits of all."""

import concurrent.futures
import logging
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec
import torch

from xferkit.errors import ConfigError
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.messages import Hello, Message
from xferkit.vllm.setup import Setup, split

log = logging.getLogger("xferkit")

_MAX_MESSAGE_BYTES = 1 << 20
_MAX_UNREAD = 4096
_GREETING_SECONDS = 2.0


class Mailbox:
    def __init__(self, setup: Setup, offset: int, identity: dict[str, str]) -> None:
        self._setup = setup
        self._identity = identity
        # Always over tcp: the configured transport may need a GPU, and a scheduler has none.
        self._connector = setup.open(
            **setup.ports(offset), transport="tcp", storage=(), staging=(), pool_size=16 << 20
        )
        self.address = self._connector.address
        # An idle engine takes no steps, and so reads nothing. What must be answered all the same
        # is answered by `screen`, on a thread of xferkit's, which says whether to keep the message.
        self.screen: Callable[[Message], bool] = lambda message: True
        self._unread: deque[Message] = deque(maxlen=_MAX_UNREAD)
        self._answers: queue.SimpleQueue[Hello] = queue.SimpleQueue()
        self._connector._transport().receiving.watch(self._arrived)
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def send(self, to: str, message: Message) -> Future[Any]:
        data = torch.frombuffer(bytearray(messages.encode(message)), dtype=torch.uint8)
        return self._connector.push(uuid.uuid4().hex, data, to=to)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def take(self) -> list[Message]:
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def close(self) -> None:
        self._connector.close()

    def _arrived(self, name: str) -> None:
        self._connector.receive(name).add_done_callback(self._read)

    def _read(self, future: Future[Any]) -> None:
        if future.cancelled() or future.exception():
            return
        data = future.result()
        if data.dtype != torch.uint8 or data.nbytes > _MAX_MESSAGE_BYTES:
            return
        try:
            message = messages.decode(data.numpy().data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            log.warning("ignoring a message that is not from an XferkitConnector of this version")
            return
        if not isinstance(message, Hello):
            if self.screen(message):
                self._unread.append(message)
        elif message.reply_to is None:
            self._answers.put(message)
        elif self._setup.allows(message.reply_to, any_port=True):
            self.send(message.reply_to, Hello(self._identity, self.address, None))

    def _greet(self) -> None:
        """Refuses to start beside a peer with another model. One that is not up yet will ask us."""
        peers = [peer for peer in self._setup.settings.peers if split(peer)[1]]
        hello = Hello(self._identity, self.address, self.address)
        sent = [self.send(peer, hello) for peer in peers]
        done, silent = concurrent.futures.wait(sent, _GREETING_SECONDS)
        for future in silent:
            future.cancel()
        for peer, future in zip(peers, sent, strict=True):
            if future in done and future.exception():
                log.warning("cannot greet peer %s: %s", peer, future.exception())
        deadline = time.monotonic() + _GREETING_SECONDS
        for _ in (future for future in done if not future.exception()):
            try:
                answer = self._answers.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                log.warning("a peer did not answer. Is this instance among its peers?")
                return
            if different := messages.difference(self._identity, answer.identity):
                raise ConfigError(
                    f"peer {answer.address!r} differs from this instance in: {different}. Run both "
                    "with the same model and KV settings, or take it out of peers."
                )
