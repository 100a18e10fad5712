import threading
import time
import types

import attrs
import torch

import xferkit
from tests.conformance.broken import breaks
from tests.store import packing_staging
from xferkit import Blocks, Piece
from xferkit.tools.scaffold.templates.staging import StridedStaging


class OnCuda(StridedStaging):
    device_type = "cuda"

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def fence(self, device):
        return torch.cuda.current_stream(device).record_event()

    def gather(self, pieces):
        with torch.cuda.stream(self.stream):
            super().gather(pieces)
        self.stream.synchronize()

    def scatter(self, pieces):
        with torch.cuda.stream(self.stream):
            super().scatter(pieces)
        self.stream.synchronize()


@breaks("staging.fence", "missed a kernel", gpu=True)
class HasNoFence(OnCuda):
    def fence(self, device):
        return None


@breaks("connector.store-gpu", "behind a busy stream", hook="staging", gpu=True)
class SavesWithNoFence(HasNoFence):
    pass


@breaks("staging.fence", "missed a kernel", gpu=True)
class FencesTheDefaultStream(OnCuda):
    def fence(self, device):
        return torch.cuda.default_stream(device).record_event()


@breaks("staging.own-stream", "waited for an unrelated kernel", gpu=True)
class CopiesOnTheDefaultStream(OnCuda):
    def __init__(self):
        self.stream = torch.cuda.default_stream()


@breaks("staging.fence", "never ends", slow=True)
class HasAnEndlessFence(StridedStaging):
    def fence(self, device):
        return self

    def query(self):
        return False


@breaks("staging.exact-bytes", "a transposed tensor")
class IgnoresStrides(StridedStaging):
    def gather(self, pieces):
        def dense(value):
            return value.as_strided((value.numel(),), (1,))

        super().gather([Piece(dense(piece.value), piece.start, piece.slot) for piece in pieces])


@breaks("staging.blocks", "layers one after another")
class SortsBlocks(StridedStaging):
    def gather(self, pieces):
        def ordered(value):
            return value.cache.blocks(sorted(value.ids)) if isinstance(value, Blocks) else value

        super().gather([Piece(ordered(piece.value), piece.start, piece.slot) for piece in pieces])


@breaks("staging.bounds", "after gather")
class PadsSlots(StridedStaging):
    def gather(self, pieces):
        for slot in (piece.slot for piece in pieces):
            slot.region.slot(slot.offset, slot.nbytes + -slot.nbytes % 4).tensor.zero_()
        super().gather(pieces)


@breaks("staging.landed", "a slot's end")
class ReturnsBeforeItLands(StridedStaging):
    def gather(self, pieces):
        threading.Timer(30, super().gather, [pieces]).start()


@breaks("staging.threads", "differ")
class SharesItsPieces(StridedStaging):
    def gather(self, pieces):
        self.pieces = pieces
        time.sleep(0.02)
        super().gather(self.pieces)


@breaks("staging.no-leaks", "PagedCache is still referenced", slow=True)
class KeepsItsLastCache(StridedStaging):
    def gather(self, pieces):
        if isinstance(pieces[0].value, Blocks):
            self.cache = pieces[0].value.cache
        super().gather(pieces)


class Queueing(StridedStaging):
    """It is sound."""

    hashed = None

    def prepare(self, values):
        pass

    def plan_gather(self, pieces):
        return self.planned(pieces, lambda: self.gather(list(pieces)))

    def plan_scatter(self, pieces, checksums):
        pairs = zip(pieces, checksums, strict=True)
        sound = (piece for piece, digest in pairs if xferkit.checksum(piece.slot.view) == digest)
        return self.planned(pieces, lambda: self.scatter(list(sound)))

    def planned(self, pieces, start):
        def checksums():
            return [xferkit.checksum(piece.slot.view[: self.hashed]) for piece in pieces]

        return types.SimpleNamespace(
            start=start, run=start, query=lambda: True, checksums=checksums
        )


@breaks("staging.queued", "after a damaged slot was refused", offers=(xferkit.Queueing,))
class QueuesWithoutChecking(Queueing):
    def plan_scatter(self, pieces, checksums):
        return self.planned(pieces, lambda: self.scatter(list(pieces)))


@breaks("staging.queued", "after a planned gather", offers=(xferkit.Queueing,))
class QueuesAsItPlans(Queueing):
    def plan_gather(self, pieces):
        self.gather(list(pieces))
        return self.planned(pieces, lambda: None)


@breaks("staging.checksums", "a wrong checksum for 241 bytes", offers=(xferkit.Queueing,))
class HashesOnlyAPrefix(Queueing):
    hashed = 240


@breaks("staging.checked", "slots were refused", offers=(xferkit.Queueing,))
class ScattersBeforeItChecks(QueuesWithoutChecking):
    pass


Packer = packing_staging.Staging


def breaks_packing(rule, seen):
    return breaks(rule, seen, offers=packing_staging.TRAITS.capabilities)


def with_one_nan(data):
    values = torch.frombuffer(data, dtype=torch.bfloat16)
    values[values.isnan()] = torch.nan


@breaks_packing("staging.packs", "as the reference unpacks it")
class PacksAllNansAlike(Packer):
    def _flat(self, pieces, place):
        with_one_nan(data := super()._flat(pieces, place))
        return data


@breaks_packing("staging.packs", "after measuring")
class MeasuresInTheSlots(Packer):
    def plan_measure(self, pieces):
        self.plan_gather(pieces).run()
        return super().plan_measure(pieces)


@breaks_packing("staging.packs", "outside the slots, after packing")
class PadsPackedSlots(Packer):
    def plan_pack(self, pieces, measured):
        pieces.slot(0, measured[0].nbytes + 256).tensor.zero_()
        return super().plan_pack(pieces, measured)


@breaks_packing("staging.unpacks", "after unpacking")
class UnpacksAllNansAlike(Packer):
    def __init__(self):
        super().__init__()
        scatter = self.scatter
        self.scatter = lambda pieces: (with_one_nan(pieces[0].slot.view), scatter(pieces))


@breaks_packing("staging.packed-blocks", "layers one after another, after unpacking")
class UnpacksIntoSortedBlocks(Packer):
    def plan_unpack(self, pieces, sections):
        values = [value.cache.blocks(sorted(value.ids)) for value in pieces.values]
        return super().plan_unpack(attrs.evolve(pieces, values=values), sections)


@breaks_packing("staging.split-slots", "wrong checksums for the sections")
class PacksPastTheFirstRun(Packer):
    def plan_pack(self, pieces, measured):
        return super().plan_pack(attrs.evolve(pieces, splits={}), measured)


@breaks_packing("staging.split-slots", "a split slot, after a gather")
class GathersPastTheFirstRun(Packer):
    def plan_gather(self, pieces):
        return super().plan_gather(attrs.evolve(pieces, splits={}))


@breaks_packing("staging.sections", r"after start_sections\(1\) that followed 1")
class UnpacksSectionsAgain(Packer):
    def plan_unpack(self, pieces, sections):
        copy = super().plan_unpack(pieces, sections)
        unpack = copy._unpack
        copy._unpack = lambda numbers: unpack(range(numbers.stop))
        return copy


@breaks_packing("staging.mark", "once its mark was reached")
class MarksTooEarly(Packer):
    def plan_unpack(self, pieces, sections):
        self.queue(lambda: time.sleep(2))
        return super().plan_unpack(pieces, sections)

    def mark(self, device):
        return types.SimpleNamespace(query=lambda: True)


@breaks_packing("staging.packed-checked", "after section 0 of piece 0 had a flipped bit")
class UnpacksAroundTheDamage(Packer):
    def plan_unpack(self, pieces, sections):
        copy = super().plan_unpack(pieces, sections)
        unpack = copy._unpack
        copy._unpack = lambda numbers: [unpack([number]) for number in numbers][-1]
        return copy


@breaks_packing("staging.packed-bounds", "after unpacking sections of zeros")
class RunsOnWithoutAnEndCode(Packer):
    def plan_unpack(self, pieces, sections):
        if not any(pieces.slot(0, sections[0].nbytes).view):
            beyond = packing_staging.slot_with(bytes(2))
            self.scatter([Piece(pieces.values[0], pieces.starts[0] - 2, beyond)])
        return super().plan_unpack(pieces, sections)


@breaks_packing("staging.changed-value", "as the reference unpacks it")
class CutsWhatNoLongerFits(Packer):
    def plan_pack(self, pieces, measured):
        def cut(pieces, place):
            rows = zip(whole(pieces, place), packing_staging.spans(measured[place]), strict=True)
            return [section[: end - start] for section, (start, end) in rows]

        whole, self._packed = self._packed, cut
        return super().plan_pack(pieces, measured)
