"""Finds the longest prefix of a request that every rank can load for every KV group.

It first follows full attention, which needs every block. Windows and states need only the *pieces*
just before a hit's end, so it then goes back from there to the last end that has them all.

Each round of keys costs a round trip to storage, so their number must not grow with a conversation.
Every earlier turn has left its end and its answer in single blocks, where this prompt expects
spans. The first round shows these *gaps*, and the second asks for the blocks of them all.

A search is a generator, so that it runs on whichever thread has time for it. It yields rounds, and
is sent the tier that holds each of their keys, or None.
"""

import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import NamedTuple, TypeVar

import attrs

from xferkit.prefix.geometry import Geometry
from xferkit.prefix.keys import Prefixes
from xferkit.prefix.spans import Run, ending_at, first_span, keys_of, lay_out, span_width

T = TypeVar("T")
Tiers = Sequence[str | None]
Rounds = Generator["Round", Tiers, T]
# One block of a KV group, by that group and the token at which it ends.
_Piece = tuple[int, int]

_GROWTH = 32
_MAX_KEYS, _MAX_MARKS = 4096, 256
# Hashing this many blocks takes about a millisecond.
_BLOCKS_AT_ONCE = 1024
# How far past the last stored span the latest turn's answer is expected to reach.
_SPANS_OF_AN_ANSWER = 4


class Round(NamedTuple):
    """The arguments of `Connector.locate`."""

    keys: Sequence[str] = ()
    fallbacks: Sequence[str] = ()


@attrs.frozen
class Hit:
    """The longest stored prefix, and the values that were found on the way to it."""

    tokens: int = 0
    runs: tuple[Run, ...] = ()
    # Each token from which on the prefix lies in another tier, with that tier.
    tiers: tuple[tuple[int, str], ...] = ()
    # How far full attention alone is stored.
    shared: int = 0

    def tokens_by_tier(self, local: int, stop: int | None = None) -> dict[str, int]:
        """Where its tokens lie, but for the first `local`, which the engine's own cache has."""
        counts: dict[str, int] = {}
        stop = self.tokens if stop is None else stop
        for first, tier in reversed(self.tiers):
            if (start := max(first, local)) < stop:
                counts[tier] = counts.get(tier, 0) + stop - start
                stop = start
        return counts


class _Found(NamedTuple):
    shards: int
    tier: str


