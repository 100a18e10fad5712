"""Keeps records in named shared memory, which a GPU reads and writes directly."""

import os
import re
from pathlib import Path

import attrs

import xferkit
from xferkit import Size, option
from xferkit_plugins.memory import numa, segment
from xferkit_plugins.memory.storage import MemoryStorage

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(
        xferkit.Bounded,
        xferkit.Evicting,
        xferkit.Expiring,
        xferkit.Framed,
        xferkit.Guarding,
        xferkit.Immediate,
        xferkit.Lending,
        xferkit.Listing,
        xferkit.Ranking,
        xferkit.Reordering,
        xferkit.Reporting,
    ),
    local=True,
)


@attrs.frozen(kw_only=True)
class Options:
    name: str = option("default", help="Processes of one user that give one name share a tier.")
    capacity: Size | None = option(
        None,
        help="The tier's size, its index included. If unset: the size it has, or else 1GiB.",
        role="capacity",
    )
    numa_node: int | list[int] | None = option(
        None, help="The node or nodes that a new tier is spread over. If unset: those of the GPUs."
    )
    directory: Path = option(
        Path("/dev/shm"), help="The tmpfs that holds the tier's segment.", role="directory"
    )

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", self.name):
            raise xferkit.ConfigError(
                f"memory.name must be 1 to 128 letters, digits, dots, dashes or underscores, "
                f"not {self.name!r:.80}."
            )
        if self.capacity is not None and not 64 << 10 <= self.capacity <= 4 << 40:
            raise xferkit.ConfigError(
                f"memory.capacity must be from 64KiB to 4TiB, not {self.capacity} bytes."
            )
        if not all(0 <= node < numa.MAX_NODES for node in _nodes(self)):
            raise xferkit.ConfigError(
                f"memory.numa_node must be a node that `lscpu` lists, not {self.numa_node}."
            )


def check() -> None:
    segment.check()


def exists(options: Options) -> bool:
    if segment.is_made(_path(options)):
        return True
    for other in options.directory.glob(f"xferkit-memory-*-{options.name}"):
        _, _, user, name = other.name.split("-", 3)
        if name == options.name and other != _path(options):
            raise xferkit.ConfigError(
                f"this user has no such tier, but user {user} has: {other}. Run this as that user."
            )
    return False


def remove(options: Options) -> int:
    exists(options)
    return segment.remove(_path(options))


@xferkit.hookimpl
def xferkit_storage(options: Options) -> MemoryStorage:
    shared = segment.Segment(_path(options), options.capacity, _nodes(options))
    return MemoryStorage(shared, numa.own_node())


def _nodes(options: Options) -> list[int]:
    named = options.numa_node
    return [named] if isinstance(named, int) else sorted(set(named or ()))


def _path(options: Options) -> Path:
    return options.directory / f"xferkit-memory-{os.geteuid()}-{options.name}"
