"""Which frames each extent has, and how many records must go to make room for new ones.

An extent lies in one run if a hole is long enough, and is *split* over several otherwise. Each run
of a split extent has a note with its length and the next run. The head's place has the record's
name, so the first run's note lies at its second frame. `size` says where the last run ends.

Only the eviction policy chooses victims, so they leave holes of any length, anywhere. A tier that
used every frame would in time split every record. So rather than split one, or put it on another
NUMA node, a claim evicts the policy's next victims early, while only a small share is free.
"""

from collections.abc import Callable, Sequence

import numpy as np

from xferkit_plugins.memory.holes import Holes
from xferkit_plugins.memory.tables import NOTE_WORDS, Heads, Run, Tables, frames_for

# The share of a zone that may stay free so that records lie whole. The larger one applies while
# claims have lately needed more than one extra run for so many records.
SPARE, MOST_SPARE = 1 / 256, 1 / 32
RECORDS_AN_EXTRA_RUN = 16
_MOST_CREDIT = 1024
# The share of the tier that may stay free in other zones, where it waits for their own ranks.
_SPARE_ELSEWHERE = 1 / 32
# Each round of early eviction frees twice as much as the one before.
_MOST_ROUNDS = 8
# The words of a run's note.
_LENGTH, _NEXT = range(2)

# Evicts records of so many frames in all, or more. Gives False if it found none to evict.
Evict = Callable[[int], bool]


