"""The cases of the race, and the engines that are up for them."""

import contextlib
import functools
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from xferkit.errors import InputError, TransferError, suggest
from xferkit.registry import Registry
from xferkit.tools.bench.harness import MODEL, BenchSetup, Case, Contender, SeveralFigures, require
from xferkit.tools.bench.limits import Limits, fio, fio_works
from xferkit.tools.bench.race.entrants import (
    DISK,
    NONE,
    RIVALS,
    TMPFS,
    XFERKIT,
    Entrant,
    fit_together,
    in_heats,
)
from xferkit.tools.bench.race.models import SHAPES, Shape
from xferkit.tools.bench.race.process import EngineProcess
from xferkit.tools.trial import for_inspection

log = logging.getLogger("xferkit.bench")

_LONG = 31 << 10
_CHAT_FIGURES = [
    f"{what}, {label}"
    for what in ("first token", "between tokens")
    for label in ("median", "99th percentile")
]


@attrs.frozen
class _Event:
    name: str
    # The first is compared with the others.
    entrants: Sequence[str]
    # A method of `Workloads`, with all its arguments but the seed.
    work: tuple[Any, ...]
    # The figures that the work gives, if it gives several. Each is a case.
    figures: Sequence[str] = ()
    # Whether to report the room that `_LONG` tokens take. The first entrant's tier must have room
    # for them, so this is its first event.
    weighs: bool = False


_CONNECTORS = (XFERKIT, *RIVALS)
_EVENTS = (
    _Event("turn of 31k + 1,024", (*_CONNECTORS, NONE), ("turn", _LONG, 1024), weighs=True),
    _Event("long turn from file on tmpfs", (TMPFS, *RIVALS), ("turn", _LONG, 1024), weighs=True),
    _Event("turn of 8k + 512", (*_CONNECTORS, NONE), ("turn", 8 << 10, 512)),
    _Event("turn of 20k + 1,000", (*_CONNECTORS, NONE), ("turn", 20 << 10, 1000)),
    _Event("wholly stored prompt of 20k", (*_CONNECTORS, NONE), ("turn", 20 << 10, 1)),
    _Event("burst of 32 stored prompts of 4k", _CONNECTORS, ("burst",)),
    _Event("chat", _CONNECTORS, ("chat",), _CHAT_FIGURES),
    _Event("no hits, mostly prefill", (XFERKIT, NONE), ("no_hits", 24, 2048, 16)),
    _Event("no hits, mostly decode", (XFERKIT, NONE), ("no_hits", 256, 64, 160)),
    _Event("KV of 31k from a cold disk", (DISK,), ("turn", _LONG, 1), weighs=True),
)


def cases(setup: BenchSetup) -> Iterator[Case]:
    for name in ("8b", "70b-rank") if setup.model == MODEL else (setup.model,):
        if name not in SHAPES:
            raise InputError(f"on a GPU, --model names a shape. {suggest(name, SHAPES)}")
        with contextlib.ExitStack() as stack:
            shm = Path(stack.enter_context(tempfile.TemporaryDirectory("", "xferkit-", "/dev/shm")))
            disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=setup.scratch)))
            race = _Race(name, SHAPES[name], disk, shm)
            stack.callback(race.keep_only, ())
            yield from race.cases(setup.wants)


def engine_arguments(
    model: Path, kv_bytes: int, connector: tuple[str, Any] | None
) -> dict[str, Any]:
    """torch.compile is off, since it would take minutes for each engine. Decoding has graphs."""
    sizes = [1, 2, 4, 8, 12, 16, 32, 64, 128, 192, 256]
    arguments = {
        "model": str(model),
        "max_model_len": 33024,
        "max_num_seqs": 256,
        "kv_cache_memory_bytes": kv_bytes,
        "gpu_memory_utilization": 0.05,
        "enable_prefix_caching": True,
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        },
    }
    if connector:
        keys = ("kv_connector", "kv_connector_extra_config", "kv_role")
        arguments["kv_transfer_config"] = dict(zip(keys, (*connector, "kv_both"), strict=True))
    return arguments


def check_exact(engine: EngineProcess, *arguments: object) -> None:
    found = engine.ask("exact", *arguments)
    if (
        found["loaded"] != found["own"]
        or not found["own"][0]
        or found["other"][1] == found["own"][1]
    ):
        raise TransferError(f'with "{engine.name}", a loaded prefix is not exact: {found}')


