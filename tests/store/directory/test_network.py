"""The directory on real FUSE mounts that cache as a network file system does. Each is a host."""

import contextlib
import itertools
import os

import pytest
import torch

import xferkit
from tests import services
from tests.store.directory.records import SIZE, count, named, put

pytestmark = pytest.mark.system


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_host(stack, tmp_path):
    numbers = itertools.count()

    def new_host(**levers):
        point = tmp_path / f"host{next(numbers)}"
        return stack.enter_context(services.Mount(tmp_path / "files", point, "nfs", **levers))

    return new_host


@pytest.fixture
def join(stack):
    def join(host, records):
        store = xferkit.RecordDirectory(host.point / "kv", records * SIZE)
        return stack.enter_context(contextlib.closing(store))

    return join


def test_creates_renames_and_every_other_slow_call_overlap(new_host):
    host = new_host()
    values = {f"k{number}": torch.ones(4) for number in range(128)}
    with xferkit.Connector(file={"path": host.point / "kv"}) as connector:
        host.set(latency=0.05)
        assert all(connector.save(values).result().values())
        connector.delete(values)
        host.set(latency=0)
    most = host["most_at_once"]
    assert min(most[call] for call in ("lookup", "create", "flush", "rename", "unlink")) >= 8, most


def test_four_hosts_that_save_the_same_records_keep_the_store_near_its_capacity(new_host, join):
    capacity = 640
    hosts = [new_host() for _ in range(4)]
    stores = [join(host, capacity) for host in hosts]
    put(stores[0], range(capacity))
    sizes = []
    for first in range(capacity, capacity * 7 // 5, 5):
        numbers = range(first, first + 5)
        # Each host now remembers these as absent, and so books them again when it replaces them.
        assert not any(any(store.contains(named(numbers))) for store in stores)
        for store in stores:
            put(store, numbers)
        sizes.append(count(hosts[0].backing / "kv"))
    assert 0.9 * capacity <= min(sizes) <= max(sizes) <= 1.1 * capacity


def test_a_prefix_loses_its_tail_first_where_times_are_whole_seconds(new_host, join):
    store = join(new_host(), 20)
    put(store, range(19, -1, -1))
    assert os.stat(store.path(*named([0]))).st_mtime_ns % 10**9 == 0
    for number in range(20, 28):
        put(store, [number])
    assert store.contains(named(range(28))) == [True] * 12 + [False] * 8 + [True] * 8


def test_a_mount_without_locks_serves_several_writers(new_host, join):
    host = new_host(locks=False)
    writers = [join(host, 10), join(host, 10)]
    for number in range(30):
        put(writers[number % 2], [number])
    assert count(host.backing / "kv") == 10


def test_a_second_mount_on_one_kernel_leaves_the_drafts_of_the_first_alone(new_host, join):
    first = join(new_host(), 10)

    def fill(drafts):
        ((_, path),) = drafts
        with open(path, "wb") as file:
            file.write(bytes(SIZE))
        put(join(new_host(), 10), range(1, 20))
        return [None]

    assert first.write(named([0]), [SIZE], fill) == [None]
    assert first.contains(named([0])) == [True]


def test_a_stale_file_handle_is_a_miss(new_host, join, stack, monkeypatch):
    here, there = new_host(stale=True), new_host(stale=True)
    options = {"path": here.point / "kv"}
    storage = stack.enter_context(
        contextlib.closing(xferkit.open_plugin("storage", "file", options))
    )
    slot, names = xferkit.Region.allocate(8192).slot(1, SIZE), named([0, 1])
    assert storage.write(names, [slot] * 2) == [None] * 2
    other = join(there, 1000)

    def removed_first(*arguments, real=os.preadv):
        assert other.delete(names) == [None] * 2
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", removed_first)
        assert storage.read(names[:1], [slot]) == [None]
    storage.touch(names)
    assert storage.delete(names) == [None] * 2
    assert storage.contains(names) == [False] * 2


def test_closing_does_not_wait_for_a_hung_cluster(new_host, join):
    host = new_host()
    put(store := join(host, 10**6), [0])
    host.set(hung=True)
    store.close()
    host.set(hung=False)