class Extents:
    def __init__(self, tables: Tables, node: int | None) -> None:
        """New extents lie on that NUMA node where possible."""
        self._tables, self._holes = tables, Holes(tables)
        self._sizes = tables.size.data
        # It rises with each record that is claimed, and falls with each extra run.
        self._credit = _MOST_CREDIT
        zones = range(tables.zones)
        self._near = [tables.nodes.index(node)] if node in tables.nodes else list(zones)
        self._far = [zone for zone in zones if zone not in self._near]

    def runs(self, head: int) -> list[Run]:
        """Those of a split extent, or none if its notes make no sense. Without the segment's lock,
        they may be anything that lies within the tier."""
        notes, frames = self._tables.notes, self._tables.frames
        runs, start, noted_at = [], head, head + 1
        left = frames_for(self._sizes[head])
        while left:
            if not 0 < noted_at <= frames:
                return []
            length = min(notes[noted_at * NOTE_WORDS + _LENGTH], left)
            if not 0 < length <= frames + 1 - start:
                return []
            runs.append((start, length))
            left -= length
            start = noted_at = notes[noted_at * NOTE_WORDS + _NEXT]
        return runs

    def claim(self, sizes: Sequence[int], borrower_bit: int, evict: Evict) -> Heads:
        """New extents on loan to that borrower. 0 where there is no room."""
        tables, nbytes = self._tables, np.array(sizes, np.intp)
        lengths, heads = frames_for(nbytes), np.zeros(len(sizes), np.intp)
        waiting = np.flatnonzero(lengths <= tables.usable)
        self._credit = min(self._credit + len(waiting), _MOST_CREDIT)
        if (lacking := int(lengths[waiting].sum()) - sum(tables.free)) > 0:
            evict(lacking)
        for doublings in range(_MOST_ROUNDS + 1):
            waiting = self._place_whole(heads, lengths, waiting, self._near)
            if not len(waiting) or doublings == _MOST_ROUNDS:
                break
            needed = int(lengths[waiting].sum())
            early = min(needed << doublings, self._may_evict_early(needed, len(waiting)))
            if early <= 0 or not evict(early):
                break
        tables.split[heads] = 0
        for at in waiting.tolist():
            heads[at] = self._place_anyhow(int(lengths[at]), evict)
        placed = heads > 0
        tables.loans[heads[placed]] = borrower_bit
        tables.size[heads[placed]] = nbytes[placed]
        return heads

    def shorten(self, heads: Heads, sizes: Heads) -> None:
        tables = self._tables
        split, kept = tables.split[heads] > 0, frames_for(sizes)
        spare = frames_for(tables.size[heads].astype(np.intp)) - kept
        whole = ~split & (spare > 0)
        freed = list(zip((heads + kept)[whole].tolist(), spare[whole].tolist(), strict=True))
        in_one_run = []
        for head, keep in zip(heads[split].tolist(), kept[split].tolist(), strict=True):
            runs = self.runs(head)
            if keep <= runs[0][1]:
                in_one_run.append(head)
            for start, length in runs:
                if keep < length:
                    freed.append((start + keep, length - keep))
                keep = max(keep - length, 0)
        tables.size[heads] = sizes
        tables.split[in_one_run] = 0
        self._holes.give(freed)

    def free(self, heads: Heads) -> None:
        starts, lengths = self._runs_of(heads)
        self._tables.size[heads] = 0
        # Adjacent runs are joined first: a start that is also an end is neither.
        firsts, ends = set(starts), set(map(int.__add__, starts, lengths))
        starts = sorted(firsts - ends)
        self._holes.give(zip(starts, map(int.__sub__, sorted(ends - firsts), starts), strict=True))

    def rebuild(self) -> None:
        """Frees every extent that nobody needs, or whose entry makes no sense."""
        tables = self._tables
        heads = np.flatnonzero(tables.size)
        for head in heads[tables.split[heads] > 0].tolist():
            runs = self.runs(head)
            if not runs:
                tables.size[head] = 0
            tables.split[head] = len(runs) > 1
        ends = heads + frames_for(tables.size[heads].astype(np.intp))
        tables.size[heads[(ends > tables.frames + 1) & (tables.split[heads] == 0)]] = 0
        in_use = (tables.size[heads] > 0) & ((tables.stamp[heads] | tables.loans[heads]) > 0)
        tables.size[heads[~in_use]] = 0
        for table in (tables.stamp, tables.loans):
            entries = np.flatnonzero(table)
            table[entries[tables.size[entries] == 0]] = 0
        self._holes.reset(zip(*self._runs_of(heads[in_use]), strict=True))

    def _runs_of(self, heads: Heads) -> tuple[list[int], list[int]]:
        """The first frames and the lengths of all their runs."""
        split = self._tables.split[heads] > 0
        whole = heads[~split]
        starts = whole.tolist()
        lengths = frames_for(self._tables.size[whole].astype(np.intp)).tolist()
        for head in heads[split].tolist():
            for start, length in self.runs(head):
                starts.append(start)
                lengths.append(length)
        return starts, lengths

    def _may_evict_early(self, needed: int, records: int) -> int:
        """How many frames more may be free, while records of so many wait for a near hole."""
        tables = self._tables
        share = SPARE if self._credit >= records * RECORDS_AN_EXTRA_RUN else MOST_SPARE
        spare = int(share * tables.zone_frames * len(self._near))
        near = sum(tables.free[zone] for zone in self._near)
        if not self._far:
            return spare + needed - near
        far = sum(tables.free) - near
        return min(spare + needed - near, int(_SPARE_ELSEWHERE * tables.frames) - far)

    def _place_whole(self, heads: Heads, lengths: Heads, waiting: Heads, zones: list[int]) -> Heads:
        """Fills in the `heads` of those that wait, and gives those that still do."""
        for zone in zones:
            heads[waiting] = self._holes.take_whole(lengths[waiting].tolist(), zone)
            waiting = waiting[heads[waiting] == 0]
        return waiting

    def _place_anyhow(self, length: int, evict: Evict) -> int:
        take, notes = self._holes.take_split, self._tables.notes
        while not (
            runs := take(length, self._near)
            or take(length, self._far)
            or take(length, self._near + self._far)
        ):
            if not evict(1):
                return 0
        head = runs[0][0]
        self._credit = max(self._credit - (len(runs) - 1) * RECORDS_AN_EXTRA_RUN, -_MOST_CREDIT)
        if len(runs) > 1:
            noted_at = head + 1
            for (_, frames), (following, _) in zip(runs, [*runs[1:], (0, 0)], strict=True):
                notes[noted_at * NOTE_WORDS + _LENGTH] = frames
                notes[noted_at * NOTE_WORDS + _NEXT] = noted_at = following
        self._tables.split[head] = len(runs) > 1
        return head
