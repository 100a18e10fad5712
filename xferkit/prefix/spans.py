"""How a request's blocks are grouped into stored values.

A block is a value of its own, unless it is small. Then a prompt's blocks are stored in *spans* of
256 tokens, so that a rank with one KV head does not write thousands of small records. Spans start
at the same tokens under every TP size, so any instance finds another's.

A span is found only by a prompt that has all of its tokens. So the first 1,024 tokens, where that
could cost much of a hit, stay single blocks. So do a prompt's tail and the answer,
also when they come back within the prompt of a chat's next turn.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xferkit.prefix.groups import Group, GroupKind
from xferkit.prefix.keys import Prefixes

SPAN_TOKENS = 256
SINGLE_TOKENS = 1024
# A span of larger blocks would be cut into nearly as many records as it has blocks.
MAX_SMALL_BLOCK_BYTES = 2 << 20


class Run(NamedTuple):
    """Blocks `start` to `stop` of a request in one KV group, stored `width` to a value, and cut by
    head into so many `shards`. A *tail* is one block that counts only up to token `tail`, for a hit
    that ends inside it."""

    group: int
    shards: int
    width: int
    start: int
    stop: int
    tail: int = 0

    @property
    def values(self) -> int:
        return (self.stop - self.start) // self.width

    def first(self, values: int) -> "Run":
        return self._replace(stop=min(self.start + values * self.width, self.stop))

    def covering(self, blocks: range) -> "Run":
        """Its values that hold any of these blocks."""
        start = max(blocks.start - (blocks.start - self.start) % self.width, self.start)
        stop = min(blocks.stop + (self.start - blocks.stop) % self.width, self.stop)
        return self._replace(start=start, stop=max(start, stop))


def span_width(group: Group) -> int:
    return max(SPAN_TOKENS // group.block_size, 1) if group.kind is GroupKind.FULL else 1


def first_span(group: Group) -> int:
    """The block at which spans begin."""
    width = span_width(group)
    return -(-SINGLE_TOKENS // (group.block_size * width)) * width


def lay_out(blocks: Run, group: Group, spans_until: int) -> list[Run]:
    """Regroups a run of single blocks. Spans end by block `spans_until`, and the blocks of a span
    that is not complete yet are left out."""
    width = span_width(group)
    first = max(-(-blocks.start // width) * width, first_span(group))
    last = spans_until // width * width
    runs = [blocks]
    if width > 1 and first < min(last, blocks.stop):
        stop = min(blocks.stop // width * width, last)
        runs = [blocks._replace(stop=first), blocks._replace(width=width, start=first, stop=stop)]
        runs.append(blocks._replace(start=last))
    return [run for run in runs if run.start < run.stop]


def split_spans(runs: Iterable[Run], is_single: Callable[[int], bool]) -> list[Run]:
    """Takes apart those spans for whose last block `is_single` holds."""
    parts: list[Run] = []
    for run in runs:
        if run.width == 1:
            parts.append(run)
            continue
        start, last_blocks = run.start, range(run.start + run.width - 1, run.stop, run.width)
        for single, alike in itertools.groupby(last_blocks, is_single):
            stop = max(alike) + 1
            parts.append(run._replace(width=1 if single else run.width, start=start, stop=stop))
            start = stop
    return parts


def keys_of(run: Run, group: Group, prefixes: Prefixes, label: str) -> list[str]:
    """The key of each value. Each rank adds a suffix for its own layers and heads."""
    if run.tail:
        return [label + prefixes.name(run.tail)]
    size, tokens = group.block_size, run.width * group.block_size
    names = prefixes.names(range(run.start * size + tokens, run.stop * size + 1, tokens))
    span = f"/span{run.width}" if run.width > 1 else ""
    return [f"{label}{name}{span}" for name in names]


def ending_at(tokens: int, number: int, group: Group, shards: int) -> Run:
    """The block that holds the last of so many tokens, as a tail if it could hold more."""
    index = (tokens - 1) // group.block_size
    return Run(number, shards, 1, index, index + 1, tokens if tokens % group.block_size else 0)


def consecutive(group: int, shards: int, blocks: Sequence[int]) -> list[Run]:
    """Runs of single blocks that together hold just these, which are in order."""
    runs: list[Run] = []
    for _, alike in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        own = [block for _, block in alike]
        runs.append(Run(group, shards, 1, own[0], own[-1] + 1))
    return runs
