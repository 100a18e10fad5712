"""The accounts of a receiver's memory: who owns each slot, and how quarantined ones come back."""

from typing import Any

import attrs

from xferkit.contracts.push import Revoking
from xferkit.push.protocol.messages import MAX_FRAGMENT_BYTES, MAX_POOLS
from xferkit.runtime.pool import Pool
from xferkit.staging.regions import ALIGNMENT, Slot


@attrs.define(eq=False)
class Arena:
    """A pool that peers can write to. `number` is random, so no other boot has it."""

    number: int
    pool: Pool
    descriptor: bytes
    revoking: Revoking | None
    endpoint: Any = None  # The driver's transport object.
    # Grants that have not ended, or that a copy still reads.
    in_use: int = 0
    # Whether it has a slot that only retiring it can bring back.
    tainted: bool = False


@attrs.define(eq=False)
class Grant:
    arena: Arena
    slot: Slot
    token: bytes
    # Counts the push that owns it, and each check under way.
    holders: int = 1
    lost: bool = False


class Arenas:
    """Slots come from the current arena. Earlier ones stay until their sound grants have ended."""

    def __init__(self, first: Arena) -> None:
        self.capacity = first.pool.capacity
        quarter = self.capacity // 4 // ALIGNMENT * ALIGNMENT
        self.on_host = first.pool.region.on_host
        self.fragment_bytes = min(max(quarter, ALIGNMENT), MAX_FRAGMENT_BYTES)
        self.current: Arena | None = first
        self.open = {first.number: first}

    def take(self, nbytes: int, *, for_a_peer: bool = True) -> Grant | None:
        arena = self.current
        if arena is None or (slot := arena.pool.try_take(nbytes)) is None:
            return None
        arena.in_use += 1
        revoking = arena.revoking if for_a_peer else None
        return Grant(arena, slot, revoking.grant([slot])[0] if revoking else b"")

    def end(self, grant: Grant, *, doubt: bool) -> None:
        """Takes the slot from its push. In `doubt`, a write may still land in it."""
        arena = grant.arena
        if arena.revoking:
            if grant.token:
                arena.revoking.revoke([grant.token])
        elif doubt:
            grant.lost = arena.tainted = True
            arena.pool.quarantine(grant.slot)
        self.let_go(grant)

    def let_go(self, grant: Grant) -> None:
        grant.holders -= 1
        if not grant.holders:
            grant.arena.in_use -= 1
            if not grant.lost:
                grant.arena.pool.give(grant.slot)

    def take_retired(self) -> list[Arena]:
        """The tainted arenas that nothing uses any more, for the driver to close."""
        retired = [arena for arena in self.open.values() if arena.tainted and not arena.in_use]
        for arena in retired:
            del self.open[arena.number]
            if arena is self.current:
                self.current = None
        return retired

    @property
    def need_another(self) -> bool:
        return (self.current is None or self.current.tainted) and len(self.open) < MAX_POOLS

    @property
    def need_upkeep(self) -> bool:
        return self.need_another or any(a.tainted and not a.in_use for a in self.open.values())

    def take_all(self) -> list[Arena]:
        arenas, self.open, self.current = list(self.open.values()), {}, None
        return arenas

    def add(self, arena: Arena) -> None:
        self.current = self.open[arena.number] = arena

    def stats(self) -> dict[str, int]:
        pools = [arena.pool.stats() for arena in self.open.values()]
        names = ("pool_used_bytes", "quarantined_bytes")
        return {"pool_bytes": self.capacity} | {n: sum(one[n] for one in pools) for n in names}
