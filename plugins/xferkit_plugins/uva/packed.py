"""Copies that measure, pack and unpack.

Packed pieces all differ in length, so a batch's DMAs go to the driver as one list. In a lane, each
piece has as much room as the batch's longest needs, so that a kernel can work out where it lies.
"""

import operator
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from xferkit import Pieces, Sections
from xferkit_plugins.uva import packer
from xferkit_plugins.uva.lanes import MAX_PIECES, TABLE_BYTES, Lane, LaneCopy, Lanes, Receipt
from xferkit_plugins.uva.packer import Batch
from xferkit_plugins.uva.pieces import Description, split_slots

_SECTIONS, _SECTION_BYTES = 16, 256 << 10
_NO_TABLE = bytes(TABLE_BYTES)
_NO_FAILURES = memoryview(bytes(8 * MAX_PIECES)).cast("Q")
_PLACES = np.arange(MAX_PIECES, dtype=np.int64)

Column = npt.NDArray[np.int64]


class _PackingCopy(LaneCopy):
    def __init__(
        self, lanes: Lanes, pieces: Pieces, description: Description, sections: Sequence[bytes]
    ) -> None:
        super().__init__(lanes, 0 if sections[0] is _NO_TABLE else sum(pieces.sizes))
        self._count, self._form = len(pieces), (pieces.values[0].dtype, description.run)
        self._most_sections = -(-max(pieces.sizes) // _SECTION_BYTES)
        after_rows = (len(pieces) * packer.ROW_BYTES // 8).__add__
        layouts, ids = (
            map(after_rows, one) for one in (description.layout_starts, description.id_starts)
        )
        counts = description.id_counts
        rows = map(packer.row, pieces.sizes, pieces.starts, layouts, ids, counts, sections)
        self._table = b"".join([*rows, description.tail])

    def _begin(self, receipt: Receipt, table_at: int | None = None) -> Batch:
        """Uploads the table, by default to where the next copy's will replace it. Gives a batch of
        all pieces, with no lane."""
        lanes = self.lanes
        if table_at is None:
            lanes.table.reserve(len(self._table))
            table_at = lanes.table.address
        lanes.gpu.upload(lanes.work, table_at, self._table)
        receipt.words[: self._count] = _NO_FAILURES[: self._count]
        sections = 0, self._most_sections
        return Batch(table_at, 0, self._count, *sections, 0, 0, receipt.tables_at, receipt.words_at)

    def checksums(self) -> list[Sections | None]:
        with self.results() as receipt:
            tables, failures = receipt.tables, receipt.words[: self._count].tolist()
            return [
                None if failed else Sections(tables[at : at + TABLE_BYTES])
                for failed, at in zip(failures, range(0, len(tables), TABLE_BYTES), strict=False)
            ]


class Measuring(_PackingCopy):
    def __init__(self, lanes: Lanes, pieces: Pieces, description: Description) -> None:
        super().__init__(lanes, pieces, description, [_NO_TABLE] * len(pieces))

    def queue_all(self, receipt: Receipt) -> None:
        self.lanes.packer.measure(*self._form, self._begin(receipt))


class _OverTheLink(_PackingCopy):
    def __init__(
        self, lanes: Lanes, pieces: Pieces, description: Description, sections: Sequence[Sections]
    ) -> None:
        super().__init__(lanes, pieces, description, sections)
        self._ends = np.frombuffer(b"".join(sections), np.uint32).reshape(len(pieces), -1)
        self._slots = np.array(pieces.offsets, np.int64) + pieces.region.address
        self._splits = split_slots(pieces, self._edge(_SECTIONS).tolist())

    def _edge(self, section: int) -> Column:
        """Where this section starts in each piece's packed bytes."""
        if not section:
            return np.zeros(self._count, np.int64)
        return self._ends[:, section - 1].astype(np.int64)

    def _batches(self, whole: Batch) -> Iterator[tuple[Lane, Batch, Column, Column]]:
        """Cuts a batch to fit the lanes. Each part comes with the start and the length of its
        sections in each piece's slot."""
        starts = self._edge(whole.low)
        sizes = self._edge(whole.high) - starts
        pitch = int(sizes.max())
        number = -(-whole.count // max(self.lanes.buffer_bytes // pitch, 1))
        length = -(-whole.count // number)
        firsts = range(0, whole.count, length)
        for first, lane in zip(firsts, self.lanes.take(len(firsts), length * pitch), strict=True):
            some = slice(first, min(first + length, whole.count))
            place = {"first": first, "count": some.stop - first, "buffer_at": lane.address}
            yield lane, whole._replace(**place, pitch=pitch), starts[some], sizes[some]

    def _dma(self, batch: Batch, starts: Column, sizes: Column) -> None:
        first, count = batch.first, batch.count
        slots = self._slots[first : first + count] + starts
        buffer = _PLACES[:count] * batch.pitch + batch.buffer_at
        lists: list[tuple[Column, ...]] = [(slots, buffer, sizes)]
        if splits := [place - first for place in self._splits if 0 <= place - first < count]:
            moves = []
            for place in splits:
                at, slot = int(buffer[place]), self._splits[first + place]
                for run in slot.cut(int(starts[place]), int(sizes[place])).runs:
                    moves.append((run.address, at, run.nbytes))
                    at += run.nbytes
            sizes[splits] = 0
            lists.append(tuple(np.array(column, np.int64) for column in zip(*moves, strict=True)))
        for columns in lists:
            if np.count_nonzero(kept := columns[2]) < len(kept):
                columns = tuple(map(operator.itemgetter(kept > 0), columns))
            slots, buffer, sizes = columns
            target, source = (slots, buffer) if self.lanes.outward else (buffer, slots)
            if len(sizes):
                self.lanes.gpu.copy_many(self.lanes.link, target, source, sizes)


class Packing(_OverTheLink):
    def queue_all(self, receipt: Receipt) -> None:
        lanes = self.lanes
        for lane, batch, starts, sizes in self._batches(self._begin(receipt)):
            lanes.begin_filling(lane)
            lanes.packer.pack(*self._form, batch)
            lanes.begin_emptying(lane)
            self._dma(batch, starts, sizes)
            lanes.end_emptying(lane)


class Unpacking(_OverTheLink):
    def __init__(
        self, lanes: Lanes, pieces: Pieces, description: Description, sections: Sequence[Sections]
    ) -> None:
        super().__init__(lanes, pieces, description, sections)
        self._sections = sections
        self._queued: Batch | None = None  # The last sections that were started by themselves.

    def queue_all(self, receipt: Receipt) -> None:
        self._queue(self._begin(receipt))

    def start_sections(self, stop: int) -> None:
        start, stop = self._queued.high if self._queued else 0, min(stop, self._most_sections)
        if start >= stop:
            return
        with self.queueing() as receipt:
            if not self._queued:
                # Other copies come between its batches, so it needs a table of its own.
                self._own_table = self.lanes.gpu.empty(len(self._table), self.lanes.work)
                self._queued = self._begin(receipt, self._own_table.data_ptr())
            self._queued = self._queued._replace(low=start, high=stop)
            self._queue(self._queued)

    def checksums(self) -> list[Sections | None]:
        with self.results() as receipt:
            rows = zip(receipt.words, self._sections, strict=False)
            return [None if failed else table for failed, table in rows]

    def _queue(self, whole: Batch) -> None:
        lanes = self.lanes
        for lane, batch, starts, sizes in self._batches(whole):
            lanes.begin_filling(lane)
            self._dma(batch, starts, sizes)
            lanes.begin_emptying(lane)
            lanes.packer.unpack(*self._form, batch)
            lanes.end_emptying(lane)
