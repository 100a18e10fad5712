"""Connectors that share tiers, and know nothing of each other's calls."""

import threading

import pytest
import torch

import xferkit
from tests.store.tiers import far, holds, near, tier
from tests.support import eventually, pattern, poisoned
from xferkit_plugins.file import FileStorage

OLD, NEW = ({"a": pattern([100], seed=seed)} for seed in (1, 2))
LONG_OLD, LONG_NEW = ({"a": pattern([5 << 20], torch.uint8, seed=seed)} for seed in (1, 2))
# The hub is four times the pool, so slower tiers are read into it.
SMALL_POOL = {"pool_size": "16MiB", "hub": "80MiB"}


def change(connector, how, new=NEW):
    """Gives what a load must find afterwards."""
    if how == "delete":
        connector.delete(list(new))
        return {}
    assert all(connector.save(new).result().values())
    return new


def finds(connector, values):
    return holds(connector, values) if values else connector.load(["a"]).result() == {}


def finds_or_misses(connector, values):
    return finds(connector, {}) or finds(connector, values)


@pytest.mark.parametrize("how", ["save", "delete"])
@pytest.mark.parametrize(
    ("storage", "old", "new", "given"),
    [
        (("memory", "far"), OLD, NEW, False),
        (("memory", "far"), OLD, NEW, True),
        (("memory", "far"), LONG_OLD, LONG_NEW, True),
        (("near", "far"), OLD, NEW, False),
        (("near", "far"), LONG_OLD, LONG_NEW, True),
        (("memory", "near", "far"), OLD, NEW, True),
    ],
)
def test_what_was_read_before_a_change_is_not_copied_up(connect, storage, old, new, given, how):
    connect("far").save(old).result()
    loader, neighbour = connect(storage, **SMALL_POOL), connect(storage, **SMALL_POOL)
    gate = far.stall("read")
    load = loader.load(["a"], {"a": poisoned(old["a"].shape, old["a"].dtype)} if given else None)
    assert far.waiting.wait(30)
    expected = change(neighbour, how, new)
    gate.set()
    load.result()
    assert finds(neighbour, expected) and finds(loader, expected)
    assert all(finds_or_misses(connect(name, **SMALL_POOL), expected) for name in storage)


@pytest.mark.parametrize("how", ["save", "delete"])
@pytest.mark.parametrize("storage", [("near", "far"), ("memory", "near", "far")])
def test_a_copy_that_lands_after_a_change_is_taken_back(connect, storage, how):
    connect("far").save(OLD).result()
    loader, neighbour, gate = connect(storage), connect(storage), near.stall("write")
    load = loader.load(["a"])
    assert near.waiting.wait(30)
    expected = change(neighbour, how)
    gate.set()
    load.result()
    assert not near.records and finds(neighbour, expected)


@pytest.mark.parametrize("helpers", [False, True])
@pytest.mark.parametrize("how", ["save", "delete", None])
def test_a_source_that_lists_is_only_asked_for_the_start(connect, tmp_path, how, helpers):
    config = {"file": {"path": tmp_path / "kv"}, "helpers": False}
    neighbour = connect(("near", "file"), **config)
    connect("file", **config).save(OLD).result()
    loader, gate = connect(("near", "file"), **config | {"helpers": helpers}), near.stall("write")
    load = loader.load(["a"])
    assert near.waiting.wait(30)
    expected = change(neighbour, how) if how else OLD
    gate.set()
    load.result()
    assert bool(near.records) == (how is None) and finds(neighbour, expected)


def test_a_late_copy_is_never_written_if_the_change_ended_first(connect, tmp_path, monkeypatch):
    config = {"file": {"path": tmp_path / "kv"}, "helpers": False}
    connect("file", **config).save(OLD).result()
    read, has_read, gate = FileStorage.read, threading.Event(), threading.Event()

    def slow_read(*arguments):
        sizes = read(*arguments)
        if not has_read.is_set():
            has_read.set()
            assert gate.wait(30)
        return sizes

    monkeypatch.setattr(FileStorage, "read", slow_read)
    load = connect(("near", "file"), **config).load(["a"])
    assert has_read.wait(30)
    change(connect(("near", "file"), **config), "save")
    gate.set()
    load.result()
    assert near.calls["write"] == 1 and holds(connect("near"), NEW)


