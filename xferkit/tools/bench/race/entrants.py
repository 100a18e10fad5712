"""Who races: each one's connector, and the memory that its engine takes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from xferkit.errors import Unavailable
from xferkit.tools.bench.race.models import Shape

XFERKIT, NONE = "xferkit, memory", "no connector"
RIVALS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
TMPFS, DISK = "xferkit, file on tmpfs", "xferkit, file on disk"

# What the GPU's own cache holds, and what a connector may keep.
_GPU_TOKENS, _HOST_TOKENS = 48 << 10, 160 << 10
# The same for those on `file`, which only ever get one long prompt.
_FILE_GPU_TOKENS, _FILE_TOKENS = 34 << 10, 64 << 10
# What an engine needs beside those and its weights, on the GPU and on the host.
_OTHER_GPU_BYTES, _OTHER_HOST_BYTES = 4 << 30, 6 << 30


@attrs.frozen
class Entrant:
    name: str
    shape: Shape
    # The bytes of the GPU's own cache, and those that its connector may keep.
    cache_bytes: int
    tier_bytes: int
    # Where xferkit keeps them.
    folder: Path

    @classmethod
    def named(cls, name: str, shape: Shape, disk: Path, shm: Path) -> "Entrant":
        cache, tier = _GPU_TOKENS, 0 if name == NONE else _HOST_TOKENS
        if name in (TMPFS, DISK):
            cache, tier = _FILE_GPU_TOKENS, _FILE_TOKENS
        if name == DISK:
            # It races only the disk, so thin MLPs do. They leave the GPU room for one more engine.
            shape = attrs.evolve(shape, inner=min(shape.inner, 1024))
        folder = (disk if name == DISK else shm) / name
        return cls(name, shape, cache * shape.token_bytes, tier * shape.token_bytes, folder)

    @property
    def gpu_bytes(self) -> int:
        return self.shape.weight_bytes + self.cache_bytes + _OTHER_GPU_BYTES

    @property
    def host_bytes(self) -> int:
        return self.tier_bytes + _OTHER_HOST_BYTES

    @property
    def connector(self) -> tuple[str, dict[str, Any]] | None:
        if self.name == NONE:
            return None
        if self.name in RIVALS:
            return self.name, {"cpu_bytes_to_use": self.tier_bytes}
        # A slow disk is to be measured, not avoided.
        more = {"weights_id": "random", "decline_slow_loads": self.name != DISK}
        return "XferkitConnector", self.storage | more

    @property
    def storage(self) -> dict[str, Any]:
        """The config of xferkit's one tier."""
        tier, key = ("memory", "directory") if self.name == XFERKIT else ("file", "path")
        return {"storage": tier, tier: {key: str(self.folder), "capacity": self.tier_bytes}}


def fit_together(entrants: Sequence[Entrant]) -> bool:
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        sum(one.gpu_bytes for one in entrants) <= gpu_bytes
        and sum(one.host_bytes for one in entrants) <= host_bytes
    )


def in_heats(first: Entrant, others: Sequence[Entrant]) -> Iterator[list[Entrant]]:
    """Groups that fit on this machine, each led by `first`."""
    heat = [first]
    for other in others:
        if len(heat) > 1 and not fit_together([*heat, other]):
            yield heat
            heat = [first]
        heat.append(other)
        if not fit_together(heat):
            raise Unavailable("two such engines do not fit on this machine", "Try --model 1b.")
    yield heat
