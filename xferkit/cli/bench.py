"""`xferkit bench`"""

import argparse
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import attrs
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from xferkit.bench import plot
from xferkit.bench.choice import cases, suite_names
from xferkit.bench.harness import MODEL, Case, Figure, measure, read_figures
from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.errors import InputError
from xferkit.options import parse_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any installed plugin, or one of: {', '.join(suite_names())} "
        "(default: the config's storage and transport)",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="options for the plugins")
    parser.add_argument(
        "--dir", type=Path, help="where scratch files go (default: the temp folder)"
    )
    parser.add_argument("--size", default="256MiB", help="bytes for each turn (default: 256MiB)")
    parser.add_argument(
        "--rounds", type=int, default=7, help="turns for each contender (default: 7)"
    )
    parser.add_argument(
        "--model", default=MODEL, help="for the vllm benchmark; on a GPU: 8b, 70b-rank or 1b"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw: .png, .svg or .pdf")
    parser.add_argument(
        "--replay",
        type=Path,
        action="append",
        metavar="FILE",
        help="measure nothing, and show a run that was saved with --json; repeatable",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plot.check(args.plot)
    if args.replay and args.names:
        raise InputError("--replay measures nothing, so it takes no NAME. Choose with --only.")
    figures: list[Figure] = []
    try:
        for figure in _replay(args) if args.replay else _measure(args):
            figures.append(figure)
    finally:
        if figures:  # What was measured before a failure or a Ctrl-C is still shown.
            _show(figures, args.json)
    if not figures:
        raise InputError(f"no case has {args.only!r:.80} in its name. Change or remove --only.")
    if args.plot:
        plot.draw(figures, args.plot)
    return 0


def _replay(args: argparse.Namespace) -> list[Figure]:
    return [one for path in args.replay for one in read_figures(path) if args.only in one.case]


def _measure(args: argparse.Namespace) -> Iterator[Figure]:
    if args.rounds < 1:
        raise InputError("--rounds must be 1 or more.")
    try:
        size = parse_size(args.size)
    except ValueError as expected:
        raise InputError(f"--size must be {expected}, not {args.size!r:.80}.") from None
    with contextlib.closing(cases(args.names, args.config, args.dir, size, args.model)) as chosen:
        for case in (case for case in chosen if args.only in case.name):
            yield from _with_progress(case, args.rounds)


def _with_progress(case: Case, rounds: int) -> list[Figure]:
    console = Console(stderr=True)
    # Drawn between rounds only: a thread that redrew it would disturb the contenders.
    with Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(escape(case.name), total=1 + rounds)
        advance = functools.partial(progress.update, task, advance=1, refresh=True)
        return measure(case, rounds, advance)


def _show(figures: list[Figure], as_json: bool) -> None:
    if as_json:
        print_json([attrs.asdict(f) | {"median": f.median, "spread": f.spread} for f in figures])
        return
    rows, case = [], None
    for one in figures:
        first, case = one.case != case, one.case
        ratio = "" if first else f"{one.ratio:.2f}x as fast"
        rows.append((case if first else "", one.contender, one, f"±{one.spread:.0%}", ratio))
    print_table(("case", "contender", "median", "spread", "xferkit is"), rows)
