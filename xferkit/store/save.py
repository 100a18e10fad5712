"""A save: gather each chunk into slots, seal its records, and write them to every tier."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from xferkit.contracts.storage import Lending
from xferkit.regions import Slot
from xferkit.store import record
from xferkit.store.job import Job, Lane, Part, Parts, Shared
from xferkit.store.record import HEADER_BYTES, Kind
from xferkit.store.tier import Lease, Tier, TierDown
from xferkit.values import Value

# More parts than any save has. The true number takes its place when the plan is complete.
_UNPLANNED = 1 << 60


class Save(Job[dict[str, bool]]):
    def __init__(
        self, shared: Shared, lane: Lane, values: Mapping[str, Value], overwrite: bool
    ) -> None:
        fences = shared.stager.fences(values.values())
        # A GPU would fill a usual chunk in less time than it takes to claim and publish one.
        super().__init__(shared, lane, fences, scale=4 if fences and shared.in_place else 1)
        # Set once the caller's values have been read, which is before they are stored.
        self.read = threading.Event()
        self.add_done_callback(lambda _: self.read.set())
        self._keys, self._values = list(values), list(values.values())
        self._overwrite = overwrite
        self._save_id = int.from_bytes(os.urandom(8), "little")
        # Filled by the plan. Keys are known by their place in `_keys`.
        self._kinds: dict[int, Kind] = {}
        self._split: dict[int, list[str]] = {}  # The records of each value that has several.
        self._skipped: set[int] = set()
        self._lock = threading.Lock()  # Guards the three below.
        self._heads: dict[int, str] = {}
        self._unread = _UNPLANNED
        self._failed: set[int] = set()

    def start(self) -> "Save":
        self.add(self._plan())
        return self

    def run(self, chunk: list[Part], deadline: float) -> None:
        sizes, indices, numbers = zip(*chunk, strict=True)
        keys = [record.encode_key(self._keys[index]) for index in indices]
        parts = Parts(sizes, indices, numbers, list(map(record.name_of, keys, numbers)))
        self.await_caller(deadline)
        tiers = self.shared.tiers
        if lending := self.shared.in_place:
            stored = self._write_in_place(tiers[0], lending, parts)
        elif all(tier.resting for tier in tiers):
            self._count_unread(-len(chunk))
            stored = [False] * len(chunk)
        else:
            with Lease(self.shared.pool, sizes, deadline) as lease:
                self._fill(parts, lease.slots)
                with self.shared.changes.make(parts.names):
                    stored = write(tiers, parts.names, lease.slots, lease)
        with self._lock:
            self._heads.update(zip(indices, parts.names, strict=True))
            if not all(stored):
                self._failed.update(i for i, ok in zip(indices, stored, strict=True) if not ok)

    def finish(self) -> dict[str, bool]:
        tiers, failed = self.shared.tiers, self._failed
        # A value larger than a store evicts its own parts, and a part may have failed.
        split = {i: names for i, names in self._split.items() if i not in self._skipped}
        if names := [name for own in split.values() for name in own]:
            present = {
                n for t in tiers for n, ok in zip(names, t.contains(names), strict=True) if ok
            }
            failed.update(index for index, own in split.items() if not present.issuperset(own))
        if torn := [name for index in failed for name in split.get(index, ())]:
            with self.shared.changes.make(torn):
                for tier in tiers:
                    tier.delete(torn)
        self._touch(range(len(self._keys)))
        saved = [kind.nbytes for index, kind in self._kinds.items() if index not in failed]
        self.shared.metrics.count(
            saves=len(saved), failed_saves=len(failed), bytes_saved=sum(saved)
        )
        self.shared.metrics.observe("save_seconds", time.monotonic() - self.started_at)
        return dict.fromkeys(self._keys, True) | {self._keys[index]: False for index in failed}

    def release(self) -> None:
        self._values = []

    def _plan(self) -> Iterator[Part]:
        """Last key first: if the store overflows meanwhile, a prefix keeps its head. And a value's
        first part last, since that is the one that `contains` looks for."""
        kind_of, planned = record.Kinds().of, 0
        if not self._overwrite:
            self._skip_stored()
        for index in reversed(range(len(self._keys))):
            if index in self._skipped:
                continue
            kind = self._kinds[index] = kind_of(self._values[index])
            planned += kind.parts
            if kind.parts == 1:
                yield HEADER_BYTES + kind.nbytes, index, 0
                continue
            self._name_parts(index, kind)
            for number in reversed(range(kind.parts)):
                yield HEADER_BYTES + kind.part_bytes(number), index, number
        self._count_unread(planned - _UNPLANNED)

    def _skip_stored(self) -> None:
        heads = [record.name_of(record.encode_key(key)) for key in self._keys]
        found = zip(*(tier.contains(heads) for tier in self.shared.tiers), strict=True)
        skipped = [index for index, everywhere in enumerate(found) if all(everywhere)]
        kind_of = record.Kinds().of
        for index in skipped:
            self._name_parts(index, kind_of(self._values[index]))
        self._heads, self._skipped = dict(enumerate(heads)), set(skipped)
        if 0 < len(skipped) < len(heads):
            self._touch(skipped)  # Or a prefix's new tail could evict its head.

    def _name_parts(self, index: int, kind: Kind) -> None:
        if kind.parts > 1:
            key = record.encode_key(self._keys[index])
            self._split[index] = [record.name_of(key, number) for number in range(kind.parts)]

    def _touch(self, indices: Iterable[int]) -> None:
        """A value's first part is marked oldest, so it goes first and `contains` stays true."""
        heads, split = self._heads, self._split
        self.shared.touch(
            [name for i in indices for name in (split[i][::-1] if i in split else (heads[i],))]
        )

    def _count_unread(self, change: int) -> None:
        with self._lock:
            self._unread += change
            if not self._unread:
                self.read.set()

    def _fill(self, parts: Parts, slots: Sequence[Slot]) -> None:
        pieces = parts.pieces(self._values, slots)
        with self.copying():
            checksums = self.shared.stager.gather(pieces)
        self._count_unread(-len(slots))
        view = slots[0].region.view
        for (_, at, _), _, index, number, name, checksum in zip(
            slots, *parts, checksums, strict=True
        ):
            key = record.encode_key(self._keys[index])
            header = (self._kinds[index], number, checksum, self._save_id, key)
            record.write_header(view[at:], name, header)

    def _write_in_place(self, tier: Tier, lending: Lending, parts: Parts) -> list[bool]:
        began = time.monotonic()
        claimed: Sequence[Slot | None] = [None] * len(parts.names)
        with contextlib.suppress(TierDown):
            claimed = tier.ask(lending.claim, parts.sizes)
            if not all(claimed):
                tier.report("failures", "it has no room for a record. Raise its capacity.")
        parts, slots = parts.where(claimed), list(filter(None, claimed))
        try:
            self._count_unread(len(slots) - len(claimed))
            if slots:
                self._fill(parts, slots)
                tier.ask(lending.publish, parts.names, slots)
        except TierDown:
            return [False] * len(claimed)
        finally:
            tier.release(slots)
        tier.note_writes([(name, True) for name in itertools.filterfalse(tier.trusts, parts.names)])
        tier.count(bytes_saved=sum(parts.sizes))
        tier.observe("write_seconds", began)
        return list(map(bool, claimed))


def write(
    tiers: Sequence[Tier], names: Sequence[str], slots: Sequence[Slot], lease: Lease
) -> list[bool]:
    """Writes to all tiers at once. A record counts as stored if any of them took it."""
    began = time.monotonic()
    calls = [tier.start(tier.storage.write, names, slots, lease=lease) for tier in tiers]
    outcomes = []
    for tier, call in zip(tiers, calls, strict=True):
        try:
            errors = call.result()
        except TierDown:
            outcomes.append([False] * len(names))
            continue
        for error in filter(None, errors):
            tier.report("failures", f"cannot write a record: {error}")
        outcomes.append([error is None for error in errors])
        tier.count(bytes_saved=sum(s.nbytes for s, e in zip(slots, errors, strict=True) if not e))
        tier.observe("write_seconds", began)
    stored = [any(column) for column in zip(*outcomes, strict=True)]
    for tier, outcome in zip(tiers, outcomes, strict=True):
        rows = zip(names, outcome, stored, strict=True)
        tier.note_writes((name, here) for name, here, anywhere in rows if anywhere)
    return stored
