"""Runs each request's search: on the step thread while that is quick, and then on a thread."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from xferkit import Connector, Operation, Threads
from xferkit.prefix.search import Search

log = logging.getLogger("xferkit")

_THREADS = 32
# The most of the step thread's time that one search may work for, and that all of a step's searches
# together may wait for storage.
_WORK = 0.006
_WAIT = 0.005
# A request that is alone in its engine holds up no other. Its search may work so many times longer.
_ALONE = 8
# Values in a first round: after a search that found little, after one that found more, and for a
# far tier, which answers many as quickly as a few.
_SHORT_ROUND, _LONG_ROUND, _FAR_ROUND = 16, 128, 512

Answer = Operation[list[str | None]]


class Lookup:
    def __init__(self, search: Search, local: int, deadline: float) -> None:
        self.search, self.local, self.deadline = search, local, deadline
        self.rounds = search.run()
        self.complete = self.used = False
        # The tiers that did not answer.
        self.faults: dict[str, str] = {}
        self.thread: Future[None] | None = None

    @property
    def ended(self) -> bool:
        """Whether it is complete, has failed, or has run out of time."""
        return not self.thread or self.thread.done() or time.monotonic() > self.deadline


class Lookups:
    def __init__(self, index: Connector, timeout: float) -> None:
        self._index = index
        self._timeout = timeout
        self._threads = Threads("lookup", _THREADS)
        self._patience = _WAIT
        self._near_round = _SHORT_ROUND
        self._delays: deque[float] = deque([0.0], maxlen=4)

    @property
    def far(self) -> bool:
        """Whether storage has lately been too slow to wait for within a step."""
        return min(tuple(self._delays)) > _WAIT

    @property
    def first_round(self) -> int:
        return _FAR_ROUND if self.far else self._near_round

    def next_step(self) -> None:
        self._patience = _WAIT

    def start(self, search: Search, local: int, *, is_alone: bool) -> Lookup:
        lookup = Lookup(search, local, time.monotonic() + self._timeout)
        stop_working, answer = time.monotonic() + _WORK * (_ALONE if is_alone else 1), None
        while answer := self._next_round(lookup, answer):
            began = time.monotonic()
            if not answer.done() and not self.far:
                with contextlib.suppress(TimeoutError):
                    answer.exception(max(self._patience, 0))
                waited = time.monotonic() - began
                self._patience, stop_working = self._patience - waited, stop_working + waited
                if answer.done():
                    self._note_delay(answer, waited)
            if not answer.done() or time.monotonic() > stop_working:
                lookup.thread = self._threads.submit(self._finish, lookup, answer, began)
                break
        return lookup

    def close(self) -> None:
        self._threads.close(timeout=1)

    def _finish(self, lookup: Lookup, answer: Answer | None, began: float) -> None:
        while answer and time.monotonic() < lookup.deadline:
            if not answer.done():
                answer.exception()
                self._note_delay(answer, time.monotonic() - began)
            answer, began = self._next_round(lookup, answer), time.monotonic()

    def _note_delay(self, answer: Answer, seconds: float) -> None:
        if answer.exception() or answer.result():  # An empty round says nothing of storage.
            self._delays.append(seconds)

    def _next_round(self, lookup: Lookup, last: Answer | None) -> Answer | None:
        try:
            tiers: Sequence[str | None] | None = last.result() if last else None
            if last:
                lookup.faults.update(last.faults)
            return self._index.locate(*lookup.rounds.send(tiers))  # type: ignore[arg-type]
        except StopIteration:
            lookup.complete = True
            self._near_round = _LONG_ROUND if lookup.search.found > _SHORT_ROUND else _SHORT_ROUND
        except Exception:
            log.exception("a lookup failed, so its request is computed")
        return None
