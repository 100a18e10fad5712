import collections
import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import xferkit
from tests.support import eventually, pattern, poisoned, same
from xferkit.registry import Registry
from xferkit.store.directory import survey

MIB = 1 << 20
VALUES = {
    "small": pattern([3, 5]),
    "page": pattern([MIB], seed=1),
    "several parts": pattern([5 * MIB + 1], seed=2),
    "empty": pattern([0]),
}


def connect(mount, options=(), **config):
    hf3fs = {"path": mount / "kv", **dict(options)}
    return xferkit.Connector(storage="hf3fs", hf3fs=hf3fs, pool_size="64MiB", **config)


def holds(connector, values):
    loaded = connector.load(list(values)).result()
    return loaded.keys() == values.keys() and all(same(loaded[k], values[k]) for k in values)


def own(connector):
    return connector.stats()["plugins"]["hf3fs"]


def small(count, start=0):
    return {f"k{n}": pattern([16], seed=n) for n in range(start, start + count)}


@pytest.mark.parametrize(("writer", "reader"), [("hf3fs", "file"), ("file", "hf3fs")])
def test_file_and_hf3fs_open_each_others_directory(mount, writer, reader):
    with xferkit.Connector(storage=writer, **{writer: {"path": mount / "kv"}}) as connector:
        assert all(connector.save(VALUES).result().values())
    with xferkit.Connector(storage=reader, **{reader: {"path": mount / "kv"}}) as connector:
        assert holds(connector, VALUES)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pool_is_the_memory_that_the_rings_move(mount, device):
    values = {key: value.to(device) for key, value in VALUES.items()}
    into = {key: poisoned(value.shape, device=device) for key, value in values.items()}
    with connect(mount) as connector:
        connector.save(values).result()
        assert len(connector.load(list(into), into).result()) == len(into)
        assert all(same(into[key], values[key]) for key in values)
        assert (own(connector)["ring_requests"], own(connector)["copied_bytes"]) == (12, 0)
        assert device == "cpu" or connector._store._shared.pool.region.tensor.is_pinned()


def test_every_fault_is_met_and_none_is_seen(mount, daemon):
    values = small(200)
    with connect(mount) as connector:
        assert all(connector.save(values).result().values())
        assert holds(connector, values)
        assert own(connector)["failures"] == 0 < own(connector)["ring_retries"]
    assert all(daemon.seen[fault] for fault in ("eagain", "error", "short", "late", "surplus"))
    assert not daemon.files


def test_the_rings_share_the_load(mount, daemon):
    values = {f"k{n}": VALUES["page"] for n in range(16)}
    with connect(mount, {"rings": 4}) as connector:
        rings = set()
        daemon.hold(lambda request: rings.add(request.ring) or True)
        save = connector.save(values)
        eventually(lambda: len(rings) > 2)
        daemon.release()
        assert all(save.result().values())


