"""The search alone, in stores that instances of any TP size have filled in any mix of forms."""

import random
from collections import Counter

import pytest

from tests.prefix.caches import BLOCK, geometry
from xferkit.prefix.keys import Prefixes, Prompt
from xferkit.prefix.search import Search
from xferkit.prefix.spans import Run, keys_of, lay_out

BLOCKS = 190
TIERS = ["memory", "file"]


def some_values(group, chance):
    """Single values, as the turns of a conversation leave them, less a few that were evicted."""
    values, start, end = [], 0, chance.randrange(BLOCKS)
    while start < end:
        stop = min(start + chance.randrange(1, 60), BLOCKS)
        blocks = Run(0, chance.choice([1, 2, 2, 2]), 1, start, stop)
        for run in lay_out(blocks, group, stop - chance.choice([0, 3, 20])):
            starts = range(run.start, run.stop, run.width)
            values += [run._replace(start=at, stop=at + run.width) for at in starts]
        start = stop
    return [value for value in values if chance.random() > 0.005]


def test_it_finds_the_longest_prefix_that_is_stored_in_any_form_and_each_block_once():
    cache, prefixes = geometry(tp=2), Prefixes(Prompt(range(BLOCKS * BLOCK + 1)), "model", BLOCK)

    def records(run):
        keys = keys_of(run, cache.groups[0], prefixes, "kv/")
        return {key + suffix for key in keys for suffix in cache.suffixes(0, run.shards)}

    for seed in range(200):
        chance = random.Random(seed)
        values = some_values(cache.groups[0], chance) + some_values(cache.groups[0], chance)
        stored = {}
        for value in values:
            stored |= dict.fromkeys(records(value), chance.choice(TIERS))
        covered = {block for value in values for block in range(value.start, value.stop)}
        first = chance.choice([0, chance.randrange(BLOCKS)])
        wanted = range(first * BLOCK, BLOCKS * BLOCK)
        search = Search(cache, prefixes, "kv/", TIERS, wanted, chance.choice([16, 128, 512]))
        rounds, tiers = search.run(), None
        with pytest.raises(StopIteration):
            for _ in range(1000):
                keys, fallbacks = rounds.send(tiers)
                tiers = list(map(stored.get, keys))
                tiers += [stored.get(key) if None in tiers else None for key in fallbacks]
        hit = search.hit()
        end = min(set(range(first, BLOCKS + 1)) - covered)
        assert hit.tokens == end * BLOCK, seed
        assert all(records(run) <= stored.keys() for run in hit.runs), seed
        blocks, tiers = [], Counter()
        for run in hit.runs:
            for start in range(run.start, run.stop, run.width):
                value = run._replace(start=start, stop=start + run.width)
                own = range(max(value.start, first), value.stop)
                blocks += own
                tiers[stored[min(records(value))]] += len(own) * BLOCK
        assert blocks == list(range(first, end)), seed
        assert hit.tokens_by_tier(wanted.start) == tiers, seed
