"""Which rank holds which layers and heads, and who sends what to whom."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

Heads = tuple[int, int]  # From, and up to but not including.


class Topology(msgspec.Struct, frozen=True, cache_hash=True):
    """An instance's ranks, numbered `stage * tp + position`."""

    tp: int
    # The layers of each pipeline stage, by KV group.
    stages: tuple[tuple[tuple[str, ...], ...], ...]
    # How many heads each group has over all ranks. A page that cannot be cut by head counts as
    # one head for each rank.
    heads: tuple[int, ...]

    @property
    def ranks(self) -> int:
        return self.tp * len(self.stages)

    def layers(self, rank: int, group: int) -> tuple[str, ...]:
        return self.stages[rank // self.tp][group]

    def heads_of(self, rank: int, group: int) -> Heads:
        first = rank % self.tp * self.heads[group] // self.tp
        return first, first + max(self.heads[group] // self.tp, 1)

    def shards(self, group: int) -> int:
        """How many different cuts of a group the ranks of a stage hold."""
        return min(self.tp, self.heads[group])

    def shards_for(self, rank: int, group: int, shards: int) -> list[Heads]:
        """Of a block that is cut into so many shards, those that have any of this rank's heads."""
        own = self.heads_of(rank, group)
        return [heads for heads in _cut(self.heads[group], shards) if _overlap(heads, own)]

    def is_first_replica(self, rank: int, group: int, hosts: Sequence[str]) -> bool:
        """Among the ranks of its own host, since a tier may be that host's alone."""
        return hosts[rank] not in hosts[rank - rank % (self.tp // self.shards(group)) : rank]

    def shardings(self, group: int) -> list[int]:
        """Every number of shards that an instance could have stored a group in, ours first."""
        total, own = self.heads[group], self.shards(group)
        return [own, *(n for n in range(1, total + 1) if total % n == 0 and n != own)]


class RankRoute(NamedTuple):
    source: int
    target: int
    layers: tuple[str, ...]
    heads: Heads


def _cut(total: int, shards: int) -> list[Heads]:
    return [(start, start + total // shards) for start in range(0, total, total // shards)]


def _overlap(a: Heads, b: Heads) -> Heads | None:
    first, end = max(a[0], b[0]), min(a[1], b[1])
    return (first, end) if first < end else None


@functools.lru_cache(maxsize=1024)
def record_suffix(group: int, layers: tuple[str, ...], heads: Heads) -> str:
    """Ends the key of the record that holds these layers and heads of one block."""
    stage = hashlib.sha256("\n".join(layers).encode()).hexdigest()[:16]
    return f"/group{group}/layers-{stage}/heads{heads[0]}-{heads[1]}"


@functools.lru_cache(maxsize=1024)
def record_suffixes(
    topology: Topology, group: int, shards: int, ranks: tuple[int, ...] = ()
) -> tuple[str, ...]:
    """Those of the records that make up one block, if it was stored in `shards` shards. If any of
    `ranks` has layers of the group, only those that these ranks would load."""
    if not any(topology.layers(rank, group) for rank in ranks):
        ranks = tuple(range(topology.ranks))
    suffixes = (
        record_suffix(group, layers, heads)
        for rank in ranks
        if (layers := topology.layers(rank, group))
        for heads in topology.shards_for(rank, group, shards)
    )
    return tuple(dict.fromkeys(suffixes))


@functools.lru_cache(maxsize=256)
def routes(source: Topology, target: Topology, group: int) -> tuple[RankRoute, ...]:
    """Gives each target rank each of its heads of each of its layers exactly once."""
    found, replicas = [], source.tp // source.shards(group)
    for rank in range(target.ranks):
        wanted = set(target.layers(rank, group))
        for number, stage in enumerate(source.stages):
            layers = tuple(name for name in stage[group] if name in wanted)
            for shard, held in enumerate(_cut(source.heads[group], source.shards(group))):
                if layers and (heads := _overlap(held, target.heads_of(rank, group))):
                    # Replicas share the work.
                    sender = number * source.tp + shard * replicas + rank % replicas
                    found.append(RankRoute(sender, rank, layers, heads))
    return tuple(found)
