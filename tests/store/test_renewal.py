"""A `memory` tier whose file is removed or replaced under a connector."""

import gc
import os
import time
from pathlib import Path

import pytest

import xferkit
from tests.store.tiers import far, holds, tier
from tests.support import eventually, pattern
from xferkit_plugins.memory import limits

OLD, NEW = ({"a": pattern([100], seed=seed)} for seed in (1, 2))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("xferkit.store.renewal._LOOK_EVERY", 0.01)


def segment_of(connector):
    return Path(tier(connector, "memory")["path"])


def lets_go(folder, pid="self"):
    """Whether the process maps no file of that folder that has been removed."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return not any(str(folder) in line and line.endswith("(deleted)") for line in maps)


def has_a_new_hub(connector, earlier):
    tiers = connector._store._tiers
    return tiers is not earlier and tiers.hub and tiers.ready.done


@pytest.mark.parametrize("how", ["removed", "renamed", "replaced"])
def test_nothing_is_served_from_it_even_before_the_renewal(connect, shm_path, monkeypatch, how):
    monkeypatch.setattr("xferkit.store.renewal._LOOK_EVERY", 600)
    connector = connect("memory", tier_rest=0.001)
    connector.save(OLD).result()
    path = segment_of(connector)
    path.rename(path.with_name("aside")) if how == "renamed" else path.unlink()
    if how == "replaced":
        connect("memory")
    assert connector.load(["a"]).result() == {}
    assert connector.contains(["a"]) == [False]
    assert connector.save(NEW).result() == {"a": False}


def test_servers_and_their_helpers_move_to_one_new_segment(connect, shm_path, tmp_path):
    config = {"storage": ("memory", "file"), "file": {"path": tmp_path / "kv"}}
    first, second = connect(**config), connect(**config, helpers=False)
    first.save(OLD).result()
    helper = tier(first, "file")["helper_pid"]
    segment_of(first).unlink()
    eventually(lambda: lets_go(shm_path) and not Path(f"/proc/{helper}").exists())
    eventually(lambda: has_a_new_hub(first, None) and has_a_new_hub(second, None))
    eventually(lambda: holds(first, OLD))
    assert first.save(NEW).result() == {"a": True}
    assert second.locate(["a"]).result() == ["memory"] and holds(second, NEW)


def test_the_old_segment_is_unmapped_even_if_a_thread_let_go_of_it_late(connect, shm_path):
    connector = connect("memory")
    circle = [connector._store._tiers]
    circle.append(circle)
    segment_of(connector).unlink()
    eventually(lambda: has_a_new_hub(connector, circle[0]) and circle[0].loop._closed)
    time.sleep(0.1)
    gc.disable()
    try:
        circle = None
        eventually(lambda: lets_go(shm_path))
    finally:
        gc.enable()


def test_the_new_segment_may_wait_for_the_old_ones_room(connect, shm_path, monkeypatch):
    xferkit.open_plugin("storage", "memory", {"directory": shm_path, "capacity": "8MiB"}).close()
    with xferkit.Connector(
        storage=["memory", "far"], memory={"directory": shm_path}, tier_rest=0.01
    ) as connector:
        path = segment_of(connector)
        monkeypatch.setattr(limits, "host_available", lambda: 0)
        path.unlink()
        eventually(lambda: lets_go(shm_path))
        assert connector.save(OLD).result() == {"a": True} and holds(connect("far"), OLD)
        monkeypatch.setattr(limits, "host_available", lambda: 1 << 40)
        eventually(lambda: holds(connector, OLD) and has_a_new_hub(connector, None))
        assert path.stat().st_size == 8 << 20


def test_calls_keep_their_order_across_a_renewal(connect):
    connector, gate = connect(("memory", "far")), far.stall("write")
    tiers, earlier = connector._store._tiers, connector.save(OLD)
    assert far.waiting.wait(30)
    segment_of(connector).unlink()
    eventually(lambda: connector._store._tiers is not tiers)
    later = connector.save(NEW)
    gate.set()
    assert later.result() == {"a": True} and earlier.done()
    assert holds(connect("far"), NEW)


def test_a_relative_directory_stays_where_it_was(shm_path, tmp_path, monkeypatch):
    monkeypatch.chdir(shm_path)
    with xferkit.Connector(storage="memory", memory={"directory": ".", "capacity": "1MiB"}) as one:
        tiers, (name,) = one._store._tiers, os.listdir()
        monkeypatch.chdir(tmp_path)
        assert one.save(OLD).result() == {"a": True}
        Path(shm_path, name).unlink()
        eventually(lambda: has_a_new_hub(one, tiers))
    assert os.listdir(shm_path) == [name] and not os.listdir()
