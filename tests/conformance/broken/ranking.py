"""The `memory` plugin, with one fault each in what it keeps."""

from tests.conformance.broken import breaks
from tests.conformance.broken.framed import Memory, Options
from xferkit import Evicting, Ranking

__all__ = ["Options"]

RANKS = (Evicting, Ranking)


@breaks("storage.spare-first", "before a spare one", offers=RANKS)
class IgnoresMarks(Memory):
    def mark_spare(self, names):
        pass


@breaks("storage.spare-first", "before the last", offers=RANKS)
class EvictsASpareHeadFirst(Memory):
    def mark_spare(self, names):
        self.sound.mark_spare(names[::-1])


@breaks("storage.spare-ends", "after it was touched", offers=RANKS)
class KeepsTheMarkThroughATouch(Memory):
    def touch(self, names):
        pass


@breaks("storage.retain", "a retained record was evicted", offers=RANKS)
class RetainsNothing(Memory):
    def retain(self, names, seconds, share):
        pass


@breaks("storage.retain", "beyond its time", offers=RANKS)
class RetainsForADay(Memory):
    def retain(self, names, seconds, share):
        self.sound.retain(names, seconds and 86400, share)


@breaks("storage.retain-bound", "MiB are retained", offers=RANKS)
class RetainsBeyondTheShare(Memory):
    def retain(self, names, seconds, share):
        self.sound.retain(names, seconds, 1)


@breaks("storage.retain-bound", "before its tail", offers=RANKS)
class RetainsTheTail(Memory):
    def retain(self, names, seconds, share):
        self.sound.retain(names[::-1], seconds, share)


@breaks("storage.pressure", "says that it is not full", offers=RANKS)
class IsNeverFull(Memory):
    def pressure(self):
        return self.sound.pressure()._replace(is_full=False)
