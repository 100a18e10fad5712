"""How many bytes a store directory holds, agreed among all the processes that use it.

Each running kernel has a ledger file of its own, because file locks do not reach across hosts on
every file system. A ledger holds that kernel's net contribution, and the total is their sum.
"""

import contextlib
import fcntl
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from xferkit.errors import DeadlineExceeded

_LOCK_TIMEOUT = 5.0
_OTHER_HOSTS_TTL = 1.0
# Every host reads the ledger of every other, so among many hosts each reads less often.
_TTL_PER_HOST = 0.1
_RETIRED_AFTER = 7 * 86400
_NAME = re.compile(r"[0-9a-f]{32}\.ledger")


class Account(msgspec.Struct):
    # Published bytes. It is negative on a host that evicted more than it wrote.
    stored: int = 0
    # Bytes that each writer on this host may have in temporary files.
    claims: dict[str, int] = {}
    # Set while a transaction runs, so that a crash in one is followed by a recount.
    doubtful: bool = True


def _host_id() -> str:
    try:
        return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).hex
    except (OSError, ValueError):
        return uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname()).hex


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.host = _host_id()
        self._folder = folder
        self._path = folder / f"{self.host}.ledger"
        self._others = (0.0, 0)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Account]:
        """This host's account, locked against all its threads and processes."""
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            self._lock(fd)
            before = os.pread(fd, 1 << 20, 0)
            account = _decode(before)
            size = _store(fd, msgspec.structs.replace(account, doubtful=True), len(before))
            yield account
            _store(fd, account, size)
        finally:
            # Closing alone would leave the lock with a child that was forked meanwhile.
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def other_hosts(self, *, fresh: bool = False) -> int:
        """The bytes that other hosts account for, as of a second ago (ten among 100 hosts)."""
        good_until, total = self._others
        if fresh or time.monotonic() > good_until:
            total, paths = 0, self._foreign_ledgers()
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    total += _decode(path.read_bytes()).stored
            ttl = max(_OTHER_HOSTS_TTL, _TTL_PER_HOST * len(paths))
            self._others = (time.monotonic() + ttl, total)
        return total

    def settle(self, account: Account, counted: int) -> None:
        """Makes the ledgers add up to a fresh count, and drops those of long-gone kernels."""
        for path in self._foreign_ledgers():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _RETIRED_AFTER:
                    path.unlink()
        account.stored = counted - self.other_hosts(fresh=True)
        account.doubtful = False

    def _foreign_ledgers(self) -> list[Path]:
        paths = (self._folder / name for name in os.listdir(self._folder) if _NAME.fullmatch(name))
        return [path for path in paths if path != self._path]

    def _lock(self, fd: int) -> None:
        deadline, pause = time.monotonic() + _LOCK_TIMEOUT, 50e-6
        while not try_lock(fd):
            if time.monotonic() > deadline:
                raise DeadlineExceeded(
                    f"another process has held {self._path} for {_LOCK_TIMEOUT:g} s. "
                    "If it is frozen, resume or end it."
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 2e-3)


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _decode(data: bytes) -> Account:
    try:
        return msgspec.json.decode(data, type=Account)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return Account()


def _store(fd: int, account: Account, size: int) -> int:
    # Padded and written in place, so that it needs no new block on a full disk.
    return os.pwrite(fd, msgspec.json.encode(account).ljust(max(size, 4096)), 0)
