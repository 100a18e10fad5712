"""`xferkit bench`. Each module of `suites` is a benchmark: a generator `cases(setup)`.

A plugin with no module of its own gets that of its hook.
"""

import argparse
import contextlib
import importlib
import pkgutil
import tempfile
from pathlib import Path

import attrs
from rich.console import Console
from rich.progress import Progress

from xferkit import config
from xferkit.cli.bench import suites
from xferkit.cli.bench.harness import Figure, Setup, measure
from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.errors import InputError, suggest
from xferkit.options import fold, parse_size


def configure(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(name.replace("_", "-") for name in _suites())
    parser.add_argument("name", metavar="NAME", help=f"any plugin, or one of: {names}")
    parser.add_argument("--config", type=Path, metavar="FILE", help="options for the plugin")
    parser.add_argument(
        "--dir", type=Path, help="where scratch files go (default: the temp folder)"
    )
    parser.add_argument("--size", type=parse_size, default="256MiB", help="bytes for each turn")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the figures (PNG or SVG)")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1:
        raise InputError("--rounds must be 1 or more")
    values = config.read_file(args.config) if args.config else {}
    figures: list[Figure] = []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "xferkit-", args.dir)))
        console = Console(stderr=True)
        progress = stack.enter_context(
            Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        )
        for suite in _choose(args.name):
            module = importlib.import_module(f"{suites.__name__}.{suite}")
            setup = Setup(args.name, values, scratch, args.size)
            with contextlib.closing(module.cases(setup)) as cases:
                for case in (case for case in cases if args.only in case.name):
                    task = progress.add_task(case.name, total=1 + args.rounds)

                    def advance(task: int = task) -> None:
                        progress.update(task, advance=1, refresh=True)  # type: ignore[arg-type]

                    figures += measure(case, args.rounds, advance)
    if args.json:
        print_json([attrs.asdict(f) | {"median": f.median, "spread": f.spread} for f in figures])
    else:
        print_table(("case", "contender", "median", "spread", "xferkit is"), map(_row, figures))
    return 0


def _suites() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(suites.__path__) if found.name[0] != "_"]


def _choose(name: str) -> list[str]:
    if fold(name) in _suites():
        return [fold(name)]
    raise InputError(f"no benchmark is named {name!r:.80}. {suggest(fold(name), _suites())}")


def _row(figure: Figure) -> tuple[str, ...]:
    seconds, nbytes = figure.median, figure.nbytes
    median = f"{nbytes / seconds / 1e9:.2f} GB/s" if nbytes else f"{seconds * 1e6:,.0f} µs"
    return figure.case, figure.contender, median, f"±{figure.spread:.0%}", f"{figure.ratio:.2f}x"
