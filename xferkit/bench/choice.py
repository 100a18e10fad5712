"""Which benchmarks a name stands for."""

import contextlib
import importlib
import tempfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import attrs

from xferkit.bench.harness import Case, Setup
from xferkit.bench.limits import Limits
from xferkit.bench.suites import suite_names
from xferkit.config_file import merge_file
from xferkit.errors import InputError, suggest
from xferkit.options import fold
from xferkit.registry import Registry
from xferkit.settings import Settings
from xferkit.trial import narrow

# A shipped plugin with several hooks has a suite for each, named with these endings.
_ENDINGS = {"transport": "_write", "storage": "_store"}


def cases(
    names: Sequence[str], config: Path | None, parent: Path | None, size: int, model: str
) -> Generator[Case, None, None]:
    """Those of these plugins and benchmarks, or else of the config's storage and transport. Scratch
    files go under `parent`."""
    values = merge_file({"config": config})
    with contextlib.ExitStack() as stack:
        chosen = []
        for key, name in _wanted(names, values):
            scratch = stack.enter_context(scratch_in(parent))
            chosen += _suites(Setup(name, values, scratch, size, model), key)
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
        own.clear()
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
    return importlib.import_module(f"xferkit.bench.{name}")


def _pushes_beside_limits(suite: ModuleType, setup: Setup) -> Iterator[Case]:
    setup = attrs.evolve(setup, config=narrow(setup.config, transport=setup.plugin))
    with contextlib.closing(suite.cases(setup)) as pushes:
        for case in pushes:
            with contextlib.closing(Limits(case.nbytes, setup.scratch)) as limits:
                more = limits.in_memory() if case.nbytes else {}
                yield attrs.evolve(case, contenders={**case.contenders, **more})


def _wanted(names: Sequence[str], values: dict[str, object]) -> Sequence[tuple[str | None, str]]:
    """`(the hook's config key or None for all, name)`. A wrong config is refused before any run."""
    registry = Registry(values)
    for name, table in values.items():
        if name not in attrs.fields_dict(Settings) and not isinstance(table, dict):
            registry.options(name)
    if names:
        return [(None, name) for name in names]
    registry.validate()
    if wanted := [one for one in registry.settings.selected if one[0] in ("storage", "transport")]:
        return wanted
    raise InputError("the config has no storage and no transport. Name a plugin to measure.")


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
