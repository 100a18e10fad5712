"""Spare and retained records, as a connector's user sees them."""

import math
import random
import time

import pytest
import torch

import xferkit
from xferkit_plugins.memory.tables import BUSY, Tables

VALUE = torch.arange(15 * 1024, dtype=torch.int32)  # With its header, a record takes 64 KiB.
RECORD = 64 << 10
FIT = 62


@pytest.fixture
def connect(tmp_path):
    opened = []

    def connect(**settings):
        memory = {"directory": str(tmp_path), "capacity": "4MiB"}
        settings = {"storage": "memory", "memory": memory, "pool_size": "8MiB", **settings}
        opened.append(xferkit.Connector(**settings))
        return opened[-1]

    yield connect
    for connector in opened:
        connector.close()


def save(connector, prefix, count):
    """One by one, the head last."""
    keys = [f"{prefix}{number}" for number in range(count)]
    for key in reversed(keys):
        assert connector.save({key: VALUE}).result() == {key: True}
    return dict.fromkeys(keys, VALUE.nbytes)


def retained_bytes(connector):
    return connector.stats()["plugins"]["memory"]["retained_bytes"]


def tables_of(connector) -> Tables:
    return connector._store._tiers.hub.tier.backend.storage._tables


def test_spare_records_go_first_the_latest_marked_and_the_tail_ahead(connect):
    marker, other = connect(), connect()
    old, early, late = save(marker, "old", FIT - 20), save(marker, "a", 10), save(marker, "b", 10)
    marker.mark_spare(early).result()
    marker.mark_spare({"absent": 5, **late}).result()
    save(other, "new", 14)
    assert all(other.contains(old))
    assert other.contains(early) == [True] * 6 + [False] * 4
    assert not any(other.contains(late))
    assert torch.equal(other.load(["a0"]).result()["a0"], VALUE)


@pytest.mark.parametrize("use", ["load", "save", "save_if_absent", "touch", "close"])
def test_a_use_by_anyone_or_closing_ends_the_mark(connect, use):
    marker, other = connect(), connect()
    spare, old = save(marker, "spare", 4), save(marker, "old", FIT - 4)
    marker.mark_spare(spare).result()
    values = dict.fromkeys(spare, VALUE)
    {
        "load": lambda: other.load(spare).result(),
        "save": lambda: other.save(values).result(),
        "save_if_absent": lambda: other.save(values, overwrite=False).result(),
        "touch": lambda: other.touch(spare).result(),
        "close": marker.close,
    }[use]()
    save(other, "new", FIT - 4)
    assert all(other.contains(spare))
    assert not any(other.contains(old))
    save(other, "more", 2)
    assert other.contains(spare) == [True, True, False, False]


def test_marks_outlast_the_logs_compaction(connect):
    connector = connect()
    old, spare = save(connector, "old", FIT - 4), save(connector, "spare", 4)
    connector.mark_spare(spare).result()
    save(connector, "new", 1)
    for _ in range(100):
        connector.touch(old).result()
    connector.touch({"new0": VALUE.nbytes}).result()
    connector.mark_spare({"old0": VALUE.nbytes}).result()
    for _ in range(30):
        connector.touch(dict(list(old.items())[1:])).result()
    save(connector, "more", 2)
    assert connector.contains([*spare, "old0"]) == [True, True, False, False, False]


def test_retained_records_stay_until_released_and_are_never_spare(connect):
    first, other = connect(), connect()
    kept = save(first, "kept", 8)
    first.retain(kept, 600).result()
    first.close()
    other.mark_spare(kept).result()
    other.save({"kept3": VALUE + 1}).result()
    tables_of(other).state[BUSY] = 1  # As if a process had died in the middle of a change.
    save(other, "flood", 3 * FIT)
    assert all(other.contains(kept))
    assert torch.equal(other.load(["kept3"]).result()["kept3"], VALUE + 1)
    assert retained_bytes(other) == 8 * RECORD
    other.delete(["kept7"])
    assert retained_bytes(other) == 7 * RECORD
    other.retain(kept, 0).result()
    assert retained_bytes(other) == 0
    save(other, "more", FIT)
    assert not any(other.contains(kept))


