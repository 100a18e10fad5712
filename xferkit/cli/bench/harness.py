"""The one way to measure: contenders take turns within a run, and are compared as ratios."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

# Does the work once. Gives the seconds that count, or None to be timed from outside.
Contender = Callable[[], float | None]


@attrs.frozen
class Setup:
    """What the command line gives a benchmark."""

    plugin: str
    config: Mapping[str, Any]
    # An empty directory, removed afterwards.
    scratch: Path
    # Bytes to move in each turn.
    size: int


@attrs.frozen
class Case:
    """The first contender is xferkit, and the others are what it is compared with.

    With `nbytes` 0 the case is shown as a time, not as a speed.
    """

    name: str
    nbytes: int
    contenders: Mapping[str, Contender]


@attrs.frozen
class Figure:
    case: str
    contender: str
    nbytes: int
    seconds: Sequence[float]
    # How many times faster xferkit was than this contender: the median over the rounds.
    ratio: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, over the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / self.median


def measure(case: Case, rounds: int, advance: Callable[[], None]) -> list[Figure]:
    seconds: dict[str, list[float]] = {name: [] for name in case.contenders}
    order = list(case.contenders)
    for _ in range(1 + rounds):  # The first round warms up.
        for name in order:
            began = time.perf_counter()
            own = case.contenders[name]()
            seconds[name].append(time.perf_counter() - began if own is None else own)
        order = order[1:] + order[:1]
        advance()
    ours = next(iter(seconds.values()))[1:]
    return [
        Figure(
            case.name,
            name,
            case.nbytes,
            times[1:],
            statistics.median(theirs / mine for theirs, mine in zip(times[1:], ours, strict=True)),
        )
        for name, times in seconds.items()
    ]