@pytest.mark.parametrize("first", ["memory", "near"])
@pytest.mark.parametrize("how", ["save", "delete"])
def test_a_copy_in_the_middle_of_a_change_does_not_outlast_it(connect, first, how):
    connect("far").save(OLD).result()
    loader, neighbour = connect((first, "far")), connect((first, "far"))
    reading = far.stall("read")
    load = loader.load(["a"])
    assert far.waiting.wait(30)
    changing = far.stall("write" if how == "save" else "delete")
    changed = neighbour.save(NEW) if how == "save" else neighbour._store.delete(["a"])
    assert far.waiting.wait(30)
    if how == "save":
        eventually(lambda: holds(connect(first), NEW))
    reading.set()
    load.result()
    changing.set()
    changed.result()
    expected = NEW if how == "save" else {}
    assert finds(loader, expected) and finds(connect("far"), expected)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("how", ["save", "delete"])
@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), (LONG_OLD, LONG_NEW)], ids=["short", "long"])
def test_a_write_behind_does_not_stay_over_a_later_change(connect, old, new, how, overwrite):
    saver, neighbour, gate = (
        connect(("memory", "far")),
        connect(("memory", "far")),
        far.stall("write"),
    )
    save = saver.save(old, overwrite=overwrite)
    assert far.waiting.wait(30)
    eventually(lambda: save.values_free)
    expected = change(neighbour, how, new)
    gate.set()
    save.result()
    assert finds(connect("far"), expected) and finds(neighbour, expected)


def test_rival_saves_without_a_hub_leave_no_tiers_that_differ(connect):
    saver, neighbour, gate = connect(), connect(), near.stall("write")
    save = saver.save(OLD)
    eventually(lambda: near.waiting.is_set() and far.records)
    change(neighbour, "save")
    gate.set()
    save.result()
    assert holds(neighbour, NEW)


def test_changes_of_other_keys_cost_no_copy_and_no_second_read(connect):
    connect("far").save(OLD).result()
    loader, neighbour, gate = (
        connect(("memory", "far")),
        connect(("memory", "far")),
        far.stall("read"),
    )
    load = loader.load(["a"])
    assert far.waiting.wait(30)
    for how in ("save", "delete"):
        change(neighbour, how, {f"other {number}": NEW["a"] for number in range(100)})
    neighbour.save(dict.fromkeys(map(str, range(1000)), NEW["a"]), overwrite=False).result()
    gate.set()
    load.result()
    assert far.calls["read"] == 1 and holds(connect("memory"), OLD)


def test_a_copy_is_refused_after_more_changes_than_the_hub_remembers(connect):
    connect("far").save(OLD).result()
    loader, neighbour, gate = (
        connect(("memory", "far")),
        connect(("memory", "far")),
        far.stall("read"),
    )
    load = loader.load(["a"])
    assert far.waiting.wait(30)
    neighbour.delete(["a", *map(str, range(1000))])
    gate.set()
    load.result()
    assert finds(neighbour, {})


def test_a_hub_that_does_not_guard_keeps_no_older_value_either(connect, monkeypatch):
    capabilities = xferkit.installed_plugins("memory")[0].traits.capabilities
    plain = xferkit.Traits(capabilities=tuple(set(capabilities) - {xferkit.Guarding}))
    monkeypatch.setattr("xferkit_plugins.memory.TRAITS", plain)
    connect("far").save(OLD).result()
    loader, neighbour, gate = (
        connect(("memory", "far")),
        connect(("memory", "far")),
        far.stall("read"),
    )
    load = loader.load(["a"])
    assert far.waiting.wait(30)
    change(neighbour, "save")
    gate.set()
    load.result()
    assert holds(neighbour, NEW)


@pytest.mark.parametrize("closing", [False, True])
def test_an_older_value_is_removed_from_a_tier_that_comes_back(connect, monkeypatch, closing):
    monkeypatch.setattr("xferkit.store.changes._FIRST_PAUSE", 600 if closing else 0.01)
    saver = connect(("memory", "far"))
    saver.save(OLD).result()
    older, far.down = far.records.copy(), True
    assert saver.save(NEW).result() == {"a": True}
    assert saver.stats()["skipped_writes"] == 1
    far.down = False
    eventually(lambda: tier(saver, "far")["up"])
    if closing:
        saver.close()
    eventually(lambda: far.records != older)  # The newer one may have been written since.
