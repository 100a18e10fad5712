"""Copies of pieces as they are: their batches, their DMAs and their table."""

import struct
from collections.abc import Sequence

import attrs

from xferkit import Pieces
from xferkit_plugins.uva.lanes import Lane, LaneCopy, Lanes, Receipt
from xferkit_plugins.uva.pieces import PINNED_BYTES, Description, split_slots
from xferkit_plugins.uva.tables import PIECE_WORDS

_ALIGNMENT = 1024
_ROW = struct.Struct(f"{PIECE_WORDS}Q")


@attrs.define
class _Batch:
    """The pieces that a lane takes at once."""

    first: int
    count: int = 0
    longest: int = 0
    nbytes: int = 0
    # Equal slots at even steps take one DMA. Each has their address and pitch, their offset and
    # pitch in the lane's buffer, their size, and how many they are.
    dmas: list[list[int]] = attrs.Factory(list)


class PlainCopy(LaneCopy):
    """No piece may be empty. A scatter with `expected` writes only the pieces that have it."""

    def __init__(
        self, lanes: Lanes, pieces: Pieces, *, hashed: bool, expected: Sequence[int] | None
    ) -> None:
        self._pieces, self._hashed, self._expected, region = pieces, hashed, expected, pieces.region
        self._order = sorted(range(len(pieces)), key=pieces.offsets.__getitem__)
        # Slots on this GPU are worked on in place, and only their block sums need room.
        self._in_place = (
            not region.on_host
            and region.device == lanes.gpu.device
            and not any((region.address + offset) % 16 for offset in pieces.offsets)
        )
        super().__init__(lanes, 0 if self._in_place else sum(pieces.sizes))
        self._batches = self._cut(lanes.buffer_bytes)
        self._description = Description(pieces)

    def queue_all(self, receipt: Receipt) -> None:
        lanes, batches = self.lanes, self._batches
        most = max(batch.nbytes for batch in batches)
        taken = lanes.take(len(batches), 0 if self._in_place else most)
        lanes.sums.reserve(most // 16)
        if self._in_place:
            self._upload(taken)
            for batch in batches:
                self._run_kernels(batch, receipt)
            return
        for lane, batch in zip(taken, batches, strict=True):
            lanes.begin_filling(lane)
            if not lanes.outward:
                self._dma(lane, batch)
            if batch is batches[0]:  # On the way in, the link has started by now.
                self._upload(taken)
            if lanes.outward:
                self._run_kernels(batch, receipt, lane)
            else:
                lanes.begin_emptying(lane)
                self._run_kernels(batch, receipt)
            lanes.end_emptying(lane)

    def checksums(self) -> list[int]:
        """Those of pieces over 240 bytes, if the copy hashed them."""
        found = [0] * len(self._order)
        with self.results() as receipt:
            for place, checksum in zip(self._order, receipt.words, strict=False):
                found[place] = checksum
        return found

    def _upload(self, taken: Sequence[Lane]) -> None:
        lanes, table = self.lanes, self._table(taken)
        lanes.table.reserve(len(table))
        lanes.gpu.upload(lanes.work, lanes.table.address, table)

    def _run_kernels(self, batch: _Batch, receipt: Receipt, sent_from: Lane | None = None) -> None:
        lanes = self.lanes
        rows = lanes.table.address + _ROW.size * batch.first
        launch = rows, batch.count, batch.longest, self._description.run
        if lanes.outward:
            lanes.mover.copy(*launch)
        if sent_from:
            # This goes before the hash, since beside a busy model each kernel waits its turn.
            lanes.begin_emptying(sent_from)
            self._dma(sent_from, batch)
        if self._hashed:
            lanes.mover.hash(*launch, receipt.words_at + 8 * batch.first)
        if not lanes.outward:
            lanes.mover.copy(*launch)

    def _dma(self, lane: Lane, batch: _Batch) -> None:
        gpu, link = self.lanes.gpu, self.lanes.link
        for address, pitch, offset, step, size, rows in batch.dmas:
            slots, buffer = (address, pitch), (lane.address + offset, step)
            target, source = (slots, buffer) if self.lanes.outward else (buffer, slots)
            if rows == 1 or pitch == step == size:
                gpu.copy(link, target[0], source[0], size * rows)
            else:
                gpu.copy_rows(link, target, source, size, rows)

    def _table(self, taken: Sequence[Lane]) -> bytes:
        pieces, pack, rows = self._pieces, _ROW.pack, []
        starts, offsets, sizes = pieces.starts, pieces.offsets, pieces.sizes
        checksums, origin, found = self._expected or sizes, pieces.region.address, self._description
        layouts, ids, counts = found.layout_starts, found.id_starts, found.id_counts
        for lane, batch in zip(taken, self._batches, strict=True):
            buffer, sums = lane.address, self.lanes.sums.address
            # A kernel is given its batch's first row, so indices count from there.
            tail = PIECE_WORDS * (len(pieces) - batch.first)
            for i in self._order[batch.first : batch.first + batch.count]:
                address, size = origin + offsets[i] if self._in_place else buffer, sizes[i]
                value = starts[i], tail + layouts[i], tail + ids[i], counts[i]
                rows.append(pack(address, size, *value, sums, checksums[i]))
                step = -(-size // _ALIGNMENT) * _ALIGNMENT
                buffer, sums = buffer + step, sums + step // 16
        return b"".join(rows) + self._description.tail

    def _cut(self, limit: int) -> list[_Batch]:
        pieces = self._pieces
        offsets, sizes, origin = pieces.offsets, pieces.sizes, pieces.region.address
        splits = split_slots(pieces, sizes)
        batch, dma, previous, pinned_until = _Batch(0), [0] * 6, 0, 0
        batches = [batch]
        for place, i in enumerate(self._order):
            size, pitch, previous = sizes[i], offsets[i] - previous, offsets[i]
            step = -(-size // _ALIGNMENT) * _ALIGNMENT
            if batch.count and batch.nbytes + step > limit:
                batches.append(batch := _Batch(place))
            if i in splits:
                at, dma = batch.nbytes, [0] * 6
                for run in splits[i].runs:
                    batch.dmas.append([run.address, 0, at, 0, run.nbytes, 1])
                    at += run.nbytes
                batch.longest = max(batch.longest, size)
            elif (
                batch.count
                and size == dma[4]
                and pitch == (dma[1] or max(pitch, size))
                and previous < pinned_until
            ):
                dma[1] = pitch
                dma[5] += 1
            else:
                dma = [origin + previous, 0, batch.nbytes, step, size, 1]
                batch.dmas.append(dma)
                batch.longest = max(batch.longest, size)
                pinned_until = previous - previous % PINNED_BYTES + PINNED_BYTES
            batch.count += 1
            batch.nbytes += step
        return batches
