"""The `file` plugin under damage, pressure and company."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import xferkit
import xferkit_conformance
from tests.conformance.outcomes import assert_conforms
from tests.support import eventually, pattern, poisoned, same
from xferkit.store import record

VALUE_BYTES = 60 << 10
RECORD_BYTES = VALUE_BYTES + 4096


def value_of(key):
    return pattern((VALUE_BYTES,), torch.uint8, seed=int(record.name_of(key.encode())[:8], 16))


def save(connector, *keys):
    return connector.save({key: value_of(key) for key in keys}).result()


def path_of(root, key):
    name = record.name_of(key.encode())
    return root / "records" / name[:2] / f"{name}.xfk"


def holding(root, records, **config):
    return xferkit.Connector(file={"path": root, "capacity": records * RECORD_BYTES}, **config)


def flip(offset):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[offset] ^= 0x10
        path.write_bytes(data)

    return damage


def replace_with(make):
    return lambda path, _: (path.unlink(), make(path))


# How to damage a record, and whether that counts as corrupt rather than absent.
DAMAGE = {
    "a bit of the magic": (flip(0), 1),
    "a bit of the shape": (flip(112), 1),
    "a bit of the header's padding": (flip(4095), 1),
    "a bit of the first byte": (flip(4096), 1),
    "a bit of the last byte": (flip(-1), 1),
    "truncated by a byte": (lambda path, _: os.truncate(path, RECORD_BYTES - 1), 1),
    "truncated to nothing": (lambda path, _: os.truncate(path, 0), 1),
    "longer by a byte": (lambda path, _: os.truncate(path, RECORD_BYTES + 1), 1),
    "longer than any record": (lambda path, _: os.truncate(path, 9 << 20), 1),
    "swapped": (lambda path, other: path.write_bytes(other.read_bytes()), 1),
    "vanished": (lambda path, _: path.unlink(), 0),
    "a pipe": (replace_with(os.mkfifo), 0),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_record_is_a_counted_miss_that_can_be_saved_anew(store, root, how):
    damage, corrupt = DAMAGE[how]
    save(store, "a", "b")
    damage(path_of(root, "a"), path_of(root, "b"))
    out = poisoned((VALUE_BYTES,), torch.uint8)
    loaded = store.load(["a", "b"], into={"a": out}).result()
    assert list(loaded) == ["b"] and same(loaded["b"], value_of("b"))
    assert same(out, poisoned((VALUE_BYTES,), torch.uint8))
    stats = store.stats()
    assert (stats["hits"], stats["misses"], stats["corrupt"]) == (1, 1, corrupt)
    store.save({"a": value_of("a")}, overwrite=False).result()
    assert same(store.load(["a"]).result()["a"], value_of("a"))


def test_the_least_recently_used_record_goes_first(root):
    with holding(root, 3) as connector:
        for key in "abc":
            save(connector, key)
        connector.load(["a"]).result()
        save(connector, "d")
        assert connector.contains(list("abcd")) == [True, False, True, True]


@pytest.mark.parametrize("loaded_since", [False, True])
def test_a_prefix_loses_its_tail_before_its_head(root, loaded_since):
    prefix = [f"block {number}" for number in range(8)]
    with holding(root, 8) as connector:
        save(connector, *prefix)
        if loaded_since:
            connector.load(prefix).result()
        save(connector, "x", "y", "z")
        assert connector.contains(prefix) == [True] * 5 + [False] * 3


def test_a_prefix_longer_than_the_store_keeps_its_head(root):
    prefix = [f"block {number}" for number in range(20)]
    with holding(root, 8) as connector:
        save(connector, *prefix)
        assert connector.contains(prefix) == [True] * 8 + [False] * 12


def test_a_value_larger_than_the_store_fails_alone(root):
    with holding(root, 4) as connector:
        saved = connector.save({"a": value_of("a"), "big": pattern((1 << 20,))}).result()
        assert saved == {"a": True, "big": False}
        assert connector.contains(["a", "big"]) == [True, False]


def test_files_that_xferkit_did_not_write_are_never_deleted(root):
    names = ["notes.txt", "records/mine", "records/ab/mine.xfk", "drafts/x/1.draft", "ledgers/x"]
    for path in (root / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"mine" * RECORD_BYTES)
        os.utime(path, (0, 0))
    with holding(root, 2) as connector:
        assert all(save(connector, key)[key] for key in "abcdef")
        assert sum(connector.contains(list("abcdef"))) == 2
    assert all((root / name).read_bytes() == b"mine" * RECORD_BYTES for name in names)


@contextlib.contextmanager
def mounted(path, kind, options="defaults"):
    path.mkdir()
    subprocess.run(["mount", "-t", kind, "-o", options, kind, path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.system
def test_a_full_disk_fails_that_save_alone(root):
    with mounted(root, "tmpfs", "size=1m"), xferkit.Connector(file={"path": root}) as connector:
        save(connector, "a")
        with pytest.raises(OSError, match="No space left"):
            (root / "filler").write_bytes(bytes(1 << 20))
        assert save(connector, "b") == {"b": False}
        assert same(connector.load(["a", "b"]).result()["a"], value_of("a"))
        assert not list(root.glob("drafts/*/*"))
        (root / "filler").unlink()
        assert save(connector, "b") == {"b": True}
        assert connector.stats()["failed_saves"] == 1


@pytest.mark.system
def test_a_value_larger_than_the_disk_is_refused_and_evicts_nothing(root):
    keys = [str(number) for number in range(200)]
    with mounted(root, "tmpfs", "size=16m"), xferkit.Connector(file={"path": root}) as connector:
        assert all(save(connector, key)[key] for key in keys)
        assert connector.save({"large": torch.ones(8 << 20)}).result() == {"large": False}
        assert all(connector.contains(keys))


@pytest.fixture
def in_process(root):
    """A store whose system calls a test can intercept."""
    with xferkit.Connector(file={"path": root}, helpers=False) as connector:
        yield connector


def test_a_write_that_runs_out_of_space_fails_alone(in_process, root, monkeypatch):
    def pwritev(fd, buffers, offset, real=os.pwritev):
        if b"doomed" in bytes(buffers[0][:4096]):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, buffers, offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    assert save(in_process, "a", "doomed", "b") == {"a": True, "doomed": False, "b": True}
    assert list(in_process.load(["a", "doomed", "b"]).result()) == ["a", "b"]
    assert not list(root.glob("drafts/*/*"))


@pytest.mark.system
def test_a_file_system_without_direct_io_is_used_buffered_and_says_so(root, caplog):
    with mounted(root, "ramfs"), xferkit.Connector(file={"path": root}) as connector:
        save(connector, "a")
        assert same(connector.load(["a"]).result()["a"], value_of("a"))
        assert connector.stats()["plugins"]["file"]["io"] == "buffered"
    assert "refuses O_DIRECT" in caplog.text


def write_until(stop, root, records, writer, saves):
    with holding(root, records, helpers=False) as connector:
        for turn in itertools.takewhile(lambda _: not stop.value, itertools.count()):
            save(connector, f"{writer}/{turn % 40}", f"shared/{turn % 7}")
            saves[writer] += 1


def bytes_in(root):
    files = [*root.glob("records/*/*"), *root.glob("drafts/*/*")]
    return sum(path.stat().st_size for path in files)


def test_four_writers_keep_the_capacity_and_exact_records_while_one_is_killed(root):
    context, records = multiprocessing.get_context("forkserver"), 16
    context.set_forkserver_preload(["xferkit.connector"])
    stop, saves = context.RawValue("b"), context.RawArray("q", 4)
    writers = [
        context.Process(target=write_until, args=(stop, root, records, number, saves), daemon=True)
        for number in range(4)
    ]
    for writer in writers:
        writer.start()
    alive = [psutil.Process(writer.pid) for writer in writers]

    def drafts_while_frozen():
        """A listing of files that change is no snapshot, so the writers stand still for it."""
        for process in alive:
            process.suspend()
        for process in alive:
            tasks = f"/proc/{process.pid}/task"
            eventually(lambda t=tasks: all(_is_stopped(f"{t}/{one}") for one in os.listdir(t)))
        assert bytes_in(root) <= records * RECORD_BYTES
        return {path.parent for path in root.glob("drafts/*/*")}

    def thaw():
        for process in alive:
            process.resume()
        time.sleep(0.005)

    try:
        eventually(lambda: min(saves) > 10, timeout=120)
        victim = None
        while victim is None:
            busy = drafts_while_frozen()
            victim = next((process for process in alive if busy & _folders_of(process)), None)
            if victim:
                victim.send_signal(signal.SIGKILL)
                alive.remove(victim)
            thaw()
        goal = sum(saves) + 150
        while sum(saves) < goal:
            drafts_while_frozen()
            thaw()
        stop.value = True
        for writer in writers:
            writer.join(60)
        assert sorted(writer.exitcode for writer in writers) == [-signal.SIGKILL, 0, 0, 0]
    finally:
        for writer in writers:
            writer.kill()
    keys = [f"{writer}/{turn}" for writer in [*range(4), "shared"] for turn in range(40)]
    with holding(root, records) as connector:
        loaded = connector.load(keys).result()
        assert connector.stats()["corrupt"] == 0
    assert len(loaded) == len(list(root.glob("records/*/*"))) > records // 2
    assert all(same(value, value_of(key)) for key, value in loaded.items())
    assert not list(root.glob("drafts/*")), "the dead writer's leftovers are gone"


def _is_stopped(task):
    with contextlib.suppress(OSError), open(f"{task}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "T"
    return True


def _folders_of(process):
    return {link.readlink() for link in Path(f"/proc/{process.pid}/fd").iterdir()}


PASS_THROUGH = """
import sys, torch, xferkit

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

