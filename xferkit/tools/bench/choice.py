"""Which benchmarks a name stands for."""

import contextlib
import importlib
import tempfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from xferkit.config.options import fold
from xferkit.config.settings import Settings
from xferkit.errors import InputError, suggest
from xferkit.registry import Registry
from xferkit.tools.bench.harness import Case, Setup
from xferkit.tools.bench.limits import Limits
from xferkit.tools.bench.suites import suite_names
from xferkit.tools.trial import narrow, tiers_meant

# A shipped plugin with several hooks has a suite for each, named with these endings.
_ENDINGS = {"transport": "_write", "storage": "_store"}


def cases(
    names: Sequence[str], config: Path | None, parent: Path | None, size: int, model: str
) -> Generator[Case, None, None]:
    """Those of these plugins and benchmarks, or else of the config's storage and transport. Scratch
    files go under `parent`."""
    registry = Registry({"config": config})
    with contextlib.ExitStack() as stack:
        chosen = []
        for key, name in _wanted(names, registry):
            for plugin, values in _configs(registry, key, name):
                scratch = stack.enter_context(scratch_in(parent))
                chosen += _suites(Setup(plugin, values, scratch, size, model), key)
        if not chosen:
            raise InputError(
                "the config has no transport, and no storage to write to. Name a plugin to measure."
            )
        for suite in chosen:
            yield from suite


def _suites(setup: Setup, only_key: str | None) -> list[Iterator[Case]]:
    """For each hook of a plugin, its own suite if it is shipped with one, or else a generic one.
    None has started yet, so a wrong name is refused before any run."""
    registry, name = Registry({}), fold(setup.plugin)
    own = set(map(fold, suite_names()))
    plugins = {fold(one): one for one in registry.names}
    if name not in plugins:
        if name in own:
            return [_module(f"suites.{name}").cases(setup)]
        known = {*registry.names, *suite_names()}
        raise InputError(
            f"no plugin or benchmark is named {setup.plugin!r:.80}. {suggest(name, known)}"
        )
    if not registry.module(name).__name__.startswith("xferkit_plugins."):
        own.clear()  # A third party's plugin may have the name of one of our suites.
    setup = attrs.evolve(setup, plugin=plugins[name])
    chosen: list[Iterator[Case]] = []
    for key in [only_key] if only_key else registry.keys(name):
        if key in ("reservation", "notify"):
            chosen.append(_module("generic.control").cases(setup, key))
            continue
        shipped = (f"suites.{one}" for one in (name, name + _ENDINGS.get(key, "")) if one in own)
        suite = _module(next(shipped, f"generic.{key}"))
        if key == "transport" and not getattr(suite, "HAS_OWN_LIMITS", False):
            chosen.append(_pushes_beside_limits(suite, setup))
        else:
            chosen.append(suite.cases(setup))
    return chosen


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"xferkit.tools.bench.{name}")


def _pushes_beside_limits(suite: ModuleType, setup: Setup) -> Iterator[Case]:
    setup = attrs.evolve(setup, config=narrow(setup.config, transport=setup.plugin))
    with contextlib.closing(suite.cases(setup)) as pushes:
        for case in pushes:
            with contextlib.closing(Limits(case.nbytes, setup.scratch)) as limits:
                more = limits.in_memory() if case.nbytes else {}
                yield attrs.evolve(case, contenders={**case.contenders, **more})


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
    """`(plugin or benchmark, config)`. Suites know no tiers, so each tier that the name means gets
    a config in which its options are its plugin's."""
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
