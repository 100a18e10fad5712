"""Finds resources that grow with use. What a library allocates only once is not a leak."""

import contextlib
import gc
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from xferkit_conformance.data import MIB
from xferkit_conformance.failures import expect
from xferkit_conformance.trial import Trial


def expect_none_per_cycle(trial: Trial, cycle: Callable[[], Sequence[Any]]) -> None:
    """`cycle` opens objects, uses them, and gives them back to be closed in that order."""
    files: set[str] = set()

    def count() -> Counter[str]:
        trial.forget()
        gc.collect()
        left = [file for file in files if os.path.exists(file)]
        return _holdings() + Counter({"files in /dev/shm": len(left)})

    def once() -> None:
        opened = cycle()
        files.update(_shared_mappings())  # The files behind them must be gone after the close.
        for one in opened:
            one.close()

    once()
    _expect_steady(trial, once, 4, count, "open, use and close")


def expect_none_per_call(trial: Trial, use: Callable[[], object], nbytes: int) -> None:
    """`use` moves about `nbytes` through an open object."""

    def count() -> Counter[str]:
        gc.collect()
        status = Path("/proc/self/status").read_text()
        resident = sum(map(int, re.findall(r"RssAnon:\s+(\d+)", status))) * 1024
        return _holdings() + Counter({f"times {nbytes / MIB:g} MiB of memory": resident // nbytes})

    for _ in range(8):
        use()
    _expect_steady(trial, use, 32, count, "calls")


def expect_freed(trial: Trial, references: Sequence[Callable[[], object]], seen: str) -> None:
    """Each of these weak references soon dies."""

    def freed() -> bool:
        gc.collect()
        return all(reference() is None for reference in references)

    trial.eventually(freed, seen, pause=0.1)


def _expect_steady(
    trial: Trial,
    step: Callable[[], object],
    rounds: int,
    count: Callable[[], Counter[str]],
    what: str,
) -> None:
    """A leak grows with nearly every round, in each of two windows."""

    def grown() -> str:
        more = count() - before
        return ", ".join(f"{n} {kind}" for kind, n in more.items() if n >= rounds * 3 // 4)

    for _ in range(2):
        before = count()
        for _ in range(rounds):
            step()
        if not grown():
            return
    # Threads and sockets may take a moment to go.
    deadline = time.monotonic() + 3 * trial.stall
    while left := grown():
        expect(time.monotonic() < deadline, f"{rounds} rounds of {what} left behind {left}")
        time.sleep(0.1)


def _holdings() -> Counter[str]:
    return Counter(
        {
            "file descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "child processes": _children(),
            "MiB of GPU memory": torch.cuda.memory_allocated() // MIB,
            "shared mappings": len(_shared_mappings()),
        }
    )


def _shared_mappings() -> list[str]:
    return re.findall(r" (/dev/shm/\S+|/memfd:.*)", Path("/proc/self/maps").read_text())


def _children() -> int:
    """psutil's `children` raises on a host where other users' processes cannot be read."""
    count = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_bytes().rpartition(b") ")[2].split()[1])
            if parent == os.getpid():
                count += 1
    return count
