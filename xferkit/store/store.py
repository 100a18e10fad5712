"""The storage half of a connector: checks the arguments, and starts a job for each call."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from xferkit.errors import InputError
from xferkit.metrics import Metrics
from xferkit.registry import Registry
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.staging import Stager
from xferkit.store.job import Job
from xferkit.store.load import Load
from xferkit.store.lookups import Delete, Locate, Touch
from xferkit.store.record import MAX_VALUE_BYTES
from xferkit.store.save import Save
from xferkit.store.tiers import Tiers
from xferkit.values import Blocks, Value, check_values

R = TypeVar("R")


class Store:
    def __init__(self, registry: Registry, stager: Stager, metrics: Metrics) -> None:
        with contextlib.ExitStack() as stack:
            self._tiers = Tiers(registry, stager, metrics, stack)
            self._stack = stack.pop_all()
        self._jobs: set[Job[Any]] = set()  # Only the loop changes it.
        self._closing = False
        self.poll = self._tiers.loop.turn
        counters = (
            "hits",
            "misses",
            "corrupt",
            "failures",
            "saves",
            "failed_saves",
            "skipped_writes",
        )
        metrics.count(**dict.fromkeys((*counters, "bytes_loaded", "bytes_saved"), 0))

    def save(self, values: Mapping[str, object], overwrite: bool) -> Operation[dict[str, bool]]:
        if not isinstance(values, Mapping):
            raise InputError('save takes a dict of keys to values, like {"a": tensor}')
        keys, sources = _keys(values), check_values(values, writable=False)
        return self._start(Save(self._tiers, keys, sources, overwrite))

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
        return self._start(Load(self._tiers, wanted, values, destinations, on_layer))

    def locate(self, keys: Iterable[str]) -> Operation[list[str | None]]:
        return self._start(Locate(self._tiers, _keys(keys)))

    def touch(self, sizes: Mapping[str, int]) -> Operation[None]:
        if not isinstance(sizes, Mapping) or not all(
            type(size) is int and 0 <= size <= MAX_VALUE_BYTES for size in set(sizes.values())
        ):
            raise InputError('touch takes a dict of keys to sizes, like {"a": tensor.nbytes}')
        _keys(sizes)
        return self._start(Touch(self._tiers, sizes))

    def delete(self, keys: Iterable[str]) -> Operation[None]:
        return self._start(Delete(self._tiers, _keys(keys)))

    def prepare(self, values: Iterable[Value]) -> None:
        self._tiers.before_pinning({value.device for value in values})

    def take_evicted(self) -> list[str]:
        return [name for tier in self._tiers.all for name in tier.backend.take_evicted()]

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the gauges to a snapshot of the metrics."""
        for name, value in self._tiers.pool.stats().items():
            stats[name] = stats.get(name, 0) + value
        for tier in self._tiers.all:
            stats["plugins"].setdefault(tier.name, {}).update(tier.stats())

    def drain(self) -> None:
        """Waits for the work in flight, until it has made no progress for `timeout`."""
        loop, timeout = self._tiers.loop, self._tiers.timeout
        for _ in backoff(float("inf")):
            if loop.idle or time.monotonic() > loop.progressed_at + timeout:
                return

    def close(self) -> None:
        self.drain()
        self._closing = True
        self._tiers.loop.post(self._cancel_all)
        # A copy that is under way cannot be stopped, and its memory must outlast it.
        for _ in backoff(self._tiers.timeout):
            if all(job.future.done() for job in self._jobs.copy()):
                break
        self._stack.close()

    def _start(self, job: Job[R]) -> Operation[R]:
        def begin() -> None:
            self._jobs.add(job)
            loop.spawn(job.execute()).then(lambda: self._jobs.discard(job))

        loop = self._tiers.loop
        loop.post(begin)
        if self._closing:  # Another thread is closing the connector, so the job may never run.
            job.outcome.decide(error=CancelledError())
        return job.future

    def _cancel_all(self) -> None:
        for job in list(self._jobs):
            job.stop(error=CancelledError())


def _keys(keys: Iterable[object]) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InputError(f'keys must be a list of str, like ["a"], not a {type(keys).__name__}')
    checked: list[Any] = list(keys)
    if set(map(type, checked)) - {str}:
        for key in checked:
            if not isinstance(key, str):
                raise InputError(f"a key must be a str, not the {type(key).__name__} {key!r:.80}")
    return checked
