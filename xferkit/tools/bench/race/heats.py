"""Who races, and in what."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from xferkit.errors import InputError, TransferError, Unavailable, suggest
from xferkit.tools.bench.harness import MODEL, BenchSetup, Case, Contender, SeveralFigures
from xferkit.tools.bench.limits import fio
from xferkit.tools.bench.race.models import SHAPES, Shape
from xferkit.tools.bench.race.process import EngineProcess

XFERKIT, NONE = "xferkit, memory", "no connector"
RIVALS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
TIERS, TMPFS, DISK = "xferkit, memory and file", "xferkit, file on tmpfs", "xferkit, file on disk"

# What the GPU's own cache holds, and what each connector may keep.
_GPU_TOKENS, _HOST_TOKENS = 48 << 10, 160 << 10
# What an engine needs beside those and its weights, on the GPU and again on the host.
_OTHER_BYTES = 4 << 30
_MAX_ENGINES = 5
_CHAT_FIGURES = [
    f"{what}, {label}"
    for what in ("first token", "between tokens")
    for label in ("median", "99th percentile")
]


def cases(setup: BenchSetup) -> Iterator[Case]:
    for name in ("8b", "70b-rank") if setup.model == MODEL else (setup.model,):
        if name not in SHAPES:
            raise InputError(f"on a GPU, --model names a shape. {suggest(name, SHAPES)}")
        with contextlib.ExitStack() as stack:
            shm = Path(stack.enter_context(tempfile.TemporaryDirectory("", "xferkit-", "/dev/shm")))
            disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=setup.scratch)))
            race = _Race(name, SHAPES[name], disk, shm)
            stack.callback(race.keep_only, ())
            yield from race.cases()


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
        self._name, self._shape, self._disk, self._shm = name, shape, disk, shm
        self._engines: dict[str, EngineProcess] = {}
        self._heat: Sequence[str] = ()
        self._first_seeds = itertools.count(0, 1000)

    def cases(self) -> Iterator[Case]:
        shape = self._shape
        on_gpu = shape.weight_bytes + _GPU_TOKENS * shape.token_bytes + _OTHER_BYTES
        on_host = _HOST_TOKENS * shape.token_bytes + _OTHER_BYTES
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory
        if (room := min(gpu_bytes // on_gpu, host_bytes // on_host, _MAX_ENGINES)) < 2:
            raise Unavailable(
                f"two {self._name} engines do not fit on this machine", "Try --model 1b."
            )
        others = [*RIVALS, NONE, TIERS, TMPFS, DISK]
        for at in range(0, len(others), room - 1):
            self._heat = [XFERKIT, *others[at : at + room - 1]]
            self.keep_only([XFERKIT])
            yield from (case for case in self._heat_cases() if len(case.contenders) > 1)

    def keep_only(self, names: Sequence[str]) -> None:
        for name in [name for name in self._engines if name not in names]:
            self._engines.pop(name).close()
            for root in (self._shm, self._disk):
                shutil.rmtree(root / name, ignore_errors=True)

    def _heat_cases(self) -> Iterator[Case]:
        connectors, with_rivals = [name for name in self._heat if name != NONE], [XFERKIT, *RIVALS]
        for thousands in (1, 8, 32):
            length, size = thousands << 10, f"{thousands}k tokens"
            loads = self._turns(connectors, lambda _, n=length: ("stored", 1, n, 1))
            if thousands == 8 and TMPFS in loads:
                computed = self._turns([TMPFS], lambda seed: ("computed", 8192, seed))[TMPFS]
                loads["computed"] = SeveralFigures(computed).field("new")
            if thousands == 32 and DISK in loads and shutil.which("fio"):
                nbytes = length * self._shape.token_bytes
                loads["fio, the same bytes"] = functools.partial(
                    fio, self._disk / "fio", "read", nbytes
                )
            yield self._case(f"first token, {size} stored", loads)
        again = self._turns([*with_rivals, NONE], lambda seed: ("computed", 32 << 10, seed))
        again = {name: SeveralFigures(turn).field("again") for name, turn in again.items()}
        yield self._case("first token, 32k tokens in the GPU's cache", again)
        burst = self._turns([*with_rivals, TIERS], lambda _: ("stored", 32, 4096, 8))
        yield self._case("32 stored prompts of 4k at once", burst)
        chats = {
            name: SeveralFigures(turn)
            for name, turn in self._turns(with_rivals, lambda s: ("chat", s)).items()
        }
        for figure in _CHAT_FIGURES:
            yield self._case(
                f"chat, {figure}", {name: one.field(figure) for name, one in chats.items()}
            )
        for label, work in (("prefill", (24, 2048, 16)), ("decode", (256, 64, 160))):
            turns = self._turns(
                [*with_rivals, NONE], lambda seed, work=work: ("no_hits", *work, seed)
            )
            yield self._case(f"no hits, mostly {label}", turns)

    def _case(self, name: str, contenders: Mapping[str, Contender]) -> Case:
        return Case(f"{self._name}: {name}", 0, contenders)

    def _turns(self, names: Sequence[str], work: Callable[..., tuple[Any, ...]]) -> dict[str, Any]:
        """A contender for each of those in this heat. Each of its turns has a new seed."""

        def turn(name: str, seeds: Iterator[int]) -> Any:
            self._start_heat()
            return self._engines[name].ask(*work(next(seeds)))

        first = next(self._first_seeds)
        return {
            n: functools.partial(turn, n, itertools.count(first)) for n in names if n in self._heat
        }

    def _start_heat(self) -> None:
        new = [name for name in self._heat if name not in self._engines]
        model = self._shape.write(self._disk / "model") if new else Path()
        for name in new:
            for root in (self._shm, self._disk):
                (root / name).mkdir()
            kv_bytes = _GPU_TOKENS * self._shape.token_bytes
            arguments = engine_arguments(model, kv_bytes, self._connector(name))
            # Short prefills get graphs too, as in a compiled engine. Without them the model's own
            # Python would take ten times as long as the step, and hide any connector.
            arguments["compilation_config"]["cudagraph_mode"] = "FULL_AND_PIECEWISE"
            arguments["compilation_config"]["cudagraph_capture_sizes"] += [512, 1024, 2048]
            self._engines[name] = EngineProcess(
                name, self._disk / f"{name}.log", arguments, VLLM_USE_BREAKABLE_CUDAGRAPH="1"
            )
        for name in new:
            self._engines[name].ask("ready")
        for name in new:
            if name != NONE:
                check_exact(self._engines[name])

    def _connector(self, name: str) -> tuple[str, dict[str, Any]] | None:
        nbytes = _HOST_TOKENS * self._shape.token_bytes
        if name in (NONE, *RIVALS):
            return None if name == NONE else (name, {"cpu_bytes_to_use": nbytes})
        options = {
            "memory": {"directory": str(self._shm / name), "capacity": nbytes},
            "file": {
                "path": str((self._shm if name == TMPFS else self._disk) / name),
                "capacity": nbytes,
            },
        }
        tiers = {XFERKIT: ["memory"], TIERS: ["memory", "file"]}.get(name, ["file"])
        config = {
            "storage": tiers,
            "weights_id": "random",
            **{tier: options[tier] for tier in tiers},
        }
        # A slow disk is to be measured, not avoided.
        return "XferkitConnector", config | {"decline_slow_loads": name != DISK}
