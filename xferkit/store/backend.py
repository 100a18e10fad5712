"""Where a storage plugin's calls run. Here: on threads of this process."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from xferkit.contracts import Reporting
from xferkit.contracts.storage import Bounded, Evicting, Immediate, Lending, Registering, Reordering
from xferkit.errors import TransferError, Unavailable
from xferkit.regions import Region
from xferkit.registry import Registry
from xferkit.runtime.threads import Threads
from xferkit.store.expiry import start_sweeper
from xferkit.store.loop import Loop, Pending

Method = Literal[
    "contains",
    "read",
    "write",
    "delete",
    "touch",
    "reorder",
    "borrow",
    "claim",
    "publish",
    "release",
]

# More than a tier ever has calls in flight, so that no call's deadline runs while it is queued.
_THREADS = 64
_LOANS = ("borrow", "claim", "publish", "release")
# A healthy process holds the hub's lock for far less than this.
_LOCK_PATIENCE = 0.05


class Locked(TransferError):
    """Another process keeps the hub locked, so it lends nothing. It can still be read."""


def not_open(tier: str, timeout: float) -> Unavailable:
    return Unavailable(
        f'storage "{tier}" did not open within {timeout:g} s',
        "Check that its file system or server answers.",
    )


class Backend(Protocol):
    """A storage object, called without waiting. `stats` and `take_evicted` are for any thread."""

    evicts: bool
    # The most bytes that it holds, if that is known.
    capacity: int | None

    @property
    def busy(self) -> bool:
        """Whether a call is running. One may be, even after `close`."""

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        """The result is set only when nothing can touch the call's slots any more."""

    def restart(self) -> None:
        """Ends calls that are stuck, if that can be done."""

    def take_evicted(self) -> Sequence[str]: ...

    def stats(self) -> Mapping[str, str | int | float]: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, loop: Loop, name: str, registry: Registry) -> None:
        self.storage = storage = registry.open("storage", name)
        self.traits = traits = registry.traits(name)
        self.evicts = traits.offers(storage, Evicting)
        self.capacity = storage.capacity if traits.offers(storage, Bounded) else None
        self.lends = traits.offers(storage, Lending)
        self._immediate = self.lends and traits.offers(storage, Immediate)
        self._reports = traits.offers(storage, Reporting)
        self._reorders = traits.offers(storage, Reordering)
        self._loop = loop
        self._threads = Threads(name, _THREADS)
        self._sweeper = start_sweeper(registry, name, storage)

    @property
    def busy(self) -> bool:
        return self._threads.busy

    def register(self, regions: Sequence[Region]) -> None:
        if self.traits.offers(self.storage, Registering):
            for region in regions:
                self.storage.register(region)

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        if method == "reorder" and not self._reorders:
            method = "touch"
        if self._immediate and method not in ("read", "write"):
            if call := self._at_once(method, arguments):
                return call
            if method in _LOANS:
                return self._loop.spawn(self._when_unlocked(method, arguments))
        return self._on_thread(method, arguments)

    def restart(self) -> None:
        """A thread cannot be stopped."""

    def take_evicted(self) -> Sequence[str]:
        return self.storage.take_evicted() if self.evicts else ()

    def stats(self) -> Mapping[str, str | int | float]:
        return self.storage.stats() if self._reports else {}

    def close(self) -> None:
        try:
            if self._sweeper:
                self._sweeper.close()
            self.storage.close()
        finally:
            self._threads.close(timeout=1)

    def _at_once(self, method: Method, arguments: Sequence[Any]) -> Pending[Any] | None:
        """Calls the method on this thread, if the storage's lock is free."""
        result: Pending[Any] = Pending()
        try:
            if not self.storage.try_lock():
                return None
            try:
                result.set(getattr(self.storage, method)(*arguments))
            finally:
                self.storage.unlock()
        except Exception as error:
            result.set(error=error)
        return result

    async def _when_unlocked(self, method: Method, arguments: Sequence[Any]) -> Any:
        """Polls for the lock at first, since that is quicker than a change of threads."""
        call: Pending[Any] | None = None

        def try_again() -> bool:
            nonlocal call
            call = self._at_once(method, arguments)
            return call is not None

        if not await self._loop.until(try_again, _LOCK_PATIENCE) and method == "borrow":
            raise Locked
        return await (call or self._on_thread(method, arguments))

    def _on_thread(self, method: Method, arguments: Sequence[Any]) -> Pending[Any]:
        return self._loop.on_thread(self._threads, getattr(self.storage, method), *arguments)
