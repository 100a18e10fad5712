"""Where everything lies in a segment: a header page, the tables, and the frames.

Frames are 4 KiB each and are numbered from 1, so 0 stands for none. A *run* is a row of adjacent
frames. An *extent* holds a record, or is claimed for one, and is made of one run or of several.
Each table has an entry for every frame, and an extent's is that of its first frame, its *head*.

`size`, `stamp`, `names`, `loans`, `used` and `split` are the truth, with the notes of split
and retained extents. They are written so that they are true after every single store. The rest only
makes things fast, and is rebuilt from them if a process dies in the middle of a change.

Only a head needs a name. So any other frame's place in `names` can hold a *note* of eight words.
A record's own note is at its second frame, so one of a single frame is never spare or retained.
"""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

FRAME = 4096
NAME = np.dtype("S32")
NOTE_WORDS = NAME.itemsize // 4
# The last words of a record's note: the borrower that marked it spare, its place in the order of
# retention, and the tick at which that ends. The first words are for a split extent's runs.
MARKED_BY, SERIAL, RETAINED_UNTIL = range(NOTE_WORDS - 3, NOTE_WORDS)
# It is set in the log's entry of a spare record. No frame's number is as high.
SPARE_FLAG = np.uint32(1 << 31)
MAX_BORROWERS = 64
MAX_ZONES = 8
# numpy keeps the GIL for so many elements, and the segment is locked meanwhile.
BATCH = 480
TICKS_A_SECOND = 32

DAMAGED = "the index is damaged, and will be rebuilt"

MAGIC, VERSION = b"XFERMEM\0", 2
# Magic, version, and the size, which stays 0 until the segment is ready.
HEADER = struct.Struct("<8sQQ")
# It follows the header, and has each zone's NUMA node plus 1. The rest are 0.
ZONE_NODES = struct.Struct(f"<{MAX_ZONES}H")
STATE_AT = 64

# The words of `state`. `BORROWERS` has a bit for each number that is taken, and `HOLDERS` for each
# that may have a loan. The log's entries are those after `LOG_START`, up to `LOG_END`.
BUSY, BORROWERS, LOG_START, LOG_END, RECORDS, HOLDERS = range(6)
# A bit for each borrower that may have marked a record spare, and how often the log was made anew.
MARKERS, RENUMBERINGS = range(6, 8)
# The history's identity, its `uses_to_end_probation` at the last sifting, and where that stopped.
HISTORY, SIFTED_FOR, SIFTED = range(8, 11)
# How many names have ever been put into the ring of changes.
CHANGES = 11
# Set while the tables are still those of version 1.
MIGRATING = 12
# The frames of retained records, the last `SERIAL` that was given, and the last eviction's tick.
RETAINED, RETENTIONS, EVICTED_AT = range(13, 16)
# The first of one word for each zone, which counts its free frames.
_FREE = 16

_RING_AT = 256
_TABLE_BYTES_A_FRAME = 65
# Holes up to this length are listed by their exact length. No record is as long.
_MOST_LISTS = 2050
_LEAST_ZONE = 64

Heads = npt.NDArray[np.intp]
Names = npt.NDArray[np.bytes_]
# A run's first frame and its length.
Run = tuple[int, int]


class Geometry:
    """The frames of a segment of this size, in one *zone* for each NUMA node that it lies on."""

    def __init__(self, size: int, nodes: Sequence[int]) -> None:
        self.frames = (size - 3 * FRAME) // (FRAME + _TABLE_BYTES_A_FRAME)
        self.data_at = FRAME + frames_for(_TABLE_BYTES_A_FRAME * (self.frames + 1)) * FRAME
        self.nodes = list(nodes[: min(MAX_ZONES, max(self.frames // _LEAST_ZONE, 1))])
        self.zones = max(len(self.nodes), 1)
        self.zone_frames = -(-self.frames // self.zones)
        # The frame before each later zone is never used, so no run lies in two zones.
        self.fences = [zone * self.zone_frames for zone in range(1, self.zones)]
        self.usable = self.frames - len(self.fences)


class Tables(Geometry):
    def __init__(self, memory: mmap.mmap) -> None:
        nodes = [word - 1 for word in ZONE_NODES.unpack_from(memory, HEADER.size) if word]
        super().__init__(len(memory), nodes)
        self.memory = memory
        view, at, entries = memoryview(memory), FRAME, self.frames + 1

        def table(dtype: npt.DTypeLike, length: int = entries) -> npt.NDArray[Any]:
            nonlocal at
            array = np.frombuffer(memory, dtype, length, at)
            at += array.nbytes
            return array

        self.state = view[STATE_AT:_RING_AT].cast("Q")
        self.free = self.state[_FREE : _FREE + self.zones]
        self.ring = np.frombuffer(memory, np.uint32, (FRAME - _RING_AT) // 4, _RING_AT)
        self.loans, self.names = table(np.uint64), table(NAME)
        self.notes = self.names.view(np.uint32).data
        self.note_words = self.names.view(np.uint32).reshape(entries, NOTE_WORDS)
        # An extent's bytes, and its place in the log, which is 0 unless it is a record.
        self.size, self.stamp = table(np.uint32), table(np.uint32)
        self.used, self.chain = table(np.uint32), table(np.uint32)
        self.buckets = table(np.uint32, entries // 4)
        self.log = table(np.uint32, entries + entries // 4)
        self.lists_a_zone = min(self.frames // (5 * self.zones), _MOST_LISTS)
        self.first_holes = table(np.uint32, self.zones * self.lists_a_zone)
        self.has_holes_at = at
        self.has_holes = table(np.uint8, self.zones * self.lists_a_zone)
        self.hole_edges, self.split = table(np.uint8, entries + 1), table(np.uint8)
        self.data = view[self.data_at : self.data_at + self.frames * FRAME]

    def has_note(self, heads: Heads) -> npt.NDArray[np.bool_]:
        return self.size[heads] > FRAME

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """`BUSY` stays set if this process dies inside, or is interrupted, and the next user then
        rebuilds. So enclose only changes of several steps, and refuse a call before this."""
        self.state[BUSY] = 1
        yield
        self.state[BUSY] = 0


def frames_for(nbytes: Any) -> Any:
    """For a number, or an array of them."""
    return (nbytes + (FRAME - 1)) // FRAME


def ticks_now() -> int:
    """The time as `used` has it, but for its higher bits."""
    return int(time.time() * TICKS_A_SECOND)
