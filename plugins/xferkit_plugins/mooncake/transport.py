"""Writes with the Transfer Engine, peer to peer.

Each object has an engine of its own. So a stalled peer blocks no other, a restarted one never meets
a stale cache, and closing the object is what finally stops a late write.
"""

import ipaddress
import os
import socket
from collections import deque
from collections.abc import Sequence

import msgspec
import torch

from xferkit import (
    Address,
    DeadlineExceeded,
    Extent,
    Region,
    Threads,
    TransferError,
    Unavailable,
    backoff,
)
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.engine import MooncakeEngine
from xferkit_plugins.mooncake.options import Options

# Beyond 2,048 pieces in flight Mooncake fails, and may never serve that peer again.
_MAX_IN_FLIGHT = 256
_LANDED, _UNDER_WAY = 1, 0


class _Target(msgspec.Struct, frozen=True):
    name: str
    protocol: str
    address: int
    nbytes: int


class MooncakeTransport:
    def __init__(self, options: Options) -> None:
        module = environment.load("engine")
        environment.choose_path(options)
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        if options.protocol == "tcp" and getattr(module, "SUPPORT_MNNVL", False):
            os.environ.setdefault("MC_FORCE_TCP", "1")  # With no device, this build takes NVLink.
        if os.environ.get("MC_TCP_PROTO") == "1":
            raise Unavailable(
                "with MC_TCP_PROTO=1, Mooncake reports success before the bytes have landed",
                "Unset that variable.",
            )
        gpus, index = torch.cuda.device_count(), 0 if options.gpu == "current" else options.gpu
        if index is not None and not 0 <= index < gpus:
            raise Unavailable(
                f"mooncake.gpu is {options.gpu}, but there are {gpus} GPUs",
                "Unset it to keep the pool in host memory.",
            )
        if options.gpu is not None and not getattr(module, "SUPPORT_CUDA", True):
            raise Unavailable(
                "mooncake.gpu is set, but this build of Mooncake has no CUDA",
                "Install mooncake-transfer-engine in place of the non-cuda one.",
            )
        self._options = options
        self._gpu = torch.cuda.current_device() if options.gpu == "current" else options.gpu
        self._region: Region | None = None
        self._engine: MooncakeEngine | None = None
        self._target: _Target | None = None
        self._timeout = 0.0

    def allocate(self, nbytes: int) -> Region:
        if self._gpu is None:
            self._region = Region.allocate(nbytes)
            return self._region
        device = torch.device("cuda", self._gpu)
        try:
            # A stream of its own, so that torch cannot give out memory that a kernel still uses.
            with torch.cuda.stream(torch.cuda.Stream(device)):
                self._region = Region(torch.empty(nbytes, dtype=torch.uint8, device=device))
        except RuntimeError as error:
            raise Unavailable(f"no room on {device} ({error})", "Lower pool_size.") from None
        return self._region

    def listen(self, host: str, advertised: str) -> bytes:
        region = self._region
        assert region
        self._engine = MooncakeEngine(self._options, advertised, region)
        target = _Target(self._engine.name, self._options.protocol, region.address, region.nbytes)
        return msgspec.json.encode(target)

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        assert self._region
        try:
            target = msgspec.json.decode(descriptor, type=_Target)
            theirs = ipaddress.ip_address((Address.parse(target.name) or Address("", 0)).host)
        except (msgspec.DecodeError, ValueError):
            raise TransferError('its descriptor is not one of transport "mooncake".') from None
        if target.protocol != self._options.protocol:
            raise TransferError(
                f"its mooncake.protocol is {target.protocol!r:.20}, and here it is "
                f"{self._options.protocol!r}. Set the same on both sides."
            )
        self._engine = MooncakeEngine(self._options, _own_address(host), self._region)
        self._target, self._timeout = target, timeout
        if not _first_contact(self._engine, target.name, timeout):
            fix = "Check that it is alive, and that no firewall blocks Mooncake's ports."
            if theirs.is_loopback:
                fix = "If it is on another host, set advertise there to that host's address."
            raise TransferError(f"its engine at {target.name} does not answer. {fix}")

    def write(self, extents: Sequence[Extent]) -> Sequence[Exception | None]:
        assert self._engine and self._target
        target = self._target
        results: list[Exception | None] = []
        # Each is `[source, destination, nbytes]`. Extents that adjoin at both ends make one piece.
        pieces: list[list[int]] = []
        ends = None
        for extent in extents:
            source, offset = extent.source, extent.offset
            if not 0 <= offset <= target.nbytes - source.nbytes:
                results.append(TransferError("the write lies outside the peer's pool."))
                continue
            results.append(None)
            destination = target.address + offset
            if (source.address, destination) == ends:
                pieces[-1][2] += source.nbytes
            else:
                pieces.append([source.address, destination, source.nbytes])
            ends = (source.address + source.nbytes, destination + source.nbytes)
        # A batch for each piece: a larger one reports failure while its other pieces still land.
        flying: deque[int] = deque()
        for piece in pieces:
            if len(flying) == _MAX_IN_FLIGHT:
                self._await(flying.popleft())
            flying.append(self._engine.native.transfer_submit_write(target.name, *piece))
        while flying:
            self._await(flying.popleft())
        return results

    def stats(self) -> dict[str, str]:
        memory = "host" if self._gpu is None else f"cuda:{self._gpu}"
        return {"path": self._options.protocol, "memory": memory}

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
        self._region = None

    def _await(self, batch: int) -> None:
        """Polls, because Mooncake's own waits spin a core. Batch 0 is one that was refused."""
        assert self._engine and self._target
        for _ in backoff(self._timeout, longest=0.005):
            status = self._engine.native.transfer_check_status(batch) if batch else -1
            if status != _UNDER_WAY:
                break
        else:
            raise DeadlineExceeded(f"its engine at {self._target.name} has stalled.")
        if status != _LANDED:
            raise TransferError(
                f"Mooncake's write to {self._target.name} failed. Check that the peer is alive; "
                "Mooncake's log on stderr has more."
            )


def _own_address(peer: str) -> str:
    """The address from which this host reaches `peer`. No packet is sent."""
    family, kind, _, _, where = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(where)
        return probe.getsockname()[0]


def _first_contact(engine: MooncakeEngine, name: str, timeout: float) -> bool:
    """An empty batch fetches the peer's segment. If the peer is stalled, that takes a minute."""
    thread = Threads("mooncake", 1)
    status = thread.submit(lambda: engine.native.batch_transfer_sync_write(name, [], [], []))
    thread.close(timeout)
    return status.done() and status.result() == 0
