"""One storage plugin behind a deadline, and left alone for a while when it fails."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from xferkit.config import Settings
from xferkit.contracts import Reporting
from xferkit.contracts.storage import Evicting, Lending, Storage
from xferkit.errors import DeadlineExceeded, TransferError
from xferkit.metrics import Metrics
from xferkit.regions import Slot, aligned
from xferkit.runtime.pool import Pool
from xferkit.runtime.threads import Threads

T = TypeVar("T")
log = logging.getLogger("xferkit")

_MAX_STALE = 1 << 16
_WARN_EVERY = 10.0


class TierDown(TransferError):
    """The tier raised, ran out of time, or is resting after one of those."""


class Lease:
    """Slots of the pool, side by side. They go back when their owner and all calls are done."""

    def __init__(self, pool: Pool, sizes: Sequence[int], deadline: float) -> None:
        self._pool = pool
        self.nbytes = sum(map(aligned, sizes))
        self._run = pool.take(self.nbytes, deadline)
        self._lock = threading.Lock()  # Guards the count.
        self._holders = 1
        self.slots = []
        offset = self._run.offset
        for size in sizes:
            self.slots.append(Slot(pool.region, offset, size))
            offset += aligned(size)

    def hold(self) -> None:
        with self._lock:
            self._holders += 1

    def drop(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._pool.give(self._run)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._holders > 1:
                self._pool.quarantine(self._run)
        self.drop()


class Changes:
    """Saves and deletes under way. A load that copies a record to a faster tier must know of them,
    or its older bytes could land last and be served from then on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two below, and additions to the watchers' sets.
        self._making: dict[object, Sequence[str]] = {}
        self._watchers: dict[object, set[str]] = {}

    @contextlib.contextmanager
    def make(self, names: Sequence[str]) -> Iterator[None]:
        """Encloses a change of these records in all tiers."""
        with self._lock:
            self._making[token := object()] = names
            for changed in self._watchers.values():
                changed.update(names)
        try:
            yield
        finally:
            with self._lock:
                del self._making[token]

    @contextlib.contextmanager
    def watch(self) -> Iterator[set[str]]:
        """Gives a set that grows to hold every record that is being changed meanwhile."""
        with self._lock:
            changed = self._watchers[token := object()] = set().union(*self._making.values())
        try:
            yield changed
        finally:
            with self._lock:
                del self._watchers[token]


class Call:
    """A call into a tier that has started."""

    def __init__(
        self, tier: "Tier", action: Callable[[], Any], lease: Lease | None, expected: int | None
    ) -> None:
        self._tier = tier
        self._lease = lease
        self._expected = expected
        self._deadline = time.monotonic() + tier.timeout
        self._future = None
        if not tier.resting:
            if lease:
                lease.hold()
                tier.leases[self] = lease.nbytes
            self._future = tier.workers.submit(self._run, action)

    def result(self) -> Any:
        if self._future is None:
            raise TierDown(f'storage "{self._tier.name}" is resting after a failure')
        try:
            error = self._future.exception(max(self._deadline - time.monotonic(), 0))
        except (TimeoutError, CancelledError):
            error = DeadlineExceeded(f"no answer within {self._tier.timeout:g} s (tier_timeout)")
            if not self._future.cancel():
                self._tier.overdue.add(self)
                self._future.add_done_callback(lambda _: self._tier.overdue.discard(self))
            else:
                self._let_go()
        if error:
            raise self._tier.fail(error)
        return self._future.result()

    def _run(self, action: Callable[[], Any]) -> Any:
        try:
            results = action()
        finally:
            self._let_go()
        if self._expected is not None and len(results) != self._expected:
            raise TransferError(f"it gave {len(results)} results for {self._expected} records")
        return results

    def _let_go(self) -> None:
        if self._lease:
            del self._tier.leases[self]
            self._lease.drop()


