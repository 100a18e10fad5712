"""A transport object with its memory, from opening to retirement."""

import contextlib
import ctypes
import mmap
import secrets
from typing import Any

from xferkit.contracts.push import Revoking, Transport
from xferkit.push.driver.base import Parts
from xferkit.push.protocol.grants import Arena
from xferkit.runtime.pool import Pool
from xferkit.staging.regions import Region, aligned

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
        self._stack.callback(self._stager.unregister, region)

    def close(self, *, doubt: bool) -> None:
        """In `doubt`, a write from or to its region may still be under way."""
        region, self._own = self._own, None
        try:
            self._stack.close()
        finally:
            if doubt and region and region.on_host:
                _retired.append(region)
                _drop_pages(region)


def open_arena(parts: Parts, host: str, advertised: str) -> Arena:
    """A new pool for a receiver, with the endpoint through which peers write to it."""
    endpoint = Endpoint(parts)
    try:
        region = endpoint.allocate(aligned(parts.registry.settings.pool_size))
        descriptor = endpoint.transport.listen(host, advertised)
        endpoint.stage_in(region)
    except BaseException:
        endpoint.close(doubt=False)
        raise
    revoking = endpoint.offering(Revoking)
    return Arena(secrets.randbits(63), Pool(region), descriptor, revoking, endpoint)


def _drop_pages(region: Region) -> None:
    start = -(-region.address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = max(region.address + region.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    # The first frees shared memory and the second private memory.
    for advice in (mmap.MADV_REMOVE, mmap.MADV_DONTNEED):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
