"""The `memory` plugin, with one fault each."""

from tests.conformance.broken import breaks
from xferkit import Framed, Lending, SplitSlot
from xferkit_plugins.memory import Options, xferkit_storage

__all__ = ["Options"]


class Memory:
    def __init__(self, options):
        self.sound = sound = xferkit_storage(options)
        for name in dir(sound):
            if not (name.startswith("_") or hasattr(self, name)):
                setattr(self, name, getattr(sound, name))


@breaks("storage.scattered-room", "evicted to make a hole", offers=(Lending, Framed))
class EvictsForAHole(Memory):
    def claim(self, sizes):
        slots = self.sound.claim(sizes)
        if any(slot and len(slot.runs) > 4 for slot in slots):
            self.delete([name for name, _, _ in next(self.pages())[:2]])
        return slots


@breaks("storage.scattered-room", "found no room, though half", offers=(Lending, Framed))
class NeedsOneRun(Memory):
    def claim(self, sizes):
        slots = self.sound.claim(sizes)
        self.release([slot for slot in slots if isinstance(slot, SplitSlot)])
        return [None if isinstance(slot, SplitSlot) else slot for slot in slots]


@breaks("storage.scattered-room", "a borrowed record", offers=(Lending, Framed))
class LendsRunsInAnotherOrder(Memory):
    def borrow(self, names):
        slots = self.sound.borrow(names)
        return [SplitSlot.of([*slot.runs[-2::-1], slot.runs[-1]]) for slot in slots]


@breaks("storage.publish", "is not xferkit.Framed", offers=(Lending,))
class SplitsWithoutSayingSo(Memory):
    def claim(self, sizes):
        slots = self.sound.claim(sizes)
        return [SplitSlot.of([slot.cut(0, 1), slot.cut(1, slot.nbytes - 1)]) for slot in slots]


@breaks("storage.publish", "not whole 4 KiB frames", offers=(Lending, Framed))
class SplitsInsideAFrame(SplitsWithoutSayingSo):
    pass


@breaks("storage.shorten", "did not free the rest", offers=(Lending, Framed))
class ShortensNothing(Memory):
    def shorten(self, slots):
        pass
