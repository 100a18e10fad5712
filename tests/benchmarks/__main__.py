import argparse
import functools
import importlib
import pkgutil
import sys

from tests import benchmarks
from xferkit.errors import InputError, suggest
from xferkit.tools.cli import bench, run_command

NAMES = [
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if not module.name.startswith(("_", "test_"))
]


def load(name):
    if name.replace("_", "-") not in NAMES:
        raise InputError(f"no benchmark is named {name!r:.80}. {suggest(name, NAMES)}")
    return importlib.import_module(f"tests.benchmarks.{name.replace('-', '_')}")


def find(setup, _key):
    return [load(setup.plugin).cases(setup)]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=benchmarks.__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}")
    bench.add_flags(parser)
    parser.set_defaults(run=functools.partial(bench.run_cases, find=find))
    args = parser.parse_args(arguments)
    if not (args.names or args.replay):
        parser.error(f"name a benchmark: {', '.join(NAMES)}")
    return run_command(args)


if __name__ == "__main__":
    sys.exit(main())
