"""Each writer's folder of unpublished files, and the clean-up after writers that died."""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from xferkit.errors import TransferError
from xferkit.store.directory.layout import listing
from xferkit.store.directory.ledger import Account, Ledger, try_lock

_WRITER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_DRAFT = re.compile(r"[0-9]+\.draft")
# A lock cannot show whether a writer on another host lives, so its drafts go by age.
_FOREIGN_AGE = 3600


class Drafts:
    def __init__(self, parent: Path, ledger: Ledger) -> None:
        self._parent = parent
        self._folder = parent / ledger.writer
        self._ledger = ledger
        self._serial = itertools.count()
        self._lock = threading.Lock()  # Guards the two below.
        self._alive: int | None = None
        self._closed = False

    def exist(self) -> bool:
        if self._closed:
            raise TransferError("the store is closed")
        return self._folder.is_dir()

    def new(self) -> str:
        return f"{self._folder}/{next(self._serial)}.draft"

    def create(self) -> None:
        """Needs the ledger's lock, or another process could reap the folder before it is locked."""
        with self._lock:
            if not self.exist():
                self._unlock()
                self._folder.mkdir()
                # The kernel drops this lock when the process dies, however it dies.
                self._alive = os.open(self._folder, os.O_RDONLY)
                try_lock(self._alive)

    def writers(self) -> list[str]:
        return listing(self._parent, _WRITER)

    def reap(self, account: Account, writers: Iterable[str]) -> bool:
        """Clears up after those that died on this host. Says whether the account may now be too
        high, since a writer may have published any part of its claim."""
        before = account.stored
        for writer in list(filter(_WRITER.fullmatch, writers)):
            local = writer.startswith(self._ledger.host) and writer != self._ledger.writer
            if local and not _is_locked(self._parent / writer):
                _clear(self._parent / writer)
                account.change(account.claims.pop(writer, 0))
        return account.stored > before

    def sweep(self) -> None:
        """Clears up after hosts that have gone quiet. One that wakes makes its folders anew."""
        for writer in self.writers():
            host = writer[:32]
            if host != self._ledger.host and self._ledger.idle_for(host) > _FOREIGN_AGE:
                _clear(self._parent / writer, written_before=time.time() - _FOREIGN_AGE)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._alive is not None:
                _clear(self._folder)
            self._unlock()

    def _unlock(self) -> None:
        fd, self._alive = self._alive, None
        if fd is not None:
            os.close(fd)


def _is_locked(folder: Path) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    try:
        return not try_lock(fd)
    finally:
        os.close(fd)


def _clear(folder: Path, written_before: float | None = None) -> None:
    with contextlib.suppress(OSError):
        for path in (folder / name for name in listing(folder, _DRAFT)):
            with contextlib.suppress(FileNotFoundError):
                if written_before is None or path.lstat().st_mtime < written_before:
                    path.unlink()
        folder.rmdir()
