"""Chooses the rules for a plugin, runs them, and says whether it passed."""

import collections
import contextlib
import fnmatch
import os
import re
import shlex
import time
import unittest
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

import xferkit
from xferkit_conformance import jobs
from xferkit_conformance.failures import Failure, Skip
from xferkit_conformance.report import Report, Result
from xferkit_conformance.rule import Rule
from xferkit_conformance.sandbox import Sandbox, Subject
from xferkit_conformance.suites import RULES
from xferkit_conformance.trial import CAPACITY, KEYS, SMALL_CAPACITY

DEFAULT_TIMEOUT = 10.0
_MAX_TIMEOUT = 3600
_MAX_PARALLEL = 64
_RAN_OUT_OF_TIME = re.compile(r"(within|waited) [\d.]+ s\b|timed out")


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
    parallel: int | None = None,
    on_result: Callable[[Result], None] | None = None,
    insecure: bool = False,
) -> Report:
    """Checks the installed plugin of this name, with its table of `options`.

    `hooks` and `only` narrow the run; `only` takes rule names or patterns such as "storage.*".
    `timeout` is how long one call into the plugin may take. `parallel` rules run at once: by
    default one for each core, up to 4. Raises `ConfigError` for an unknown plugin or a bad option,
    and `Unavailable` if the plugin cannot be imported. `insecure` is the config key of that name.
    """
    parallel = min(len(os.sched_getaffinity(0)), 4) if parallel is None else parallel
    if not 0 < parallel <= _MAX_PARALLEL:
        raise xferkit.InputError(f"parallel must be from 1 to {_MAX_PARALLEL}, not {parallel}.")
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise xferkit.InputError(
            f"timeout must be above 0 and up to {_MAX_TIMEOUT} seconds, not {timeout}."
        )
    if not isinstance(options, Mapping | None):
        raise xferkit.ConfigError(f"{plugin} must be a table of options.")
    hooks, only = ([one] if isinstance(one, str) else one for one in (hooks, only))
    with contextlib.ExitStack() as stack:
        sandboxes = [
            stack.enter_context(contextlib.closing(Sandbox(timeout))) for _ in range(parallel)
        ]
        subject = Subject(plugin, dict(options or {}), seed, timeout, insecure)
        plan = _Plan(subject, hooks, only, sandboxes[0])
        results = _run_all(plan, sandboxes, on_result or (lambda _: None))
    outcomes = {result.outcome for result in results}
    complete = "passed" in outcomes and not plan.unavailable.keys() & set(hooks)
    passed = complete and "failed" not in outcomes
    return Report(plan.subject.plugin, seed, tuple(results), plan.unavailable, passed)


def check(
    plugin: str,
    rule: str,
    options: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    insecure: bool = False,
) -> None:
    """One rule as a test. Raises `AssertionError`, or `SkipTest` if the rule does not apply.

    A plugin that cannot run here fails, so that a missing server never looks like success.
    """
    __tracebackhide__ = True
    report = run(plugin, options, only=[rule], seed=seed, timeout=timeout, insecure=insecure)
    if report.count("failed") or report.unavailable:
        raise AssertionError(str(report))
    if not report.passed:
        raise unittest.SkipTest(report.results[0].seen)


