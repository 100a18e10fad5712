"""Overlaps metadata calls. On a network file system each one is a round trip."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# A call that the kernel answers from its cache takes far less, and costs less than a hand-over.
_ROUND_TRIP = 200e-6


class Spread:
    """A `map` that runs on the caller's thread until a call proves slow, and then on many.

    The threads are daemons, so that a hung mount cannot keep the process from ending.
    """

    def __init__(self, threads: int) -> None:
        self._limit = threads
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the two below.
        self._threads: list[threading.Thread] = []
        self._closed = False

    def __call__(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results = []
        for item in items:
            began = time.perf_counter()
            results.append(action(item))
            if time.perf_counter() - began > _ROUND_TRIP and len(items) - len(results) > 1:
                return results + self._overlap(action, items[len(results) :])
        return results

    def close(self, deadline: float) -> None:
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._work.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _overlap(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        todo = list(enumerate(items))[::-1]
        finished: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()

        def work() -> None:
            while True:
                try:
                    index, item = todo.pop()
                except IndexError:
                    return
                try:
                    finished.put((index, action(item), None))
                except Exception as error:
                    finished.put((index, None, error))

        with self._lock:
            for helpers in range(0 if self._closed else min(len(items) - 1, self._limit)):
                if helpers == len(self._threads):
                    name = "xferkit-hf3fs-metadata"
                    self._threads.append(threading.Thread(None, self._serve, name, daemon=True))
                    self._threads[-1].start()
                self._work.put(work)
        # The caller works too, so it gets on even if every helper is busy.
        work()
        outcomes = sorted((finished.get() for _ in items), key=lambda outcome: outcome[0])
        for _, _, error in outcomes:
            if error:
                raise error
        return [result for _, result, _ in outcomes]

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work
