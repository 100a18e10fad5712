"""Hands each copy to the staging plugin of its device. All copies follow `Queueing`."""

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from xferkit.config.settings import DEFAULT_STAGING
from xferkit.contracts import Reporting
from xferkit.contracts.staging import Fence, Queueing, Staging
from xferkit.errors import ConfigError, DeadlineExceeded, InputError
from xferkit.registry import Registry
from xferkit.runtime.future import Outcome
from xferkit.runtime.loop import Loop, Pending
from xferkit.staging.fitted import FittedStaging
from xferkit.staging.regions import Region
from xferkit.staging.values import Piece, Pieces, Value


class Stager:
    """A default plugin opens at the first value on its device, so a process that moves only CPU
    tensors never starts CUDA."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.Lock()  # Guards changes to the four below.
        self._plugins: dict[str, Staging] = {}
        self._queueing: dict[str, Queueing] = {}
        self._reporting: dict[str, Reporting] = {}
        self._regions: list[Region] = []
        try:
            for name in registry.settings.staging:
                self._open(name)
        except BaseException:
            self.close()
            raise

    def register(self, region: Region) -> None:
        with self._lock:
            for plugin in self._plugins.values():
                plugin.register(region)
            self._regions.append(region)

    def unregister(self, region: Region) -> None:
        with self._lock:
            if region in self._regions:  # Closing has released all regions.
                self._regions.remove(region)
                for plugin in self._plugins.values():
                    plugin.unregister(region)

    def fences(self, values: Iterable[Value]) -> list[Fence]:
        """Marks the caller's streams, so call it on that thread. A copy waits for these marks."""
        return self.fences_on({value.device for value in values})

    def fences_on(self, devices: Iterable[torch.device]) -> list[Fence]:
        marks = (self._plugin(device.type).fence(device) for device in devices)
        return [mark for mark in marks if mark is not None]

    def queueing(self, device: torch.device) -> Queueing | None:
        """The device's plugin, if it runs copies with no thread of ours."""
        queueing = self._queueing_for(device)
        return None if isinstance(queueing, FittedStaging) else queueing

    def prepare(self, values: Sequence[Value]) -> None:
        for device in {value.device for value in values}:
            self._queueing_for(device).prepare([one for one in values if one.device == device])

    def gather(self, pieces: Pieces | Sequence[Piece]) -> list[int]:
        """Fills the slots, and gives their checksums. Waits for the copies."""
        return self._run(pieces, None)

    def scatter(self, pieces: Pieces | Sequence[Piece], checksums: Sequence[int]) -> list[bool]:
        """Fills the values from those slots that have their checksum, and says which did. Waits
        for the copies."""
        return list(map(operator.eq, self._run(pieces, checksums), checksums))

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the plugins' own figures to a snapshot of the metrics."""
        for name, plugin in list(self._reporting.items()):
            stats["plugins"].setdefault(name, {}).update(plugin.stats())

    def close(self) -> None:
        with self._lock:
            for plugin in self._plugins.values():
                plugin.close()
            self._regions.clear()

    def _run(self, pieces: Pieces | Sequence[Piece], expected: Sequence[int] | None) -> list[int]:
        """Gathers, or with `expected` scatters. Gives the checksums that were found."""
        groups: Iterable[tuple[Sequence[int], Pieces]]
        if isinstance(pieces, Pieces) and len({value.device for value in pieces.values}) == 1:
            groups = [(range(len(pieces)), pieces)]
        else:
            groups = Pieces.grouped(list(pieces))
        found = [0] * len(pieces)
        # Engines make their caches in inference mode, and only that mode may write to those.
        with torch.inference_mode():
            for places, group in groups:
                queueing = self._queueing_for(group.values[0].device)
                if expected is None:
                    copy = queueing.plan_gather(group)
                else:
                    copy = queueing.plan_scatter(group, [expected[place] for place in places])
                copy.run()
                for place, checksum in zip(places, copy.checksums(), strict=True):
                    found[place] = checksum
        return found

    def _queueing_for(self, device: torch.device) -> Queueing:
        self._plugin(device.type)
        return self._queueing[device.type]

    def _plugin(self, device_type: str) -> Staging:
        if device_type not in self._plugins:
            if device_type not in DEFAULT_STAGING:
                raise InputError(
                    f"no staging plugin handles {device_type} tensors. "
                    "Name one under staging, or move the tensor to the CPU."
                )
            with self._lock:
                if device_type not in self._plugins:
                    self._open(DEFAULT_STAGING[device_type])
        return self._plugins[device_type]

    def _open(self, name: str) -> None:
        plugin = self._registry.open("staging", name)
        try:
            if plugin.device_type in self._plugins:
                raise ConfigError(f"staging lists two plugins for {plugin.device_type}. Keep one.")
            for region in self._regions:
                plugin.register(region)
        except BaseException:
            plugin.close()
            raise
        traits = self._registry.traits(name)
        queues = traits.offers(plugin, Queueing)
        self._queueing[plugin.device_type] = plugin if queues else FittedStaging(plugin)
        if traits.offers(plugin, Reporting):
            self._reporting[name] = plugin
        self._plugins[plugin.device_type] = plugin


def fences_passed(
    loop: Loop, fences: Iterable[Fence], timeout: float, outcome: Outcome
) -> Pending[bool]:
    """Polls the caller's fences until all have passed, or its call has ended. False if too late."""
    left = list(fences)

    def passed() -> bool:
        left[:] = [fence for fence in left if not fence.query()]
        return not left or outcome.decided

    return loop.until(passed, timeout)


def late_fence() -> DeadlineExceeded:
    return DeadlineExceeded(
        "the work queued on the caller's stream did not end in time. Raise timeout."
    )
