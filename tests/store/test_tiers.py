import contextlib
import threading
import types

import attrs
import pytest
import torch

import xferkit
from tests.store.tiers import far, holds, name_of, near, tier
from tests.support import eventually, pattern, poisoned, same

OLD = {"a": pattern([100], seed=1)}
NEW = {"a": pattern([100], seed=2)}
MANY = {"small": pattern([7]), "several parts": pattern([5 << 20], seed=3)}


@contextlib.contextmanager
def short_timeout(connector, name):
    """A short deadline for the tier that is meant to miss it, and for no other."""
    (slow,) = (one for one in connector._store._tiers.all if one.name == name)
    usual, slow.timeout = slow.timeout, 1
    yield
    slow.timeout = usual


def test_a_save_goes_to_every_tier_and_a_load_to_the_fastest(connect):
    connector = connect()
    assert all(connector.save(MANY).result().values())
    assert near.records == far.records and len(far.records) == 4
    near.calls.clear()
    far.calls.clear()
    assert holds(connector, MANY)
    assert far.calls["read"] == 0 < near.calls["read"]


def test_a_hit_in_a_slow_tier_is_copied_to_the_faster_ones(connect, tmp_path):
    connect("far").save(MANY).result()
    connector = connect(("near", "file", "far"), file={"path": tmp_path / "kv"})
    assert connector.contains([*MANY, "absent"]) == [True, True, False]
    assert holds(connector, MANY)
    assert near.records == far.records
    assert holds(connect("file", file={"path": tmp_path / "kv"}), MANY)
    assert (connector.stats()["hits"], connector.stats()["misses"]) == (2, 0)


@pytest.mark.parametrize("round_trip", [0.001, 0.02])
def test_only_a_long_load_from_a_far_tier_starts_some_reads_late(connect, monkeypatch, round_trip):
    connector, values = connect("far", pool_size="16MiB"), {}
    for number in range(40):
        values[str(number)] = pattern([1 << 20], seed=number).view(torch.uint8)[: 1 << 20]
    connector.save(values).result()
    loop, waits = connector._store._tiers.loop, []
    within = loop.within
    monkeypatch.setattr(loop, "within", lambda *given: waits.append(given[0]) or within(*given))
    monkeypatch.setattr("xferkit.store.tier.Tier.round_trip", round_trip)
    for count, late in ((4, 0), (40, 6 if round_trip > 0.01 else 0)):
        into = {key: torch.zeros_like(values[key]) for key in list(values)[:count]}
        assert len(connector.load(into, into).result()) == count
        assert all(same(into[key], values[key]) for key in into)
        assert waits.count(1.5 * round_trip) == late


def test_a_damaged_copy_is_mended_from_the_next_tier_and_never_copied_up(connect):
    connector = connect()
    connector.save(OLD).result()
    ((name, sound),) = far.records.items()
    damaged = sound[:-1] + bytes([sound[-1] ^ 1])
    near.records[name] = damaged
    assert holds(connector, OLD)
    assert near.records[name] == sound
    near.records, far.records = {}, {name: damaged}
    assert connector.load(["a"]).result() == {}
    assert near.records == far.records == {}


@pytest.mark.parametrize("name", ["near", "far"])
def test_a_tier_that_is_down_is_left_alone_and_the_other_serves(connect, name):
    connector, broken = connect(tier_rest=600), {"near": near, "far": far}[name]
    broken.down = True
    for _ in range(3):
        assert connector.save(OLD).result() == {"a": True}
        assert connector.contains(["a", "b"]) == [True, False]
        assert holds(connector, OLD)
    assert broken.calls.total() == 1
    assert (tier(connector, name)["up"], tier(connector, name)["failures"]) == (0, 1)


def test_with_every_tier_down_all_is_a_miss_until_one_is_back(connect):
    connector = connect()
    connector.save(OLD).result()
    near.down = far.down = True
    assert connector.load(["a"]).result() == {}
    assert connector.contains(["a"]) == [False]
    assert connector.save({"b": NEW["a"]}).result() == {"b": False}
    far.down = False
    eventually(lambda: holds(connector, OLD))
    assert tier(connector, "far")["up"] == 1


def test_a_record_that_fails_does_not_rest_its_tier(connect):
    connector = connect(tier_rest=600)
    near.full = True
    assert connector.save(OLD).result() == {"a": True}
    near.full = False
    assert holds(connector, OLD)
    assert near.records == far.records


