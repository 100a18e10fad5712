"""What the sender and the receiver have in common: a table on the loop, with ticks and figures."""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import attrs
import torch

from xferkit.contracts.push import Notify, Transport
from xferkit.contracts.staging import Fence
from xferkit.errors import InputError, TransferError
from xferkit.push.driver.call import Call
from xferkit.push.driver.dialer import Control
from xferkit.registry import Registry
from xferkit.runtime.loop import Pending
from xferkit.runtime.metrics import Metrics
from xferkit.runtime.threads import Threads
from xferkit.staging.stager import Stager, fences_passed, late_fence
from xferkit.staging.values import Value

R = TypeVar("R")
log = logging.getLogger("xferkit.push")

# Up to this size, copying or checking a value costs less than waking a thread to do it.
INLINE_BYTES = 64 << 10

# A driver's gauges, and its objects of the transport plugin.
Figures = tuple[dict[str, int], list[Transport]]


@attrs.frozen
class Parts:
    """The parts of a connector that its pushes use."""

    registry: Registry
    stager: Stager
    metrics: Metrics
    control: Control
    notify: Notify
    # Makes the connector's GPU the current one of the calling thread. A new thread is on GPU 0.
    select_gpu: Callable[[], None]

    def on_thread(self, threads: Threads, job: Callable[..., R], *arguments: object) -> Pending[R]:
        """As `Loop.on_thread`, on the connector's GPU."""

        def run() -> R:
            self.select_gpu()
            return job(*arguments)

        return self.control.loop.on_thread(threads, run)

    def is_plain(self, value: Value | None) -> TypeGuard[torch.Tensor]:
        """Whether one `memmove` does all that staging would."""
        packed = isinstance(value, torch.Tensor) and value.is_cpu and value.is_contiguous()
        return packed and not self.registry.settings.staging


class Driver:
    """Only the loop changes the table. Whenever it has run some steps, it calls `flush`. Other
    threads come in through `_call` and `_post`."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._loop = parts.control.loop
        self._settings = parts.registry.settings
        self.counts: Counter[str] = Counter()
        self._durations: list[tuple[str, float]] = []
        self._alarm: Pending[None] = Pending()  # Setting it brings the next tick forward.
        self._next_tick = 0.0
        self._closed = self._stopped = False

    def tally(self) -> None:
        """Hands the figures to the metrics, which is too slow to do for each small push."""
        for plugin in (None, self._settings.transport):
            self.parts.metrics.count(plugin, **self.counts)
            for name, seconds in self._durations:
                self.parts.metrics.observe(name, seconds, plugin)
        self.counts.clear()
        self._durations.clear()

    def stats(self) -> Figures:
        """Called on the loop, as `tally` and `flush` are."""
        raise NotImplementedError

    def tick_soon(self) -> None:
        self._alarm.set()

    def flush(self) -> None:
        """Acts on what has piled up in the table."""
        raise NotImplementedError

    def _tick(self, now: float) -> float:
        """Keeps deadlines, and gives the seconds until the next tick."""
        raise NotImplementedError

    def _start(self, _: float) -> None:
        self._loop.after_steps.append(self.flush)
        self._loop.spawn(self._keep_time())

    def _stop(self) -> None:
        self._stopped = True
        self.tick_soon()
        self.tally()

    def _call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Waits for `function(*arguments, now)` to run on the loop, and gives its result."""

        def run() -> R:
            self.flush()
            return function(*arguments, time.monotonic())

        return self._loop.call(run)

    def _post(self, function: Callable[..., object], *arguments: Any) -> None:
        """As `_call`, but it does not wait, and `now` is the time of this call."""
        self._loop.post(functools.partial(function, *arguments, time.monotonic()), wait=False)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise InputError("this connector is closed. Make a new one.")

    async def _await_caller(
        self, call: Call, fences: Sequence[Fence], timeout: float
    ) -> TransferError | None:
        """Waits for the work that the caller had queued on its streams. Gives what went wrong."""
        try:
            passed = await fences_passed(self._loop, fences, timeout, call.outcome)
        except Exception as cause:
            return TransferError(f"the caller's stream failed: {cause}")
        return None if passed else late_fence()

    def _time_call(self, histogram: str, call: Call) -> None:
        self._durations.append((histogram, time.monotonic() - call.started_at))

    async def _keep_time(self) -> None:
        while not self._stopped:
            self._alarm, now, pause = Pending(), time.monotonic(), 1.0
            try:
                pause = self._tick(now)
                if len(self._durations) > 64:
                    self.tally()
            except Exception:
                log.exception("a fault in xferkit; deadlines are still kept")
            self._next_tick = now + pause
            await self._loop.within(pause, self._alarm)
