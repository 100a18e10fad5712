"""Threads that may be abandoned.

`ThreadPoolExecutor` joins its threads at exit, so one call stuck in a back end would keep the
process from ending. It also refuses work from then on, which would lose the last saves.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Threads:
    """Runs calls in the order they came, on up to `limit` daemon threads that start when needed."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = f"xferkit-{name}"
        self._limit = limit
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the three below.
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closed = False

    @classmethod
    def spawn(cls, name: str, function: Callable[..., object], *arguments: Any) -> "Threads":
        """Runs one long call on a thread that ends with it, and that `close` waits for."""
        threads = cls(name, 1)
        thread = threading.Thread(target=function, args=arguments, name=threads._name, daemon=True)
        thread.start()
        threads._threads, threads._closed = [thread], True
        return threads

    @property
    def busy(self) -> bool:
        """Whether a call that was submitted has not ended yet."""
        return self._unfinished > 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """After `close`, the future comes back cancelled."""
        future: Future[T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)

        with self._lock:
            if self._closed:
                future.cancel()
                return future
            if len(self._threads) <= min(self._unfinished, self._limit - 1):
                self._start_thread()
            if self._threads:
                self._unfinished += 1
                self._calls.put(call)
                return future
        call()
        return future

    def map(
        self, function: Callable[[T], R], items: Sequence[T], *, if_slower_than: float = 0
    ) -> list[R]:
        """Calls the function for each item, side by side, and returns when no call is running.

        The caller works too, so it gets on even if every thread is busy. With `if_slower_than`, it
        works alone until one call has taken that many seconds: a call that the kernel answers from
        its cache costs less than waking a thread.
        """
        results: list[Any] = [None] * len(items)
        todo = deque(range(len(items)))

        def work(until_slower_than: float = math.inf) -> None:
            took = 0.0
            while took <= until_slower_than:
                try:
                    index = todo.popleft()
                except IndexError:
                    return
                began = time.perf_counter()
                results[index] = function(items[index])
                took = time.perf_counter() - began

        if if_slower_than:
            work(if_slower_than)
        others = []
        try:
            for _ in range(min(len(todo), self._limit) - 1):
                others.append(self.submit(work))
            work()
        finally:
            todo.clear()
            errors = [other.exception() for other in others if not other.cancel()]
        for error in filter(None, errors):
            raise error
        return results

    def close(self, timeout: float) -> None:
        """Lets queued calls run, and waits up to `timeout` for the threads to end."""
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._calls.put(None)
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return  # The interpreter is exiting. The threads that exist, or the caller, must do.
        self._threads.append(thread)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # An idle thread must not keep the last call's tensors alive.
            with self._lock:
                self._unfinished -= 1
