"""How a producer learns what stands behind a consumer's address: its model and its shards.

A question and its answer go through the `reservation` plugin, each signed with the secret. So a
consumer contacts nobody, and a producer needs no port.
"""

import contextlib
import hmac
import queue
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Annotated

import attrs
import msgspec

from xferkit.errors import ConfigError, DeadlineExceeded, TransferError, XferkitError
from xferkit.push.listener import bind, locate
from xferkit.runtime import address
from xferkit.runtime.threads import Threads
from xferkit.vllm.encoder.instance import Instance
from xferkit.vllm.setup import join, split

_NONCE_BYTES = 16
_TAG_BYTES = 32
_THREADS = 32
_GREETING_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
# An answer is asked for again in the background after the first, and no longer used after the
# second. A stale one costs pushes, never bytes: keys cover the model.
_FRESH_SECONDS, _USABLE_SECONDS = 1.0, 10.0


class Card(msgspec.Struct, frozen=True):
    model: dict[str, str]
    transport: str
    shards: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    pool_size: int


@attrs.frozen
class Consumer:
    shards: tuple[str, ...]
    pool_size: int
    heard_at: float


class Directory:
    """Used on the step thread, which only ever finds answers that are already there."""

    def __init__(self, instance: Instance, model: Mapping[str, str]) -> None:
        self._settings = settings = instance.settings
        self._card = Card(
            dict(model), settings.transport or "", instance.shards, settings.pool_size
        )
        self._askers = Threads("directory", _THREADS)
        self._asked: dict[str, Future[Consumer]] = {}
        self._known: dict[str, Consumer] = {}
        self._reservation = instance.open_reservation()
        try:
            if instance.produces:
                self._greet()
            if instance.receives:
                where = locate(attrs.evolve(settings, listen=instance.address))
                place = (where.host, where.port)
                bind(lambda: self._reservation.listen(*place, self._answer), "listen", *place)
        except BaseException:
            self.close()
            raise

    def find(self, peer: str) -> Future[Consumer]:
        """Fails if the peer is silent, or could not use what this instance encodes."""
        now = time.monotonic()
        for name in [name for name, asked in self._asked.items() if asked.done()]:
            asked = self._asked.pop(name)
            self._known.pop(name, None)
            if not asked.exception():
                self._known[name] = asked.result()
        known = self._known.get(peer)
        age = now - known.heard_at if known else _USABLE_SECONDS
        if age >= _FRESH_SECONDS and peer not in self._asked:
            patience = min(self._settings.timeout, _ANSWER_SECONDS)
            self._asked[peer] = self._askers.submit(self._ask, peer, now + patience)
        if known is None or age >= _USABLE_SECONDS:
            return self._asked[peer]
        found: Future[Consumer] = Future()
        found.set_result(known)
        return found

    def close(self) -> None:
        self._askers.close(timeout=0)
        self._reservation.close()

    def _greet(self) -> None:
        """Refuses to start beside a consumer that is up, and has another model."""
        deadline = time.monotonic() + _GREETING_SECONDS
        peers = [peer for peer in self._settings.peers if split(peer)[1]]
        for future in [self._askers.submit(self._ask, peer, deadline) for peer in peers]:
            with contextlib.suppress(TransferError, TimeoutError):
                future.result(2 * _GREETING_SECONDS)

    def _ask(self, peer: str, deadline: float) -> Consumer:
        host, port = split(peer)
        assert port
        try:
            card = self._fetch_card(host, port, deadline)
        except XferkitError:
            raise
        except Exception as error:  # Whatever a plugin raises, it fails only the requests.
            raise TransferError(f"cannot reach consumer {peer!r}: {error}") from error
        ours = self._card
        different = [name for name in ours.model if ours.model[name] != card.model.get(name)]
        different += ["transport"] * (card.transport != ours.transport)
        if different:
            raise ConfigError(
                f"consumer {peer!r} differs from this instance in: {', '.join(different)}. Run "
                "both with the same model and transport, or take it out of peers."
            )
        # The host is the one that `peers` allows: an answer cannot point anywhere else.
        shards = tuple(join(host, port + 1 + shard) for shard in range(card.shards))
        return Consumer(shards, card.pool_size, time.monotonic())

    def _fetch_card(self, host: str, port: int, deadline: float) -> Card:
        replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        nonce = secrets.token_bytes(_NONCE_BYTES)
        channel = self._reservation.connect(address.resolve(host), port, replies.put)
        with contextlib.closing(channel):
            while (left := deadline - time.monotonic()) > 0:
                channel.send(self._tag(b"question", nonce) + nonce)
                with contextlib.suppress(queue.Empty, msgspec.DecodeError):
                    reply = replies.get(timeout=min(left, 1))
                    tag, body = reply[:_TAG_BYTES], reply[_TAG_BYTES:]
                    if hmac.compare_digest(tag, self._tag(b"answer", nonce + body)):
                        return msgspec.msgpack.decode(body, type=Card)
        raise DeadlineExceeded(
            f"no consumer answers at {join(host, port)!r}. Check that it runs, that this is its "
            "listen address, and that both have the same secret."
        )

    def _answer(self, question: bytes, reply: Callable[[bytes], None]) -> None:
        tag, nonce = question[:_TAG_BYTES], question[_TAG_BYTES:]
        if len(nonce) == _NONCE_BYTES and hmac.compare_digest(tag, self._tag(b"question", nonce)):
            body = msgspec.msgpack.encode(self._card)
            reply(self._tag(b"answer", nonce + body) + body)

    def _tag(self, kind: bytes, data: bytes) -> bytes:
        secret = (self._settings.secret or "").encode(errors="surrogatepass")
        return hmac.digest(secret, b"xferkit encoder 1 " + kind + data, "sha256")
