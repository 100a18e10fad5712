"""Where a storage plugin's calls run. Here: on threads of this process."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from xferkit.contracts import Reporting, Traits
from xferkit.contracts.storage import Bounded, Evicting, Immediate, Lending
from xferkit.regions import Slot
from xferkit.runtime.threads import Threads
from xferkit.store.loop import Loop, Pending

Method = Literal["contains", "read", "write", "delete", "touch"]

# More than a tier ever has calls in flight, so that no call's deadline runs while it is queued.
MAX_CALLS = 40


class Backend(Protocol):
    """A storage object, called without waiting. `stats` and `take_evicted` are for any thread."""

    evicts: bool
    # The most bytes that it holds, if that is known.
    capacity: int | None

    def start(
        self, method: Method, names: Sequence[str], slots: Sequence[Slot] | None
    ) -> Pending[Any]:
        """The result is set only when nothing can touch the slots any more."""

    def restart(self) -> None:
        """Ends calls that are stuck, if that can be done."""

    def take_evicted(self) -> Sequence[str]: ...

    def stats(self) -> Mapping[str, str | int | float]: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, loop: Loop, name: str, storage: Any, traits: Traits) -> None:
        self.storage = storage
        self.traits = traits
        self.evicts = traits.offers(storage, Evicting)
        self.capacity = storage.capacity if traits.offers(storage, Bounded) else None
        self.lends = traits.offers(storage, Lending)
        self.immediate = self.lends and traits.offers(storage, Immediate)
        self._reports = traits.offers(storage, Reporting)
        self._loop = loop
        self._threads = Threads(name, MAX_CALLS)

    def start(
        self, method: Method, names: Sequence[str], slots: Sequence[Slot] | None
    ) -> Pending[Any]:
        if slots is not None:
            return self.on_thread(method, names, slots)
        return self.at_once(method, names) or self.on_thread(method, names)

    def at_once(self, method: str, *arguments: object) -> Pending[Any] | None:
        """Calls a method on this thread, if the storage promises that it will not wait."""
        result: Pending[Any] = Pending()
        try:
            if not (self.immediate and self.storage.try_lock()):
                return None
            try:
                result.set(getattr(self.storage, method)(*arguments))
            finally:
                self.storage.unlock()
        except Exception as error:
            result.set(error=error)
        return result

    def on_thread(self, method: str, *arguments: object) -> Pending[Any]:
        return self._loop.on_thread(self._threads, getattr(self.storage, method), *arguments)

    def restart(self) -> None:
        """A thread cannot be stopped."""

    def take_evicted(self) -> Sequence[str]:
        return self.storage.take_evicted() if self.evicts else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self.storage.stats() if self._reports else {}

    def close(self) -> None:
        try:
            self.storage.close()
        finally:
            self._threads.close(timeout=1)
