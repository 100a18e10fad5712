"""What a connector's jobs share: its tiers, its pool, and the bounds on what is in flight."""

import contextlib
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import torch

from xferkit.registry import Registry
from xferkit.runtime.loop import Budget, Loop, Pending
from xferkit.runtime.metrics import Metrics
from xferkit.runtime.threads import Threads
from xferkit.staging.stager import Stager
from xferkit.store.backend import Method
from xferkit.store.behind import WriteBehind
from xferkit.store.changes import OrderedTier, Watchers
from xferkit.store.hub import Hub
from xferkit.store.opening import Backends
from xferkit.store.order import Order
from xferkit.store.room import PoolRooms
from xferkit.store.sizes import SizeGuesses
from xferkit.store.stand_ins import MAX_CALL_BYTES

T = TypeVar("T")

_STAGING_THREADS = 4
# What a GPU has queued lasts it 40 ms, so it does not run dry while the GIL is taken.
_MAX_LOADING = 2 << 30
# A long prefill's save is made ready whole while the GPU still computes it.
_MAX_SAVING = 4 << 30
# Each chunk costs about 1 ms of Python. A save's are smaller, since the records of its last chunk
# are sealed only after the copy.
_MAX_GPU_LOAD_CHUNK, _MAX_GPU_SAVE_CHUNK = 640 << 20, 256 << 20
_MAX_CPU_CHUNK = 32 << 20
# The share of the hub that the write-behinds of all its connectors may keep from eviction.
_SHARE_BEHIND = 1 / 4


class Tiers:
    def __init__(
        self,
        registry: Registry,
        stager: Stager,
        metrics: Metrics,
        stack: contextlib.ExitStack,
        *,
        renewing: bool = False,
    ) -> None:
        """All that it opens is closed with `stack`."""
        settings = registry.settings
        self.stager, self.metrics, self.timeout = stager, metrics, settings.timeout
        self.watchers, self.size_guesses = Watchers(), SizeGuesses()
        # A small save or a delete would otherwise overtake a large save of the same key.
        self.key_order = Order()
        # Saves and loads each have their own threads, so that neither queues behind the other.
        self.gathering = Threads("save", _STAGING_THREADS)
        self.scattering = Threads("load", _STAGING_THREADS)
        self.announcing = Threads("layers", 64)
        for threads in (self.gathering, self.scattering, self.announcing):
            stack.callback(threads.close, timeout=1)
        self.loop = loop = Loop(interruptible=settings.interruptible)
        stack.callback(loop.close)
        backends = Backends(registry, loop, stack, renewing=renewing)
        self.outdated = backends.outdated
        # Jobs wait for this, so that none overtakes a job of the tiers that these replace.
        self.ready: Pending[None] = Pending()
        if not renewing:
            self.ready.set()
        self.all = [
            OrderedTier(loop, name, backends.by_name[name], registry, metrics)
            for name in settings.tiers
        ]
        why = "it could not be opened anew" if renewing else "it is optional, and down"
        for tier in self.all:
            tier.stand_ins = backends.stand_ins.get(tier.name)
            if (problem := backends.down.get(tier.name)) is not None:
                tier.fail(ConnectionError(f"{why}: {problem}"), reading=True)
        self.hub = Hub(loop, self.all[0], backends.hub, backends.hub_mark) if backends.hub else None
        self.slow = self.all[1:] if self.hub else self.all
        self.queues: list[WriteBehind] = []
        if hub := self.hub:
            for tier in self.slow:
                queue = WriteBehind(loop, hub, tier, metrics, _SHARE_BEHIND / len(self.slow))
                self.queues.append(queue)
                stack.callback(queue.close)
        self.pool = PoolRooms(loop, backends.pool, settings.timeout)
        for region in backends.regions:
            stager.register(region)
            stack.callback(stager.unregister, region)
        stack.callback(loop.close)  # It closes first, so that it uses nothing that is closing.
        self._share_out()

    def take_over(self, earlier: "Tiers") -> None:
        """Call it on the loop, once the jobs of `earlier` have ended."""
        for tier, same in zip(self.all, earlier.all, strict=True):
            tier.take_over(same)
        self.ready.set()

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

    async def touch(self, names: Sequence[str], method: Method = "touch") -> None:
        await self.each(tier.touch(names, method) for tier in self.all)

    async def delete(self, names: Sequence[str]) -> list[str]:
        """Gives the tiers that could not. Records are copied down from the hub and up from any
        tier, so the hub goes first, and then each tier from the slowest on."""
        with self.watchers.changing(names):
            if self.hub and self.slow:
                await self.hub.tier.delete(names)
                await self.withdraw(names)
            return [tier.name for tier in reversed(self.all) if not await tier.delete(names)]

    async def withdraw(self, names: Sequence[str]) -> None:
        """Ends the write-behind of these records."""
        for queue in self.queues:
            await queue.withdraw(names)

    def _share_out(self) -> None:
        """Sets how much may be in flight. Among several tiers, one that hangs on all that it was
        given leaves a quarter of the pool to the others."""
        pool, alone = self.pool.capacity, len(self.slow) < 2
        self.reading = Budget(pool * 7 // 8 if alone else pool // 2)
        self.writing = Budget(pool // 2 if alone else pool // 4)
        self.chunk_bytes = min(pool // 8, MAX_CALL_BYTES)
        hub = self.hub.region.nbytes if self.hub else 0
        self.loading = Budget(min(hub // 4, _MAX_LOADING))
        self.saving = Budget(min(hub // 4, _MAX_SAVING))
        self.hub_chunk_bytes = min(hub // 16, _MAX_CPU_CHUNK)
        self.gpu_load_chunk_bytes = min(hub // 16, _MAX_GPU_LOAD_CHUNK)
        self.gpu_save_chunk_bytes = min(hub // 16, _MAX_GPU_SAVE_CHUNK)
        # What replaces a value in the hub, while its save waits for the slower tiers.
        self.backlog = Budget(hub // 8)
        # Room in the hub evicts something even if the read then misses. A large hub can spare it.
        self.reads_into_hub = hub >= 4 * self.reading.limit
