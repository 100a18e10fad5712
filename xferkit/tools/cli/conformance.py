"""`xferkit conformance`"""

import argparse
import contextlib
import itertools
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs
from rich.console import Console

import xferkit_conformance
from xferkit.errors import InputError
from xferkit.registry import Registry
from xferkit.tools.cli.output import add_json_flag, print_json, print_table, print_text
from xferkit.tools.doctor.targets import find_plugin, read
from xferkit_conformance import Report, Result
from xferkit_conformance.runner import choose


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="an installed plugin, or a tier of the config"
    )
    parser.add_argument("--list", action="store_true", help="state the rules, and check nothing")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a config with the plugin's options, in any form that `doctor` takes",
    )
    parser.add_argument(
        "--hook",
        action="append",
        default=[],
        help="check only this hook: storage, staging, write, reservation or notify; repeatable",
    )
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        help="check only this rule, or those that match a pattern like 'storage.*'; repeatable",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random data and operations")
    parser.add_argument(
        "--timeout",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="how long one call into the plugin may take (default: 10)",
    )
    parser.add_argument(
        "--parallel", type=int, metavar="N", help="rules at once (default: one a core, up to 4)"
    )
    parser.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.list:
        _list(args)
        return 0
    if not args.name:
        raise InputError("give the NAME of a plugin to check, or --list to see the rules.")
    plugin, options = find_plugin(args.config, args.name)
    targets = read(args.config) if args.config else ()
    insecure = any(Registry(target.values).settings.insecure for target in targets)
    if args.junit:
        _write(args.junit, "")  # So that a bad path shows now, and no older report is left.
    with _progress() as on_result:
        report = xferkit_conformance.run(
            plugin,
            options,
            hooks=args.hook,
            only=args.rule,
            seed=args.seed,
            timeout=args.timeout,
            parallel=args.parallel,
            on_result=on_result,
            insecure=insecure,
        )
    if args.config:
        report = _with_config(report, args.name, args.config)
    if args.junit:
        _write(args.junit, report.junit())
    if args.json:
        counts = {one: report.count(one) for one in ("passed", "failed", "skipped")}
        print_json(attrs.asdict(report) | {"counts": counts})
    else:
        print_table(("rule", "result", "seconds", "note"), map(_row, report.results))
        print_text(f"\n{report}")
    return 0 if report.passed else 1


def _list(args: argparse.Namespace) -> None:
    columns = ("rule", "capability", "statement")
    rows = [
        (rule.name, rule.needs.__name__ if rule.needs else "", rule.statement)
        for rule in choose(args.hook, args.rule)
    ]
    if args.json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, rows)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Result], None]]:
    """Tells of each rule on standard error: in one line on a terminal, and a line each in a log."""
    console, numbers = Console(stderr=True), itertools.count(1)
    with (
        console.status("Opening the plugin")
        if console.is_terminal
        else contextlib.nullcontext() as status
    ):

        def show(result: Result) -> None:
            line = f"{next(numbers)}. {result.rule} {result.outcome} ({result.seconds:.1f} s)"
            status.update(line) if status else print(line, file=sys.stderr, flush=True)

        yield show


def _with_config(report: Report, name: str, source: str) -> Report:
    """Makes each command that repeats a failure name the same tier and config."""

    def repeat(result: Result) -> str:
        words = shlex.split(result.repeat)
        # JSON text is not shown again, since it may hold a password.
        config = "CONFIG" if source.lstrip().startswith("{") else source
        return result.repeat and shlex.join([*words[:2], name, *words[3:], "--config", config])

    results = tuple(attrs.evolve(one, repeat=repeat(one)) for one in report.results)
    return attrs.evolve(report, results=results)


def _row(result: Result) -> tuple[str, ...]:
    """The whole of a failure follows the table."""
    note = result.seen if len(result.seen) <= 70 else result.seen[:67] + "..."
    seconds = "" if result.outcome == "skipped" else f"{result.seconds:.1f}"
    return result.rule, "FAILED" if result.outcome == "failed" else result.outcome, seconds, note


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another file.") from None
