"""Times `file` and `hf3fs` on the stand-in network mount, at 5 ms for each metadata call.

Run it as root, on an idle machine: `python -m tests.store.directory.measure`.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import xferkit
from tests import services
from tests.store.directory.records import named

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
    os.utime(*root.glob("ledgers/*"), (0, 0))  # As after an idle week.


def measure(plugin, point, capacity):
    began = time.monotonic()
    options = {plugin: {"path": point / "kv", "capacity": capacity}}
    with xferkit.Connector(storage=plugin, **options) as connector:
        times = [time.monotonic()]
        for turn in range(1 + SAVES):
            keys = [f"{plugin}/{capacity}/{turn}/{number}" for number in range(KEYS_PER_SAVE)]
            assert all(connector.save(dict.fromkeys(keys, VALUE)).result().values())
            times.append(time.monotonic())
    rate = SAVES * KEYS_PER_SAVE / (times[-1] - times[1])
    opening, first = times[0] - began, times[1] - times[0]
    return f"opens in {opening:.2f} s, first save {first:.2f} s, then {rate:.0f} records/s"


if __name__ == "__main__":
    sys.path.insert(0, str(services.STANDINS))
    xferkit.Connector(storage=[]).close()  # So that no import is timed.
    for count in (30_000, 300_000):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            files, point = Path(folder, "files"), Path(folder, "mount")
            prefill(files / "kv", count)
            for state, capacity in (("full", count * RECORD_BYTES), ("with room", 1 << 40)):
                for plugin in ("file", "hf3fs"):
                    with services.Mount(files, point, latency=0.005):
                        figures = measure(plugin, point, capacity)
                    print(f"{plugin}, {count} records, {state}: {figures}", flush=True)
