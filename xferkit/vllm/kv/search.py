"""Finds the longest prefix of a request that every rank can load for every KV group.

A search is a generator, so that it runs on whichever thread has time for it. It yields keys, and is
sent the tier that holds each of them, or None.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.groups import Kind
from xferkit.vllm.kv.keys import Prefixes
from xferkit.vllm.kv.request import Hit
from xferkit.vllm.kv.shards import record_suffixes
from xferkit.vllm.kv.spans import Run, consecutive, first_span, lay_out, span_width

T = TypeVar("T")
Rounds = Generator[list[str], Sequence[str | None], T]

_GROWTH = 32
_MAX_KEYS = 4096
# Hashing this many blocks takes about a millisecond.
_BLOCKS_AT_ONCE = 1024


class Search:
    def __init__(
        self, engine: Engine, prefixes: Prefixes, local: int, tokens: int, first_round: int
    ) -> None:
        """Most searches miss at once, so the `first_round` asks for only that many values."""
        self._engine, self._prefixes = engine, prefixes
        self._local, self._tokens, self._first_round = local, tokens, first_round
        self._label = engine.key_label
        self._runs: list[Run] = []
        # For each tier, the tokens that it holds and the first of them.
        self._held: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        # The last token is always computed, for its logits.
        self.longest = (tokens - 1) // engine.hit_tokens * engine.hit_tokens

    @property
    def found(self) -> int:
        """How many values it has found."""
        return sum(run.values for run in self._runs)

    def run(self) -> Rounds[None]:
        self._limit = self.longest
        groups = list(enumerate(self._engine.groups))
        for number, group in groups:
            if group.kind is Kind.FULL:
                blocks = yield from self._follow(number)
                self._limit = min(self._limit, blocks * group.block_size)
        for number, group in groups:
            if group.kind is not Kind.FULL:
                yield from self._survey(number)

    def hit(self, slow_tiers: Sequence[str], worth_loading: Callable[[str, int], bool]) -> Hit:
        """The result of `run`. It ends before any of the slow tiers that is not worth loading."""
        limit, needed = self._limit, []
        for tier in filter(self._held.__contains__, slow_tiers):
            if worth_loading(tier, self._held[tier]):
                needed.append(tier)
            else:
                limit = min(limit, self._first[tier])
        end = self._last_whole(limit)
        slowest = next((tier for tier in needed[::-1] if self._first[tier] < end), None)
        return Hit(end, tuple(self._runs), slowest, self._held[slowest] if slowest else 0)

    def _follow(self, number: int) -> Rounds[int]:
        """Full attention needs every block. Gives the first one that is not stored.

        It expects the blocks to be stored as this instance would store them. Where they are not, it
        goes on in whichever other form has the next block.
        """
        engine, size = self._engine, self._engine.groups[number].block_size
        position, stop = self._local // size, self._limit // size
        own = (engine.topology.shards(number), engine.uses_spans[number])
        forms = list(itertools.product(engine.topology.shardings(number), (own[1], not own[1])))
        form, count, tried, uncertain = own, self._first_round, {own}, True
        while position < stop:
            runs = self._plan(number, form, position, stop, count)
            others = {
                run: other
                for other in reversed(forms if uncertain else ())
                if other not in tried
                and (run := self._plan(number, other, position, stop, 1)[0]) != runs[0].first(1)
            }
            found, present = yield from self._ask(runs, list(others))
            if found == runs:
                position, uncertain = runs[-1].stop, False
                count = min(count * _GROWTH, max(_MAX_KEYS // engine.topology.ranks, 1))
            elif found or not uncertain:
                position = found[-1].stop if found else position
                count, tried, uncertain = 1, {form}, True
            elif present:
                form = min((others[run] for run in present), key=forms.index)
                count = self._first_round
                tried.add(form)
            else:
                break
        return position

    def _plan(
        self, number: int, form: tuple[int, bool], position: int, stop: int, count: int
    ) -> list[Run]:
        """Up to `count` values from the one that holds block `position`, if stored in this form."""
        group, (shards, spans) = self._engine.groups[number], form
        runs = [Run(number, shards, 1, position, stop)]
        if spans:
            known, width = self._tokens // group.block_size, span_width(group)
            start = position - position % width if position >= first_span(group) else position
            runs = lay_out(Run(number, shards, 1, start, known), group, known)
        planned = []
        for run in runs:
            if (run := run.covering(range(position, stop)).first(count)).values:
                planned.append(run)
                count -= run.values
        return planned

    def _ask(self, runs: list[Run], others: list[Run]) -> Rounds[tuple[list[Run], list[Run]]]:
        """Gives the runs up to their first missing value, and those of the `others` that have a
        first record."""
        for run in (*runs, *others):
            yield from self._hash(run)
        keys: list[str] = []
        for run in runs:
            keys += self._keys(run)
        tiers = yield keys + [self._keys(run)[0] for run in others]
        found, at = [], 0
        for run in runs:
            each = len(self._suffixes(run))
            own, at = tiers[at : at + each * run.values], at + each * run.values
            whole = run.first(own.index(None) // each) if None in own else run
            if whole.values:
                found.append(whole)
                self._note(whole, own[: each * whole.values])
            if whole != run:
                break
        return found, list(itertools.compress(others, tiers[len(keys) :]))

    def _survey(self, number: int) -> Rounds[None]:
        """A window or a state needs only some blocks, and any may be missing."""
        size = self._engine.groups[number].block_size
        missing = list(range(self._local // size, self._limit // size))
        for shards in self._engine.topology.shardings(number):
            if not missing:
                return
            runs = consecutive(number, shards, missing)
            yield from self._hash(runs[-1])
            tiers = yield [key for run in runs for key in self._keys(run)]
            each = len(self._suffixes(runs[0]))
            stored = {
                block: own
                for at, block in enumerate(missing)
                if None not in (own := tiers[at * each : (at + 1) * each])
            }
            missing = [block for block in missing if block not in stored]
            for run in consecutive(number, shards, list(stored)):
                self._runs.append(run)
                if all(group.kind is not Kind.FULL for group in self._engine.groups):
                    self._note_tiers(
                        run, [t for b in range(run.start, run.stop) for t in stored[b]]
                    )

    def _last_whole(self, limit: int) -> int:
        """The most tokens, up to `limit`, for which every group has the blocks that it needs."""
        engine, step = self._engine, self._engine.hit_tokens
        stored = {n: set[int]() for n, g in enumerate(engine.groups) if g.kind is not Kind.FULL}
        for run in self._runs:
            if run.group in stored:
                stored[run.group].update(range(run.start, run.stop))
        for end in range(limit - limit % step, self._local, -step):
            if all(own.issuperset(engine.needed(n, self._local, end)) for n, own in stored.items()):
                return end
        return self._local

    def _hash(self, run: Run) -> Rounds[None]:
        """In short turns, each followed by an empty round."""
        prefixes, step = self._prefixes, _BLOCKS_AT_ONCE * self._engine.step_tokens
        while prefixes.hashed_tokens + step < run.stop * self._engine.groups[run.group].block_size:
            prefixes.extend(prefixes.hashed_tokens + step)
            yield []

    def _suffixes(self, run: Run) -> tuple[str, ...]:
        return record_suffixes(self._engine.topology, run.group, run.shards)

    def _keys(self, run: Run) -> list[str]:
        suffixes = self._suffixes(run)
        keys = self._engine.keys(run, self._prefixes, self._label)
        return [key + suffix for key in keys for suffix in suffixes]

    def _note(self, run: Run, tiers: Sequence[str | None]) -> None:
        self._runs.append(run)
        if run.group == self._runs[0].group:
            self._note_tiers(run, tiers)

    def _note_tiers(self, run: Run, tiers: Sequence[str | None]) -> None:
        size, each = self._engine.groups[run.group].block_size, len(tiers) // run.values
        for tier in filter(None, set(tiers)):
            self._held[tier] += tiers.count(tier) * run.width * size // each
            first = (run.start + tiers.index(tier) // each * run.width) * size
            self._first[tier] = min(first, self._first.get(tier, first))
