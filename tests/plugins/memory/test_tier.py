"""The `memory` tier: sharing, eviction, kills and set-up. None of it needs a GPU."""

import contextlib
import mmap
import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xferkit
from tests.plugins.memory.support import (
    KIB,
    connector_of,
    content,
    fill,
    held,
    name,
    process,
    put,
    tier_of,
)
from tests.support import eventually, pattern, poisoned, same
from xferkit.store import record
from xferkit_plugins.memory import extents, holes, index, limits, recency, tables

ROOM = 240  # Frames in a tier of 1 MiB, rounded down to a multiple of 16.


def save_and_stay(ready, options):
    assert connector_of(options).save({"k": pattern((100, 300))}).result() == {"k": True}
    ready(None)
    signal.pause()


def hold_everything(ready, options):
    tier = tier_of(options)
    assert all(tier.borrow([name(n) for n in range(8)])) and all(tier.claim([64 * KIB] * 7))
    ready(None)
    signal.pause()


def stop_halfway(ready, options, method):
    def halt(*_):
        ready(None)
        signal.pause()

    tier = tier_of(options)
    setattr(*method, halt)
    put(tier, 100)


def churn(ready, options, seed):
    tier, chance = tier_of(options), random.Random(seed)
    ready(None)
    while True:
        put(tier, chance.randrange(40), chance.randrange(1, 100 * KIB))
        held(tier, chance.sample(range(40), 3))


def test_a_record_outlives_the_process_that_saved_it(options):
    with process(save_and_stay, options):
        pass
    with connector_of({"directory": options["directory"]}) as connector:
        assert same(connector.load(["k"]).result()["k"], pattern((100, 300)))
    with connector_of(options | {"name": "other"}) as connector:
        assert connector.contains(["k"]) == [False]


def test_a_full_tier_drops_a_prefixs_tail_before_its_head(options):
    cache = xferkit.PagedCache([pattern((24, 30 * KIB))])
    first, second = ({f"{p}{i}": cache.blocks([i]) for i in range(10)} for p in "ab")
    with connector_of(options) as one, connector_of(options) as other:
        assert all(one.save(first).result().values())
        assert all(other.save(second).result().values())
        assert one.contains([*first, *second]) == [True] * 5 + [False] * 5 + [True] * 10
        assert len(one.load(first).result()) == 5
        other.save({"c": cache.blocks([20])}).result()
        assert one.contains(["a4", "b8", "b9"]) == [True, True, False]


def test_a_record_being_read_is_neither_evicted_nor_overwritten(open_tier):
    reader, writer = open_tier(), open_tier()
    assert put(writer, 0) and put(writer, 1)
    lent = reader.borrow([name(0), name(1), name(1)])
    reader.release(lent[2:])
    writer.delete([name(1)])
    assert all(put(writer, number) for number in range(2, 60))
    assert [bytes(slot.view) for slot in lent[:2]] == [content(n, 64 * KIB) for n in (0, 1)]
    assert held(writer, [0, 1, 2]) == [0]
    reader.release(lent[:2])
    assert all(put(writer, number) for number in range(60, 75))
    assert held(writer, range(75)) == list(range(60, 75))


def test_a_killed_process_leaves_no_pin(open_tier, options):
    tier = open_tier()
    assert all(put(tier, number) for number in range(8))
    with process(hold_everything, options):
        assert not put(tier, 8)
    assert put(tier, 9, ROOM * tables.FRAME)


@pytest.mark.parametrize(
    "method",
    [
        (index.Index, "_unlink"),
        (index.Index, "_link"),
        (recency.Recency, "_append"),
        (extents.Extents, "free"),
        (holes.Holes, "_add"),
        (holes.Holes, "take_whole"),
    ],
    ids=lambda method: method[1],
)
def test_a_process_killed_in_mid_change_leaves_no_lock_and_no_damage(open_tier, options, method):
    tier = open_tier()
    assert all(put(tier, number) for number in range(15))
    with process(stop_halfway, options, method):
        pass
    assert held(tier, range(1, 15)) == list(range(1, 15))
    assert all(put(tier, number) for number in range(15, 20))
    assert held(tier, range(20))[-14:] == list(range(6, 20))
    assert put(tier, 20, ROOM * tables.FRAME)


