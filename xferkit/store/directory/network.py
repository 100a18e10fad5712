"""The ledger and the drafts of a store on a network file system. Nothing here takes a file lock."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from xferkit.store.directory import layout
from xferkit.store.directory.access import Access
from xferkit.store.directory.capacity import Capacity
from xferkit.store.directory.drafts import Drafts
from xferkit.store.directory.layout import ABANDONED_AFTER, Map, attempt, closing_fd
from xferkit.store.directory.ledger import Account, Count, Ledger
from xferkit.store.directory.survey import Survey

# A writer saves its ledger after this many seconds, or after this share of the capacity. After that
# share it also reads the other ledgers.
_SAVE_EVERY = 1.0
_SHARE_PER_SAVE = 1 / 128
# In a full store, the records are counted whenever all writers together have moved this share.
_SHARE_PER_COUNT = 1 / 16
# Eviction empties folders unevenly, so a count of fewer folders than this is believed only in part.
_TELLING_FOLDERS = 8
_ACTIVE_FOR = 120


class WriterLedger(Ledger):
    """It belongs to one writer, who keeps it in memory and saves it now and then. Transactions run
    side by side.

    The sum of such ledgers drifts: two hosts that save one record both book it, since each may
    remember for seconds that it was absent. So it only carries the total from count to count.
    """

    def __init__(self, folder: Path, map_calls: Map, access: Access, capacity: Capacity) -> None:
        super().__init__(folder, uuid.uuid4().hex, map_calls, access)
        self._capacity = capacity
        self._account = Account(doubtful=False, retires_after=ABANDONED_AFTER)
        self._saved = msgspec.structs.replace(self._account)
        self._saved_at = 0.0
        self._claimed_since_read = 0

    @contextlib.contextmanager
    def transaction(self, *, fresh: bool = False, removing: bool = False) -> Iterator[Account]:
        self._read_others(fresh)
        try:
            yield self._account
        finally:
            moved = self._account.churn - self._saved.churn
            late = moved and time.monotonic() > self._saved_at + _SAVE_EVERY
            counted = self._account.count != self._saved.count
            if late or counted or moved > self._capacity.nbytes * _SHARE_PER_SAVE:
                self._save()

    def expect(self, nbytes: int) -> None:
        self._claimed_since_read += nbytes
        if self._claimed_since_read > self._capacity.nbytes * _SHARE_PER_SAVE:
            self._claimed_since_read, self._good_until = 0, 0.0

    def rivals(self) -> int:
        others = self._others
        alive = [owner for owner in others if others[owner].account.retires_after > 0]
        return len([owner for owner in alive if self.idle_for(owner) < _ACTIVE_FOR])

    def needs_count(self, account: Account) -> bool:
        """A count is due sooner when the store is near its capacity."""
        latest, capacity = self._latest_count(account), self._capacity.nbytes
        due_after = max(capacity * _SHARE_PER_COUNT, capacity - self.stored(account))
        return not latest.serial or abs(self.churn(account) - latest.churn) > due_after

    def settle(self, account: Account, survey: Survey, churn_before: int) -> None:
        """Only the first step of a survey counts, since the store changes under the later ones."""
        if survey.steps > 1:
            return
        counted, margin = survey.size()
        if self.rivals():  # The sum may then drift by more than a sample errs.
            margin = 0
        error = counted - self.stored(account)
        if abs(error) <= margin + sum(self.claims.values()):
            error = 0
        elif churn_before and not survey.done:
            error = round(error * min(survey.folders_listed / _TELLING_FOLDERS, 1))
        latest = self._latest_count(account)
        account.count = Count(latest.serial + 1, self.churn(account), latest.correction + error)

    def close(self) -> None:
        if self._account.churn or self._account.count.serial:
            # Another writer may inherit it at once, even one whose clock is behind.
            self._account.retires_after = -ABANDONED_AFTER
            attempt(self._save)

    def _note_own_is_absent(self) -> None:
        """If it was ever saved, another writer has inherited it, or someone has removed it."""
        if self._saved_at:
            self._account.add(-self._saved.stored, -self._saved.churn)
            self._account.count = Count()
            self._saved, self._saved_at = Account(), 0.0

    def _save(self) -> None:
        with self._reading:
            account = msgspec.structs.replace(self._account)
            if account == self._saved:
                return
            with layout.ignoring(layout.is_full):
                # Closing the file is what shows it to other hosts.
                with closing_fd(self._access.create(self._path(self.owner), os.O_WRONLY)) as fd:
                    os.pwrite(fd, account.encode(), 0)
                self._saved, self._saved_at = account, time.monotonic()


class SiblingDrafts(Drafts):
    """A draft lies in the folder of its record. The kernel runs creates in one folder one at a
    time, and also all renames between folders, so a folder for drafts would hold up every thread.

    Nothing shows that a writer has died, so a survey removes drafts by their age.
    """

    def __init__(self, root: Path, ledger: Ledger, access: Access) -> None:
        super().__init__(root, ledger, access)
        self._folders: set[str] | None = None  # Those that are known to exist.

    def open(self, account: Account) -> None:
        self._folders = set(layout.record_folders(self._root))
        if not self._folders:
            # Folders are made one at a time, which would slow the first saves.
            self._make_folders([f"{number:02x}" for number in range(256)])

    def is_open(self) -> bool:
        return self._folders is not None and os.path.isdir(self._root / "records")

    def new(self, names: Sequence[str]) -> list[str]:
        self._make_folders([name[:2] for name in names])
        records, writer = self._root / "records", self._ledger.owner
        return [f"{records}/{name[:2]}/{writer}-{next(self._serial)}.draft" for name in names]

    def note_failure(self) -> None:
        self._folders = None

    def _make_folders(self, wanted: Sequence[str]) -> None:
        known = self._folders if self._folders is not None else set()
        for folder in set(wanted) - known:
            self._access.make_folder(self._root / "records" / folder)
            known.add(folder)
