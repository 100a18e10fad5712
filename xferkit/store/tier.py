"""One storage plugin behind a deadline, and left alone for a while when it fails."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from xferkit.contracts.storage import Listing
from xferkit.errors import DeadlineExceeded, TransferError
from xferkit.registry import Registry
from xferkit.runtime.loop import Budget, Loop, Pending
from xferkit.runtime.metrics import Metrics
from xferkit.store.backend import Backend, Locked, Method
from xferkit.store.room import Room
from xferkit.store.stand_ins import StandIns

log = logging.getLogger("xferkit")

# How many calls of each method may be in flight.
_READING: dict[Method, int] = {"contains": 8, "read": 12, "read_seals": 12, "borrow": 8}
_CHANGING: dict[Method, int] = {
    "write": 8,
    "delete": 4,
    "touch": 2,
    "reorder": 2,
    "mark_spare": 2,
    "retain": 2,
    "claim": 4,
    "shorten": 4,
    "publish": 4,
    "note_changed": 4,
    "publish_copies": 4,
    "write_copies": 8,
}
_WITHOUT_RESULTS = {
    "touch",
    "reorder",
    "mark_spare",
    "retain",
    "shorten",
    "publish",
    "note_changed",
}
_WARN_EVERY = 10.0
# A change may wait 5 s for a lock that a frozen process holds. Replacing its helper sooner would
# not help it, and would fail the reads.
_LEAST_PATIENCE_WITH_CHANGES = 6.0
# A tier that takes longer than this to fail is not tried again at a caller's expense.
_SLOW_FAILURE = 0.25
_LEAST_PAUSE_BETWEEN_PROBES = 0.01
_PROBED_NAME = "0" * 64


class TierDown(TransferError):
    """The tier raised, ran out of time, or is resting after one of those."""

    # The call, if it is still running.
    overdue: Pending[Any] | None = None


class _Rest:
    """True while calls are held back after a failure."""

    def __init__(self) -> None:
        self.until = 0.0
        # While a call is overdue no other starts, so a stuck tier cannot quarantine the whole pool.
        self.overdue = 0
        self.probing = False

    def __bool__(self) -> bool:
        return self.probing or bool(self.overdue) or time.monotonic() < self.until


class Tier:
    """A failed read or lookup rests the whole tier. A failed change rests only changes, unless it
    says that the tier cannot be reached: a full or locked store can still be read.

    After the rest, the next caller tries the tier again. If it was slow to fail, as when its host
    has vanished, every caller would wait as long each time. So a *probe*, which is a lookup that
    nobody waits for, tries it in their place.
    """

    def __init__(
        self, loop: Loop, name: str, backend: Backend, registry: Registry, metrics: Metrics
    ) -> None:
        settings = registry.settings
        self.name = name
        self.backend = backend
        self.lists = Listing in registry.traits(name).capabilities
        configured = settings.tier(name)
        self.read_only = bool(configured and configured.read_only)
        self.timeout = min(settings.tier_timeout, settings.timeout)
        # How long records wait in its write-behind while it keeps failing.
        self.longest_outage = max(settings.timeout, 2 * settings.tier_rest)
        self.may_probe = True
        self.stand_ins: StandIns | None = None  # Set if it may be passed split slots.
        self._loop = loop
        self._settings = settings
        self._metrics = metrics
        self._turns = {method: Budget(limit) for method, limit in (_READING | _CHANGING).items()}
        self._whole, self._changes = _Rest(), _Rest()
        self._pool_bytes = self._quarantined_bytes = 0
        self._quiet_until = 0.0
        self._lookup_seconds: deque[float] = deque(maxlen=8)
        self.count(hits=0, misses=0, corrupt=0, failures=0, bytes_loaded=0, bytes_saved=0)
        self.count(outages=0, writes=0, failed_writes=0)

    @property
    def readable(self) -> bool:
        return not self._whole

    @property
    def writable(self) -> bool:
        return not (self.read_only or self._whole or self._changes)

    @property
    def round_trip(self) -> float:
        """The seconds of its quickest recent lookup, or 0 before the first."""
        return min(self._lookup_seconds, default=0.0)

    async def call(
        self, method: Method, items: Sequence[Any], *more: object, room: Room | None = None
    ) -> Any:
        """Gives one result for each item, or raises `TierDown`. `room` is held until the plugin
        returns, however late that is."""
        if method not in ("write", "claim"):
            return await self._call(method, items, *more, room=room)
        failed = len(items)
        try:
            results = await self._call(method, items, *more, room=room)
            # A write gives None for a success, and a claim gives it where there is no room.
            failed = failed - results.count(None) if method == "write" else results.count(None)
            return results
        finally:
            self.count(writes=len(items), failed_writes=failed)

    def fail(self, error: BaseException, *, reading: bool, slow: bool = False) -> TierDown:
        whole = reading or isinstance(error, ConnectionError)
        seconds = self._settings.tier_rest
        (self._whole if whole else self._changes).until = time.monotonic() + seconds
        self.count(outages=int(whole))
        if whole and slow and not self._whole.probing:
            self._probe_later()
        consequence = "leaving it alone" if whole else "only reading from it"
        self.report("failures", f"{error!r}; {consequence} for {seconds:g} s")
        return TierDown(f'storage "{self.name}": {error}')

    def report(self, counter: str, problem: str, count: int = 1) -> None:
        """Counts every problem, and logs one now and then."""
        self.count(**{counter: count})
        self._metrics.count(**{counter: count})
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY
            log.warning('storage "%s": %s', self.name, problem)

    def count(self, **amounts: int) -> None:
        self._metrics.count(self.name, **amounts)

    def observe(self, name: str, since: float) -> None:
        self._metrics.observe(name, time.monotonic() - since, self.name)

    def stats(self) -> dict[str, Any]:
        """For any thread."""
        return {
            "up": int(self.readable if self.read_only else self.writable),
            "overdue_calls": self._whole.overdue + self._changes.overdue,
            "pool_used_bytes": self._pool_bytes,
            "quarantined_bytes": self._quarantined_bytes,
            **self.backend.stats(),
        }

    async def _call(
        self, method: Method, items: Sequence[Any], *more: object, room: Room | None
    ) -> Any:
        reading = method in _READING
        await self._turns[method].take(1)
        try:
            if not (self.readable if reading else self.writable):
                raise TierDown(f'storage "{self.name}" is resting after a failure')
            began, call = time.monotonic(), self._start(method, items, *more)
            if room and not call.done:
                self._hold(room, call)
            if not (call.done or await self._loop.within(self.timeout, call)):
                raise self._give_up(call, room, reading)
        finally:
            self._turns[method].give(1)
        if isinstance(call.error, Locked):
            raise call.error
        if call.error:
            raise self.fail(call.error, reading=reading, slow=_was_slow(began))
        if method == "contains":
            self._lookup_seconds.append(time.monotonic() - began)
        if method in _WITHOUT_RESULTS:
            return [None] * len(items)
        if len(results := list(() if call.value is None else call.value)) != len(items):
            problem = TransferError(f"it gave {len(results)} results for {len(items)} records")
            raise self.fail(problem, reading=reading)
        return results

    def _start(self, method: Method, *arguments: Any) -> Pending[Any]:
        if self.stand_ins:
            return self.stand_ins.start(self.backend, method, *arguments)
        return self.backend.start(method, *arguments)

    def _hold(self, room: Room, call: Pending[Any]) -> None:
        def let_go() -> None:
            self._pool_bytes -= room.pool_bytes
            room.let_go()

        room.hold()
        self._pool_bytes += room.pool_bytes
        call.then(let_go)

    def _give_up(self, call: Pending[Any], room: Room | None, reading: bool) -> TierDown:
        rest, nbytes = self._whole if reading else self._changes, room.pool_bytes if room else 0

        def returned() -> None:
            rest.overdue -= 1
            self._quarantined_bytes -= nbytes

        def still_stuck() -> None:
            if not call.done:
                self.backend.abort()

        rest.overdue += 1
        self._quarantined_bytes += nbytes
        call.then(returned)
        patience = max(self._settings.timeout, 0 if reading else _LEAST_PATIENCE_WITH_CHANGES)
        self._loop.within(patience, call).then(still_stuck)
        late = DeadlineExceeded(f"no answer within {self.timeout:g} s (tier_timeout)")
        down = self.fail(late, reading=reading, slow=True)
        down.overdue = call
        return down

    def _probe_later(self) -> None:
        """This is no task of the loop, since closing waits for those."""
        self._whole.probing = self.may_probe
        if self.may_probe:
            pause = max(self._whole.until - time.monotonic(), _LEAST_PAUSE_BETWEEN_PROBES)
            self._loop.within(pause, Pending[None]()).then(self._probe)

    def _probe(self) -> None:
        if self._whole.overdue or not self.may_probe:
            self._probe_later()
            return
        began, call = time.monotonic(), self.backend.start("contains", [_PROBED_NAME])

        def ended() -> None:
            self._whole.probing = False
            if not call.done:
                self._give_up(call, None, reading=True)
            elif call.error:
                self.fail(call.error, reading=True, slow=_was_slow(began))

        self._loop.within(self.timeout, call).then(ended)


def _was_slow(began: float) -> bool:
    return time.monotonic() - began > _SLOW_FAILURE
