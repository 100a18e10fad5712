"""The directory format: names, atomic publication, capacity and eviction. See docs/formats.md."""

import contextlib
import errno
import json
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from xferkit.errors import ConfigError, DeadlineExceeded, Unavailable
from xferkit.store.directory.drafts import Drafts
from xferkit.store.directory.ledger import Account, Ledger
from xferkit.store.directory.survey import Spread, in_turn, status, survey

T = TypeVar("T")

VERSION = 1
MARKER = "xferkit-store.json"

# One survey finds this many of the oldest records, and serves as many evictions.
_CANDIDATES = 65536
# A save waits for the survey, so that of a local store becomes a sample after these seconds.
_PATIENCE = 2.0
# The most records to publish or remove in one turn on the ledger's lock.
_TURN = 256
# Between turns. Other processes poll the lock a little more often.
_PAUSE = 0.003
# How long a write waits for room that other writes in flight have claimed.
_ROOM_WAIT = 5.0
# On a network file system a record's time is mostly cached, while changing it is a transaction. So
# one that was used in the last minute is left alone, or in less time if the store is small.
_MAX_SLACK = 60.0
_CAPACITY_PER_SLACK = 100 << 30
_FULL = (errno.ENOSPC, errno.EDQUOT)

Fill = Callable[[Sequence[tuple[int, str]]], Sequence[Exception | None]]


