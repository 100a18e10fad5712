"""Times `file` and `hf3fs` on the stand-in network mount, at 5 ms for each metadata call.

Run it as root, on an idle machine. The stores have 30,000 and 300,000 records for the default
`--size`. A steady save's time is that of one record.
"""

import functools
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

import torch

import xferkit
from tests import services
from tests.store.directory.records import named
from xferkit.tools.bench.harness import Case, SeveralFigures, require

VALUE = torch.ones(4096)
RECORD_BYTES = 4096 + VALUE.nbytes
KEYS_PER_SAVE, SAVES = 256, 8


def prefill(root, count):
    def fill(drafts):
        for _, path in drafts:
            with open(path, "wb") as file:
                file.truncate(RECORD_BYTES)
        return [None] * len(drafts)

    store = xferkit.RecordDirectory(root, 1 << 50)
    store.write(named(range(count)), [RECORD_BYTES] * count, fill)
    store.close()


def cases(setup):
    sys.path.insert(0, str(services.STANDINS))
    xferkit.Connector(storage=[]).close()  # So that no import is timed.
    thousands = max(30 * setup.size // (256 << 20), 1)
    for count in (1000 * thousands, 10_000 * thousands):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            # It is filled at the first turn, so a skipped case costs nothing.
            fill = functools.cache(functools.partial(prefill, Path(folder, "files", "kv"), count))
            for state, capacity in (("full", count * RECORD_BYTES), ("with room", 1 << 40)):
                turns = {
                    plugin: SeveralFigures(
                        functools.partial(turn, fill, Path(folder), plugin, capacity)
                    )
                    for plugin in ("file", "hf3fs")
                }
                for figure in ("opening", "first save", "steady save"):
                    contenders = {plugin: one.field(figure) for plugin, one in turns.items()}
                    yield Case(f"{count:,} records, {state}: {figure}", 0, contenders)


def turn(fill, folder, plugin, capacity):
    fill()
    files, point = folder / "files", folder / "mount"
    for ledger in files.glob("kv/ledgers/*"):
        os.utime(ledger, (0, 0))  # As after an idle week.
    options = {plugin: {"path": point / "kv", "capacity": capacity}}
    with services.Mount(files, point, latency=0.005):
        began = time.monotonic()
        with xferkit.Connector(storage=plugin, **options) as connector:
            times = [time.monotonic()]
            for _ in range(1 + SAVES):
                values = {secrets.token_hex(16): VALUE for _ in range(KEYS_PER_SAVE)}
                require(all(connector.save(values).result().values()), "a save failed")
                times.append(time.monotonic())
    return {
        "opening": times[0] - began,
        "first save": times[1] - times[0],
        "steady save": (times[-1] - times[1]) / (SAVES * KEYS_PER_SAVE),
    }
