"""Values of several records that have lost a part, or that mix two saves."""

import pytest
import torch

import xferkit
from tests.store.tiers import far, holds, name_of, near
from tests.support import pattern, poisoned, same

VALUE = {"a": pattern([3, 3 << 20], torch.uint8)}
PARTS = [name_of("a", part) for part in range(3)]


def forget(shm_path, *names):
    memory = xferkit.open_plugin("storage", "memory", {"directory": shm_path})
    memory.delete(names)
    memory.close()


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("given", [True, False], ids=["into", "new tensor"])
def test_a_torn_copy_in_the_hub_costs_neither_the_hit_nor_the_slower_tiers_copy(
    connect, shm_path, lost, given
):
    connect("memory").save(VALUE).result()
    connect("far").save(VALUE).result()  # As another host would.
    forget(shm_path, PARTS[lost])
    into = {"a": poisoned([3, 3 << 20], torch.uint8)} if given else None
    assert same(connect(("memory", "far")).load(["a"], into).result()["a"], VALUE["a"])
    assert holds(connect("far"), VALUE) and holds(connect("memory"), VALUE)


def test_a_torn_value_of_another_shape_does_not_hide_a_whole_one(connect):
    connect("near").save({"a": pattern([5 << 20], torch.uint8)}).result()
    connect("far").save(VALUE).result()
    del near.records[PARTS[1]]
    assert holds(connect(), VALUE)


def test_layers_of_two_saves_are_a_miss_and_the_next_load_hits(connect, shm_path):
    def blocks(tensor):
        return {"a": xferkit.PagedCache(list(tensor[:, None])).blocks([0])}

    newer, target = VALUE["a"].flip(1), poisoned([3, 3 << 20], torch.uint8)
    connect("memory").save(blocks(VALUE["a"])).result()
    connect("far").save(blocks(newer)).result()
    forget(shm_path, PARTS[2])
    connector, seen = connect(("memory", "far")), []
    assert connector.load(["a"], blocks(target), on_layer=seen.append).result() == {}
    assert 2 not in seen
    assert connector.load(["a"], blocks(target), on_layer=seen.append).result()
    assert same(target, newer)


@pytest.mark.parametrize("hub", ["64MiB", "256MiB"], ids=["several chunks", "one chunk"])
def test_contains_turns_false_once_a_load_has_found_a_part_lost(connect, shm_path, hub):
    connector = connect(("memory", "far"), hub=hub)
    connector.save(VALUE).result()
    far.records.clear()
    forget(shm_path, PARTS[1])
    assert connector.load(["a"], {"a": poisoned([3, 3 << 20], torch.uint8)}).result() == {}
    assert connector.contains(["a"]) == [False]


@pytest.mark.parametrize("lost", range(3))
def test_one_save_through_the_hub_mends_the_slower_tier(connect, lost):
    connect("far").save(VALUE).result()
    del far.records[PARTS[lost]]
    assert connect(("memory", "far")).save(VALUE, overwrite=False).result() == {"a": True}
    assert holds(connect("far"), VALUE)


def test_one_save_mends_a_value_of_which_each_tier_has_lost_another_part(connect, shm_path):
    connect("memory").save(VALUE).result()
    connect("far").save(VALUE).result()
    forget(shm_path, PARTS[0])
    del far.records[PARTS[1]]
    connector = connect(("memory", "far"))
    assert connector.load(["a"]).result() == {}
    assert connector.save(VALUE, overwrite=False).result() == {"a": True}
    assert holds(connector, VALUE)


def test_a_value_is_kept_if_its_missing_part_may_only_be_unreadable(connect, monkeypatch):
    connector, read = connect("far"), far.read
    connector.save(VALUE).result()

    def failing(names, slots):
        sizes = zip(names, read(names, slots), strict=True)
        return [OSError("I/O error") if name == PARTS[1] else size for name, size in sizes]

    with monkeypatch.context() as patch:
        patch.setattr(far, "read", failing)
        assert connector.load(["a"]).result() == {}
    assert holds(connector, VALUE)


def test_a_save_that_stored_nothing_leaves_the_older_value_loadable(connect):
    connector = connect("far")
    connector.save(VALUE).result()
    far.full = True
    assert connector.save({"a": VALUE["a"].flip(1)}).result() == {"a": False}
    assert holds(connector, VALUE)


def test_a_save_that_stored_some_parts_leaves_none(connect, monkeypatch):
    def write_all_but_one(names, slots):
        far.records.update((name, b"?") for name in names if name != PARTS[1])
        return [OSError("full") if name == PARTS[1] else None for name in names]

    monkeypatch.setattr(far, "write", write_all_but_one)
    assert connect("far").save(VALUE).result() == {"a": False}
    assert not far.records
