"""The directory format among several writers and hosts, with no plugin on top."""

import contextlib
import errno
import fcntl
import os
import random
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

import xferkit
from tests.store.directory.records import SIZE, count, fill, named, put
from xferkit.store.directory import layout, ledger, local, room, survey

LONG_AGO = (0, 0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def join(root, monkeypatch):
    """Opens the store as a process of some host. Hosts see each other's ledgers at once."""
    monkeypatch.setattr(ledger, "_OTHERS_TTL", 0)
    monkeypatch.setattr(ledger, "_TTL_PER_LEDGER", 0)
    opened = []

    def join(records, host=0, *, remote=False):
        monkeypatch.setattr(local, "_host_id", lambda: f"{host:032x}")
        spread = (lambda action, items: [*map(action, items)]) if remote else None
        opened.append(xferkit.RecordDirectory(root, records * SIZE, spread=spread))
        return opened[-1]

    yield join
    for store in opened:
        store.close()


@contextlib.contextmanager
def calls_to(monkeypatch, name):
    calls, real = [], getattr(os, name)
    with monkeypatch.context() as patch:
        patch.setattr(os, name, lambda path, **more: calls.append(path) or real(path, **more))
        yield calls


def die(store):
    """Leaves what a kill would leave."""
    store._drafts._unlock()


def ledger_of(root, host):
    return root / "ledgers" / f"{host:032x}.ledger"


@pytest.mark.parametrize("remote", [False, True])
def test_hosts_share_one_capacity(join, root, remote):
    hosts = [join(20, host, remote=remote) for host in range(3)]
    for number in range(50):
        put(hosts[number % 3], [number])
    assert hosts[0].contains(named(range(50))) == [False] * 30 + [True] * 20


def test_a_host_among_others_evicts_only_its_share_of_an_excess(join, root):
    put(join(100, 1, remote=True), range(100))
    store = join(50, 2, remote=True)
    put(store, [100])
    assert count(root) == 99
    for number in range(101, 160):
        put(store, [number])
    assert count(root) == 50


def test_a_lowered_capacity_holds_from_the_first_write(join, root, monkeypatch):
    monkeypatch.setattr(room, "TURN", 4)
    put(join(100), range(100))
    store = join(10)
    put(store, [100])
    assert store.contains(named(range(101))) == [False] * 91 + [True] * 10
    assert sorted(store.take_evicted()) == sorted(named(range(91)))


def test_a_ledger_that_is_read_in_mid_write_counts_as_before(join, root):
    first, second = join(10, 1), join(10, 2)
    put(first, range(10))
    put(second, [10])
    ledger_of(root, 1).write_text('{"stored": 1')
    put(second, range(11, 15))
    assert count(root) == 10


def test_a_writer_that_died_while_publishing_cannot_break_the_capacity(join, root):
    dead, store = join(16), join(16)
    put(store, range(14))
    dead._room.claim("batch", 2 * SIZE, dead._capacity)
    fill([(0, published := dead._drafts.new(["00"])[0]), (1, dead._drafts.new(["00"])[0])])
    dead._publish(published, *named([99]))
    die(dead)
    for number in range(14, 20):
        put(store, [number])
        assert count(root) <= 16
    assert count(root) == 16 and not list(root.glob("drafts/*/*"))


def test_writes_go_on_while_another_process_lists_the_store(join, root, monkeypatch):
    lister, other = join(16), join(1000)
    put(lister, range(16))
    real = survey.Survey.step

    def interrupted(*arguments):
        found = real(*arguments)
        put(other, range(16, 20))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(survey.Survey, "step", interrupted)
        put(lister, [20])
    assert lister.contains(named(range(21))) == [False] * 5 + [True] * 16


def test_a_large_store_is_listed_a_sample_at_a_time(join, root, monkeypatch):
    store = join(400)
    put(store, range(400))
    monkeypatch.setattr(survey, "_SAMPLE", 64)
    with calls_to(monkeypatch, "lstat") as calls:
        put(store, [400])
    assert len(calls) < 80
    kept = store.contains(named(range(401)))
    assert sum(kept) == 400 and all(kept[200:])


@pytest.mark.parametrize("lost", ["ledger", "records", "ledgers", "drafts", "."])
def test_a_store_in_use_survives_the_removal_of_any_part(join, root, lost):
    store = join(8)
    put(store, range(8))
    if lost == "ledger":
        ledger_of(root, 0).write_bytes(b"\0" * 4096)
    else:
        shutil.rmtree(root / lost)
    assert store.delete(named([0])) == [None]
    for number in range(8, 20):
        put(store, [number])
        assert count(root) <= 8
    assert count(root) == 8 and layout.check_format(root)
    assert root.stat().st_mode & 0o077 == 0


def test_a_store_is_not_made_anew_beneath_a_mount_that_has_gone(join, root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: path == root.parent)
        store = join(8)
    shutil.rmtree(root)
    with pytest.raises(OSError, match="no longer mounted"):
        put(store, [0])
    with pytest.raises(OSError, match="no longer mounted"):
        store.contains(["0" * 64])
    with pytest.raises(OSError, match="no longer mounted"):
        store.read(["0" * 64], lambda files: [None])
    assert not root.exists()


def test_a_closed_store_is_not_made_anew(join, root):
    store = join(8)
    store.close()
    with pytest.raises(xferkit.TransferError, match="closed"):
        put(store, [0])
    assert not list(root.glob("drafts/*"))


def test_a_store_on_a_full_disk_opens_and_is_written_once_there_is_room(join, monkeypatch):
    put(join(8), [0])

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", full)
        patch.setattr(os, "pwrite", full)
        store = join(8, host=1)
        assert store.contains(named([0])) == [True]
        assert [error.errno for error in store.write(named([1]), [SIZE], fill)] == [errno.ENOSPC]
    put(store, [1])


def test_the_ledger_and_drafts_of_an_earlier_boot_are_cleared_up_in_time(join, root):
    before = join(10, host=1)
    put(before, range(10))
    fill([(0, draft := before._drafts.new(["00"])[0])])
    die(before)
    running = join(10, host=2)
    running._ledger._good_until = time.monotonic() + 600
    assert os.path.exists(draft)
    os.utime(draft, LONG_AGO)
    os.utime(ledger_of(root, 1), LONG_AGO)
    join(10, host=2)
    assert not os.path.exists(os.path.dirname(draft)) and not ledger_of(root, 1).exists()
    # Its view of the other ledgers is old, and must not count the inherited bytes twice.
    with running._ledger.transaction() as account:
        assert running._ledger.used(account) == 10 * SIZE


def test_a_host_that_was_taken_for_gone_writes_again(join, root):
    idle = join(10, host=1, remote=True)
    put(idle, range(10))
    os.utime(*(root / "ledgers").iterdir(), LONG_AGO)
    join(10, host=2, remote=True)
    put(idle, range(10, 13))
    assert count(root) == 10


def test_a_write_waits_for_room_that_another_has_claimed(join, monkeypatch):
    first, second = join(1), join(1)
    first._room.claim("batch", SIZE, first._capacity)
    with monkeypatch.context() as patch:
        patch.setattr(room, "_ROOM_WAIT", 0.01)
        (error,) = second.write(named([0]), [SIZE], fill)
        assert "writes in flight" in str(error)
    monkeypatch.setattr(room, "_ROOM_WAIT", 60)
    killer = threading.Timer(0.02, die, [first])
    killer.start()
    put(second, [0])
    killer.join()


@contextlib.contextmanager
def frozen_writer(root):
    with open(ledger_of(root, 0)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def test_a_ledger_that_stays_locked_fails_those_records_and_names_the_cause(join, monkeypatch):
    frozen, store = join(8), join(8)
    put(store, [0])
    monkeypatch.setattr(local, "_LOCK_TIMEOUT", 0.01)
    with frozen._ledger.transaction():
        for blocked in (store, frozen, join(8)):
            errors = blocked.write(named([1, 2]), [SIZE] * 2, fill) + blocked.delete(named([0]))
            assert [type(error) for error in errors] == [xferkit.DeadlineExceeded] * 3
            assert all("frozen" in str(error) for error in errors)
            assert blocked.contains(named([0, 1])) == [True, False]
    put(blocked, [1])


def test_only_the_first_write_waits_long_for_a_frozen_writer(join, root, monkeypatch):
    store = join(8)
    monkeypatch.setattr(local, "_LOCK_TIMEOUT", 0.01)
    with frozen_writer(root):
        assert all(store.write(named([0]), [SIZE], fill))
        monkeypatch.setattr(local, "_LOCK_TIMEOUT", 1e6)
        assert all(store.write(named([0]), [SIZE], fill))


def test_loads_go_on_beside_a_frozen_writer_and_never_ask_for_its_lock(root, monkeypatch):
    monkeypatch.setattr(local, "_host_id", lambda: f"{0:032x}")
    monkeypatch.setattr(local, "_LOCK_TIMEOUT", 0.01)
    with xferkit.Connector(file={"path": root}, tier_rest=600, helpers=False) as connector:
        connector.save({"a": torch.ones(4)}).result()
        with frozen_writer(root):
            assert connector.save({"b": torch.ones(4)}).result() == {"b": False}
            assert list(connector.load(["a", "b"]).result()) == ["a"]
    with contextlib.closing(xferkit.open_plugin("storage", "file", {"path": root})) as storage:
        names = [name for name, _ in layout.scan(root)]
        monkeypatch.delattr(fcntl, "flock")
        storage.touch(names)
        assert storage.contains(names) == [True]
        assert storage.read(names, [xferkit.Region.allocate(8192).slot(0, 8192)]) == [4112]
        monkeypatch.undo()


def test_a_far_lower_capacity_is_reached_by_a_bounded_part_in_each_write(join, root, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE", 128)
    monkeypatch.setattr(room, "TURN", 16)
    monkeypatch.setattr(room, "_CATCH_UP", 16)
    put(join(1000), range(1000))
    store, number = join(100), 1000
    while (before := count(root)) > 100:
        with calls_to(monkeypatch, "lstat") as calls:
            put(store, [number])
        assert before - 32 < count(root) < before and len(calls) < 400
        number += 1
    assert count(root) == 100 and all(store.contains(named(range(990, number))))


def test_the_order_in_a_large_store_is_exact_once_all_of_it_was_listed(join, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE", 64)
    store = join(400)
    for number in range(0, 600, 4):
        put(store, range(number, number + 4))
    assert store.contains(named(range(600))) == [False] * 200 + [True] * 400


def test_a_damaged_ledger_of_a_large_store_costs_a_sample(join, root, monkeypatch):
    store = join(1000)
    put(store, range(1000))
    monkeypatch.setattr(survey, "_SAMPLE", 400)
    monkeypatch.setattr(survey, "_random", random.Random(0))
    ledger_of(root, 0).write_bytes(b"damaged")
    with calls_to(monkeypatch, "lstat") as calls:
        put(join(2000), [1000])
    assert len(calls) < 450
    with store._ledger.transaction() as account:
        assert 1001 * SIZE <= account.stored < 1300 * SIZE


def test_of_two_writes_to_one_name_the_later_stays(join):
    store, (name,) = join(8), named([0])

    def numbered(drafts):
        return [Path(path).write_bytes(b"%d" % index) and None for index, path in drafts]

    assert store.write([name, name], [1, 1], numbered) == [None, None]
    assert Path(store.path(name)).read_bytes() == b"1"


def test_a_full_quota_evicts_the_oldest_records_and_says_so_once(join, root, caplog):
    def within_quota(drafts):
        free = max(20 - count(root), 0)
        return fill(drafts[:free]) + [OSError(errno.EDQUOT, "quota")] * len(drafts[free:])

    store = join(1000)
    for number in range(0, 60, 3):
        assert store.write(named(range(number, number + 3)), [SIZE] * 3, within_quota) == [None] * 3
    assert all(store.contains(named(range(48, 60)))) and count(root) <= 20
    assert len(store.take_evicted()) == 60 - count(root)
    assert caplog.text.count("Lower the capacity") == 1


def test_a_disk_that_stays_full_whatever_is_evicted_does_not_drain_the_store(join, root):
    def refuse(drafts):
        return [OSError(errno.ENOSPC, "full")] * len(drafts)

    store = join(1000)
    put(store, range(40))
    for number in range(40, 80):
        assert store.write(named([number]), [SIZE], refuse)[0].errno == errno.ENOSPC
    assert store.contains(named(range(40))) == [False] * 20 + [True] * 20


@pytest.mark.system
@pytest.mark.parametrize("rebooted", [False, True])
@pytest.mark.parametrize("limit", ["size=256k", "nr_inodes=64"])
def test_a_full_disk_evicts(join, root, limit, rebooted):
    def on_disk(drafts):
        return [layout.attempt(lambda d=draft: fill([d])[0]) for draft in drafts]

    root.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", limit, "tmpfs", root], check=True)
    try:
        store = join(1000)
        put(store, range(20))
        with contextlib.suppress(OSError):
            for number in range(1000):
                (root / f"someone else's {number}").write_bytes(b"x")
        assert number < 999
        if rebooted:
            store = join(1000, host=1)
        for number in range(20, 220, 2):
            assert store.write(named([number, number + 1]), [SIZE] * 2, on_disk) == [None] * 2
        assert all(store.contains(named(range(212, 220))))
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)


@pytest.mark.parametrize("away", ["a reboot", "a week"])
def test_opening_lists_no_record_and_the_first_write_only_a_sample(join, root, monkeypatch, away):
    put(join(1000, host=1), range(1000))
    if away == "a week":
        os.utime(ledger_of(root, 1), LONG_AGO)
    monkeypatch.setattr(survey, "_SAMPLE", 200)
    monkeypatch.setattr(survey, "_random", random.Random(0))
    with calls_to(monkeypatch, "lstat") as calls:
        store = join(1000, host=2)
        assert not [path for path in calls if str(path).endswith(".xfk")]
        put(store, [1000])
    assert len(calls) < 250 and count(root) == 1000


def test_a_file_system_whose_locks_fail_is_used_without_them(join, root, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    writers = [join(10), join(10)]
    for number in range(30):
        put(writers[number % 2], [number])
    assert writers[0].on_network
    assert writers[0].contains(named(range(30))) == [False] * 20 + [True] * 10


@pytest.mark.parametrize("factor", [0.5, 3])
def test_a_sample_corrects_a_network_ledger_that_has_drifted(join, root, monkeypatch, factor):
    put(released := join(1000, host=1), range(1000))
    with released._ledger.transaction() as account:
        account.stored = int(account.stored * factor)
    monkeypatch.setattr(survey, "_SAMPLE", 800)
    monkeypatch.setattr(survey, "_random", random.Random(0))
    store = join(1000, remote=True)
    for first in range(1000, 1200, 20):
        put(store, range(first, first + 20))
        assert 900 < count(root) < 1100


def test_the_ledgers_of_closed_network_writers_do_not_pile_up(join, root):
    for number in range(20):
        put(store := join(10, remote=True), [number])
        store.close()
    assert len(list((root / "ledgers").iterdir())) == 1 and count(root) == 10


def test_a_network_writers_drafts_go_an_hour_after_its_death(join, root):
    dead = join(4, remote=True)
    old, recent = dead._drafts.new(named([0, 1]))
    fill([(0, old), (1, recent)])
    os.utime(old, LONG_AGO)
    put(join(4, remote=True), range(8))
    assert not os.path.exists(old) and os.path.exists(recent) and count(root) == 4


@pytest.mark.parametrize("lost", ["records", "records/*", "ledgers", "ledgers/*", ""])
def test_a_network_store_in_use_survives_the_removal_of_any_part(join, root, lost):
    store = join(8, remote=True)
    put(store, range(8))
    for path in list(root.glob(lost)) if lost else [root]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with contextlib.suppress(FileNotFoundError):  # It trusts a folder to exist until one does not.
        put(store, [8])
    for number in range(9, 30):
        put(store, [number])
        assert count(root) <= 8
    assert count(root) == 8


def test_a_read_only_store_is_read_and_never_changed(join, root):
    with pytest.raises(xferkit.Unavailable, match="not a store"):
        xferkit.RecordDirectory(root, 1 << 30, read_only=True)
    assert not root.exists()
    put(writer := join(8), [0])
    writer.close()
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    with contextlib.closing(xferkit.RecordDirectory(root, 1 << 30, read_only=True)) as store:
        assert store.contains(named([0, 1])) == [True, False]
        store.touch(named([0]))
        for change in (lambda: put(store, [1]), lambda: store.delete(named([0]))):
            with pytest.raises(OSError, match="read-only"):
                change()
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize("remote", [False, True])
def test_a_directory_of_the_first_release_opens_whole_and_keeps_its_count(join, root, remote):
    for name in named(range(10)):
        (folder := root / "records" / name[:2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.xfk").write_bytes(bytes(SIZE))
    (root / "xferkit-store.json").write_text('{"format": 1}\n')
    (root / "ledgers").mkdir()
    account = '{"stored":1000,"churn":1000,"claims":{},"inherited":0,"doubtful":false}'
    ledger_of(root, 0).write_text(account.ljust(4096))
    store = join(12, remote=remote)
    put(store, [10, 11])
    assert all(store.contains(named(range(12))))
    put(store, [12])
    assert count(root) == 12


def test_opening_does_not_wait_for_a_frozen_writer(join, root, monkeypatch):
    put(join(8), [0])
    monkeypatch.setattr(local, "_LOCK_TIMEOUT", 1e6)
    with frozen_writer(root):
        store = join(8)
        assert store.contains(named([0])) == [True]
    put(store, [1])
    assert store.contains(named([0, 1])) == [True, True]


def test_a_write_that_outlasts_its_store_is_not_published(join, root):
    store = join(8, remote=True)

    def close_meanwhile(drafts):
        store.close()
        return fill(drafts)

    with pytest.raises(xferkit.TransferError, match="closed"):
        store.write(named([0]), [SIZE], close_meanwhile)
    assert count(root) == 0 and not list(root.rglob("*.draft"))
