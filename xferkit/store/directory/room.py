"""Makes room for a write, under the capacity and on a full disk, with bounded work in each call."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from xferkit.errors import DeadlineExceeded
from xferkit.store.directory.capacity import Capacity
from xferkit.store.directory.drafts import Drafts
from xferkit.store.directory.eviction import EvictionOrder
from xferkit.store.directory.layout import Map, attempt, record_path, remove
from xferkit.store.directory.ledger import PAUSE, TURN, Account, Ledger
from xferkit.store.directory.survey import Record, Survey
from xferkit.store.eviction.history import UseHistory

log = logging.getLogger("xferkit")

# In a store that is over its capacity, a batch evicts twice its own size or this many records.
_CATCH_UP = 256
# How long a batch goes on evicting, or waits for room that other writes in flight have claimed.
_ROOM_WAIT = 4.0
# Evicting may not help on a full disk, so it stops after these bytes until a write succeeds.
_MOST_IN_VAIN = 1 << 30


class DiskSpace:
    def __init__(
        self, root: Path, ledger: Ledger, drafts: Drafts, map_calls: Map, history: UseHistory
    ) -> None:
        self.order = EvictionOrder(history)
        self._history = history
        self._records = 0  # By the latest survey.
        self.evicted: deque[str] = deque(maxlen=65536)
        self.evictions = 0
        self.used_bytes: int | None = None  # The store's, as of this writer's last claim.
        self._root = root
        self._ledger = ledger
        self._drafts = drafts
        self._map = map_calls
        self._surveying = threading.Lock()  # Guards the two below.
        self._survey: Survey | None = None
        self._churn_before_survey = 0
        self._may_evict_in_vain: int | None = None
        self._warned_of_full_disk = False

    def claim(self, batch: object, nbytes: int, limit: Capacity) -> None:
        """Returns once the ledger holds a claim for this batch."""
        ledger, deadline = self._ledger, math.inf
        freed: list[Record] = []
        ledger.expect(nbytes)
        counted = False
        while True:
            with ledger.transaction() as account:
                crowded = ledger.used(account) + nbytes > limit.nbytes
                # The claim of a dead writer is booked whole, and only a count shows what it left.
                reaped = crowded and self._drafts.reap(account)
                if not (recount := reaped or (not counted and ledger.needs_count(account))):
                    limit.allow_for(ledger.stored(account))
                    capacity = limit.nbytes
                    excess = ledger.used(account) + nbytes - capacity
                    # All hosts see an excess at once. If each evicted it, little would be left.
                    shared = ledger.rivals() > 0
                    share = 2 * nbytes - total_size(freed) if shared else math.inf
                    if evicted := self.evict(account, min(excess, share)):
                        self._history.note_evicted(len(evicted), self._records, time.time_ns())
                    freed += evicted
                    over = ledger.used(account) - capacity
                    may_stop = shared or (over > 0 and len(freed) >= _CATCH_UP)
                    if over + nbytes <= 0 or (may_stop and total_size(freed) >= 2 * nbytes):
                        ledger.claims[batch] = nbytes
                        self.used_bytes = max(over + capacity, 0) + nbytes
                        return
            if time.monotonic() > deadline:
                raise DeadlineExceeded(
                    f"found no room within {_ROOM_WAIT:g} s: writes in flight fill the capacity of "
                    f"{limit.nbytes} bytes, or evicting is slow. Raise the capacity."
                )
            self._list_more(recount=recount, regardless=reaped)
            counted = counted or recount
            deadline = min(deadline, time.monotonic() + _ROOM_WAIT)
            time.sleep(PAUSE)

    def free_disk(self, refused: Sequence[int], just_written: int) -> bool:
        """Evicts for records of these sizes, which the file system had no room for. It may lack
        blocks or inodes, so both bytes and records count. Says whether anything was evicted."""
        if not self._warned_of_full_disk:
            self._warned_of_full_disk = True
            log.warning(
                "%s: the file system or a quota is full before the store has reached its capacity. "
                "Old records are evicted as needed. Lower the capacity.",
                self._root,
            )
        freed: list[Record] = []
        deadline = time.monotonic() + _ROOM_WAIT
        while time.monotonic() < deadline:
            listed = self._list_more()
            with self._ledger.transaction(removing=True) as account:
                if (limit := self._may_evict_in_vain) is None:
                    stored = max(self._ledger.stored(account), listed) - just_written
                    limit = min(stored // 2, _MOST_IN_VAIN)
                nbytes, count = 2 * sum(refused) - total_size(freed), len(refused) + 1 - len(freed)
                evicted = self.evict(account, nbytes, count, limit)
                self._may_evict_in_vain = limit - total_size(evicted)
            freed += evicted
            if len(evicted) < TURN and not (self.order.exhausted and listed):
                break
        self._drafts.note_full_disk([record.name for record in freed])
        return bool(freed)

    def note_success(self) -> None:
        self._may_evict_in_vain = None

    def evict(
        self, account: Account, nbytes: float, count: int = 0, most_bytes: float = math.inf
    ) -> list[Record]:
        """One turn at evicting `nbytes` and `count` records, but no more than `most_bytes`."""
        evicted: list[Record] = []
        tried, shared = 0, self._ledger.rivals() > 0
        while True:
            at_least = count - len(evicted)
            if shared and nbytes > 0:
                # Rivals choose the same victims. Trying one at a time would cost a round trip each.
                at_least = max(at_least, (tried - len(evicted)) // 4)
            if not (victims := self.order.take(nbytes, at_least, most_bytes, TURN - tried)):
                return evicted
            tried += len(victims)
            for victim, outcome in zip(victims, self._map(self._remove, victims), strict=True):
                if isinstance(outcome, int):
                    account.change(-outcome)
                    nbytes, most_bytes = nbytes - outcome, most_bytes - outcome
                    evicted.append(victim)
                    self.evicted.append(victim.name)
                    self.evictions += 1
                    self.order.note_eviction()
                elif outcome and not isinstance(outcome, PermissionError):
                    raise outcome

    def _remove(self, victim: Record) -> int | OSError | None:
        return attempt(remove, record_path(self._root, victim.name), victim.used_at)

    def _list_more(self, *, recount: bool = False, regardless: bool = False) -> int:
        """Takes a step of the survey if victims have run out. With `recount` it starts a new one,
        unless another thread has counted meanwhile. Gives the store's size by the survey."""
        ledger = self._ledger
        with self._surveying:
            if recount or not self._survey or (self._survey.done and self.order.exhausted):
                with ledger.transaction(fresh=True, removing=True) as account:
                    if self._survey and recount and not (regardless or ledger.needs_count(account)):
                        return self._survey.size()[0]
                    ledger.inherit(account)
                    self._churn_before_survey = ledger.churn(account)
                self._drafts.sweep()
                self._survey = Survey(self._root, self._map)
            elif not self.order.exhausted:
                return self._survey.size()[0]
            survey = self._survey
            self.order.learn(survey.step(), whole_store=survey.done and survey.steps == 1)
            self._records = survey.records
            with ledger.transaction(fresh=True, removing=True) as account:
                ledger.settle(account, survey, self._churn_before_survey)
            return survey.size()[0]


def total_size(records: Sequence[Record]) -> int:
    return sum(record.size for record in records)
