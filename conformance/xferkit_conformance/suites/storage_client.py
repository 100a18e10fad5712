"""Drives a storage plugin as the core does, in terms of bytes."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import xferkit
from xferkit import Region, Slot
from xferkit_conformance.data import MIB, expect_bytes, pattern, poison
from xferkit_conformance.failures import expect
from xferkit_conformance.suites.common import expect_success, one_each
from xferkit_conformance.trial import Trial

POOL = 24 * MIB
_PAGE = 4096
_GUARD = 64

Records = Mapping[str, bytes | None]


class Client:
    def __init__(
        self, trial: Trial, *, foreign: bool = False, changes: Mapping[str, Any] | None = None
    ) -> None:
        """With `foreign`, the pool is not the plugin's own, as for any tier but the first."""
        self._trial = trial
        self.storage = trial.open(changes=changes)
        own = trial.offers(self.storage, xferkit.Allocating) and not foreign
        self.region: Region = self.storage.allocate(POOL) if own else Region.allocate(POOL)
        if trial.offers(self.storage, xferkit.Registering):
            self.storage.register(self.region)
        self._arena = self.region.slot(0, POOL)

    def split(self, count: int) -> list[Self]:
        """Clients of the same object, each with a part of the pool, for as many threads."""
        share = POOL // count // _PAGE * _PAGE
        parts = [copy.copy(self) for _ in range(count)]
        for index, part in enumerate(parts):
            part._arena = self.region.slot(index * share, share)
        return parts

    def slots(self, sizes: Sequence[int], skew: int = 0) -> list[Slot]:
        """Slots `skew` bytes past a page. They are poisoned, and so is the space between them."""
        slots, at = [], _PAGE
        for size in sizes:
            slots.append(self._arena.cut(at + skew, size))
            at += -(-(skew + size + _GUARD) // _PAGE) * _PAGE
        self._arena.view[:at] = poison(at)
        return slots

    def filled(self, values: Sequence[bytes], skew: int = 0) -> list[Slot]:
        slots = self.slots([len(value) for value in values], skew)
        for slot, value in zip(slots, values, strict=True):
            slot.view[:] = value
        return slots

    def expect_guards(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            end = slot.offset + slot.nbytes
            for side, start in (("before", slot.offset - _GUARD // 2), ("after", end)):
                found = bytes(self.region.view[start : start + _GUARD // 2])
                what = f"the bytes {side} a slot of {slot.nbytes}"
                expect_bytes(found, poison(_GUARD // 2), what)

    def put(self, records: Mapping[str, bytes], skew: int = 0) -> None:
        slots = self.filled(list(records.values()), skew)
        expect_success("write", self.storage.write(list(records), slots), slots)

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Any]:
        sizes = one_each("read", self.storage.read(names, slots), names)
        for size in sizes:
            fits = size is None or isinstance(size, Exception) or hasattr(size, "__index__")
            expect(fits, f"read() gave {size!r:.80}, not a size, None or an exception")
        return sizes

    def get(self, names: Sequence[str], rooms: Sequence[int], skew: int = 0) -> list[bytes | None]:
        slots = self.slots(rooms, skew)
        found = []
        for slot, size in zip(slots, self.read(names, slots), strict=True):
            expect(not isinstance(size, Exception), f"read() gave {size!r:.300}")
            room = slot.nbytes
            expect((size or 0) <= room, f"read() gave {size} for a record of {room} bytes at most")
            found.append(None if size is None else bytes(slot.view[:size]))
        return found

    def contains(self, names: Sequence[str]) -> list[bool]:
        answers = one_each("contains", self.storage.contains(names), names)
        for answer in answers:
            expect(not isinstance(answer, Exception), f"contains() gave {answer!r:.300}")
        return list(map(bool, answers))

    def delete(self, names: Sequence[str]) -> None:
        expect_success("delete", self.storage.delete(names), names)

    def expect(self, records: Records, when: str, skew: int = 0, room: int = 0) -> None:
        """The store holds exactly these. None stands for an absent record."""
        names = list(records)
        rooms = [max(len(value or b"?"), room) for value in records.values()]
        answers = zip(names, self.get(names, rooms, skew), self.contains(names), strict=True)
        for index, (name, found, there) in enumerate(answers):
            what = f"{when}, record {index} of {len(names)}"
            expect_bytes(found, records[name], what)
            expect(there == (found is not None), f"{what}: contains() is {there}, unlike read()")

    def rewrite_repeatedly(
        self, names: Sequence[str], sizes: Sequence[int], rounds: int | None
    ) -> None:
        """Writes `versions(sizes)` in turn, with as little as possible between two writes.

        The last name is deleted each time, so that it is always being written anew.
        """
        slots = self.filled(versions(sizes))
        for turn in itertools.islice(itertools.count(), rounds):
            self.storage.write(names, [slots[turn % len(slots)]] * len(names))
            if len(names) > 1:
                self.storage.delete(names[-1:])

    def close(self) -> None:
        self.storage.close()


def versions(sizes: Sequence[int]) -> list[bytes]:
    return [pattern(index, size) for index, size in enumerate(sizes)]
