"""Keeps tiers in agreement while several connectors change them.

A record that is copied from one tier to another was current only when it was read. Meanwhile a
neighbour may have saved, deleted or purged its key, and connectors do not hear of each other. Two
rules keep the older value from staying:

- Whoever copies a record looks at its source again once the copy has landed, and takes the copy
  back if the source has changed.
- Whoever changes a record deals with the faster tiers after the slower ones have changed.

So a copy that lands before the change ends is removed by it, and one that lands later is taken
back. A hub that is `Guarding` needs no second look at a slower tier, since it refuses a late copy.
"""

from collections.abc import Mapping, Sequence

from xferkit.errors import DeadlineExceeded
from xferkit.store.changes import OrderedTier
from xferkit.store.chunk import Chunk
from xferkit.store.plugin import SEAL_BYTES
from xferkit.store.tier import TierDown
from xferkit.store.tiers import Tiers

# The start of each record, by its name. It has the header's checksum, so it differs for each save.
Seals = Mapping[str, bytes]


def seals_of(chunk: Chunk) -> Seals:
    """Take them while the records still lie in their room."""
    starts = (bytes(slot.runs[0].view[:SEAL_BYTES]) for slot in chunk.slots)
    return dict(zip(chunk.names, starts, strict=True))


async def still_in(tiers: Tiers, source: OrderedTier, chunk: Chunk) -> Chunk:
    """A quick look before a copy: the records that their source seems to hold as they are."""
    if not source.lists:
        return chunk.where(await source.contains(chunk.names))
    changed = await _changed_in(tiers, source, chunk, seals_of(chunk), if_down=chunk.names)
    return chunk.where([name not in changed for name in chunk.names])


async def confirm_copies(tiers: Tiers, source: OrderedTier, chunk: Chunk, seals: Seals) -> None:
    """Follows a copy to the faster tiers. What cannot be confirmed is taken back too."""
    changed = await _changed_in(tiers, source, chunk, seals, if_down=chunk.names)
    await _remove(tiers.all[: tiers.all.index(source)], changed)


async def confirm_save(tiers: Tiers, taken: Mapping[OrderedTier, Chunk], seals: Seals) -> None:
    """Follows a save that wrote to several tiers at once. Where one of them now holds something
    else, a copy or a rival save has come between, and only the slowest tier keeps its record."""
    asked = [tier for tier in taken if len(taken[tier])]
    looks = (_changed_in(tiers, tier, taken[tier], seals, if_down=()) for tier in asked)
    for tier, changed in zip(asked, await tiers.each(looks), strict=True):
        await _remove(tiers.all[:-1][: tiers.all.index(tier) + 1], changed)


async def _remove(faster: Sequence[OrderedTier], names: set[str]) -> None:
    for tier in reversed(faster) if names else ():
        await tier.drop_older(list(names))


async def _changed_in(
    tiers: Tiers, tier: OrderedTier, chunk: Chunk, seals: Seals, *, if_down: Sequence[str]
) -> set[str]:
    """The names under which the tier holds another record, or none. If it cannot say, `if_down`."""
    try:
        if tier.lists:
            found = await tier.call("read_seals", chunk.names)
        else:
            found = await _read_whole(tiers, tier, chunk)
    except (TierDown, DeadlineExceeded):  # The second says that the pool had no room.
        return set(if_down)
    return {name for name, seal in zip(chunk.names, found, strict=True) if seal != seals[name]}


async def _read_whole(tiers: Tiers, tier: OrderedTier, chunk: Chunk) -> list[bytes | None]:
    """For a tier that cannot give a record's start alone. The caller must hold no room."""
    await tiers.reading.take(chunk.nbytes)
    try:
        with await tiers.pool.take(chunk) as room:
            sizes = await tier.call("read", chunk.names, room.chunk.slots, room=room)
            # A record may be shorter than its slot. Bytes that it did not fill are no seal.
            whole = (
                not isinstance(size, Exception | None) and SEAL_BYTES <= size <= most
                for size, most in zip(sizes, chunk.sizes, strict=True)
            )
            return list(map(seals_of(room.chunk.where(list(whole))).get, chunk.names))
    finally:
        tiers.reading.give(chunk.nbytes)