class RecordDirectory:
    """A store on any file system, less the reading and writing of files, which is a plugin's.

    Any number of processes may share one. The capacity is exact among the processes of a host, and
    lags by some seconds of writes between hosts.

    On a network file system, where each metadata call is a round trip, pass `spread`: a `map` that
    overlaps its calls. Eviction then goes by samples of a large store, and never lists all of it.
    """

    def __init__(self, root: Path, capacity: int, *, spread: Spread | None = None) -> None:
        self.root = root.absolute()
        self.capacity = capacity
        self._remote = spread is not None
        self._spread = spread or in_turn
        self._records = str(self.root / "records")
        self._ledger = Ledger(self.root / "ledgers", self._spread)
        self._drafts = Drafts(self.root / "drafts", self._ledger)
        self._evicted: deque[str] = deque(maxlen=_CANDIDATES)
        self._surveying = threading.Lock()
        # Guarded by the ledger's lock: the oldest records last, and this writer's open batches.
        self._candidates: list[tuple[int, str, int]] = []
        self._claims: dict[object, int] = {}
        try:
            self._mount = _mount_of(self.root)
            self._open()
        except BaseException as error:
            self.close()
            if isinstance(error, DeadlineExceeded) or not isinstance(error, OSError):
                raise
            raise Unavailable(
                f"cannot write to {self.root} ({error.strerror or error})",
                "Choose a path that this user may write to, or fix its permissions.",
            ) from None

    def path(self, name: str) -> str:
        return f"{self._records}/{name[:2]}/{name}.xfk"

    def contains(self, names: Sequence[str]) -> list[bool]:
        return self._spread(lambda name: status(self.path(name)) is not None, names)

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
        self._mend()
        for index, size in enumerate(sizes):
            if size > self.capacity:
                results[index] = _no_room(f"{size} bytes exceed the capacity of {self.capacity}")
                continue
            # A batch is kept small beside the capacity, so that other writers find room too.
            if batch and (claimed + size > self.capacity // 8 or len(batch) == _TURN):
                results |= self._write_batch(batch, names, sizes, fill)
                batch, claimed = [], 0
            batch.append(index)
            claimed += size
        if batch:
            results |= self._write_batch(batch, names, sizes, fill)
        return [results[index] for index in range(len(names))]

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        unique = list(dict.fromkeys(names))
        errors: dict[str, Exception] = {}
        self._mend()
        for at in range(0, len(unique), _TURN):
            turn = unique[at : at + _TURN]
            with self._account() as account:
                freed = self._spread(lambda name: _attempt(self._remove, name), turn)
                account.change(-sum(size for size in freed if isinstance(size, int)))
            errors |= {n: e for n, e in zip(turn, freed, strict=True) if isinstance(e, Exception)}
        return [errors.get(name) for name in names]

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        slack = min(self.capacity / _CAPACITY_PER_SLACK, _MAX_SLACK) * 1e9

        def mark(age: int) -> None:
            path = self.path(names[age])
            with contextlib.suppress(OSError):
                if not (self._remote and abs(now - os.lstat(path).st_mtime_ns) < slack):
                    os.utime(path, ns=(now - age, now - age), follow_symlinks=False)

        self._spread(mark, range(len(names)))

    def take_evicted(self) -> list[str]:
        names = []
        with contextlib.suppress(IndexError):
            while True:
                names.append(self._evicted.popleft())
        return names

    def close(self) -> None:
        self._drafts.close()

    def _open(self) -> None:
        marked = check_format(self.root)
        try:
            # Records hold what users wrote to a model.
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in ("records", "drafts", "ledgers"):
                (self.root / folder).mkdir(exist_ok=True)
            writers = self._drafts.writers()
            with self._account(fresh=True) as account:
                self._ledger.inherit(account)
                self._drafts.bury(account, {*writers, *account.claims})
                self._drafts.create()
                # A host that joins a shared store takes the word of the others.
                account.doubtful &= not (self._remote and self._ledger.has_company)
            self._drafts.sweep(writers)
            if not marked:
                self._mark()
            if account.doubtful:
                self._survey(math.inf)
        except OSError as error:
            # A store on a full disk still serves loads.
            if not marked or error.errno not in _FULL:
                raise

    def _mark(self) -> None:
        with open(draft := self._drafts.new(), "w") as file:
            print(json.dumps({"format": VERSION}), file=file, flush=True)
            # An empty marker after a power cut would lock everyone out.
            os.fsync(file.fileno())
        os.rename(draft, self.root / MARKER)

    def _mend(self) -> None:
        """Someone may have emptied the store by removing it."""
        if not (self._drafts.exist() and os.path.isdir(self.root / "ledgers")):
            if _mount_of(self.root) != self._mount:
                raise OSError(errno.ENODEV, f"{self._mount} is no longer mounted")
            self._open()

    @contextlib.contextmanager
    def _account(self, *, fresh: bool = False) -> Iterator[Account]:
        with self._ledger.transaction(fresh=fresh) as account:
            yield account
            account.claims.pop(self._drafts.writer, None)
            if claimed := sum(self._claims.values()):
                account.claims[self._drafts.writer] = claimed

    def _write_batch(
        self, batch: Sequence[int], names: Sequence[str], sizes: Sequence[int], fill: Fill
    ) -> dict[int, Exception | None]:
        drafts = [(index, self._drafts.new()) for index in batch]
        claim = object()

        def publish(at: int) -> int | Exception:
            index, draft = drafts[at]
            error = filled[at]
            outcome = _attempt(self._publish, draft, names[index]) if error is None else error
            if isinstance(outcome, Exception):
                _attempt(os.unlink, draft)
            return outcome

        try:
            self._claim(claim, sum(sizes[index] for index in batch))
            filled = fill(drafts)
            # Two drafts of one name must go in order.
            distinct = len({names[index] for index in batch}) == len(batch)
            with self._account() as account:
                outcomes = (self._spread if distinct else in_turn)(publish, range(len(batch)))
                for index, outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, int):
                        account.change(sizes[index] - outcome)
                del self._claims[claim]
        except BaseException as error:
            for _, draft in drafts:
                _attempt(os.unlink, draft)
            self._claims.pop(claim, None)
            # A full disk fails these records alone: loads must go on.
            if isinstance(error, OSError) and error.errno in _FULL:
                return dict.fromkeys(batch, error)
            raise
        return {i: None if isinstance(o, int) else o for i, o in zip(batch, outcomes, strict=True)}

    def _claim(self, claim: object, nbytes: int) -> None:
        freed, deadline = 0, math.inf
        while True:
            with self._account() as account:
                # All hosts see an excess at once. If each evicted all of it, little would be left.
                share = 2 * nbytes if self._remote and self._ledger.has_company else math.inf
                crowded = self._used(account) + nbytes > self.capacity
                if crowded and self._drafts.bury(account, list(account.claims)):
                    self._candidates = []
                excess = self._used(account) + nbytes - self.capacity
                if evicted := self._evict(account, min(excess, share - freed)):
                    freed, deadline = freed + evicted, math.inf
                if not account.doubtful and (evicted >= excess or freed >= share):
                    self._claims[claim] = nbytes
                    return
            if account.doubtful or not self._candidates:
                if time.monotonic() > deadline:
                    raise _no_room(f"writes in flight fill the capacity of {self.capacity} bytes")
                deadline = min(deadline, time.monotonic() + _ROOM_WAIT)
                with self._surveying:
                    if account.doubtful:
                        self._survey(math.inf)
                    elif not self._candidates:
                        self._survey(0 if self._remote else _PATIENCE)
            time.sleep(_PAUSE)

    def _used(self, account: Account) -> int:
        claims = account.claims | {self._drafts.writer: sum(self._claims.values())}
        return self._ledger.stored(account) + sum(claims.values())

    def _publish(self, draft: str, name: str) -> int:
        """Gives the size of the record that it replaced."""
        path = self.path(name)
        replaced = status(path)
        if not self._remote:
            # The kernel's own times are too coarse to keep the order of a save that overflows.
            os.utime(draft, ns=(now := time.time_ns(), now))
        try:
            os.rename(draft, path)
        except FileNotFoundError:
            for folder in (self._records, os.path.dirname(path)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)
            os.rename(draft, path)
        return replaced.st_size if replaced else 0

    def _remove(self, name: str, unless_used_since: int | None = None) -> int | None:
        """Gives the bytes that it freed, or None if the record is absent or was used."""
        found = status(self.path(name))
        if found is None or unless_used_since not in (None, found.st_mtime_ns):
            return None
        try:
            os.unlink(self.path(name))
        except FileNotFoundError:
            return None
        return found.st_size

    def _evict(self, account: Account, wanted: float) -> int:
        """One turn at freeing `wanted` bytes. Gives how many it freed."""
        before, tries = account.stored, _TURN
        while tries and self._candidates and (lacking := wanted - (before - account.stored)) > 0:
            victims = []
            while tries and self._candidates and lacking > 0:
                used_at, name, size = self._candidates.pop()
                victims.append((name, used_at))
                tries, lacking = tries - 1, lacking - size
            outcomes = self._spread(lambda victim: _attempt(self._remove, *victim), victims)
            for (name, _), outcome in zip(victims, outcomes, strict=True):
                if isinstance(outcome, int):
                    account.change(-outcome)
                    self._evicted.append(name)
                elif outcome and not isinstance(outcome, PermissionError):
                    raise outcome
        return before - account.stored

    def _survey(self, patience: float, most: int = _CANDIDATES) -> None:
        """Finds what to evict. A whole count also corrects the ledger, for crashes and for records
        that were removed or added by hand."""
        with self._account(fresh=True) as account:
            churn = self._ledger.churn(account)
        self._drafts.sweep(self._drafts.writers())
        found = survey(self.root, self._spread, patience, most)
        with self._account(fresh=found.total is not None) as account:
            self._candidates = found.oldest
            if found.total is not None:
                self._ledger.settle(account, found.total, churn)
                account.doubtful = False


class Maintenance(RecordDirectory):
    """Removals from a store that is in use, in short turns on the lock of this host's servers."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, capacity=0)

    def delete_if(self, name: str, condition: Callable[[], bool]) -> bool:
        with self._account() as account:
            if wanted := condition():
                account.change(-(self._remove(name) or 0))
        return wanted

    def trim(self, size: int) -> None:
        """Corrects the ledger, and evicts until the store holds at most `size` bytes."""
        self._survey(math.inf, sys.maxsize)
        while self._candidates:
            with self._account() as account:
                excess = self._ledger.stored(account) - size
                # A file that was cut to nothing frees nothing, and must go from an empty store too.
                wanted = excess if size else math.inf
                if self._evict(account, wanted) >= wanted:
                    return
            time.sleep(_PAUSE)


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


def _mount_of(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(one for one in (path, *path.parents) if os.path.ismount(one))


def _attempt(action: Callable[..., T], *arguments: object) -> T | Exception:
    try:
        return action(*arguments)
    except OSError as error:
        return error


def _no_room(why: str) -> OSError:
    return OSError(errno.ENOSPC, f"{why}. Raise the capacity")
