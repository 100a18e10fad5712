"""How many bytes a store directory holds, agreed among all the processes that use it.

Each running kernel has a ledger file of its own, because file locks do not reach across hosts on
every file system. A ledger holds that kernel's net contribution, and the total is their sum.

Bytes are claimed before they are written, and given back only after they are gone. So a crash can
leave the total too high, until the next count of the records, but never too low.
"""

import contextlib
import fcntl
import math
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from xferkit.errors import DeadlineExceeded
from xferkit.runtime.backoff import backoff
from xferkit.store.directory.layout import Map, attempt, is_full

# The most records to publish or remove in one turn on the lock, and the pause between two turns.
# Other processes poll the lock a little more often than that.
TURN = 256
PAUSE = 0.003

_LOCK_TIMEOUT = 5.0
# Once a wait has run out, the holder is taken to be frozen, and saves do not queue up behind it.
_LOCK_TIMEOUT_WHILE_FROZEN = 0.05
_OTHER_HOSTS_TTL = 1.0
# Every host reads the ledger of every other, so among many hosts each reads less often.
_TTL_PER_HOST = 0.1
_RETIRED_AFTER = 7 * 86400
_MAX_BYTES = 1 << 20
_NAME = re.compile(r"[0-9a-f]{32}\.ledger")


class Account(msgspec.Struct):
    # Published bytes. It is negative on a host that evicted more than it wrote.
    stored: int = 0
    # All bytes ever published or removed. It bounds the error of a count that took no lock.
    churn: int = 0
    # Bytes that each writer on this host may have in drafts.
    claims: dict[str, int] = {}
    # How many ledgers of long-gone kernels were folded into this one.
    inherited: int = 0
    # A new or damaged ledger is doubtful until the records have been counted.
    doubtful: bool = True

    def change(self, nbytes: int) -> None:
        self.stored += nbytes
        self.churn += abs(nbytes)


class _Other(NamedTuple):
    stored: int
    churn: int
    written_at: float


class Ledger:
    def __init__(self, folder: Path, map_calls: Map, on_network: bool) -> None:
        self.host = _host_id()
        self.writer = f"{self.host}-{uuid.uuid4().hex}"
        # The bytes of each batch that this writer has in drafts. A transaction books their sum.
        self.claims: dict[object, int] = {}
        self._folder = folder
        self._map = map_calls
        self._on_network = on_network
        # The file lock would do, but it is polled, and this one wakes the next thread at once.
        self._thread_lock = threading.Lock()
        self._reading = threading.Lock()  # Guards changes to the two below.
        self._others: dict[str, _Other] = {}
        self._good_until = 0.0
        self._inherited = 0
        self._frozen = False

    @property
    def has_company(self) -> bool:
        return self._on_network and bool(self._others)

    @contextlib.contextmanager
    def transaction(self, *, fresh: bool = False, removing: bool = False) -> Iterator[Account]:
        """This host's account, locked against all its threads and processes. Unless `fresh`, other
        hosts are seen as of a second ago, or ten among 100 hosts.

        `removing` must work on a disk that is too full for a new ledger. What it frees is then not
        booked, which errs on the safe side."""
        self._read_others(fresh)
        with contextlib.ExitStack() as stack:
            fd = attempt(stack.enter_context, self._locked())
            if isinstance(fd, OSError):
                if not (removing and is_full(fd)):
                    raise fd
                yield Account()
                return
            before = os.pread(fd, _MAX_BYTES, 0)
            account = _decode(before) or Account()
            if account.inherited != self._inherited:
                self._read_others(True)
                self._inherited = account.inherited
            try:
                yield account
            finally:
                account.claims.pop(self.writer, None)
                if claimed := sum(self.claims.values()):
                    account.claims[self.writer] = claimed
                # Padded and written in place, so that it needs no new block on a full disk.
                after = msgspec.json.encode(account).ljust(max(len(before), 4096))
                error = attempt(os.pwrite, fd, after, 0) if after != before else None
                if isinstance(error, OSError) and not (removing and is_full(error)):
                    raise error

    def used(self, account: Account) -> int:
        claims = account.claims | {self.writer: sum(self.claims.values())}
        return self.stored(account) + sum(claims.values())

    def stored(self, account: Account) -> int:
        return account.stored + sum(other.stored for other in self._others.values())

    def churn(self, account: Account) -> int:
        return account.churn + sum(other.churn for other in self._others.values())

    def idle_for(self, host: str) -> float:
        other = self._others.get(host)
        return time.time() - other.written_at if other else math.inf

    def settle(self, account: Account, counted: int, margin: int, churn_before: int) -> None:
        """Corrects the total by a count of the records, which began at that `churn`."""
        doubt = margin + max(self.churn(account) - churn_before, 0)
        error = self.stored(account) - counted
        if abs(error) > doubt:
            account.stored += doubt - error
        account.doubtful = False

    def inherit(self, account: Account) -> None:
        """Takes over the ledgers of long-gone kernels. Every reboot leaves one."""
        gone = {h: o for h, o in self._others.items() if self.idle_for(h) > _RETIRED_AFTER}
        for host, other in gone.items():
            # Of several hosts that try, the one that removes the file inherits.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._path(host).unlink()
                account.stored += other.stored
                account.churn += other.churn
                account.inherited += 1
        if gone:
            self._read_others(True)

    def _path(self, host: str) -> Path:
        return self._folder / f"{host}.ledger"

    def _read_others(self, fresh: bool) -> None:
        with self._reading:
            if not fresh and time.monotonic() < self._good_until:
                return
            names = filter(_NAME.fullmatch, os.listdir(self._folder))
            hosts = [name[:32] for name in names if name[:32] != self.host]
            read = zip(hosts, self._map(self._read, hosts), strict=True)
            self._others = {host: other for host, other in read if other}
            self._good_until = time.monotonic() + max(_OTHER_HOSTS_TTL, _TTL_PER_HOST * len(hosts))

    def _read(self, host: str) -> _Other | None:
        try:
            fd = os.open(self._path(host), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            if account := _decode(os.pread(fd, _MAX_BYTES, 0)):
                return _Other(account.stored, account.churn, os.fstat(fd).st_mtime)
            # No lock kept its host from writing under this read.
            return self._others.get(host)
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        path = self._path(self.host)
        timeout = _LOCK_TIMEOUT_WHILE_FROZEN if self._frozen else _LOCK_TIMEOUT
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            if locked := self._thread_lock.acquire(timeout=timeout):
                stack.callback(self._thread_lock.release)
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, fd)
                locked = any(try_lock(fd) for _ in backoff(deadline - time.monotonic()))
            self._frozen = not locked
            if not locked:
                raise DeadlineExceeded(
                    f"{path} has been locked for {_LOCK_TIMEOUT:g} s. If a process that uses this "
                    "store is frozen, resume or end it."
                )
            # Closing alone would leave the lock with a child that was forked meanwhile.
            stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)
            yield fd


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _host_id() -> str:
    try:
        return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).hex
    except (OSError, ValueError):
        return uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname()).hex


def _decode(data: bytes) -> Account | None:
    try:
        return msgspec.json.decode(data, type=Account)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
