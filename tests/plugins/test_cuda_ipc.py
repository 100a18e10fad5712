"""`cuda-ipc` on a GPU, and against a stand-in for what one GPU cannot show."""

import contextlib
import gc
import json
import multiprocessing
import os
import threading
from collections import deque

import pytest
import torch

import xferkit
from tests.plugins.cuda_driver import Driver, Result
from tests.push.driver.test_listener import assert_serves
from tests.push.party import MIB, PATIENCE, TIMEOUT
from tests.support import eventually, pattern, poisoned, same
from xferkit_plugins.cuda_ipc import claims, gpu

SHAPE = (4, 40, 8, 16, 256)


def on_gpu(**more):
    return xferkit.Connector(transport="cuda-ipc", pool_size="16MiB", **more)


def opened(**options):
    return contextlib.closing(xferkit.open_plugin("transport", "cuda-ipc", options))


@pytest.fixture
def driver(monkeypatch, tmp_path):
    monkeypatch.setattr(claims, "FOLDER", tmp_path)
    # The stand-in's memory is on the host, where the core would keep a retired region's addresses.
    monkeypatch.setattr("xferkit.push.driver.endpoint._retired", deque(maxlen=0))
    # And where a small value would travel in its reservation, which it cannot into a GPU's pool.
    monkeypatch.setattr("xferkit.push.protocol.messages.MAX_ENCLOSED_BYTES", -1)
    yield (driver := Driver(monkeypatch))
    eventually(lambda: (gc.collect(), not driver.allocated)[1])
    assert (driver.freed_while_mapped, list(tmp_path.iterdir())) == ([], [])


def retire_pool(rx):
    """As after a write that may still land."""
    before = rx.stats()["retirements"]
    rx._transport().receiver._table.arenas.current.tainted = True
    eventually(lambda: rx.stats()["retirements"] > before)


@pytest.mark.parametrize(("device", "used"), [("current", 2), (None, 2), (3, 3)])
def test_every_thread_uses_the_gpu_of_its_rank(driver, connect, device, used):
    torch.cuda.set_device(2)
    config = {"transport": "cuda-ipc", "cuda_ipc": {"device": device}}
    rx, tx = connect(**config, listen="127.0.0.1:0"), connect(**config)
    assert_serves(tx, rx)
    retire_pool(rx)
    assert_serves(tx, rx)
    assert driver.contexts == {used}


def test_a_retired_pool_is_freed_only_when_no_sender_maps_it(driver, connect):
    rx, tx = connect(transport="cuda-ipc", listen="127.0.0.1:0"), connect(transport="cuda-ipc")
    assert_serves(tx, rx)
    [pool] = driver.mapped
    retire_pool(rx)
    eventually(lambda: any(one.name == "xferkit-cuda-ipc" for one in threading.enumerate()))
    assert pool in driver.allocated
    assert_serves(tx, rx)
    eventually(lambda: pool not in driver.allocated)


def test_a_gpu_with_room_for_one_pool_gets_a_new_one_when_its_sender_waits(
    driver, connect, clock, monkeypatch
):
    allocate = driver.cuMemAlloc

    def with_room_for_one(nbytes):
        full = nbytes >= 4 * MIB and any(size >= nbytes for _, size in [*driver.allocated.values()])
        return (Result.CUDA_ERROR_OUT_OF_MEMORY, None) if full else allocate(nbytes)

    rx, tx = connect(transport="cuda-ipc", listen="127.0.0.1:0"), connect(transport="cuda-ipc")
    assert_serves(tx, rx)
    monkeypatch.setattr("xferkit.push.driver.receiver._RETRY_SECONDS", 0.01)
    driver.cuMemAlloc = with_room_for_one
    retire_pool(rx)
    clock.skip(0.6 * TIMEOUT)
    assert_serves(tx, rx)


