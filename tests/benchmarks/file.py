"""Saves and cold loads of 2 MiB records through `file`, with checksums, beside fio."""

import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from tests.benchmarks._storage import load_all, save_all
from xferkit.connector import Connector
from xferkit.errors import Unavailable
from xferkit.tools.bench.generic.storage import RECORD
from xferkit.tools.bench.harness import BenchSetup, Case, median_time, require
from xferkit.tools.bench.limits import fio


def cases(setup: BenchSetup) -> Iterator[Case]:
    if not shutil.which("fio"):
        raise Unavailable("this benchmark compares with fio, which is missing", "Install fio.")
    count = max(setup.size // RECORD, 1)
    source = torch.randint(256, (count, RECORD), dtype=torch.uint8)
    target = torch.zeros_like(source)
    store, raw = setup.scratch / "store", setup.scratch / "fio.data"
    options = {
        **setup.config.get("file", {}),
        "path": store,
        "capacity": 4 * setup.size + (1 << 30),
    }
    turns = itertools.count()
    keys: list[str] = []
    with Connector(storage="file", file=options) as connector:

        def save() -> float:
            connector.delete(keys)
            turn = next(turns)
            keys[:] = (f"{turn}/{index}" for index in range(count))
            os.sync()
            return median_time(lambda: save_all(connector, dict(zip(keys, source, strict=True))))

        def load() -> float:
            if not keys:
                save()
            _drop_from_page_cache(store)
            target.zero_()
            seconds = median_time(lambda: load_all(connector, dict(zip(keys, target, strict=True))))
            require(torch.equal(source, target), "a load gave other bytes than were saved")
            return seconds

        def fio_write() -> float:
            raw.unlink(missing_ok=True)  # New blocks, as a new record gets.
            os.sync()
            return fio(raw, "write", source.nbytes)

        yield Case("save 2 MiB records", source.nbytes, {"xferkit": save, "fio": fio_write})
        read = {"xferkit": load, "fio": lambda: fio(raw, "read", source.nbytes)}
        yield Case("cold load 2 MiB records", source.nbytes, read)


def _drop_from_page_cache(store: Path) -> None:
    os.sync()
    for path in store.glob("records/*/*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
