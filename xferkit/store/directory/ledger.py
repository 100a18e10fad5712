"""How many bytes a store holds: the sum over its ledger files, each of which has one owner."""

import contextlib
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import msgspec

from xferkit.store.directory.access import Access
from xferkit.store.directory.layout import LEDGER, READ, Map, attempt, closing_fd, ignoring, is_gone
from xferkit.store.directory.survey import Survey

# The most records to publish or remove in one transaction, and the pause between two of them.
# Processes that wait for a ledger's lock poll it a little more often than that.
TURN = 256
PAUSE = 0.003
MAX_BYTES = 1 << 20

# How long what was read of other ledgers is used. Every owner reads the ledger of every other, so
# among many each reads less often.
_OTHERS_TTL = 1.0
_TTL_PER_LEDGER = 0.1
_changing = threading.Lock()  # Guards `Account.add`, since a network ledger has no other lock.


class Count(msgspec.Struct, frozen=True, order=True):
    """What a count of the records found. Only the latest of all ledgers' counts applies, so any
    number of writers may correct the same error at once."""

    serial: int = 0
    # The sum of all ledgers' churn at that time.
    churn: int = 0
    # What to add to the sum of all ledgers.
    correction: int = 0


class Account(msgspec.Struct):
    # Published bytes. It is negative for an owner that evicted more than it wrote.
    stored: int = 0
    # All bytes ever published or removed. It bounds the error of a count that took no lock.
    churn: int = 0
    # Bytes that each writer on this host may have in drafts.
    claims: dict[str, int] = {}
    # How many retired ledgers were folded into this one.
    inherited: int = 0
    # A host's new or damaged ledger is doubtful until the records have been counted.
    doubtful: bool = True
    count: Count = Count()
    # After these idle seconds another owner takes the ledger over.
    retires_after: int = 7 * 86400

    def change(self, nbytes: int) -> None:
        self.add(nbytes, abs(nbytes))

    def add(self, stored: int, churn: int) -> None:
        with _changing:
            self.stored += stored
            self.churn += churn

    def encode(self, at_least: int = 0) -> bytes:
        """Padded, so that it can be rewritten in place, with no new block on a full disk."""
        return msgspec.json.encode(self).ljust(max(at_least, 4096))


class Other(NamedTuple):
    account: Account
    written_at: float


class Ledger(ABC):
    """One owner's ledger, and its view of all the others."""

    def __init__(self, folder: Path, owner: str, map_calls: Map, access: Access) -> None:
        self.owner = owner
        self._access = access
        # The bytes of each batch that this writer has in drafts.
        self.claims: dict[object, int] = {}
        self._folder = folder
        self._map = map_calls
        self._reading = threading.Lock()  # Guards changes to the two below.
        self._others: dict[str, Other] = {}
        self._good_until = 0.0

    @abstractmethod
    def transaction(
        self, *, fresh: bool = False, removing: bool = False
    ) -> contextlib.AbstractContextManager[Account]:
        """Gives the owner's account, to read and to change. Unless `fresh`, other ledgers are seen
        as of a second ago, or ten among 100.

        `removing` must work on a disk that is too full for a new ledger. What it frees is then not
        booked, which errs on the safe side."""

    @abstractmethod
    def needs_count(self, account: Account) -> bool:
        """Whether the records must be counted before the total is used."""

    @abstractmethod
    def settle(self, account: Account, survey: Survey, churn_before: int) -> None:
        """Corrects the total by a survey, which began at that `churn`."""

    def used(self, account: Account) -> int:
        return self.stored(account) + sum(self.claims.values())

    def stored(self, account: Account) -> int:
        correction = self._latest_count(account).correction
        return sum(one.stored for one in self._accounts(account)) + correction

    def churn(self, account: Account) -> int:
        return sum(one.churn for one in self._accounts(account))

    def rivals(self) -> int:
        """How many other writers may be evicting at the same time, with no lock between them."""
        return 0

    def is_held_up(self) -> bool:
        """Whether a transaction would have to wait long for another process."""
        return False

    def idle_for(self, owner: str) -> float:
        other = self._others.get(owner)
        return time.time() - other.written_at if other else math.inf

    def inherit(self, account: Account) -> None:
        """Takes over retired ledgers. Every reboot leaves one, and so does every network writer."""
        others = self._others
        retired = [one for one in others if self.idle_for(one) > others[one].account.retires_after]
        # Of several that try, the one that removes the file inherits.
        errors = self._map(lambda owner: attempt(os.unlink, self._path(owner)), retired)
        for owner, error in zip(retired, errors, strict=True):
            if not error:
                account.add(others[owner].account.stored, others[owner].account.churn)
                account.count = max(account.count, others[owner].account.count)
                account.inherited += 1
        if retired:
            self._read_others(fresh=True)

    def expect(self, nbytes: int) -> None:  # noqa: B027
        """Notes that this writer is about to claim so many bytes."""

    def close(self) -> None:  # noqa: B027
        """Books whatever is not booked yet."""

    def _accounts(self, own: Account) -> list[Account]:
        return [own, *(other.account for other in self._others.values())]

    def _latest_count(self, account: Account) -> Count:
        return max(one.count for one in self._accounts(account))

    def _path(self, owner: str) -> Path:
        return self._folder / f"{owner}.ledger"

    def _read_others(self, fresh: bool) -> None:
        if not fresh and time.monotonic() < self._good_until:
            return
        with self._reading:
            if not fresh and time.monotonic() < self._good_until:
                return
            owners = {name[:32] for name in os.listdir(self._folder) if LEDGER.fullmatch(name)}
            if self.owner not in owners:
                self._note_own_is_absent()
            others = list(owners - {self.owner})
            read = zip(others, self._map(self._read, others), strict=True)
            self._others = {owner: other for owner, other in read if other}
            self._good_until = time.monotonic() + max(_OTHERS_TTL, _TTL_PER_LEDGER * len(others))

    def _note_own_is_absent(self) -> None:  # noqa: B027
        pass

    def _read(self, owner: str) -> Other | None:
        with ignoring(is_gone), closing_fd(os.open(self._path(owner), READ)) as fd:
            account = decode(os.pread(fd, MAX_BYTES, 0))
            # No lock kept its owner from writing under this read.
            if not account and (earlier := self._others.get(owner)):
                account = earlier.account
            return Other(account or Account(), os.fstat(fd).st_mtime)
        return None


def decode(data: bytes) -> Account | None:
    try:
        return msgspec.json.decode(data, type=Account)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
