"""Lists the records of a store directory, a bounded step at a time. Takes no lock."""

import math
import random
from pathlib import Path
from typing import NamedTuple

from xferkit.store.directory.layout import FOLDER, Map, listing, names_in, record_path, status

# How many records one step looks at. A smaller store is listed whole in one step.
_SAMPLE = 4096
# Processes that a user has seeded alike must still start in different folders.
_random = random.SystemRandom()


class Record(NamedTuple):
    used_at: int
    name: str
    size: int


class Survey:
    """One pass over a store's folders, in random order. Names are hashes, so the records that it
    has seen at any point are a fair sample."""

    def __init__(self, root: Path, map_calls: Map) -> None:
        self._root = root
        self._map = map_calls
        self._unlisted = listing(root / "records", FOLDER)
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
            for names in self._map(lambda folder: names_in(self._root, folder), folders):
                self._waiting += names
            at_once *= 2
        names, self._waiting = self._waiting[:_SAMPLE], self._waiting[_SAMPLE:]
        records = list(filter(None, self._map(self._look_at, names)))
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

    def _look_at(self, name: str) -> Record | None:
        found = status(record_path(self._root, name))
        return found and Record(found.st_mtime_ns, name, found.st_size)
