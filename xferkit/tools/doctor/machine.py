"""Checks of this machine: its staging path, pinning included, and its limit on locked memory."""

import contextlib
import re
import resource
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from xferkit.config.settings import DEFAULT_STAGING
from xferkit.config.units import show_size
from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.staging.regions import Region, aligned
from xferkit.staging.stager import Stager
from xferkit.staging.values import Piece
from xferkit.tools.doctor.findings import Finding, moved
from xferkit.tools.trial import narrow

PIECE = 1 << 20
_CAP_IPC_LOCK = 1 << 14


def sample(pieces: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of random bytes, and a destination that differs in each. On the GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    words = torch.empty((pieces, PIECE // 8), dtype=torch.int64, device=device).random_()
    source, target = words.view(torch.uint8), (~words).view(torch.uint8)
    if source.is_cuda:
        torch.cuda.synchronize()
    return source, target


def compare(source: torch.Tensor, target: torch.Tensor) -> None:
    if not torch.equal(source, target):
        raise TransferError("other bytes arrived than were sent. Do not use this path; report it.")


def staging(values: Mapping[str, Any]) -> Iterator[Finding]:
    registry = Registry(narrow(values))
    source, target = sample(16)
    # The region is as large as a pool, because pinning may fail only at that size.
    region = Region.allocate(max(aligned(registry.settings.pool_size), source.nbytes))
    slots = [region.slot(row * PIECE, PIECE) for row in range(len(source))]
    outward, inward = (
        [Piece(row, 0, slot) for row, slot in zip(rows, slots, strict=True)]
        for rows in (source, target)
    )
    with contextlib.closing(Stager(registry)) as stager:
        stager.register(region)
        for _ in range(2):  # The first turn compiles kernels and faults pages in.
            began = time.perf_counter()
            checksums = stager.gather(outward)
            between = time.perf_counter()
            stager.scatter(inward, checksums)
            ended = time.perf_counter()
    compare(source, target)
    plugins = ", ".join(registry.settings.staging) or DEFAULT_STAGING[source.device.type]
    path = f"{plugins}, with {source.device.type} tensors"
    yield moved(path, source.nbytes, gather=between - began, scatter=ended - between)


def memlock(registry: Registry) -> Iterator[Finding]:
    """RDMA locks all the memory that it registers."""
    settings = registry.settings
    needed = 0
    for key, name in settings.selected:
        locks_memory = registry.traits(name).locks_memory
        if locks_memory and locks_memory(registry.options(name)):
            donations = registry.options_with_role(name, "donation") if key == "storage" else {}
            needed += settings.pool_size + sum(filter(None, donations.values()))
    if not needed:
        return
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        yield Finding("", "ok", "no limit on locked memory")
    elif limit > needed:
        yield Finding("", "ok", f"{show_size(limit)} may be locked")
    else:
        yield Finding(
            "",
            "failed",
            f"RDMA must lock over {show_size(needed)}, and the limit is {show_size(limit)}.",
            "Run `ulimit -l unlimited`; in Docker pass --ulimit memlock=-1, and in systemd set "
            "LimitMEMLOCK=infinity.",
        )


def _may_lock_any_amount() -> bool:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    # A capability in a user namespace, as in a rootless container, does not lift the limit.
    real = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    return bool(found and int(found[1], 16) & _CAP_IPC_LOCK) and real
