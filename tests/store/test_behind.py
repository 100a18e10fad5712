"""The queues that fill slower tiers from `memory`."""

import itertools
import subprocess
import sys
import threading
import time

import pytest
import torch

from tests.store.tiers import far, holds, name_of, tier
from tests.support import eventually, pattern

TIERS = ("memory", "far")
SMALL, OTHER = pattern([100], seed=1), pattern([100], seed=2)
BLOCK = pattern([252 << 10], torch.uint8)  # Its record has 256 KiB.


def add(connector, keys, value=SMALL):
    saved = connector.save(dict.fromkeys(keys, value), overwrite=False, write_behind=True)
    assert all(saved.result(30).values())


def drain(connector):
    eventually(lambda: not tier(connector, "far")["queued_writes"])


def stored(keys):
    return [name_of(key, 0) in far.records for key in keys]


@pytest.fixture
def writes(monkeypatch):
    """`far`'s writes wait for this to be set, and note their names in `batches`."""
    gate, write = threading.Event(), far.write
    gate.batches = []

    def gated(names, slots):
        gate.batches.append(names)
        assert gate.wait(60)
        return write(names, slots)

    monkeypatch.setattr(far, "write", gated)
    yield gate
    gate.set()


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_backlog_keeps_no_save_alive_and_its_saves_are_merged(connect, writes, overwrite):
    connector, keys = connect(TIERS), [str(number) for number in range(400)]
    for key in keys:
        saved = connector.save({key: SMALL}, overwrite=overwrite, write_behind=True)
        assert saved.result(30) == {key: True}
    eventually(lambda: not connector._store._jobs)
    assert tier(connector, "far")["queued_writes"] == 400
    writes.set()
    drain(connector)
    assert len(writes.batches) < 30 and holds(connect("far"), dict.fromkeys(keys, SMALL))


def test_saves_that_wait_are_merged_too(connect, writes):
    connector = connect(TIERS)
    saves = [connector.save({str(number): SMALL}, overwrite=False) for number in range(400)]
    eventually(lambda: tier(connector, "far")["queued_writes"] == 400)
    assert not any(save.done() for save in saves)
    writes.set()
    assert all(save.result() for save in saves)
    assert len(writes.batches) < 30 and len(far.records) == 400


def test_an_addition_does_not_wait_for_the_write_behind_of_a_change(connect, writes):
    connector = connect(TIERS)
    change = connector.save({"head": SMALL})
    add(connector, ["head", "tail"], OTHER)
    assert not change.done()
    writes.set()
    drain(connector)
    assert holds(connect("far"), {"head": SMALL, "tail": OTHER})


def test_a_change_that_does_not_wait_hides_the_older_value(connect, writes):
    connector = connect(TIERS)
    writes.set()
    connector.save({"a": SMALL}).result()
    writes.clear()
    connector.save({"a": OTHER}, write_behind=True).result(30)
    eventually(lambda: len(writes.batches) == 2)
    connect("memory").delete(["a"])
    assert connector.load(["a"]).result() == {}
    writes.set()
    eventually(lambda: not far.records)


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("change", ["delete", "pass the hub by"])
def test_a_queued_record_does_not_undo_a_later_change(connect, change, begun):
    connector, large = connect(TIERS, hub="6MiB"), {"a": pattern([7 << 20], torch.uint8)}
    gate = far.stall("write" if begun else "contains")
    add(connector, ["a"])
    assert far.waiting.wait(30)
    changed = connector._store.delete(["a"]) if change == "delete" else connector.save(large)
    if not begun:
        changed.result(30)
    gate.set()
    changed.result(30)
    drain(connector)
    assert not far.records if change == "delete" else holds(connect("far"), large)


def test_what_the_tier_has_or_is_getting_is_not_written_again(connect, writes):
    connector, values = connect(TIERS), {"a": SMALL, "long": pattern([9 << 20], torch.uint8)}
    for _ in range(3):
        connector.save(values, overwrite=False, write_behind=True).result(30)
    writes.set()
    drain(connector)
    connect("memory").delete(values)
    connector.save(values, overwrite=False).result()
    assert sum(map(len, writes.batches)) == len(far.records) == 4


def test_an_overloaded_tier_gets_whole_prefixes_and_the_rest_is_counted(connect, monkeypatch):
    """The tier may write one record for every three that are saved."""
    connector, allowed, write = connect(TIERS, tier_timeout=60), threading.Semaphore(0), far.write

    def rationed(names, slots):
        assert all(allowed.acquire(timeout=60) for _ in names)
        return write(names, slots)

    monkeypatch.setattr(far, "write", rationed)
    prefixes = [[f"{number}/{block}" for block in range(12)] for number in range(120)]
    for keys, at in itertools.product(prefixes, range(0, 12, 3)):
        add(connector, keys[at : at + 3], BLOCK)
        allowed.release()
        if not at and allowed._value > 16:  # The queue is about to write.
            eventually(lambda: allowed._value < 16 or not tier(connector, "far")["queued_writes"])
    allowed.release(10_000)
    drain(connector)
    useful = sum(len(list(itertools.takewhile(bool, stored(keys)))) for keys in prefixes)
    assert useful >= 0.9 * len(far.records) > 300
    assert connector.stats()["skipped_writes"] == 1440 - len(far.records) > 300


