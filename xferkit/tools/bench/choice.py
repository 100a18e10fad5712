"""Which benchmarks a name stands for."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.options import fold
from xferkit.config.settings import Settings
from xferkit.errors import InputError, suggest
from xferkit.registry import Registry
from xferkit.tools.bench import encoder, pair, vllm
from xferkit.tools.bench.generic import control, staging, storage, transport
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.trial import tiers_meant

_SERVING = {"encoder": encoder.cases, "pair": pair.cases, "vllm": vllm.cases}
_BY_HOOK: dict[str, Callable[[BenchSetup], Iterator[Case]]] = {
    "storage": storage.cases,
    "transport": transport.cases,
    "staging": staging.cases,
    "reservation": functools.partial(control.cases, key="reservation"),
    "notify": functools.partial(control.cases, key="notify"),
}
# These run from a checkout, and the command only says so.
_IN_THE_TESTS = (
    *("contains", "gpu", "matmul", "mooncake_store", "mooncake_write"),
    *("toolkit", "waiting", "write"),
)

# Gives the benchmarks of `setup.plugin`, for one hook's config key or for all. None of them has
# started yet, so a wrong name is refused before any run.
Finder = Callable[[BenchSetup, str | None], list[Iterator[Case]]]


def cases(
    names: Sequence[str], config: Path | None, parent: Path | None, find: Finder, **flags: Any
) -> Generator[Case, None, None]:
    """Those of these plugins and benchmarks, or else of the config's storage and transport. Scratch
    files go under `parent`, and `flags` are the other fields of `BenchSetup`."""
    registry = Registry({"config": config})
    with contextlib.ExitStack() as stack:
        chosen = []
        for key, name in _wanted(names, registry):
            for plugin, values in _configs(registry, key, name):
                scratch = stack.enter_context(scratch_in(parent))
                chosen += find(BenchSetup(plugin, values, scratch, **flags), key)
        if not chosen:
            raise InputError(
                "the config has no transport, and no storage to write to. Name a plugin to measure."
            )
        for benchmark in chosen:
            yield from benchmark


def find_benchmarks(setup: BenchSetup, only_key: str | None) -> list[Iterator[Case]]:
    registry, name = Registry({}), fold(setup.plugin)
    plugins = {fold(one): one for one in registry.names}
    if name in plugins:
        setup = attrs.evolve(setup, plugin=plugins[name])
        return [_BY_HOOK[key](setup) for key in ([only_key] if only_key else registry.keys(name))]
    if name in _SERVING:
        return [_SERVING[name](setup)]
    if name in _IN_THE_TESTS:
        raise InputError(
            f'the benchmark "{setup.plugin}" is part of xferkit\'s tests. In a checkout of its '
            f"source, run `python -m tests.benchmarks {setup.plugin}`, with the same flags."
        )
    known = {*registry.names, *_SERVING}
    raise InputError(
        f"no plugin or benchmark is named {setup.plugin!r:.80}. {suggest(name, known)}"
    )


def _wanted(names: Sequence[str], registry: Registry) -> Sequence[tuple[str | None, str]]:
    """`(the hook's config key or None for all, name)`. A wrong config is refused before any run."""
    for name, table in registry.values.items():
        if name not in attrs.fields_dict(Settings) and not isinstance(table, dict):
            registry.options(name)
    if names:
        return [(None, name) for name in names]
    registry.validate()
    return [one for one in registry.settings.selected if one[0] in ("storage", "transport")]


def _configs(registry: Registry, key: str | None, name: str) -> list[tuple[str, dict[str, Any]]]:
    """`(plugin or benchmark, config)`. Benchmarks know no tiers, so each tier that the name means
    gets a config in which its options are its plugin's."""
    tiers = tiers_meant(registry.settings, name) if key != "transport" else []
    if not tiers:
        return [(name, registry.values)]
    writable = [tier for tier in tiers if not tier.read_only]
    if key is None and not writable:
        raise InputError(
            f'the tier "{tiers[0].name}" is read-only, and a benchmark must write. Use the config '
            "of an instance that writes to it."
        )
    configs = []
    for tier in writable:
        own = {"storage": tier.plugin, fold(tier.plugin): registry.table(tier.name)}
        configs.append((tier.plugin, registry.values | own))
    return configs


@contextlib.contextmanager
def scratch_in(parent: Path | None) -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory("", "xferkit-", parent)
    except OSError as error:
        raise InputError(
            f"cannot write to {parent or 'the temp folder'}: {error.strerror}. Set --dir to a "
            "directory that this user may write to."
        ) from None
    with folder as name:
        yield Path(name).absolute()
