"""The jobs that move no bytes: finding keys, saying which to keep, and deleting them."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from itertools import compress

from xferkit.contracts.storage import Ranking
from xferkit.runtime.future import Fault
from xferkit.store.backend import Method
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import MAX_RECORDS, Chunk, pick
from xferkit.store.job import Job
from xferkit.store.record import names_of
from xferkit.store.tier import TierDown
from xferkit.store.tiers import Tiers


class Locate(Job[list[str | None]]):
    def __init__(self, tiers: Tiers, keys: list[str], fallbacks: list[str]) -> None:
        super().__init__(tiers)
        self._keys, self._first_fallback = keys + fallbacks, len(keys)

    async def run(self) -> list[str | None]:
        """The hub answers at once. The others are asked for the rest, all at the same time."""
        tiers, names = self.tiers, []
        for at in range(0, len(self._keys), 2 * MAX_RECORDS):
            if at:
                await self.loop.pause()
            keys = self._keys[at : at + 2 * MAX_RECORDS]
            names += names_of(keys, [0] * len(keys))
        found: list[str | None] = [None] * len(names)
        absent = list(range(len(names)))
        for asked in ([tiers.hub.tier], tiers.slow) if tiers.hub else (tiers.slow,):
            places, some = absent, pick(names, absent)
            answers = [self.loop.spawn(self._ask(tier, some)) for tier in asked if some]
            for tier, answer in zip(asked, answers, strict=False):
                for place in compress(places, await answer):
                    found[place] = found[place] or tier.name
                absent = [place for place in absent if not found[place]]
                if not absent or absent[0] >= self._first_fallback:
                    return found
        return found

    async def _ask(self, tier: OrderedTier, names: Sequence[str]) -> list[bool]:
        began, asked = time.monotonic(), tier.readable
        found, all_answered = await tier.look_up(names)
        if not all_answered:
            self.blame(tier, Fault.DOWN)
        if asked:
            tier.observe("lookup_seconds", began)
        return found


class LocateIn(Job[list[bool]]):
    def __init__(self, tiers: Tiers, tier: str, keys: list[str]) -> None:
        super().__init__(tiers)
        self._tier, self._keys = next(one for one in tiers.all if one.name == tier), keys

    async def run(self) -> list[bool]:
        found: list[bool] = []
        for keys in _batches(self._keys):
            if found:
                await self.loop.pause()
            names = names_of(keys, [0] * len(keys))
            answers = await self._tier.call("contains", names)
            found += map(all, zip(answers, self._tier.trusts(names), strict=True))
        return found


class Touch(Job[None]):
    def __init__(self, tiers: Tiers, sizes: Mapping[str, int]) -> None:
        super().__init__(tiers)
        self._keys, self._sizes = list(sizes), list(sizes.values())

    async def run(self) -> None:
        await self.tiers.touch(await self._names(), "reorder")

    async def _names(self) -> list[str]:
        """The one to keep longest comes first."""
        every, chunks = Chunk.of(self._keys, range(len(self._keys)), self._sizes), []
        for chunk in every.cut(1 << 62):
            chunks.append(chunk)
            if len(chunk.names) < len(every):
                await self.loop.pause()
        return Chunk.join(self._keys, chunks).newest_first()

    async def _tell_hub(self, method: Method, batches: list[list[str]], *more: object) -> None:
        """It is only advice, so a hub that is down misses it."""
        assert self.tiers.hub
        with contextlib.suppress(TierDown):
            for number, batch in enumerate(batches):
                if number:
                    await self.loop.pause()
                await self.tiers.hub.tier.call(method, batch, *more)


class MarkSpare(Touch):
    async def run(self) -> None:
        if ranking_of(self.tiers):
            await self._tell_hub("mark_spare", _batches(await self._names()))


class Retain(Touch):
    def __init__(
        self, tiers: Tiers, sizes: Mapping[str, int], seconds: float, share: float
    ) -> None:
        super().__init__(tiers, sizes)
        self._seconds, self._share = seconds, share

    async def run(self) -> None:
        """The head comes last, since earlier calls give way at the bound."""
        tiers, names, others = self.tiers, await self._names(), self.tiers.all
        if ranking_of(tiers):
            await self._tell_hub("retain", _batches(names)[::-1], self._seconds, self._share)
            others = tiers.slow
        if self._seconds:
            await tiers.each(tier.touch(names, "reorder") for tier in others)


def ranking_of(tiers: Tiers) -> Ranking | None:
    """The hub's storage, if it has that capability."""
    return tiers.hub.ranking if tiers.hub else None


def _batches(names: list[str]) -> list[list[str]]:
    return [names[at : at + MAX_RECORDS] for at in range(0, len(names), MAX_RECORDS)]


class Delete(Job[None]):
    def __init__(self, tiers: Tiers, keys: Sequence[str]) -> None:
        super().__init__(tiers)
        self._keys = keys

    async def run(self) -> None:
        async with self.tiers.key_order.change(self._keys):
            failed = await self.tiers.delete(await self._all_names())
        if failed:
            raise TierDown(f'storage "{failed[0]}" could not delete. See the log, and try again.')

    async def _all_names(self) -> list[str]:
        """A value's parts are numbered without gaps, so asking for ever more finds the end."""
        names = names_of(self._keys, [0] * len(self._keys))
        growing, count = list(self._keys), 1
        while growing:
            keys = [key for key in growing for _ in range(count)]
            asked = names_of(keys, list(range(count, 2 * count)) * len(growing))
            answers = await self.tiers.each(tier.contains(asked) for tier in self.tiers.all)
            found = list(map(any, zip(*answers, strict=True)))
            names += compress(asked, found)
            growing = list(dict.fromkeys(compress(keys, found)))
            count *= 2
        return names
