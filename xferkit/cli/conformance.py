"""`xferkit conformance`"""

import argparse
import shlex
import sys
from pathlib import Path

import attrs

import xferkit_conformance
from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.errors import InputError
from xferkit.registry import Registry
from xferkit_conformance import Report, Result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="an installed plugin")
    parser.add_argument("--config", metavar="FILE", help="a config with the plugin's options")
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
    options = Registry({"config": args.config}).table(args.name)
    if args.junit:
        _write(args.junit, "")  # So that a bad path shows now, and no older report is left.
    report = xferkit_conformance.run(
        args.name,
        options,
        hooks=args.hook,
        only=args.rule,
        seed=args.seed,
        timeout=args.timeout,
        parallel=args.parallel,
        on_result=_show_progress if sys.stderr.isatty() else None,
    )
    if sys.stderr.isatty():
        print(file=sys.stderr)
    if args.config:
        report = _with_config(report, args.config)
    if args.junit:
        _write(args.junit, report.junit())
    if args.json:
        counts = {one: report.count(one) for one in ("passed", "failed", "skipped")}
        print_json(attrs.asdict(report) | {"counts": counts})
    else:
        print_table(("rule", "result", "seconds", "note"), map(_row, report.results))
        print("\n" + "".join(c if c.isprintable() or c == "\n" else "?" for c in str(report)))
    return 0 if report.passed else 1


def _show_progress(result: Result) -> None:
    mark = {"passed": ".", "failed": "F", "skipped": "s"}[result.outcome]
    print(mark, end="", file=sys.stderr, flush=True)


def _with_config(report: Report, path: str) -> Report:
    flag = f" --config {shlex.quote(path)}"
    results = (attrs.evolve(one, repeat=one.repeat and one.repeat + flag) for one in report.results)
    return attrs.evolve(report, results=tuple(results))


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