class _Race:
    def __init__(self, name: str, shape: Shape, disk: Path, shm: Path) -> None:
        self._name, self._shape, self._disk = name, shape, disk
        self._entrants = {
            one: Entrant.named(one, shape, disk, shm) for one in (*_CONNECTORS, NONE, TMPFS, DISK)
        }
        self._engines: dict[str, EngineProcess] = {}
        # The bytes that `_LONG` tokens took in an entrant's tier.
        self._room: dict[str, int] = {}
        self._first_seeds = itertools.count(0, 1000)

    def cases(self, wanted: Callable[[str], bool]) -> Iterator[Case]:
        events = [event for event in _EVENTS if any(map(wanted, self._titles(event)))]
        needed = self._named([name for event in events for name in event.entrants])
        if fit_together(needed):
            self._start(needed)
            for event in events:
                yield from self._event_cases(event, event.entrants)
            return
        for leader in (XFERKIT, TMPFS, DISK):
            if led := [event for event in events if event.entrants[0] == leader]:
                others = self._named([name for event in led for name in event.entrants[1:]])
                for heat in in_heats(self._entrants[leader], others):
                    self._start(heat)
                    for event in led:
                        present = [name for name in event.entrants if name in self._engines]
                        if len(present) > 1 or leader == DISK:
                            yield from self._event_cases(event, present)

    def keep_only(self, names: Sequence[str]) -> None:
        for name in [name for name in self._engines if name not in names]:
            self._engines.pop(name).close()
            shutil.rmtree(self._entrants[name].folder, ignore_errors=True)

    def _named(self, names: Sequence[str]) -> list[Entrant]:
        return [one for one in self._entrants.values() if one.name in names]

    def _titles(self, event: _Event) -> list[str]:
        title = f"{self._name}: {event.name}"
        return [f"{title}, {figure}" for figure in event.figures] or [title]

    def _event_cases(self, event: _Event, names: Sequence[str]) -> Iterator[Case]:
        first, titles = next(self._first_seeds), self._titles(event)
        turns: dict[str, Any] = {}
        for name in names:
            label = "the GPU's own cache" if name == NONE and event.work[0] == "turn" else name
            turns[label] = functools.partial(self._turn, name, event, itertools.count(first))
        remark = self._weigh(names[0]) if event.weighs else ""
        if event.figures:
            several = {name: SeveralFigures(turn) for name, turn in turns.items()}
            for title, figure in zip(titles, event.figures, strict=True):
                yield Case(title, 0, {name: one.field(figure) for name, one in several.items()})
        elif DISK in names:
            kv_bytes = _LONG * self._shape.token_bytes
            with contextlib.closing(Limits(self._room[DISK], self._disk)) as limits:
                if rival := self._bare_disk(limits, kv_bytes):
                    yield Case(titles[0], kv_bytes, turns | rival, remark)
        else:
            yield Case(titles[0], 0, turns, remark)

    def _turn(self, name: str, event: _Event, seeds: Iterator[int]) -> Any:
        if name == DISK:
            _drop_from_page_cache(self._entrants[name].folder)
        return self._engines[name].ask(*event.work, next(seeds))

    def _weigh(self, name: str) -> str:
        if name not in self._room:
            before = _bytes_in_tier(self._entrants[name])
            self._engines[name].ask("store", 1, _LONG)
            self._room[name] = _bytes_in_tier(self._entrants[name]) - before
            require(self._room[name] > 0, f'"{name}" stored nothing of a long prompt.')
        return f"the KV took 1/{_LONG * self._shape.token_bytes / self._room[name]:.3f} of its size"

    def _bare_disk(self, limits: Limits, kv_bytes: int) -> dict[str, Contender]:
        """It reads as many bytes as xferkit has on the disk, so that the disk's own cache favours
        neither. It gives the time that the KV would take at that rate if it were not packed."""
        stored, path = self._room[DISK], self._disk / "fio"
        reads = limits.on_disk(write=False)
        if not reads:
            log.warning("%s has no direct I/O, so no disk was measured. Change --dir.", self._disk)
        elif fio_works(self._disk):
            reads = {"fio": functools.partial(fio, path, "read", stored)}

        def at_that_rate(read: Callable[[], Any]) -> float:
            return read() * kv_bytes / stored

        return {name: functools.partial(at_that_rate, read) for name, read in reads.items()}

    def _start(self, heat: Sequence[Entrant]) -> None:
        """Starts side by side those that are not up yet, and ends all others."""
        self.keep_only([one.name for one in heat])
        new = [one for one in heat if one.name not in self._engines]
        for one in new:
            one.folder.mkdir()
            model = one.shape.write(self._disk / f"model of {one.name}")
            arguments = engine_arguments(model, one.cache_bytes, one.connector)
            # Short prefills get graphs too, as in a compiled engine. Without them the model's own
            # Python would take ten times as long as the step, and hide any connector.
            arguments["compilation_config"]["cudagraph_mode"] = "FULL_AND_PIECEWISE"
            arguments["compilation_config"]["cudagraph_capture_sizes"] += [512, 1024, 2048]
            self._engines[one.name] = EngineProcess(
                one.name,
                self._disk / f"{one.name}.log",
                arguments,
                VLLM_USE_BREAKABLE_CUDAGRAPH="1",
            )
        for one in new:
            self._engines[one.name].ask("ready")
        for one in new:
            if one.connector:
                check_exact(self._engines[one.name])


def _bytes_in_tier(entrant: Entrant) -> int:
    tier = entrant.storage["storage"]
    registry = for_inspection(Registry(entrant.storage), tier, read_only=True)
    with contextlib.closing(registry.open("storage", tier)) as storage:
        return sum(nbytes for page in storage.pages() for _, nbytes, _ in page)


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