class _Plan:
    """The chosen rules, and what opening each of their hooks once has shown."""

    def __init__(
        self, subject: Subject, hooks: Sequence[str], only: Sequence[str], sandbox: Sandbox
    ):
        rules(*hooks)  # It refuses a name that is no hook.
        name, own, problem = _describe(subject.plugin, sandbox)
        for hook in hooks:
            if hook not in own:
                raise xferkit.InputError(
                    f'"{name}" has no {hook} hook. Choose from: {", ".join(own)}.'
                )
        hooks = hooks or own
        self.subject = attrs.evolve(subject, plugin=name)
        self.rules = choose(hooks, only)
        self.unavailable: dict[str, str] = {}
        self._capabilities: dict[str, set[type]] = {}
        # A hook that fails to open fails its first rule, and the others are skipped.
        self._failed_to_open: dict[str, Result] = {}
        misconfigured = None
        for hook in dict.fromkeys(hooks):
            if not (first := next((rule for rule in self.rules if hook in rule.hooks), None)):
                continue
            try:
                if problem:
                    raise Skip(problem)
                with sandbox.setup(self.subject, (hook,), CAPACITY) as setup:
                    self._capabilities[hook] = sandbox.isolate(jobs.probe, setup)
            except xferkit.ConfigError as error:
                misconfigured, self.unavailable[hook] = error, str(error)
            except Skip as skip:
                self.unavailable[hook] = str(skip)
            except Failure as failure:
                self._failed_to_open[first.name] = self._failed(first, failure, 0, sandbox)
        if misconfigured and not self._capabilities and not self._failed_to_open:
            raise misconfigured

    def check(self, rule: Rule, sandbox: Sandbox) -> Result:
        if rule.name in self._failed_to_open:
            return self._failed_to_open[rule.name]
        began = time.monotonic()
        try:
            self._run(rule, self._usable_hooks(rule), sandbox)
        except Skip as skip:
            return Result(rule.name, "skipped", str(skip))
        except (Failure, xferkit.ConfigError) as failure:
            return self._failed(rule, failure, time.monotonic() - began, sandbox)
        return Result(rule.name, "passed", seconds=time.monotonic() - began)

    def _usable_hooks(self, rule: Rule) -> tuple[str, ...]:
        """The hooks that the plugin serves in this rule."""
        usable = tuple(hook for hook in rule.hooks if hook in self._capabilities)
        if not usable:
            reasons = (self.unavailable[hook] for hook in rule.hooks if hook in self.unavailable)
            raise Skip(next(reasons, "the plugin failed to open"))
        if rule.needs and not any(rule.needs in self._capabilities[hook] for hook in usable):
            raise Skip(f"needs the capability {rule.needs.__name__}")
        return usable

    def _run(self, rule: Rule, hooks: tuple[str, ...], sandbox: Sandbox) -> None:
        capacity = SMALL_CAPACITY if rule.fills else CAPACITY
        with sandbox.setup(self.subject, hooks, capacity) as setup:
            if rule.fills and not setup.area.capacity:
                raise Skip('needs a scratch area, and an option with role="capacity"')
            try:
                sandbox.isolate(jobs.run_rule, rule.name, setup)
            finally:
                if "storage" in hooks and {"names", "keys"} & set(os.listdir(setup.folder)):
                    # A `delete` that does not work is reported by the rules for it.
                    with contextlib.suppress(Failure):
                        sandbox.isolate(jobs.delete_records, setup)

    def _failed(self, rule: Rule, failure: Exception, seconds: float, sandbox: Sandbox) -> Result:
        subject = self.subject
        command = ["xferkit", "conformance", subject.plugin, "--rule", rule.name]
        command += ["--seed", str(subject.seed)]
        if subject.timeout != DEFAULT_TIMEOUT:
            command += ["--timeout", f"{subject.timeout:g}"]
        seen, output, hint = str(failure), sandbox.output(), ""
        if _RAN_OUT_OF_TIME.search(f"{seen}\n{output}"):
            longer = min(6 * subject.timeout, _MAX_TIMEOUT)
            hint = f"if the back end is only slow, add --timeout {longer:g}, or --parallel 1"
        return Result(rule.name, "failed", seen, seconds, shlex.join(command), output, hint)


def _describe(plugin: str, sandbox: Sandbox) -> tuple[str, tuple[str, ...], str | None]:
    try:
        name, hooks, problem = sandbox.run_in_area_process(jobs.describe, plugin)
    except Failure as failure:
        raise xferkit.Unavailable(
            f'plugin "{plugin}" cannot be imported: {failure}',
            f"Repair or reinstall it.\n{sandbox.output()}".strip(),
        ) from None
    if not hooks:
        raise xferkit.Unavailable(f'plugin "{name}": {problem}', "No rule was run.")
    return name, hooks, problem


def choose(hooks: Sequence[str], only: Sequence[str]) -> list[Rule]:
    """The rules for these hooks that match one of the patterns. With none, all do."""
    names = rules(*hooks)
    for wanted in only:
        if not fnmatch.filter(names, wanted):
            raise xferkit.InputError(
                f"no rule here matches {wanted!r:.80}. Choose from: {', '.join(names)}."
            )
    chosen = {name for wanted in only or ["*"] for name in fnmatch.filter(names, wanted)}
    return [RULES[name] for name in names if name in chosen]


def _run_all(
    plan: _Plan, sandboxes: list[Sandbox], on_result: Callable[[Result], None]
) -> list[Result]:
    # There are as many sandboxes as threads, so each rule finds a free one. The one that was used
    # last is taken first, since its area process is running already.
    free = collections.deque(sandboxes)

    def check_in_a_sandbox(rule: Rule) -> Result:
        sandbox = free.popleft()
        try:
            return plan.check(rule, sandbox)
        finally:
            free.appendleft(sandbox)

    results = []
    with ThreadPoolExecutor(len(sandboxes), "conformance") as threads:
        try:
            for result in threads.map(check_in_a_sandbox, plan.rules):
                results.append(result)
                on_result(result)
        except BaseException:
            # The threads still clear their scratch areas.
            threads.shutdown(wait=False, cancel_futures=True)
            for sandbox in sandboxes:
                sandbox.interrupt()
            raise
    return results
