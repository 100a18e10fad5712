"""Lists the records of a store directory, a bounded step at a time. Takes no lock."""

import math
import os
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

from xferkit.store.directory import layout
from xferkit.store.directory.layout import Map

# How many records one step looks at. A smaller store is listed whole in one step.
_SAMPLE = 4096
# Names are listed from this many folders at once, unless they would fill more steps than this.
_FOLDERS_AT_ONCE = 16
_MOST_WAITING = 8
# Processes that a user has seeded alike must still start in different folders.
_random = random.SystemRandom()


class Record(NamedTuple):
    used_at: int
    name: str
    size: int


class Survey:
    """One pass over a store's folders, in random order. Names are hashes, so the records that it
    has seen at any point are a fair sample. It removes the abandoned drafts that it meets."""

    def __init__(self, root: Path, map_calls: Map) -> None:
        self._root = root
        self._map = map_calls
        self._unlisted = layout.record_folders(root)
        _random.shuffle(self._unlisted)
        self._folders = len(self._unlisted)
        self._waiting: list[str] = []  # Names that were listed, and are yet to be looked at.
        self.steps = self._seen = self._bytes = self._squares = 0

    @property
    def done(self) -> bool:
        return not (self._unlisted or self._waiting)

    @property
    def folders_listed(self) -> int:
        return self._folders - len(self._unlisted)

    @property
    def records(self) -> int:
        """How many the store holds, as far as the folders so far can tell."""
        listed = self._seen + len(self._waiting)
        return round(listed * self._folders / self.folders_listed) if listed else 0

    def step(self, *, everything: bool = False) -> list[Record]:
        wanted = sys.maxsize if everything else _SAMPLE
        if len(self._waiting) < wanted:
            self._list_folders(wanted)
        names, self._waiting = self._waiting[:wanted], self._waiting[wanted:]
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
        scale = self.records / self._seen
        return round(self._bytes * scale), round(3 * math.sqrt(self._squares) * scale)

    def _list_folders(self, wanted: int) -> None:
        at_once = 1
        while self._unlisted and len(self._waiting) < wanted:
            folders, self._unlisted = self._unlisted[:at_once], self._unlisted[at_once:]
            for names in self._map(self._list, folders):
                self._waiting += names
            per_folder = (self._seen + len(self._waiting) + 1) / self.folders_listed
            # Removals in one folder take turns, so victims should come from many.
            wanted = max(wanted, int(min(_FOLDERS_AT_ONCE * per_folder, _MOST_WAITING * _SAMPLE)))
            at_once = min(math.ceil((wanted - len(self._waiting)) / per_folder), 16 * at_once)
        # This mixes the folders, and makes any part a fair sample whatever order they list in.
        self._waiting.sort(key=lambda name: name[2:])

    def _list(self, folder: str) -> list[str]:
        names, drafts = layout.list_folder(self._root, folder)
        for draft in drafts:
            found = layout.status(draft)
            if found and time.time() - found.st_mtime > layout.ABANDONED_AFTER:
                layout.attempt(os.unlink, draft)
        return names

    def _look_at(self, name: str) -> Record | None:
        found = layout.status(layout.record_path(self._root, name))
        return found and Record(found.st_mtime_ns, name, found.st_size)
