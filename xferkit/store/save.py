"""A save: gather each chunk into slots, seal its records, and write them to every tier."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

from xferkit.contracts.storage import Lending
from xferkit.memory import Piece, Slot, Value
from xferkit.store import record
from xferkit.store.job import Job, Lane, Shared
from xferkit.store.record import HEADER_BYTES, PART_BYTES, Kind
from xferkit.store.tier import Lease, Tier, TierDown

# More parts than any save has. The true number takes its place when the plan is complete.
_UNPLANNED = 1 << 60


@attrs.define(eq=False)
class Part:
    key: str
    encoded_key: bytes
    value: Value
    kind: Kind
    number: int
    name: str
    size: int


class Save(Job[Part, dict[str, bool]]):
    def __init__(
        self, shared: Shared, lane: Lane, values: Mapping[str, Value], overwrite: bool
    ) -> None:
        super().__init__(shared, lane, shared.stager.fences(values.values()))
        # Set once the caller's values have been read, which is before they are stored.
        self.read = threading.Event()
        self.add_done_callback(lambda _: self.read.set())
        self._values = values
        self._overwrite = overwrite
        self._save_id = int.from_bytes(os.urandom(8), "little")
        # Filled by the plan: every record, the oldest first, and those of values that have several.
        self._order: list[str] = []
        self._names: dict[str, list[str]] = {}
        self._nbytes: dict[str, int] = {}
        self._lock = threading.Lock()  # Guards the three below.
        self._unread = _UNPLANNED
        self._failed: set[str] = set()
        self._skipped: set[str] = set()

    def start(self) -> "Save":
        self.add(self._plan())
        return self

    def run(self, chunk: list[Part], deadline: float) -> None:
        self.await_caller(deadline)
        tiers = self.shared.tiers
        if len(tiers) == 1 and tiers[0].lending:
            stored = self._write_in_place(tiers[0], tiers[0].lending, chunk)
        elif all(tier.resting for tier in tiers):
            self._count_unread(-len(chunk))
            stored = [False] * len(chunk)
        else:
            with Lease(self.shared.pool, [part.size for part in chunk], deadline) as lease:
                self._fill(chunk, lease.slots)
                stored = write(tiers, [part.name for part in chunk], lease.slots, lease)
        if not all(stored):
            with self._lock:
                self._failed.update(p.key for p, ok in zip(chunk, stored, strict=True) if not ok)

    def finish(self) -> dict[str, bool]:
        tiers = self.shared.tiers
        keys = list(self._values)
        # A value larger than a store evicts its own parts, and a part may have failed.
        split = [key for key in self._names if key not in self._skipped]
        if names := [name for key in split for name in self._names[key]]:
            present = {
                n for t in tiers for n, ok in zip(names, t.contains(names), strict=True) if ok
            }
            self._failed.update(key for key in split if not present.issuperset(self._names[key]))
        if torn := [name for key in split if key in self._failed for name in self._names[key]]:
            for tier in tiers:
                tier.delete(torn)
        for tier in tiers:
            tier.touch(self._order[::-1])
        saved = [key for key in keys if key not in self._failed and key not in self._skipped]
        self.shared.metrics.count(
            saves=len(saved),
            failed_saves=len(self._failed),
            bytes_saved=sum(map(self._nbytes.__getitem__, saved)),
        )
        self.shared.metrics.observe("save_seconds", time.monotonic() - self.started_at)
        return {key: key not in self._failed for key in keys}

    def release(self) -> None:
        self._values = {}

    def _plan(self) -> Iterator[Part]:
        """Last key first: if the store overflows meanwhile, a prefix keeps its head. And a value's
        first part last, since that is the one that `contains` looks for."""
        if not self._overwrite:
            keys = list(self._values)
            heads = [record.name_of(record.encode_key(key)) for key in keys]
            found = zip(keys, *(tier.contains(heads) for tier in self.shared.tiers), strict=True)
            self._skipped = {key for key, *everywhere in found if all(everywhere)}
        kinds, planned = record.Kinds(), 0
        for key, value in reversed(list(self._values.items())):
            encoded, kind = record.encode_key(key), kinds.of(value)
            self._nbytes[key] = kind.nbytes
            if kind.parts == 1:
                self._order.append(name := record.name_of(encoded))
                if key not in self._skipped:
                    planned += 1
                    yield Part(key, encoded, value, kind, 0, name, HEADER_BYTES + kind.nbytes)
                continue
            names = self._names[key] = [record.name_of(encoded, n) for n in range(kind.parts)]
            # The first part is marked oldest, so it goes first and `contains` stays true to it.
            self._order += names
            if key not in self._skipped:
                planned += kind.parts
                for number in range(kind.parts - 1, -1, -1):
                    size = HEADER_BYTES + kind.part_bytes(number)
                    yield Part(key, encoded, value, kind, number, names[number], size)
        self._count_unread(planned - _UNPLANNED)

    def _count_unread(self, change: int) -> None:
        with self._lock:
            self._unread += change
            if not self._unread:
                self.read.set()

    def _fill(self, parts: Sequence[Part], slots: Sequence[Slot]) -> None:
        pieces = [
            Piece(part.value, part.number * PART_BYTES, payload(slot, part.size))
            for part, slot in zip(parts, slots, strict=True)
        ]
        with self.copying():
            checksums = self.shared.stager.gather(pieces)
        self._count_unread(-len(parts))
        for part, slot, checksum in zip(parts, slots, checksums, strict=True):
            header = (part.kind, part.number, checksum, self._save_id, part.encoded_key)
            record.write_header(slot.view, part.name, header)

    def _write_in_place(self, tier: Tier, lending: Lending, chunk: list[Part]) -> list[bool]:
        began = time.monotonic()
        claimed: Sequence[Slot | None] = [None] * len(chunk)
        with contextlib.suppress(TierDown):
            claimed = tier.ask(lending.claim, [part.size for part in chunk])
        parts = [part for part, slot in zip(chunk, claimed, strict=True) if slot]
        slots = [slot for slot in claimed if slot]
        if len(parts) < len(chunk):
            self._count_unread(len(parts) - len(chunk))
            tier.report("failures", "it has no room for a record. Raise its capacity.")
        try:
            self._fill(parts, slots)
            tier.ask(lending.publish, [part.name for part in parts], slots)
        except TierDown:
            return [False] * len(chunk)
        finally:
            tier.release(slots)
        tier.count(bytes_saved=sum([part.size for part in parts]))
        tier.observe("write_seconds", began)
        return [slot is not None for slot in claimed]


def payload(slot: Slot, size: int) -> Slot:
    """Where the payload lies in a slot that holds a record of `size` bytes."""
    return Slot(slot.region, slot.offset + HEADER_BYTES, size - HEADER_BYTES)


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
