"""`xferkit bench`. What needs torch is imported late, so that --help does not wait for it."""

import argparse
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from xferkit.config.files import merge_file
from xferkit.config.options import parse_size
from xferkit.config.units import show_size
from xferkit.errors import InputError
from xferkit.tools.bench import plot
from xferkit.tools.bench.harness import MODEL, Figure, measure, read_figures
from xferkit.tools.cli.output import add_json_flag, print_json, print_table

if TYPE_CHECKING:
    from xferkit.tools.bench.choice import Finder
    from xferkit.tools.bench.replay import Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="any installed plugin, vllm, pair or encoder (default: the config's plugins)",
    )
    add_flags(parser)
    hits = parser.add_argument_group("hit ratio against capacity (default NAME: memory)")
    hits.add_argument(
        "--trace", type=Path, metavar="FILE", help="replay these requests: JSON lines of hash_ids"
    )
    hits.add_argument(
        "--gpu-blocks",
        type=int,
        metavar="N",
        help="replay on vLLM's scheduler, with a GPU cache of N blocks in front of all tiers",
    )
    hits.add_argument(
        "--blocks", metavar="N,N", help="the first tier's capacities (default: 1000,4000,...)"
    )
    hits.add_argument(
        "--block-size",
        default="64MiB",
        metavar="SIZE",
        help="one block's KV, on one rank (default: 64MiB, 512 tokens of an 8B model)",
    )
    hits.add_argument(
        "--block-tokens", type=int, default=512, metavar="N", help="a block's tokens (default: 512)"
    )
    hits.add_argument(
        "--at-once", type=int, default=1, metavar="N", help="requests in each batch (default: 1)"
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="cases with this in their name; repeatable"
    )
    parser.add_argument(
        "--may-evict",
        action="store_true",
        help="also measure storage in which up to --size of real records may be evicted",
    )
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
    if args.trace:
        return _run_trace(args)
    if args.blocks or args.gpu_blocks is not None:
        raise InputError("--blocks and --gpu-blocks are capacities for a trace. Add --trace FILE.")
    from xferkit.tools.bench.choice import find_benchmarks

    return run_cases(args, find_benchmarks)


def run_cases(args: argparse.Namespace, find: "Finder") -> int:
    if args.plot:
        plot.check(args.plot)
    if args.replay and args.names:
        raise InputError("--replay measures nothing, so it takes no NAME. Choose with --only.")
    figures: list[Figure] = []
    try:
        for figure in _replay(args) if args.replay else _measure(args, find):
            figures.append(figure)
    finally:
        if figures:  # What was measured before a failure or a Ctrl-C is still shown.
            _show(figures, args.json)
    if not figures and not args.only:
        raise InputError("nothing was measured. See the warning above.")
    if not figures:
        texts = " or ".join(map(repr, args.only))
        raise InputError(f"no case has {texts:.80} in its name. Change or remove --only.")
    if args.plot:
        plot.draw(figures, args.plot)
    return 0


def _run_trace(args: argparse.Namespace) -> int:
    from xferkit.tools.bench import replay
    from xferkit.tools.bench.choice import scratch_in

    if args.plot or args.replay:
        raise InputError("--trace takes neither --plot nor --replay. Save it with --json.")
    block_size, requests = _size("--block-size", args.block_size), replay.read_trace(args.trace)
    sizes = _counts(args.blocks, replay.MAX_BLOCKS) if args.blocks else None
    values, points = merge_file({"config": args.config}), []
    if args.gpu_blocks is None:
        runs, columns = _tiers_alone(args, requests, values), _columns_alone
    else:
        runs, columns = _in_engine(args, requests, values, block_size), _columns_in_engine
    try:
        for name, blocks in itertools.product(runs, sizes or replay.default_sizes(requests)):
            title = f"{name}, {blocks:,} blocks"
            with scratch_in(args.dir) as scratch, _progress(title, len(requests), 20) as advance:
                points.append(runs[name](blocks, scratch, advance))
    finally:
        if points and args.json:
            print_json([attrs.asdict(one) | {"bytes": one.blocks * block_size} for one in points])
        elif points:
            rows = [
                (
                    *(one.tier, f"{one.blocks:,}", show_size(one.blocks * block_size)),
                    *columns(one).values(),
                )
                for one in points
            ]
            print_table(("tier", "blocks", "size", *columns(points[0])), rows)
    return 0


def _tiers_alone(
    args: argparse.Namespace, requests: "Sequence[Request]", values: Mapping[str, Any]
) -> dict[str, Callable[..., Any]]:
    from xferkit.tools.bench import replay

    print(
        "This is each tier alone, with no engine. For a server's hits, add --gpu-blocks N.",
        file=sys.stderr,
    )
    tiers = args.names or ["memory"]
    return {tier: functools.partial(replay.measure, requests, values, tier) for tier in tiers}


