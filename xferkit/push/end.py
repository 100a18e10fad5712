"""A transport object with its memory, from opening to retirement."""

import contextlib
import ctypes
import mmap

from xferkit.contracts import Reporting
from xferkit.contracts.push import Transport
from xferkit.regions import Region
from xferkit.registry import Registry
from xferkit.staging import Stager

# Regions that a late write may still reach. They hold addresses, and no memory.
_retired: list[Region] = []


class End:
    def __init__(self, registry: Registry, stager: Stager) -> None:
        assert registry.settings.transport
        self.transport: Transport = registry.open("transport", registry.settings.transport)
        self._stager = stager
        self._own: Region | None = None
        self._stack = contextlib.ExitStack()
        self._stack.callback(self.transport.close)

    def allocate(self, nbytes: int) -> Region:
        self._own = self.transport.allocate(nbytes)
        return self._own

    def stage_in(self, region: Region) -> None:
        self._stager.register(region)
        self._stack.callback(self._unregister, region)

    def stats(self) -> dict[str, str | int | float]:
        return dict(self.transport.stats()) if isinstance(self.transport, Reporting) else {}

    def close(self, *, doubt: bool) -> None:
        """In `doubt`, a write from or to its region may still be under way."""
        region, self._own = self._own, None
        try:
            self._stack.close()
        finally:
            if doubt and region and region.device.type == "cpu":
                _retired.append(region)
                _drop_pages(region)

    def _unregister(self, region: Region) -> None:
        with contextlib.suppress(ValueError):  # A stuck call has outlasted the connector.
            self._stager.unregister(region)


def _drop_pages(region: Region) -> None:
    start = -(-region.address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (region.address + region.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    # The first frees shared memory and the second private memory.
    for name in ("MADV_REMOVE", "MADV_DONTNEED"):
        if length > 0 and hasattr(mmap, name):
            advice = getattr(mmap, name)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
