"""The CPU time of `xferkit cache`, at 30,000 and 300,000 records for the default `--size`.

Each command is a process of its own, whose peak memory goes to stderr. The Redis and S3 servers are
the benchmark's own. Pick a tier with `--only`, and give `--rounds 1`: a turn can take minutes.
"""

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import xferkit
from tests import cloud
from tests.tools.cache.tenants import RECORD, TAGS, VALUE, write_config
from xferkit.tools.bench.harness import Case, SeveralFigures, require

SAVE = 500
# For each command: the sum in its report, and the share of the records that this must count.
COMMANDS = {
    "info": ("total", 1),
    "purge --salt=bob": ("removed", 0.5),
    "purge --all": ("removed", 0.5),
}
# Anonymous memory only: the pages of a memory tier that a command has read are not its own.
COMMAND = """
import re, sys, threading, time
import xferkit.tools.cli.cache
from xferkit.tools.cli import main
peak = 0
def watch():
    global peak
    while True:
        with open("/proc/self/status") as status:
            peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", status.read())[1]))
        time.sleep(0.05)
threading.Thread(target=watch, daemon=True).start()
began = time.process_time()
assert main(sys.argv[1:]) == 0
print(time.process_time() - began, peak >> 10, file=sys.stderr)
"""


def cases(setup):
    thousands = max(30 * setup.size // (256 << 20), 1)
    for tier in ("memory", "file", "redis", "s3"):
        for count in (1000 * thousands, 10_000 * thousands):
            turns = SeveralFigures(functools.partial(turn, tier, count, setup.scratch))
            for command in COMMANDS:
                name = f"CPU time: {tier}, {count:,} records, {command}"
                yield Case(name, 0, {"xferkit": turns.field(command)})


def turn(tier, count, scratch):
    with open_tier(tier, max(count * RECORD * 4 // 3, 64 << 20), scratch) as config:
        with xferkit.Connector(config=config) as connector:
            for number in range(count // SAVE):
                values = dict.fromkeys((f"{number}/{at}" for at in range(SAVE)), VALUE)
                tag = TAGS["bob" if number % 2 else "public"]
                require(all(connector.save(values, tag=tag).result().values()), "a save failed")
        seconds = {}
        for command, (field, share) in COMMANDS.items():
            arguments = ["cache", *command.split(), "--json", "--config", config]
            done = subprocess.run(
                [sys.executable, "-c", COMMAND, *arguments], capture_output=True, text=True
            )
            require(done.returncode == 0, f"`{command}` failed: {done.stderr}")
            records = json.loads(done.stdout)["tiers"][0][field]["records"]
            require(records == count * share, f"`{command}` counted {records} records")
            cpu, peak = done.stderr.split()[-2:]
            seconds[command] = float(cpu)
            print(f"{tier}, {count:,} records, {command}: {peak} MiB at most", file=sys.stderr)
        return seconds


@contextlib.contextmanager
def open_tier(tier, capacity, scratch):
    """Gives the config file of a new and empty tier."""
    with contextlib.ExitStack() as stack:
        place = "/dev/shm" if tier == "memory" else scratch
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
        if tier == "redis":
            server = cloud.Redis(folder, "--maxmemory", "8gb")
            options = stack.enter_context(contextlib.closing(server)).options
        elif tier == "s3":
            options = stack.enter_context(contextlib.closing(cloud.Seaweed(folder))).options
        else:
            options = {"directory" if tier == "memory" else "path": folder, "capacity": capacity}
        yield write_config(folder / "config.json", storage=tier, tier_timeout=30, **{tier: options})
