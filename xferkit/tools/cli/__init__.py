"""The `xferkit` command. Each subcommand is a module with `configure(parser)` and `run(args)`.

Only the chosen one is imported, so `--help` never waits for torch.
"""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version

from xferkit.errors import ConfigError, InputError, Unavailable, XferkitError

COMMANDS = {
    "demo": "save a real model's KV cache, and load it in a new process",
    "plugins": "list the installed plugins, and whether each can run here",
    "doctor": "check a config, and move real bytes along its path",
    "bench": "measure a plugin beside its raw back end and the physical limit",
    "cache": "show what a config's tiers hold, or purge a model, a tenant or old records",
    "store": "inspect, verify or trim a store directory",
    "proxy": "serve prefill and decode instances behind one address",
    "conformance": "check that a plugin cannot corrupt, hang or leak",
    "new-plugin": "write the package of a new plugin",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="xferkit",
        description="Move LLM tensors between GPUs, processes, hosts and storage.",
        epilog="Exit status: 0 fine, 1 a check failed, 2 bad usage or config.",
    )
    parser.add_argument("--version", action="version", version=f"xferkit {version('xferkit')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if arguments[:1] == [name]:
            module = importlib.import_module(f"xferkit.tools.cli.{name.replace('-', '_')}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return run_command(parser.parse_args(arguments))


def run_command(args: argparse.Namespace) -> int:
    """Calls `args.run`, and turns its errors into a message and an exit status."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        return args.run(args)
    except XferkitError as error:
        print(f"xferkit: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | InputError | Unavailable) else 1
    except KeyboardInterrupt:
        return 130
