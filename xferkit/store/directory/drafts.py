"""Where a writer puts records until it publishes them."""

import contextlib
import itertools
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from xferkit.errors import TransferError
from xferkit.store.directory.access import Access
from xferkit.store.directory.layout import ABANDONED_AFTER, listing
from xferkit.store.directory.ledger import Account, Ledger

WRITER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_DRAFT = re.compile(r"[0-9]+\.draft")


class Drafts(ABC):
    def __init__(self, root: Path, ledger: Ledger, access: Access) -> None:
        self._access = access
        self._root = root
        self._ledger = ledger
        self._serial = itertools.count()
        self._closed = False

    @abstractmethod
    def open(self, account: Account) -> None:
        """Makes what drafts need. Call it within a transaction."""

    @abstractmethod
    def is_open(self) -> bool:
        """False until `open`, and again if someone has removed what that made."""

    @abstractmethod
    def new(self, names: Sequence[str]) -> list[str]:
        """A path for a draft of each of these records."""

    def note_failure(self) -> None:  # noqa: B027
        """A draft could not be written or published."""

    def note_full_disk(self, evicted: Sequence[str]) -> None:  # noqa: B027
        """These records were evicted because the disk was out of blocks or inodes."""

    def reap(self, account: Account) -> bool:
        """Clears up after writers that are known to have died. Says whether the account may now be
        too high, since such a writer may have published any part of its claim."""
        return False

    def sweep(self) -> None:
        """Clears up after hosts that have gone quiet. One that wakes makes its folders anew."""
        for writer in listing(self._root / "drafts", WRITER):
            host = writer[:32]
            if host != self._ledger.owner and self._ledger.idle_for(host) > ABANDONED_AFTER:
                clear(self._root / "drafts" / writer, written_before=time.time() - ABANDONED_AFTER)

    def close(self) -> None:
        self._closed = True

    def check_not_closed(self) -> None:
        if self._closed:
            raise TransferError("the store is closed")


def clear(folder: Path, written_before: float | None = None) -> None:
    with contextlib.suppress(OSError):
        for path in (folder / name for name in listing(folder, _DRAFT)):
            with contextlib.suppress(FileNotFoundError):
                if written_before is None or path.lstat().st_mtime < written_before:
                    path.unlink()
        folder.rmdir()
