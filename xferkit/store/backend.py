"""Where a storage plugin's calls run. Here: on threads of this process."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from xferkit.contracts.storage import Immediate, Lending, Ranking
from xferkit.errors import TransferError, Unavailable
from xferkit.registry import Registry
from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.threads import Threads
from xferkit.store.plugin import THREADS, StoragePlugin

Method = Literal[
    "contains",
    "read",
    "write",
    "delete",
    "touch",
    "reorder",
    "mark_spare",
    "retain",
    "borrow",
    "claim",
    "shorten",
    "publish",
    "release",
    "read_seals",
    "note_changed",
    "publish_copies",
    "write_copies",
]

_LOANS = ("borrow", "claim", "shorten", "publish", "publish_copies", "note_changed", "release")
_COPYING = ("read", "write", "write_copies", "read_seals")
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

    # It takes no more calls, and must be replaced.
    ended: bool

    @property
    def evicts(self) -> bool: ...

    @property
    def capacity(self) -> int | None:
        """The most bytes that it holds, if that is known."""

    @property
    def busy(self) -> bool:
        """Whether a call is running. One may be, even after `close`."""

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        """The result is set only when nothing can touch the call's slots any more."""

    def abort(self) -> None:
        """Ends calls that are stuck, if that can be done."""

    def take_evicted(self) -> Sequence[str]: ...

    def stats(self) -> Mapping[str, str | int | float]: ...

    def close(self) -> None: ...


class InProcess(StoragePlugin):
    ended = False

    def __init__(self, loop: Loop, name: str, registry: Registry) -> None:
        super().__init__(registry, name)
        self.lends = self.offers(Lending)
        self._immediate = self.lends and self.offers(Immediate)
        self.ranks = self.offers(Ranking)
        self._loop = loop
        self._threads = Threads(name, THREADS)

    @property
    def busy(self) -> bool:
        return self._threads.busy

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        if self._immediate and method not in _COPYING:
            if call := self._at_once(method, arguments):
                return call
            if method in _LOANS:
                return self._loop.spawn(self._when_unlocked(method, arguments))
        return self._on_thread(method, arguments)

    def abort(self) -> None:
        """A thread cannot be stopped."""

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._threads.close(timeout=1)

    def _at_once(self, method: Method, arguments: Sequence[Any]) -> Pending[Any] | None:
        """Calls the method on this thread, if the storage's lock is free."""
        result: Pending[Any] = Pending()
        try:
            if not self.storage.try_lock():
                return None
            try:
                result.set(self.method(method)(*arguments))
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
        return self._loop.on_thread(self._threads, self.method(method), *arguments)
