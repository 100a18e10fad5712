"""Who can use a store: its maker, the root directory's group, and nobody else."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
import torch

import xferkit
from tests.store.directory.records import SIZE, count, named
from xferkit.store.directory import filesystem, layout

ALICE, BOB, STRANGER, TEAM = 61001, 61002, 61003, 61000
as_others = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture(params=["local", "network"])
def root(request, monkeypatch):
    """A directory that exists already, in a place that every user can reach."""
    if request.param == "network":
        monkeypatch.setattr(filesystem, "is_local", lambda path: False)
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
    os.umask(before)


@contextlib.contextmanager
def user(uid, *groups):
    with contextlib.ExitStack() as stack:
        stack.callback(os.setgroups, os.getgroups())
        os.setgroups(groups)
        stack.callback(os.setegid, os.getegid())
        os.setegid(uid)
        stack.callback(os.seteuid, 0)
        os.seteuid(uid)
        yield


def opened(root, records=1000, **more):
    def in_turn(action, items):
        return [*map(action, items)]

    spread = None if filesystem.is_local(root) else in_turn
    return contextlib.closing(xferkit.RecordDirectory(root, records * SIZE, spread=spread, **more))


def put(store, numbers):
    def fill(drafts):
        for _, path in drafts:
            with open(store.create(path), "wb") as file:
                file.write(bytes(SIZE))
        return [None] * len(drafts)

    names = named(numbers)
    assert store.write(names, [SIZE] * len(names), fill) == [None] * len(names)


def modes(paths):
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths}


@pytest.mark.parametrize("umask", [0o000, 0o077])
@pytest.mark.parametrize(
    ("given", "folders", "files"),
    [(0o755, 0o750, 0o640), (0o777, 0o770, 0o660), (0o705, 0o700, 0o600)],
    ids=["755", "777", "705"],
)
def test_the_group_gets_what_the_root_gives_and_others_nothing(root, umask, given, folders, files):
    root.chmod(given)
    os.umask(umask)
    with xferkit.Connector(file={"path": root}, helpers=False, pool_size="8MiB") as connector:
        assert connector.save({"a": torch.ones(8)}).result() == {"a": True}
        assert modes(root.rglob("*")) == {(True, folders), (False, files)}
    assert count(root) == 1 and modes([root]) == {(True, given)}


def test_a_store_that_was_left_open_is_closed_by_a_writer_and_not_by_a_reader(root):
    with opened(root) as store:
        put(store, range(3))
    (root / "notes.txt").touch()
    for path in (root, *root.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    with opened(root, read_only=True):
        assert modes(root.rglob("*")) == {(True, 0o755), (False, 0o644)}
    with opened(root) as store:
        assert all(store.contains(named(range(3))))
    closed = [one for one in root.rglob("*") if one.suffix not in (".xfk", ".txt")]
    assert modes(closed) == {(True, 0o750), (False, 0o640)}
    assert modes([root / "notes.txt"]) == {(False, 0o644)}


@as_others
@pytest.mark.parametrize("mode", [0o775, 0o2775], ids=["plain", "setgid"])
def test_a_group_shares_a_store_whatever_its_members_umasks(root, mode):
    os.chown(root, 0, TEAM)
    root.chmod(mode)
    os.umask(0o077)
    with user(ALICE, TEAM), opened(root, 300) as store:
        put(store, range(400))
    assert {one.stat().st_gid for one in root.rglob("*")} == {TEAM}
    assert modes(root.rglob("*")) == {(True, 0o770), (False, 0o660)}
    (name,) = named([399])
    record = Path(layout.record_path(root, name))
    os.utime(record, (0, 0))
    with user(BOB, TEAM), opened(root, 300) as store:
        store.touch([name])
        put(store, range(400, 410))
        assert record.read_bytes() == bytes(SIZE)
    with user(STRANGER), pytest.raises(PermissionError):
        record.read_bytes()


@as_others
def test_a_writers_own_group_gets_nothing_that_is_meant_for_the_roots(root):
    os.chown(root, 0, TEAM)
    root.chmod(0o777)
    with user(ALICE), opened(root) as store:
        put(store, [0])
    assert modes(root.rglob("*")) == {(True, 0o700), (False, 0o600)}


@as_others
def test_what_the_superuser_saves_does_not_lock_out_the_stores_owner(root):
    os.chown(root, ALICE, ALICE)
    with user(ALICE), opened(root):
        pass
    with opened(root) as store:
        put(store, [0])
    with user(ALICE), opened(root) as store:
        put(store, [1])
        assert store.read_starts(named([0]), SIZE) == [bytes(SIZE)]
