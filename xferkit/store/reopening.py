"""An optional tier that runs in this process. It opens on a thread, since that may hang."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from xferkit.runtime.loop import Pending
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region
from xferkit.store.backend import InProcess, Method, not_open

_CLOSE_TIMEOUT = 3.0


class Reopening:
    """A `Backend`. Until the tier is open, each call fails at once and starts another attempt."""

    def __init__(self, name: str, make: Callable[[], InProcess]) -> None:
        self.evicts = False
        self.capacity: int | None = None
        self._name, self._make = name, make
        self._regions: Sequence[Region] = ()
        self._problem = "it is not open yet"
        self._thread = Threads(f"open-{name}", 1)
        # The attempt at start-up, until its storage has an owner.
        self._first: Future[InProcess] | None = self._thread.submit(make)
        self._attempt: Future[None] | None = None
        self._opened: InProcess | None = None

    def take_if_open(self, timeout: float) -> InProcess:
        """Hands the tier over, if it opens in time. This object is then no longer needed."""
        assert self._first
        if not wait([self._first], timeout).done:
            raise not_open(self._name, timeout)
        backend, self._first = self._first.result(), None
        self.close()
        return backend

    def keep_trying(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._attempt = self._thread.submit(self._open)

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        if self._opened:
            return self._opened.start(method, *arguments)
        if self._attempt and self._attempt.done():
            self.keep_trying(self._regions)
        result: Pending[Any] = Pending()
        result.set(error=ConnectionError(self._problem))
        return result

    @property
    def opened(self) -> InProcess | None:
        return self._opened

    @property
    def busy(self) -> bool:
        return bool(self._opened and self._opened.busy)

    def restart(self) -> None:
        """A thread cannot be stopped."""

    def take_evicted(self) -> Sequence[str]:
        return self._opened.take_evicted() if self._opened else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self._opened.stats() if self._opened else {}

    def close(self) -> None:
        """If an attempt hangs, its thread closes whatever it opens in the end."""
        self._thread.submit(self._close)
        self._thread.close(_CLOSE_TIMEOUT if self._opened else 0.1)

    def _open(self) -> None:
        if self._opened:
            return
        first, self._first, backend = self._first, None, None
        try:
            backend = first.result() if first else self._make()
            backend.register(self._regions)
            self.evicts, self.capacity, self._opened = backend.evicts, backend.capacity, backend
        except Exception as error:
            self._problem = str(error)
            if backend:
                backend.close()

    def _close(self) -> None:
        if self._opened:
            self._opened.close()
        elif self._first and not self._first.exception():
            self._first.result().close()
