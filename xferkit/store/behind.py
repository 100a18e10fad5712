"""The write-behind: one queue for each slower tier, which fills that tier from the hub.

A save hands over its records' names, head first, and the queue does the rest by itself:

    offered --borrow--> held --look up--> ready --write--> the tier

The records at the front are *held*, which means on loan from the hub, so that nothing evicts them.
They take a bounded share of the hub. Those behind them take their chance. Each step deals with the
records of many saves at once, in the order of their arrival.

A tail is of no use without its head. So a tier that cannot keep up must lose few long stretches of
the saves, and not a little of each. When the hub has evicted a record that was offered, the queue
drops all behind it, and refuses more until it is nearly empty. A record that was skipped is offered
again when it is next used, which is just before its prefix gets a new tail.
"""

import contextlib
import enum
import functools
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import attrs

from xferkit.runtime.loop import Loop, Pending
from xferkit.runtime.metrics import Metrics
from xferkit.staging.regions import Slot
from xferkit.store.backend import Locked
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import MAX_RECORDS, Chunk
from xferkit.store.hub import Hub
from xferkit.store.record import StoredKind, names_of
from xferkit.store.stand_ins import MAX_CALL_BYTES
from xferkit.store.tier import TierDown

log = logging.getLogger("xferkit")

# The most records that wait, and the most skipped ones that are remembered.
_MAX_RECORDS = 1 << 16
_MAX_WRITES = 4
# The size of the first writes, as a share of the largest.
_FIRST_SHARE = 1 / 16
# How often a record is written if its writes fail, or if others keep replacing it in the hub.
_MOST_ATTEMPTS = 3
# Records that nobody waits for gather for this long, since each call has a fixed cost.
_LINGER = 0.1
_LOOK_AT_REST_EVERY = 0.05


class _Stage(enum.Enum):
    OFFERED = enum.auto()
    HELD = enum.auto()
    READY = enum.auto()
    WRITING = enum.auto()
    ENDED = enum.auto()


class Ticket:
    """One save's records in one queue. It ends when each is written or given up. If it is
    `awaited`, it also ends when the tier is down, and its records may then be written later."""

    def __init__(self, *, replaces: bool, awaited: bool, too_late: Callable[[], bool]) -> None:
        self.replaces, self.awaited, self.too_late = replaces, awaited, too_late
        self.ended: Pending[None] = Pending()
        self.entries: list[_Entry] = []
        self.left = 1  # Its entries that have not ended, and one while they are being added.

    def count_off(self) -> None:
        self.left -= 1
        if not self.left:
            self.entries = []
            self.ended.set()


@attrs.define(eq=False)
class _Entry:
    name: str
    key: str
    parts: int  # Of its value.
    size: int
    # Whether the tier may hold an older value of it.
    replaces: bool
    tickets: list[Ticket]
    stage: _Stage = _Stage.OFFERED
    loan: Slot | None = None
    attempts: int = 0


