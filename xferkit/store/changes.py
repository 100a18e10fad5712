"""Writes and deletes, kept in order, so that an older value never replaces a newer one.

Three things could let it. Two calls on one record may overtake each other. A call that was
cancelled or ran out of time may land late. And a load that copies a record to a faster tier carries
bytes that were current only when it read them.
"""

import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from xferkit.regions import Slot
from xferkit.store.chunk import Mask, mask_of
from xferkit.store.loop import Budget, Loop, Pending
from xferkit.store.record import HEADER_BYTES, Kind
from xferkit.store.room import Room
from xferkit.store.tier import Tier, TierDown

_MAX_STALE = 1 << 16
_MAX_UNTOUCHED = 1 << 16
_NAMES_PER_CALL = 1024


class Watchers:
    """Tells loads which records are being saved or deleted meanwhile, in any tier."""

    def __init__(self) -> None:
        self._changing: dict[object, Sequence[str]] = {}
        self._watching: dict[object, set[str]] = {}

    @contextlib.contextmanager
    def changing(self, names: Sequence[str]) -> Iterator[None]:
        """Encloses a change of these records in all tiers."""
        self._changing[token := object()] = names
        for changed in self._watching.values():
            changed.update(names)
        try:
            yield
        finally:
            del self._changing[token]

    @contextlib.contextmanager
    def watch(self, names: Sequence[str]) -> Iterator[set[str]]:
        """Gives a set that grows to hold each of these records that is changed meanwhile."""
        changed = set(names).intersection(itertools.chain.from_iterable(self._changing.values()))
        self._watching[token := object()] = changed
        try:
            yield changed
        finally:
            del self._watching[token]


