"""Pushes whose pools are GPU memory, over Mooncake's TCP. They need its CUDA build."""

import contextlib
import socket

import pytest
import torch

import xferkit
from tests import services
from tests.support import pattern, poisoned, same

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_loopback():
    if not pytest.importorskip("mooncake.engine").SUPPORT_CUDA:
        pytest.skip("needs Mooncake's CUDA build")
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    with contextlib.nullcontext() if alone else services.loopback_only():
        yield


def connect(gpu, **more):
    mooncake = {"protocol": "tcp", "gpu": gpu}
    return xferkit.Connector(transport="mooncake", mooncake=mooncake, pool_size="16MiB", **more)


@pytest.mark.parametrize("pools", [("current", "current"), (0, None), (None, 0)], ids=str)
def test_values_larger_than_the_pools_arrive_exactly(pools):
    with connect(pools[0]) as sender, connect(pools[1], listen="127.0.0.1:0") as receiver:
        for seed, nbytes in enumerate((5, 1 << 20, 40 << 20)):
            source = pattern([nbytes], torch.uint8, seed, "cuda")
            target = poisoned([nbytes], torch.uint8, "cuda")
            arrival = receiver.receive(str(seed), into=target)
            sender.push(str(seed), source, to=receiver.address).result()
            arrival.result()
            assert same(target, source)
        for connector, pool in zip((sender, receiver), pools, strict=True):
            memory = connector.stats()["plugins"]["mooncake"]["memory"]
            assert memory == ("host" if pool is None else "cuda:0")
