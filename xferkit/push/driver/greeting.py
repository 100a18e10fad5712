"""Asks a listening connector for its card: a few bytes by which its owner introduces itself.

A question and its answer go through the `reservation` plugin, each signed with the secret. So the
one who answers contacts nobody, and the one who asks needs no port. A question with the wrong
secret gets no answer, so a sender's HELLO goes with it, which is rejected aloud.
"""

import contextlib
import hmac
import queue
import secrets
import time

from xferkit.errors import DeadlineExceeded, TransferError
from xferkit.push.driver.base import Parts
from xferkit.push.protocol.wire import Type, Wire
from xferkit.runtime.address import Address, resolve
from xferkit.runtime.interrupts import uninterrupted
from xferkit.runtime.threads import Threads

_NONCE_BYTES = 16
_TAG_BYTES = 32
MAX_CARD_BYTES = 64 << 10


def ask(parts: Parts, lookups: Threads, where: Address, timeout: float) -> bytes:
    secret, nonce = parts.registry.settings.secret, secrets.token_bytes(_NONCE_BYTES)
    deadline = time.monotonic() + timeout
    wire = Wire(secret)
    cards: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None is a rejection.

    def hear(reply: bytes) -> None:
        tag, card = reply[:_TAG_BYTES], reply[_TAG_BYTES:]
        if not cards.empty():
            return
        if hmac.compare_digest(tag, _tag(secret, b"answer", nonce + card)):
            cards.put(card)
        elif (frame := wire.unpack(reply)) and frame.type == Type.REJECT:
            cards.put(None)

    try:
        host = uninterrupted(lookups.submit, resolve, where.host).result(timeout)
        channel = uninterrupted(parts.reservation.connect, host, where.port, hear)
    except Exception as error:
        raise TransferError(f"cannot reach {where}: {error!r}. Check the address.") from None
    with contextlib.closing(channel):
        while (left := deadline - time.monotonic()) > 0:
            uninterrupted(channel.send, _tag(secret, b"question", nonce) + nonce)
            uninterrupted(channel.send, wire.pack(Type.HELLO, 0, 0))
            with contextlib.suppress(queue.Empty):
                if (card := cards.get(timeout=min(left, 1))) is None:
                    raise TransferError(
                        f"{where} does not have this connector's secret. Set the same secret on "
                        "both sides."
                    )
                return card
    raise DeadlineExceeded(
        f"nobody answers at {where}. Check that it runs, that this is its listen address, and that "
        "both have the same secret."
    )


def answer(secret: str | None, question: bytes, card: bytes) -> bytes | None:
    """None if it is not the question of someone who has the secret."""
    tag, nonce = question[:_TAG_BYTES], question[_TAG_BYTES:]
    if len(nonce) == _NONCE_BYTES and hmac.compare_digest(tag, _tag(secret, b"question", nonce)):
        return _tag(secret, b"answer", nonce + card) + card
    return None


def _tag(secret: str | None, kind: bytes, data: bytes) -> bytes:
    key = (secret or "").encode(errors="surrogatepass")
    return hmac.digest(key, b"xferkit encoder 1 " + kind + data, "sha256")  # The wire fixes this.
