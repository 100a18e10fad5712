"""Removes the records that have outlived `ttl`, from a tier that can list them.

Every process of a fleet runs a sweeper, and they agree on nothing. Each looks at a sample now and
then, and goes through the whole tier only if the sample has an expired record. Whoever does so
clears the sample first, so the others find nothing to do.
"""

import logging
import random
import threading
import time
from typing import Any

from xferkit.runtime.threads import Threads

log = logging.getLogger("xferkit")

# Names are hashes, so the records that a tier lists first are a fair sample.
_SAMPLE = 1000
_LOOKS_A_TTL = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 3600.0
_random = random.SystemRandom()


class Sweeper:
    """It has a thread of its own, beside the calls of whoever opened the storage."""

    def __init__(self, name: str, storage: Any, ttl: float) -> None:
        self._name, self._storage, self._ttl = name, storage, ttl
        self._pause = min(max(ttl / _LOOKS_A_TTL, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._closed = threading.Event()
        self._thread = Threads.spawn(f"expiry-{name}", self._run)

    def close(self) -> None:
        self._closed.set()
        self._thread.close(timeout=0.5)

    def _run(self) -> None:
        failing = False
        while not self._closed.wait(self._pause * _random.uniform(0.5, 1)):
            try:
                if self._is_due():
                    self._sweep()
                failing = False
            except Exception as error:
                if not (failing or self._closed.is_set()):
                    log.warning(
                        'storage "%s": cannot remove expired records: %s', self._name, error
                    )
                failing = True

    def _is_due(self) -> bool:
        """In a large tier some record has always just expired, so one must be well past that."""
        last, seen = time.time() - self._ttl - self._pause, 0
        for page in self._storage.pages():
            if any(used_at is not None and used_at < last for _, _, used_at in page):
                return True
            if (seen := seen + len(page)) >= _SAMPLE:
                break
        return False

    def _sweep(self) -> None:
        for page in self._storage.pages():
            if self._closed.is_set():
                return
            last = time.time() - self._ttl
            expired = [name for name, _, used_at in page if used_at is not None and used_at < last]
            if expired and (errors := list(filter(None, self._storage.delete(expired)))):
                raise errors[0]
