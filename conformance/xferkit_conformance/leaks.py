"""Finds what grows with use. What a library allocates once, however late, is no leak."""

import contextlib
import gc
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from xferkit_conformance.data import MIB
from xferkit_conformance.rule import expect
from xferkit_conformance.trial import Trial

_SHARED = re.compile(r" (/dev/shm/\S+|/memfd:.*)")


def expect_none_per_cycle(trial: Trial, cycle: Callable[[Callable[[], None]], None]) -> None:
    """`cycle(look)` opens an object, uses it, calls `look`, and closes it."""
    files: set[str] = set()

    def count() -> Counter[str]:
        trial.forget()
        gc.collect()
        return _holdings() + Counter({"files in /dev/shm": sum(map(os.path.exists, files))})

    def once() -> None:
        cycle(lambda: files.update(_SHARED.findall(Path("/proc/self/maps").read_text())))

    once()
    before, cycles = count(), 4
    for _ in range(cycles):
        once()
    # A thread of the first cycle may have been counted in its last moment.
    _expect_steady(trial, before, count, cycles - 1, f"{cycles} rounds of open, use and close")


def expect_none_per_call(trial: Trial, use: Callable[[], object], nbytes: int) -> None:
    """`use` moves about `nbytes` through an open object."""
    calls = 48

    def count() -> Counter[str]:
        gc.collect()
        status = Path("/proc/self/status").read_text()
        resident = sum(map(int, re.findall(r"RssAnon:\s+(\d+)", status))) * 1024
        return _holdings() + Counter({f"times {nbytes / MIB:g} MiB of memory": resident // nbytes})

    for _ in range(8):
        use()
    before = count()
    for _ in range(calls):
        use()
    _expect_steady(trial, before, count, calls * 3 // 4, f"{calls} rounds of calls")


def _expect_steady(
    trial: Trial, before: Counter[str], count: Callable[[], Counter[str]], limit: int, after: str
) -> None:
    # Threads and sockets may take a moment to go.
    deadline = time.monotonic() + trial.timeout
    while grown := {what: n for what, n in (count() - before).items() if n >= limit}:
        listed = ", ".join(f"{n} {what}" for what, n in grown.items())
        expect(time.monotonic() < deadline, f"{after} left behind {listed}")
        time.sleep(0.1)


def _holdings() -> Counter[str]:
    return Counter(
        {
            "file descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "child processes": _children(),
            "shared mappings": len(_SHARED.findall(Path("/proc/self/maps").read_text())),
        }
    )


def _children() -> int:
    count = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            count += stat.read_bytes().rpartition(b") ")[2].split()[1] == b"%d" % os.getpid()
    return count
