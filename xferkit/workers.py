"""Threads that may be abandoned.

`ThreadPoolExecutor` joins its threads at exit, so one call stuck in a back end would keep the
process from ending.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Runs calls in the order they came, on up to `limit` threads that start when needed."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = f"xferkit-{name}"
        self._limit = limit
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the three below.
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closed = False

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
            self._unfinished += 1
            self._calls.put(call)
            if len(self._threads) < min(self._unfinished, self._limit):
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._threads.append(thread)
                thread.start()
        return future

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

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # An idle thread must not keep the last call's tensors alive.
            with self._lock:
                self._unfinished -= 1
