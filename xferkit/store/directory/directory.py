"""`RecordDirectory`: all of a storage plugin but the reading and writing of files."""

import contextlib
import errno
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from pathlib import Path

from xferkit.contracts.storage import Entry
from xferkit.errors import ConfigError, DeadlineExceeded, Unavailable
from xferkit.runtime.threads import Threads
from xferkit.store.directory import filesystem, layout
from xferkit.store.directory.access import Access
from xferkit.store.directory.capacity import Capacity
from xferkit.store.directory.drafts import Drafts
from xferkit.store.directory.layout import Map, attempt, is_full, is_gone, status
from xferkit.store.directory.ledger import TURN, Ledger
from xferkit.store.directory.local import FolderDrafts, HostLedger
from xferkit.store.directory.network import SiblingDrafts, WriterLedger
from xferkit.store.directory.room import DiskSpace
from xferkit.store.eviction.history import UseHistory

Fill = Callable[[Sequence[tuple[int, str]]], Sequence[Exception | None]]
Read = Callable[[Sequence[tuple[int, str]]], Sequence[int | Exception | None]]

_PAGE = 1000
_FULL_DISK_RETRIES = 4
_NETWORK_THREADS = 64
# A call that the kernel answers from its cache takes far less than this.
_ROUND_TRIP = 200e-6
# On a network file system a record's time is mostly cached, while changing it is a transaction. So
# one that was used in the last minute is left alone, or in less time if the store is small.
_MAX_SLACK = 60.0
_CAPACITY_PER_SLACK = 100 << 30
# In a small store whose times are whole seconds, one call's records are spread over this long.
_COARSE_SPREAD = 30 * 10**9


