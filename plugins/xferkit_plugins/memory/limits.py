"""How much more memory this process may take. A tmpfs may be larger than that, and filling it calls
the OOM killer."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

# For each version of control groups: where a group lies, the files of its limit and of its use, and
# the lines of memory.stat for the page cache, which the kernel gives up when it must.
_VERSION_2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_VERSION_1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def host_available(root: Path = Path("/")) -> int:
    return _numbers(root / "proc/meminfo").get("MemAvailable:", sys.maxsize >> 10) * 1024


def container_available(root: Path = Path("/")) -> int:
    """The least that is left under the limit of this process's control group, or of one above."""
    return min(_left_in_each_group(root), default=sys.maxsize)


def _left_in_each_group(root: Path) -> Iterator[int]:
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, prefix = _VERSION_1 if controllers else _VERSION_2
        # A container may see its own group at the top, and then the paths below are absent.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / mount / group
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                parts = _numbers(folder / "memory.stat")
                cache = sum(parts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield max(limit - used + cache, 0)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