def test_retention_runs_out(connect):
    connector = connect()
    brief = save(connector, "brief", 4)
    connector.retain(brief, 0.05).result()
    time.sleep(0.15)
    save(connector, "flood", FIT)
    assert not any(connector.contains(brief))
    assert retained_bytes(connector) == 0


def test_ttl_removes_retained_records(connect):
    connector = connect(ttl=1)
    kept = save(connector, "kept", 2)
    connector.retain(kept, 600).result()
    time.sleep(1.1)
    assert not connector.load(kept).result()


def test_at_the_bound_earlier_calls_give_way_and_heads_stay(connect):
    greedy, other = connect(), connect()
    many, few = save(greedy, "many", 30), save(other, "few", 5)
    greedy.retain(many, 600).result()
    assert retained_bytes(other) == 15 * RECORD
    other.retain(few, 60).result()
    save(other, "flood", 2 * FIT)
    assert all(other.contains(few))
    assert other.contains(many) == [True] * 10 + [False] * 20


def test_a_tier_that_is_all_retained_refuses_saves_and_recovers(connect):
    connector = connect(retain_share=1)
    kept = save(connector, "kept", FIT)
    connector.retain(kept, 600).result()
    assert connector.save({"late": VALUE}).result() == {"late": False}
    assert all(connector.contains(kept))
    connector.retain(kept, 0).result()
    assert connector.save({"late": VALUE}).result() == {"late": True}


def test_random_calls_keep_the_bound_and_every_byte(connect):
    rng, connectors = random.Random(0), [connect(), connect()]
    values = {
        f"k{number}": torch.full((rng.choice([0, 1, 9000, 40000]),), number, dtype=torch.int32)
        for number in range(150)
    }
    for _ in range(600):
        connector, keys = rng.choice(connectors), rng.sample(list(values), 6)
        sizes = {key: values[key].nbytes for key in keys}
        match rng.randrange(7):
            case 0:
                connector.mark_spare(sizes).result()
            case 1:
                connector.retain(sizes, rng.choice([0, 0.01, 600, 600])).result()
            case 2:
                connector.delete(keys[:1])
            case 3:
                for key, value in connector.load(keys).result().items():
                    assert torch.equal(value, values[key])
            case _:
                assert all(connector.save({key: values[key] for key in keys}).result().values())
        assert retained_bytes(connector) <= 1 << 20
    assert retained_bytes(connector)
    connector.retain({key: value.nbytes for key, value in values.items()}, 0).result()
    assert retained_bytes(connector) == 0


def test_pressure_tells_a_full_tier_and_its_users(connect):
    first, second, onlooker = connect(), connect(), connect()
    assert onlooker.pressure() == (False, 0)
    save(first, "a", FIT // 2)
    second.load(["a0"]).result()
    onlooker.contains(["a0"])
    assert first.pressure() == onlooker.pressure() == xferkit.Pressure(is_full=False, users=2)
    save(first, "b", FIT // 2)
    second.close()
    time.sleep(0.25)
    assert first.pressure() == onlooker.pressure() == (True, 1)


def test_other_tiers_take_the_calls_and_lose_nothing(tmp_path):
    with xferkit.Connector(storage="file", file={"path": str(tmp_path / "kv")}) as connector:
        keys = save(connector, "a", 2)
        connector.mark_spare(keys).result()
        connector.retain(keys, 5).result()
        assert all(connector.contains(keys))
        assert connector.pressure() == (False, 0)


def test_bad_arguments_are_refused(connect):
    connector = connect()
    for seconds in (-1, math.nan, math.inf, 86401, 10**400, True, "5", None):
        with pytest.raises(xferkit.InputError, match="from 0 to 86400 seconds"):
            connector.retain({"a": 1}, seconds)
    with pytest.raises(xferkit.InputError, match="mark_spare takes a dict"):
        connector.mark_spare(["a"])
    for share in (-0.1, 1.5, math.nan, "much"):
        with pytest.raises(xferkit.ConfigError, match="retain_share"):
            connect(retain_share=share)
