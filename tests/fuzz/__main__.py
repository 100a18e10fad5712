"""Coverage-guided fuzzing: `python -m tests.fuzz PARSER --seconds 600`. Needs atheris.

An input that fails is saved in the work folder. Add it to the target's `SEEDS` with its fix.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

import atheris
import torch  # noqa: F401  (Imported first, so that it is not instrumented.)

from tests.fuzz import PARSERS

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("parser", choices=PARSERS)
parser.add_argument("--seconds", type=int, default=60)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--work", type=Path, help="keeps the corpus from run to run")
args = parser.parse_args()

with atheris.instrument_imports(include=["xferkit", "xferkit_plugins"]):
    target = importlib.import_module(f"tests.fuzz.{args.parser}")

work = args.work or Path(tempfile.mkdtemp(prefix="xferkit-fuzz-"))
corpus = work / args.parser
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.SEEDS):
    (corpus / f"seed-{number}").write_bytes(seed)
words = work / f"{args.parser}.dict"
words.write_text("".join('"' + "".join(f"\\x{b:02x}" for b in w) + '"\n' for w in target.WORDS))

flags = {
    "max_total_time": args.seconds,
    "seed": args.seed,
    "dict": words,
    "max_len": 4096,
    "timeout": 30,
    "rss_limit_mb": 2048,
    "artifact_prefix": f"{work}/{args.parser}-",
    "print_final_stats": 1,
}
argv = [sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
atheris.Setup(argv, atheris.instrument_func(target.check))
atheris.Fuzz()
