"""The history's hash table: each remembered record's rank, and when it was last used.

A record may lie in any slot of one bucket, and a new one takes that of the oldest. The table is
large enough that this is nearly always one that is past the horizon anyway.
"""

import mmap
from operator import itemgetter

import numpy as np
import numpy.typing as npt

from xferkit.store.eviction import EPOCHS_A_TURNOVER, REORDERED, SPARE, USED, plan
from xferkit.store.eviction.plan import HORIZON, RANKS, Numbers

# One forgotten block can cost a whole prefix. Half this room loses 6% of the hits on real traffic.
_SLOTS_A_RECORD = 6 * HORIZON // EPOCHS_A_TURNOVER
_CHOICES = 4
# A slot is one word, so that it is read with one access. `tag` is 30 bits of the record's key and
# two of its rank. The epochs of its last use and of its last rise in rank are kept modulo 65,536.
# A spare record's `ranked_in` is one more than its `used_in`, which no other record's can be.
_SLOT = np.dtype([("tag", np.uint32), ("used_in", np.uint16), ("ranked_in", np.uint16)])
# A bucket is fetched as one element, which costs one cache miss.
_BUCKET = np.dtype((np.void, _CHOICES * _SLOT.itemsize))
_FOUND = np.int32(1 << 16)
_RANK_BITS = np.uint32(3)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# For each rank, the epochs that must pass before a use counts as another. One request may load a
# record and later save it again, and several of an engine's workers may each load it.
_EPOCHS_BETWEEN_USES = np.array([2, *[EPOCHS_A_TURNOVER] * (RANKS - 1)], np.uint16)

Keys = npt.NDArray[np.uint64]
Slots = npt.NDArray[np.intp]
Flags = npt.NDArray[np.bool_]


def size_for(records: int) -> int:
    return plan.STATE.itemsize + records * _SLOTS_A_RECORD * _SLOT.itemsize


class Table:
    """`now` is the present epoch."""

    def __init__(self, memory: mmap.mmap, at: int, records: int) -> None:
        self.planner = plan.Planner(np.frombuffer(memory, plan.STATE, 1, at))
        self._words = np.frombuffer(
            memory, np.uint64, records * _SLOTS_A_RECORD, at + plan.STATE.itemsize
        )
        self._buckets = self._words.view(_BUCKET)

    def note(self, digests: bytes, kinds: bytes, now: int) -> None:
        """Applies entries of the journal. A record's uses among them count as one, and one that is
        not remembered is entered only if it was `USED`."""
        keys, epoch = _keys(digests).tolist(), _epoch(now)
        entries = list(zip(keys, kinds, strict=True))
        others = [entry for entry in entries if entry[1] != SPARE]
        if uses := dict(sorted(others, key=itemgetter(1))):
            used, kind = np.array(list(uses), np.uint64), np.array(list(uses.values()))
            slots, known = self._find(used, epoch)
            if np.count_nonzero(known):
                self._use_again(slots[known], kind[known] != REORDERED, epoch)
            if np.count_nonzero(new := ~known & (kind == USED)):
                self._enter(used[new], slots[new], epoch)
        if SPARE in kinds:
            spare = [key for key, kind in dict(entries).items() if kind == SPARE]
            slots, known = self._find(np.array(spare, np.uint64), epoch)
            self._set_aside(slots[known], epoch)

    def ranks_below(self, digests: bytes, rank: int, now: int) -> Flags:
        """False for a record that is not remembered, since its uses may have gone unseen."""
        slots, known = self._find(_keys(digests), _epoch(now))
        return known & (self._words[slots].view(_SLOT)["tag"] & _RANK_BITS < rank)

    def _find(self, keys: Keys, epoch: np.uint16) -> tuple[Slots, Flags]:
        """Each record's slot if it is remembered, and else the slot that it would take."""
        tags, best = _tags(keys), np.zeros(len(keys), np.int32)
        buckets = ((keys >> 32) * np.uint64(len(self._buckets)) >> 32).astype(np.intp)
        found = self._buckets.take(buckets).view(_SLOT)
        for choice in range(_CHOICES):
            ages = epoch - found["used_in"][choice::_CHOICES]
            its_own = (found["tag"][choice::_CHOICES] ^ tags <= _RANK_BITS) & (ages < HORIZON)
            # The highest score wins, and its remainder says which slot has it.
            best = np.maximum(best, np.where(its_own, _FOUND, ages) * _CHOICES + choice)
        return buckets * _CHOICES + best % _CHOICES, best >= _FOUND * _CHOICES

    def _use_again(self, slots: Slots, is_use: Flags, epoch: np.uint16) -> None:
        entries = self._words[slots].view(_SLOT)
        ranks, ages, spare = _read(entries, epoch)
        counts = is_use & ~spare & (epoch - entries["ranked_in"] >= _EPOCHS_BETWEEN_USES[ranks])
        new_ranks = np.minimum(ranks + counts, RANKS - 1)
        self.planner.count_hits(ranks[~spare], ages[~spare])
        self.planner.count_new(new_ranks)
        entries["tag"] = entries["tag"] & ~_RANK_BITS | new_ranks
        entries["used_in"] = entries["ranked_in"][counts | spare] = epoch
        self._words[slots] = entries.view(np.uint64)

    def _set_aside(self, slots: Slots, epoch: np.uint16) -> None:
        entries = self._words[slots].view(_SLOT)
        ranks, ages, spare = _read(entries, epoch)
        self.planner.count_gone(ranks[~spare], ages[~spare])
        entries["used_in"] = epoch
        entries["ranked_in"] = entries["used_in"] + np.uint16(1)
        self._words[slots] = entries.view(np.uint64)

    def _enter(self, keys: Keys, slots: Slots, epoch: np.uint16) -> None:
        self.planner.count_new(np.zeros(len(keys), np.uint8))
        for _ in range(_CHOICES):  # Of several that want one slot, all but one must try again.
            entries = np.empty(len(keys), _SLOT)
            entries["tag"] = _tags(keys)
            entries["used_in"] = entries["ranked_in"] = epoch
            self._words[slots] = words = entries.view(np.uint64)
            if not len(keys := keys[self._words[slots] != words]):
                return
            slots, _ = self._find(keys, epoch)


def _read(entries: npt.NDArray[np.void], epoch: np.uint16) -> tuple[Numbers, Numbers, Flags]:
    """Each record's rank and age, and whether it is spare."""
    return (
        np.minimum(entries["tag"] & _RANK_BITS, RANKS - 1),
        np.minimum(epoch - entries["used_in"], HORIZON - 1),
        entries["ranked_in"] - entries["used_in"] == 1,
    )


def _keys(digests: bytes) -> Keys:
    words = np.frombuffer(digests, np.uint64)
    return (words[::4] ^ words[3::4].byteswap()) * _MIXER


def _tags(keys: Keys) -> npt.NDArray[np.uint32]:
    return keys.astype(np.uint32) & ~_RANK_BITS


def _epoch(now: int) -> np.uint16:
    """A new table's slots say 0, and must count as past the horizon."""
    return np.uint16((now + HORIZON) & 0xFFFF)
