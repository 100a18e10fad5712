"""Which blocks go in which push. Both sides work that out, and must agree.

A *cut* is a count of a prompt's tokens, and the blocks between two cuts are one push for each KV
group and route. Prefill makes a cut for each of its steps, and the last is at the prompt's end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xferkit.prefix.geometry import Geometry
from xferkit.prefix.groups import GroupKind

# The cuts before the last are multiples of this, so that short steps do not make tiny pushes.
GRAIN = 256


class BlockRun(NamedTuple):
    group: int
    # The numbers of the blocks within their request.
    blocks: range


def between(geometry: Geometry, local: int, tokens: int, start: int, stop: int) -> list[BlockRun]:
    """Of what takes a request from `local` to `tokens`, the part between two cuts."""
    runs = []
    for number, group in enumerate(geometry.groups):
        needed = geometry.needed(number, local, tokens)
        end = needed.stop if stop == tokens else min(needed.stop, stop // group.block_size)
        if group.kind is GroupKind.RING:  # Every step writes to its one block.
            if stop == tokens:
                runs.append(BlockRun(number, needed))
        elif blocks := range(max(needed.start, start // group.block_size), end):
            runs.append(BlockRun(number, blocks))
    return runs


def are_sound(cuts: Sequence[int], tokens: int) -> bool:
    return list(cuts) == sorted(set(cuts)) and all(0 < cut <= tokens for cut in cuts)
