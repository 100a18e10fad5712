"""`xferkit bench`"""

import argparse
import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from xferkit.bench import plot
from xferkit.bench.choice import choose, suite_names
from xferkit.bench.harness import MODEL, Case, Figure, Setup, measure, read_figures
from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.config_file import merge_file
from xferkit.errors import InputError
from xferkit.options import parse_size
from xferkit.settings import Settings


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
    values = merge_file({"config": args.config})
    wanted = _wanted(args.names, values)
    with contextlib.ExitStack() as stack:
        chosen = []
        for key, name in wanted:
            scratch = stack.enter_context(_scratch(args.dir))
            chosen.append(choose(Setup(name, values, scratch, size, args.model), key))
        for suite in itertools.chain(*chosen):
            with contextlib.closing(suite()) as cases:
                for case in (case for case in cases if args.only in case.name):
                    yield from _with_progress(case, args.rounds)


def _wanted(names: list[str], values: dict[str, object]) -> Sequence[tuple[str | None, str]]:
    """`(the hook's config key or None for all, name)`. A wrong config is refused before any run."""
    from xferkit.registry import Registry  # Not above, so that --help does not wait for torch.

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
def _scratch(parent: Path | None) -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory("", "xferkit-", parent)
    except OSError as error:
        raise InputError(
            f"cannot write to {parent or 'the temp folder'}: {error.strerror}. Set --dir to a "
            "directory that this user may write to."
        ) from None
    with folder as name:
        yield Path(name).absolute()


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
