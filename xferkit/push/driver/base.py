"""What the sender and the receiver have in common: a lock around a table, and a clock."""

import functools
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import attrs
import torch

from xferkit.contracts.push import Notify, Reservation
from xferkit.errors import InputError, TransferError
from xferkit.push.driver.call import Call
from xferkit.registry import Registry
from xferkit.runtime.interrupts import uninterrupted
from xferkit.runtime.metrics import Metrics
from xferkit.runtime.threads import Threads
from xferkit.staging.stager import Stager, late_fence
from xferkit.staging.values import Value

R = TypeVar("R")
log = logging.getLogger("xferkit.push")

# Up to this size, copying or checking a value costs less than waking a thread to do it.
INLINE_BYTES = 64 << 10


@attrs.frozen
class Parts:
    """The parts of a connector that its pushes use."""

    registry: Registry
    stager: Stager
    metrics: Metrics
    reservation: Reservation
    notify: Notify
    # The GPU that was current when the connector was made.
    gpu: int = attrs.Factory(lambda: torch.cuda.is_initialized() and torch.cuda.current_device())

    def run(self, job: Callable[..., object], *arguments: object) -> None:
        """Every job on a thread of ours runs through this, because a new thread is on GPU 0."""
        try:
            if self.gpu:
                torch.cuda.set_device(self.gpu)
            job(*arguments)
        except Exception:
            log.exception("a job or a callback raised on a thread of the pushes")


class Driver:
    """`with driver as now:` encloses every use of the table. On the way out, it acts on what has
    piled up in the table. A caller's own thread comes in through `_enter`."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._settings = parts.registry.settings
        self._pid = os.getpid()
        self._alarm = threading.Event()
        self._clock: Threads | None = None
        self._lock = threading.Lock()  # Guards the table, all below, and what subclasses add.
        self.counts: Counter[str] = Counter()
        self._durations: list[tuple[str, float]] = []
        self._later: list[Callable[[], object]] = []
        self._unready: dict[Call, tuple[float, Callable[[Exception | None, float], None]]] = {}
        self._next_tick = 0.0
        self._closed = self._clock_stopped = False

    def __enter__(self) -> float:
        self._lock.acquire()
        return time.monotonic()

    def __exit__(self, *_: object) -> None:
        try:
            self._flush()
            later, self._later = self._later, []
        finally:
            self._lock.release()
        for function in later:
            function()

    def later(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls the function as soon as the lock, which the caller holds, is released."""
        self._later.append(functools.partial(function, *arguments))

    def is_plain(self, value: Value | None) -> TypeGuard[torch.Tensor]:
        """Whether one `memmove` does all that staging would."""
        packed = isinstance(value, torch.Tensor) and value.is_cpu and value.is_contiguous()
        return packed and not self._settings.staging

    def tally(self) -> None:
        """Hands the figures to the metrics, which is too slow to do for each small push."""
        self._enter(self._tally)

    def _flush(self) -> None:
        """Acts on what has piled up in the table."""
        raise NotImplementedError

    def _tick(self, now: float) -> float:
        """Keeps deadlines, and gives the seconds until the next tick."""
        raise NotImplementedError

    def _enter(self, function: Callable[..., R], *arguments: Any) -> R:
        """Calls `function(*arguments, now)` under the lock, where no Ctrl-C can stop it halfway."""

        def locked() -> R:
            with self as now:
                return function(*arguments, now)

        self._refuse_forked_child()
        return uninterrupted(locked)

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._pid:
            raise InputError(
                "this connector belongs to the process that this one was forked from. "
                "Make a new one here."
            )

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise InputError("this connector is closed. Make a new one.")

    def _await_stream(
        self, call: Call, timeout: float, then: Callable[[Exception | None, float], None]
    ) -> None:
        """Has the clock call `then(error, now)` when the call's fences have passed or failed."""
        self._unready[call] = (timeout, then)
        self._alarm.set()

    def _time_call(self, histogram: str, call: Call) -> None:
        self._durations.append((histogram, time.monotonic() - call.started_at))

    def _end_call(self, call: Call, result: Value | None, error: Exception | None) -> None:
        call.value, call.fences = None, ()
        self._unready.pop(call, None)
        self.later(call.outcome.decide, result, error)

    def _tick_soon(self) -> None:
        self._next_tick = 0.0
        self._alarm.set()

    def _start_clock(self, name: str) -> None:
        self._clock = Threads.spawn(name, self.parts.run, self._keep_time)

    def _stop_clock(self) -> None:
        self._clock_stopped = True
        uninterrupted(self._alarm.set)
        if self._clock:
            self._clock.close(self._settings.timeout)

    def _keep_time(self) -> None:
        while not self._clock_stopped:
            pause = 1.0
            try:
                with self as now:
                    next_poll = self._poll_streams(now)
                    if now >= self._next_tick:
                        self._next_tick = now + self._tick(now)
                    if len(self._durations) > 64:
                        self._tally(now)
                    pause = min(next_poll, self._next_tick - now)
            except Exception:
                log.exception("a fault in xferkit; deadlines are still kept")
            if self._alarm.wait(pause):
                self._alarm.clear()

    def _poll_streams(self, now: float) -> float:
        """Gives the seconds until the next poll, which grow with the time waited."""
        pause = math.inf
        for call, (timeout, then) in list(self._unready.items()):
            waited = now - call.started_at
            try:
                passed = all(fence.query() for fence in call.fences)
                if not passed and waited <= timeout:
                    pause = min(pause, max(waited / 4, 20e-6), 1e-3)
                    continue
                error: Exception | None = None if passed else late_fence()
            except Exception as cause:
                error = TransferError(f"the caller's stream failed: {cause}")
            del self._unready[call]
            then(error, now)
        return pause

    def _tally(self, _: float) -> None:
        for plugin in (None, self._settings.transport):
            self.parts.metrics.count(plugin, **self.counts)
            for name, seconds in self._durations:
                self.parts.metrics.observe(name, seconds, plugin)
        self.counts.clear()
        self._durations.clear()
