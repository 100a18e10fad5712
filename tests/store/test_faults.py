"""Saves that are cancelled, late, stuck or too large, and values that lose a record."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from tests.store.tiers import far, holds, near
from tests.support import eventually, pattern
from xferkit import Fault

MIB = 1 << 20


def value(nbytes, seed=0):
    return pattern([nbytes], torch.uint8, seed)


def held_save(connector, values):
    """A save whose write has begun, and the gate that lets it land."""
    gate, save = near.stall("write"), connector.save(values)
    assert near.waiting.wait(30)
    return save, gate


def change(connector, newer):
    """Saves it as "a", or with None deletes that key."""
    if newer is None:
        connector.delete(["a"])
    else:
        assert connector.save({"a": newer}).result() == {"a": True}


def no_write_is_running(connector):
    return not connector._store._tiers.all[0].backend.busy


@pytest.mark.parametrize("newer", [value(5000, 2), None], ids=["save", "delete"])
def test_a_cancelled_save_never_lands_over_the_next_change(connect, newer):
    connector = connect("near")
    save, gate = held_save(connector, {"a": value(5000, 1)})
    save.cancel()
    with ThreadPoolExecutor(1) as thread:
        later = thread.submit(change, connector, newer)
        wait([later], 0.3)
        gate.set()
        later.result()
    eventually(lambda: no_write_is_running(connector))
    if newer is None:
        assert connector.load(["a"]).result() == {} and connector.contains(["a"]) == [False]
    else:
        assert holds(connector, {"a": newer}) and connector.contains(["a"]) == [True]


@pytest.mark.parametrize("newer", [value(6000, 2), None], ids=["save", "delete"])
def test_a_save_that_timed_out_does_not_stay_over_a_neighbours_change(connect, newer):
    connector, neighbour = connect("near", tier_timeout=0.2), connect("near")
    older = {"a": value(5000, 1)}
    save, gate = held_save(connector, older)
    assert save.result() == {"a": False}
    change(neighbour, newer)
    gate.set()
    eventually(lambda: no_write_is_running(connector))
    eventually(lambda: not holds(neighbour, older))


def test_one_save_heals_a_value_that_lost_a_record_or_mixes_two_saves(connect):
    connector, values = connect("near"), {"a": value(8 * MIB + 1)}

    def save_again():
        assert connector.save(values, overwrite=False).result() == {"a": True}
        assert holds(connector, values) and connector.contains(["a"]) == [True]

    connector.save(values).result()
    parts = list(near.records)
    assert len(parts) == 3
    for name in parts:
        del near.records[name]
        save_again()
    # This is what two saves at once leave behind: a record of one among those of the other.
    earlier = near.records[parts[1]]
    assert connector.save(values).result() == {"a": True}
    near.records[parts[1]] = earlier
    assert connector.load(["a"]).result() == {} or holds(connector, values)
    save_again()


@pytest.mark.parametrize("storage", ["file", "memory"])
def test_a_value_larger_than_the_capacity_is_refused_and_evicts_nothing(connect, root, storage):
    options = {"file": {"path": root, "capacity": "32MiB"}} if storage == "file" else {}
    connector = connect(storage, hub="32MiB", **options)
    others = {str(number): value(256 << 10, number) for number in range(8)}
    assert all(connector.save(others).result().values())
    assert connector.save({"large": value(36 * MIB)}).result() == {"large": False}
    assert holds(connector, others) and all(connector.contains(others))


def test_loads_go_on_beside_a_stuck_save_and_after_a_failed_one(connect, monkeypatch):
    def locked(names, slots):
        raise OSError("the store is locked")

    connector = connect("near", tier_rest=60)
    stored = {key: value(5000, seed) for seed, key in enumerate("abc")}
    assert all(connector.save(stored).result().values())
    stuck, gate = held_save(connector, {"stuck": value(5000)})
    assert holds(connector, stored) and all(connector.contains(stored))
    gate.set()
    stuck.result()
    monkeypatch.setattr(near, "write", locked)
    assert connector.save({"failed": value(5000)}).result() == {"failed": False}
    assert holds(connector, stored) and all(connector.contains(stored))


def test_a_future_tells_a_miss_from_a_tier_that_is_down_or_damaged(connect):
    def ended(future):
        return future.result(), future.faults

    connector = connect()
    connector.save({"a": value(5000)}).result()
    assert ended(connector.locate(["a", "b"])) == (["near", None], {})
    assert ended(connector.load(["b"])) == ({}, {})
    near.records = {name: data[:-1] + b"?" for name, data in near.records.items()}
    found, faults = ended(connector.load(["a"]))
    assert list(found) == ["a"] and faults == {"near": Fault.DAMAGED}
    far.down = True
    assert ended(connector.locate(["b"])) == ([None], {"far": Fault.DOWN})
    assert ended(connector.load(["b"])) == ({}, {"far": Fault.DOWN})