def test_the_first_records_outlast_a_flood_and_a_skipped_head_is_written_when_used(connect, writes):
    connector = connect(TIERS, tier_timeout=60)
    first, flood = [f"first {n}" for n in range(40)], [f"flood {n}" for n in range(600)]
    for key in first + flood:
        add(connector, [key], BLOCK)
    writes.set()
    drain(connector)
    assert all(stored(first)) and not any(stored(flood[100:]))
    kept = list(itertools.compress(flood[100:], connector.contains(flood[100:])))[:5]
    assert len(connector.load(kept).result()) == 5
    eventually(lambda: all(stored(kept)))


def test_a_queued_record_is_not_lost_by_becoming_spare(connect, writes):
    connector, keys = connect(TIERS), [str(number) for number in range(50)]
    neighbour = connect("memory")
    add(connector, keys, BLOCK)
    connector.mark_spare(dict.fromkeys(keys, BLOCK.nbytes)).result()
    add(neighbour, (f"flood {number}" for number in range(400)), BLOCK)
    writes.set()
    drain(connector)
    assert all(stored(keys))


def test_a_value_that_lost_a_part_is_not_found(connect, monkeypatch):
    connector, write = connect(TIERS, hub="512MiB"), far.write
    connector._store._tiers.queues[0]._write_share = 1

    def lossy(names, slots):
        write(names, slots)
        del far.records[name_of("a", 1)]
        return [OSError("full") if name == name_of("a", 1) else None for name in names]

    monkeypatch.setattr(far, "write", lossy)
    connector.save({"a": pattern([9 << 20], torch.uint8)}, overwrite=False).result()
    assert connect("far").contains(["a"]) == [False]


def test_a_slow_but_steady_tier_gets_writes_that_end_in_time(connect, monkeypatch):
    connector, link, write = (
        connect(TIERS, hub="256MiB", tier_timeout=2),
        threading.Lock(),
        far.write,
    )

    def slow(names, slots):
        with link:  # Four of the largest writes would take 3 s.
            time.sleep(0.025 * len(names))
        return write(names, slots)

    monkeypatch.setattr(far, "write", slow)
    add(connector, map(str, range(160)), BLOCK)
    drain(connector)
    assert len(far.records) == 160 and not far.calls["delete"]


def test_an_overdue_write_of_what_the_hub_still_has_stays(connect):
    connector, gate = connect(TIERS, tier_timeout=0.3), far.stall("write")
    add(connector, ["kept", "deleted"])
    eventually(lambda: tier(connector, "far")["failures"])
    connect("memory").delete(["deleted"])
    gate.set()
    drain(connector)
    eventually(lambda: stored(["kept", "deleted"]) == [True, False])


@pytest.mark.parametrize("during", ["contains", "write"])
def test_a_backlog_outlasts_a_blip(connect, during):
    connector, gate = connect(TIERS), far.stall(during)
    keys = [str(number) for number in range(300)]
    add(connector, keys[:1])
    assert far.waiting.wait(30)
    far.down = True
    assert all(
        connector.save(dict.fromkeys(keys[1:], SMALL), overwrite=False, write_behind=True).result()
    )
    gate.set()
    eventually(lambda: tier(connector, "far")["failures"] > 1)
    assert connector.save({"awaited": SMALL}, overwrite=False).result(30) == {"awaited": True}
    far.down = False
    drain(connector)
    assert all(stored([*keys, "awaited"])) and not connector.stats()["skipped_writes"]


def test_a_tier_that_stays_down_gives_the_hub_back_and_its_loss_is_counted(connect):
    connector, far.down = connect(TIERS, timeout=0.5), True
    add(connector, map(str, range(10)))
    drain(connector)
    assert connector.stats()["skipped_writes"] == 10
    connect("memory").delete(map(str, range(10)))
    eventually(lambda: not tier(connector, "memory")["used_bytes"])


@pytest.mark.parametrize("storage", [TIERS, ("far",)])
def test_closing_does_not_wait_for_a_backlog_that_keeps_moving(connect, monkeypatch, storage):
    connector, write = connect(storage, timeout=1, pool_size="8MiB", hub="128MiB"), far.write
    link = threading.Lock()

    def slow(names, slots):
        with link:
            time.sleep(0.02 * len(names))
        return write(names, slots)

    monkeypatch.setattr(far, "write", slow)
    saves = [
        connector.save({str(n): BLOCK}, overwrite=False, write_behind=True) for n in range(400)
    ]
    eventually(lambda: storage != TIERS or all(save.done() for save in saves))
    connector.close()
    assert 0 < len(far.records) < 400
    if storage == TIERS:
        assert connector._metrics.snapshot()["skipped_writes"] >= 400 - len(far.records)


@pytest.mark.parametrize("ending", ["connector.close()", ""])
def test_a_clean_exit_finishes_the_write_behind(connect, tmp_path, shm_path, ending):
    program = f"""
import sys, torch, xferkit
memory, file = dict(directory=sys.argv[1], capacity="64MiB"), dict(path=sys.argv[2])
connector = xferkit.Connector(storage=["memory", "file"], memory=memory, file=file)
for number in range(100):
    connector.save({{str(number): torch.ones(8)}}, overwrite=False, write_behind=True).result()
{ending}
"""
    subprocess.run([sys.executable, "-c", program, shm_path, tmp_path / "kv"], check=True)
    below = connect("file", file={"path": tmp_path / "kv"}, helpers=False)
    assert holds(below, dict.fromkeys(map(str, range(100)), torch.ones(8)))
