"""Slower tiers behind a hub whose records lie in several runs."""

import contextlib

import pytest
import torch

import xferkit
from tests.store.tiers import far, name_of, near, tier
from tests.support import eventually, pattern, poisoned, same

SMALL = 64 << 10
VALUES = {str(key): pattern([(1 << 18) + key], seed=key) for key in range(3)}
# These fit a hole, so calls have whole slots beside split ones.
VALUES |= {"small": pattern([100]), "two records": pattern([(1 << 20) + 9], seed=9)}


@pytest.fixture
def hub(shm_path):
    """A neighbour that keeps every second 64 KiB of the tier on loan."""
    options = {"directory": shm_path, "capacity": "64MiB"}
    with contextlib.closing(xferkit.open_plugin("storage", "memory", options)) as neighbour:
        neighbour.release(neighbour.claim([SMALL] * (neighbour.capacity // SMALL))[::2])
        yield neighbour


def loads(connector):
    into = {key: poisoned(value.shape, value.dtype) for key, value in VALUES.items()}
    loaded = connector.load(into, into).result()
    return loaded.keys() == VALUES.keys() and all(same(into[key], VALUES[key]) for key in VALUES)


def empty(hub):
    hub.delete([name for page in hub.pages() for name, _, _ in page])


def is_split(hub, key):
    slots = hub.borrow([name_of(key, 0)])
    hub.release(slots)
    return len(slots[0].runs) > 1


@pytest.mark.parametrize("slower", ["far", "file"])
def test_split_records_are_copied_down_and_read_up(connect, hub, tmp_path, slower):
    """`far` runs on threads, and would fail on a split slot. `file` runs in a helper."""
    more = {"file": {"path": tmp_path}} if slower == "file" else {}
    connector = connect(("memory", slower), pool_size="8MiB", **more)
    assert all(connector.save(VALUES).result().values()) and is_split(hub, "0")
    empty(hub)
    assert loads(connector) and is_split(hub, "0")
    hits = tier(connector, slower)["hits"]
    assert loads(connector) and tier(connector, slower)["hits"] == hits >= len(VALUES)
    assert connector.stats()["failures"] == connector.stats()["corrupt"] == 0


def test_a_write_needs_nothing_of_the_pool(connect, hub):
    connector = connect(("memory", "far"), pool_size="8MiB")
    gate = far.stall("write")
    save = connector.save(VALUES)
    eventually(far.waiting.is_set)
    assert connector.stats()["pool_used_bytes"] == 0
    gate.set()
    assert all(save.result().values())


def test_a_read_that_returns_late_spoils_no_other_record(connect, hub):
    connector = connect(("memory", "far"), pool_size="8MiB", tier_timeout=0.5)
    assert all(connector.save(VALUES).result().values())
    empty(hub)
    idle, gate = hub.stats()["used_bytes"], far.stall("read")
    into = {"0": poisoned(VALUES["0"].shape, VALUES["0"].dtype)}
    assert connector.load(into, into).result() == {}
    assert hub.stats()["used_bytes"] > idle
    others = list(filter(None, hub.claim([SMALL] * 1000)))
    for run in (run for slot in others for run in slot.runs):
        run.view[:] = bytes(run.nbytes)
    taken = hub.stats()["used_bytes"]
    gate.set()
    eventually(lambda: hub.stats()["used_bytes"] < taken)
    assert not any(any(run.view.tobytes().strip(b"\0") for run in one.runs) for one in others)
    hub.release(others)
    eventually(lambda: loads(connector))


def test_a_record_shorter_than_its_value_stays_copied_up_from_a_tier_that_cannot_list(connect):
    numbers = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    connect("far", staging="packing").save({"k": numbers}).result()
    stored, into = far.records[name_of("k", 0)], {"k": torch.zeros_like(numbers)}
    with connect(staging="packing") as connector:
        assert same(connector.load(into, into).result()["k"], numbers)
    assert len(stored) < numbers.nbytes and near.records == {name_of("k", 0): stored}
