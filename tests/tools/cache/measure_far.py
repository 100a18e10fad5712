"""Times a lookup and load of 8k tokens from real Redis and S3 servers that are 30 ms away.

Run it as `python -m tests.tools.cache.measure_far [TIER ...]`. A relay in its own process holds each
request back, and passes replies at 1.2 GB/s. Turns without the delay give the transfer time. Both
are slowed down alike, so that the CPU's share of the time, and its noise, are small.
"""

import contextlib
import multiprocessing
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
SLOWDOWN = 16
DELAY, BANDWIDTH = 0.03 * SLOWDOWN, 1.2e9 / SLOWDOWN


def run_relay(port, pipe):
    relay = cloud.Relay(port)
    relay.bandwidth = BANDWIDTH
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


def time_turn(connector, config, source):
    if "memory" in config:
        with xferkit.Connector(storage="memory", memory=config["memory"]) as memory:
            memory.delete(KEYS)
    into = torch.zeros_like(source)
    began = time.monotonic()
    found = connector.contains(KEYS)
    loaded = connector.load(KEYS, dict(zip(KEYS, into, strict=True))).result()
    seconds = time.monotonic() - began
    assert all(found) and len(loaded) == BLOCKS and torch.equal(into, source)
    return seconds


def measure(name, server, folder):
    source = torch.empty(BLOCKS, BLOCK_BYTES // 8, dtype=torch.int64).random_()
    options, patient = server.options | {"timeout": "60"}, {"tier_timeout": 60, "timeout": 60}
    with xferkit.Connector(storage=name, **patient, **{name: options}) as writer:
        assert all(writer.save(dict(zip(KEYS, source, strict=True))).result().values())
    with relayed(server.port) as (port, set_delay):
        moved = {key: text.replace(str(server.port), str(port)) for key, text in options.items()}
        alone = {"storage": [name], name: moved, **patient}
        memory = {"directory": folder, "capacity": "1.5GiB"}
        for config in (alone | {"storage": ["memory", name], "memory": memory}, alone):
            seconds = []
            with xferkit.Connector(**config) as connector:
                for delay in (0, 0, DELAY):  # The first turn makes the connections.
                    set_delay(delay)
                    for _ in range(8):  # So that the connector knows how far the tier is.
                        connector.contains(["absent"])
                    seconds.append(time_turn(connector, config, source))
            link = source.nbytes / BANDWIDTH
            near, far = ((one - link) / DELAY for one in seconds[1:])
            print(
                f"{', '.join(config['storage'])}: the link's {link:.2f} s plus {far:.1f} delays. "
                f"With no delay, it is plus the time of {near:.1f}."
            )


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            server = (cloud.Redis if name == "redis" else cloud.Seaweed)(Path(folder))
            with contextlib.closing(server):
                measure(name, server, folder)


if __name__ == "__main__":
    main(sys.argv[1:] or ["redis", "s3"])