class Search:
    def __init__(
        self,
        geometry: Geometry,
        prefixes: Prefixes,
        label: str,
        tiers: Sequence[str],
        wanted: range,
        first_round: int,
        suffixes: Callable[[int, int], tuple[str, ...]] | None = None,
    ) -> None:
        """`label` starts every key, and `tiers` go from the fastest to the slowest. The `wanted`
        tokens reach from the end of what the engine has to the end of the longest possible hit.
        Most searches miss at once, so the `first_round` asks for only that many values.
        `suffixes` takes the place of `Geometry.suffixes`."""
        self._suffixes_of = suffixes or geometry.suffixes
        self._geometry, self._prefixes, self._label = geometry, prefixes, label
        self._tier_order, self._first_round = tiers, first_round
        self._named_tokens = len(prefixes.prompt.tokens) - geometry.lookahead
        self._local = wanted.start
        self.longest = self._limit = wanted.stop
        # How far full attention alone is stored: in all its groups, and in each.
        self._shared = 0
        self._whole: dict[int, int] = {}
        self._runs: list[Run] = []
        self._tiers: list[tuple[int, str]] = []
        # From the first gap on: the tier of each key that was asked for, and the keys of the gaps.
        self._answers: dict[str, str | None] = {}
        self._gap_keys: list[str] = []
        # The pieces that have been asked for, and the ends for which all are stored.
        self._pieces: dict[_Piece, _Found | None] = {}
        self._ends: list[int] = []

    @property
    def found(self) -> int:
        """How many values it has found."""
        return sum(run.values for run in self._runs)

    def run(self) -> Rounds[None]:
        geometry, reach = self._geometry, self.longest
        for number in geometry.full_groups:
            size = geometry.groups[number].block_size
            self._whole[number] = whole = (yield from self._follow(number)) * size
            self._shared = reach = min(reach, whole)
            self._limit = min(self._limit, geometry.hit_within(whole + size - 1))
        if not geometry.sparse_groups:
            return
        # A slow tier may be declined, and the hit then ends before it.
        firsts = {tier: first for first, tier in reversed(self._tiers)}
        for limit in sorted({self._limit, *firsts.values()}, reverse=True):
            if limit <= self._limit:
                yield from self._find_end(limit)
        if self._ends and not geometry.full_groups:
            found = filter(None, map(self._pieces.get, self._pieces_for(self._ends[0])))
            slowest = self._slowest([self._tier_order[0], *(one.tier for one in found)])
            self._tiers = [(0, slowest)]

    def tokens_by_tier(self) -> dict[str, int]:
        """Where the tokens that `run` has found lie."""
        return Hit(self._limit, (), tuple(self._tiers)).tokens_by_tier(self._local)

    def hit(self, declined: Collection[str] = ()) -> Hit:
        """The result of `run`. It ends before any of the `declined` tiers."""
        geometry, tiers = self._geometry, tuple(self._tiers)
        limit = min([self._limit, *(first for first, name in tiers if name in declined)])
        end, runs = max(geometry.hit_within(limit), self._local), list(self._runs)
        if geometry.sparse_groups:
            end = max((one for one in self._ends if one <= limit), default=self._local)
            if end > self._local:
                runs += self._runs_for(end)
        return Hit(end, tuple(runs), tiers, self._shared)

    def _follow(self, number: int) -> Rounds[int]:
        """Full attention needs every block. Gives the first one that is not stored.

        It expects the blocks to be stored as this instance would store them. Where they are not, it
        goes on in whichever other form has the next block.
        """
        geometry, size = self._geometry, self._geometry.groups[number].block_size
        position, stop = self._local // size, self._limit // size
        own = (geometry.topology.shards(number), geometry.uses_spans[number])
        forms = list(itertools.product(geometry.shardings[number], (own[1], not own[1])))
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
                count = min(count * _GROWTH, max(_MAX_KEYS // geometry.topology.ranks, 1))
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
        group, (shards, spans) = self._geometry.groups[number], form
        runs = [Run(number, shards, 1, position, stop)]
        if spans:
            known, width = self._named_tokens // group.block_size, span_width(group)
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
        size = self._geometry.groups[runs[0].group].block_size
        yield from self._hash(max(run.stop for run in (*runs, *others)) * size)
        keys: list[str] = []
        for run in runs:
            keys += self._keys(run)
        firsts = [self._keys(run)[0] for run in others]
        known = len(self._answers)
        if known:
            tiers = yield from self._recall(keys, firsts, len(self._suffixes(runs[0])))
        else:
            tiers = yield Round(keys, firsts)
        found, at = [], 0
        for run in runs:
            each = len(self._suffixes(run))
            own, at = tiers[at : at + each * run.values], at + each * run.values
            whole = run.first(own.index(None) // each) if None in own else run
            if whole.values:
                found.append(whole)
                self._note(whole, own[: each * whole.values])
            if whole != run:
                if run.width > 1 and not known:
                    self._answers = dict(zip(keys + firsts, tiers, strict=True))
                if run.width > 1 and len(self._answers) > known:
                    self._gap_keys = self._keys_of_gaps(run, own)
                break
        return found, list(itertools.compress(others, tiers[len(keys) :]))

    def _recall(self, keys: list[str], firsts: list[str], each: int) -> Rounds[Tiers]:
        """Answers `_ask` with an empty round, if what is known shows how to go on. A value has
        `each` keys. Past the first miss, a key that has not been asked for counts as missing."""
        answers, asked = self._answers, []
        missing = next((at for at, key in enumerate(keys) if not answers.get(key)), len(keys))
        decisive = keys[missing : missing + 1]
        if missing < each and not any(map(answers.get, firsts)):
            decisive += firsts
        if any(key not in answers for key in decisive):
            wanted = dict.fromkeys(keys + firsts + self._gap_keys)
            asked = [key for key in wanted if key not in answers]
        answers.update(zip(asked, (yield Round(asked)), strict=True))
        return list(map(answers.get, keys + firsts))

    def _keys_of_gaps(self, spans: Run, tiers: Tiers) -> list[str]:
        """The single blocks that may stand in for those of these spans that are missing."""
        each = len(tiers) // spans.values
        stored = [None not in tiers[at : at + each] for at in range(0, len(tiers), each)]
        end = max((value + 1 for value in range(spans.values) if stored[value]), default=0)
        keys: list[str] = []
        for value in range(stored.index(False), min(end + _SPANS_OF_AN_ANSWER, spans.values)):
            start = spans.start + value * spans.width
            blocks = spans._replace(width=1, start=start, stop=start + spans.width)
            if not stored[value]:
                keys += self._keys(blocks)
            elif not stored[value - 1]:
                keys += self._keys(blocks.first(1))  # This shows that the single blocks end here.
            if len(keys) > _MAX_KEYS:
                break
        return keys

    def _find_end(self, limit: int) -> Rounds[None]:
        """Notes the most tokens, up to `limit`, for which every piece is stored.

        Windows and states are stored at few places. So past the first try, it asks for just one
        piece of each possible end, and for the others only where that one is there.
        """
        geometry = self._geometry
        ends = range(geometry.hit_within(limit), self._local, -geometry.match_tokens)
        if ends:
            yield from self._hash(ends[0])
        count = 1
        while ends:
            batch, ends = ends[:count], ends[count:]
            if count > 1:
                marks = {end: self._mark_of(end) for end in batch}
                yield from self._learn(filter(None, marks.values()))
                tries = [end for end, mark in marks.items() if not mark or self._pieces[mark]]
            else:
                tries = list(batch)
            for end in tries:
                pieces = self._pieces_for(end)
                if all(self._pieces.get(piece, True) for piece in pieces):
                    yield from self._learn(pieces)
                    if all(map(self._pieces.get, pieces)):
                        self._ends.append(end)
                        return
            count = min(count * _GROWTH, _MAX_MARKS)

    def _mark_of(self, end: int) -> _Piece | None:
        """The last piece that a hit of `end` tokens needs. A chunk that ends there needs none."""
        geometry = self._geometry
        needy = (one for one in geometry.sparse_groups if geometry.needed(one, self._local, end))
        return next(((number, end) for number in needy), None)

    def _pieces_for(self, end: int) -> list[_Piece]:
        """All that a hit of `end` tokens needs beside whole blocks of full attention."""
        geometry = self._geometry
        pieces = [(one, end) for one in geometry.full_groups if end > self._whole[one]]
        for number in geometry.sparse_groups:
            size, blocks = (
                geometry.groups[number].block_size,
                geometry.needed(number, self._local, end),
            )
            pieces += [(number, min((index + 1) * size, end)) for index in blocks]
        return pieces

    def _learn(self, pieces: Iterable[_Piece]) -> Rounds[None]:
        """Looks for pieces as this instance would store them, and then as any other would."""
        geometry, missing = self._geometry, [one for one in pieces if one not in self._pieces]
        keys = {piece: self._label + self._prefixes.name(piece[1]) for piece in missing}
        self._pieces.update(dict.fromkeys(missing))
        for forms in (slice(1), slice(1, None)):
            asked = [
                (piece, shards, self._suffixes_of(piece[0], shards))
                for piece in missing
                for shards in geometry.shardings[piece[0]][forms]
            ]
            if not asked:
                return
            wanted = [keys[piece] + suffix for piece, _, own in asked for suffix in own]
            tiers = iter((yield Round(wanted)))
            for piece, shards, suffixes in asked:
                own_tiers = list(itertools.islice(tiers, len(suffixes)))
                if None not in own_tiers and not self._pieces[piece]:
                    self._pieces[piece] = _Found(shards, self._slowest(own_tiers))
            missing = [piece for piece in missing if not self._pieces[piece]]

    def _runs_for(self, end: int) -> list[Run]:
        runs: list[Run] = []
        for number, tokens in self._pieces_for(end):
            found = self._pieces[number, tokens]
            assert found
            run = ending_at(tokens, number, self._geometry.groups[number], found.shards)
            is_alike = runs and (runs[-1].group, runs[-1].shards) == (run.group, run.shards)
            if is_alike and not run.tail and runs[-1].stop == run.start:
                run = run._replace(start=runs.pop().start)
            runs.append(run)
        return runs

    def _hash(self, tokens: int) -> Rounds[None]:
        """In short turns, each followed by an empty round."""
        prefixes, step = self._prefixes, _BLOCKS_AT_ONCE * self._geometry.step_tokens
        while prefixes.hashed_tokens + step < tokens:
            prefixes.extend(prefixes.hashed_tokens + step)
            yield Round()

    def _slowest(self, tiers: Iterable[str | None]) -> str:
        return max(filter(None, tiers), key=self._tier_order.index)

    def _suffixes(self, run: Run) -> tuple[str, ...]:
        return self._suffixes_of(run.group, run.shards)

    def _keys(self, run: Run) -> list[str]:
        suffixes = self._suffixes(run)
        keys = keys_of(run, self._geometry.groups[run.group], self._prefixes, self._label)
        return [key + suffix for key in keys for suffix in suffixes]

    def _note(self, run: Run, tiers: Tiers) -> None:
        """The first group stands for all. A value lies in the slowest tier of its records."""
        geometry, each = self._geometry, len(tiers) // run.values
        self._drop_overlap(run)
        self._runs.append(run)
        if run.group != self._runs[0].group:
            return
        size = geometry.groups[run.group].block_size
        while self._tiers and self._tiers[-1][0] >= run.start * size:
            self._tiers.pop()
        for value in range(1 if len(set(tiers)) == 1 else run.values):
            tier = self._slowest(tiers[value * each : (value + 1) * each])
            if not self._tiers or self._tiers[-1][1] != tier:
                self._tiers.append(((run.start + value * run.width) * size, tier))

    def _drop_overlap(self, run: Run) -> None:
        """A span may also hold the single blocks that were found just before it. It takes their
        place, so that no page is written twice, and no hit depends on a record it does not need."""
        runs = self._runs
        while runs and runs[-1].group == run.group and runs[-1].stop > run.start:
            last = runs.pop()
            if last.start < run.start:
                runs.append(last._replace(stop=run.start))
