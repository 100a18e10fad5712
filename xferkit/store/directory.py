"""The directory format: names, atomic publication, capacity and eviction. See docs/formats.md."""

import contextlib
import errno
import heapq
import itertools
import json
import os
import re
import stat
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from xferkit.errors import ConfigError, Unavailable
from xferkit.store.ledger import Account, Ledger, try_lock

VERSION = 1
MARKER = "xferkit-store.json"

_RECORD = re.compile(r"[0-9a-f]{64}\.xfk")
_WRITER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_DRAFT = re.compile(r"[0-9]+\.draft")
# One scan finds this many of the oldest records, and serves as many evictions.
_CANDIDATES = 65536
# A lock cannot show whether a writer on another host lives, so its drafts go by age.
_FOREIGN_DRAFT_AGE = 3600

Fill = Callable[[Sequence[tuple[int, str]]], Sequence[Exception | None]]


class RecordDirectory:
    """A store on any file system, less the reading and writing of files, which is a plugin's.

    Any number of processes may share one. The capacity is exact among the processes of a host, and
    lags by about a second of writes between hosts.
    """

    def __init__(self, root: Path, capacity: int) -> None:
        self.root = root.absolute()
        self.capacity = capacity
        self._records = str(self.root / "records")
        self._ledger = Ledger(self.root / "ledgers")
        self._writer = f"{self._ledger.host}-{uuid.uuid4().hex}"
        self._drafts = self.root / "drafts" / self._writer
        self._serial = itertools.count()
        self._evicted: deque[str] = deque(maxlen=_CANDIDATES)
        # Guarded by the ledger's lock: the oldest records last, and this writer's open batches.
        self._candidates: list[tuple[int, str]] = []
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
        return [_stat(self.path(name)) is not None for name in names]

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
            return [_attempt(self._remove, account, name) for name in names]

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for age, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self.path(name), ns=(now - age, now - age), follow_symlinks=False)

    def take_evicted(self) -> list[str]:
        names = []
        with contextlib.suppress(IndexError):
            while True:
                names.append(self._evicted.popleft())
        return names

    def trim(self, size: int) -> None:
        """Evicts until the store holds at most `size` bytes."""
        with self._account() as account:
            self._recount(account)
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
                for (index, draft), error in zip(drafts, filled, strict=True):
                    error = error or _attempt(self._publish, account, draft, names[index])
                    if error:
                        _attempt(os.unlink, draft)
                    else:
                        account.stored += sizes[index]
                    results[index] = error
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

    def _publish(self, account: Account, draft: str, name: str) -> None:
        path = self.path(name)
        replaced = _stat(path)
        try:
            os.rename(draft, path)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.rename(draft, path)
        account.stored -= replaced.st_size if replaced else 0

    def _remove(self, account: Account, name: str, unless_used_since: int | None = None) -> bool:
        found = _stat(self.path(name))
        if found is None or unless_used_since not in (None, found.st_mtime_ns):
            return False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))
            account.stored -= found.st_size
        return True

    def _evict(self, account: Account, limit: int) -> bool:
        futile = False
        while self._used(account) > limit:
            if not self._candidates:
                if futile:
                    return False
                self._recount(account)
                futile = True
                continue
            used_at, name = self._candidates.pop()
            with contextlib.suppress(PermissionError):
                if self._remove(account, name, unless_used_since=used_at):
                    self._evicted.append(name)
                    futile = False
        return True

    def _recount(self, account: Account) -> None:
        """Also corrects the ledger for records that were removed or added by hand."""
        total = 0

        def ages() -> Iterator[tuple[int, str]]:
            nonlocal total
            for name, found in scan(self.root):
                total += found.st_size
                yield found.st_mtime_ns, name

        self._candidates = heapq.nsmallest(_CANDIDATES, ages())[::-1]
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
    for shard in (f"{number:02x}" for number in range(256)):
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(root / "records" / shard) as entries,
        ):
            for entry in entries:
                ours = _RECORD.fullmatch(entry.name) and entry.name.startswith(shard)
                if ours and (found := _stat(entry.path)):
                    yield entry.name[:64], found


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


def _attempt(action: Callable[..., object], *arguments: object) -> Exception | None:
    try:
        action(*arguments)
    except OSError as error:
        return error
    return None


def _no_room(why: str) -> OSError:
    return OSError(errno.ENOSPC, f"{why}. Raise the capacity")
