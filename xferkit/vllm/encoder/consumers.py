"""What a producer knows of the consumers that it pushes to."""

import time
from concurrent.futures import Future

from xferkit.vllm.greeting import Card, Greeter

_ANSWER_SECONDS = 10.0
# A card is asked for again in the background after the first, and no longer used after the second.
# A stale one can make pushes fail, but never gives wrong bytes, because keys cover the model.
_FRESH_SECONDS, _USABLE_SECONDS = 1.0, 10.0


class Consumers:
    """Used on the step thread, which only ever finds answers that are already there."""

    def __init__(self, greeter: Greeter) -> None:
        self._greeter = greeter
        # Each holds a greeting's future, and when that greeting began.
        self._asked: dict[str, tuple[Future[Card], float]] = {}
        self._known: dict[str, tuple[Future[Card], float]] = {}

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
            self._asked[peer] = (self._greeter.greet(peer, _ANSWER_SECONDS), now)
        return known if known and now - asked_at < _USABLE_SECONDS else self._asked[peer][0]
