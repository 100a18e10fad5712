"""Writes and deletes, kept in order, so that an older value never replaces a newer one.

Three things could cause that. Two calls on one record may overtake each other. A call that was
cancelled or ran out of time may land late. And a load that copies a record to a faster tier carries
bytes that were current only when it read them. This is about one connector's own calls, and
`copies.py` about its neighbours'.
"""

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from operator import and_, attrgetter, not_
from typing import Any

from xferkit.runtime.loop import Pending
from xferkit.store.backend import Method
from xferkit.store.chunk import MAX_RECORDS, Chunk, pick
from xferkit.store.order import Order
from xferkit.store.record import HEADER_BYTES, StoredKind, count_parts
from xferkit.store.room import Room
from xferkit.store.tier import Tier, TierDown

_MAX_STALE = 1 << 16
_MAX_UNTOUCHED = 1 << 16
# The pause before a failed removal is tried again doubles between these.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 300.0

# Gives those records of a write that ran out of time which need not be removed.
MayStay = Callable[[Chunk], Awaitable[Chunk]]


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

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._order = Order()
        # Records whose last change this tier missed. It may hold an older value of them.
        self._stale: dict[str, None] = {}
        self._removing_stale = False
        # The names of each copy from a slower tier that is under way, and what has changed since.
        self._copies: dict[object, tuple[set[str], set[str]]] = {}
        # The end of the last marking as used that was asked for. And for each method, the names
        # that wait for their turn, the newest last, with the end of that turn.
        self._touched: Pending[None] = Pending()
        self._touched.set()
        self._untouched: dict[Method, tuple[dict[str, None], Pending[None]]] = {}
        # Hears of records that have been used, the head of a prefix first.
        self.on_use: Callable[[Sequence[str]], None] = lambda names: None

    def trusts(self, names: Sequence[str]) -> list[bool]:
        """Which records this tier may be asked for."""
        overtaken = [copied & changed for copied, changed in self._copies.values()]
        if not (self._stale or any(overtaken)):
            return [True] * len(names)
        hidden = set().union(*overtaken)
        return [name not in self._stale and name not in hidden for name in names]

    def take_over(self, earlier: "OrderedTier") -> None:
        """Goes on hiding what the same tier had missed before it was opened anew."""
        self.hide(earlier._stale.copy())

    def hide(self, names: Iterable[str]) -> None:
        """As `drop_older`, but they are removed later, unless they are written first."""
        self._mark_stale(names)
        if self._stale:
            self._remove_stale_soon()

    def holds(self, nbytes: int) -> bool:
        """Whether a value could ever fit. Writing another would only evict all the rest."""
        capacity = self.backend.capacity
        return capacity is None or nbytes + count_parts(nbytes) * HEADER_BYTES <= capacity

    def fitting(self, chunk: Chunk, kinds: Sequence[StoredKind]) -> Chunk:
        """The records of those values that it `holds`. `kinds` has one for each key."""
        sizes = list(map(attrgetter("nbytes"), pick(kinds, chunk.owners)))
        if self.holds(max(sizes, default=0)):
            return chunk
        return chunk.where(list(map(self.holds, sizes)))

    async def contains(self, names: Sequence[str]) -> list[bool]:
        """False for a record that the tier could not look up."""
        return (await self.look_up(names))[0]

    async def look_up(self, names: Sequence[str]) -> tuple[list[bool], bool]:
        """As `contains`, and whether the tier has answered for all of them."""
        calls = [self._loop.spawn(self.call("contains", batch)) for batch in _batches(names)]
        try:
            found = [answer for call in calls for answer in await call]
        except TierDown:
            return [False] * len(names), False
        errors = []
        if not {*map(type, found)} <= {bool}:
            if errors := [one for one in found if isinstance(one, Exception)]:
                self.report("failures", f"cannot look a record up: {errors[0]}", len(errors))
            found = [not isinstance(one, Exception) and one for one in found]
        return list(map(and_, map(bool, found), self.trusts(names))), not errors

    async def write(
        self,
        method: Method,
        chunk: Chunk,
        room: Room,
        too_late: Callable[[], bool],
        may_stay: MayStay | None = None,
    ) -> Chunk:
        """Writes or publishes records, and gives those that were stored.

        Once it is `too_late`, the caller may have gone on to change these keys through another
        connector. So no write starts then, and one that lands is removed.
        """
        async with self._order.change(chunk.names):
            stored = chunk[:0] if too_late() else await self._write(method, chunk, room, may_stay)
            if too_late():
                await self._delete(stored.names)
        return stored

    async def copy(
        self,
        method: Method,
        chunk: Chunk,
        room: Room,
        too_late: Callable[[], bool],
        changed: set[str],
    ) -> None:
        """As `write`, for records that a slower tier gave. No change waits for this: a record that
        is `changed` meanwhile is hidden, and then removed."""
        self._copies[token := object()] = (set(chunk.names), changed)
        try:
            await self._write(method, chunk, room)
            await self.delete([name for name in chunk.names if name in changed or too_late()])
        finally:
            del self._copies[token]

    async def offer(
        self, method: Method, chunk: Chunk, room: Room, mark: int, changed: set[str]
    ) -> Chunk:
        """As `copy`, to a tier that is `Guarding`. Gives the records that it took."""
        began = time.monotonic()
        try:
            stored = chunk.where(await self.call(method, chunk.names, chunk.slots, mark, room=room))
        except TierDown:
            return chunk[:0]
        self._mark_current(name for name in stored.names if name not in changed)
        self.count(bytes_saved=sum(stored.sizes))
        self.observe("write_seconds", began)
        return stored

    async def delete(self, names: Sequence[str]) -> bool:
        """Gives whether all are gone. A read-only tier is left as it is, and gives True."""
        if self.read_only or not names:
            return True
        async with self._order.change(names):
            return await self._delete(names)

    async def drop_older(self, names: Sequence[str]) -> None:
        """For records that were saved to other tiers, but not to this one."""
        self._mark_stale(names)
        await self.delete(names)

    async def remove_stale(self) -> None:
        for batch in _batches(list(self._stale)):
            if not self.writable:
                return
            async with self._order.change(batch):
                await self._delete([name for name in batch if name in self._stale])
            await self._loop.pause()

    async def touch(self, names: Sequence[str], method: Method = "touch") -> None:
        """Marks records as used, the first as the newest. Calls that have to wait for an earlier
        one are merged, and a tier that is far behind skips them."""
        self.on_use(names)
        if not self.backend.evicts:
            return
        if method in self._untouched:
            waiting, ended = self._untouched[method]
            if len(waiting) < _MAX_UNTOUCHED:
                for name in waiting.keys() & names:
                    del waiting[name]
                waiting.update(dict.fromkeys(reversed(names)))
                await ended
            return
        earlier, ended = self._touched, Pending[None]()
        self._touched = ended
        try:
            if not earlier.done:
                self._untouched[method] = dict.fromkeys(reversed(names)), ended
                await earlier
                names = list(reversed(self._untouched.pop(method)[0]))
            for number, batch in enumerate(reversed(_batches(names))):
                if number:
                    await self._loop.pause()
                await self.call(method, batch)
        except TierDown:
            pass
        finally:
            ended.set()

    async def _write(
        self, method: Method, chunk: Chunk, room: Room, may_stay: MayStay | None = None
    ) -> Chunk:
        began = time.monotonic()
        try:
            errors = await self.call(method, chunk.names, chunk.slots, room=room)
        except TierDown as down:
            if down.overdue:
                down.overdue.then(lambda: self._loop.spawn(self._remove_overdue(chunk, may_stay)))
            return chunk[:0]
        stored = chunk
        if errors.count(None) < len(errors):
            failed = [error for error in errors if error is not None]
            self.report("failures", f"cannot write a record: {failed[0]}", len(failed))
            stored = chunk.where([error is None for error in errors])
        self._mark_current(stored.names)
        self.count(bytes_saved=sum(stored.sizes))
        self.observe("write_seconds", began)
        return stored

    async def _delete(self, names: Sequence[str]) -> bool:
        all_gone = True
        for batch in _batches(names):
            self._mark_stale(batch)
            try:
                errors = await self.call("delete", batch)
            except TierDown as down:
                errors = [down] * len(batch)
            self._mark_current(itertools.compress(batch, map(not_, errors)))
            all_gone = all_gone and not any(errors)
        if not all_gone:
            self._remove_stale_soon()
        return all_gone

    def _remove_stale_soon(self) -> None:
        """Only this connector hides a stale record, so it keeps trying to remove it."""
        if not (self._removing_stale or self.read_only):
            self._removing_stale = True
            self._remove_stale_after(max(self._settings.tier_rest, _FIRST_PAUSE))

    def _remove_stale_after(self, pause: float) -> None:
        """The pause is no task of the loop, since closing waits for those."""

        async def remove() -> None:
            await self.remove_stale()
            self._removing_stale = bool(self._stale)
            if self._stale:
                self._remove_stale_after(min(2 * pause, _LONGEST_PAUSE))

        if self.may_probe:
            self._loop.within(pause, Pending[None]()).then(lambda: self._loop.spawn(remove()))

    async def _remove_overdue(self, chunk: Chunk, may_stay: MayStay | None) -> None:
        """An overdue write has returned, and may have replaced what another connector wrote."""
        self._mark_stale(names := chunk.names)
        async with self._order.change(names):
            if may_stay:
                self._mark_current((kept := await may_stay(chunk)).names)
                if not (names := chunk.without(kept).names):
                    return
            # This call ignores the rest that the write's own failure has begun.
            call = self.backend.start("delete", names)
            if await self._loop.within(self._settings.timeout, call) and not call.error:
                self._mark_current(itertools.compress(names, map(not_, call.value)))
        if self._stale:
            self._remove_stale_soon()

    def _mark_stale(self, names: Iterable[str]) -> None:
        self._stale.update(dict.fromkeys(names))
        for name in list(itertools.islice(self._stale, max(len(self._stale) - _MAX_STALE, 0))):
            del self._stale[name]

    def _mark_current(self, names: Iterable[str]) -> None:
        if self._stale:
            for name in names:
                self._stale.pop(name, None)


def _batches(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[at : at + MAX_RECORDS] for at in range(0, len(names), MAX_RECORDS)]
