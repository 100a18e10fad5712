import collections
import contextlib
import errno
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import xferkit
from tests import services
from tests.support import eventually, pattern, poisoned, same
from xferkit.registry import Registry
from xferkit.store import record
from xferkit.store.directory import layout, survey

pytestmark = pytest.mark.system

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
def test_without_a_helper_the_pool_is_the_memory_that_the_rings_move(mount, device):
    values = {key: value.to(device) for key, value in VALUES.items()}
    into = {key: poisoned(value.shape, device=device) for key, value in values.items()}
    with connect(mount, helpers=False) as connector:
        connector.save(values).result()
        assert len(connector.load(list(into), into).result()) == len(into)
        assert all(same(into[key], values[key]) for key in values)
        assert (own(connector)["ring_requests"], own(connector)["copied_bytes"]) == (12, 0)


def test_the_largest_record_of_the_contract_passes_through_the_buffer(mount):
    region, name = xferkit.Region.allocate(16 * MIB), "a" * 64
    source, target = region.slot(0, 8 * MIB), region.slot(8 * MIB, 8 * MIB)
    source.tensor.copy_(pattern([8 * MIB], torch.uint8))
    with contextlib.closing(xferkit.open_plugin("storage", "hf3fs", {"path": mount})) as storage:
        assert storage.write([name], [source]) == [None]
        assert storage.read([name], [target]) == [8 * MIB]
    assert target.view == source.view


def test_every_fault_is_met_and_none_is_seen(mount, daemon):
    values = small(200)
    with connect(mount) as connector:
        assert all(connector.save(values).result().values())
        assert holds(connector, values)
        assert own(connector)["failures"] == 0 < own(connector)["ring_retries"]
    assert all(daemon["seen"][fault] for fault in ("eagain", "error", "short", "late", "surplus"))
    eventually(lambda: not daemon["open_files"] and not daemon["registered"])


def test_the_rings_share_the_load(mount, daemon):
    values = {f"k{n}": VALUES["page"] for n in range(16)}
    with connect(mount, {"rings": 4}) as connector:
        daemon.set(hold={})
        save = connector.save(values)
        eventually(lambda: len({request["ring"] for request in daemon["held"]}) > 2)
        daemon.set(hold=None)
        assert all(save.result().values())


