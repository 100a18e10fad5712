"""Hands each copy to the staging plugin of its device. All copies follow `Queueing`."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from xferkit.config.settings import DEFAULT_STAGING
from xferkit.contracts import Reporting
from xferkit.contracts.staging import Fence, Packing, Queueing, Staging
from xferkit.errors import ConfigError, DeadlineExceeded, InputError
from xferkit.registry import Registry
from xferkit.runtime.future import Outcome
from xferkit.runtime.loop import Loop, Pending
from xferkit.staging.copies import AnyCopy, run
from xferkit.staging.device import DeviceStaging, worth_packing
from xferkit.staging.fitted import FittedStaging
from xferkit.staging.regions import Region
from xferkit.staging.sections import Digest
from xferkit.staging.values import Piece, Pieces, Value

# Measuring costs a trip to the device, which takes longer than moving less than this.
_WORTH_MEASURING = 1 << 20


class Stager:
    """A default plugin opens at the first value on its device, so a process that moves only CPU
    tensors never starts CUDA."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.may_pack = registry.settings.packing
        self._lock = threading.Lock()  # Guards changes to the four below.
        self._plugins: dict[str, Staging] = {}
        self._devices: dict[str, DeviceStaging] = {}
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

    @property
    def packs(self) -> bool:
        """Whether a plugin that packs and unpacks on its device is open."""
        return any(staging.packing for staging in list(self._devices.values()))

    def on(self, device: torch.device) -> DeviceStaging:
        self._plugin(device.type)
        return self._devices[device.type]

    def prepare(self, values: Sequence[Value]) -> None:
        for device in {value.device for value in values}:
            self.on(device).queueing.prepare([one for one in values if one.device == device])

    def gather(self, pieces: Pieces | Sequence[Piece]) -> list[int]:
        """Fills the slots, and gives their checksums. Waits for the copies."""
        return self._run(pieces, lambda staging, group, _: run(staging.plan_gather(group)))

    def pack(self, pieces: Sequence[Piece]) -> list[Digest]:
        """As `gather`, but a piece that shrinks is left packed at the start of its slot."""
        return self._run(pieces, lambda staging, group, _: self._pack(staging, group))

    def scatter(self, pieces: Pieces | Sequence[Piece], digests: Sequence[Digest]) -> list[bool]:
        """Fills the values from those slots that match their digest, and says which did. Waits for
        the copies."""

        def copy(staging: DeviceStaging, group: Pieces, places: Sequence[int]) -> Sequence[Any]:
            return run(staging.plan_scatter(group, [digests[place] for place in places]))

        return list(map(operator.eq, self._run(pieces, copy), digests))

    def report(self, stats: dict[str, Any]) -> None:
        """Adds the plugins' own figures to a snapshot of the metrics."""
        for name, plugin in list(self._reporting.items()):
            stats["plugins"].setdefault(name, {}).update(plugin.stats())

    def close(self) -> None:
        with self._lock:
            for plugin in self._plugins.values():
                plugin.close()
            self._regions.clear()

    def _run(
        self,
        pieces: Pieces | Sequence[Piece],
        copy: Callable[[DeviceStaging, Pieces, Sequence[int]], Sequence[Any]],
    ) -> list[Any]:
        """Calls `copy` for each group that one plugin can take, with the places of its pieces."""
        found = [None] * len(pieces)
        # Engines make their caches in inference mode, and only that mode may write to those.
        with torch.inference_mode():
            for places, group in _grouped(pieces):
                results = copy(self.on(group.values[0].device), group, places)
                for place, result in zip(places, results, strict=True):
                    found[place] = result
        return found

    def _pack(self, staging: DeviceStaging, pieces: Pieces) -> Sequence[Digest]:
        measuring: AnyCopy | None = None
        wanted = self.may_pack and pieces.region.on_host
        if wanted and sum(pieces.sizes) >= _WORTH_MEASURING:
            measuring = staging.plan_measure(pieces)
        measured = worth_packing(run(measuring), pieces.sizes) if measuring else ()
        digests = list(run(staging.plan_gather(pieces, measured)))
        if changed := [place for place, digest in enumerate(digests) if digest is None]:
            checksums = run(staging.plan_gather(pieces.take(changed)))
            for place, checksum in zip(changed, checksums, strict=True):
                digests[place] = checksum
        return digests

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
        self._devices[plugin.device_type] = DeviceStaging(
            plugin if queues else FittedStaging(plugin),
            plugin if queues and traits.offers(plugin, Packing) else None,
            self.register,
        )
        if traits.offers(plugin, Reporting):
            self._reporting[name] = plugin
        self._plugins[plugin.device_type] = plugin


def _grouped(pieces: Pieces | Sequence[Piece]) -> Iterator[tuple[Sequence[int], Pieces]]:
    if not isinstance(pieces, Pieces):
        yield from Pieces.grouped(pieces)
    elif len(devices := {value.device for value in pieces.values}) == 1:
        yield range(len(pieces)), pieces
    else:
        for device in devices:
            places = [at for at, value in enumerate(pieces.values) if value.device == device]
            yield places, pieces.take(places)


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
