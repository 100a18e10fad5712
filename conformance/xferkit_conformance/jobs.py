"""The runner's requests that touch the plugin. Each runs in a process that may be lost."""

import contextlib
import faulthandler
import importlib
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import xferkit
from xferkit_conformance import process
from xferkit_conformance.failures import Raised, Skip
from xferkit_conformance.suites import RULES
from xferkit_conformance.trial import Trial, TrialSetup

_area = contextlib.ExitStack()


def adopt_environment(
    environment: Mapping[str, str], path: Sequence[str], cwd: str, log: Path
) -> None:
    """Copies the runner's present environment, which may have changed since the template began."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.path[:] = path
    importlib.invalidate_caches()
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)


def describe(name: str) -> tuple[str, tuple[str, ...], str | None]:
    (found,) = xferkit.installed_plugins(name)
    return found.name, found.hooks, found.problem


def enter_area(name: str, options: Mapping[str, Any], capacity: int) -> object:
    # If the runner is killed, this waits for the rule's processes to end, and removes the area.
    process.cleanup.push(_area)
    process.cleanup.callback(time.sleep, 0.5)
    try:
        return _area.enter_context(xferkit.Config(**{name: options}).scratch(name, capacity))
    except xferkit.Unavailable as error:
        raise Skip(str(error)) from None


def leave_area() -> None:
    process.cleanup.pop_all()
    _area.close()


def probe(setup: TrialSetup) -> set[type]:
    """The capabilities of the plugin's object. Skips if it cannot or must not run here."""
    trial = Trial(setup)
    try:
        opened = trial.open()
    except Raised as failure:
        if isinstance(failure.__cause__, xferkit.Unavailable):
            raise Skip(str(failure.__cause__)) from None
        if isinstance(failure.__cause__, xferkit.ConfigError):
            raise failure.__cause__ from None
        raise
    if trial.offers(opened, xferkit.Evicting) and not setup.area.confined:
        raise Skip(
            "it evicts, and has no scratch area, so the rules could evict a live store's records. "
            'Give the plugin an option with role="directory", or a scratch() function.'
        )
    needed = {rule.needs for rule in RULES.values()}
    return {one for one in needed if one and trial.offers(opened, one)}


def run_rule(name: str, setup: TrialSetup) -> None:
    # Peers come from a copy of this process as it is now: with no plugin, thread or device in it.
    RULES[name].body(Trial(setup, process.fork_here()))


def delete_records(setup: TrialSetup) -> None:
    """Deletes the records of a rule, however it ended."""
    trial = Trial(attrs.evolve(setup, hooks=("storage",)))
    if (names := setup.folder / "names").exists():
        trial.open().delete(names.read_text().split())
    if (keys := setup.folder / "keys").exists():
        trial.connector(helpers=False).delete(keys.read_text(encoding="utf-8").splitlines())
