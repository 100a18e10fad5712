"""`load_by_layer`, on a GPU, on a CPU, and with a stand-in for a GPU."""

import types
from pathlib import Path

import pytest
import torch

import xferkit
from tests.store import packing_staging
from tests.store.tiers import far, name_of
from tests.support import eventually, poisoned, same
from xferkit.store import layers

LAYERS, SHAPE = 6, (6, 8, 384, 256)  # A page has 192 KiB, so layers end inside sections.
KEYS = {"single": [5], "two records": [0, 1, 2, 3], "other": [7]}


@pytest.fixture(autouse=True)
def a_stage_for_each_layer(monkeypatch):
    monkeypatch.setattr(layers, "_LEAST_STAGE_BYTES", 1)


def values(whole):
    cache = xferkit.PagedCache(list(whole))
    return {key: cache.blocks(ids) for key, ids in KEYS.items()}


def used(layer):
    return layer[[block for ids in KEYS.values() for block in ids]]


@pytest.fixture(params=["host", "packing", pytest.param("uva", marks=pytest.mark.gpu)])
def saved(request, connect):
    """Gives a connector that holds the source's values, the source, and a poisoned target."""
    device = "cuda" if request.param == "uva" else "cpu"

    def save(storage, **config):
        source = (
            torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
        )
        connector = connect(storage, staging=request.param, **config)
        assert all(connector.save(values(source)).result().values())
        return connector, source, poisoned(SHAPE, torch.bfloat16, device)

    return save


@pytest.mark.parametrize(
    ("storage", "config"),
    [("memory", {}), ("memory", {"interruptible": False, "packing": False}), ("far", {})],
)
def test_what_follows_a_wait_sees_that_layer(saved, storage, config):
    connector, source, target = saved(storage, **config)
    load, seen = connector.load_by_layer(values(target)), []
    for layer in range(LAYERS):
        load.wait_for_layer(layer)
        seen.append(target[layer].clone())
    assert load.result().keys() == KEYS.keys() and load.layers_loaded == LAYERS
    assert all(same(used(one), used(whole)) for one, whole in zip(seen, source, strict=True))
    assert same(target[:, 4], poisoned(target[:, 4].shape, torch.bfloat16))


def test_the_records_that_go_ahead_in_a_long_load_arrive_like_the_others(saved, monkeypatch):
    monkeypatch.setattr(layers, "_LONG_LOAD", 2)
    monkeypatch.setattr(layers, "_HEAD_START_SHARE", 2)
    connector, source, target = saved("memory")
    load = connector.load_by_layer(values(target))
    for layer in range(LAYERS):
        load.wait_for_layer(layer)
        assert same(used(target[layer]), used(source[layer]))
    assert load.result().keys() == KEYS.keys()


def test_several_tensors_can_make_one_layer(saved):
    connector, source, target = saved("memory")
    load = connector.load_by_layer(values(target), layers=2)
    load.wait_for_layer(0)
    assert same(used(target[2]), used(source[2]))
    with pytest.raises(xferkit.InputError, match="no layer 2"):
        load.wait_for_layer(2)
    assert len(load.result()) == 3
    with pytest.raises(xferkit.InputError, match="6 tensors, which do not make 4 layers"):
        connector.load_by_layer(values(target), layers=4)


@pytest.mark.parametrize("into", [{}, {"a": torch.ones(1)}, ["a"]])
def test_only_blocks_load_by_layer(connect, into):
    with pytest.raises(xferkit.InputError, match="keys to blocks"):
        connect("memory").load_by_layer(into)


def test_waits_end_after_a_miss(saved):
    connector, _, target = saved("memory")
    connector.delete(["other"])
    load = connector.load_by_layer(values(target))
    load.wait_for_layer(LAYERS - 1)
    assert list(load.result()) == ["single", "two records"]


@pytest.fixture
def held(connect):
    """A stand-in GPU's connector over `memory` and `far`, with its source and a target."""
    source = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    connector = connect(["memory", "far"], staging="packing")
    connector.save(values(source)).result()
    yield connector, source, poisoned(SHAPE, torch.bfloat16)
    packing_staging.device.link.set()


def test_a_layer_waits_only_for_the_sections_that_hold_it(held, monkeypatch):
    connector, source, target = held
    unpack, seen = packing_staging.Unpacking._unpack, []

    def look(copy, numbers):
        results = unpack(copy, numbers)
        seen.append(
            [same(used(a), used(b)) for a, b in zip(target, source, strict=True)].count(True)
        )
        return results

    monkeypatch.setattr(packing_staging.Unpacking, "_unpack", look)
    connector.load_by_layer(values(target)).result()
    assert seen == sorted(seen) and set(seen) >= {1, 2, 3, 4, 5, 6}


def test_stages_stay_one_ahead_of_a_model_that_has_begun(held, connect, monkeypatch):
    _, source, target = held
    connector = connect("memory", staging="packing", interruptible=False)
    packing_staging.device.link.clear()
    waiting = types.SimpleNamespace(query=lambda: False, hold_stream=lambda: None)
    monkeypatch.setattr(packing_staging.Staging, "mark", lambda *_: waiting)
    with connector._store._tiers.loop._lock:  # Nothing is queued before the first wait.
        load = connector.load_by_layer(values(target))
        load._wanted = 1
    for layer in range(LAYERS):
        load.wait_for_layer(layer)
        eventually(lambda: load._promises[-1][0] >= min(layer + 2, LAYERS))  # noqa: B023
        assert load._promises[-1][0] <= layer + 2
    packing_staging.device.link.set()
    assert len(load.result()) == 3 and same(used(target[-1]), used(source[-1]))


def test_layers_count_as_loaded_only_when_the_device_has_got_there(held):
    connector, _, target = held
    packing_staging.device.link.clear()
    load = connector.load_by_layer(values(target))
    eventually(lambda: load._promises[-1][0] == LAYERS)
    assert load.layers_loaded == 0 and not load.done()
    load.abandon()
    assert not load.done()  # What is queued still writes to the pages.
    packing_staging.device.link.set()
    eventually(load.cancelled)


def test_no_other_tier_makes_up_for_damage_in_a_layer_that_was_promised(held, shm_path):
    connector, source, target = held
    [segment] = Path(shm_path).glob("xferkit-memory-*")
    with segment.open("r+b") as file:
        tail = far.records[name_of("single", 0)][-100_000:][:64]
        file.seek(file.read().index(tail))
        file.write(bytes(64))
    assert list(connector.load_by_layer(values(target)).result()) == ["two records", "other"]
    assert len(connector.load_by_layer(values(target)).result()) == 3
    assert same(used(target[-1]), used(source[-1]))
