"""`memory` as the first of several tiers."""

import contextlib
import fcntl
import itertools
import threading
from pathlib import Path

import pytest
import torch

from tests.store.tiers import far, holds, tier
from tests.support import eventually, pattern, poisoned, same

TIERS = ("memory", "far")
VALUES = {str(key): pattern([1 << 19], seed=key) for key in range(4)}
# The hub is four times the pool, so slower tiers are read into it.
SMALL_POOL = {"pool_size": "8MiB"}


@pytest.fixture
def regions(monkeypatch):
    """The size of each region that `far` was given a slot of."""
    seen = set()
    for method in ("read", "write"):

        def spy(names, slots, call=getattr(far, method)):  # noqa: B008
            seen.update(slot.region.nbytes for slot in slots)
            return call(names, slots)

        monkeypatch.setattr(far, method, spy)
    return seen


@contextlib.contextmanager
def locked(shm_path):
    """As by a process that was stopped."""
    with open(next(Path(shm_path).glob("xferkit-memory-*"))) as segment:
        fcntl.flock(segment, fcntl.LOCK_EX)
        yield


def destinations():
    return {key: poisoned(value.shape) for key, value in VALUES.items()}


@pytest.mark.parametrize("overwrite", [True, False])
def test_values_are_free_and_loadable_while_a_slower_tier_is_still_filled(
    connect, regions, overwrite
):
    connector, sources = connect(TIERS), {key: value.clone() for key, value in VALUES.items()}
    gate = far.stall("write")
    save = connector.save(sources, overwrite=overwrite)
    eventually(lambda: save.values_free and far.waiting.is_set())
    for source in sources.values():
        source.zero_()
    assert holds(connector, VALUES) and not save.done()
    gate.set()
    assert all(save.result().values())
    assert regions == {tier(connector, "memory")["capacity_bytes"]}
    assert holds(connect("far"), VALUES)


def test_a_slower_tier_is_read_into_the_hub(connect, regions):
    connect("far").save(VALUES).result()
    regions.clear()
    connector, into = connect(TIERS, **SMALL_POOL), destinations()
    connector.load(VALUES, into).result()
    assert all(same(into[key], value) for key, value in VALUES.items())
    assert regions == {tier(connector, "memory")["capacity_bytes"]}
    assert holds(connect("memory"), VALUES)


def test_a_miss_or_a_damaged_record_takes_no_room_in_the_hub(connect):
    connect("far").save({"0": VALUES["0"]}).result()
    far.records = {name: data[:-1] + bytes([data[-1] ^ 1]) for name, data in far.records.items()}
    connector = connect(TIERS, **SMALL_POOL)
    assert connector.load(VALUES, destinations()).result() == {}
    eventually(lambda: tier(connector, "memory")["used_bytes"] == 0)


def test_a_value_too_large_for_the_hub_passes_it_by_and_replaces_the_older_one(connect):
    connector, large = connect(TIERS, hub="6MiB"), {"0": pattern([9 << 20], torch.uint8)}
    connector.save(VALUES).result()
    assert connector.save(large).result() == {"0": True}
    assert connector.locate(VALUES).result() == ["far", "memory", "memory", "memory"]
    assert holds(connector, VALUES | large)


def test_a_slower_tier_is_asked_for_fallbacks_only_if_the_hub_lacks_a_key(connect):
    connect("far").save({"below": pattern([9])}).result()
    connector = connect(TIERS)
    connector.save(VALUES).result()
    far.calls.clear()
    assert connector.locate(["0"], ["below", "1"]).result() == ["memory", None, "memory"]
    assert not far.calls
    assert connector.locate(["0", "absent"], ["below"]).result() == ["memory", None, "far"]
    assert far.calls == {"contains": 1}


def test_a_locked_hub_fails_a_save_within_tier_timeout_and_loses_no_room(
    connect, shm_path, monkeypatch
):
    monkeypatch.setattr("xferkit_plugins.memory.storage._LOCK_TIMEOUT", 600)
    connector = connect("memory", tier_timeout=0.2)
    with locked(shm_path):
        assert not any(connector.save(VALUES).result(30).values())
    eventually(lambda: tier(connector, "memory")["up"])
    eventually(lambda: tier(connector, "memory")["used_bytes"] == 0)


def test_loads_do_not_wait_for_a_locked_hub_however_many_saves_do(connect, shm_path, monkeypatch):
    monkeypatch.setattr("xferkit_plugins.memory.storage._LOCK_TIMEOUT", 600)
    connector = connect(TIERS, tier_timeout=600, timeout=600, **SMALL_POOL)
    connector.save(VALUES).result()
    connect("far").save(below := {"below": pattern([9])}).result()
    with locked(shm_path):
        saves = [connector.save({f"new {number}": torch.ones(1)}) for number in range(100)]
        into = destinations() | {"below": poisoned([9])}
        connector.load(into, into).result(30)
        assert all(same(into[key], value) for key, value in (VALUES | below).items())
    assert all(all(save.result().values()) for save in saves)


def test_a_read_that_outlasts_its_connector_lands_in_nobodys_record(connect):
    with connect("far") as writer:
        writer.save(VALUES).result()
    connector, gate = connect(TIERS, tier_timeout=0.2, hub="32MiB", **SMALL_POOL), far.stall("read")
    assert connector.load(["0"], {"0": poisoned([1 << 19])}).result() == {}
    connector.close()
    other = connect("memory", hub="32MiB")
    keys = [f"other {number}" for number in range(40)]
    other.save(dict.fromkeys(keys, VALUES["1"])).result()
    kept = dict.fromkeys(itertools.compress(keys, other.contains(keys)), VALUES["1"])
    gate.set()
    eventually(lambda: not any(one.name == "xferkit-far" for one in threading.enumerate()))
    assert len(kept) > 20 and holds(other, kept)