class Tier:
    def __init__(self, name: str, storage: Storage, settings: Settings, metrics: Metrics) -> None:
        self.name = name
        self.storage = storage
        self.evicting = storage if isinstance(storage, Evicting) else None
        self.lending = storage if isinstance(storage, Lending) else None
        self.timeout = min(settings.tier_timeout, settings.timeout)
        self.workers = Threads(name, 16)
        # While a call is overdue no other starts, so a stuck tier cannot quarantine the whole pool.
        self.overdue: set[Call] = set()
        # The bytes of the pool that each call in flight holds.
        self.leases: dict[Call, int] = {}
        self._rest = settings.tier_rest
        self._metrics = metrics
        self._rest_until = 0.0
        self._quiet_until = 0.0
        self._lock = threading.Lock()  # Guards changes to the two below.
        self._stale: dict[str, None] = {}
        # Replaced, never changed in place: the names of each copy under way, and its watch.
        self._copies: tuple[tuple[set[str], set[str]], ...] = ()
        self.count(hits=0, misses=0, corrupt=0, failures=0, bytes_loaded=0, bytes_saved=0)

    @property
    def resting(self) -> bool:
        return bool(self.overdue) or time.monotonic() < self._rest_until

    def start(
        self,
        method: Callable[..., Any],
        names: Sequence[str],
        *more: Any,
        lease: Lease | None = None,
    ) -> Call:
        """Calls a method of the plugin that gives one result a name."""
        return Call(self, lambda: method(names, *more), lease, len(names))

    def ask(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of `Lending` on this thread: it waits for no device, and a loan that
        arrived after its deadline would never be ended."""
        if self.resting:
            raise TierDown(f'storage "{self.name}" is resting after a failure')
        try:
            return method(*arguments)
        except Exception as error:
            raise self.fail(error) from error

    def release(self, slots: Sequence[Slot]) -> None:
        if self.lending and slots:
            try:
                self.lending.release(slots)
            except Exception as error:
                self.fail(error)

    def contains(self, names: Sequence[str]) -> list[bool]:
        try:
            found = self.start(self.storage.contains, names).result()
        except TierDown:
            return [False] * len(names)
        return [bool(one) and self.trusts(name) for name, one in zip(names, found, strict=True)]

    def delete(self, names: Sequence[str]) -> list[bool]:
        try:
            gone = [not error for error in self.start(self.storage.delete, names).result()]
        except TierDown:
            gone = [False] * len(names)
        self.note_writes(zip(names, gone, strict=True))
        return gone

    def touch(self, names: Sequence[str]) -> None:
        if (evicting := self.evicting) and names:
            try:
                Call(self, lambda: evicting.touch(names), None, None).result()
            except TierDown:
                return

    def trusts(self, name: str) -> bool:
        for copied, changed in self._copies:
            if name in copied and name in changed:
                return False
        return name not in self._stale

    @contextlib.contextmanager
    def copying(self, names: Sequence[str], changed: set[str]) -> Iterator[None]:
        """Encloses a copy from a slower tier. What `changed` under it is hidden, then removed."""
        copy = (set(names), changed)
        with self._lock:
            self._copies += (copy,)
        try:
            yield
        finally:
            if outdated := [name for name in names if name in changed]:
                self.delete(outdated)
            with self._lock:
                self._copies = tuple(other for other in self._copies if other is not copy)

    def note_writes(self, outcomes: Iterable[tuple[str, bool]]) -> None:
        """A tier that missed a write or a delete may still hold the old record."""
        with self._lock:
            for name, done in outcomes:
                if done:
                    self._stale.pop(name, None)
                else:
                    self._stale[name] = None
            while len(self._stale) > _MAX_STALE:
                del self._stale[next(iter(self._stale))]

    def fail(self, error: BaseException) -> TierDown:
        self._rest_until = time.monotonic() + self._rest
        self.report("failures", f"{error!r}; leaving it alone for {self._rest:g} s")
        return TierDown(f'storage "{self.name}": {error}')

    def report(self, counter: str, problem: str) -> None:
        """Counts every problem, and logs one now and then."""
        self.count(**{counter: 1})
        self._metrics.count(**{counter: 1})
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY
            log.warning('storage "%s": %s', self.name, problem)

    def count(self, **amounts: int) -> None:
        self._metrics.count(self.name, **amounts)

    def observe(self, name: str, since: float) -> None:
        self._metrics.observe(name, time.monotonic() - since, self.name)

    def stats(self) -> dict[str, Any]:
        leases = self.leases.copy()
        return {
            "up": int(not self.resting),
            "pool_used_bytes": sum(leases.values()),
            "quarantined_bytes": sum(leases.get(call, 0) for call in self.overdue.copy()),
            **(self.storage.stats() if isinstance(self.storage, Reporting) else {}),
        }

    def close(self) -> None:
        try:
            self.storage.close()
        finally:
            self.workers.close(timeout=1)


@contextlib.contextmanager
def copying_up(tiers: Sequence[Tier], names: Sequence[str], changed: set[str]) -> Iterator[None]:
    """Encloses a load's write to its faster `tiers`. `changed` is from `Changes.watch`."""
    with contextlib.ExitStack() as stack:
        for tier in tiers:
            stack.enter_context(tier.copying(names, changed))
        yield
