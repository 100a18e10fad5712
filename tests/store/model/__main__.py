import argparse
import itertools
import logging
import sys
import tempfile
from pathlib import Path

import tests.store.model
from tests import installing
from tests.store.model import PLUGINS, SETUPS

if __name__ == "__main__":
    from tests.store.model.driver import drive

    parser = argparse.ArgumentParser(description=tests.store.model.__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 10), metavar=("FIRST", "END"))
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    failed = 0
    with tempfile.TemporaryDirectory() as site:
        installing.advertise(Path(site), "model", PLUGINS)
        sys.path.append(site)
        for seed, setup in itertools.product(range(*args.seeds), args.setups):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                try:
                    print(
                        seed, setup, dict(drive(Path(folder), setup, seed, args.steps)), flush=True
                    )
                except AssertionError as error:
                    failed += 1
                    print(seed, setup, "FAILED:", error, flush=True)
    sys.exit(bool(failed))
