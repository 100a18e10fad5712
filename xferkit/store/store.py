"""The storage half of a connector: its tiers, its pool and its jobs."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from xferkit.contracts.storage import Allocating, Registering
from xferkit.errors import InputError
from xferkit.metrics import Metrics
from xferkit.regions import Region, aligned
from xferkit.registry import Registry
from xferkit.runtime.pool import Pool
from xferkit.staging import Stager
from xferkit.store import record
from xferkit.store.job import LANE_THREADS, Job, Lane, Shared
from xferkit.store.load import Load
from xferkit.store.save import Save
from xferkit.store.tier import Tier, TierDown
from xferkit.values import Blocks, Value, as_destination, as_source

J = TypeVar("J", bound=Job)

_NAMES_PER_CALL = 4096


class Store:
    def __init__(self, registry: Registry, stager: Stager, metrics: Metrics) -> None:
        settings = registry.settings
        with contextlib.ExitStack() as stack:
            tiers = []
            for name in settings.tiers:
                tiers.append(Tier(name, registry.open("storage", name), settings, metrics))
                stack.callback(tiers[-1].close)
            size = max(aligned(settings.pool_size), record.MAX_RECORD_BYTES)
            makers = [tier.storage for tier in tiers if isinstance(tier.storage, Allocating)]
            region = makers[0].allocate(size) if makers else Region.allocate(size)
            for tier in tiers:
                if isinstance(tier.storage, Registering):
                    tier.storage.register(region)
            for staged in [region, *(tier.lending.region for tier in tiers[:1] if tier.lending)]:
                stager.register(staged)
                stack.callback(stager.unregister, staged)
            self._saves, self._loads = Lane("save"), Lane("load")
            for lane in (self._saves, self._loads):
                stack.callback(lane.workers.close, timeout=1)
            self._stack = stack.pop_all()
        # Both lanes together fill half the pool at most. If a tier hangs on all of that, the other
        # half keeps the other tiers going.
        # A lone tier that lends its memory stands in for the pool, and a first one bounds it too.
        if lender := tiers[0].lending:
            size = lender.region.nbytes if len(tiers) == 1 else min(size, lender.region.nbytes)
        chunk_bytes = size // (4 * LANE_THREADS)
        self._shared = Shared(tiers, Pool(region), stager, metrics, chunk_bytes, settings.timeout)
        self._lock = threading.Lock()  # Guards the set of jobs.
        self._jobs: set[Job] = set()
        counters = ("hits", "misses", "corrupt", "failures", "saves", "failed_saves")
        metrics.count(**dict.fromkeys((*counters, "bytes_loaded", "bytes_saved"), 0))

    def save(self, values: Mapping[str, object], overwrite: bool) -> Save:
        if not isinstance(values, Mapping):
            raise InputError('save takes a dict of keys to values, like {"a": tensor}')
        checked = {key: as_source(values[key], key) for key in _keys(values)}
        return self._track(Save(self._shared, self._saves, checked, overwrite)).start()

    def load(
        self,
        keys: Iterable[str],
        into: Mapping[str, object] | None,
        on_layer: Callable[[int], None] | None,
    ) -> Load:
        wanted = dict.fromkeys(_keys(keys))
        if not isinstance(into, Mapping | None):
            raise InputError('into takes a dict of keys to destinations, like {"a": tensor}')
        checked: dict[str, Value] = {}
        for key, value in (into or {}).items():
            if key not in wanted:
                raise InputError(f"into has the key {key!r:.80}, which is not among those to load")
            checked[key] = as_destination(value, key)
        if on_layer and not all(isinstance(checked.get(key), Blocks) for key in wanted):
            raise InputError("on_layer needs PagedCache.blocks() in into for every key")
        return self._track(Load(self._shared, self._loads, list(wanted), checked, on_layer)).start()

    def contains(self, keys: Iterable[str]) -> list[bool]:
        names = _heads(keys)
        found: set[str] = set()
        for tier in self._shared.tiers:
            for batch in _batches([name for name in names if name not in found]):
                found.update(n for n, ok in zip(batch, tier.contains(batch), strict=True) if ok)
        return [name in found for name in names]

    def touch(self, keys: Iterable[str]) -> None:
        if evicting := [tier for tier in self._shared.tiers if tier.evicting]:
            self._shared.touch(_all_names(evicting, _keys(keys)))

    def delete(self, keys: Iterable[str]) -> None:
        names = _all_names(self._shared.tiers, _keys(keys))
        with self._shared.changes.make(names):
            failed = [
                tier.name
                for tier in self._shared.tiers
                if False in [gone for batch in _batches(names) for gone in tier.delete(batch)]
            ]
        if failed:
            raise TierDown(f'storage "{failed[0]}" could not delete. See the log, and try again.')

    def take_evicted(self) -> list[str]:
        """The names that this process evicted from any tier since the last call."""
        evicting = [tier.evicting for tier in self._shared.tiers if tier.evicting]
        return [name for storage in evicting for name in storage.take_evicted()]

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the gauges to a snapshot of the metrics."""
        for name, value in self._shared.pool.stats().items():
            stats[name] = stats.get(name, 0) + value
        for tier in self._shared.tiers:
            stats["plugins"].setdefault(tier.name, {}).update(tier.stats())

    def close(self) -> None:
        """Lets jobs finish for up to `timeout`, so that a save before a clean exit is kept."""
        with self._lock:
            jobs = list(self._jobs)
        for job in concurrent.futures.wait(jobs, self._shared.timeout).not_done:
            job.cancel()
        self._stack.close()

    def _track(self, job: J) -> J:
        with self._lock:
            self._jobs.add(job)
        job.add_done_callback(self._forget)
        return job

    def _forget(self, job: Any) -> None:
        with self._lock:
            self._jobs.discard(job)


def _all_names(tiers: Sequence[Tier], keys: Sequence[str]) -> list[str]:
    """The records of these keys, each value's first part last. Parts are numbered without
    gaps, so asking for ever more of them finds the end."""
    encoded = [record.encode_key(key) for key in keys]
    names = [[record.name_of(key)] for key in encoded]
    growing, step = list(range(len(keys))), 1
    while growing:
        asked = [
            (i, record.name_of(encoded[i], len(names[i]) + n)) for i in growing for n in range(step)
        ]
        answers = [tier.contains([name for _, name in asked]) for tier in tiers]
        grown = [pair for pair, *found in zip(asked, *answers, strict=True) if any(found)]
        for index, name in grown:
            names[index].append(name)
        growing = [i for i in growing if len(names[i]) == 2 * step]
        step *= 2
    return [name for parts in names for name in reversed(parts)]


def _keys(keys: Iterable[object]) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InputError(f'keys must be a list of str, like ["a"], not a {type(keys).__name__}')
    checked: list[Any] = list(keys)
    for key in checked:
        if not isinstance(key, str):
            raise InputError(f"a key must be a str, not the {type(key).__name__} {key!r:.80}")
    return checked


def _heads(keys: Iterable[str]) -> list[str]:
    return [record.name_of(record.encode_key(key)) for key in _keys(keys)]


def _batches(names: list[str]) -> list[list[str]]:
    return [names[at : at + _NAMES_PER_CALL] for at in range(0, len(names), _NAMES_PER_CALL)]
