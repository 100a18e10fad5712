"""The future of a save, a load, a push or a receive, which also guards the caller's values.

An operation ends in two steps. `decide` fixes its outcome, and no copy starts after that. The
future then completes as soon as the copies that are under way have ended. So once it is done,
however it ended, the caller's memory is never touched again.
"""

import contextlib
import copy
import enum
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Self, TypeVar

from xferkit.errors import InputError
from xferkit.runtime.threads import Threads

R = TypeVar("R")
log = logging.getLogger("xferkit")

_MAX_CALLBACK_THREADS = 64
_LOCK_PATIENCE = 0.5


class Fault(enum.StrEnum):
    """Why a tier did not give a record that it may have."""

    DOWN = "down"
    DAMAGED = "damaged"


class Operation(Future[R]):
    """A `concurrent.futures.Future` that can be cancelled at any time before it is done.

    Its done-callbacks run on threads that do nothing else, so a slow one holds up no transfer.
    """

    def __init__(self, withdraw: Callable[[], object] | None = None) -> None:
        """`withdraw` asks the operation's owner to stop it, which it does by `Outcome.decide`."""
        super().__init__()
        # For a load or a lookup that is done, the tiers that failed it.
        self.faults: dict[str, Fault] = {}
        self._withdraw = withdraw
        self._pid = os.getpid()
        self._guard = threading.Lock()  # Guards the five below.
        self._copies = 0
        self._delays = 0
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[Self], object]] = []
        self._ended = False
        self._read_all = False
        # Held until the end. The base class's own lock could stay held after a Ctrl-C.
        self._latch = threading.Lock()
        self._latch.acquire()

    @property
    def values_free(self) -> bool:
        """Whether the caller may reuse its values. A save has read them long before it is done."""
        return self._read_all or (self._outcome is not None and not self._copies)

    def abandon(self) -> None:
        """As `cancel`, but it never waits. The values are in use until `values_free`."""
        if (withdraw := self._withdraw) and self._in_own_process:
            withdraw()

    def cancel(self) -> bool:
        """Waits for the copies that are under way. False if the operation had already ended."""
        self.abandon()
        self._wait(math.inf)
        return self.cancelled()

    def done(self) -> bool:
        return self._ended

    def cancelled(self) -> bool:
        return bool(self._ended and self._outcome and isinstance(self._outcome[1], CancelledError))

    def result(self, timeout: float | None = None) -> R:
        if error := self.exception(timeout):
            raise error
        assert self._outcome
        return self._outcome[0]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """A copy, because raising an error ties the caller's frames to it."""
        if not self._wait(math.inf if timeout is None else time.monotonic() + timeout):
            raise TimeoutError
        assert self._outcome
        if self.cancelled():
            raise CancelledError
        if (error := self._outcome[1]) is None:
            return None
        with contextlib.suppress(Exception):  # A plugin's own exception may refuse to be copied.
            twin = copy.copy(error)
            twin.__cause__ = error.__cause__
            return twin.with_traceback(error.__traceback__)
        return error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        if self._ended or not self._keep_callback(callback):
            _call_back(self, [callback])

    def _keep_callback(self, callback: Callable[[Self], object]) -> bool:
        self._check_process()
        with self._guard:
            if not self._ended:
                self._callbacks.append(callback)
            return not self._ended

    def _check_process(self) -> None:
        if not self._in_own_process:
            raise InputError("this future belongs to the process that this one was forked from")

    @property
    def _in_own_process(self) -> bool:
        return self._pid == os.getpid()

    def _wait(self, deadline: float) -> bool:
        while not self._ended:
            self._check_process()
            if (left := deadline - time.monotonic()) <= 0:
                return False
            # In short turns, since a Ctrl-C may keep another waiter from passing the latch on.
            if self._latch.acquire(timeout=min(left, 1.0)):
                self._latch.release()
        return True


class Outcome:
    """The owner's side of an `Operation`. The caller never sees it."""

    def __init__(self, future: Operation[Any]) -> None:
        self.future = future

    @property
    def decided(self) -> bool:
        return self.future._outcome is not None

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Encloses a use of the caller's values, and keeps the future pending until that has ended.
        Raises `CancelledError` if the outcome is fixed already."""
        future = self.future
        with future._guard:
            if future._outcome is not None:
                raise CancelledError
            future._copies += 1
        try:
            yield
        finally:
            with future._guard:
                future._copies -= 1
            self._complete()

    def start_delay(self) -> None:
        """Keeps the future from completing until `end_delay`, for work that touches no value."""
        with self.future._guard:
            self.future._delays += 1

    def end_delay(self) -> None:
        with self.future._guard:
            self.future._delays -= 1
        self._complete()

    def free_values(self) -> None:
        self.future._read_all = True

    def decide(self, result: object = None, error: BaseException | None = None) -> None:
        """Only the first call counts. A `CancelledError` cancels. It runs none of the caller's
        code, so it may be called under a lock."""
        future = self.future
        with future._guard:
            if future._outcome is None:
                future._outcome, future._withdraw = (result, error), None
        self._complete()

    def _complete(self) -> None:
        future = self.future
        with future._guard:
            if future._outcome is None or future._copies or future._delays or future._ended:
                return
            # A Ctrl-C inside `concurrent.futures.wait` can leave this lock held for good.
            locked = future._condition.acquire(timeout=_LOCK_PATIENCE)
            future._ended = True
            if locked:
                try:
                    _tell_base_class(future)
                finally:
                    future._condition.release()
            callbacks, future._callbacks = future._callbacks, []
        if not locked:
            Threads.spawn("future", _tell_base_class, future)
        future._latch.release()
        if callbacks:
            _callback_threads.submit(_call_back, future, callbacks)


def _tell_base_class(future: Operation[Any]) -> None:
    """Its state is what `concurrent.futures.wait` reads."""
    assert future._outcome
    result, error = future._outcome
    if isinstance(error, CancelledError):
        Future.cancel(future)
        future.set_running_or_notify_cancel()
    elif error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _call_back(future: Operation[Any], callbacks: list[Callable[[Any], object]]) -> None:
    for callback in callbacks:
        try:
            callback(future)
        except Exception:
            log.exception("a done-callback raised")


def _make_callback_threads() -> None:
    global _callback_threads
    _callback_threads = Threads("callback", _MAX_CALLBACK_THREADS)


_callback_threads: Threads
_make_callback_threads()
os.register_at_fork(after_in_child=_make_callback_threads)