def test_the_pool_takes_its_memory_at_once_so_that_a_full_dev_shm_is_an_error(mount, monkeypatch):
    def full(fd, offset, nbytes, real=os.posix_fallocate):
        if nbytes > MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(fd, offset, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(xferkit.Unavailable, match=r"/dev/shm \(No space.*--ipc=host"):
        connect(mount, helpers=False)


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
        daemon.set(fail={"reading": False}, errno=errno.ENOSPC)
        assert connector.save({"k0": pattern([99])}).result() == {"k0": False}
        assert holds(connector, small(1))
        assert not list((mount / "kv").rglob("*.draft"))


@pytest.mark.parametrize("helpers", [True, False])
def test_the_slots_of_an_overdue_read_stay_in_quarantine_until_it_lands(mount, daemon, helpers):
    with connect(mount, tier_timeout=1, tier_rest=0.01, helpers=helpers) as connector:
        eventually(lambda: connector.save(small(1)).result()["k0"])
        daemon.set(hold={})
        into = {"k0": poisoned([16])}
        assert connector.load(["k0"], into).result() == {}
        assert connector.stats()["quarantined_bytes"] > 0
        daemon.set(hold=None)
        eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
        assert same(into["k0"], poisoned([16]))
        eventually(lambda: holds(connector, small(1)))


def test_a_read_that_lands_after_its_helpers_death_touches_no_slot(mount, daemon):
    values = {"page": VALUES["page"]}
    with connect(mount, tier_rest=0.01) as connector:
        connector.save(values).result()
        daemon.set(hold={"reading": True}, seed=None)
        load = connector.load(["page"], {"page": poisoned([MIB])})
        (late,) = eventually(lambda: daemon["held"])
        size = daemon["registered"][late["memory"]]
        os.kill(own(connector)["helper_pid"], signal.SIGKILL)
        assert load.result() == {}
        # What the daemon will write into is mapped by nobody else, least of all by this process.
        eventually(lambda: not daemon["registered"])
        theirs = Path(f"/proc/{daemon.process.pid}/maps").read_text()
        (name,) = set(re.findall(r"/dev/shm/xferkit-hf3fs-\S+", theirs))
        assert size > 0 and name not in Path("/proc/self/maps").read_text()
        daemon.set(hold=None)
        eventually(lambda: holds(connector, values))


@pytest.mark.parametrize("helpers", [True, False])
def test_after_a_kill_of_the_daemon_under_load_hits_return_unaided(mount, daemon, caplog, helpers):
    values, later = small(24), small(24, 24)
    with connect(mount, tier_rest=0.01, helpers=helpers) as connector:
        connector.save(values).result()
        for unmount in (True, False):
            daemon.set(hold={})
            load, save = connector.load(list(values)), connector.save(later)
            eventually(lambda: len({request["reading"] for request in daemon["held"]}) == 2)
            daemon.kill(unmount=unmount)
            assert load.result() == {} and not any(save.result().values())
            assert connector.load(list(values)).result() == {}
            daemon.unmount()
            assert not os.listdir(mount), "nothing was made beneath the mount"
            daemon.start()
            eventually(lambda: connector.load(["k0"]).result())
            failures = own(connector)["failures"]
            assert all(connector.save(later).result().values()) and holds(connector, values | later)
            assert own(connector)["failures"] == failures
        assert connector.stats()["pool_used_bytes"] == 0 < own(connector)["copied_bytes"]
        assert "daemon was restarted" in caplog.text


CLIENT = """
import hashlib, sys, xferkit
storage = xferkit.open_plugin("storage", "hf3fs", {"path": sys.argv[1], "rings": 1})
slot = storage.allocate(1 << 20).slot(0, 4096)
for line in sys.stdin:
    print(storage.write([hashlib.sha256(line.encode()).hexdigest()], [slot]), flush=True)
"""


def test_five_kills_of_a_client_leave_nothing_registered(mount, daemon):
    command = [sys.executable, "-c", CLIENT, mount / "kv"]
    for kill in range(5):
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as client:
            for restart in range(1 + kill % 2):  # The binding tells only the first daemon.
                if restart:
                    daemon.kill()
                    daemon.start()
                print(kill, restart, file=client.stdin)
                assert client.stdout.readline() == "[None]\n"
            mapped = re.findall(r"/dev/shm/\S+", Path(f"/proc/{client.pid}/maps").read_text())
            assert mapped and daemon["registered"]
            client.kill()
        eventually(lambda: not daemon["registered"], timeout=10)
        assert not any(map(os.path.exists, mapped))


@pytest.mark.parametrize("helpers", [True, False])
def test_memory_that_the_daemon_cannot_register_is_found_at_start_up(mount, daemon, helpers):
    daemon.set(unregistrable=MIB if helpers else 64 * MIB)
    with pytest.raises(xferkit.Unavailable, match=r"could not register.*ulimit -l"):
        connect(mount, {"rings": 1}, helpers=helpers)


@pytest.mark.parametrize("helpers", [True, False])
def test_a_cluster_that_hangs_under_a_save_stops_no_deadline(mount, daemon, helpers):
    with connect(mount, tier_timeout=1, helpers=helpers) as connector:
        daemon.set(hold={"reading": False})
        save = connector.save(small(1))
        eventually(lambda: daemon["held"])
        with services.ended_if_frozen(daemon):
            daemon.set(hung=True, hold=None)
            assert save.result() == {"k0": False}
            daemon.set(hung=False)


def test_the_calls_that_hold_the_gil_run_in_a_helper_without_torch(mount):
    with connect(mount) as connector:
        assert connector.save(small(1)).result() == {"k0": True}
        mapped = Path(f"/proc/{own(connector)['helper_pid']}/maps").read_text()
    assert "xferkit-hf3fs-" in mapped and "torch" not in mapped


def test_a_record_is_shared_between_hosts_within_the_times_that_they_cache(mount, daemon, tmp_path):
    with (
        services.Mount(daemon.backing, tmp_path / "other") as other,
        connect(mount) as here,
        connect(other.point) as there,
    ):
        assert there.contains(["k1"]) == [False]
        here.save(small(2)).result()
        assert holds(there, small(1))
        here.save({"k0": pattern([99])}).result()
        assert same(there.load(["k0"]).result()["k0"], small(1)["k0"]), "whole, though older"
        eventually(lambda: holds(there, small(1, 1)))


def test_a_buffer_left_by_a_kill_during_registration_is_swept(mount):
    left = Path(f"/dev/shm/xferkit-hf3fs-{os.urandom(16).hex()}")
    left.write_bytes(bytes(4096))
    connect(mount).close()
    assert not left.exists()


def test_the_calls_to_the_cluster_are_as_few_as_the_docs_say(mount, daemon, tmp_path):
    values, large = small(100), {"capacity": "100TiB"}

    def calls_per_record(host, action):
        before = collections.Counter(host["calls"])
        action()
        calls = collections.Counter(host["calls"]) - before
        return {name: round(count / 100) for name, count in calls.items() if count > 50}

    with connect(mount, large) as writer:
        writer.save({"first": VALUES["small"]}).result()
        save = calls_per_record(daemon, lambda: writer.save(values).result())
    assert save == {"lookup": 3, "create": 1, "fsync": 1, "rename": 1, "getattr": 1}
    for path in daemon.backing.rglob("*.xfk"):
        os.utime(path, (0, 0))
    with services.Mount(daemon.backing, tmp_path / "other") as other:
        with connect(other.point, large) as reader:
            assert calls_per_record(other, lambda: reader.contains(list(values))) == {"lookup": 1}
            assert calls_per_record(other, lambda: holds(reader, values) and reader.close()) == {
                "setattr": 1
            }
        with connect(other.point, large) as reader:
            assert calls_per_record(other, lambda: holds(reader, values) and reader.close()) == {}


def test_slow_metadata_calls_overlap(mount, daemon):
    values = small(64)
    with connect(mount, {"capacity": "1GiB"}) as connector:
        daemon.set(latency=0.1)
        assert all(connector.save(values).result().values())
        connector.delete(list(values))
        daemon.set(latency=0)
    most = daemon["most_at_once"]
    assert min(most[call] for call in ("lookup", "create", "fsync", "rename", "unlink")) > 3


def test_a_large_store_is_opened_and_evicted_without_a_full_scan(mount, daemon, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE", 64)
    monkeypatch.setattr(survey, "_random", random.Random(0))
    size, count, root = 8 + 4096, 1000, daemon.backing / "kv"
    values = {f"k{n}": torch.tensor([n]) for n in range(count + 20)}
    keys = list(values)
    with xferkit.Connector(file={"path": root, "direct": False}) as connector:
        connector.save({key: values[key] for key in keys[:count]}).result()
    for age, key in enumerate(keys[:count], 1):
        name = record.name_of(key.encode())
        os.utime(layout.record_path(root, name), (time.time() - age,) * 2)
    os.utime(*root.glob("ledgers/*"), (0, 0))
    with connect(mount, {"capacity": count * size}, helpers=False) as connector:
        assert all(connector.save({key: values[key] for key in keys[count:]}).result().values())
        assert daemon["calls"]["readdir"] < 256 / 2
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
            connect(mount, helpers=False)


def test_a_hung_mount_fails_the_open_by_its_deadline(mount, daemon):
    daemon.set(hung=True)
    with pytest.raises(xferkit.Unavailable, match="did not open within"):
        connect(mount, {"open_timeout": 0.1}, helpers=False)
    daemon.set(hung=False)
    eventually(lambda: daemon["requests"] and not daemon["registered"])


def test_the_list_of_plugins_says_that_real_3fs_is_untested():
    info = Registry({}).describe("hf3fs")
    assert "never on real 3FS" in info.summary


def test_hf3fs_behind_a_local_directory(mount, tmp_path):
    values = {"small": pattern([7]), "several parts": pattern([5 << 20], seed=3)}
    hf3fs, file = {"path": mount / "kv"}, {"path": tmp_path / "local"}
    with xferkit.Connector(storage="hf3fs", hf3fs=hf3fs) as other_host:
        other_host.save(values).result()
    with xferkit.Connector(
        storage=["file", "hf3fs"], file=file, hf3fs=hf3fs, helpers=False
    ) as connector:
        for _ in range(2):
            loaded = connector.load(values).result()
            assert all(same(loaded[key], value) for key, value in values.items())
        tiers = connector.stats()["plugins"]
        assert [tiers[name]["hits"] for name in ("file", "hf3fs")] == [4, 4]
        assert tiers["hf3fs"]["copied_bytes"] == 0


def test_a_store_keeps_its_capacity_and_is_closed_to_other_users(mount):
    (mount / "kv").mkdir()
    (mount / "kv").chmod(0o775)
    for options in ({"capacity": "90TiB"}, {}):
        with connect(mount, options) as connector:
            assert all(connector.save(small(2)).result().values())
            assert own(connector)["capacity_bytes"] == 90 << 40
    assert {path.stat().st_mode & 0o777 for path in (mount / "kv").rglob("*")} == {0o770, 0o660}


def test_the_clients_new_file_is_closed_to_other_users(mount):
    from xferkit_plugins.hf3fs import Hf3fsClient

    (mount / "pages").mkdir()
    (mount / "pages").chmod(0o775)
    Hf3fsClient(mount / "pages/a", size=4096, bytes_per_page=4096, entries=1).close()
    assert (mount / "pages/a").stat().st_mode & 0o777 == 0o660
