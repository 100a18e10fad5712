"""Writes with NIXL over UCX: RDMA, shared memory or TCP, as UCX_TLS allows."""

import struct
import time
import uuid
from collections.abc import Sequence
from typing import Any

# The bindings rather than `_api`, whose progress thread cannot be kept from spinning.
from nixl_cu12 import _bindings as nixl

import xferkit
from xferkit import Extent, Region, TransferError

CONTRACT = 2

# A descriptor is the region's address and size, and then the agent's own metadata.
_HEADER = struct.Struct("!QQ")
_IDLE_MICROSECONDS = 10_000


class NixlTransport:
    """Each object has an agent of its own, so a restarted peer never meets stale metadata."""

    def __init__(self) -> None:
        self._agent: Any = None
        self._region: Region | None = None
        self._registered: Any = None
        self._request: int | None = None
        self._peer, self._address, self._nbytes, self._timeout = "", 0, 0, 0.0

    def allocate(self, nbytes: int) -> Region:
        region = self._region = Region.allocate(nbytes)
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        try:
            self._agent.createBackend("UCX", {})
            memory = nixl.nixlRegDList(nixl.DRAM_SEG, [(region.address, nbytes, 0, "")])
            self._agent.registerMem(memory, [])
        except Exception as error:
            raise xferkit.Unavailable(
                f"NIXL cannot register {nbytes} bytes with UCX ({error})",
                "Check UCX_TLS, UCX_NET_DEVICES and `ulimit -l`.",
            ) from None
        self._registered = memory
        return region

    def listen(self, host: str, advertised: str) -> bytes:
        assert self._region
        return _HEADER.pack(self._region.address, self._region.nbytes) + self._agent.getLocalMD()

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        try:
            self._address, self._nbytes = _HEADER.unpack_from(descriptor)
            self._peer = self._agent.loadRemoteMD(descriptor[_HEADER.size :])
        except Exception as error:
            raise TransferError(
                f"NIXL cannot reach it ({error}). Set the same transport and UCX_TLS on both sides."
            ) from None
        self._timeout = timeout

    def write(self, extents: Sequence[Extent]) -> list[Exception | None]:
        results: list[Exception | None] = []
        ours, theirs = [], []
        for extent in extents:
            source = extent.source
            if 0 <= extent.offset <= self._nbytes - source.nbytes:
                ours.append((source.address, source.nbytes, 0))
                theirs.append((self._address + extent.offset, source.nbytes, 0))
                results.append(None)
            else:
                results.append(TransferError("the write lies outside the peer's region."))
        if ours:
            self._transfer(*(nixl.nixlXferDList(nixl.DRAM_SEG, side) for side in (ours, theirs)))
        return results

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent and self._request is not None:
            agent.releaseXferReq(self._request)
        if agent and self._registered is not None:
            agent.deregisterMem(self._registered, [])
        del agent  # Dropping an agent is what stops it, and it must stop before its memory goes.
        self._region = None

    def _transfer(self, ours: Any, theirs: Any) -> None:
        """A failure is raised, not returned: NIXL does not say which bytes may still land."""
        agent, began = self._agent, time.monotonic()
        self._request = agent.createXferReq(nixl.NIXL_WRITE, ours, theirs, self._peer, b"", [])
        status = agent.postXferReq(self._request, b"")
        while status == nixl.NIXL_IN_PROG:
            if (waited := time.monotonic() - began) > self._timeout:
                raise xferkit.DeadlineExceeded(
                    "its NIXL agent has stalled. Check that it is alive."
                )
            time.sleep(min(waited / 8, 0.001))
            status = agent.getXferStatus(self._request)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL's write ended with {status}. Check that it is alive.")
        agent.releaseXferReq(self._request)
        self._request = None


@xferkit.hookimpl
def xferkit_write() -> xferkit.Transport:
    return NixlTransport()
