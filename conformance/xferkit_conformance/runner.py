"""Runs each rule in processes of its own. No code of the plugin runs in the caller's process."""

import contextlib
import fnmatch
import os
import secrets
import shlex
import signal
import sys
import tempfile
import time
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xferkit
from xferkit_conformance import jobs, scratch
from xferkit_conformance.process import Process, template
from xferkit_conformance.report import Report, Result
from xferkit_conformance.rule import KEYS, Failure, Rule, Skip
from xferkit_conformance.suites import RULES
from xferkit_conformance.trial import SLOW_START, Setup

DEFAULT_TIMEOUT = 10.0
_OUTPUT_BYTES = 2000
_TIDY_SECONDS = 3.0


def rules(*hooks: str) -> list[str]:
    """The names of the rules for these hooks, or for all five."""
    for hook in hooks:
        if hook not in KEYS:
            raise xferkit.InputError(f"{hook!r:.80} is no hook. Choose from: {', '.join(KEYS)}.")
    return [name for name, rule in RULES.items() if set(rule.hooks) & set(hooks or KEYS)]


def run(
    plugin: str,
    options: Mapping[str, Any] | None = None,
    *,
    hooks: Sequence[str] = (),
    only: Sequence[str] = (),
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    on_result: Callable[[Result], None] | None = None,
) -> Report:
    """Checks the installed plugin of this name, with its table of `options`.

    `hooks` and `only` narrow the run; `only` takes rule names or patterns such as "storage.*".
    `timeout` is how long one call into the plugin may take. Raises `ConfigError` for an unknown
    plugin or a bad option, and `Unavailable` if the plugin cannot be imported.
    """
    if not 0 < timeout <= 3600:
        raise xferkit.InputError(f"timeout must be above 0 and up to 3600 seconds, not {timeout}.")
    if not isinstance(options, Mapping | None):
        raise xferkit.ConfigError(f"{plugin} must be a table of options.")
    hooks, only = ([one] if isinstance(one, str) else one for one in (hooks, only))
    with (
        tempfile.TemporaryDirectory(prefix="xferkit-conformance-") as folder,
        contextlib.closing(_Run(plugin, options or {}, seed, timeout, Path(folder))) as current,
    ):
        results = []
        for rule in current.plan(hooks, only):
            results.append(current.check(rule))
            if on_result:
                on_result(results[-1])
    if current.misconfigured and all(result.outcome == "skipped" for result in results):
        raise current.misconfigured
    outcomes = {result.outcome for result in results}
    complete = "passed" in outcomes and not current.unavailable.keys() & set(hooks)
    passed = complete and "failed" not in outcomes
    return Report(current.plugin, seed, tuple(results), current.unavailable, passed)