def _in_engine(
    args: argparse.Namespace, requests: "Sequence[Request]", values: Mapping[str, Any], size: int
) -> dict[str, Callable[..., Any]]:
    from xferkit.config.config import Config
    from xferkit.tools.bench import hits, replay

    if not 2 <= args.gpu_blocks <= replay.MAX_BLOCKS:
        raise InputError(f"--gpu-blocks must be from 2 to {replay.MAX_BLOCKS}.")
    if args.block_tokens % hits.PAGE_TOKENS or not 0 < args.block_tokens <= 8192:
        raise InputError(f"--block-tokens must be a multiple of {hits.PAGE_TOKENS}, up to 8192.")
    if args.at_once < 1:
        raise InputError("--at-once must be 1 or more.")
    config = Config(**values)
    if args.names or not config.settings.storage:
        config = config.narrow(storage=args.names or ["memory"])
    config.validate()
    hits.require_vllm()
    if cut := sum(len(one.hash_ids) >= args.gpu_blocks for one in requests):
        print(f"{cut:,} prompts are cut short to fit the GPU's cache.", file=sys.stderr)
    if config.settings.packing:
        print(f"Packing is modelled: KV takes 1/{hits.PACKING} of its room.", file=sys.stderr)
    load = hits.Load(
        requests, args.gpu_blocks, args.block_tokens, size, args.at_once, args.may_evict
    )
    return {config.settings.tiers[0]: functools.partial(hits.measure, load, config)}


def _columns_alone(point: Any) -> dict[str, str]:
    own, lru = point.hit_ratio, point.lru_hit_ratio
    gain = f"{own / lru:.2f}x" if lru else ""
    return {"hit ratio": f"{own:.3f}", "with LRU": f"{lru:.3f}", "gain": gain}


def _columns_in_engine(point: Any) -> dict[str, str]:
    shares = {"computed": point.computed, "hit in GPU": point.gpu}
    shares |= {f"hit in {name}": share for name, share in point.tiers.items()}
    return {name: f"{share:.3f}" for name, share in shares.items()}


def _counts(text: str, most: int) -> list[int]:
    with contextlib.suppress(ValueError):
        counts = [int(word) for word in text.split(",")]
        if min(counts) >= 64 and max(counts) <= most:
            return counts
    raise InputError(
        f"--blocks must be numbers from 64 to {most}, like 1000,4000, not {text!r:.80}."
    )


def _size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as expected:
        raise InputError(f"{flag} must be {expected}, not {text!r:.80}.") from None


def _is_chosen(args: argparse.Namespace, case: str) -> bool:
    return not args.only or any(text in case for text in args.only)


def _replay(args: argparse.Namespace) -> list[Figure]:
    return [one for path in args.replay for one in read_figures(path) if _is_chosen(args, one.case)]


def _measure(args: argparse.Namespace, find: "Finder") -> Iterator[Figure]:
    from xferkit.tools.bench.choice import cases

    if args.rounds < 1:
        raise InputError("--rounds must be 1 or more.")
    wants = functools.partial(_is_chosen, args)
    flags = {"size": _size("--size", args.size), "model": args.model, "may_evict": args.may_evict}
    with contextlib.closing(
        cases(args.names, args.config, args.dir, find, wants=wants, **flags)
    ) as chosen:
        for case in (case for case in chosen if wants(case.name)):
            with _progress(case.name, 1 + args.rounds) as advance:
                figures = measure(case, args.rounds, advance)
            # A long run shows each case as it ends, and is then of use even if it is killed.
            print(f"{case.name}: {'; '.join(map(_summary, figures))}", file=sys.stderr, flush=True)
            yield from figures


def _summary(figure: Figure) -> str:
    remark = f", {figure.remark}" if figure.remark else ""
    return f"{figure.contender} {figure} (±{figure.spread:.0%}, {figure.ratio:.3f}x{remark})"


@contextlib.contextmanager
def _progress(title: str, steps: int, draw_every: int = 1) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    # Drawn between rounds only: a thread that redrew it would disturb the contenders.
    with Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task, done = progress.add_task(escape(title), total=steps), itertools.count()
        yield lambda: progress.update(task, advance=1, refresh=next(done) % draw_every == 0)


def _show(figures: list[Figure], as_json: bool) -> None:
    if as_json:
        print_json([attrs.asdict(f) | {"median": f.median, "spread": f.spread} for f in figures])
        return
    rows, case = [], None
    for one in figures:
        first, case = one.case != case, one.case
        ratio = one.remark if first else f"{one.ratio:.2f}x as fast"
        rows.append((case if first else "", one.contender, one, f"±{one.spread:.0%}", ratio))
    print_table(("case", "contender", "median", "spread", "xferkit is"), rows)
