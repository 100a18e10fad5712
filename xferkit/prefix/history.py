"""What an instance has stored or loaded, so that it can tell an eviction from a new prompt.

No tier says all that it evicts, so the history is kept here. It answers a `Search` as if it were a
store that had lost nothing.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from xferkit.prefix.geometry import Geometry
from xferkit.prefix.keys import Prefixes
from xferkit.prefix.search import Hit, Search

# What became of a value. They take the place of tiers in a `Hit`.
STORED, REFUSED = "stored", "refused"

# A million values take about 70 MiB. The oldest are forgotten a generation at a time, which holds
# the caller for about a millisecond.
_GENERATIONS, _VALUES_A_GENERATION = 16, 1 << 16
_FIRST_ROUND = 1


class History:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        # What became of each value, by the hash of its key. The oldest generation comes first.
        self._generations: deque[dict[int, str]] = deque([{}], _GENERATIONS)

    def note(self, group: int, keys: Iterable[str], outcome: str) -> None:
        if len(self._generations[-1]) >= _VALUES_A_GENERATION:
            self._generations.append({})
        (suffix,) = _suffixes(group, 0)
        self._generations[-1].update({hash(key + suffix): outcome for key in keys})

    def search(self, prefixes: Prefixes, label: str, wanted: range) -> Hit:
        """The hit that a prompt would have, if all that was noted were stored."""
        search = Search(
            self._geometry, prefixes, label, (STORED, REFUSED), wanted, _FIRST_ROUND, _suffixes
        )
        rounds = search.run()
        try:
            keys, fallbacks = next(rounds)
            while True:
                keys, fallbacks = rounds.send(self._outcomes([*keys, *fallbacks]))
        except StopIteration:
            return search.hit()

    def _outcomes(self, keys: Sequence[str]) -> list[str | None]:
        hashes = list(map(hash, keys))
        wanted, found = set(hashes), dict[int, str]()
        for generation in self._generations:
            found.update((one, generation[one]) for one in generation.keys() & wanted)
        return list(map(found.get, hashes))


def _suffixes(group: int, shards: int) -> tuple[str, ...]:
    """One entry stands for a value's records on all ranks."""
    return (f"/{group}",)