def check(
    plugin: str,
    rule: str,
    options: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """One rule as a test. Raises `AssertionError`, or `SkipTest` if the rule does not apply.

    A plugin that cannot run here fails, so that a missing server never looks like success.
    """
    __tracebackhide__ = True
    report = run(plugin, options, only=[rule], seed=seed, timeout=timeout)
    if report.count("failed") or report.unavailable:
        raise AssertionError(str(report))
    if not report.passed:
        raise unittest.SkipTest(report.results[0].seen)


class _Run:
    def __init__(
        self, plugin: str, options: Mapping[str, Any], seed: int, timeout: float, folder: Path
    ) -> None:
        self.plugin = plugin
        self.unavailable: dict[str, str] = {}
        self.misconfigured: xferkit.ConfigError | None = None
        self._options = dict(options)
        self._seed = seed
        self._timeout = timeout
        # The backstop for a hang that keeps the GIL, which the watchdog cannot see.
        self._limit = (SLOW_START + 2) * timeout
        self._folder = folder
        self._log = folder / "output"
        self._hooks: Sequence[str] = ()
        # For each hook that was tried: its capabilities, or what kept it from opening.
        self._probes: dict[str, set[str] | Failure] = {}
        # Makes and removes scratch areas, and so outlives the processes that use them.
        self._keeper: Process | None = None

    def plan(self, hooks: Sequence[str], only: Sequence[str]) -> list[Rule]:
        rules(*hooks)
        try:
            self.plugin, own, problem = self._keep(jobs.describe, self.plugin)
        except Failure as failure:
            raise xferkit.Unavailable(
                f'plugin "{self.plugin}" cannot be imported: {failure}',
                f"Repair or reinstall it.\n{self._output()}".strip(),
            ) from None
        if not own:
            raise xferkit.Unavailable(f'plugin "{self.plugin}": {problem}', "No rule was run.")
        for hook in set(hooks) - set(own):
            raise xferkit.InputError(
                f'"{self.plugin}" has no {hook} hook. Choose from: {", ".join(own)}.'
            )
        self._hooks = hooks or own
        if problem:
            self.unavailable = dict.fromkeys(self._hooks, problem)
        names = rules(*self._hooks)
        for wanted in only:
            if not fnmatch.filter(names, wanted):
                raise xferkit.InputError(
                    f'no rule for "{self.plugin}" matches {wanted!r:.80}. '
                    f"Choose from: {', '.join(names)}."
                )
        chosen = {name for wanted in only or ["*"] for name in fnmatch.filter(names, wanted)}
        return [RULES[name] for name in names if name in chosen]

    def check(self, rule: Rule) -> Result:
        began = time.monotonic()
        self._log.write_bytes(b"")
        try:
            self._run(rule, self._usable_hooks(rule))
        except Skip as skip:
            return Result(rule.name, "skipped", str(skip))
        except Failure as failure:
            command = ["xferkit", "conformance", self.plugin, "--rule", rule.name]
            command += ["--seed", str(self._seed)]
            if self._timeout != DEFAULT_TIMEOUT:
                command += ["--timeout", f"{self._timeout:g}"]
            seconds = time.monotonic() - began
            return Result(
                rule.name, "failed", str(failure), seconds, shlex.join(command), self._output()
            )
        return Result(rule.name, "passed", seconds=time.monotonic() - began)

    def close(self) -> None:
        if self._keeper:
            self._keeper.kill()
            self._keeper = None

    def _usable_hooks(self, rule: Rule) -> tuple[str, ...]:
        """The hooks that the plugin serves in this rule. Skips or fails if there is none."""
        hooks = [hook for hook in rule.hooks if hook in self._hooks]
        fresh = [hook for hook in hooks if hook not in (*self._probes, *self.unavailable)]
        for hook in fresh:
            try:
                with self._setup((hook,), scratch.CAPACITY) as setup:
                    self._probes[hook] = self._in_new_process(jobs.probe, setup)
            except xferkit.ConfigError as error:
                self.misconfigured, self.unavailable[hook] = error, str(error)
            except Skip as skip:
                self.unavailable[hook] = str(skip)
            except Failure as failure:
                self._probes[hook] = failure
                raise
        found = {hook: one for hook in hooks if isinstance(one := self._probes.get(hook), set)}
        if not found:
            raise Skip(self.unavailable.get(hooks[0], f"xferkit_{hooks[0]}() failed"))
        if rule.needs and not any(rule.needs.__name__ in one for one in found.values()):
            raise Skip(f"needs the capability {rule.needs.__name__}")
        return tuple(found)

    def _run(self, rule: Rule, hooks: tuple[str, ...]) -> None:
        capacity = scratch.SMALL_CAPACITY if rule.fills else scratch.CAPACITY
        with self._setup(hooks, capacity) as setup:
            if rule.fills and not setup.area.capacity:
                raise Skip("needs a scratch area, and an option named capacity")
            try:
                self._in_new_process(jobs.run_rule, rule.name, setup)
            except xferkit.ConfigError as error:
                raise Failure(str(error)) from None
            finally:
                if "storage" in hooks and {"names", "keys"} & set(os.listdir(setup.folder)):
                    # The rules for `delete` report one that does not work.
                    with contextlib.suppress(Failure):
                        self._in_new_process(jobs.sweep, setup)

    @contextlib.contextmanager
    def _setup(self, hooks: tuple[str, ...], capacity: int) -> Iterator[Setup]:
        label = f"xferkit-conformance-{secrets.token_hex(6)}"
        area = self._keep(jobs.enter_area, self.plugin, self._options, label, capacity)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                yield Setup(self.plugin, hooks, area, self._seed, self._timeout, Path(folder))
        finally:
            self._keep(jobs.leave_area)

    def _keep(self, job: Callable[..., Any], *arguments: Any) -> Any:
        self._keeper = self._keeper or self._start(group=False)
        try:
            return self._keeper.call(self._limit, job, *arguments)
        except Failure:
            self.close()
            raise

    def _in_new_process(self, job: Callable[..., Any], *arguments: Any) -> Any:
        child = self._start(group=True)
        try:
            return child.call(self._limit, job, *arguments)
        except Failure as failure:
            if "gave no answer" in str(failure):
                child.signal(signal.SIGUSR1)  # It prints its stack.
                time.sleep(0.2)
                child.kill()
            raise
        except KeyboardInterrupt:
            child.kill()
            raise
        finally:
            # Closing is a courtesy here: the rules that judge it have deadlines of their own.
            if child.state() not in "ZX":
                with contextlib.suppress(Failure):
                    child.call(min(_TIDY_SECONDS, self._timeout), jobs.tidy)
            child.kill()

    def _start(self, *, group: bool) -> Process:
        extra = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [*(entry for entry in extra if entry and entry not in sys.path), *sys.path]
        child = template().fork(group=group)
        child.call(max(self._limit, 60), jobs.arrive, dict(os.environ), path, os.getcwd(), self._log)
        return child

    def _output(self) -> str:
        with open(self._log, "ab+") as file:
            file.seek(max(file.tell() - _OUTPUT_BYTES, 0))
            return file.read(_OUTPUT_BYTES).decode(errors="replace").strip()
