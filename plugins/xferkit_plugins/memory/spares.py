"""The spare records: those that a borrower holds elsewhere, so that they are evicted first.

A mark is a flag on the record's entry in the log. Any use appends a plain entry, and so ends the
mark at no cost. The last to be marked goes first, since its borrower will hold it the longest.
"""

import numpy as np

from xferkit_plugins.memory.tables import (
    BATCH,
    LOG_END,
    LOG_START,
    MARKED_BY,
    MARKERS,
    RENUMBERINGS,
    SPARE_FLAG,
    Heads,
    Tables,
)


class Spares:
    """Each process keeps its own stack of the flagged places, and reads only what the log gains."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._state = tables, tables.state
        self._stack: list[Heads] = []
        self._read_to, self._renumberings = 0, -1

    def mark(self, heads: Heads, borrower_bit: int) -> None:
        """For records that have just been logged, and that each have a note."""
        tables = self._tables
        self._state[MARKERS] |= borrower_bit
        tables.note_words[heads + 1, MARKED_BY] = borrower_bit.bit_length() - 1
        tables.log[tables.stamp[heads]] |= SPARE_FLAG

    def newest(self, count: int) -> Heads:
        """Up to `count` that are not on loan, the last to be marked first."""
        found = np.zeros(0, np.intp)
        if self._state[MARKERS]:
            self._read_log()
            at = len(self._stack)
            while at and len(found) < count:
                at -= 1
                heads = self._still_spare(at)[::-1]
                heads = heads[self._tables.loans[heads] == 0]
                found = np.concatenate((found, heads[: count - len(found)]))
        return found

    def of(self, borrower_bits: int) -> list[Heads]:
        """Those that these borrowers have marked, in batches, the last to be marked first."""
        self._read_log()
        batches = []
        for at in reversed(range(len(self._stack))):
            heads = self._still_spare(at)[::-1]
            numbers = self._tables.note_words[heads + 1, MARKED_BY]
            batches.append(heads[np.uint64(borrower_bits) >> numbers & np.uint64(1) > 0])
        return batches

    def _still_spare(self, at: int) -> Heads:
        """The records of one item of the stack. It drops places whose marks have ended."""
        places = self._stack[at]
        heads = (self._tables.log[places] & ~SPARE_FLAG).astype(np.intp)
        still = self._tables.stamp[heads] == places
        if np.count_nonzero(still):
            self._stack[at] = places[still]
        else:
            del self._stack[at]
        return heads[still]

    def _read_log(self) -> None:
        state = self._state
        if self._renumberings != state[RENUMBERINGS]:
            self._stack, self._read_to, self._renumberings = [], 0, state[RENUMBERINGS]
        end = state[LOG_END] + 1
        for first in range(max(self._read_to, state[LOG_START]) + 1, end, BATCH):
            entries = self._tables.log[first : min(first + BATCH, end)]
            if len(places := np.flatnonzero(entries & SPARE_FLAG)):
                self._stack.append(places + first)
        self._read_to = state[LOG_END]