def test_a_slow_tier_is_a_miss_and_its_slots_wait_in_quarantine(connect):
    connector = connect()
    connector.save(OLD).result()
    gate = near.stall("read")
    into = {"a": poisoned([100])}
    with short_timeout(connector, "near"):
        assert list(connector.load(["a"], into).result()) == ["a"]
    assert same(into["a"], OLD["a"])
    assert connector.stats()["quarantined_bytes"] == 8192
    assert [tier(connector, name)["quarantined_bytes"] for name in ("near", "far")] == [8192, 0]
    # However long the call is overdue, no other is let in to hang beside it.
    calls = near.calls.total()
    gate.wait(0.05)
    assert connector.save({"b": NEW["a"]}).result() == {"b": True}
    assert near.calls.total() == calls
    into["a"].copy_(NEW["a"])
    gate.set()
    eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
    assert same(into["a"], NEW["a"])
    eventually(lambda: holds(connector, OLD) and tier(connector, "near")["hits"])


def test_an_overdue_write_stores_its_own_bytes_whatever_is_saved_meanwhile(connect):
    connector = connect()
    gate = far.stall("write")
    with short_timeout(connector, "far"):
        assert connector.save(OLD).result() == {"a": True}
    connector.save(MANY).result()
    removing = far.stall("delete")
    gate.set()
    eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
    assert holds(connect("far"), OLD)
    # It may have landed on another connector's newer value, so it does not stay.
    removing.set()
    eventually(lambda: not far.records)


def test_a_slow_lookup_is_a_miss(connect):
    connect("far").save(OLD).result()
    connector = connect(tier_timeout=0.5)
    gate = far.stall("contains")
    assert connector.contains(["a"]) == [False]
    gate.set()
    eventually(lambda: connector.contains(["a"]) == [True])


@pytest.mark.parametrize("tier_timeout", [0.2, 30], ids=["is overdue", "raises late"])
def test_only_the_first_caller_waits_for_a_silent_tier(connect, tier_timeout):
    connect("far").save(OLD).result()
    connector = connect("far", tier_timeout=tier_timeout)
    far.down, far.silence, far.asked = True, 0.4, []
    eventually(lambda: connector.contains(["a"]) == [False] and len(far.asked) > 3)
    assert far.asked.count(name_of("a", 0)) == 1
    assert not tier(connector, "far")["up"]
    far.down = False
    eventually(lambda: tier(connector, "far")["up"])
    assert holds(connector, OLD)


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_tier_that_missed_a_write_does_not_serve_the_old_value(connect, fault):
    connector = connect()
    connector.save(OLD).result()
    setattr(near, fault, True)
    assert connector.save(NEW).result() == {"a": True}
    setattr(near, fault, False)
    eventually(lambda: tier(connector, "near")["up"])
    assert holds(connector, NEW)
    assert near.records == far.records


def test_a_tier_that_missed_a_delete_does_not_bring_the_value_back(connect):
    connector = connect()
    connector.save(OLD).result()
    far.down = True
    with pytest.raises(xferkit.TransferError, match='"far" could not delete'):
        connector.delete(["a"])
    removing, far.down = far.stall("delete"), False
    eventually(lambda: tier(connector, "far")["up"])
    assert far.records
    assert connector.contains(["a"]) == [False]
    assert connector.load(["a"]).result() == {}
    removing.set()
    eventually(lambda: not far.records)


@pytest.mark.parametrize("change", ["save", "delete"])
@pytest.mark.parametrize("during", ["read", "write"])
def test_a_copy_to_a_faster_tier_never_undoes_a_change(connect, change, during):
    connector = connect()
    connect("far").save(OLD).result()
    shelf = far if during == "read" else near
    gate = shelf.stall(during)
    load = connector.load(["a"])
    assert shelf.waiting.wait(30)
    if change == "save":
        connector.save(NEW).result()
    else:
        connector.delete(["a"])
    gate.set()
    load.result()
    assert holds(connector, NEW) if change == "save" else connector.load(["a"]).result() == {}


