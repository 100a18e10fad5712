"""What `hf3fs` costs the CPU of its own process. Give `--dir` on a 3FS mount.

The daemon moves the bytes, so a CPU figure is a speed that one core could keep up, not one that the
storage reached. Only the last case goes by the clock.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.registry import Registry, open_plugin
from xferkit.tools.bench.generic.storage import RECORD
from xferkit.tools.bench.harness import BenchSetup, Case, Contender, median_time, require

_BATCH = 32
_WRONG = "a transfer failed, or gave other bytes than were written"


def cases(setup: BenchSetup) -> Iterator[Case]:
    batches = max(setup.size // (_BATCH * RECORD), 1)
    options = {**setup.config.get("hf3fs", {}), "path": setup.scratch / "store"}
    source = torch.randint(256, (_BATCH, RECORD), dtype=torch.uint8)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Or torch would copy on threads that are not counted.
    try:
        yield from _plugin(options, source, batches)
        yield from _client(setup, source, batches)
        yield from _connector(options, source, batches)
    finally:
        torch.set_num_threads(threads)


def _plugin(options: dict[str, Any], source: torch.Tensor, batches: int) -> Iterator[Case]:
    with contextlib.closing(open_plugin("storage", "hf3fs", options)) as storage:
        region = storage.allocate(source.nbytes)
        pool = region.tensor.view(source.shape)
        slots = [region.slot(n * RECORD, RECORD) for n in range(_BATCH)]
        names = [f"{n:064x}" for n in range(_BATCH)]

        def write() -> float:
            pool.copy_(source)
            seconds = 0.0
            for _ in range(batches):
                # Freeing the replaced files would be the file system's work, not the plugin's.
                storage.delete(names)
                seconds += _cpu(lambda: storage.write(names, slots), [None] * _BATCH, 1)
            return seconds

        def read() -> float:
            pool.zero_()
            seconds = _cpu(lambda: storage.read(names, slots), [RECORD] * _BATCH, batches)
            require(torch.equal(pool, source), _WRONG)
            return seconds

        write()
        nbytes = batches * source.nbytes
        yield Case("CPU: plugin reads 2 MiB records", nbytes, {"xferkit": read})
        yield Case("CPU: plugin writes 2 MiB records", nbytes, {"xferkit": write})


def _client(setup: BenchSetup, source: torch.Tensor, batches: int) -> Iterator[Case]:
    """A GPU tensor is moved by DMA and a CPU tensor by a copy, so the client's own cost is shown on
    pages too small for the copy to count."""
    make = Registry({}).module("hf3fs").Hf3fsClient
    offsets = [n * RECORD for n in range(_BATCH)]
    with make(setup.scratch / "pages", source.nbytes, RECORD, _BATCH) as client:
        client.batch_write(offsets, list(source))
        target = torch.zeros_like(source)

        def reads(size: int, calls: int, share: int) -> Contender:
            tensors = list(target[:, :size])

            def read() -> float:
                target.zero_()
                seconds = _cpu(lambda: client.batch_read(offsets, tensors), [size] * _BATCH, calls)
                require(torch.equal(target[:, :size], source[:, :size]), _WRONG)
                return seconds / share

            return read

        small = list(source[:, :4096])

        def write() -> float:
            seconds = _cpu(lambda: client.batch_write(offsets, small), [4096] * _BATCH, _BATCH)
            return seconds / _BATCH**2

        def copy() -> float:
            return _cpu(lambda: target.copy_(source) is target, True, batches)

        yield Case("CPU: client, each read", 0, {"xferkit": reads(4096, _BATCH, _BATCH**2)})
        yield Case("CPU: client, each write", 0, {"xferkit": write})
        yield Case(
            "CPU: client reads 2 MiB CPU tensors",
            batches * source.nbytes,
            {"xferkit": reads(RECORD, batches, 1), "memcpy": copy},
        )


def _connector(options: dict[str, Any], source: torch.Tensor, batches: int) -> Iterator[Case]:
    keys = [f"{batch}/{n}" for batch in range(batches) for n in range(_BATCH)]
    target = torch.zeros((batches, *source.shape), dtype=torch.uint8)
    into = dict(zip(keys, target.flatten(0, 1), strict=True))
    file = {"path": options["path"], "capacity": 1 << 40}
    with (
        Connector(storage="hf3fs", hf3fs=options) as rings,
        Connector(storage="hf3fs", hf3fs=options, helpers=False) as in_process,
        Connector(file=file) as fuse,
    ):
        rings.save(dict(zip(keys, itertools.cycle(source), strict=False))).result()

        def load(connector: Connector) -> float:
            target.zero_()
            seconds = median_time(lambda: connector.load(keys, into).result())
            require(all(torch.equal(batch, source) for batch in target), _WRONG)
            return seconds

        contenders = {
            "xferkit": lambda: load(rings),
            "no helper, no copy": lambda: load(in_process),
            "file, same directory": lambda: load(fuse),
        }
        yield Case("load 2 MiB records", target.nbytes, contenders)


def _cpu(call: Callable[[], object], expected: object, times: int) -> float:
    """The CPU time of this thread and of xferkit's."""

    def clocks() -> dict[int, float]:
        return {
            thread.ident: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
            for thread in threading.enumerate()
            if thread.ident
            and (thread is threading.current_thread() or thread.name.startswith("xferkit-"))
        }

    before = clocks()
    for _ in range(times):
        require(call() == expected, _WRONG)
    return sum(now - before.get(thread, 0) for thread, now in clocks().items())
