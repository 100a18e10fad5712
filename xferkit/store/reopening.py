"""Opens a tier again: after its helper has ended, or after an optional tier failed to open.

It happens at the tier's next call, so `Tier` alone decides when, with its rests and probes, and how
long a caller waits. Opening may hang, so it runs on a thread.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region
from xferkit.store.backend import Backend, InProcess, Method, not_open

# It is more than a helper may take to stop.
_CLOSE_TIMEOUT = 7.0


class Reopening:
    """A `Backend` that passes its calls to another, which it makes whenever it has none."""

    ended = False

    def __init__(
        self, loop: Loop, name: str, make: Callable[[], Backend], opened: Backend | None = None
    ) -> None:
        """Without `opened`, the first attempt begins at once."""
        self.opened = opened
        # The memory that a backend in this process must be told of.
        self.regions: Sequence[Region] = ()
        self._loop, self._name, self._make = loop, name, make
        self._thread = Threads(f"open-{name}", 1)
        # The attempt at start-up, until its backend has an owner.
        self._first: Future[Backend] | None = None if opened else self._thread.submit(make)
        self._attempt: Pending[Backend] | None = None

    def take_if_open(self, timeout: float) -> Backend:
        """Hands the backend over, if it opens in time. This object is then no longer needed."""
        assert self._first
        if not wait([self._first], timeout).done:
            raise not_open(self._name, timeout)
        first, self._first = self._first, None
        backend = first.result()
        self.close()
        return backend

    @property
    def evicts(self) -> bool:
        return bool(self.opened and self.opened.evicts)

    @property
    def capacity(self) -> int | None:
        return self.opened.capacity if self.opened else None

    @property
    def busy(self) -> bool:
        return bool(self.opened and self.opened.busy)

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        if self.opened and not self.opened.ended:
            return self.opened.start(method, *arguments)
        result: Pending[Any] = Pending()
        if (first := self._first) and not first.done():
            # It has outlasted `tier_timeout` already, so nobody waits for it again.
            result.set(error=ConnectionError("it is not open yet"))
            return result
        if not self._attempt or self._attempt.done:
            self._attempt = self._loop.on_thread(self._thread, self._open)
        attempt = self._attempt

        def go_on() -> None:
            if attempt.error:
                result.set(error=ConnectionError(str(attempt.error)))
            else:
                call = attempt.value.start(method, *arguments)
                call.then(lambda: result.set(call.value, call.error))

        attempt.then(go_on)
        return result

    def abort(self) -> None:
        if self.opened:
            self.opened.abort()

    def take_evicted(self) -> Sequence[str]:
        return self.opened.take_evicted() if self.opened else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self.opened.stats() if self.opened else {}

    def close(self) -> None:
        """If an attempt hangs, its thread closes whatever it opens in the end."""
        self._thread.submit(self._close)
        self._thread.close(_CLOSE_TIMEOUT if self.opened else 0.1)

    def _open(self) -> Backend:
        first, self._first = self._first, None
        backend = first.result() if first and not first.exception() else self._make()
        if isinstance(backend, InProcess):
            try:
                backend.register(self.regions)
            except Exception:
                backend.close()
                raise
        self.opened = backend
        return backend

    def _close(self) -> None:
        if self.opened:
            self.opened.close()
        elif self._first and not self._first.exception():
            self._first.result().close()
