"""The one way to measure: contenders take turns within a run, and are compared as ratios."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec

from xferkit.config.units import show_speed, show_time
from xferkit.errors import InputError, TransferError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Does the work once. Gives the seconds that count, or None to be timed from outside.
Contender = Callable[[], float | None]


@attrs.frozen
class BenchSetup:
    """What the command line gives a benchmark."""

    plugin: str
    config: Mapping[str, Any]
    # An empty directory, removed afterwards.
    scratch: Path
    # Bytes to move in each turn.
    size: int
    # What the benchmarks that start vLLM serve.
    model: str = MODEL
    # Whether a storage plugin may be measured in the room that its real records take.
    may_evict: bool = False
    # Whether the case of this name will be run. It need only be asked to spare a costly start.
    wants: Callable[[str], bool] = attrs.field(default=lambda _: True)


@attrs.frozen
class Case:
    """The first contender is xferkit, and the others are what it is compared with.

    With `nbytes` 0 the case is shown as a time, not as a speed.
    """

    name: str
    nbytes: int
    contenders: Mapping[str, Contender]
    # Shown beside xferkit's figure.
    remark: str = ""


class SeveralFigures:
    """Work that gives several figures.

    It runs for the first case, and the others share its turns.
    """

    def __init__(self, turn: Callable[[], Mapping[str, float]]) -> None:
        self._turn = turn
        self._results: list[Mapping[str, float]] = []

    def field(self, name: str) -> Contender:
        rounds = itertools.count()

        def read() -> float:
            if (number := next(rounds)) == len(self._results):
                self._results.append(self._turn())
            return self._results[number][name]

        return read


@attrs.frozen
class Figure:
    case: str
    contender: str
    nbytes: int
    seconds: Sequence[float]
    # How many times faster xferkit was than this contender: the median over the rounds.
    ratio: float
    remark: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quartiles(self) -> list[float]:
        if len(self.seconds) < 2:
            return [self.median] * 3
        return statistics.quantiles(self.seconds, method="inclusive")

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, over the median."""
        low, _, high = self.quartiles
        return (high - low) / 2 / self.median

    def measure(self, seconds: float) -> float:
        """A turn as it is shown: bytes a second, or else seconds."""
        return self.nbytes / seconds if self.nbytes else seconds

    def __str__(self) -> str:
        return show_speed(self.nbytes, self.median) if self.nbytes else show_time(self.median)


def read_figures(path: Path) -> list[Figure]:
    """The figures of a run that was saved with `--json`."""
    try:
        figures = msgspec.json.decode(path.read_bytes(), type=list[Figure])
        if not figures or any(min(one.seconds, default=0) <= 0 for one in figures):
            raise ValueError("it has no times")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not the output of `xferkit bench --json`: {error}") from None
    return figures


def require(condition: object, problem: str) -> None:
    """Ends the run, so that no figure comes from a turn that failed or moved wrong bytes."""
    if not condition:
        raise TransferError(problem)


def median_time(action: Callable[[], object], turns: int = 1) -> float:
    times = []
    for _ in range(turns):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def beside_busy_thread(turn: Callable[[], float]) -> float:
    """As in an engine whose interpreter is busy: a thread that wants the GIL waits 5 ms for it."""

    def spin() -> None:
        while not stop.is_set():
            sum(range(1000))

    stop, spinner = threading.Event(), threading.Thread(target=spin)
    spinner.start()
    try:
        return turn()
    finally:
        stop.set()
        spinner.join()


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
            "" if number else case.remark,
        )
        for number, (name, times) in enumerate(seconds.items())
    ]
