"""Opens a connector's tiers and its pool, and holds what all jobs share."""

import contextlib
import functools
import logging
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from xferkit.contracts.storage import Allocating, Registering
from xferkit.errors import TransferError, Unavailable
from xferkit.metrics import Metrics
from xferkit.regions import Region, aligned
from xferkit.registry import Registry
from xferkit.runtime.threads import Threads
from xferkit.staging import Stager
from xferkit.store.backend import Backend, InProcess
from xferkit.store.changes import OrderedTier, Watchers
from xferkit.store.helper.owner import Helper
from xferkit.store.hub import Hub
from xferkit.store.loop import Budget, Loop
from xferkit.store.record import MAX_RECORD_BYTES
from xferkit.store.reopening import Reopening
from xferkit.store.room import PoolRooms, shared_region

T = TypeVar("T")
log = logging.getLogger("xferkit")

_STAGING_THREADS = 4
# What a GPU has queued lasts it 20 ms, so it does not run dry while the GIL is taken.
_MAX_LOADING = 1 << 30
# A long prefill's save is made ready whole while the GPU still computes it.
_MAX_SAVING = 4 << 30
_MAX_GPU_CHUNK = 256 << 20
_MAX_CHUNK = 64 << 20
_MAX_CPU_CHUNK = 32 << 20


class Tiers:
    def __init__(
        self, registry: Registry, stager: Stager, metrics: Metrics, stack: contextlib.ExitStack
    ) -> None:
        """All that it opens is closed with `stack`."""
        settings = registry.settings
        self.stager, self.metrics, self.timeout = stager, metrics, settings.timeout
        self.watchers = Watchers()
        # Saves and loads each have their own threads, so that neither queues behind the other.
        self.gathering = Threads("save", _STAGING_THREADS)
        self.scattering = Threads("load", _STAGING_THREADS)
        self.announcing = Threads("layers", 64)
        for threads in (self.gathering, self.scattering, self.announcing):
            stack.callback(threads.close, timeout=1)
        self.loop = loop = Loop()
        stack.callback(loop.close)
        backends, regions, down = _open_backends(registry, loop, stack)
        self.all = [
            OrderedTier(loop, name, one, settings, metrics) for name, one in backends.items()
        ]
        for tier in self.all:
            if tier.name in down:
                tier.fail(
                    ConnectionError(f"it is optional, and down: {down[tier.name]}"), reading=True
                )
        first = self.all[0].backend
        self.hub = (
            Hub(loop, self.all[0], first) if isinstance(first, InProcess) and first.lends else None
        )
        self.slow = self.all[1:] if self.hub else self.all
        self.pool = PoolRooms(loop, regions[0], settings.timeout)
        for region in regions:
            stager.register(region)
            stack.callback(stager.unregister, region)
        stack.callback(loop.close)  # First of all, so that it uses nothing that is closing.
        self._share_out()

    def before_pinning(self, devices: Iterable[torch.device]) -> None:
        """Staging pins the pool at its first use of a device, and pinned pages stay small."""
        if any(device.type != "cpu" for device in devices):
            self.pool.use_huge_pages(self.pool.capacity)

    async def each(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Runs them side by side. Raises the first error, once all have ended."""
        tasks = [self.loop.spawn(coroutine) for coroutine in coroutines]
        for task in tasks:
            with contextlib.suppress(Exception):
                await task
        return [await task for task in tasks]

    async def touch(self, names: Sequence[str]) -> None:
        await self.each(tier.touch(names) for tier in self.all)

    async def delete(self, names: Sequence[str]) -> list[str]:
        """Gives the tiers that could not."""
        with self.watchers.changing(names):
            gone = await self.each(tier.delete(names) for tier in self.all)
        return [tier.name for tier, done in zip(self.all, gone, strict=True) if not done]

    def _share_out(self) -> None:
        """Sets how much may be in flight. Among several tiers, one that hangs on all that it was
        given leaves a quarter of the pool to the others."""
        pool, alone = self.pool.capacity, len(self.slow) < 2
        self.reading = Budget(pool * 7 // 8 if alone else pool // 2)
        self.writing = Budget(pool // 2 if alone else pool // 4)
        self.chunk_bytes = min(pool // 8, _MAX_CHUNK)
        hub = self.hub.region.nbytes if self.hub else 0
        self.loading = Budget(min(hub // 4, _MAX_LOADING))
        self.saving = Budget(min(hub // 4, _MAX_SAVING))
        self.hub_chunk_bytes = min(hub // 16, _MAX_CPU_CHUNK)
        self.behind_chunk_bytes = min(hub // 32, _MAX_CHUNK)
        self.gpu_chunk_bytes = min(hub // 16, _MAX_GPU_CHUNK)
        # What has been saved to the hub and not yet to the slower tiers.
        self.backlog = Budget(hub // 8)
        self.records_behind = 0
        # Room in the hub evicts something even if the read then misses. A large hub can spare it.
        self.reads_into_hub = hub >= 4 * self.reading.limit


def _open_backends(
    registry: Registry, loop: Loop, stack: contextlib.ExitStack
) -> tuple[dict[str, Backend], list[Region], dict[str, Exception]]:
    """Gives each tier's back end, the memory that they all use (the pool, then any hub's), and why
    each optional tier that did not open is down."""
    settings = registry.settings
    tiers = {name: tier for name in settings.tiers if (tier := settings.tier(name))}
    here: dict[str, InProcess] = {}
    down: dict[str, Exception] = {}

    @contextlib.contextmanager
    def unless_optional(name: str) -> Iterator[None]:
        try:
            yield
        except (Unavailable, TransferError, OSError) as error:
            if not tiers[name].optional:
                raise
            down[name] = error

    def make(name: str) -> InProcess:
        backend = InProcess(loop, name, registry.open("storage", name), registry.traits(name))
        backend.lends &= not tiers[name].read_only  # Every save goes through the hub.
        return backend

    def open_here(name: str) -> None:
        with unless_optional(name):
            here[name] = make(name)
            stack.callback(here[name].close)

    away = [name for name in settings.tiers if settings.helpers and registry.traits(name).helper]
    for name in settings.tiers:
        if name not in away:
            open_here(name)
    first = here.get(settings.tiers[0])
    hub: Region | None = first.storage.region if first and first.lends else None
    size = max(aligned(settings.pool_size), MAX_RECORD_BYTES)
    if not hub and "pool_size" not in registry.values:
        size *= 2  # Every byte passes through it, and it must last while the GIL is taken.
    makers = [one.storage for one in here.values() if one.traits.offers(one.storage, Allocating)]
    allocate = makers[0].allocate if makers else shared_region if away else Region.allocate
    regions = [allocate(size), hub] if hub else [allocate(size)]
    if away and not all(region.file for region in regions):
        log.warning("%s runs in this process, since another tier's memory cannot be shared", away)
        while away:
            open_here(away.pop(0))
    for one in here.values():
        if one.traits.offers(one.storage, Registering):
            for region in regions[: 1 if one is first else None]:
                one.storage.register(region)
    backends: dict[str, Backend] = dict(here)
    for name in down:
        backends[name] = Reopening(name, functools.partial(make, name), regions)
        stack.callback(backends[name].close)
    helpers = {}
    for name in away:
        backends[name] = helpers[name] = Helper(loop, name, registry.tier_config(name), regions)
        stack.callback(helpers[name].close)
    for name, helper in helpers.items():
        with unless_optional(name):
            helper.wait_until_open(settings.tier_timeout if tiers[name].optional else None)
    return {name: backends[name] for name in tiers}, regions, down
