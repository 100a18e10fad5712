"""A small event loop that any thread can have turned at once.

asyncio's loop belongs to one thread, which has to win the GIL before it starts on new work. Beside
a busy engine that takes longer than moving 100 MiB. Here the thread that brings the work turns the
loop itself.

The main thread is the exception. Python raises Ctrl-C there between any two instructions, and a
turn that stopped halfway could keep a lock or lose a slot. So the main thread only appends to
queues and sleeps, which is safe to interrupt anywhere. It sleeps while the loop's own thread takes
the turn for it, so that thread finds the GIL free. A program that no signal interrupts can say so,
and its main thread is then like any other.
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

from xferkit.errors import InputError
from xferkit.runtime.threads import Threads

T = TypeVar("T")
log = logging.getLogger("xferkit")

# The longest and the shortest pause with which the loop's own thread polls a device.
_POLL_EVERY = 0.001
_SHORTEST_POLL = 30e-6
# How long that thread stays asleep after a caller has turned the loop, since each wake takes the
# GIL from that caller. It is shorter while some work is `urgent`.
_DEFER = 0.05
_DEFER_IF_URGENT = 0.005
# A caller that starts a job or polls begins no further step after this time.
_CALLERS_TURN = 0.001
# The main thread sleeps no longer than this for a turn that is taken for it.
_LONGEST_TURN = 0.05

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
    """`idle`, `post`, `call`, `turn`, `attend` and the closing methods are for any thread, and all
    else is for code that runs on the loop."""

    def __init__(
        self,
        name: str = "store",
        *,
        interruptible: bool,
        eager: bool = False,
        prepare_thread: Callable[[], object] | None = None,
    ) -> None:
        """The main thread never turns a loop that is `interruptible`. An `eager` loop has no
        callers that poll it, so its own thread never holds back for them. That thread calls
        `prepare_thread` before its first turn."""
        self.progressed_at = time.monotonic()
        # These are called whenever some steps have run.
        self.after_steps: list[Callable[[], object]] = []
        self._interruptible, self._eager = interruptible, eager
        self._inbox: deque[Callable[[], object]] = deque()
        self._sleepers: deque[threading.Lock] = deque()  # Each is released after the next turn.
        self._polled_at = 0.0  # When a caller last polled.
        self._waiter = threading.Lock()  # Held by a caller that turns the loop while it waits.
        self._lock = threading.Lock()  # Held by the thread that turns the loop. Guards all below.
        self._ready: deque[Callable[[], object]] = deque()
        self._polled: dict[Pending[bool], Callable[[], object]] = {}
        self._deadlines: dict[Pending[bool], float] = {}
        self._first_deadline = math.inf  # None of them passes before this.
        self._readers: dict[int, Callable[[], None]] = {}
        # For each caller that waits: whether it has what it waits for, and when it gives up.
        self._attendants: list[tuple[Callable[[], bool], float]] = []
        self._attended_at = self._poll_began_at = 0.0
        self._turned_by: int | None = None  # The thread that is running steps.
        self._tasks = 0
        self._urgent = 0
        self._closed = self._closes_when_idle = False
        self._timer_due: float | None = math.inf
        self._timer = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), "cannot make a timer")
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # Keeps the bell from being closed while it is rung. A signal's handler may ring it too.
        self._bell_lock = threading.RLock()
        self._epoll = select.epoll()
        self._epoll.register(self._timer, select.EPOLLIN)
        # Each ring wakes the thread once, so the bell never has to be read.
        self._epoll.register(self._bell, select.EPOLLIN | select.EPOLLET)
        self._own_thread = Threads.spawn(name, self._serve, prepare_thread)

    @property
    def idle(self) -> bool:
        return not self._tasks

    def post(self, action: Callable[[], object], *, wait: bool = True) -> None:
        """Runs an action on the loop: at once, unless another thread is turning it. Without `wait`,
        the main thread does not sleep for that turn."""
        self._inbox.append(action)
        self._take_turn(wait)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Waits for a function to run on the loop, and gives its result."""
        if self._turned_by == threading.get_ident():
            # Callbacks run on the loop only when an exiting interpreter refuses new threads.
            raise InputError("a callback cannot wait for its connector while Python is exiting")
        results: list[T] = []
        errors: list[BaseException] = []
        ended = _held_lock()

        def run() -> None:
            try:
                results.append(function(*arguments))
            except BaseException as error:
                errors.append(error)
            ended.release()

        self.post(run, wait=False)
        while not ended.acquire(timeout=_LONGEST_TURN):
            if self._closed and not (results or errors):
                raise InputError("this connector is closed. Make a new one.")
        if errors:
            raise errors.pop()
        return results.pop()

    def turn(self) -> None:
        """Does what can be done now. The loop's thread then expects to be called again soon."""
        if self._tasks:
            self.expect_caller()
            self._take_turn(wait=True)

    def expect_caller(self) -> None:
        """Has the loop's own thread hold back for a moment, since `turn` will be called soon."""
        self._polled_at = time.monotonic()

    def attend(self, done: Callable[[], bool], deadline: float) -> None:
        """Has devices polled closely until `done`, for a caller that is about to wait for that.
        One caller at a time does the polling itself, which spares it a change of threads."""

        def note() -> None:
            self._attendants.append((done, deadline))
            self._attended_at = time.monotonic()

        if not (self._may_turn() and self._waiter.acquire(blocking=False)):
            self.post(note, wait=False)
            return
        began = time.monotonic()
        try:
            while not self._closed:
                had_turn = self._turn_if_free(_CALLERS_TURN)
                if done() or (now := time.monotonic()) > deadline:
                    break
                if not (had_turn and self._ready):
                    time.sleep(min((now - began) / 200, _POLL_EVERY))
        finally:
            self._waiter.release()
            self.post(lambda: None)  # This sets the timer for the loop's own thread again.

    def close(self) -> None:
        """Work that is left is dropped."""
        with self._lock:
            self._stop()
        self._own_thread.close(timeout=1)

    def close_when_idle(self) -> None:
        """Does not wait for tasks that are left. The loop runs until the last of them has ended."""
        idle = self.call(lambda: self.idle)
        self._closes_when_idle = True
        self._ring()
        self._own_thread.close(timeout=1 if idle else _LONGEST_TURN)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Pending[T]:
        """Runs a coroutine as a task. It starts at once, and runs until it first has to wait."""
        self._tasks += 1
        result: Pending[T] = Pending()
        self._step(coroutine, result)
        return result

    @contextlib.contextmanager
    def urgent(self) -> Iterator[None]:
        """Encloses work that someone waits for, and that stands still unless the loop turns."""
        self._urgent += 1
        try:
            yield
        finally:
            self._urgent -= 1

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

    def _may_turn(self) -> bool:
        return not self._interruptible or threading.get_ident() != threading.main_thread().ident

    def _take_turn(self, wait: bool) -> None:
        if self._may_turn():
            self._turn_if_free(_CALLERS_TURN)
        elif self._lock.locked() or self._closed:
            pass  # The thread that holds the lock looks at the inbox again after it has let go.
        elif wait:
            self._sleepers.append(turned := _held_lock())
            self._ring()
            turned.acquire(timeout=_LONGEST_TURN)
        else:
            self._ring()

    def _ring(self) -> None:
        """Wakes the loop's own thread."""
        with self._bell_lock:
            if not self._closed:
                _libc.eventfd_write(self._bell, 1)

    def _stop(self) -> None:
        with self._bell_lock:
            if not self._closed:
                self._closed = True
                _libc.eventfd_write(self._bell, 1)

    def _poll(self, met: Pending[bool], condition: Callable[[], object]) -> None:
        self._polled[met] = condition
        self._poll_began_at = time.monotonic()
        met.then(lambda: self._polled.pop(met))

    def _expire(self, waiting: Pending[bool], timeout: float) -> None:
        if not waiting.done and timeout < math.inf:
            self._deadlines[waiting] = deadline = time.monotonic() + timeout
            self._first_deadline = min(self._first_deadline, deadline)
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

    def _turn_if_free(self, limit: float) -> bool:
        """False if another thread has the loop."""
        # The thread that holds the lock looks at the inbox again after it has let go.
        while self._lock.acquire(blocking=False):
            try:
                self._turn(limit)
            finally:
                self._lock.release()
            if not self._inbox:
                return True
        return False

    def _turn(self, limit: float) -> None:
        if self._closed:
            self._inbox.clear()
            return
        end = time.monotonic() + limit
        while True:
            _run_guarded(self._gather_events)
            if not self._ready:
                break
            self.progressed_at = began = time.monotonic()
            self._run_steps(end)
            if began - _CALLERS_TURN < self._polled_at:
                self.expect_caller()  # The time that a caller spent here is no part of its absence.
            if time.monotonic() >= end:
                break
        if self._closes_when_idle and not (self._tasks or self._ready or self._inbox):
            self._stop()
        else:
            self._set_timer(min(self._next_poll(), self._first_deadline))

    def _run_steps(self, end: float) -> None:
        self._turned_by = threading.get_ident()
        while self._ready and time.monotonic() < end:
            _run_guarded(self._ready.popleft())
        for function in self.after_steps:
            _run_guarded(function)
        self._turned_by = None

    def _next_poll(self) -> float:
        """When the loop's own thread should next look for work. Pauses grow with the wait."""
        has_steps = self._ready or self._inbox
        if not (has_steps or self._polled or self._attendants):
            return math.inf
        now = time.monotonic()
        if self._waiter.locked():
            return now + _DEFER
        self._attendants = [
            (done, end) for done, end in self._attendants if now < end and not done()
        ]
        if not (self._eager or self._attendants):
            defer = _DEFER_IF_URGENT if self._urgent else _DEFER
            return max(now + _POLL_EVERY, self._polled_at + defer)
        if has_steps:
            return now
        pause = (now - self._poll_began_at) / 4 if self._eager else (now - self._attended_at) / 200
        return now + min(max(pause, _SHORTEST_POLL), _POLL_EVERY)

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
        if (now := time.monotonic()) >= self._first_deadline:
            for waiting in [one for one, deadline in self._deadlines.items() if deadline <= now]:
                waiting.set(False)
            self._first_deadline = min(self._deadlines.values(), default=math.inf)

    def _set_timer(self, due: float) -> None:
        """Moving the timer wakes nobody, so a caller that keeps polling keeps our thread asleep."""
        if due != self._timer_due:
            self._timer_due = due
            nanoseconds = 0 if due == math.inf else max(int((due - time.monotonic()) * 1e9), 1)
            setting = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds, 10**9))
            _libc.timerfd_settime(self._timer, 0, setting, None)

    def _own_limit(self) -> float:
        """A caller that polls has work of its own, such as launching a model. It would wait 5 ms
        for the GIL at each of its calls while this thread runs, so the two take turns."""
        has_caller = self._waiter.locked() or time.monotonic() < self._polled_at + _DEFER
        return _CALLERS_TURN if has_caller and not self._eager else math.inf

    def _serve(self, prepare_thread: Callable[[], object] | None) -> None:
        try:
            if prepare_thread:
                prepare_thread()
            while not self._closed:
                events = self._epoll.poll()
                sleepers = [self._sleepers.popleft() for _ in range(len(self._sleepers))]
                with self._lock:
                    if (self._timer, select.EPOLLIN) in events:
                        self._timer_due = None  # Only setting it again silences it.
                    self._turn(_CALLERS_TURN if sleepers else self._own_limit())
                for sleeper in sleepers:
                    sleeper.release()
                if self._inbox:
                    self._turn_if_free(self._own_limit())
        finally:
            with self._lock:
                self._stop()
                self._epoll.close()
                os.close(self._timer)
                os.close(self._bell)


def _run_guarded(function: Callable[[], object]) -> None:
    try:
        function()
    except Exception:
        log.exception("a fault in xferkit")


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock
