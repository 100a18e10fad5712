import threading
import time
import types

import torch

import xferkit
from tests.conformance.broken import breaks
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
