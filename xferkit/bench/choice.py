"""Which benchmarks a name stands for. Each module of `suites` has a generator `cases(setup)`."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Generator

import attrs

from xferkit.bench import suites
from xferkit.bench.harness import Case, Setup
from xferkit.errors import InputError, suggest
from xferkit.options import fold

Suite = Callable[[], Generator[Case, None, None]]

# A shipped plugin with several hooks has a suite for each, named with these endings.
_ENDINGS = {"transport": "_write", "storage": "_store"}
# Host memory and sockets are not their limits, so their suites bring their own.
_ON_GPUS = {"cuda_ipc"}


def suite_names() -> list[str]:
    found = pkgutil.iter_modules(suites.__path__)
    return [one.name.replace("_", "-") for one in found if one.name[0] != "_"]


def choose(setup: Setup, only_key: str | None = None) -> list[Suite]:
    """For each hook of a plugin, its own suite if it is shipped with one, or else a generic one."""
    from xferkit.registry import Registry  # Not above, so that --help does not wait for torch.

    registry, name = Registry({}), fold(setup.plugin)
    own = set(map(fold, suite_names()))
    plugins = {fold(one): one for one in registry.names}
    if name not in plugins:
        if name in own:
            return [functools.partial(_cases, f"suites.{name}", setup)]
        known = {*registry.names, *suite_names()}
        raise InputError(
            f"no plugin or benchmark is named {setup.plugin!r:.80}. {suggest(name, known)}"
        )
    if not registry.module(name).__name__.startswith("xferkit_plugins."):
        own.clear()
    setup = attrs.evolve(setup, plugin=plugins[name])
    chosen: list[Suite] = []
    for key in [only_key] if only_key else registry.keys(name):
        found = [f"suites.{one}" for one in (name, name + _ENDINGS.get(key, "")) if one in own]
        if key == "transport" and name not in _ON_GPUS:
            chosen.append(functools.partial(_pushes, (*found, "generic.transport")[0], setup))
        elif key in ("reservation", "notify"):
            chosen.append(functools.partial(_cases, "generic.control", setup, key))
        else:
            chosen.append(functools.partial(_cases, (*found, f"generic.{key}")[0], setup))
    return chosen


def _cases(module: str, setup: Setup, *more: str) -> Generator[Case, None, None]:
    return importlib.import_module(f"xferkit.bench.{module}").cases(setup, *more)


def _pushes(module: str, setup: Setup) -> Generator[Case, None, None]:
    from xferkit.bench.limits import Limits
    from xferkit.trial import narrow

    setup = attrs.evolve(setup, config=narrow(setup.config, transport=setup.plugin))
    with contextlib.closing(_cases(module, setup)) as cases:
        for case in cases:
            with contextlib.closing(Limits(case.nbytes, setup.scratch)) as limits:
                more = limits.in_memory() if case.nbytes else {}
                yield attrs.evolve(case, contenders={**case.contenders, **more})
