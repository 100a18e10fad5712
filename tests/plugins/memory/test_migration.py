"""Segments of version 1. One that a release really wrote is opened in tests/released."""

import contextlib
import errno
import fcntl
import mmap
import os
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xferkit
from tests.plugins.memory.support import KIB, content, held, name, process, put, tier_of
from xferkit_plugins.memory import holes, index, migration, segment

SIZE, PAGE = 1024 * KIB, 4096
PAGES = (SIZE - 3 * PAGE) // (PAGE + 65)
# For each record, the oldest first: its page, its size, and its age in seconds if it has one.
RECORDS = {0: (90, 9000, None), 1: (1, 60 * KIB, 500), 2: (40, 1, None), 3: (41, 100 * KIB, 20)}


@pytest.fixture
def old(options, monkeypatch):
    """The path of a segment of version 1, which also has a claim of a process that has died."""
    monkeypatch.setattr(segment, "_MIGRATION_TIMEOUT", 0.1)
    data, entries = bytearray(SIZE), PAGES + 1
    names_at, size_at, stamp_at, rest_at = (PAGE + width * entries for width in (8, 40, 44, 48))
    data_at = -(-(PAGE + 65 * entries) // PAGE) * PAGE
    data[rest_at : rest_at + 17 * entries] = content(0, 17 * entries)
    struct.pack_into("<8sQQ40x8Q", data, 0, b"XFERMEM\0", 1, SIZE, 0, 1 << 5, 0, 9, 4, 47, 99, 3)
    struct.pack_into("<Q", data, PAGE + 8 * 150, 1 << 5)
    struct.pack_into("<I", data, size_at + 4 * 150, 5000)
    for number, (page, size, age) in RECORDS.items():
        digest = bytes.fromhex(name(number))
        struct.pack_into("32s", data, names_at + 32 * page, digest)
        struct.pack_into("<I", data, size_at + 4 * page, size)
        struct.pack_into("<I", data, stamp_at + 4 * page, 2 * number + 1)
        struct.pack_into(f"{size}s", data, data_at + (page - 1) * PAGE, content(number, size))
        if age:
            used = int((time.time() - age) * 1000) ^ int.from_bytes(digest[:8], "little")
            struct.pack_into("<Q", data, names_at + 32 * (page + 1), used)
    path = Path(options["directory"], f"xferkit-memory-{os.geteuid()}-default")
    path.write_bytes(data)
    return path


def assert_migrated(tier):
    entries = [entry for page in tier.pages() for entry in page]
    assert [entry[:2] for entry in entries] == [(name(n), one[1]) for n, one in RECORDS.items()]
    for (_, _, used_at), (_, _, age) in zip(entries, RECORDS.values(), strict=True):
        assert 0 <= time.time() - used_at - age < 200 if age else used_at is None
    assert held(tier, RECORDS) == list(RECORDS)
    assert put(tier, 9, tier.capacity - 44 * PAGE) and not tier.take_evicted()
    assert held(tier, [*RECORDS, 9]) == [*RECORDS, 9]


def test_records_keep_their_bytes_their_order_and_their_age_in_the_same_file(old, open_tier):
    inode = old.stat().st_ino
    assert_migrated(open_tier())
    assert (old.stat().st_ino, old.stat().st_size) == (inode, SIZE)
    assert old.read_bytes()[8] == 2  # Earlier releases refuse that.


def test_ranks_that_start_together_all_get_the_records(old, options, monkeypatch):
    monkeypatch.setattr(segment, "_MIGRATION_TIMEOUT", 60)
    with ThreadPoolExecutor(8) as threads, contextlib.ExitStack() as stack:
        for tier in list(threads.map(tier_of, [options] * 8)):
            stack.callback(tier.close)
            assert held(tier, RECORDS) == list(RECORDS)


STEPS = {
    "before the version is written": (os, "pwrite", 2),
    "before the conversion": (migration, "convert", 0),
    "in the conversion": (migration.np, "minimum", 0),
    "among the holes": (holes.Holes, "_add", 1),
    "before the names are linked": (index.Index, "_link", 0),
}


def stop_in(ready, options, step):
    owner, method, spared = STEPS[step]
    real, calls = getattr(owner, method), []

    def halt(*arguments):
        if len(calls) == spared:
            ready(None)
            signal.pause()
        calls.append(None)
        return real(*arguments)

    setattr(owner, method, halt)
    tier_of(options)


@pytest.mark.parametrize("step", STEPS)
def test_a_migration_that_is_killed_halfway_is_finished_by_the_next(old, open_tier, options, step):
    with process(stop_in, options, step):
        pass
    assert_migrated(open_tier())


def keep_mapped(ready, path):
    """As an idle process of the first release, which holds no lock."""
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0):
        ready(None)
        signal.pause()


@pytest.mark.parametrize("leases", [True, False])
def test_it_is_left_as_it_is_while_an_earlier_release_maps_it(old, open_tier, monkeypatch, leases):
    def without_leases(fd, command, argument, real=fcntl.fcntl):
        if command == fcntl.F_SETLEASE:
            raise OSError(errno.EINVAL, "no leases")
        return real(fd, command, argument)

    if not leases:
        monkeypatch.setattr(fcntl, "fcntl", without_leases)
    before = old.read_bytes()
    with process(keep_mapped, old), pytest.raises(xferkit.Unavailable, match="Stop the servers"):
        open_tier()
    assert old.read_bytes() == before
    assert_migrated(open_tier())


def test_it_is_left_as_it_is_if_its_capacity_is_refused(old, open_tier):
    before = old.read_bytes()
    with pytest.raises(xferkit.ConfigError, match=r"memory\.capacity is 2097152"):
        open_tier(capacity="2MiB")
    assert old.read_bytes() == before
