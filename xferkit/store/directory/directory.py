"""The directory format: names, atomic publication, capacity and eviction. See docs/formats.md."""

import contextlib
import errno
import json
import logging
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
from xferkit.store.directory.survey import Record, Spread, Survey, in_turn, status

T = TypeVar("T")
log = logging.getLogger("xferkit")

VERSION = 1
MARKER = "xferkit-store.json"

# The most records that are remembered as candidates for eviction.
_CANDIDATES = 65536
# In a store that is listed in steps, this many records are looked at for each that is evicted.
_LISTED_PER_VICTIM = 8
# The most records to publish or remove in one turn on the ledger's lock.
_TURN = 256
# Between turns. Other processes poll the lock a little more often.
_PAUSE = 0.003
# In a store that is over its capacity, a batch evicts twice its own size or this many records.
_CATCH_UP = 256
# How long a batch goes on evicting, or waits for room that other writes in flight have claimed.
_ROOM_WAIT = 2.0
_FULL_DISK_RETRIES = 4
# Evicting may not help on a full disk, so it stops after these bytes until a write succeeds.
_MOST_IN_VAIN = 1 << 30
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
        self._survey: Survey | None = None
        self._churn_before_survey = 0
        # Guarded by the ledger's lock: the oldest records last, how many of them may go before
        # more are listed, and this writer's open batches.
        self._candidates: list[Record] = []
        self._may_evict = 0
        self._claims: dict[object, int] = {}
        self._may_evict_in_vain: int | None = None
        self._warned_of_full_disk = False
        try:
            self._mount = _mount_of(self.root)
            marked = check_format(self.root)
            try:
                self._open()
            except OSError as error:
                # Loads need neither room nor the ledger's lock, and each write tries again.
                if not (isinstance(error, DeadlineExceeded) or (marked and _is_full(error))):
                    raise
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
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
        batches: list[list[int]] = []
        claimed = 0
        # Of several writes to one name, only the last would be seen.
        latest = {name: index for index, name in enumerate(names)}
        for index in sorted(latest.values()):
            if (size := sizes[index]) > self.capacity:
                results[index] = _no_room(f"{size} bytes exceed the capacity of {self.capacity}")
                continue
            # A batch is kept small beside the capacity, so that other writers find room too.
            if not batches or claimed + size > self.capacity // 8 or len(batches[-1]) == _TURN:
                batches.append([])
                claimed = 0
            batches[-1].append(index)
            claimed += size
        try:
            for batch in batches:
                results |= self._write_batch(batch, names, sizes, fill)
                for _ in range(_FULL_DISK_RETRIES):
                    written = sum(sizes[index] for index in results if not results[index])
                    batch = [index for index in batch if _is_full(results[index])]
                    if not batch or not self._free_disk([sizes[i] for i in batch], written):
                        break
                    results |= self._write_batch(batch, names, sizes, fill)
        except DeadlineExceeded as error:
            # Raising would say that the store is down, and its loads must go on.
            results = dict.fromkeys(latest.values(), error) | results
        return [results[latest[name]] for name in names]

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        unique = list(dict.fromkeys(names))
        outcomes: dict[str, int | Exception | None] = {}
        try:
            if (error := _attempt(self._mend)) and not _is_full(error):
                raise error
            for at in range(0, len(unique), _TURN):
                turn = unique[at : at + _TURN]
                with self._account_if_any() as account:
                    freed = self._spread(lambda name: _attempt(self._remove, name), turn)
                    account.change(-sum(size for size in freed if isinstance(size, int)))
                outcomes |= zip(turn, freed, strict=True)
        except DeadlineExceeded as error:
            outcomes = dict.fromkeys(unique, error) | outcomes
        return [o if isinstance(o := outcomes[name], Exception) else None for name in names]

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
        # Records hold what users wrote to a model.
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in ("records", "drafts", "ledgers"):
            (self.root / folder).mkdir(exist_ok=True)
        writers = self._drafts.writers()
        with self._account(fresh=True) as account:
            self._ledger.inherit(account)
            self._drafts.bury(account, {*writers, *account.claims})
            self._drafts.create()
        self._drafts.sweep(writers)
        if not marked:
            self._mark()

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

    @contextlib.contextmanager
    def _account_if_any(self, *, fresh: bool = False) -> Iterator[Account]:
        """For removals, which must work on a disk that is too full for a new ledger. What they
        free is then not booked, which errs on the safe side."""
        try:
            with contextlib.ExitStack() as stack:
                account = _attempt(stack.enter_context, self._account(fresh=fresh))
                if isinstance(account, Exception) and not _is_full(account):
                    raise account
                yield Account() if isinstance(account, Exception) else account
        except OSError as error:
            if not _is_full(error):
                raise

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
            self._mend()
            self._claim(claim, sum(sizes[index] for index in batch))
            filled = fill(drafts)
            with self._account() as account:
                outcomes = self._spread(publish, range(len(batch)))
                for index, outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, int):
                        account.change(sizes[index] - outcome)
                        self._may_evict_in_vain = None
                del self._claims[claim]
        except BaseException as error:
            for _, draft in drafts:
                _attempt(os.unlink, draft)
            self._claims.pop(claim, None)
            # A full disk fails these records alone: loads must go on.
            if isinstance(error, OSError) and _is_full(error):
                return dict.fromkeys(batch, error)
            raise
        return {i: None if isinstance(o, int) else o for i, o in zip(batch, outcomes, strict=True)}

    def _claim(self, claim: object, nbytes: int) -> None:
        freed: list[Record] = []
        deadline = math.inf
        while True:
            with self._account() as account:
                # All hosts see an excess at once. If each evicted all of it, little would be left.
                shared = self._remote and self._ledger.has_company
                crowded = self._used(account) + nbytes > self.capacity
                if crowded and self._drafts.bury(account, list(account.claims)):
                    self._may_evict = 0
                if not account.doubtful:
                    excess = self._used(account) + nbytes - self.capacity
                    share = 2 * nbytes - _size(freed)
                    freed += self._evict(account, min(excess, share) if shared else excess)
                    over = self._used(account) - self.capacity
                    did_its_part = shared or (over > 0 and len(freed) >= _CATCH_UP)
                    if over + nbytes <= 0 or (did_its_part and _size(freed) >= 2 * nbytes):
                        self._claims[claim] = nbytes
                        return
            if time.monotonic() > deadline:
                raise DeadlineExceeded(
                    f"found no room within {_ROOM_WAIT:g} s: writes in flight fill the capacity of "
                    f"{self.capacity} bytes, or evicting is slow. Raise the capacity."
                )
            self._find_candidates(recount=account.doubtful)
            deadline = min(deadline, time.monotonic() + _ROOM_WAIT)
            time.sleep(_PAUSE)

    def _free_disk(self, refused: Sequence[int], just_written: int) -> bool:
        """Evicts for records of these sizes, which the file system had no room for. It may lack
        blocks or inodes, so both bytes and records count. Says whether anything was evicted."""
        if not self._warned_of_full_disk:
            self._warned_of_full_disk = True
            log.warning(
                "%s: the file system or a quota is full before the store has reached its capacity "
                "of %d bytes. Old records are evicted as needed. Lower the capacity.",
                *(self.root, self.capacity),
            )
        freed: list[Record] = []
        deadline = time.monotonic() + _ROOM_WAIT
        while time.monotonic() < deadline:
            self._find_candidates()
            with self._account_if_any() as account:
                if self._may_evict_in_vain is None:
                    listed = self._survey.size()[0] if self._survey else 0
                    before = max(self._ledger.stored(account), listed) - just_written
                    self._may_evict_in_vain = min(before // 2, _MOST_IN_VAIN)
                limit = self._may_evict_in_vain
                wanted, count = 2 * sum(refused) - _size(freed), len(refused) + 1 - len(freed)
                evicted = self._evict(account, wanted, count, limit)
                self._may_evict_in_vain = limit - _size(evicted)
            freed += evicted
            # Unless the candidates ran out, enough was evicted, or all that may be.
            ran_out = not (self._candidates and self._may_evict) and limit > _size(evicted)
            if len(evicted) < _TURN and not ran_out:
                break
        if not self._remote:
            for record in freed:
                _attempt(os.rmdir, os.path.dirname(self.path(record.name)))
        return bool(freed)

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

    def _evict(
        self, account: Account, nbytes: float, count: int = 0, limit: float = math.inf
    ) -> list[Record]:
        """One turn at evicting `nbytes` and `count` records, but no more than `limit` bytes."""
        evicted: list[Record] = []
        tries = _TURN
        while True:
            victims: list[Record] = []
            chosen = _size(evicted)
            while (
                self._candidates
                and len(victims) < min(tries, self._may_evict)
                and (chosen < nbytes or len(evicted) + len(victims) < count)
                and chosen + self._candidates[-1].size <= limit
            ):
                victims.append(self._candidates.pop())
                chosen += victims[-1].size
            if not victims:
                return evicted
            tries -= len(victims)
            outcomes = self._spread(lambda v: _attempt(self._remove, v.name, v.used_at), victims)
            for victim, outcome in zip(victims, outcomes, strict=True):
                if isinstance(outcome, int):
                    account.change(-outcome)
                    evicted.append(victim)
                    self._evicted.append(victim.name)
                    self._may_evict -= 1
                elif outcome and not isinstance(outcome, PermissionError):
                    raise outcome

    def _find_candidates(self, *, recount: bool = False, most: int = _CANDIDATES) -> None:
        """Takes one step of the survey if that is due. A survey that is done also corrects the
        ledger, for crashes and for records that were removed or added by hand."""
        with self._surveying:
            if self._candidates and self._may_evict and not recount:
                return
            if recount or not self._survey or self._survey.done:
                with self._account_if_any(fresh=True) as account:
                    self._churn_before_survey = self._ledger.churn(account)
                self._drafts.sweep(self._drafts.writers())
                self._survey = Survey(self.root, self._spread)
            survey = self._survey
            found = survey.step()
            whole = survey.done and survey.steps == 1
            with self._account_if_any(fresh=survey.done) as account:
                known = {} if whole else {record.name: record for record in self._candidates}
                known.update((record.name, record) for record in found)
                self._candidates = sorted(known.values(), reverse=True)[-most:]
                self._may_evict = len(found) // (1 if whole else _LISTED_PER_VICTIM)
                if survey.done or account.doubtful:
                    self._ledger.settle(account, *survey.size(), self._churn_before_survey)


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
        self._find_candidates(recount=True, most=sys.maxsize)
        while self._survey and not self._survey.done:
            self._may_evict = 0
            self._find_candidates(most=sys.maxsize)
        self._may_evict = sys.maxsize
        while self._candidates:
            with self._account_if_any() as account:
                excess = self._ledger.stored(account) - size
                # A file that was cut to nothing frees nothing, and must go from an empty store too.
                wanted = excess if size else math.inf
                if _size(self._evict(account, wanted)) >= wanted:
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


def _size(records: Sequence[Record]) -> int:
    return sum(record.size for record in records)


def _is_full(error: object) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL


def _no_room(why: str) -> OSError:
    return OSError(errno.ENOSPC, f"{why}. Raise the capacity")
