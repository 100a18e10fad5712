"""Times a lookup and load of 8k tokens from real Redis and S3 servers that are 30 ms away.

A relay in its own process holds each request back, and passes replies at 1.2 GB/s. Both are slowed
down alike, so that the CPU's share of the time, and its noise, are small. Each turn says on stderr
how many delays it took beyond the link's time. Give `--rounds 1`: a turn takes 15 s.
"""

import contextlib
import functools
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import torch

import xferkit
from tests import cloud
from xferkit.tools.bench.harness import Case, require

# An 8B model's KV, in blocks of 64 tokens.
BLOCK_BYTES = 8 << 20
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


def cases(setup):
    # Four times the size, which by default is the cache of 8,192 tokens.
    blocks = max(4 * setup.size // BLOCK_BYTES, 1)
    source = torch.empty(blocks, BLOCK_BYTES // 8, dtype=torch.int64).random_()
    for name in ("redis", "s3"):
        for tiers in (["memory", name], [name]):
            with contextlib.ExitStack() as stack:
                # The servers start at the first turn, so a skipped case costs nothing.
                start = functools.cache(functools.partial(connect, stack, tiers, source))
                contenders = {
                    "30 ms away": functools.partial(turn, start, DELAY, source),
                    "with no delay": functools.partial(turn, start, 0, source),
                }
                yield Case(f"{' and '.join(tiers)}, slowed {SLOWDOWN} times", 0, contenders)


def keyed(rows):
    return {f"block {number}": row for number, row in enumerate(rows)}


def connect(stack, tiers, source):
    """Gives a connector behind the relay, its config, and the function that sets the delay."""
    name, patient = tiers[-1], {"tier_timeout": 60, "timeout": 60}
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    server = (cloud.Redis if name == "redis" else cloud.Seaweed)(Path(folder))
    stack.callback(server.close)
    options = server.options | {"timeout": "60"}
    with xferkit.Connector(storage=name, **patient, **{name: options}) as writer:
        require(all(writer.save(keyed(source)).result().values()), "a save failed")
    port, set_delay = stack.enter_context(relayed(server.port))
    moved = {key: text.replace(str(server.port), str(port)) for key, text in options.items()}
    config = {"storage": tiers, name: moved, **patient}
    if "memory" in tiers:
        config["memory"] = {"directory": folder, "capacity": max(3 * source.nbytes // 2, 64 << 20)}
    return stack.enter_context(xferkit.Connector(**config)), config, set_delay


def turn(start, delay, source):
    connector, config, set_delay = start()
    target = torch.zeros_like(source)
    into = keyed(target)
    if "memory" in config:
        with xferkit.Connector(storage="memory", memory=config["memory"]) as memory:
            memory.delete(list(into))
    set_delay(delay)
    for _ in range(8):  # So that the connector knows how far the tier is.
        connector.contains(["absent"])
    began = time.monotonic()
    found = connector.contains(list(into))
    loaded = connector.load(list(into), into).result()
    seconds = time.monotonic() - began
    require(
        all(found) and len(loaded) == len(into) and torch.equal(target, source), "a load failed"
    )
    link = source.nbytes / BANDWIDTH
    what = f"{' and '.join(config['storage'])}, {'far' if delay else 'with no delay'}"
    print(
        f"{what}: the link's {link:.2f} s plus {(seconds - link) / DELAY:.1f} delays",
        file=sys.stderr,
    )
    return seconds
