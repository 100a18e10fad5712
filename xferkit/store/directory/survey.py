"""Lists the records of a store directory, and finds the least recently used. Takes no lock."""

import heapq
import os
import random
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A `map` that gives a list, and may overlap its calls.
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

# A store of fewer records is always listed whole.
_SAMPLE = 4096
_SHARD = re.compile(r"[0-9a-f]{2}")
_RECORD = re.compile(r"[0-9a-f]{64}\.xfk")


class Survey(NamedTuple):
    # Time of last use, name and size, with the oldest record last.
    oldest: list[tuple[int, str, int]]
    # None after a sample.
    total: int | None


def survey(root: Path, spread: Spread, patience: float, most: int) -> Survey:
    """The `most` oldest records. If listing all takes over `patience` seconds, gives the oldest
    eighth of the shards listed by then: names are hashes, so each shard is a fair sample."""
    shards = _shards(root)
    random.SystemRandom().shuffle(shards)
    deadline = time.monotonic() + patience
    total = count = 0

    def ages() -> Iterator[tuple[int, str, int]]:
        nonlocal total, count
        while shards and (count < _SAMPLE or time.monotonic() < deadline):
            for name, found in _scan_shard(root, shards.pop(), spread):
                total, count = total + found.st_size, count + 1
                yield found.st_mtime_ns, name, found.st_size

    oldest = heapq.nsmallest(most, ages())
    return Survey(oldest[: count // 8][::-1], None) if shards else Survey(oldest[::-1], total)


def scan(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every record's name and status. Anything else in the directory is not ours."""
    for shard in _shards(root):
        yield from _scan_shard(root, shard, in_turn)


def in_turn(action: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [action(item) for item in items]


def status(path: str) -> os.stat_result | None:
    """None unless it is a plain file."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def listing(folder: Path | str, pattern: re.Pattern[str]) -> list[str]:
    try:
        return list(filter(pattern.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _shards(root: Path) -> list[str]:
    return sorted(listing(root / "records", _SHARD))


def _scan_shard(root: Path, shard: str, spread: Spread) -> list[tuple[str, os.stat_result]]:
    folder = f"{root}/records/{shard}"
    files = [file for file in listing(folder, _RECORD) if file.startswith(shard)]
    statuses = spread(lambda file: status(f"{folder}/{file}"), files)
    return [(file[:64], found) for file, found in zip(files, statuses, strict=True) if found]
