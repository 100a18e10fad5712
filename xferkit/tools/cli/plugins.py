"""`xferkit plugins`"""

import argparse
import contextlib
import sys

import attrs

from xferkit.registry import installed_plugins
from xferkit.tools.cli.output import add_json_flag, print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    # What a plugin prints as it loads must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        plugins = installed_plugins()
    if args.json:
        shown = attrs.filters.exclude("traits")
        print_json([attrs.asdict(p, filter=shown) | {"available": not p.problem} for p in plugins])
    else:
        print_table(
            ("name", "hooks", "available", "about"),
            (
                (p.name, ", ".join(p.hooks), f"no: {p.problem}" if p.problem else "yes", p.summary)
                for p in plugins
            ),
        )
    return 0