def test_the_pool_takes_its_memory_at_once_so_that_a_full_dev_shm_is_an_error(mount, monkeypatch):
    def full(fd, offset, nbytes, real=os.posix_fallocate):
        if nbytes > MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(fd, offset, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(xferkit.Unavailable, match=r"/dev/shm \(No space.*--ipc=host"):
        connect(mount)


@pytest.mark.parametrize("damage", ["hole", "lost tail", "cut"])
def test_a_record_that_lost_a_chunk_is_a_miss_and_is_dropped(mount, damage):
    values = {"page": VALUES["page"]}
    with connect(mount) as connector:
        connector.save(values).result()
        # The pool now holds the right bytes, which a short read would leave in place.
        assert holds(connector, values)
        (path,) = (mount / "kv").rglob("*.xfk")
        data = path.read_bytes()
        with path.open("wb") as file:
            file.write(data[:MIB])
            if damage == "hole":
                file.seek(2 * MIB)
                file.write(data[2 * MIB :])
            elif damage == "lost tail":
                file.truncate(len(data))
        assert connector.load(["page"]).result() == {}
        assert own(connector)["corrupt"] == 1
        assert connector.contains(["page"]) == [False]


def test_a_failed_write_keeps_the_old_record_and_leaves_no_draft(mount, daemon):
    with connect(mount) as connector:
        connector.save(small(1)).result()
        daemon.fail = lambda request: None if request.ring.reading else errno.ENOSPC
        assert connector.save({"k0": pattern([99])}).result() == {"k0": False}
        assert holds(connector, small(1))
        assert not list((mount / "kv").rglob("*.draft"))


def test_the_slots_of_an_overdue_read_stay_in_quarantine_until_it_lands(mount, daemon):
    with connect(mount, tier_timeout=1, tier_rest=0.01) as connector:
        eventually(lambda: connector.save(small(1)).result()["k0"])
        daemon.hold()
        into = {"k0": poisoned([16])}
        assert connector.load(["k0"], into).result() == {}
        assert connector.stats()["quarantined_bytes"] > 0
        daemon.release()
        eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
        assert same(into["k0"], poisoned([16]))
        eventually(lambda: holds(connector, small(1)))


@pytest.mark.parametrize("used_before", [True, False])
def test_a_restarted_daemon_is_used_again(mount, daemon, caplog, used_before):
    with connect(mount, tier_rest=0.01) as connector:
        if used_before:
            connector.save(small(1)).result()
        daemon.restart(mount)
        assert connector.save(small(1, 1)).result() == {"k1": False}
        eventually(lambda: all(connector.save(VALUES).result().values()))
        assert holds(connector, VALUES | small(used_before))
        assert connector.stats()["pool_used_bytes"] == 0 < own(connector)["copied_bytes"]
        assert "daemon was restarted" in caplog.text


def test_a_killed_process_leaves_nothing_in_shared_memory(mount):
    code = f"""if True:
        import os, re, sys, torch, xferkit
        idle, busy = [
            xferkit.Connector(storage="hf3fs", hf3fs={{"path": "{mount}/kv"}}, pool_size="8MiB")
            for _ in range(2)
        ]
        busy.save({{"a": torch.ones(4)}}).result()
        print(*re.findall(r"/dev/shm/\\S+", open("/proc/self/maps").read()), flush=True)
        os.kill(os.getpid(), 9)
    """
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert child.returncode == -9, child.stderr
    assert len(set(child.stdout.split())) >= 2
    assert not any(map(os.path.exists, child.stdout.split()))


def test_a_buffer_left_by_a_kill_during_registration_is_swept(mount):
    left = Path(f"/dev/shm/xferkit-hf3fs-{os.urandom(16).hex()}")
    left.write_bytes(bytes(4096))
    connect(mount).close()
    assert not left.exists()


@contextlib.contextmanager
def metadata_calls(monkeypatch, pause=0.0):
    """Counts calls by path into the store, by `(name, thread)`."""
    calls = collections.Counter()

    def counted(name, real):
        def call(path, *arguments, **keywords):
            if str(path).endswith((".xfk", ".draft")):
                calls[name, threading.current_thread()] += 1
                time.sleep(pause)
            return real(path, *arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("open", "stat", "lstat", "rename", "unlink", "utime"):
            patch.setattr(os, name, counted(name, getattr(os, name)))
        yield calls


def totals(calls):
    return dict(collections.Counter(name for name, _ in calls.elements()))


def age(mount):
    for path in (mount / "kv").rglob("*.xfk"):
        os.utime(path, (0, 0))


def test_metadata_calls_are_as_few_as_the_docs_say_and_off_the_callers_thread(mount, monkeypatch):
    values, large = small(20), {"capacity": "100TiB"}
    with connect(mount, large) as writer, connect(mount, large) as reader:
        for folder in range(256):
            (mount / f"kv/records/{folder:02x}").mkdir()

        def calls_per_record(action):
            with metadata_calls(monkeypatch) as calls:
                action()
            assert threading.current_thread() not in {thread for _, thread in calls}
            return {name: count / len(values) for name, count in totals(calls).items()}

        save = calls_per_record(lambda: writer.save(values).result())
        assert save == {"open": 1, "lstat": 2, "rename": 1}
        assert calls_per_record(lambda: reader.contains(list(values))) == {"lstat": 1}
        age(mount)
        load = calls_per_record(lambda: reader.load(list(values)).result())
        assert load == {"open": 1, "lstat": 1, "utime": 1}
        load = calls_per_record(lambda: writer.load(list(values)).result())
        assert load == {"open": 1, "lstat": 1}


def test_slow_metadata_calls_overlap(mount, monkeypatch):
    values = small(20)
    into = {key: poisoned([16]) for key in values}
    with connect(mount, {"capacity": "1MiB"}) as connector:
        with metadata_calls(monkeypatch, pause=0.01) as calls:
            connector.save(values).result()
            assert all(connector.contains(list(values)))
            assert len(connector.load(list(values), into).result()) == 20
            connector.delete(list(values))
        threads = collections.Counter(name for name, _ in calls)
    assert min(threads[name] for name in ("open", "lstat", "rename", "unlink", "utime")) > 3


def test_a_large_store_is_opened_and_evicted_without_a_full_scan(mount, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE", 64)
    size, count = 8 + 4096, 1000
    values = {f"k{n}": torch.tensor([n]) for n in range(count + 20)}
    keys = list(values)
    with xferkit.Connector(file={"path": mount / "kv", "direct": False}) as connector:
        connector.save({key: values[key] for key in keys[:count]}).result()
    # As a host that is new to the store finds it.
    (ledger,) = (mount / "kv/ledgers").iterdir()
    ledger.rename(ledger.with_name("0" * 32 + ".ledger"))
    with (
        metadata_calls(monkeypatch) as calls,
        connect(mount, {"capacity": count * size}) as connector,
    ):
        assert all(connector.save({key: values[key] for key in keys[count:]}).result().values())
        assert totals(calls)["lstat"] < count / 2
        kept = connector.contains(keys)
    assert sum(kept) == count
    assert all(kept[: count // 2] + kept[count:])


def test_a_bad_setup_names_the_cause_and_the_fix(mount, tmp_path, monkeypatch):
    with pytest.raises(xferkit.Unavailable, match=r'not on a 3FS mount\. Use storage "file"'):
        connect(tmp_path)
    assert not (tmp_path / "kv").exists()
    with pytest.raises(xferkit.ConfigError, match=r"hf3fs\.path is not set"):
        xferkit.Connector(storage="hf3fs")
    with pytest.raises(xferkit.ConfigError, match=r"hf3fs\.rings must be from 1"):
        connect(mount, {"rings": 0})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hf3fs_fuse.io", None)
        with pytest.raises(xferkit.Unavailable, match=r"cannot import hf3fs_fuse\.io.*Install"):
            connect(mount)


def test_a_hung_mount_fails_the_open_by_its_deadline(mount, daemon, monkeypatch):
    from hf3fs_fuse import io

    back, real = threading.Event(), io.make_ioring
    monkeypatch.setattr(io, "make_ioring", lambda *a, **k: back.wait(30) and real(*a, **k))
    with pytest.raises(xferkit.Unavailable, match="did not open within"):
        connect(mount, {"open_timeout": 0.1})
    back.set()
    eventually(lambda: (mount / "kv/ledgers").exists() and not os.listdir(mount / "3fs-virt/iovs"))


def test_the_list_of_plugins_says_that_real_3fs_is_untested():
    info = Registry({}).describe("hf3fs")
    assert "never on real 3FS" in info.summary


def test_hf3fs_behind_a_local_directory(mount, tmp_path):
    values = {"small": pattern([7]), "several parts": pattern([5 << 20], seed=3)}
    hf3fs, file = {"path": mount / "kv"}, {"path": tmp_path / "local"}
    with xferkit.Connector(storage="hf3fs", hf3fs=hf3fs) as other_host:
        other_host.save(values).result()
    with xferkit.Connector(storage=["file", "hf3fs"], file=file, hf3fs=hf3fs) as connector:
        for _ in range(2):
            loaded = connector.load(values).result()
            assert all(same(loaded[key], value) for key, value in values.items())
        tiers = connector.stats()["plugins"]
        assert [tiers[name]["hits"] for name in ("file", "hf3fs")] == [4, 4]
        assert tiers["hf3fs"]["copied_bytes"] == 0
