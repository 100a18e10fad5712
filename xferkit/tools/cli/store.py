"""`xferkit store`"""

import argparse
import functools
import os
import re
from collections import Counter
from pathlib import Path

import attrs

from xferkit.config.options import parse_size
from xferkit.errors import InputError
from xferkit.tools.cache import directory, usage
from xferkit.tools.cli.cache import print_usage
from xferkit.tools.cli.output import add_action, print_json, print_table

_MAX_ROWS = 50


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    add = functools.partial(add_action, actions)
    add("info", _info, "show the size by model, namespace, tenant and last use")
    verify = add("verify", _verify, "check every record, and exit with 1 if any is damaged")
    verify.add_argument("--repair", action="store_true", help="remove the damaged records")
    trim = add("trim", _trim, "remove the least recently used records, down to a size")
    trim.add_argument(
        "--to", "--size", required=True, metavar="SIZE", help='such as "100GiB"; 0 removes all'
    )
    for command in actions.choices.values():
        command.add_argument("path", type=Path, metavar="PATH", help="the store's directory")


def run(args: argparse.Namespace) -> int:
    root = Path(os.path.expanduser(args.path))
    with directory.store_at(root):
        return args.action(root, args)


def _info(root: Path, args: argparse.Namespace) -> int:
    with directory.as_tier(root) as tier:
        use = usage.measure(tier)
    if args.json:
        groups = attrs.asdict(use)
        total = groups.pop("total")
        print_json({"path": str(root), "capacity": tier.capacity, **total, **groups})
    else:
        print_usage([(tier, use)])
    return 1 if use.problem else 0


def _verify(root: Path, args: argparse.Namespace) -> int:
    total, findings = directory.verify(root, repair=args.repair)
    counts = Counter(dict.fromkeys(("damaged", "removed", "unreadable", "newer"), 0))
    counts.update(one.state for one in findings)
    if args.json:
        listed = [attrs.asdict(one) for one in findings]
        print_json({"path": str(root), **attrs.asdict(total), **counts, "findings": listed})
    else:
        if findings:
            rows = [(one.path, one.state, one.problem) for one in findings[:_MAX_ROWS]]
            print_table(("record", "state", "why"), rows)
        if len(findings) > _MAX_ROWS:
            print(f"... and {len(findings) - _MAX_ROWS:,} more. --json lists all.")
        summary = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        print(f"Checked {total}: {summary or 'all sound'}.")
        if counts["damaged"] and not args.repair:
            print("A damaged record is a miss, never a wrong byte. --repair removes it.")
    return 1 if counts["damaged"] or counts["unreadable"] else 0


def _trim(root: Path, args: argparse.Namespace) -> int:
    try:
        size = 0 if re.fullmatch(r"0\s*([kmgtp]i?)?b?", args.to, re.I) else parse_size(args.to)
    except ValueError as expected:
        raise InputError(f"--to must be 0 or {expected}, not {args.to!r:.80}.") from None
    before, after = directory.trim(root, size)
    if args.json:
        print_json({"path": str(root), "before": attrs.asdict(before), **attrs.asdict(after)})
    else:
        print(f"The store had {before}, and has {after}.")
    return 0