def test_a_stopped_holder_of_the_lock_costs_saves_and_no_load(options, monkeypatch):
    monkeypatch.setattr("xferkit_plugins.memory.storage._LOCK_TIMEOUT", 0.05)
    value = pattern((3000,))
    with xferkit.Connector(storage="memory", memory=options, tier_rest=0.01) as connector:
        connector.save({"k": value}).result()
        with process(stop_halfway, options, (index.Index, "_link")):
            assert connector.save({"other": value}).result() == {"other": False}
            assert connector.contains(["k", "other"]) == [True, False]
            assert same(connector.load(["k"]).result()["k"], value)
        eventually(lambda: connector.save({"other": value}).result()["other"])


def test_records_stay_exact_while_writers_are_killed(open_tier, options):
    tier, seen = open_tier(), set()
    with process(churn, options, 0) as survivor:
        for seed in range(1, 5):
            with process(churn, options, seed):
                tier.delete([name(seed)])
                seen.update(eventually(lambda s=seed: s in (got := held(tier, range(40))) and got))
        assert survivor.is_alive()
    assert len(seen) > 4
    assert put(tier, 99, ROOM * tables.FRAME)


STEP = st.tuples(
    st.sampled_from(["put", "put", "put", "touch", "delete", "rebuild"]),
    st.lists(st.integers(0, 24), min_size=1, max_size=6),
    st.sampled_from([1, 4096, 4097, 12_000]),
)


@settings(max_examples=60)
@given(steps=st.lists(STEP, min_size=15, max_size=40), alike=st.booleans())
def test_the_index_follows_a_model_of_least_recent_use(options, steps, alike):
    """In a tier this small, names share buckets and the log is often full."""
    with contextlib.closing(tier_of(options | {"capacity": "80KiB"})) as tier:
        tier.delete([name(number) for number in range(25)])
        model = {}  # Sizes, the oldest first.
        for action, numbers, size in steps:
            names, size = list(map(name, numbers)), 5000 if alike else size
            if action == "put":
                slots = tier.claim([size] * len(names))
                gone = tier.take_evicted()
                assert gone == list(map(name, model))[: len(gone)]
                model = {n: s for n, s in model.items() if name(n) not in gone}
                new = {n: slot for n, slot in zip(numbers, slots, strict=True) if slot}
                for number, slot in new.items():
                    fill(slot, number)
                    model.pop(number, None)
                    model[number] = size
                tier.publish(list(map(name, new)), list(new.values()))
                tier.release(list(filter(None, slots)))
            elif action == "touch":
                tier.touch(names)
                for number in filter(model.__contains__, numbers[::-1]):
                    model[number] = model.pop(number)
            elif action == "delete":
                tier.delete(names)
                model = {n: s for n, s in model.items() if n not in numbers}
            else:
                tier._tables.state[tables.BUSY] = 1
            assert held(tier, range(25)) == sorted(model)
            pages = sum(-(-size // tables.FRAME) for size in model.values())
            stats = tier.stats()
            assert (stats["records"], stats["used_bytes"]) == (len(model), pages * tables.FRAME)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("at", [3, 20, 30, 50, 3000, 9000])
def test_a_flipped_byte_is_a_counted_miss_and_its_neighbours_load(options, open_tier, device, at):
    values = {key: pattern((4000,), seed=ord(key), device=device) for key in "abc"}
    into = {key: poisoned((4000,), device=device) for key in values}
    with connector_of(options) as connector:
        connector.save(values).result()
        open_tier().borrow([record.name_of(b"b")])[0].view[at] ^= 1
        assert list(connector.load(into, into).result()) == ["a", "c"]
        assert (connector.stats()["corrupt"], connector.contains(["b"])) == (1, [False])
    values["b"] = poisoned((4000,))
    assert all(same(into[key], values[key]) for key in values)


def test_a_value_larger_than_the_tier_fails_alone(options):
    with connector_of(options) as connector:
        values = {"small": torch.ones(3), "large": torch.ones(300_000)}
        assert connector.save(values).result() == {"small": True, "large": False}
        assert list(connector.load(values).result()) == ["small"]


def test_a_tier_takes_its_capacity_to_the_page(open_tier):
    size = 11 * (1 << 20) // 10
    stats = open_tier(capacity="1.1MiB").stats()
    found = os.stat(stats["path"])
    assert abs(found.st_size - size) <= 1 and found.st_mode & 0o077 == 0
    assert size <= found.st_blocks * 512 < size + (2 << 20 if huge_tmpfs() else mmap.PAGESIZE)
    assert 0.97 * size < stats["capacity_bytes"] < size


def huge_tmpfs():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return "huge=" in Path("/proc/mounts").read_text() or (
        setting.exists() and "[force]" in setting.read_text()
    )


@pytest.mark.gpu
def test_asking_for_1_1_gib_pins_1_1_gib(shm_path):
    with connector_of({"directory": shm_path, "capacity": "1.1GiB"}) as connector:
        connector.save({"k": torch.ones(3, device="cuda")}).result()
        pinned = connector.stats()["plugins"]["uva"]["pinned_bytes"] - (8 << 20)
    assert 1.07 < pinned / 2**30 <= 1.1
    assert round(sum(f.stat().st_blocks for f in Path(shm_path).iterdir()) * 512 / 2**30, 3) == 1.1


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"capacity": "4TiB"}, xferkit.Unavailable, r"4096\.00 GiB.*Lower memory\.capacity"),
        ({"capacity": 100}, xferkit.ConfigError, "from 64KiB"),
        ({"name": "../x"}, xferkit.ConfigError, "memory.name must be"),
        ({"directory": "/proc/none"}, xferkit.Unavailable, "Set memory.directory"),
        ({"numa_node": 1000}, xferkit.ConfigError, "NUMA node 1000"),
    ],
)
def test_a_tier_that_cannot_be_made_says_why_and_blocks_no_other(open_tier, change, error, text):
    with pytest.raises(error, match=text):
        open_tier(**change)
    assert put(open_tier(), 0)


