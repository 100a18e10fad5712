"""What all work in the store has in common: a future for the caller, and tasks on the loop."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch

from xferkit.contracts.staging import Fence
from xferkit.runtime.future import Fault, Operation, Outcome
from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.threads import Threads
from xferkit.staging.copies import AnyCopy, CopyOnThread, run
from xferkit.staging.device import DeviceStaging
from xferkit.staging.stager import fences_passed, late_fence
from xferkit.staging.values import Value
from xferkit.store.tier import Tier
from xferkit.store.tiers import Tiers

R = TypeVar("R")
T = TypeVar("T")

# How long a cancel waits for writes that have begun. One that lands later is removed again.
_WRITE_GRACE = 1.0

_ranks = itertools.count()


class Attended(Operation[R]):
    """While a thread waits for it, the loop polls the device closely."""

    def __init__(self, withdraw: Callable[[], object], loop: Loop) -> None:
        super().__init__(withdraw)
        self._loop = loop

    def _wait(self, deadline: float) -> bool:
        if not self._ended and self._in_own_process:
            self._loop.attend(self.done, deadline)
        return super()._wait(deadline)


class Job(Generic[R]):
    """Made on the caller's thread. From `start` on, it lives on the loop."""

    def __init__(self, tiers: Tiers, values: Sequence[Value] = ()) -> None:
        self.tiers, self.loop = tiers, tiers.loop
        self.started_at = time.monotonic()
        # Earlier jobs are served first, so that they end one by one and not all together.
        self.rank = next(_ranks)
        devices = set(map(attrgetter("device"), values))
        tiers.before_pinning(devices)
        self._fences: Sequence[Fence] = tiers.stager.fences_on(devices)
        # The staging of its values' one device, if that runs copies with no thread of ours.
        self.queueing: DeviceStaging | None = None
        if len(devices) == 1 and (staging := tiers.stager.on(devices.pop())).queues:
            self.queueing = staging
        self.future = self.make_future()
        self.outcome = Outcome(self.future)
        self.begun = False
        self._passed: Pending[bool] | None = None
        self._writes: set[Pending[None]] = set()
        self._tasks = 0
        self._all_ended: Pending[None] = Pending()

    @property
    def stopped(self) -> bool:
        return self.outcome.decided

    def chunk_limit(self, on_device: int) -> int:
        """A device takes large chunks. On a CPU each is one thread's work, so they are small."""
        tiers = self.tiers
        if not tiers.hub:
            return tiers.chunk_bytes
        return on_device if self.queueing else tiers.hub_chunk_bytes

    def make_future(self) -> Operation[R]:
        return Attended(self.withdraw, self.loop) if self.queueing else Operation(self.withdraw)

    async def run(self) -> R:
        raise NotImplementedError

    def blame(self, tier: Tier, fault: Fault) -> None:
        """Once the outcome is fixed, the caller may be reading the faults."""
        if not self.stopped:
            self.future.faults.setdefault(tier.name, fault)

    def drop_values(self) -> None:
        """Lets go of the caller's values, since this job may outlive its future."""

    async def execute(self) -> None:
        try:
            self.stop(result=await self.run())
        except GeneratorExit:  # The loop was closed, and this job is being collected.
            raise
        except BaseException as error:
            self.stop(error=error)
        while self._tasks:
            await self._all_ended

    def stop(self, result: R | None = None, error: BaseException | None = None) -> None:
        self.outcome.decide(result, error)
        self.drop_values()
        for write in list(self._writes):
            self.loop.within(_WRITE_GRACE, write).then(write.set)

    def withdraw(self) -> None:
        """Cancels it, from any thread."""
        self.loop.post(lambda: self.stop(error=CancelledError()))

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs a part of the job beside the others. An error in it ends the job."""

        def ended() -> None:
            self._tasks -= 1
            if task.error:
                self.stop(error=task.error)
            if not self._tasks:
                self._all_ended.set()

        if not self._tasks:
            self._all_ended = Pending()
        self._tasks += 1
        task = self.loop.spawn(coroutine)
        task.then(ended)

    async def join(self) -> None:
        while self._tasks:
            await self._all_ended
        self.check()

    def check(self) -> None:
        if self.stopped:
            raise CancelledError

    @contextlib.contextmanager
    def awaited_by_cancel(self) -> Iterator[None]:
        """Encloses a write to a tier. A cancelled job is done only after it, or after a short
        grace, so that what the caller does next comes later for other connectors too."""
        self.check()
        ended: Pending[None] = Pending()
        self.outcome.start_delay()
        ended.then(self.outcome.end_delay)
        self._writes.add(ended)
        try:
            yield
        finally:
            self._writes.discard(ended)
            ended.set()

    async def await_caller(self) -> None:
        """Waits for the work that the caller had queued on its streams."""
        if self._fences:
            if not self._passed:  # One poll serves all of the job's chunks.
                self._passed = fences_passed(
                    self.loop, self._fences, self.tiers.timeout, self.outcome
                )
            if not await self._passed:
                raise late_fence()
        self.check()

    async def run_copy(self, copy: AnyCopy, threads: Threads) -> Sequence[Any]:
        """Gives its results. One that no device can run by itself goes to `threads`."""
        if isinstance(copy, CopyOnThread):
            return await self.stage_on_thread(threads, run, copy)
        await self.await_caller()
        with self.outcome.copying():
            copy.start()
            # A queued copy cannot be taken back, so the future must wait for it in any case.
            await self.loop.until(copy.query, math.inf)
            return copy.checksums()

    async def stage_on_thread(self, threads: Threads, stage: Callable[..., T], *more: object) -> T:
        def copy() -> T:
            # Engines make their caches in inference mode, and only that mode may write to those.
            with self.outcome.copying(), torch.inference_mode():
                return stage(*more)

        await self.await_caller()
        return await self.loop.on_thread(threads, copy)
