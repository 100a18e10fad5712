"""A transport object with its memory, from opening to retirement."""

import contextlib
import ctypes
import mmap
from typing import Any

from xferkit.contracts import Reporting
from xferkit.contracts.push import Transport
from xferkit.push.driver.base import Parts
from xferkit.regions import Region

# Regions that a late write may still reach. They keep their addresses, but hold no memory.
_retired: list[Region] = []


class Endpoint:
    def __init__(self, parts: Parts) -> None:
        name = parts.registry.settings.transport or ""
        self.transport: Transport = parts.registry.open("transport", name)
        self._traits = parts.registry.traits(name)
        self._stager = parts.stager
        self._own: Region | None = None
        self._stack = contextlib.ExitStack()
        self._stack.callback(self.transport.close)

    def offering(self, capability: type) -> Any:
        """The transport object if it offers the capability, or else None."""
        return self.transport if self._traits.offers(self.transport, capability) else None

    def allocate(self, nbytes: int) -> Region:
        self._own = self.transport.allocate(nbytes)
        return self._own

    def stage_in(self, region: Region) -> None:
        self._stager.register(region)
        self._stack.callback(self._unregister, region)

    def stats(self) -> dict[str, str | int | float]:
        return dict(reporting.stats()) if (reporting := self.offering(Reporting)) else {}

    def close(self, *, doubt: bool) -> None:
        """In `doubt`, a write from or to its region may still be under way."""
        region, self._own = self._own, None
        try:
            self._stack.close()
        finally:
            if doubt and region and region.on_host:
                _retired.append(region)
                _drop_pages(region)

    def _unregister(self, region: Region) -> None:
        # If a stuck write has outlasted the connector, staging has let go of the region already.
        with contextlib.suppress(ValueError):
            self._stager.unregister(region)


def _drop_pages(region: Region) -> None:
    start = -(-region.address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (region.address + region.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    # The first frees shared memory and the second private memory.
    for name in ("MADV_REMOVE", "MADV_DONTNEED"):
        if length > 0 and hasattr(mmap, name):
            advice = getattr(mmap, name)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