source, out = torch.ones(2 << 20, dtype=torch.uint8), torch.ones(2 << 20, dtype=torch.uint8)
xferkit.Connector(file={"path": sys.argv[1]}).close()
before = peak()
with xferkit.Connector(file={"path": sys.argv[1]}, pool_size="32MiB") as connector:
    keys = [str(key) for key in range(160)]
    assert all(connector.save(dict.fromkeys(keys, source)).result().values())
    assert len(connector.load(keys, into=dict.fromkeys(keys, out)).result()) == len(keys)
print(peak() - before)
"""


def test_memory_stays_near_the_pool_size_while_ten_times_as_much_passes(root):
    command = [sys.executable, "-c", PASS_THROUGH, root]
    assert int(subprocess.check_output(command, timeout=200)) < (32 + 24) << 20


def test_contains_asks_the_file_system_once_a_key_however_full_the_store(in_process, monkeypatch):
    in_process.save({str(key): torch.zeros(0) for key in range(300)}).result()
    calls = []
    for name in ("stat", "lstat", "open", "access", "listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, r=real, **k: calls.append(r) or r(*a, **k))
    assert in_process.contains(["1", "2", "absent"]) == [True, True, False]
    assert len(calls) == 3


def test_it_conforms_on_tmpfs(shm_path):
    assert_conforms(xferkit_conformance.run("file", {"path": shm_path}, only=["storage.*"]))
