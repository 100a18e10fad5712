"""Lists the records of a store directory, a bounded step at a time. Takes no lock."""

import math
import os
import random
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A `map` that gives a list, and may overlap its calls.
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

# How many records one step looks at. A smaller store is listed whole in one step.
_SAMPLE = 4096
_FOLDER = re.compile(r"[0-9a-f]{2}")
_RECORD = re.compile(r"[0-9a-f]{64}\.xfk")
# Processes that a user has seeded alike must still start in different folders.
_random = random.SystemRandom()


class Record(NamedTuple):
    used_at: int
    name: str
    size: int


class Survey:
    """One pass over a store's folders, in random order. Names are hashes, so the records that it
    has seen at any point are a fair sample."""

    def __init__(self, root: Path, spread: Spread) -> None:
        self._records = f"{root}/records"
        self._spread = spread
        self._unlisted = listing(self._records, _FOLDER)
        _random.shuffle(self._unlisted)
        self._folders = len(self._unlisted)
        self._waiting: list[str] = []  # Names that were listed, and are yet to be looked at.
        self.steps = self._seen = self._bytes = self._squares = 0

    @property
    def done(self) -> bool:
        return not (self._unlisted or self._waiting)

    def step(self) -> list[Record]:
        at_once = 1
        while self._unlisted and len(self._waiting) < _SAMPLE:
            folders, self._unlisted = self._unlisted[:at_once], self._unlisted[at_once:]
            for names in self._spread(self._list, folders):
                self._waiting += names
            at_once *= 2
        names, self._waiting = self._waiting[:_SAMPLE], self._waiting[_SAMPLE:]
        records = list(filter(None, self._spread(self._look_at, names)))
        self.steps += 1
        self._seen += len(records)
        self._bytes += sum(record.size for record in records)
        self._squares += sum(record.size**2 for record in records)
        return records

    def size(self) -> tuple[int, int]:
        """The bytes in the store, and by how much that may be wrong: three standard deviations of
        the sample, or 0 once the pass is done."""
        if self.done or not self._seen:
            return self._bytes, 0
        listed = 1 - len(self._unlisted) / self._folders
        scale = (self._seen + len(self._waiting)) / self._seen / listed
        return round(self._bytes * scale), round(3 * math.sqrt(self._squares) * scale)

    def _list(self, folder: str) -> list[str]:
        files = listing(f"{self._records}/{folder}", _RECORD)
        # Some file systems list in the order of creation, and a part of that is no fair sample.
        return sorted(file[:64] for file in files if file.startswith(folder))

    def _look_at(self, name: str) -> Record | None:
        found = status(f"{self._records}/{name[:2]}/{name}.xfk")
        return found and Record(found.st_mtime_ns, name, found.st_size)


def scan(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every record's name and status. Anything else in the directory is not ours."""
    for folder in sorted(listing(root / "records", _FOLDER)):
        for file in listing(root / "records" / folder, _RECORD):
            if file.startswith(folder) and (found := status(f"{root}/records/{folder}/{file}")):
                yield file[:64], found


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
