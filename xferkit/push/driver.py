"""What gives a protocol table a lock and a clock."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from xferkit.metrics import Metrics

log = logging.getLogger("xferkit.push")

# Up to this size, copying or checking a value costs less than waking a thread to do it.
INLINE_BYTES = 64 << 10


def spawn(name: str, function: Callable[..., None], *arguments: object) -> threading.Thread:
    """A daemon, so that a call stuck in a plugin cannot keep the process from ending."""
    thread = threading.Thread(target=function, args=arguments, name=f"xferkit-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, timeout: float) -> None:
    if thread and thread is not threading.current_thread():
        thread.join(timeout)


class Driver:
    """`with driver as now:` encloses every use of its table. Leaving it sends what the table has
    to say, and then, with the lock released, completes futures."""

    def __init__(self, metrics: Metrics, transport: str) -> None:
        self._lock = threading.Lock()  # Guards the table, and all else that a subclass changes.
        self._metrics = metrics
        self._transport = transport
        self._counts: Counter[str] = Counter()
        self._times: list[tuple[str, float]] = []
        self._alarm = threading.Event()
        self._stopped = False
        self._clock: threading.Thread | None = None

    def __enter__(self) -> float:
        self._lock.acquire()
        return time.monotonic()

    def __exit__(self, *_: object) -> None:
        try:
            calls = self._flush()
        finally:
            self._lock.release()
        for call in calls:
            call()

    def tally(self) -> None:
        """Hands the figures to the metrics, which is too slow to do for each small push."""
        with self._lock:
            for plugin in (None, self._transport):
                self._metrics.count(plugin, **self._counts)
                for name, seconds in self._times:
                    self._metrics.observe(name, seconds, plugin)
            self._counts.clear()
            self._times.clear()

    def _flush(self) -> Sequence[Callable[[], object]]:
        """Acts on the table's results. Gives the calls to make once the lock is released."""
        raise NotImplementedError

    def _tick(self) -> float:
        """Gives the seconds until the next tick, which `_alarm` cuts short."""
        raise NotImplementedError

    def _start_clock(self, name: str) -> None:
        self._clock = spawn(name, self._keep_time)

    def _stop_clock(self) -> None:
        self._stopped = True
        self._alarm.set()
        join(self._clock, 5)

    def _keep_time(self) -> None:
        while not self._stopped:
            pause = 1.0
            try:
                pause = self._tick()
            except Exception:
                log.exception("a fault in xferkit; deadlines are still kept")
            if len(self._times) > 64:
                self.tally()
            if self._alarm.wait(pause):
                self._alarm.clear()
