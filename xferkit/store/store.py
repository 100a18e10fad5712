"""The storage half of a connector: checks the arguments, and starts a job for each call."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, TypeVar

from xferkit.contracts.storage import MAX_RETAIN_SECONDS, Guarding, Pressure
from xferkit.errors import InputError
from xferkit.registry import Registry
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.runtime.metrics import Metrics
from xferkit.staging.stager import Stager
from xferkit.staging.values import MAX_VALUE_BYTES, Blocks, Value, check_values
from xferkit.store.directory.filesystem import is_local
from xferkit.store.job import Job
from xferkit.store.layers import LayeredLoad, Layers
from xferkit.store.load import Load
from xferkit.store.lookups import Delete, Locate, LocateIn, MarkSpare, Retain, Touch, ranking_of
from xferkit.store.opening import close_when
from xferkit.store.renewal import Renewal
from xferkit.store.save import Save
from xferkit.store.tag import Tag
from xferkit.store.tiers import Tiers

R = TypeVar("R")


class Store:
    def __init__(self, registry: Registry, stager: Stager, metrics: Metrics) -> None:
        self._jobs: set[Job[Any]] = set()  # Any thread adds to it, so it is read through a copy.
        self._closing = False
        self._traits = {name: registry.traits(name) for name in registry.settings.tiers}
        self._retain_share = registry.settings.retain_share
        self._overdue: set[Job[Any]] | None = None  # Set if an exit has waited for them in vain.
        self._swapping = threading.Lock()  # Keeps a renewal and `close` apart.
        self._renewal: Renewal | None = None
        with contextlib.ExitStack() as stack:
            self._tiers = Tiers(registry, stager, metrics, stack)
            if any(Guarding in traits.capabilities for traits in self._traits.values()):
                self._renewal = Renewal(registry, lambda: self._tiers.outdated(), self._renew)
            self._stack = stack.pop_all()
        metrics.count(hits=0, misses=0, corrupt=0, failures=0, bytes_loaded=0)
        metrics.count(saves=0, failed_saves=0, skipped_writes=0, bytes_saved=0)

    def save(
        self, values: Mapping[str, object], overwrite: bool, tag: Tag | None, wait: bool
    ) -> Operation[dict[str, bool]]:
        if not isinstance(values, Mapping):
            raise InputError('save takes a dict of keys to values, like {"a": tensor}')
        if not isinstance(tag, Tag | None):
            raise InputError(f"tag takes what Tag.of() gives, not a {type(tag).__name__}")
        keys, sources = _keys(values), check_values(values, writable=False)
        return self._start(Save, keys, sources, overwrite, tag, wait)

    def load(
        self,
        keys: Iterable[str],
        into: Mapping[str, object] | None,
        on_layer: Callable[[int], None] | None,
    ) -> Operation[dict[str, Value]]:
        if not isinstance(into, Mapping | None):
            raise InputError('into takes a dict of keys to destinations, like {"a": tensor}')
        wanted, into = _keys(keys), into or {}
        values: list[Any]
        values = destinations = check_values(into, writable=True)
        if wanted != list(into):
            by_key = dict.fromkeys(wanted)
            for key in into.keys() - by_key.keys():
                raise InputError(f"into has the key {key!r:.80}, which is not among those to load")
            by_key.update(zip(into, destinations, strict=True))
            wanted, values = list(by_key), list(by_key.values())
        if on_layer and not all(isinstance(value, Blocks) for value in values):
            raise InputError("on_layer needs PagedCache.blocks() in into for every key")
        layers = Layers(list[Any](values)) if on_layer else None
        return self._start(Load, wanted, values, destinations, layers, on_layer)

    def load_by_layer(self, into: Mapping[str, object], layers: int | None) -> LayeredLoad:
        if not (isinstance(into, Mapping) and into) or not all(
            isinstance(value, Blocks) for value in into.values()
        ):
            raise InputError('into takes a dict of keys to blocks, like {"a": cache.blocks([0])}')
        if layers is not None and (type(layers) is not int or layers < 1):
            raise InputError(f"layers must be a whole number from 1 on, not {layers!r:.80}")
        values: list[Any] = check_values(into, writable=True)
        # The caller will be back for the first layer, so the loop's own thread should hold back.
        self._tiers.loop.expect_caller()
        future = self._start(Load, _keys(into), values, values, Layers(values, layers))
        assert isinstance(future, LayeredLoad)
        return future

    def locate(self, keys: Iterable[str], fallbacks: Iterable[str]) -> Operation[list[str | None]]:
        return self._start(Locate, _keys(keys), _keys(fallbacks))

    def locate_in(self, tier: str, keys: Iterable[str]) -> Operation[list[bool]]:
        if not isinstance(tier, str) or tier not in self._traits:
            raise InputError(f"there is no tier {tier!r:.80}. Name one of {list(self._traits)}.")
        return self._start(LocateIn, tier, _keys(keys))

    def local_tiers(self) -> list[str]:
        local = []
        for tier in self._tiers.all:
            folder = Path(str(tier.backend.stats().get("path", "")))
            if self._traits[tier.name].local or (folder.is_absolute() and is_local(folder)):
                local.append(tier.name)
        return local

    def touch(self, sizes: Mapping[str, int]) -> Operation[None]:
        return self._start(Touch, _sizes("touch", sizes))

    def mark_spare(self, sizes: Mapping[str, int]) -> Operation[None]:
        return self._start(MarkSpare, _sizes("mark_spare", sizes))

    def retain(self, sizes: Mapping[str, int], seconds: float) -> Operation[None]:
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if not (is_number and 0 <= seconds <= MAX_RETAIN_SECONDS):
            raise InputError(
                f"retain takes from 0 to {MAX_RETAIN_SECONDS} seconds, not {seconds!r:.80}. "
                "To keep keys for longer, call it again in time."
            )
        return self._start(Retain, _sizes("retain", sizes), seconds, self._retain_share)

    def pressure(self) -> Pressure:
        ranking = ranking_of(self._tiers)
        return ranking.pressure() if ranking else Pressure(is_full=False, users=0)

    def delete(self, keys: Iterable[str]) -> Operation[None]:
        return self._start(Delete, _keys(keys))

    def poll(self) -> None:
        self._tiers.loop.turn()

    def prepare(self, values: Iterable[Value]) -> None:
        self._tiers.before_pinning({value.device for value in values})

    def take_evicted(self) -> list[str]:
        return [name for tier in self._tiers.all for name in tier.backend.take_evicted()]

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the gauges to a snapshot of the metrics."""
        for name, value in self._tiers.pool.stats().items():
            stats[name] = stats.get(name, 0) + value
        queued = {queue.tier: len(queue) for queue in self._tiers.queues}
        for tier in self._tiers.all:
            own = stats["plugins"].setdefault(tier.name, {})
            own.update(tier.stats(), queued_writes=queued.get(tier, 0))

    def drain(self) -> None:
        """Waits for the jobs that have begun, but not for those that other threads start later."""
        begun, queues = self._jobs.copy(), self._tiers.queues
        if not self._wait_for(
            lambda: begun.isdisjoint(self._jobs.copy()) and not any(queue.busy for queue in queues)
        ):
            self._overdue = begun

    def close(self) -> None:
        with self._swapping:
            renewal, self._renewal = self._renewal, None
        tiers, loop = self._tiers, self._tiers.loop
        removing = threading.Event()  # Until this is set, the loop can be idle with that to come.

        def remove_stale() -> None:
            """Nobody hides these records once this connector is gone."""
            for tier in tiers.all:
                loop.spawn(tier.remove_stale())
            removing.set()

        try:
            if renewal:
                renewal.close()
            loop.post(remove_stale)
            if (overdue := self._overdue) is None:
                self._wait_for(lambda: removing.is_set() and not self._jobs and loop.idle)
            else:  # What is left from before the exit has had its time.
                self._wait_for(lambda: self._jobs.copy() <= overdue)
        finally:  # After a Ctrl-C too.
            self._closing = True
            for job in self._jobs.copy():
                job.withdraw()
            for _ in backoff(self._tiers.timeout):
                if self._all_done():
                    break
            # A copy that is under way cannot be stopped. Its memory must outlast it, and so must
            # the loop, which completes its future.
            close_when(self._all_done, self._stack.close)

    def _renew(self, registry: Registry) -> None:
        old = self._tiers
        with contextlib.ExitStack() as stack:
            new = Tiers(registry, old.stager, old.metrics, stack, renewing=True)
            with self._swapping:
                if not self._renewal:
                    return
                old_stack, self._stack, self._tiers = self._stack, stack.pop_all(), new
        try:
            for tier in old.all:
                tier.may_probe = False
            for _ in backoff(math.inf, longest=0.01):
                if not any(job.tiers is old for job in self._jobs.copy()):
                    break
        finally:
            new.loop.post(lambda: new.take_over(old))
        for _ in backoff(old.timeout):
            if old.loop.idle:
                break
        old_stack.close()

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        for tier in self._tiers.all:
            tier.may_probe = False
        return any(condition() for _ in backoff(self._tiers.timeout))

    def _all_done(self) -> bool:
        return all(job.future.done() for job in self._jobs.copy())

    def _start(self, make: Callable[..., Job[R]], *arguments: Any) -> Operation[R]:
        while True:
            job = make(self._tiers, *arguments)
            try:
                self._jobs.add(job)
                if job.tiers is self._tiers:
                    self._begin(job)
                    return job.future
                self._jobs.discard(job)  # The tiers were renewed just now, and may be closing.
            except BaseException:
                # After a Ctrl-C the job may be listed but not begun, and closing would wait for it.
                job.loop.post(functools.partial(self._forget_unless_begun, job))
                raise

    def _begin(self, job: Job[Any]) -> None:
        def run() -> None:
            job.loop.spawn(job.execute()).then(lambda: self._jobs.discard(job))

        def begin() -> None:
            job.begun = True
            job.tiers.ready.then(run)

        if self._closing:  # Another thread is closing the connector, so the job would never run.
            job.outcome.decide(error=CancelledError())
        else:
            job.loop.post(begin)

    def _forget_unless_begun(self, job: Job[Any]) -> None:
        if not job.begun:
            self._jobs.discard(job)


def _sizes(method: str, sizes: Mapping[str, int]) -> Mapping[str, int]:
    if not isinstance(sizes, Mapping) or not all(
        type(size) is int and 0 <= size <= MAX_VALUE_BYTES for size in sizes.values()
    ):
        raise InputError(f'{method} takes a dict of keys to sizes, like {{"a": tensor.nbytes}}')
    _keys(sizes)
    return sizes


def _keys(keys: Iterable[object]) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InputError(f'keys must be a list of str, like ["a"], not a {type(keys).__name__}')
    checked: list[Any] = list(keys)
    if set(map(type, checked)) - {str}:
        for key in checked:
            if not isinstance(key, str):
                raise InputError(f"a key must be a str, not the {type(key).__name__} {key!r:.80}")
    return checked
