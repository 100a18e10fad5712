import argparse
import json
import os
import sys

import tests.soak

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=tests.soak.__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="under faults")
    parser.add_argument("--faults", type=int, default=25)
    parser.add_argument("--checkpoints", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--transport", choices=("tcp", "mooncake"), default="tcp")
    args = parser.parse_args()
    if os.environ.get("XFERKIT_SOAK_INSIDE") != "1":
        # Large blocks go straight back to the kernel, so that resident memory shows real growth.
        os.environ.update(XFERKIT_SOAK_INSIDE="1", MALLOC_MMAP_THRESHOLD_="131072")
        flags = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *flags, sys.executable, "-m", "tests.soak", *sys.argv[1:]])

    from tests.soak.supervisor import soak

    print(json.dumps(soak(**vars(args)), indent=2))
