"""The ledger and the drafts of a store on a local file system, where `flock` can be trusted.

Bytes are claimed before they are written, and given back only after they are gone. So a crash can
leave the total too high, until the next count of the records, but never too low.
"""

import contextlib
import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xferkit.errors import DeadlineExceeded
from xferkit.runtime.backoff import backoff
from xferkit.store.directory.access import Access
from xferkit.store.directory.drafts import WRITER, Drafts, clear
from xferkit.store.directory.layout import Map, attempt, closing_fd, ignoring, is_full, listing
from xferkit.store.directory.ledger import MAX_BYTES, Account, Ledger, decode
from xferkit.store.directory.survey import Survey

_LOCK_TIMEOUT = 5.0
# Once a wait has run out, the holder is taken to be frozen, and saves do not queue up behind it.
_LOCK_TIMEOUT_WHILE_FROZEN = 0.05
_LOCK_TIMEOUT_AT_OPENING = 0.2


class HostLedger(Ledger):
    """All processes of one running kernel share it. A transaction locks out all the others."""

    def __init__(self, folder: Path, map_calls: Map, access: Access) -> None:
        super().__init__(folder, _host_id(), map_calls, access)
        self.writer = f"{self.owner}-{uuid.uuid4().hex}"
        # The file lock would do, but it is polled, and this one wakes the next thread at once.
        self._thread_lock = threading.Lock()
        self._inherited = 0
        self._frozen = False

    @contextlib.contextmanager
    def transaction(self, *, fresh: bool = False, removing: bool = False) -> Iterator[Account]:
        self._read_others(fresh)
        with contextlib.ExitStack() as stack:
            fd = attempt(stack.enter_context, self._locked())
            if isinstance(fd, OSError):
                if not (removing and is_full(fd)):
                    raise fd
                yield Account()
                return
            before = os.pread(fd, MAX_BYTES, 0)
            account = decode(before) or Account()
            if account.inherited != self._inherited:
                self._read_others(fresh=True)
                self._inherited = account.inherited
            account.claims.pop(self.writer, None)
            try:
                yield account
            finally:
                if claimed := sum(self.claims.values()):
                    account.claims[self.writer] = claimed
                after = account.encode(len(before))
                if after != before:
                    with ignoring(lambda error: removing and is_full(error)):
                        os.pwrite(fd, after, 0)

    def used(self, account: Account) -> int:
        return super().used(account) + sum(account.claims.values())

    def is_held_up(self) -> bool:
        with contextlib.suppress(OSError), open(self._path(self.owner), "rb+") as file:
            if not any(_try_lock(file.fileno()) for _ in backoff(_LOCK_TIMEOUT_AT_OPENING)):
                return True
            fcntl.flock(file, fcntl.LOCK_UN)
        return False

    def needs_count(self, account: Account) -> bool:
        return account.doubtful

    def settle(self, account: Account, survey: Survey, churn_before: int) -> None:
        if survey.done or account.doubtful:
            counted, margin = survey.size()
            doubt = margin + max(self.churn(account) - churn_before, 0)
            if abs(error := self.stored(account) - counted) > doubt:
                account.stored += doubt - error
            account.doubtful = False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        path = self._path(self.owner)
        timeout = _LOCK_TIMEOUT_WHILE_FROZEN if self._frozen else _LOCK_TIMEOUT
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            if locked := self._thread_lock.acquire(timeout=timeout):
                stack.callback(self._thread_lock.release)
                fd = stack.enter_context(closing_fd(self._access.create(path, os.O_RDWR)))
                locked = any(_try_lock(fd) for _ in backoff(deadline - time.monotonic()))
            self._frozen = not locked
            if not locked:
                raise DeadlineExceeded(
                    f"{path} has been locked for {_LOCK_TIMEOUT:g} s. If a process that uses this "
                    "store is frozen, resume or end it."
                )
            # Closing alone would leave the lock with a child that was forked meanwhile.
            stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)
            yield fd


class FolderDrafts(Drafts):
    """Each writer has a folder, and holds a lock on it for as long as it lives."""

    def __init__(self, root: Path, ledger: HostLedger, access: Access) -> None:
        super().__init__(root, ledger, access)
        self._folder = root / "drafts" / ledger.writer
        self._lock = threading.Lock()  # Guards the descriptor below, and closing.
        self._alive: int | None = None

    def open(self, account: Account) -> None:
        """The transaction keeps another process from reaping the folder before it is locked."""
        self._reap(account, {*listing(self._folder.parent, WRITER), *account.claims})
        with self._lock:
            self.check_not_closed()
            if not self.is_open():
                self._unlock()
                self._access.make_folder(self._folder)
                # The kernel drops this lock when the process dies, however it dies.
                self._alive = os.open(self._folder, os.O_RDONLY)
                _try_lock(self._alive)

    def is_open(self) -> bool:
        return self._folder.is_dir()

    def new(self, names: Sequence[str]) -> list[str]:
        return [f"{self._folder}/{next(self._serial)}.draft" for _ in names]

    def note_full_disk(self, evicted: Sequence[str]) -> None:
        for name in evicted:  # An empty folder takes an inode too.
            attempt(os.rmdir, self._root / "records" / name[:2])

    def reap(self, account: Account) -> bool:
        return self._reap(account, list(account.claims))

    def close(self) -> None:
        with self._lock:
            super().close()
            if self._alive is not None:
                clear(self._folder)
            self._unlock()

    def _reap(self, account: Account, writers: Iterable[str]) -> bool:
        before = account.stored
        for writer in filter(WRITER.fullmatch, writers):
            folder = self._folder.with_name(writer)
            if writer.startswith(self._ledger.owner) and not _is_locked(folder):
                clear(folder)
                account.change(account.claims.pop(writer, 0))
        return account.stored > before

    def _unlock(self) -> None:
        fd, self._alive = self._alive, None
        if fd is not None:
            os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(folder: Path) -> bool:
    fd = attempt(os.open, folder, os.O_RDONLY | os.O_DIRECTORY)
    if isinstance(fd, OSError):
        return not isinstance(fd, FileNotFoundError | NotADirectoryError)
    with closing_fd(fd):
        return not _try_lock(fd)


def _host_id() -> str:
    try:
        return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).hex
    except (OSError, ValueError):
        return uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname()).hex
