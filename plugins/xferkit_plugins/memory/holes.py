"""The free frames. A *hole* is a run of them that has no free neighbour.

Each zone has a list of holes for every length, and a last list for all that are longer. A byte for
each list says whether it has any, so one short search finds the hole that fits a record best. Both
ends of a hole are marked, so a run that becomes free joins its neighbours at once. Nothing here
takes longer in a larger tier.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from xferkit_plugins.memory.tables import DAMAGED, NOTE_WORDS, Run, Tables

# The words of the note at a hole's first frame, and that of the note at its last.
_LENGTH, _PREVIOUS, _NEXT = range(3)
_START = 3
_YES = b"\1"


class Holes:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._free, self._notes, self._memory = tables.free, tables.notes, tables.memory
        self._first, self._has = tables.first_holes.data, tables.has_holes.data
        self._edges = tables.hole_edges.data
        self._lists, self._zone_frames = tables.lists_a_zone, tables.zone_frames

    def reset(self, taken: Iterable[Run]) -> None:
        """Makes every frame free that is not in one of these runs."""
        tables, start = self._tables, 1
        tables.first_holes[:] = tables.has_holes[:] = tables.hole_edges[:] = 0
        for zone in range(tables.zones):
            self._free[zone] = 0
        fences = [(frame, 1) for frame in (*tables.fences, tables.frames + 1)]
        for first, length in sorted([*taken, *fences]):
            if first > start:
                self._add(start, first - start)
            start = max(start, first + length)

    def give(self, runs: Iterable[Run]) -> None:
        edges, notes = self._edges, self._notes
        for start, length in runs:
            if edges[start + length]:
                length += self._remove(start + length)
            if edges[start - 1]:
                start = notes[(start - 1) * NOTE_WORDS + _START]
                length += self._remove(start)
            self._add(start, length)

    def take_whole(self, lengths: Sequence[int], zone: int) -> list[int]:
        """A run of each length, or 0 where no hole is long enough. The hole that fits one best also
        takes all that it can of those that follow, since one save's records mostly go together."""
        offsets = [0, *accumulate(lengths)]
        # For each run: its first frame, less its offset. Those in one hole have the same.
        origins: list[int] = []
        too_long = self._free[zone] + 1
        while (at := len(origins)) < len(lengths):
            if lengths[at] < too_long and (start := self._best_fit(lengths[at], zone)):
                room = self._remove(start)
                stop = bisect_right(offsets, offsets[at] + room, at) - 1
                origins += [start - offsets[at]] * (stop - at)
                if (taken := offsets[stop] - offsets[at]) < room:
                    self._add(start + taken, room - taken)
            else:
                too_long = min(too_long, lengths[at])
                origins.append(-offsets[at])
        return list(map(int.__add__, origins, offsets))

    def take_split(self, length: int, zones: Sequence[int]) -> list[Run]:
        """So many frames in as few runs as the zones allow, or none. The first of several runs has
        two frames at least, since its second one holds a note."""
        runs: list[Run] = []
        if sum(self._free[zone] for zone in zones) < length:
            return runs
        for zone in zones:
            while length and self._free[zone]:
                start = self._best_fit(length, zone) or self._longest(zone)
                if not runs and self._notes[start * NOTE_WORDS + _LENGTH] < min(length, 2):
                    break
                room = self._remove(start)
                if length < room:
                    self._add(start + length, room - length)
                runs.append((start, min(length, room)))
                length -= runs[-1][1]
        if length:
            self.give(runs)
            return []
        return runs

    def _best_fit(self, length: int, zone: int) -> int:
        at, lists = self._tables.has_holes_at, self._lists
        shortest = zone * lists + (length if length < lists else lists) - 1
        found = self._memory.find(_YES, at + shortest, at + (zone + 1) * lists)
        if found < 0:
            return 0
        start, notes = self._first[found - at], self._notes
        # Only the last list of a very small tier has holes that are too short for a record.
        while start and notes[start * NOTE_WORDS + _LENGTH] < length:
            start = notes[start * NOTE_WORDS + _NEXT]
        return start

    def _longest(self, zone: int) -> int:
        at = self._tables.has_holes_at
        found = self._memory.rfind(_YES, at + zone * self._lists, at + (zone + 1) * self._lists)
        if found < 0:
            raise LookupError(DAMAGED)
        return self._first[found - at]

    def _add(self, start: int, length: int) -> None:
        notes, lists, zone = self._notes, self._lists, (start - 1) // self._zone_frames
        number = zone * lists + (length if length < lists else lists) - 1
        note, last, following = start * NOTE_WORDS, start + length - 1, self._first[number]
        notes[note + _LENGTH] = length
        notes[note + _PREVIOUS] = 0
        notes[note + _NEXT] = following
        notes[last * NOTE_WORDS + _START] = self._first[number] = start
        if following:
            notes[following * NOTE_WORDS + _PREVIOUS] = start
        self._edges[start] = self._edges[last] = self._has[number] = 1
        self._free[zone] += length

    def _remove(self, start: int) -> int:
        """Gives the hole's length."""
        notes, lists, zone = self._notes, self._lists, (start - 1) // self._zone_frames
        note = start * NOTE_WORDS
        length = notes[note + _LENGTH]
        previous, following = notes[note + _PREVIOUS], notes[note + _NEXT]
        if following:
            notes[following * NOTE_WORDS + _PREVIOUS] = previous
        if previous:
            notes[previous * NOTE_WORDS + _NEXT] = following
        else:
            number = zone * lists + (length if length < lists else lists) - 1
            self._first[number] = following
            self._has[number] = following > 0
        self._edges[start] = self._edges[start + length - 1] = 0
        self._free[zone] -= length
        return length
