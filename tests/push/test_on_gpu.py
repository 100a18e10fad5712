"""Pushes from and into CUDA tensors."""

import pytest
import torch

import xferkit
from tests.plugins.uva.streams import stalled
from tests.support import pattern, poisoned, same

SHAPE = (4, 40, 8, 16, 256)


def connect(transport, **more):
    return xferkit.Connector(transport=transport, pool_size="16MiB", **more)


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
