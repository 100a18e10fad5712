"""An optional tier that did not open at start-up, and that runs in this process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from xferkit.contracts.storage import Registering
from xferkit.regions import Region, Slot
from xferkit.runtime.threads import Threads
from xferkit.store.backend import InProcess, Method
from xferkit.store.loop import Pending


class Reopening:
    """A `Backend`. Until the tier is open, each call fails at once and starts another attempt."""

    def __init__(self, name: str, make: Callable[[], InProcess], regions: Sequence[Region]) -> None:
        self.evicts = False
        self.capacity: int | None = None
        self._make, self._regions = make, regions
        self._thread = Threads(f"open-{name}", 1)
        self._attempt: Future[None] | None = None
        self._problem = "it is not open yet"
        self._lock = threading.Lock()  # Guards the two below.
        self._opened: InProcess | None = None
        self._closed = False

    def start(
        self, method: Method, names: Sequence[str], slots: Sequence[Slot] | None
    ) -> Pending[Any]:
        if self._opened:
            return self._opened.start(method, names, slots)
        if not self._attempt or self._attempt.done():
            self._attempt = self._thread.submit(self._open)
        result: Pending[Any] = Pending()
        result.set(error=ConnectionError(self._problem))
        return result

    def restart(self) -> None:
        """A thread cannot be stopped."""

    def take_evicted(self) -> Sequence[str]:
        return self._opened.take_evicted() if self._opened else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self._opened.stats() if self._opened else {}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._thread.close(timeout=1)
        if self._opened:
            self._opened.close()

    def _open(self) -> None:
        backend = None
        try:
            backend = self._make()
            if backend.traits.offers(backend.storage, Registering):
                for region in self._regions:
                    backend.storage.register(region)
            with self._lock:
                if not self._closed:
                    self.evicts, self.capacity = backend.evicts, backend.capacity
                    self._opened = backend
        except Exception as error:
            self._problem = str(error)
        finally:
            if backend and backend is not self._opened:
                backend.close()
