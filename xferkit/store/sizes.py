"""Guesses how long records are before they have been read.

A read into the hub must claim its room first. Room for a value's whole length would leave a hole
behind each packed record, and the records that later fill those holes would all be split. Packed KV
of one shape varies little, so the longest that was read lately is nearly always enough.
"""

from collections import deque
from collections.abc import Sequence

from xferkit.store.chunk import Chunk

_READS_KEPT, _MOST_FORMS = 16, 4096


class SizeGuesses:
    def __init__(self) -> None:
        # For a plain record's size and a part's number: the longest record of each recent read.
        self._longest: dict[tuple[int, int], deque[int]] = {}

    def guess(self, chunk: Chunk) -> Chunk:
        """The same records, each with the room that it is likely to need."""
        forms = list(zip(chunk.sizes, chunk.parts, strict=True))
        room = {form: max(self._longest.get(form, form[:1])) for form in set(forms)}
        return Chunk(chunk.keys, chunk.owners, chunk.parts, [room[f] for f in forms], chunk.names)

    def note(self, chunk: Chunk, found: Sequence[object]) -> None:
        """`found` is what a tier's read gave for these records."""
        longest: dict[tuple[int, int], int] = {}
        for size, part, stored in zip(chunk.sizes, chunk.parts, found, strict=True):
            if type(stored) is int and longest.get((size, part), 0) < stored <= size:
                longest[size, part] = stored
        if len(self._longest) > _MOST_FORMS:
            self._longest.clear()
        for form, stored in longest.items():
            self._longest.setdefault(form, deque(maxlen=_READS_KEPT)).append(stored)
