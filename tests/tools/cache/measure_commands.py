"""Gives the time and the peak memory of `xferkit cache`, at 30,000 and 300,000 records.

Run it as `python -m tests.tools.cache.measure_commands [TIER ...]`. Each command is a process of its own.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import xferkit
from tests import cloud
from tests.tools.cache.tenants import TAGS, VALUE, write_config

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
began, cpu = time.monotonic(), time.process_time()
assert main(sys.argv[1:]) == 0
cpu = time.process_time() - cpu
print(f"{time.monotonic() - began:.1f} s, {cpu:.1f} s of CPU, {peak >> 10} MiB", file=sys.stderr)
"""


def measure(tier, options, folder, count):
    config = write_config(folder / "config.json", storage=tier, tier_timeout=30, **{tier: options})
    with xferkit.Connector(config=config) as connector:
        for number in range(count // 500):
            values = dict.fromkeys((f"{number}/{at}" for at in range(500)), VALUE)
            tag = TAGS["bob" if number % 2 else "public"]
            assert all(connector.save(values, tag=tag).result().values())
    for *command, field, records in (
        ("info", "total", count),
        ("purge", "--salt=bob", "removed", count // 2),
        ("purge", "--all", "removed", count // 2),
    ):
        arguments = [sys.executable, "-c", COMMAND, "cache", *command, "--json", "--config", config]
        done = subprocess.run(arguments, capture_output=True, text=True, check=True)
        assert json.loads(done.stdout)["tiers"][0][field]["records"] == records
        print(f"{tier}, {count:,} records, {' '.join(command)}: {done.stderr.strip()}", flush=True)


def main(tiers):
    for tier in tiers:
        with contextlib.ExitStack() as stack:
            place = "/dev/shm" if tier == "memory" else None
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
            if tier == "redis":
                server = cloud.Redis(folder, "--maxmemory", "8gb")
                options = stack.enter_context(contextlib.closing(server)).options
            elif tier == "s3":
                options = stack.enter_context(contextlib.closing(cloud.Seaweed(folder))).options
            else:
                options = {"directory" if tier == "memory" else "path": folder, "capacity": "3GiB"}
            for count in (30_000, 300_000):
                measure(tier, options, folder, count)


if __name__ == "__main__":
    main(sys.argv[1:] or ["memory", "file", "redis", "s3"])