class OrderedTier(Tier):
    """A tier whose changes to one record take effect in the order they were asked for."""

    def __init__(self, loop: Loop, *arguments: Any) -> None:
        super().__init__(loop, *arguments)
        # For each record, the end of the last change that was asked for.
        self._last_change: dict[str, Pending[None]] = {}
        # Records whose last change this tier missed. It may hold an older value of them.
        self._stale: dict[str, None] = {}
        # The names of each copy from a slower tier that is under way, and what has changed since.
        self._copies: dict[object, tuple[set[str], set[str]]] = {}
        self._untouched = 0
        # The chunks that are being copied to it from the hub.
        self.behind = Budget(4)

    def trusts(self, names: Sequence[str]) -> Mask:
        """Which records this tier may be asked for."""
        overtaken = [copied & changed for copied, changed in self._copies.values()]
        if not (self._stale or any(overtaken)):
            return np.ones(len(names), np.bool_)
        hidden = set().union(*overtaken)
        return mask_of([name not in self._stale and name not in hidden for name in names])

    def fits(self, kinds: Sequence[Kind]) -> Mask:
        """Which values it could ever hold. Writing another would only evict all the rest."""
        capacity = self.backend.capacity
        if (
            capacity is None
            or max(map(attrgetter("nbytes"), kinds), default=0) < capacity // 2 - HEADER_BYTES
        ):
            return np.ones(len(kinds), np.bool_)
        return mask_of([kind.stored_bytes <= capacity for kind in kinds])

    def note(self, names: Iterable[str], *, current: bool) -> None:
        """Records whether this tier got the latest change of these records."""
        if not current:
            self._stale.update(dict.fromkeys(names))
            for name in list(itertools.islice(self._stale, max(len(self._stale) - _MAX_STALE, 0))):
                del self._stale[name]
        elif self._stale:
            for name in names:
                self._stale.pop(name, None)

    async def contains(self, names: Sequence[str]) -> Mask:
        """All False if the tier is down."""
        calls = [self._loop.spawn(self.call("contains", batch)) for batch in _batches(names)]
        try:
            found = [answer for call in calls for answer in await call]
        except TierDown:
            return np.zeros(len(names), np.bool_)
        return mask_of(found) & self.trusts(names)

    async def write(
        self, names: Sequence[str], slots: Sequence[Slot], room: Room, void: Callable[[], bool]
    ) -> Mask:
        """Gives which were stored. `void` says whether the caller has been told that its save did
        not happen. Such a write is not started, and if it lands all the same it is removed."""
        stored = np.zeros(len(names), np.bool_)
        async with self._in_order(names) as is_last:
            if not void():
                stored = await self._write(names, slots, room, void)
                self.note(itertools.compress(names, stored), current=True)
            if not (void() and stored.any()):
                return stored
            late = list(filter(is_last, itertools.compress(names, stored)))
        self.note(late, current=False)
        await self.delete(late)
        return stored

    async def copy(
        self, names: Sequence[str], slots: Sequence[Slot], room: Room, changed: set[str]
    ) -> None:
        """Writes records that a slower tier gave. No change waits for this: a record that is
        `changed` meanwhile is hidden, and then removed."""
        with self.hiding(names, changed):
            stored = await self._write(names, slots, room, lambda: not changed.isdisjoint(names))
            self.note(itertools.compress(names, stored), current=True)
            await self.delete([name for name in names if name in changed])

    @contextlib.contextmanager
    def hiding(self, names: Sequence[str], changed: set[str]) -> Iterator[None]:
        self._copies[token := object()] = (set(names), changed)
        try:
            yield
        finally:
            del self._copies[token]

    async def delete(self, names: Sequence[str]) -> bool:
        """Gives whether all are gone. A read-only tier is its writers' business, and passes."""
        if self.read_only:
            return True
        all_gone = True
        async with self._in_order(names):
            for batch in _batches(names):
                try:
                    errors = await self.call("delete", batch)
                except TierDown as down:
                    errors = [down] * len(batch)
                self.note(batch, current=True)
                self.note(itertools.compress(batch, errors), current=False)
                all_gone = all_gone and not any(errors)
        return all_gone

    async def touch(self, names: Sequence[str]) -> None:
        """Marks records as used, the first as the newest. A tier that is far behind skips it."""
        if not self.backend.evicts or self._untouched > _MAX_UNTOUCHED:
            return
        self._untouched += len(names)
        try:
            for batch in reversed(_batches(names)):
                await self.call("touch", batch)
                await self._loop.pause()
        except TierDown:
            pass
        finally:
            self._untouched -= len(names)

    async def _write(
        self, names: Sequence[str], slots: Sequence[Slot], room: Room, void: Callable[[], bool]
    ) -> Mask:
        began = time.monotonic()
        try:
            errors = await self.call("write", names, slots, room)
        except TierDown as down:
            if down.overdue:
                down.overdue.then(lambda: self._loop.spawn(self._remove_late(names, void)))
            return np.zeros(len(names), np.bool_)
        if failed := list(filter(None, errors)):
            self.report("failures", f"cannot write a record: {failed[0]}", len(failed))
        stored = mask_of([error is None for error in errors])
        self.count(bytes_saved=sum(slot.nbytes for slot in itertools.compress(slots, stored)))
        self.observe("write_seconds", began)
        return stored

    async def _remove_late(self, names: Sequence[str], void: Callable[[], bool]) -> None:
        """An overdue write has returned, and may have replaced what another connector wrote."""
        if void():
            self.note(names, current=False)
            async with self._in_order(names):
                # This call ignores the rest that the write's own failure has begun.
                await self._loop.within(self.timeout, self.backend.start("delete", names, None))

    @contextlib.asynccontextmanager
    async def _in_order(self, names: Sequence[str]) -> AsyncIterator[Callable[[str], bool]]:
        """Waits for earlier changes of these records. Gives a test for "none has come since"."""
        ended: Pending[None] = Pending()
        earlier = set(filter(None, map(self._last_change.get, names)))
        self._last_change.update(dict.fromkeys(names, ended))

        def is_last(name: str) -> bool:
            return self._last_change.get(name) is ended

        try:
            for change in earlier:
                await change
            yield is_last
        finally:
            for name in filter(is_last, names):
                del self._last_change[name]
            ended.set()


def _batches(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[at : at + _NAMES_PER_CALL] for at in range(0, len(names), _NAMES_PER_CALL)]
