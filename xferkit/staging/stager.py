"""Hands each copy to the staging plugin of its device, and puts checksums around it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from xferkit.config.settings import DEFAULT_STAGING
from xferkit.contracts import Reporting
from xferkit.contracts.staging import Fence, Hashing, Queueing, Staging
from xferkit.errors import ConfigError, DeadlineExceeded, InputError
from xferkit.registry import Registry
from xferkit.runtime.future import Outcome
from xferkit.runtime.loop import Loop, Pending
from xferkit.staging.regions import Region, Slot, checksum
from xferkit.staging.values import Piece, Value


class Stager:
    """A default plugin opens at the first value on its device, so a process that moves only CPU
    tensors never starts CUDA."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.Lock()  # Guards changes to the five below.
        self._plugins: dict[str, Staging] = {}
        self._hashing: dict[str, Hashing] = {}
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
        self._plugin(device.type)
        return self._queueing.get(device.type)

    def prepare(self, values: Sequence[Value]) -> None:
        for device in {value.device for value in values}:
            if queueing := self.queueing(device):
                queueing.prepare([value for value in values if value.device == device])

    def gather(self, pieces: Sequence[Piece]) -> list[int]:
        """Fills the slots, and gives their checksums."""
        return self._by_device(pieces, self._gather)

    def scatter(self, pieces: Sequence[Piece], checksums: Sequence[int]) -> list[bool]:
        """Fills the values from those slots that have their checksum, and says which did."""
        return self._by_device(pieces, self._scatter, checksums)

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the plugins' own figures to a snapshot of the metrics."""
        for name, plugin in list(self._reporting.items()):
            stats["plugins"].setdefault(name, {}).update(plugin.stats())

    def close(self) -> None:
        with self._lock:
            for plugin in self._plugins.values():
                plugin.close()
            self._regions.clear()

    def _gather(self, device_type: str, pieces: Sequence[Piece]) -> Sequence[int]:
        plugin = self._plugin(device_type)
        if hashing := self._hashing.get(device_type):
            return hashing.gather_hashed(pieces)
        checksums = []
        # One by one on a CPU, so that each is hashed while it is still in the cache.
        for batch in ([piece] for piece in pieces) if device_type == "cpu" else [pieces]:
            near = [_within_reach(piece, fill=False) for piece in batch]
            plugin.gather(near)
            for piece, copy in zip(batch, near, strict=True):
                checksums.append(_checksum(copy.slot))
                if copy is not piece:
                    piece.slot.tensor.copy_(copy.slot.tensor)
        return checksums

    def _scatter(
        self, device_type: str, pieces: Sequence[Piece], checksums: Sequence[int]
    ) -> Sequence[bool]:
        plugin = self._plugin(device_type)
        if hashing := self._hashing.get(device_type):
            return hashing.scatter_checked(pieces, checksums)
        sound: list[bool] = []
        for batch in ([piece] for piece in pieces) if device_type == "cpu" else [pieces]:
            good = []
            for piece in (_within_reach(piece, fill=True) for piece in batch):
                sound.append(_checksum(piece.slot) == checksums[len(sound)])
                if sound[-1]:
                    good.append(piece)
            plugin.scatter(good)
        return sound

    def _by_device(
        self, pieces: Sequence[Piece], run: Callable[..., Sequence[Any]], *columns: Sequence[Any]
    ) -> list[Any]:
        devices = [piece.value.device for piece in pieces]
        # Engines make their caches in inference mode, and only that mode may write to those.
        with torch.inference_mode():
            if devices and devices.count(devices[0]) == len(devices):
                return list(run(devices[0].type, pieces, *columns))
            groups = defaultdict(list)
            for index, device in enumerate(devices):
                groups[device].append(index)
            results: list[Any] = [None] * len(pieces)
            for device, indices in groups.items():
                rows = ([column[i] for i in indices] for column in (pieces, *columns))
                for index, result in zip(indices, run(device.type, *rows), strict=True):
                    results[index] = result
        return results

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
        if traits.offers(plugin, Hashing):
            self._hashing[plugin.device_type] = plugin
        if traits.offers(plugin, Queueing):
            self._queueing[plugin.device_type] = plugin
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


def _within_reach(piece: Piece, *, fill: bool) -> Piece:
    """The piece itself, or for a CPU value and a slot on a GPU, a stand-in on the host."""
    if piece.slot.region.on_host or piece.value.device.type != "cpu":
        return piece
    nbytes = piece.slot.nbytes
    host = piece.slot.tensor.cpu() if fill else torch.empty(nbytes, dtype=torch.uint8)
    return piece._replace(slot=Region(host).slot(0, nbytes))


def _checksum(slot: Slot) -> int:
    return checksum(slot.view if slot.region.on_host else slot.tensor.cpu().numpy().data)
