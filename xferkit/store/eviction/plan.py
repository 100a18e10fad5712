"""Chooses a probation from the hits at each age, and checks the choice against later hits.

An age is the number of epochs since a record's last use. A policy that keeps the records of a rank
up to some age gets their hits up to that age, and needs room for all that are younger. LRU is the
policy that has one such age for all ranks.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from xferkit.store.eviction import EPOCHS_A_TURNOVER

# The age at which a record is forgotten.
HORIZON = 16 * EPOCHS_A_TURNOVER
# A record's rank is its number of uses less one, and the last rank takes all with more.
RANKS = 3
# So the newest sixteenth of a tier, at least, is never evicted early.
SHORTEST_PROBATION = 2

# Observations fade over eight turnovers.
_FADE = 1 - 1 / (8 * EPOCHS_A_TURNOVER)
# A plan must promise this share more hits than LRU, and must then have gained this many standard
# deviations. Hits come in bursts of a whole prefix, so a smaller gain is often luck.
_LEAST_GAIN = 0.05
_LEAST_DEVIATIONS = 1.5
_AGES = np.arange(HORIZON + 1.0)

Floats = npt.NDArray[np.float64]
Numbers = npt.NDArray[np.unsignedinteger[Any]]

STATE = np.dtype(
    [
        # For each rank and age: the records that are remembered now, and their hits in this epoch.
        ("alive", np.float64, (RANKS, HORIZON)),
        ("hits", np.float64, (RANKS, HORIZON)),
        # The fading averages of those two, and the weight of all epochs in them.
        ("mean_alive", np.float64, (RANKS, HORIZON)),
        ("mean_hits", np.float64, (RANKS, HORIZON)),
        ("weight", np.float64),
        # What a hit in this epoch counts for the plan on trial: 1 if only the plan would have had
        # it, and -1 if only LRU would.
        ("stakes", np.float64, (RANKS, HORIZON)),
        # The fading sum of each epoch's gain, and that of its square.
        ("gain", np.float64),
        ("squares", np.float64),
    ]
)


class Planner:
    """Its state lies in the history's file. It works on one rank's row at a time, since numpy gives
    up the GIL for arrays of more than 500 elements."""

    def __init__(self, state: npt.NDArray[np.void]) -> None:
        self._state = state
        self._alive: Floats = state["alive"][0]
        self._hits: Floats = state["hits"][0]
        self._mean_alive: Floats = state["mean_alive"][0]
        self._mean_hits: Floats = state["mean_hits"][0]
        self._stakes: Floats = state["stakes"][0]

    def count_new(self, ranks: Numbers) -> None:
        """Records of these ranks start at age 0."""
        self._alive[:, 0] += np.bincount(ranks, minlength=RANKS)

    def count_gone(self, ranks: Numbers, ages: Numbers) -> None:
        np.add.at(self._alive.reshape(-1), ranks.astype(np.intp) * HORIZON + ages, -1.0)

    def count_hits(self, ranks: Numbers, ages: Numbers) -> None:
        """Records of these ranks and ages were used again, and so have those ages no more."""
        np.add.at(self._hits.reshape(-1), ranks.astype(np.intp) * HORIZON + ages, 1.0)
        self.count_gone(ranks, ages)

    def end_epoch(self, records: int) -> tuple[int, int]:
        """Gives the rank that ends probation and the epochs that it lasts, or zeros for LRU."""
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                trusted = self._judge_trial()
                self._age()
                plan = self._choose(records)
        except (ArithmeticError, ValueError):  # Only a damaged file holds such numbers.
            self._state.view(np.uint8)[:] = 0
            return 0, 0
        return plan if trusted else (0, 0)

    def _judge_trial(self) -> bool:
        state = self._state
        gain = sum(
            (hits * stakes).sum() for hits, stakes in zip(self._hits, self._stakes, strict=True)
        )
        state["gain"] = state["gain"] * _FADE + gain
        state["squares"] = state["squares"] * _FADE**2 + gain**2
        return int(state["gain"][0]) > _LEAST_DEVIATIONS * math.isqrt(int(state["squares"][0]))

    def _age(self) -> None:
        self._state["weight"] = weight = self._state["weight"][0] * _FADE + 1
        for rank in range(RANKS):
            alive, hits = self._alive[rank], self._hits[rank]
            self._mean_alive[rank] += (np.maximum(alive, 0) - self._mean_alive[rank]) / weight
            self._mean_hits[rank] += (hits - self._mean_hits[rank]) / weight
            alive[1:] = alive[:-1].copy()
            alive[0] = hits[:] = self._stakes[rank] = 0

    def _choose(self, records: int) -> tuple[int, int]:
        """Finds the plan with the most hits in the tier's room, and puts it on trial."""
        if not any(map(np.count_nonzero, self._mean_hits)):
            return 0, 0
        room = [_up_to_each_age(row) for row in self._mean_alive]
        hits = [_up_to_each_age(row) for row in self._mean_hits]
        # Every plan has the youngest hits, and their number only tells how often a caller repeats.
        hits = [np.maximum(row - row[SHORTEST_PROBATION], 0) for row in hits]
        lru_age = float(np.interp(records, _total(room), _AGES))
        best = (1 + _LEAST_GAIN) * np.interp(lru_age, _AGES, _total(hits))
        probations = np.arange(SHORTEST_PROBATION, min(math.ceil(lru_age), EPOCHS_A_TURNOVER))
        plan, longest_age = (0, 0), 0.0
        for rank in range(1, RANKS) if len(probations) else ():
            room_left = records - _total(room[:rank])[probations]
            ages = np.interp(room_left, _total(room[rank:]), _AGES)
            totals = _total(hits[:rank])[probations] + np.interp(ages, _AGES, _total(hits[rank:]))
            if totals[at := int(totals.argmax())] > best:
                best, plan, longest_age = totals[at], (rank, int(probations[at])), ages[at]
        if plan[0]:
            for rank in range(RANKS):
                age = plan[1] if rank < plan[0] else longest_age
                self._stakes[rank] = _share_kept(age) - _share_kept(lru_age)
        return plan


def _up_to_each_age(row: Floats) -> Floats:
    return np.concatenate(([0.0], row.cumsum()))


def _total(rows: list[Floats]) -> Floats:
    return sum(rows[1:], rows[0])


def _share_kept(age: float) -> Floats:
    """Of the records of each age, the share that a tier has if it keeps them up to this one."""
    return np.clip(age - _AGES[:HORIZON], 0, 1)