def test_another_capacity_or_layout_is_refused_and_changes_nothing(open_tier):
    tier = open_tier()
    put(tier, 0)
    with pytest.raises(xferkit.ConfigError, match=r"has 1048576 bytes.*capacity is 2097152"):
        open_tier(capacity="2MiB")
    with open(tier.stats()["path"], "r+b", buffering=0) as file:
        for at, text in ((8, "has layout 3"), (0, "not xferkit's")):
            os.pwrite(file.fileno(), b"\3", at)
            with pytest.raises(xferkit.ConfigError, match=text):
                open_tier()
    assert held(tier, [0]) == [0]


def test_the_65th_user_is_refused_until_one_leaves(open_tier):
    tiers = [open_tier() for _ in range(tables.MAX_BORROWERS + 1)]
    assert all(put(tier, 0) for tier in tiers[:-1])
    with pytest.raises(xferkit.TransferError, match="64 connectors"):
        put(tiers[-1], 1)
    tiers[0].close()
    assert put(tiers[-1], 1)


GROUPS = {
    "own group, version 2": (
        "0::/",
        {"memory.max": 1000, "memory.current": 700, "memory.stat": "shmem 9\ninactive_file 50"},
        350,
    ),
    "the pod's limit, version 2": (
        "0::/pod/box",
        {"pod/box/memory.max": "max", "pod/box/memory.current": 5, "pod/box/memory.stat": ""}
        | {"pod/memory.max": 1000, "pod/memory.current": 900, "pod/memory.stat": "anon 900"},
        100,
    ),
    "version 1, seen from inside": (
        "5:cpu:/x\n4:memory:/docker/abc\n0::/",
        {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 600}
        | {"memory/memory.stat": "active_file 1\ntotal_active_file 20"},
        420,
    ),
    "no limit": ("0::/", {}, sys.maxsize),
}


@pytest.mark.parametrize(("groups", "files", "left"), GROUPS.values(), ids=GROUPS)
def test_what_a_containers_limit_leaves_comes_from_its_control_groups(
    tmp_path, groups, files, left
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for path, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert limits.container_available(tmp_path) == left


def test_a_tier_past_the_containers_limit_is_refused_and_one_that_exists_opens(
    open_tier, monkeypatch
):
    open_tier()
    monkeypatch.setattr(limits, "container_available", lambda: 500 * KIB)
    with pytest.raises(xferkit.Unavailable, match=r"container's memory limit.*Lower memory\.cap"):
        open_tier(name="other")
    assert put(open_tier(), 0)
