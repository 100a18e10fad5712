"""A small event loop that any thread can turn.

asyncio's loop belongs to one thread. Handing work to that thread and back would mean waiting for
the GIL twice, which beside a busy engine takes longer than moving 100 MiB.
"""

import contextlib
import ctypes
import heapq
import itertools
import logging
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, TypeVar

from xferkit.runtime.interrupts import uninterrupted
from xferkit.runtime.threads import Threads

T = TypeVar("T")
log = logging.getLogger("xferkit")

# How often the loop's own thread polls a device.
_POLL_EVERY = 0.001
# How long that thread stays asleep after a caller has turned the loop, since each wake takes the
# GIL from that caller. It is shorter while some work is `hurried`.
_DEFER = 0.05
_DEFER_IF_HURRIED = 0.005
# A caller that starts a job or polls begins no further step after this time.
_CALLERS_TURN = 0.001

# These calls never wait, so they keep the GIL.
_libc = ctypes.PyDLL(None, use_errno=True)


class Pending(Generic[T]):
    """A result that a coroutine on the loop can await. Only the loop may set it."""

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self._listeners: list[Callable[[], object]] = []

    def set(self, value: Any = None, error: BaseException | None = None) -> None:
        """Only the first call counts."""
        if not self.done:
            self.done, self.value, self.error = True, value, error
            listeners, self._listeners = self._listeners, []
            for listener in listeners:
                listener()

    def then(self, listener: Callable[[], object]) -> None:
        if self.done:
            listener()
        else:
            self._listeners.append(listener)

    def __await__(self) -> Generator["Pending[T]", None, T]:
        if not self.done:
            yield self
        if self.error:
            raise self.error
        return self.value