class RecordDirectory:
    """A store on any file system, less the reading and writing of files, which is a plugin's.

    Any number of processes may share one. The capacity is exact on a local file system, and is kept
    to within some percent on any other. There `on_network` is true, and metadata calls overlap on
    threads. `spread` is a `map` to overlap them with instead, and implies such a file system.

    The store notes the `capacity` of its writers, and None takes that. `default_capacity` is for a
    store that was never given one. With `read_only` the store must exist, and nothing is ever
    written to it.
    """

    def __init__(
        self,
        root: Path,
        capacity: int | None,
        *,
        spread: Map | None = None,
        read_only: bool = False,
        default_capacity: int = 10 << 30,
    ) -> None:
        self.root = root.absolute()
        self._access = Access(self.root)
        self._read_only = read_only
        self._ttl = math.inf
        self._threads = Threads("directory", _NETWORK_THREADS)
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._threads.close, timeout=1)
        # Lookups have their own, so that they never queue behind a write's housekeeping.
        self._lookup_threads = Threads("directory-lookup", _NETWORK_THREADS)
        self._closing.callback(self._lookup_threads.close, timeout=0.1)
        try:
            self.on_network = spread is not None or not filesystem.is_local(self.root)
            self._capacity = Capacity(
                self.root, self._access, capacity, default_capacity, self.on_network
            )
            self._choose_parts(spread)
            self._mount = filesystem.mount_of(self.root)
            marked = layout.check_format(self.root)
            if read_only and not marked:
                raise Unavailable(
                    f"{self.root} is not a store, and a read-only tier cannot make one",
                    "Correct the path, or start an instance that writes there first.",
                )
            # Loads need neither room nor the ledger's lock, and each write tries again.
            held_up = not read_only and marked and self._ledger.is_held_up()
            error = None if read_only else attempt(self._prepare if held_up else self._open)
            if error and not (isinstance(error, DeadlineExceeded) or (marked and is_full(error))):
                raise error
            self._opened_empty = not layout.record_folders(self.root)
            self._time_step = filesystem.time_step(self.root, self.on_network)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            use = "read" if read_only else "write to"
            raise Unavailable(
                f"cannot {use} {self.root} ({error.strerror or error})",
                f"Choose a path that this user may {use}, or fix its permissions. A store is open "
                "only to its maker and to the group of its directory.",
            ) from None

    @property
    def capacity(self) -> int:
        return self._capacity.nbytes

    @staticmethod
    def exists(root: Path) -> bool:
        """Whether it is a store already, for a command that must neither make nor spoil one."""
        try:
            owner = (root / layout.MARKER).stat().st_uid
        except OSError as error:
            return not is_gone(error)  # Opening it explains any other error.
        if os.geteuid() == 0 and owner != 0:
            raise ConfigError(
                f"{root} belongs to user {owner}, and a file of root's in it could lock out the "
                f"servers. Run this as that user, as with `sudo -u '#{owner}'`."
            )
        return True

    def expire_after(self, seconds: float) -> None:
        self._ttl = seconds

    def path(self, name: str) -> str:
        return layout.record_path(self.root, name)

    def create(self, draft: str) -> int:
        """Makes a draft with the store's permissions, and gives a descriptor to write to."""
        return self._access.create(draft)

    def contains(self, names: Sequence[str]) -> list[bool]:
        found = self._map_lookups(self._has, names)
        if not any(found):
            self._check_mounted()
        return found

    def read(self, names: Sequence[str], read_files: Read) -> list[int | Exception | None]:
        """Has the plugin read the records that have not expired. `read_files` gets
        `(index in names, path)` for each, and gives what `Storage.read` does."""
        files = list(enumerate(map(self.path, names)))
        if self._ttl < math.inf:
            files = list(compress(files, self.contains(names)))
        sizes = dict(zip((index for index, _ in files), read_files(files), strict=True))
        if not any(sizes.values()):
            self._check_mounted()
        return list(map(sizes.get, range(len(names))))

    def pages(self) -> Iterator[list[Entry]]:
        names = layout.each_name(self.root)
        while page := list(islice(names, _PAGE)):
            found = zip(page, self._map(lambda name: status(self.path(name)), page), strict=True)
            yield [(name, one.st_size, one.st_mtime) for name, one in found if one]

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | Exception | None]:
        def read_start(name: str) -> bytes | Exception | None:
            try:
                return layout.read_start(self.path(name), nbytes)[0]
            except OSError as error:
                return None if is_gone(error) else error

        return self._threads.map(read_start, names, if_slower_than=_ROUND_TRIP)

    def write(
        self, names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> list[Exception | None]:
        """Makes room, has the plugin write drafts, and publishes them by rename.

        `fill` gets `(index in names, path)` for each draft. It makes each file with `create`,
        writes and closes it, and gives None or an exception for each.
        """
        self._capacity.follow_note()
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
            with layout.ignoring(is_full):
                self._reopen_if_removed()
            for turn in (unique[at : at + TURN] for at in range(0, len(unique), TURN)):
                with self._ledger.transaction(removing=True) as account:
                    freed = self._map(lambda name: attempt(layout.remove, self.path(name)), turn)
                    account.change(-sum(size for size in freed if isinstance(size, int)))
                outcomes |= zip(turn, freed, strict=True)
        except DeadlineExceeded as error:
            outcomes = dict.fromkeys(unique, error) | outcomes
        return [_error_in(outcomes[name]) for name in names]

    def touch(self, names: Sequence[str]) -> None:
        self._history.refresh()
        self._history.note_used(bytes.fromhex("".join(self._mark(names))))

    def reorder(self, names: Sequence[str]) -> None:
        self._history.refresh()
        self._history.note_reordered(bytes.fromhex("".join(self._mark(names))))

    def take_evicted(self) -> list[str]:
        names = []
        with contextlib.suppress(IndexError):
            while True:
                names.append(self._room.evicted.popleft())
        return names

    def stats(self) -> dict[str, str | int]:
        """The store's use is known only once this object has written to it."""
        facts: dict[str, str | int] = {"path": str(self.root), "capacity_bytes": self.capacity}
        if (used := self._room.used_bytes) is not None:
            facts["used_bytes"] = used
        return facts | {"evictions": self._room.evictions, "opened_empty": int(self._opened_empty)}

    def close(self) -> None:
        self._closing.close()

    def _has(self, name: str) -> bool:
        found = status(self.path(name))
        return found is not None and time.time() - found.st_mtime < self._ttl

    def _mark(self, names: Sequence[str]) -> list[str]:
        """Makes records the newest, and gives those that are present."""
        first, step = time.time_ns(), self._time_step
        slack = min(self.capacity / _CAPACITY_PER_SLACK, _MAX_SLACK, self._ttl / 10) * 1e9
        look_first = self.on_network and slack >= 1e9
        if step == 10**9 and names and not look_first:
            # Times in the past would put these behind what was merely written in the same second.
            first, step = first + _COARSE_SPREAD, min(step, _COARSE_SPREAD // len(names))
        elif look_first:
            step = min(step, int(slack / 2) // max(len(names), 1))

        def mark(position: int) -> bool:
            path, used_at = self.path(names[position]), first - position * step
            with contextlib.suppress(OSError):
                if self._ttl < math.inf and not self._has(names[position]):
                    return False
                if not (look_first and abs(used_at - os.lstat(path).st_mtime_ns) < slack):
                    _set_last_use(path, used_at)
                return True
            return False

        return [] if self._read_only else list(compress(names, self._map(mark, range(len(names)))))

    def _choose_parts(self, spread: Map | None) -> None:
        def overlapping(threads: Threads) -> Map:
            return spread or functools.partial(threads.map, if_slower_than=_ROUND_TRIP)

        self._ledger: Ledger
        self._drafts: Drafts
        if self.on_network:
            self._map = overlapping(self._threads)
            self._map_lookups = overlapping(self._lookup_threads)
            self._ledger = WriterLedger(
                self.root / "ledgers", self._map, self._access, self._capacity
            )
            self._drafts = SiblingDrafts(self.root, self._ledger, self._access)
        else:
            self._map = self._map_lookups = lambda action, items: list(map(action, items))
            self._ledger = HostLedger(self.root / "ledgers", self._map, self._access)
            self._drafts = FolderDrafts(self.root, self._ledger, self._access)
        # Hosts cannot share a mapped file, and one host's uses alone would mislead.
        mappable = not self.on_network and filesystem.overwrites_in_place(self.root)
        self._history = UseHistory(self.root / layout.HISTORY if mappable else None)
        self._room = DiskSpace(self.root, self._ledger, self._drafts, self._map, self._history)
        # Saving the ledger may hang with its mount, and `close` waits only so long for the threads.
        self._closing.callback(self._threads.submit, self._ledger.close)
        self._closing.callback(self._drafts.close)

    def _prepare(self) -> None:
        """The part of opening that takes no lock."""
        marked = layout.check_format(self.root)
        is_new = not (marked or layout.record_folders(self.root))
        self._access.apply(self._map)
        self._capacity.open(is_new_store=is_new)

    def _open(self) -> None:
        self._prepare()
        with self._ledger.transaction(fresh=True) as account:
            self._ledger.inherit(account)
            self._drafts.open(account)
        self._drafts.sweep()
        if not layout.check_format(self.root):
            (draft,) = self._drafts.new(["00"])
            layout.mark_as_store(self.root, draft, self.create(draft))

    def _reopen_if_removed(self) -> None:
        self._drafts.check_not_closed()
        if self._read_only:
            raise OSError(errno.EROFS, f"{self.root} was opened read-only")
        if not (self._drafts.is_open() and os.path.isdir(self.root / "ledgers")):
            if filesystem.mount_of(self.root) != self._mount:
                raise self._unmounted()
            self._open()

    def _check_mounted(self) -> None:
        """Beneath a mount that has gone, every record would seem absent."""
        if not os.path.ismount(self._mount):
            raise self._unmounted()

    def _unmounted(self) -> OSError:
        return OSError(errno.ENODEV, f"{self._mount} is no longer mounted")

    def _batches(self, indices: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
        """A batch is kept small beside the capacity, so that other writers find room too. Rivals
        do not see each other's claims, so all their batches together must be small."""
        rivals = self._ledger.rivals()
        most_bytes = self.capacity // (32 * (rivals + 1) if rivals else 8)
        batches: list[list[int]] = []
        nbytes = 0
        for index in indices:
            nbytes += sizes[index]
            if not batches or nbytes > most_bytes or len(batches[-1]) == TURN:
                batches.append([])
                nbytes = sizes[index]
            batches[-1].append(index)
        return batches

    def _write_batch(
        self, batch: Sequence[int], names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> dict[int, Exception | None]:
        drafts: dict[int, str] = {}
        claim = object()
        outcomes: dict[int, object] = {}

        def publish(index: int) -> int | Exception:
            return errors[index] or attempt(self._publish, drafts[index], names[index])

        try:
            self._reopen_if_removed()
            self._capacity.note_given()
            history = self._history.identity
            self._room.claim(claim, sum(sizes[index] for index in batch), self._capacity)
            if self._history.identity != history:  # An eviction has made the file.
                self._access.correct(self.root / layout.HISTORY, is_new=True)
            drafts.update(zip(batch, self._drafts.new([names[i] for i in batch]), strict=True))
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
            self._drafts.note_failure()
            self._discard(drafts, claim)
            if not is_full(error):
                raise
            outcomes = dict.fromkeys(batch, error) | outcomes
        if any(map(is_gone, outcomes.values())):
            self._drafts.note_failure()
        self._history.note_written(bytes.fromhex("".join(names[index] for index in batch)))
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
        # Once the store is closed, nobody is left to remove a write that lands late.
        self._drafts.check_not_closed()
        if not self.on_network:
            # The kernel's own times are too coarse to keep the order of a save that overflows.
            os.utime(draft, ns=(now := time.time_ns(), now))
        try:
            os.rename(draft, path)
        except FileNotFoundError:
            for folder in (self.root / "records", os.path.dirname(path)):
                self._access.make_folder(folder)
            os.rename(draft, path)
        return replaced.st_size if replaced else 0


def _set_last_use(path: str, used_at: int) -> None:
    try:
        os.utime(path, ns=(used_at, used_at), follow_symlinks=False)
    except PermissionError:
        # Only a file's owner may choose its time. Its group may set it to the present.
        os.utime(path, follow_symlinks=False)


def _error_in(outcome: object) -> Exception | None:
    return outcome if isinstance(outcome, Exception) else None
