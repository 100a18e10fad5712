"""The directory format: names, atomic publication, capacity and eviction. See docs/formats.md."""

import contextlib
import errno
import heapq
import itertools
import json
import math
import os
import random
import re
import stat
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from xferkit.errors import ConfigError, Unavailable
from xferkit.store.ledger import Account, Ledger, try_lock

T = TypeVar("T")

VERSION = 1
MARKER = "xferkit-store.json"

_SHARDS = [f"{number:02x}" for number in range(256)]
_RECORD = re.compile(r"[0-9a-f]{64}\.xfk")
_WRITER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_DRAFT = re.compile(r"[0-9]+\.draft")
# One scan finds this many of the oldest records, and serves as many evictions.
_CANDIDATES = 65536
# On a network file system a scan stops after this many records, and yields their oldest eighth.
_SAMPLE = 4096
# A lock cannot show whether a writer on another host lives, so its drafts go by age.
_FOREIGN_DRAFT_AGE = 3600

Fill = Callable[[Sequence[tuple[int, str]]], Sequence[Exception | None]]
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


class RecordDirectory:
    """A store on any file system, less the reading and writing of files, which is a plugin's.

    Any number of processes may share one. The capacity is exact among the processes of a host, and
    lags by some seconds of writes between hosts.

    On a network file system, where each metadata call is a round trip, pass `spread`: a `map` that
    overlaps its calls. Eviction then goes by samples of a large store, and never scans all of it.
    """

    def __init__(self, root: Path, capacity: int, *, spread: Spread | None = None) -> None:
        self.root = root.absolute()
        self.capacity = capacity
        self._remote = spread is not None
        self._spread = spread or _in_turn
        self._records = str(self.root / "records")
        self._ledger = Ledger(self.root / "ledgers")
        self._writer = f"{self._ledger.host}-{uuid.uuid4().hex}"
        self._drafts = self.root / "drafts" / self._writer
        self._serial = itertools.count()
        self._evicted: deque[str] = deque(maxlen=_CANDIDATES)
        # Guarded by the ledger's lock: the oldest records last, and this writer's open batches.
        self._candidates: list[tuple[int, str, int]] = []
        self._claims: dict[int, int] = {}
        self._closing = threading.Lock()
        self._alive: int | None = None
        try:
            self._open()
        except OSError as error:
            self.close()
            raise Unavailable(
                f"cannot write to {self.root} ({error.strerror or error})",
                "Choose a path that this user may write to, or fix its permissions.",
            ) from None

    def path(self, name: str) -> str:
        return f"{self._records}/{name[:2]}/{name}.xfk"

    def contains(self, names: Sequence[str]) -> list[bool]:
        return self._spread(lambda name: _stat(self.path(name)) is not None, names)

    def write(
        self, names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> list[Exception | None]:
        """Makes room, has the plugin write drafts, and publishes them by rename.

        `fill` gets `(index in names, path)` for each draft. It creates, writes and closes each
        file, and gives None or an exception for each.
        """
        results: dict[int, Exception | None] = {}
        batch: list[int] = []
        claimed = 0
        for index, size in enumerate(sizes):
            if size > self.capacity:
                results[index] = _no_room(f"{size} bytes exceed the capacity of {self.capacity}")
                continue
            # A batch is kept small beside the capacity, so that other writers find room too.
            if batch and claimed + size > self.capacity // 8:
                results |= self._write_batch(batch, names, sizes, fill)
                batch, claimed = [], 0
            batch.append(index)
            claimed += size
        if batch:
            results |= self._write_batch(batch, names, sizes, fill)
        return [results[index] for index in range(len(names))]

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        with self._account() as account:
            unique = list(dict.fromkeys(names))
            freed = self._spread(lambda name: _attempt(self._remove, name), unique)
            account.stored -= sum(size for size in freed if isinstance(size, int))
        errors = {n: e for n, e in zip(unique, freed, strict=True) if isinstance(e, Exception)}
        return [errors.get(name) for name in names]

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()

        def mark(age: int) -> None:
            with contextlib.suppress(OSError):
                os.utime(self.path(names[age]), ns=(now - age, now - age), follow_symlinks=False)

        self._spread(mark, range(len(names)))

    def take_evicted(self) -> list[str]:
        names = []
        with contextlib.suppress(IndexError):
            while True:
                names.append(self._evicted.popleft())
        return names

    def trim(self, size: int) -> None:
        """Evicts until the store holds at most `size` bytes."""
        with self._account() as account:
            self._recount(account, whole=True)
            self._evict(account, size)

    def close(self) -> None:
        with self._closing:
            if self._alive is not None:
                _clear(self._drafts, older_than=0)
                os.close(self._alive)
                self._alive = None

    def _open(self) -> None:
        marked = check_format(self.root)
        # Records hold what users wrote to a model.
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in ("records", "drafts", "ledgers"):
            (self.root / folder).mkdir(exist_ok=True)
        with self._account() as account:
            self._bury_dead_writers(account)
            self._drafts.mkdir()
            # The kernel drops this lock when the process dies, however it dies.
            self._alive = os.open(self._drafts, os.O_RDONLY)
            try_lock(self._alive)
        if not marked:
            draft = self._draft()
            Path(draft).write_text(json.dumps({"format": VERSION}) + "\n")
            os.rename(draft, self.root / MARKER)

    @contextlib.contextmanager
    def _account(self) -> Iterator[Account]:
        with self._ledger.transaction() as account:
            if account.doubtful:
                self._recount(account)
            yield account
            account.claims.pop(self._writer, None)
            if self._claims:
                account.claims[self._writer] = sum(self._claims.values())

    def _draft(self) -> str:
        return f"{self._drafts}/{next(self._serial)}.draft"

    def _write_batch(
        self, batch: Sequence[int], names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> dict[int, Exception | None]:
        drafts = [(index, self._draft()) for index in batch]
        claim = next(self._serial)
        results: dict[int, Exception | None] = {}
        try:
            self._claim(claim, sum(sizes[index] for index in batch))
            filled = fill(drafts)
            with self._account() as account:

                def publish(at: int) -> int | Exception:
                    index, draft = drafts[at]
                    outcome = filled[at] or _attempt(self._publish, draft, names[index])
                    if isinstance(outcome, Exception):
                        _attempt(os.unlink, draft)
                    return outcome

                # Two drafts of one name must go in order.
                distinct = len({names[index] for index in batch}) == len(batch)
                outcomes = (self._spread if distinct else _in_turn)(publish, range(len(batch)))
                for index, outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, Exception):
                        results[index] = outcome
                    else:
                        results[index] = None
                        account.stored += sizes[index] - outcome
                del self._claims[claim]
        except BaseException as error:
            for _, draft in drafts:
                _attempt(os.unlink, draft)
            self._claims.pop(claim, None)
            # A full disk fails these records alone: loads must go on.
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            assert isinstance(error, OSError)
            return {index: results.get(index, error) for index in batch}
        return results

    def _claim(self, claim: int, nbytes: int) -> None:
        # Only other batches in flight can be in the way, and they end soon.
        deadline = time.monotonic() + 2
        while True:
            with self._account() as account:
                if self._used(account) + nbytes > self.capacity:
                    self._bury_dead_writers(account, only=list(account.claims))
                if self._evict(account, self.capacity - nbytes):
                    self._claims[claim] = nbytes
                    return
            if time.monotonic() > deadline:
                raise _no_room(f"writes in flight fill the capacity of {self.capacity} bytes")
            time.sleep(0.002)

    def _used(self, account: Account) -> int:
        claims = account.claims | {self._writer: sum(self._claims.values())}
        return account.stored + sum(claims.values()) + self._ledger.other_hosts()

    def _publish(self, draft: str, name: str) -> int:
        """Gives the size of the record that it replaced."""
        path = self.path(name)
        replaced = _stat(path)
        try:
            os.rename(draft, path)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(draft, path)
        return replaced.st_size if replaced else 0

    def _remove(self, name: str, unless_used_since: int | None = None) -> int | None:
        """Gives the bytes that it freed, or None if the record is absent or was used."""
        found = _stat(self.path(name))
        if found is None or unless_used_since not in (None, found.st_mtime_ns):
            return None
        try:
            os.unlink(self.path(name))
        except FileNotFoundError:
            return 0
        return found.st_size

    def _evict(self, account: Account, limit: int) -> bool:
        futile = False
        while (excess := self._used(account) - limit) > 0:
            if not self._candidates:
                if futile:
                    return False
                self._recount(account)
                futile = True
                continue
            victims = []
            while self._candidates and excess > 0:
                used_at, name, size = self._candidates.pop()
                victims.append((name, used_at))
                excess -= size
            freed = self._spread(lambda victim: _attempt(self._remove, *victim), victims)
            for (name, _), outcome in zip(victims, freed, strict=True):
                if isinstance(outcome, int):
                    account.stored -= outcome
                    self._evicted.append(name)
                    futile = False
                elif outcome and not isinstance(outcome, PermissionError):
                    raise outcome
        return True

    def _recount(self, account: Account, *, whole: bool = False) -> None:
        """Also corrects the ledger for records that were removed or added by hand."""
        # Names are hashes, so every shard is a fair sample of the store.
        shards = random.SystemRandom().sample(_SHARDS, len(_SHARDS))
        enough = _SAMPLE if self._remote and not whole else math.inf
        total = count = 0

        def ages() -> Iterator[tuple[int, str, int]]:
            nonlocal total, count
            while shards and count < enough:
                for name, found in _scan_shard(self.root, shards.pop(), self._spread):
                    total, count = total + found.st_size, count + 1
                    yield found.st_mtime_ns, name, found.st_size

        oldest = heapq.nsmallest(_CANDIDATES, ages())
        self._candidates = oldest[: count // 8 if shards else None][::-1]
        if shards:
            # The ledger is off by a batch at most for each crash. `trim` makes it exact again.
            account.doubtful = False
        else:
            self._ledger.settle(account, total)

    def _bury_dead_writers(self, account: Account, only: Sequence[str] | None = None) -> None:
        writers = {*os.listdir(self._drafts.parent), *account.claims} if only is None else only
        for writer in writers:
            folder = self._drafts.parent / writer
            if writer == self._writer or not _WRITER.fullmatch(writer):
                continue
            if not writer.startswith(self._ledger.host):
                _clear(folder, older_than=_FOREIGN_DRAFT_AGE)
            elif not _is_locked(folder):
                _clear(folder, older_than=0)
                account.claims.pop(writer, None)


def check_format(root: Path) -> bool:
    """Whether `root` is a store already. Raises, and changes nothing, if it is not ours to open."""
    try:
        with open(root / MARKER, "rb") as file:
            version = json.loads(file.read(4096))["format"]
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if type(version) is not int:
        raise ConfigError(f"{root / MARKER} is damaged. Restore it, or choose another path.")
    if version != VERSION:
        raise ConfigError(
            f"{root} has store format {version}, and this xferkit reads format {VERSION}. "
            "Upgrade xferkit, or choose another path. The directory was not changed."
        )
    return True


def scan(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every record's name and status. Anything else in the directory is not ours."""
    for shard in _SHARDS:
        yield from _scan_shard(root, shard, _in_turn)


def _scan_shard(root: Path, shard: str, spread: Spread) -> list[tuple[str, os.stat_result]]:
    folder = f"{root}/records/{shard}"
    try:
        files = [one for one in os.listdir(folder) if _RECORD.fullmatch(one) and one[:2] == shard]
    except (FileNotFoundError, NotADirectoryError):
        return []
    statuses = spread(lambda file: _stat(f"{folder}/{file}"), files)
    return [(file[:64], found) for file, found in zip(files, statuses, strict=True) if found]


def _in_turn(action: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [action(item) for item in items]


def _stat(path: str) -> os.stat_result | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def _is_locked(folder: Path) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        return isinstance(error, PermissionError)
    try:
        return not try_lock(fd)
    finally:
        os.close(fd)


def _clear(folder: Path, older_than: float) -> None:
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            stale = not older_than or time.time() - path.lstat().st_mtime > older_than
            if _DRAFT.fullmatch(path.name) and stale:
                path.unlink()
        # An idle writer on another host still needs its folder.
        if not older_than:
            folder.rmdir()


def _attempt(action: Callable[..., T], *arguments: object) -> T | Exception:
    try:
        return action(*arguments)
    except OSError as error:
        return error


def _no_room(why: str) -> OSError:
    return OSError(errno.ENOSPC, f"{why}. Raise the capacity")
