"""`RecordDirectory`: all of a storage plugin but the reading and writing of files."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xferkit.errors import DeadlineExceeded, Unavailable
from xferkit.store.directory import layout
from xferkit.store.directory.drafts import Drafts
from xferkit.store.directory.layout import Map, attempt, is_full, status
from xferkit.store.directory.ledger import TURN, Ledger
from xferkit.store.directory.room import Room

Fill = Callable[[Sequence[tuple[int, str]]], Sequence[Exception | None]]

_FULL_DISK_RETRIES = 4
# On a network file system a record's time is mostly cached, while changing it is a transaction. So
# one that was used in the last minute is left alone, or in less time if the store is small.
_MAX_SLACK = 60.0
_CAPACITY_PER_SLACK = 100 << 30


class RecordDirectory:
    """A store on any file system, less the reading and writing of files, which is a plugin's.

    Any number of processes may share one. The capacity is exact among the processes of a host, and
    lags by some seconds of writes between hosts.

    On a network file system, where each metadata call is a round trip, pass `spread`: a `map` that
    overlaps its calls.
    """

    def __init__(self, root: Path, capacity: int, *, spread: Map | None = None) -> None:
        self.root = root.absolute()
        self.capacity = capacity
        self._on_network = spread is not None
        self._map: Map = spread or (lambda action, items: list(map(action, items)))
        self._ledger = Ledger(self.root / "ledgers", self._map, self._on_network)
        self._drafts = Drafts(self.root / "drafts", self._ledger)
        self._room = Room(self.root, self._ledger, self._drafts, self._map)
        try:
            self._mount = _mount_of(self.root)
            marked = layout.check_format(self.root)
            # Loads need neither room nor the ledger's lock, and each write tries again.
            error = attempt(self._open)
            if error and not (isinstance(error, DeadlineExceeded) or (marked and is_full(error))):
                raise error
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            raise Unavailable(
                f"cannot write to {self.root} ({error.strerror or error})",
                "Choose a path that this user may write to, or fix its permissions.",
            ) from None

    def path(self, name: str) -> str:
        return layout.record_path(self.root, name)

    def contains(self, names: Sequence[str]) -> list[bool]:
        return self._map(lambda name: status(self.path(name)) is not None, names)

    def write(
        self, names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> list[Exception | None]:
        """Makes room, has the plugin write drafts, and publishes them by rename.

        `fill` gets `(index in names, path)` for each draft. It creates, writes and closes each
        file, and gives None or an exception for each.
        """
        # Of several writes to one name, only the last would be seen.
        latest = {name: index for index, name in enumerate(names)}
        results: dict[int, Exception | None] = {}
        for index in latest.values():
            if sizes[index] > self.capacity:
                problem = f"{sizes[index]} bytes exceed the capacity of {self.capacity}"
                results[index] = OSError(errno.ENOSPC, f"{problem}. Raise the capacity")
        try:
            for batch in self._batches(sorted(latest.values() - results.keys()), sizes):
                results |= self._write_batch(batch, names, sizes, fill)
                for _ in range(_FULL_DISK_RETRIES):
                    batch = [index for index in batch if is_full(results[index])]
                    written = sum(sizes[index] for index in results if not results[index])
                    if not batch or not self._room.free_disk([sizes[i] for i in batch], written):
                        break
                    results |= self._write_batch(batch, names, sizes, fill)
        except DeadlineExceeded as error:
            # Raising would say that the store is down, and its loads must go on.
            results = dict.fromkeys(latest.values(), error) | results
        return [results[latest[name]] for name in names]

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        unique = list(dict.fromkeys(names))
        outcomes: dict[str, object] = {}
        try:
            if (error := attempt(self._reopen_if_removed)) and not is_full(error):
                raise error
            for turn in (unique[at : at + TURN] for at in range(0, len(unique), TURN)):
                with self._ledger.transaction(removing=True) as account:
                    freed = self._map(lambda name: attempt(layout.remove, self.path(name)), turn)
                    account.change(-sum(size for size in freed if isinstance(size, int)))
                outcomes |= zip(turn, freed, strict=True)
        except DeadlineExceeded as error:
            outcomes = dict.fromkeys(unique, error) | outcomes
        return [_error_in(outcomes[name]) for name in names]

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        slack = min(self.capacity / _CAPACITY_PER_SLACK, _MAX_SLACK) * 1e9

        def mark(age: int) -> None:
            path = self.path(names[age])
            with contextlib.suppress(OSError):
                if not (self._on_network and abs(now - os.lstat(path).st_mtime_ns) < slack):
                    os.utime(path, ns=(now - age, now - age), follow_symlinks=False)

        self._map(mark, range(len(names)))

    def take_evicted(self) -> list[str]:
        names = []
        with contextlib.suppress(IndexError):
            while True:
                names.append(self._room.evicted.popleft())
        return names

    def close(self) -> None:
        self._drafts.close()

    def _open(self) -> None:
        marked = layout.check_format(self.root)
        # Records hold what users wrote to a model, so the store is private.
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in ("records", "drafts", "ledgers"):
            (self.root / folder).mkdir(exist_ok=True)
        with self._ledger.transaction(fresh=True) as account:
            self._ledger.inherit(account)
            self._drafts.reap(account, {*self._drafts.writers(), *account.claims})
            self._drafts.create()
        self._drafts.sweep()
        if not marked:
            layout.mark_as_store(self.root, self._drafts.new())

    def _reopen_if_removed(self) -> None:
        if not (self._drafts.exist() and os.path.isdir(self.root / "ledgers")):
            if _mount_of(self.root) != self._mount:
                raise OSError(errno.ENODEV, f"{self._mount} is no longer mounted")
            self._open()

    def _batches(self, indices: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
        """A batch is kept small beside the capacity, so that other writers find room too."""
        batches: list[list[int]] = []
        nbytes = 0
        for index in indices:
            nbytes += sizes[index]
            if not batches or nbytes > self.capacity // 8 or len(batches[-1]) == TURN:
                batches.append([])
                nbytes = sizes[index]
            batches[-1].append(index)
        return batches

    def _write_batch(
        self, batch: Sequence[int], names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> dict[int, Exception | None]:
        drafts = {index: self._drafts.new() for index in batch}
        claim = object()
        outcomes: dict[int, object] = {}

        def publish(index: int) -> int | Exception:
            return errors[index] or attempt(self._publish, drafts[index], names[index])

        try:
            self._reopen_if_removed()
            self._room.claim(claim, sum(sizes[index] for index in batch), self.capacity)
            errors = dict(zip(batch, fill(list(drafts.items())), strict=True))
            with self._ledger.transaction() as account:
                for index, outcome in zip(batch, self._map(publish, batch), strict=True):
                    outcomes[index] = outcome
                    if isinstance(outcome, int):
                        account.change(sizes[index] - outcome)
                        self._room.note_success()
                        del drafts[index]
                self._discard(drafts, claim)
        except BaseException as error:
            self._discard(drafts, claim)
            if not is_full(error):
                raise
            outcomes = dict.fromkeys(batch, error) | outcomes
        return {index: _error_in(outcome) for index, outcome in outcomes.items()}

    def _discard(self, drafts: dict[int, str], claim: object) -> None:
        """The drafts go before the claim that covers them."""
        if claim in self._ledger.claims:
            self._map(lambda draft: attempt(os.unlink, draft), list(drafts.values()))
            del self._ledger.claims[claim]

    def _publish(self, draft: str, name: str) -> int:
        """Gives the size of the record that it replaced."""
        path = self.path(name)
        replaced = status(path)
        if not self._on_network:
            # The kernel's own times are too coarse to keep the order of a save that overflows.
            os.utime(draft, ns=(now := time.time_ns(), now))
        try:
            os.rename(draft, path)
        except FileNotFoundError:
            for folder in (self.root / "records", os.path.dirname(path)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)
            os.rename(draft, path)
        return replaced.st_size if replaced else 0


def _mount_of(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(one for one in (path, *path.parents) if os.path.ismount(one))


def _error_in(outcome: object) -> Exception | None:
    return outcome if isinstance(outcome, Exception) else None
