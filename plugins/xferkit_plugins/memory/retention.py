"""The retained records: those that are not evicted until a time that their note gives.

`RETAINED` counts their frames. One whose time has run out still counts, until it is evicted or the
bound is reached. At the bound, the records that were retained longest ago become ordinary, so
nobody can keep others from retaining theirs.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt

from xferkit_plugins.memory.tables import (
    RETAINED,
    RETAINED_UNTIL,
    RETENTIONS,
    SERIAL,
    TICKS_A_SECOND,
    Heads,
    Tables,
    frames_for,
    ticks_now,
)

# At the bound this share of it is released besides, so that not every call must search the log.
_SLACK = 1 / 32


class Retention:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._state, self._notes = tables, tables.state, tables.note_words

    def holds(self, heads: Heads) -> npt.NDArray[np.bool_]:
        """Which of these records are retained now."""
        if not self._state[RETAINED]:
            return np.zeros(len(heads), bool)
        until = self._until(heads)
        return (until > 0) & ((until - np.uint32(ticks_now() % (1 << 32))).view(np.int32) > 0)

    def retain(
        self, heads: Heads, seconds: float, limit: int, records: Callable[[], Iterable[Heads]]
    ) -> None:
        """The heads differ and have notes, and the first is kept longest. At most `limit` frames
        are retained afterwards. `records` gives all of the tier's, in batches."""
        state = self._state
        self.release(heads)
        heads = heads[self._frames(heads).cumsum() <= limit]
        needed = int(self._frames(heads).sum())
        if state[RETAINED] + needed > limit:
            self._release_oldest(limit - needed, int(limit * _SLACK), records())
        until = (ticks_now() + math.ceil(seconds * TICKS_A_SECOND) + 1) % (1 << 32)
        state[RETENTIONS] = last = (state[RETENTIONS] + len(heads)) % (1 << 32)
        self._notes[heads + 1, SERIAL] = (last - np.arange(len(heads))) % (1 << 32)
        self._notes[heads + 1, RETAINED_UNTIL] = until or 1
        state[RETAINED] += needed

    def release(self, heads: Heads) -> None:
        """The heads must differ."""
        if self._state[RETAINED]:
            heads = heads[self._until(heads) > 0]
            self._notes[heads + 1, RETAINED_UNTIL] = 0
            self._state[RETAINED] = max(self._state[RETAINED] - int(self._frames(heads).sum()), 0)

    def inherit(self, heads: Heads, replaced: Heads) -> None:
        """Fills in the notes of extents that become records. One that replaces a retained record
        is retained in its place, unless it is larger and so could break the bound."""
        noted = self._tables.has_note(heads)
        self._notes[heads[noted] + 1, RETAINED_UNTIL] = 0
        if self._state[RETAINED]:
            heirs = noted & self.holds(replaced) & (self._frames(heads) <= self._frames(replaced))
            for word in (SERIAL, RETAINED_UNTIL):
                self._notes[heads[heirs] + 1, word] = self._notes[replaced[heirs] + 1, word]
            self._state[RETAINED] += int(self._frames(heads[heirs]).sum())

    def rebuild(self, records: Heads) -> None:
        self._state[RETAINED] = int(self._frames(records[self._until(records) > 0]).sum())

    def _release_oldest(self, limit: int, slack: int, records: Iterable[Heads]) -> None:
        """Releases all whose time has run out, and then others if that is not enough."""
        state, held = self._state, [np.zeros(0, np.intp)]
        for heads in records:
            holds = self.holds(heads)
            self.release(heads[~holds])
            held.append(heads[holds])
        if state[RETAINED] > limit:
            heads = np.concatenate(held)
            ages = np.uint32(state[RETENTIONS] % (1 << 32)) - self._notes[heads + 1, SERIAL]
            heads = heads[ages.argsort()]
            self.release(heads[self._frames(heads).cumsum() > limit - slack])

    def _until(self, heads: Heads) -> npt.NDArray[np.uint32]:
        """It is 0 for a record that does not count as retained."""
        noted = self._tables.has_note(heads)
        until: npt.NDArray[np.uint32] = self._notes[heads + noted, RETAINED_UNTIL] * noted
        return until

    def _frames(self, heads: Heads) -> Heads:
        frames: Heads = frames_for(self._tables.size[heads].astype(np.intp))
        return frames
