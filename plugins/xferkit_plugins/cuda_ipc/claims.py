"""Keeps GPU memory allocated while another process maps it. To free it sooner is undefined.

The memory has an empty file, beside those that CUDA's own IPC shares. Each process that uses the
memory holds a shared lock on that file, which the kernel drops if the process dies. The owner
removes the file, so that no new writer comes, and frees the memory once it can lock the file alone.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from xferkit import Threads

FOLDER = Path("/dev/shm")
_PREFIX = "xferkit-cuda-ipc-"
# A younger file may be one that its owner is about to lock.
_LEFTOVER_SECONDS = 60


class Claim:
    """A writer's hold on the memory. Raises `OSError` if its owner has withdrawn it."""

    def __init__(self, name: str) -> None:
        self._file = open(FOLDER / f"{_PREFIX}{name}", "rb")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.stat(self._file.name)  # It may have been removed before the lock was taken.
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        with self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked child may have the file open too.


class Export:
    """The owner's side. Memory that was never opened to writers has no file."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(16)
        self._path = FOLDER / f"{_PREFIX}{self._name}"
        self._fd: int | None = None

    def open(self) -> str:
        """Gives the name that writers claim."""
        _remove_leftovers()
        self._fd = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_RDONLY)
        os.fchmod(self._fd, 0o444)
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        return self._name

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)

    def when_unclaimed(self, free: Callable[[], None]) -> None:
        """It never waits: if a writer still has a claim, a thread waits for that to end."""
        if (fd := self._fd) is None:
            return free()

        def lock_and_free(flags: int) -> None:
            fcntl.flock(fd, fcntl.LOCK_EX | flags)
            os.close(fd)
            free()

        self.withdraw()
        try:
            lock_and_free(fcntl.LOCK_NB)
        except BlockingIOError:
            with contextlib.suppress(RuntimeError):  # The process is exiting.
                Threads.spawn("cuda-ipc", lock_and_free, 0)


def _remove_leftovers() -> None:
    """Those of owners that were killed."""
    for path in FOLDER.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_mtime < time.time() - _LEFTOVER_SECONDS:
                with open(path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