def test_memory_that_was_withdrawn_is_not_mapped_again(driver):
    with opened() as target, opened() as writer:
        region, descriptor = target.allocate(4096), target.listen("", "")
        target.close()
        with pytest.raises(xferkit.TransferError, match="Check that the peer is running"):
            writer.connect("127.0.0.1", descriptor, 5)
        assert region.address in driver.allocated and not driver.mapped


def test_the_file_of_a_killed_receiver_is_removed_and_that_of_a_live_one_is_kept(driver, tmp_path):
    with opened() as live, opened() as newcomer:
        live.allocate(4096)
        live.listen("", "")
        [kept], leftover = tmp_path.iterdir(), tmp_path / "xferkit-cuda-ipc-0"
        leftover.touch()
        for path in (kept, leftover):
            os.utime(path, (0, 0))
        newcomer.allocate(4096)
        newcomer.listen("", "")
        assert kept.exists() and not leftover.exists()


def map_until_killed(descriptor, pipe):
    with opened() as writer:
        writer.connect("127.0.0.1", descriptor, 60)
        pipe.send(int(writer.target_region().tensor.sum()))
        pipe.recv()


@pytest.mark.gpu
def test_a_closed_pool_is_freed_when_the_process_that_maps_it_is_killed(monkeypatch):
    released, release = [], gpu.release
    monkeypatch.setattr(gpu, "release", lambda *a: (release(*a), released.append(a[1:])))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with opened() as target:
        region = target.allocate(MIB)
        region.tensor.fill_(1)
        torch.cuda.synchronize()
        freeing, arguments = ("cuMemFree", region.address), (target.listen("", ""), theirs)
        child = context.Process(target=map_until_killed, args=arguments, daemon=True)
        child.start()
        theirs.close()
        assert ours.poll(2 * PATIENCE) and ours.recv() == MIB
    released.clear()
    del region
    gc.collect()
    assert freeing not in released
    child.kill()
    eventually(lambda: freeing in released)


def push_from_afar(address):
    with on_gpu() as tx:
        tx.push("k", pattern(SHAPE, device="cuda"), to=address).result()
        assert tx.stats()["plugins"]["uva"]["pinned_bytes"] == 0, "it used host memory"


@pytest.mark.gpu
def test_it_crosses_processes_with_no_host_memory():
    into = poisoned(SHAPE, device="cuda")
    with on_gpu(listen="127.0.0.1:0") as rx:
        arrival = rx.receive("k", into=into, timeout=120)
        context = multiprocessing.get_context("spawn")
        child = context.Process(target=push_from_afar, args=(rx.address,), daemon=True)
        child.start()
        arrival.result()
        child.join(60)
        assert (child.exitcode, rx.stats()["plugins"]["uva"]["pinned_bytes"]) == (0, 0)
    assert same(into, pattern(SHAPE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"boot": "other"}, "another host"),
        ({"handle": "00"}, "no cuda-ipc handle"),
        ({"handle": "00" * 64}, "has closed"),
        ({"handle": "00" * 64, "process": "other"}, "cannot map the peer's GPU memory"),
    ],
)
def test_it_says_why_it_cannot_reach_a_peer(change, text):
    with opened() as target, opened() as writer:
        target.allocate(4096)
        writer.allocate(4096)
        descriptor = target.listen("127.0.0.1", "127.0.0.1")
        with pytest.raises(xferkit.TransferError, match=text):
            writer.connect("127.0.0.1", json.dumps(json.loads(descriptor) | change).encode(), 5)
        writer.connect("127.0.0.1", descriptor, 5)


@pytest.mark.gpu
def test_it_refuses_a_missing_gpu_and_a_pool_that_does_not_fit():
    with pytest.raises(xferkit.ConfigError, match="device is 99"):
        opened(device=99)
    with opened() as end, pytest.raises(xferkit.Unavailable, match="Lower pool_size"):
        end.allocate(1 << 44)


def test_it_says_why_it_cannot_run_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(xferkit.Unavailable, match=r'no CUDA device.*"shm"'):
        on_gpu()
