"""Pushes from and into CUDA tensors, and `cuda-ipc` between two processes."""

import contextlib
import json
import multiprocessing

import pytest
import torch

import xferkit
from tests.plugins.uva.streams import stalled
from tests.support import pattern, poisoned, same

SHAPE = (4, 40, 8, 16, 256)


def connect(transport, **more):
    return xferkit.Connector(transport=transport, pool_size="16MiB", **more)


def opened(**options):
    return contextlib.closing(xferkit.open_plugin("transport", "cuda-ipc", options))


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["tcp", "shm", "cuda-ipc"])
@pytest.mark.parametrize("ends", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_blocks_and_tensors_arrive_exactly(transport, ends):
    source, target = pattern(SHAPE, device=ends[0]), poisoned(SHAPE, device=ends[1])
    ours, theirs = xferkit.PagedCache(list(source)), xferkit.PagedCache(list(target))
    with connect(transport, listen="127.0.0.1:0") as rx, connect(transport) as tx:
        arrival = rx.receive("blocks", into=theirs.blocks(range(39, -1, -1)))
        tx.push("blocks", ours.blocks(range(40)), to=rx.address).result()
        arrival.result()
        assert same(target.view(torch.int16).flip(1), source.view(torch.int16))
        for number, value in enumerate([source[0, 0, 0, 0, :5], source[1].transpose(0, 3)]):
            tx.push(str(number), value, to=rx.address).result()
            assert same(rx.receive(str(number)).result(), value)


@pytest.mark.gpu
def test_a_push_behind_a_slow_writer_sends_the_final_values():
    value, final = (pattern((1000, 500), seed=seed, device="cuda") for seed in range(2))
    with connect("cuda-ipc", listen="127.0.0.1:0") as rx, connect("cuda-ipc") as tx:
        tx.push("warm", value, to=rx.address).result()
        with stalled():
            value.copy_(final)
            tx.push("k", value, to=rx.address)
        assert same(rx.receive("k").result(), final)


def push_from_afar(address):
    with connect("cuda-ipc") as tx:
        tx.push("k", pattern(SHAPE, device="cuda"), to=address).result()
        assert tx.stats()["plugins"]["uva"]["pinned_bytes"] == 0, "it used host memory"


@pytest.mark.gpu
def test_cuda_ipc_crosses_processes_with_no_host_memory():
    into = poisoned(SHAPE, device="cuda")
    with connect("cuda-ipc", listen="127.0.0.1:0") as rx:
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
def test_cuda_ipc_says_why_it_cannot_reach_a_peer(change, text):
    with opened() as target, opened() as writer:
        target.allocate(4096)
        writer.allocate(4096)
        descriptor = target.listen("127.0.0.1", "127.0.0.1")
        with pytest.raises(xferkit.TransferError, match=text):
            writer.connect("127.0.0.1", json.dumps(json.loads(descriptor) | change).encode(), 5)
        writer.connect("127.0.0.1", descriptor, 5)


@pytest.mark.gpu
def test_cuda_ipc_refuses_a_missing_gpu_and_a_pool_that_does_not_fit():
    with pytest.raises(xferkit.ConfigError, match="device is 99"):
        opened(device=99)
    with opened() as end, pytest.raises(xferkit.Unavailable, match="Lower pool_size"):
        end.allocate(1 << 44)


def test_cuda_ipc_says_why_it_cannot_run_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(xferkit.Unavailable, match=r'no CUDA device.*"shm"'):
        connect("cuda-ipc")
