"""Small request traces, and a tier that is called as the core calls it, which is quicker."""

import itertools
import random

import xferkit
from xferkit.store.record import names_of
from xferkit.tools.bench.replay import Request

BLOCKS = 320
RECORD = 8192
_SLOT = xferkit.Region(bytearray(RECORD)).slot(0, RECORD)


def documents_among_one_offs(count=700, seed=0):
    """A third of the prompts start with one of a few documents. No other block comes again."""
    chance, ids = random.Random(seed), itertools.count()
    documents = [list(itertools.islice(ids, 12)) for _ in range(20)]
    return [
        Request([*chance.choice(documents), next(ids)])
        if chance.random() < 1 / 3
        else Request(list(itertools.islice(ids, 12)))
        for _ in range(count)
    ]


def each_prompt_twice(count=300, seed=0):
    """The worst case for favouring what was used before: that is just what never comes again."""
    chance, timed = random.Random(seed), []
    for number in range(count):
        request = Request(list(range(12 * number, 12 * number + 12)))
        timed += [(number, request), (number + chance.expovariate(1 / 10), request)]
    return [request for _, request in sorted(timed, key=lambda pair: pair[0])]


def options_for(plugin, directory):
    if plugin == "file":
        return {"path": f"{directory}/store", "capacity": BLOCKS * RECORD}
    return {"directory": directory, "capacity": 2 * BLOCKS * (4096 + 65) + 3 * 4096}


def names(keys):
    return names_of(keys, [0] * len(keys))


class Bare:
    """A `Cache` for `replay`. With several tiers, they take requests in turn."""

    def __init__(self, *tiers):
        self._tiers = itertools.cycle(tiers)

    def load_prefix(self, keys):
        self.tier = next(self._tiers)
        found = [*self.tier.contains(names(keys)), False].index(False)
        self.tier.touch(names(keys[:found]))
        return found

    def save(self, keys):
        new = [*itertools.compress(names(keys), [not x for x in self.tier.contains(names(keys))])]
        self.tier.touch([name for name in names(keys) if name not in new])
        if hasattr(self.tier, "claim"):
            slots = self.tier.claim([RECORD] * len(new))
            self.tier.publish(new[::-1], slots)
            self.tier.release(slots)
        else:
            assert not any(self.tier.write(new[::-1], [_SLOT] * len(new)))
        self.tier.touch(names(keys))

    def touch(self, keys):
        self.tier.reorder(names(keys))