class Budget:
    """Bounds what is in flight. Those who wait are served by rank, the lowest first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0
        self._waiting: list[tuple[int, int, int, Pending[None]]] = []
        self._arrivals = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._used

    async def take(self, amount: int, rank: int = 0) -> None:
        """An amount above the limit is granted when nothing else is in flight."""
        if not self._waiting and self._used + amount <= self.limit:
            self._used += amount
            return
        turn: Pending[None] = Pending()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), amount, turn))
        self.give(0)
        await turn

    def give(self, amount: int) -> None:
        self._used -= amount
        while self._waiting and (not self._used or self._used + self._waiting[0][2] <= self.limit):
            _, _, wanted, turn = heapq.heappop(self._waiting)
            self._used += wanted
            turn.set()


class Loop:
    """`idle`, `post`, `turn`, `attend` and `close` are for any thread, and all else is for code
    that runs on the loop."""

    def __init__(self) -> None:
        self.progressed_at = time.monotonic()
        self._inbox: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()  # Held by the thread that turns the loop. Guards all below.
        self._ready: deque[Callable[[], object]] = deque()
        self._polled: dict[Pending[bool], Callable[[], object]] = {}
        self._deadlines: dict[Pending[bool], float] = {}
        self._readers: dict[int, Callable[[], None]] = {}
        self._tasks = 0
        self._hurried = 0
        # When a caller last polled, and last turned the loop as it waited.
        self._polled_at = self._attended_at = 0.0
        self._closed = False
        self._attendant = threading.Lock()  # Held by a caller that waits and turns the loop.
        self._timer = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), "cannot make a timer")
        self._epoll = select.epoll()
        self._epoll.register(self._timer, select.EPOLLIN)
        self._own_thread = Threads.spawn("store", self._serve)

    @property
    def idle(self) -> bool:
        return not self._tasks

    def post(self, action: Callable[[], object]) -> None:
        """Runs an action on the loop: at once, unless another thread is turning it."""
        uninterrupted(self._post, action)

    def turn(self) -> None:
        """Does what can be done now. The loop's thread then expects to be called again soon."""
        if self._tasks:
            self._polled_at = time.monotonic()
            uninterrupted(self._turn_if_free, _CALLERS_TURN)

    def attend(self, done: Callable[[], bool], deadline: float) -> None:
        """Turns the loop until `done`, in place of its own thread. If another caller is doing so
        already, returns at once."""
        began, attendant, held = time.monotonic(), self._attendant, []
        try:
            uninterrupted(lambda: held.append(attendant.acquire(blocking=False)))
            while held[0] and not self._closed:
                self._attended_at = time.monotonic()
                uninterrupted(self._turn_if_free, math.inf)
                if done() or (now := time.monotonic()) > deadline:
                    return
                time.sleep(min((now - began) / 200, _POLL_EVERY))
        finally:
            if any(held):
                uninterrupted(self._stop_attending, attendant)

    def close(self) -> None:
        """Work that is left is dropped."""
        with self._lock:
            self._set_timer(0)
            self._closed = True
        self._own_thread.close(timeout=1)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Pending[T]:
        """Runs a coroutine as a task. It starts at once, and runs until it first has to wait."""
        self._tasks += 1
        result: Pending[T] = Pending()
        self._step(coroutine, result)
        return result

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Encloses work that someone waits for, and that stands still unless the loop turns."""
        self._hurried += 1
        try:
            yield
        finally:
            self._hurried -= 1

    def pause(self) -> Pending[None]:
        """Lets other tasks run, and lets a caller whose turn is over go."""
        resumed: Pending[None] = Pending()
        self._ready.append(resumed.set)
        return resumed

    def next_poll(self) -> Pending[bool]:
        """As `pause`, and also lets the loop notice what has ended meanwhile."""
        polled: Pending[bool] = Pending()
        self._poll(polled, lambda: True)
        return polled

    def until(self, condition: Callable[[], object], timeout: float = math.inf) -> Pending[bool]:
        """Polls. Gives whether the condition came true in time."""
        met: Pending[bool] = Pending()
        if condition():
            met.set(True)
        else:
            self._poll(met, condition)
            self._expire(met, timeout)
        return met

    def within(self, timeout: float, pending: Pending[Any]) -> Pending[bool]:
        """Gives whether something else ended in time."""
        ended: Pending[bool] = Pending()
        pending.then(lambda: ended.set(True))
        self._expire(ended, timeout)
        return ended

    def on_thread(
        self, threads: Threads, function: Callable[..., T], *arguments: Any
    ) -> Pending[T]:
        result: Pending[T] = Pending()

        def call() -> None:
            value, error = None, None
            try:
                value = function(*arguments)
            except BaseException as raised:
                error = raised
            self.post(lambda: result.set(value, error))

        threads.submit(call)
        return result

    @contextlib.contextmanager
    def reading(self, fd: int, reader: Callable[[], None]) -> Iterator[None]:
        """Calls `reader` in every turn, and makes sure of a turn whenever `fd` has data."""
        self._readers[fd] = reader
        self._epoll.register(fd, select.EPOLLIN)
        try:
            yield
        finally:
            del self._readers[fd]
            with contextlib.suppress(ValueError, OSError):  # The loop has been closed.
                self._epoll.unregister(fd)

    def _post(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        self._turn_if_free(_CALLERS_TURN)

    def _stop_attending(self, attendant: threading.Lock) -> None:
        attendant.release()
        self._attended_at = 0.0
        self._post(lambda: None)  # Sets the timer for the loop's own thread.

    def _poll(self, met: Pending[bool], condition: Callable[[], object]) -> None:
        self._polled[met] = condition
        met.then(lambda: self._polled.pop(met))

    def _expire(self, waiting: Pending[bool], timeout: float) -> None:
        if not waiting.done and timeout < math.inf:
            self._deadlines[waiting] = time.monotonic() + timeout
            waiting.then(lambda: self._deadlines.pop(waiting))

    def _step(self, coroutine: Coroutine[Any, Any, Any], result: Pending[Any]) -> None:
        value, error = None, None
        try:
            awaited = coroutine.send(None)
        except StopIteration as stop:
            value = stop.value
        except BaseException as raised:
            error = raised
        else:
            awaited.then(lambda: self._ready.append(lambda: self._step(coroutine, result)))
            return
        self._tasks -= 1
        result.set(value, error)

    def _turn_if_free(self, limit: float) -> None:
        # The thread that holds the lock looks at the inbox again after it has let go.
        while self._lock.acquire(blocking=False):
            try:
                self._turn(limit)
            finally:
                self._lock.release()
            if not self._inbox:
                return

    def _turn(self, limit: float) -> None:
        if self._closed:
            self._inbox.clear()
            return
        end = time.monotonic() + limit
        while True:
            try:
                self._gather_events()
                if not self._ready:
                    break
                self.progressed_at = time.monotonic()
                while self._ready and time.monotonic() < end:
                    self._ready.popleft()()
            except Exception:
                log.exception("a fault in xferkit's store")
            if time.monotonic() >= end:
                break
        now = time.monotonic()
        due = min(self._deadlines.values(), default=math.inf)
        if self._ready or self._polled or self._inbox:
            after_poll = self._polled_at + (_DEFER_IF_HURRIED if self._hurried else _DEFER)
            due = min(due, max(now + _POLL_EVERY, after_poll, self._attended_at + _DEFER))
        self._set_timer(due - now)

    def _gather_events(self) -> None:
        while self._inbox:
            self._ready.append(self._inbox.popleft())
        if self._ready:
            return  # Starting work comes first, so that no device stands idle.
        for reader in list(self._readers.values()):
            reader()
        for met, condition in list(self._polled.items()):
            try:
                if not met.done and condition():
                    met.set(True)
            except Exception as error:
                met.set(error=error)
        now = time.monotonic()
        for waiting in [one for one, deadline in self._deadlines.items() if deadline <= now]:
            waiting.set(False)

    def _set_timer(self, delay: float) -> None:
        """Moving the timer wakes nobody, so a caller that keeps polling keeps our thread asleep."""
        if not self._closed:
            nanoseconds = 0 if delay == math.inf else max(int(delay * 1e9), 1)
            setting = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds, 10**9))
            _libc.timerfd_settime(self._timer, 0, setting, None)

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._epoll.poll()
                if self._attendant.acquire(timeout=_DEFER):
                    self._attendant.release()
                elif time.monotonic() < self._attended_at + _DEFER:
                    continue
                else:  # A signal has stopped its holder, and may have kept it from letting go.
                    self._attendant = threading.Lock()
                with self._lock:
                    self._turn(math.inf)
                if self._inbox:
                    self._turn_if_free(math.inf)
        finally:
            self._epoll.close()
            os.close(self._timer)
