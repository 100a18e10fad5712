"""`xferkit new-plugin`"""

import argparse

from xferkit.tools import scaffold
from xferkit.tools.cli.output import add_json_flag, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the plugin's name, and the folder to write")
    parser.add_argument(
        "--hook",
        choices=sorted(scaffold.KEYS),
        default="storage",
        help="what it does (default: storage)",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    name = args.name
    files = scaffold.write_plugin(name, args.hook)
    if args.json:
        print_json({"name": name, "hook": args.hook, "files": [f"{name}/{one}" for one in files]})
    else:
        print(
            f"Wrote a working {args.hook} plugin:", *(f"  {name}/{one}" for one in files), sep="\n"
        )
        print(f"Next:\n  pip install --editable ./{name}\n  xferkit conformance {name}")
    return 0