class WriteBehind:
    def __init__(
        self, loop: Loop, hub: Hub, tier: OrderedTier, metrics: Metrics, share: float
    ) -> None:
        """The connectors of one hub together hold `share` of it for this tier."""
        self.tier = tier
        self._loop, self._hub, self._metrics = loop, hub, metrics
        self._shared_bytes = int(hub.region.nbytes * share)
        self._largest_write = min(hub.region.nbytes // 32, MAX_CALL_BYTES)
        # The entries that wait, by name and in their order, and those that are being written.
        self._stages: dict[_Stage, dict[str, _Entry]] = {stage: {} for stage in _Stage}
        self._offered, self._held, self._ready, self._writing, _ = self._stages.values()
        self._waiting: dict[str, _Entry] = {}
        self._skipped: dict[str, _Entry] = {}
        self._awaited: set[Ticket] = set()
        self._writes: set[Pending[None]] = set()
        self._held_bytes = 0
        self._write_share = _FIRST_SHARE
        self._is_full = self._refusing = False
        self._borrowing = self._looking_up = self._pausing = False
        self._hurry: Pending[None] = Pending()
        self._failing_since = math.inf
        tier.on_use = self._offer_again

    def __len__(self) -> int:
        """For any thread."""
        return len(self._waiting) + len(self._writing)

    @property
    def busy(self) -> bool:
        """Whether records wait for a tier that is up. For any thread."""
        return bool(len(self)) and self.tier.writable

    def add(self, chunk: Chunk, kinds: Sequence[StoredKind], ticket: Ticket) -> None:
        """`kinds` has one for each key. A value's first part goes last, since that is the one that
        `contains` looks for."""
        keys, owners, parts, replaces = chunk.keys, chunk.owners, chunk.parts, ticket.replaces
        rows = sorted(zip(owners, map(int.__neg__, parts), chunk.names, chunk.sizes, strict=True))
        new = []
        for owner, _, name, size in rows:
            entry = self._waiting.get(name) or (None if replaces else self._writing.get(name))
            if not entry:
                entry = _Entry(name, keys[owner], kinds[owner].parts, size, replaces, [])
                new.append(entry)
            elif replaces:
                entry.replaces, entry.parts = True, kinds[owner].parts
            entry.tickets.append(ticket)
            ticket.entries.append(entry)
        ticket.left += len(rows)
        if ticket.awaited:
            self._awaited.add(ticket)
            ticket.ended.then(lambda: self._awaited.remove(ticket))
            self._hurry.set()
        if not (self._admits() or (replaces and ticket.awaited)):
            self._give_up(new)
            new = []
        self._offer(new)
        ticket.count_off()

    def cancel(self, ticket: Ticket) -> None:
        """Drops what only this ticket wanted. It ends once its writes that have begun have."""
        self._end([entry for entry in self._detach(ticket) if not entry.tickets])
        self._advance()

    async def withdraw(self, names: Sequence[str]) -> None:
        """Precedes a change that does not go through the hub, so that no write undoes it."""
        while True:
            self._end(filter(None, [self._waiting.get(name) for name in names]))
            for name in self._skipped.keys() & names:
                del self._skipped[name]
            self._advance()
            if self._writing.keys().isdisjoint(names):
                return
            any_ended: Pending[None] = Pending()
            for write in self._writes:
                write.then(any_ended.set)
            await any_ended

    def close(self) -> None:
        """Call it once the loop has been closed."""
        if left := len(self):
            self._metrics.count(skipped_writes=left)
            log.warning('storage "%s" is closed before it got %d records', self.tier.name, left)

    # Taking records in.

    def _admits(self) -> bool:
        if len(self) >= _MAX_RECORDS:
            self._refusing = True
        elif self._refusing and len(self) <= _MAX_RECORDS // 4:
            self._refusing = self._held_bytes > self._most_held() // 4
        return not self._refusing

    def _offer(self, entries: list[_Entry]) -> None:
        by_name = {entry.name: entry for entry in entries}
        self._waiting |= by_name
        self._offered |= by_name
        self._advance()

    def _offer_again(self, names: Sequence[str]) -> None:
        if self._skipped:
            used = filter(None, map(self._skipped.get, names))
            due = [e for e in used if e.name not in self._waiting and e.name not in self._writing]
            if due and self._admits():
                self._offer([_Entry(e.name, e.key, e.parts, e.size, False, []) for e in due])

    def _most_held(self) -> int:
        return self._shared_bytes // self._hub.count_users()

    # Moving them on.

    def _advance(self) -> None:
        if self._offered and not self._borrowing:
            self._borrowing = True
            self._loop.spawn(self._borrow())
        self._call_tier()

    def _call_tier(self) -> None:
        if not self.tier.writable:
            self._sit_out_rest()
            return
        if self._held and not self._looking_up:
            self._looking_up = True
            self._loop.spawn(self._look_up())
        while len(self._writes) < _MAX_WRITES and (batch := self._next_batch()):
            self._writes.add(ended := Pending[None]())
            self._loop.spawn(self._write(batch, ended))

    async def _borrow(self) -> None:
        try:
            while batch := _front(self._offered, self._most_held() - self._held_bytes, MAX_RECORDS):
                if self._held_bytes and self._held_bytes + batch[0].size > self._most_held():
                    self._is_full = True
                    break
                try:
                    loans = await self._hub.lend([entry.name for entry in batch])
                except (TierDown, Locked):
                    loans = [None] * len(batch)
                self._hold(batch, loans)
            else:
                self._is_full = False
        finally:
            self._borrowing = False
        self._call_tier()

    def _hold(self, batch: list[_Entry], loans: Sequence[Slot | None]) -> None:
        gone, unwanted, overrun = [], [], False
        for entry, loan in zip(batch, loans, strict=True):
            if entry.stage is not _Stage.OFFERED or (overrun and not _must_arrive(entry)):
                unwanted.append(loan)
            elif loan:
                entry.loan, entry.size = loan, loan.nbytes
                self._held_bytes += entry.size
                self._move(entry, _Stage.HELD)
            else:
                gone.append(entry)
                # One that is offered again may have left the hub long ago.
                overrun = overrun or (self._is_full and entry.name not in self._skipped)
        self._hub.release(list(filter(None, unwanted)))
        if overrun:
            self._refusing = True
            gone += itertools.filterfalse(_must_arrive, self._offered.values())
        self._give_up(gone)

    async def _look_up(self) -> None:
        """What the tier has already is not written. Parts of two saves do not make a value, so
        unless it has all parts of one, all are written."""
        try:
            if not (self._awaited or self._offered):
                self._hurry = Pending()
                await self._loop.within(_LINGER, self._hurry)
            batch = list(self._held.values())
            asked = [entry for entry in batch if not entry.replaces]
            found = await self.tier.contains([entry.name for entry in asked])
            present = list(itertools.compress(asked, found))
            if not self.tier.readable:
                return
            counts = Counter(map(attrgetter("key"), present))
            self._end([e for e in present if counts[e.key] == e.parts and not e.replaces])
            for entry in batch:
                if entry.stage is _Stage.HELD:
                    self._move(entry, _Stage.READY)
        finally:
            self._looking_up = False
            self._advance()

    def _next_batch(self) -> list[_Entry]:
        share = self._write_share
        batch = _front(self._ready, share * self._largest_write, share * MAX_RECORDS)
        # Two writes of one record never overlap.
        batch = list(itertools.takewhile(lambda entry: entry.name not in self._writing, batch))
        for entry in batch:
            del self._waiting[entry.name]
            self._move(entry, _Stage.WRITING)
        return batch

    async def _write(self, batch: list[_Entry], ended: Pending[None]) -> None:
        began, tier = time.monotonic(), self.tier
        names, sizes = [entry.name for entry in batch], [entry.size for entry in batch]
        stored: set[str] = set()
        try:
            await self._loop.pause()  # The save that brought them ends first.
            chunk = Chunk((), list(range(len(batch))), [0] * len(batch), sizes, names)
            stored = await self._copy_down(batch, chunk)
            self._fit_writes(chunk, time.monotonic() - began)
            broken = {e.key for e in batch if e.parts > 1 and e.name not in stored}
            torn = broken.intersection(entry.key for entry in batch if entry.name in stored)
            late = [entry.name for entry in batch if entry.name in stored and _is_too_late(entry)]
            if unwanted := late + names_of(torn, [0] * len(torn)):
                await tier.drop_older(unwanted)
        finally:
            if stored:
                self._failing_since = math.inf
            self._end([entry for entry in batch if entry.name in stored], arrived=True)
            self._retry([entry for entry in batch if entry.name not in stored])
            self._writes.remove(ended)
            ended.set()
            self._advance()

    async def _copy_down(self, batch: list[_Entry], chunk: Chunk) -> set[str]:
        """A neighbour's later change may reach the tier before this write does. It reaches the hub
        earlier still, so what is replaced there is copied again, and what is gone is taken back."""
        hub, tier = self._hub, self.tier
        stored, overtaken = set[str](), set[str]()

        async def may_stay(late: Chunk) -> Chunk:
            return await hub.unchanged(late.where([not batch[at].replaces for at in late.owners]))

        with contextlib.suppress(TierDown, Locked):
            for _ in range(_MOST_ATTEMPTS):
                with await hub.borrow(chunk, patient=True) as room:
                    if not len(room.chunk):
                        break
                    written = await tier.write("write", room.chunk, room, lambda: False, may_stay)
                    current = await hub.unchanged(written)
                stored.update(current.names)
                overtaken.update(written.names)
                if not len(chunk := written.without(current)):
                    break
        if overtaken := overtaken - stored:
            await tier.drop_older(list(overtaken))
        return stored

    def _fit_writes(self, chunk: Chunk, seconds: float) -> None:
        """Sizes the writes so that a slow but steady tier ends them well within its deadline."""
        share = max(chunk.nbytes / self._largest_write, len(chunk) / MAX_RECORDS)
        if seconds > self.tier.timeout / 2:
            self._write_share = min(self._write_share, share / 2)
        elif seconds < self.tier.timeout / 4 and self.tier.writable:
            factor = min(self.tier.timeout / 4 / max(seconds, 1e-6), 4)
            self._write_share = min(max(self._write_share, factor * share), 1)

    # Failures.

    def _retry(self, entries: list[_Entry]) -> None:
        """If the whole tier failed, they go back to the front. They are looked up again, since
        they may have arrived all the same."""
        again: dict[str, _Entry] = {}
        for entry in entries if not self.tier.writable else ():
            entry.attempts += 1
            if entry.attempts < _MOST_ATTEMPTS and entry.name not in self._waiting:
                again[entry.name] = entry
        self._give_up([entry for entry in entries if entry.name not in again])
        if again:
            later = [*self._ready.values(), *self._held.values()]
            self._waiting |= again
            for entry in (*again.values(), *later):
                self._move(entry, _Stage.HELD)

    def _sit_out_rest(self) -> None:
        """No save waits for a tier that is down, but the records do, up to a limit."""
        for ticket in list(self._awaited):
            if ticket.replaces:
                self._give_up([e for e in ticket.entries if self._waiting.get(e.name) is e])
            else:
                self._detach(ticket)
        now = time.monotonic()
        self._failing_since = min(self._failing_since, now) if self._waiting else math.inf
        if now - self._failing_since > self.tier.longest_outage:
            self._give_up(list(self._waiting.values()))
        elif self._waiting and not self._pausing:
            # The pause is no task of the loop, since closing waits for those.
            self._pausing = True
            self._loop.within(_LOOK_AT_REST_EVERY, Pending[None]()).then(self._resume)

    def _resume(self) -> None:
        self._pausing = False
        self._advance()

    def _give_up(self, entries: list[_Entry]) -> None:
        """Each takes the rest of its value with it, and leaves no older value in the tier."""
        if broken := {entry.key for entry in entries if entry.parts > 1}:
            entries = entries + [e for e in self._waiting.values() if e.key in broken]
        if not (entries := [e for e in dict.fromkeys(entries) if e.stage is not _Stage.ENDED]):
            return
        skipped, before = self._skipped, len(self._skipped)
        skipped.update({entry.name: entry for entry in entries})
        self._metrics.count(skipped_writes=len(skipped) - before)
        if len(skipped) > _MAX_RECORDS:
            for name in list(itertools.islice(skipped, len(skipped) - _MAX_RECORDS * 7 // 8)):
                del skipped[name]
        if older := [entry for entry in entries if entry.replaces]:
            tickets = [ticket for entry in older for ticket in entry.tickets]
            for entry in older:
                entry.tickets = []
            removed = self._loop.spawn(self.tier.drop_older([entry.name for entry in older]))
            removed.then(functools.partial(_count_off, tickets))
        self._end(entries)

    # Keeping the books.

    def _move(self, entry: _Entry, stage: _Stage) -> None:
        del self._stages[entry.stage][entry.name]
        self._stages[stage][entry.name], entry.stage = entry, stage

    def _detach(self, ticket: Ticket) -> list[_Entry]:
        """Takes it off its entries that wait, and gives those."""
        waiting = [e for e in ticket.entries if self._waiting.get(e.name) is e]
        waiting = [entry for entry in waiting if ticket in entry.tickets]
        for entry in waiting:
            entry.tickets.remove(ticket)
            ticket.count_off()
        return waiting

    def _end(self, entries: Iterable[_Entry], *, arrived: bool = False) -> None:
        loans, tickets = [], []
        for entry in entries:
            name, own = entry.name, self._stages[entry.stage]
            if own.get(name) is entry:
                del own[name]
                if entry.stage is not _Stage.WRITING:
                    del self._waiting[name]
            if arrived:
                self._skipped.pop(name, None)
            if entry.loan:
                loans.append(entry.loan)
                self._held_bytes -= entry.size
            tickets += entry.tickets
            entry.stage, entry.loan, entry.tickets = _Stage.ENDED, None, []
        if not len(self):
            self._failing_since = math.inf
        self._hub.release(loans)
        _count_off(tickets)


def _front(entries: dict[str, _Entry], nbytes: float, count: float) -> list[_Entry]:
    """The first entries up to these limits, and one at least."""
    batch: list[_Entry] = []
    for entry in entries.values():
        nbytes -= entry.size
        if batch and (nbytes < 0 or len(batch) >= count):
            break
        batch.append(entry)
    return batch


def _must_arrive(entry: _Entry) -> bool:
    """Whether its save keeps it in the hub, and has waited for the room to do so."""
    return entry.replaces and any(ticket.replaces and ticket.awaited for ticket in entry.tickets)


def _is_too_late(entry: _Entry) -> bool:
    return bool(entry.tickets) and all(ticket.too_late() for ticket in entry.tickets)


def _count_off(tickets: Iterable[Ticket]) -> None:
    for ticket in tickets:
        ticket.count_off()