def test_a_copy_that_a_save_overtook_is_not_served_while_it_is_being_removed(connect):
    connector = connect()
    connect("far").save(OLD).result()
    copying = near.stall("write")
    load = connector.load(["a"])
    assert near.waiting.wait(30)
    connector.save(NEW).result()
    removing = near.stall("delete")
    copying.set()
    assert near.waiting.wait(30)
    assert near.records != far.records
    assert holds(connector, NEW)
    removing.set()
    load.result()


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_a_late_write_does_not_stay_over_another_connectors_value(connect, end, overwrite):
    connector, other = connect("far", tier_timeout=1 if end == "timeout" else 30), connect("far")
    gate = far.stall("write")
    save = connector.save(OLD, overwrite=overwrite)
    assert far.waiting.wait(30)
    if end == "cancel":
        save.abandon()
        eventually(lambda: save.values_free)
        # The change that waits behind it is withdrawn too, so it mends nothing.
        assert connector.save(OLD).cancel() and save.cancel()
    else:
        assert save.result() == {"a": False}
    other.save(NEW).result()
    gate.set()
    eventually(lambda: not far.records)
    other.save(NEW).result()
    eventually(lambda: holds(connector, NEW))


@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_a_late_copy_to_a_faster_tier_does_not_stay_either(connect, end):
    connector, other = connect(), connect()
    connect("far").save(OLD).result()
    gate = near.stall("write")
    with short_timeout(connector, "near") if end == "timeout" else contextlib.nullcontext():
        load = connector.load(["a"])
        assert near.waiting.wait(30)
        assert load.result() if end == "timeout" else load.cancel()
    other.save(NEW).result()
    gate.set()
    eventually(lambda: not near.records)
    assert holds(other, NEW)


@pytest.mark.parametrize("first", ["near", "memory"])
def test_a_full_tier_does_not_keep_the_older_value_for_other_connectors(connect, first):
    connector = connect((first, "far"))
    connector.save(OLD).result()
    far.full = True
    assert connector.save(NEW).result() == {"a": True}
    assert connect("far").load(["a"]).result() == {}


def test_an_optional_tier_that_hangs_as_it_opens_does_not_hold_up_the_start(connect):
    gate = far.stall("open")
    connector = connect(("near", {"plugin": "far", "optional": True}), tier_timeout=0.5)
    assert tier(connector, "far")["failures"] == 1
    gate.set()
    eventually(lambda: connector.save(OLD).result() and far.records)
    connector.close()
    assert far.closed


def test_an_optional_tier_that_opens_after_its_connector_has_closed_is_closed(connect):
    gate = far.stall("open")
    connect([{"plugin": "far", "optional": True}], tier_timeout=0.1).close()
    gate.set()
    eventually(lambda: far.closed)
    eventually(lambda: not any("open-far" in one.name for one in threading.enumerate()))


@pytest.mark.parametrize("storage", [("far",), ("memory", "far")])
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("change", ["save", "delete"])
def test_a_later_change_does_not_overtake_a_save(connect, monkeypatch, storage, overwrite, change):
    connector, computed = connect(storage), threading.Event()
    with monkeypatch.context() as patch:
        fence = types.SimpleNamespace(query=computed.is_set)
        patch.setattr(connector._stager, "fences_on", lambda _: [fence])
        earlier = connector.save(OLD, overwrite=overwrite)
    later = connector.save(NEW) if change == "save" else connector._store.delete(["a"])
    assert connector.save({"another key": NEW["a"]}).result()
    computed.set()
    assert earlier.result() == {"a": True} and later.exception() is None
    assert holds(connector, NEW) if change == "save" else connector.load(["a"]).result() == {}


def test_a_save_without_overwrite_waits_for_a_change_but_not_for_its_like(connect):
    connector = connect("far")
    gate = far.stall("contains")
    stalled = connector.save(OLD, overwrite=False)
    assert far.waiting.wait(30)
    assert connector.save(OLD, overwrite=False).result() and not stalled.done()
    deleted, saved = connector._store.delete(["a"]), connector.save(NEW, overwrite=False)
    gate.set()
    assert deleted.result() is None and saved.result() == {"a": True}
    assert holds(connector, NEW)


@pytest.mark.parametrize("method", ["write", "contains"])
def test_a_short_timeout_restarts_a_tier_for_a_stuck_read_only(connect, monkeypatch, method):
    monkeypatch.setattr("xferkit.store.tier._LEAST_PATIENCE_WITH_CHANGES", 1e6)
    connector, restarts = connect("far"), []
    (stuck,) = connector._store._tiers.all
    stuck.timeout, stuck.backend.abort = 0.05, lambda: restarts.append(method)
    stuck._settings = attrs.evolve(stuck._settings, timeout=0.05)
    gate = far.stall(method)
    (connector.save(OLD) if method == "write" else connector.locate(["a"])).result()
    loop, later = connector._store._tiers.loop, []
    loop.post(lambda: later.append(loop.until(lambda: False, 0.1)))
    eventually(lambda: later and later[0].done)
    gate.set()
    assert restarts == ([] if method == "write" else [method])
