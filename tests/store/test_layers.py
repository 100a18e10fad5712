"""Loads that arrive layer by layer."""

import threading

import pytest
import torch

import xferkit
from tests.support import pattern, poisoned, same
from xferkit.store import record
from xferkit.store.hub import Hub

LAYERS, BLOCKS, PAGE = 8, 32, 128 << 10


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def loaded(request, shm_path):
    """A connector with two keys of four records each, their source, and where they should go."""
    shape = (LAYERS, BLOCKS, PAGE // 8)
    source = pattern(shape, torch.int64, device=request.param)
    target = poisoned(shape, torch.int64, request.param)

    def values(whole):
        cache = xferkit.PagedCache(list(whole))
        return {"a": cache.blocks(range(16)), "b": cache.blocks(range(16, 32))}

    options = {"directory": shm_path, "capacity": "40MiB"}
    with xferkit.Connector(storage="memory", memory=options) as connector:
        assert all(connector.save(values(source)).result().values())
        yield connector, source, target, values(target)


def test_each_layer_is_whole_when_it_is_announced(loaded):
    connector, source, target, into = loaded
    seen = []

    def on_layer(layer):
        seen.append((layer, same(target[layer], source[layer])))

    assert len(connector.load(into, into=into, on_layer=on_layer).result()) == 2
    assert seen == [(layer, True) for layer in range(LAYERS)]


def test_the_first_layer_is_announced_while_the_last_is_still_to_come(loaded, monkeypatch):
    connector, source, target, into = loaded
    first, borrow = threading.Event(), Hub.borrow
    last = record.name_of(b"b", 3)

    async def slow(hub, chunk):
        # This runs on the loop, which must keep turning for the first layer to be announced.
        assert last not in chunk.names or await hub._loop.until(first.is_set, 30)
        return await borrow(hub, chunk)

    def on_layer(layer):
        if layer == 0:
            seen.append((same(target[0], source[0]), same(target[-1], source[-1])))
            first.set()

    seen = []
    monkeypatch.setattr(Hub, "borrow", slow)
    assert len(connector.load(into, into=into, on_layer=on_layer).result()) == 2
    assert seen == [(True, False)]


def test_a_miss_ends_the_announcements(loaded):
    connector, _, _, into = loaded
    connector.delete(["b"])
    seen = []
    assert list(connector.load(into, into=into, on_layer=seen.append).result()) == ["a"]
    assert seen == []
