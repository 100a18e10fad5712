"""The directory format among several writers and hosts, with no plugin on top."""

import errno
import hashlib
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import xferkit
from xferkit.store.directory import directory, ledger, survey

SIZE = 100
LONG_AGO = (0, 0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def join(root, monkeypatch):
    """Opens the store as a process of some host. Hosts see each other's ledgers at once."""
    monkeypatch.setattr(ledger, "_OTHER_HOSTS_TTL", 0)
    monkeypatch.setattr(ledger, "_TTL_PER_HOST", 0)
    opened = []

    def join(records, host=0, *, remote=False):
        monkeypatch.setattr(ledger, "_host_id", lambda: f"{host:032x}")
        spread = survey.in_turn if remote else None
        opened.append(xferkit.RecordDirectory(root, records * SIZE, spread=spread))
        return opened[-1]

    yield join
    for store in opened:
        store.close()


def named(numbers):
    return [hashlib.sha256(b"%d" % number).hexdigest() for number in numbers]


def fill(drafts):
    for _, path in drafts:
        Path(path).write_bytes(bytes(SIZE))
    return [None] * len(drafts)


def put(store, numbers):
    names = named(numbers)
    assert store.write(names, [SIZE] * len(names), fill) == [None] * len(names)
    store.touch(names[::-1])


def count(root):
    return len(list(survey.scan(root)))


def die(store):
    """Leaves what a kill would leave."""
    store._drafts._let_go()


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
    monkeypatch.setattr(directory, "_TURN", 4)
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
    dead._claim("batch", 2 * SIZE)
    fill([(0, published := dead._drafts.new()), (1, dead._drafts.new())])
    dead._publish(published, *named([99]))
    die(dead)
    for number in range(14, 20):
        put(store, [number])
        assert count(root) <= 16
    assert count(root) == 16 and not list(root.glob("drafts/*/*"))


def test_writes_go_on_while_another_process_lists_the_store(join, root, monkeypatch):
    lister, other = join(16), join(1000)
    put(lister, range(16))
    real = directory.survey

    def interrupted(*arguments):
        found = real(*arguments)
        put(other, range(16, 20))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(directory, "survey", interrupted)
        put(lister, [20])
    assert lister.contains(named(range(21))) == [False] * 5 + [True] * 16


def test_a_listing_that_takes_too_long_becomes_a_sample(join, root, monkeypatch):
    store = join(400)
    put(store, range(400))
    monkeypatch.setattr(survey, "_SAMPLE", 64)
    monkeypatch.setattr(directory, "_PATIENCE", 0)
    put(store, [400])
    assert len(store._candidates) < 16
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
    assert count(root) == 8 and directory.check_format(root)
    assert root.stat().st_mode & 0o077 == 0


def test_a_store_is_not_made_anew_beneath_a_mount_that_has_gone(join, root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: path == root.parent)
        store = join(8)
    shutil.rmtree(root)
    with pytest.raises(OSError, match="no longer mounted"):
        put(store, [0])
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
    fill([(0, draft := before._drafts.new())])
    die(before)
    running = join(10, host=2)
    running._ledger._good_until = time.monotonic() + 600
    assert os.path.exists(draft)
    os.utime(draft, LONG_AGO)
    os.utime(ledger_of(root, 1), LONG_AGO)
    join(10, host=2)
    assert not os.path.exists(os.path.dirname(draft)) and not ledger_of(root, 1).exists()
    # Its view of the other ledgers is old, and must not count the inherited bytes twice.
    with running._account() as account:
        assert running._used(account) == 10 * SIZE


def test_a_host_that_was_taken_for_gone_writes_again(join, root):
    idle = join(10, host=1, remote=True)
    put(idle, range(10))
    os.utime(ledger_of(root, 1), LONG_AGO)
    join(10, host=2, remote=True)
    put(idle, range(10, 13))
    assert count(root) == 10


def test_a_write_waits_for_room_that_another_has_claimed(join, monkeypatch):
    first, second = join(1), join(1)
    first._claim("batch", SIZE)
    with monkeypatch.context() as patch:
        patch.setattr(directory, "_ROOM_WAIT", 0.01)
        (error,) = second.write(named([0]), [SIZE], fill)
        assert "writes in flight" in str(error)
    monkeypatch.setattr(directory, "_ROOM_WAIT", 60)
    killer = threading.Timer(0.02, die, [first])
    killer.start()
    put(second, [0])
    killer.join()


def test_a_frozen_holder_of_the_lock_is_named_and_not_waited_for(join, monkeypatch):
    frozen, store = join(8), join(8)
    monkeypatch.setattr(ledger, "_LOCK_TIMEOUT", 0.01)
    with frozen._account():
        for blocked in (lambda: put(store, [0]), lambda: put(frozen, [0]), lambda: join(8)):
            with pytest.raises(xferkit.DeadlineExceeded, match="frozen"):
                blocked()
        assert store.contains(named([0])) == [False]
    put(store, [0])
