"""Times a lookup and load of 8k tokens from real Redis and S3 servers that are 30 ms away.

Run it on an idle machine: `python -m tests.cache.measure_far [ROUNDS] [DELAY]`. A relay in its own
process holds each request back. Turns without the delay give the transfer time.
"""

import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import xferkit
from tests import cloud

# An 8B model's KV, in blocks of 64 tokens.
BLOCKS, BLOCK_BYTES = 128, 8 << 20
KEYS = [f"block {number}" for number in range(BLOCKS)]


def run_relay(port, pipe):
    relay = cloud.Relay(port)
    while True:
        pipe.send(relay.port)
        relay.delay = pipe.recv()


@contextlib.contextmanager
def relayed(port):
    """Gives the relay's port, and a function that sets its delay."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=run_relay, args=(port, theirs))
    process.start()
    try:
        yield ours.recv(), lambda delay: (ours.send(delay), ours.recv())
    finally:
        process.kill()


def compare(config, set_delay, source, rounds, delay):
    """The seconds of each turn without the delay, and of each with it."""
    into, seconds = torch.empty_like(source), {0: [], delay: []}
    values = dict(zip(KEYS, into, strict=True))
    with xferkit.Connector(**config) as connector:
        for now in [0, delay] * (1 + rounds):
            if "memory" in config:
                with xferkit.Connector(storage="memory", memory=config["memory"]) as memory:
                    memory.delete(KEYS)
            into.zero_()
            set_delay(now)
            began = time.monotonic()
            found = connector.contains(KEYS)
            loaded = connector.load(KEYS, values).result()
            seconds[now].append(time.monotonic() - began)
            assert all(found) and len(loaded) == BLOCKS and torch.equal(into, source)
    return seconds[0][1:], seconds[delay][1:]


def measure(name, server, folder, rounds, delay):
    source = torch.empty(BLOCKS, BLOCK_BYTES // 8, dtype=torch.int64).random_()
    with xferkit.Connector(storage=name, tier_timeout=30, **{name: server.options}) as writer:
        assert all(writer.save(dict(zip(KEYS, source, strict=True))).result().values())
    with relayed(server.port) as (port, set_delay):
        moved = {k: v.replace(str(server.port), str(port)) for k, v in server.options.items()}
        alone = {"storage": [name], name: moved, "tier_timeout": 30}
        memory = {
            "storage": ["memory", name],
            "memory": {"directory": folder, "capacity": "1.5GiB"},
        }
        for config in (alone, alone | memory):
            near, far = compare(config, set_delay, source, rounds, delay)
            added = [(one - other) / delay for one, other in zip(far, near, strict=True)]
            low, middle, high = statistics.quantiles(added, n=4)
            print(
                f"{', '.join(config['storage'])}: transfer {statistics.median(near):.3f} s, plus "
                f"{middle:.1f} delays (quartiles {low:.1f} and {high:.1f})",
                flush=True,
            )


def main(rounds="15", delay="0.03"):
    servers = {"redis": lambda folder: cloud.Redis(folder, "--maxmemory", "4gb")}
    for name, start in (servers | {"s3": cloud.Seaweed}).items():
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            contextlib.closing(start(Path(folder))) as server,
        ):
            measure(name, server, folder, int(rounds), float(delay))


if __name__ == "__main__":
    main(*sys.argv[1:])
