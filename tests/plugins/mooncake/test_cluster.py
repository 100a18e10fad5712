"""Mooncake Store as it is deployed: with disks, replicas, pins, failover and IPv6."""

import contextlib
import subprocess
import time
from pathlib import Path

import pytest

import xferkit
from tests import services
from tests.plugins.mooncake.test_store import MIB, connect, holds
from tests.support import eventually, pattern
from xferkit.store import record
from xferkit_plugins.mooncake import store

pytestmark = pytest.mark.system


@pytest.fixture
def stack():
    with services.loopback_only(), contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_master(stack):
    def start(*flags, **more):
        return stack.enter_context(contextlib.closing(services.Master(*flags, **more)))

    return start


def pages(count, prefix="k"):
    return {f"{prefix}{number}": pattern([MIB], seed=number) for number in range(count)}


def save_each(connector, values):
    for key, value in values.items():
        eventually(lambda one={key: value}: all(connector.save(one).result().values()))


def replicas_of(storage, key):
    return storage._client.store.get_replica_desc(f"xferkit/{record.name_of(key.encode())}")


def open_bare(stack, master):
    storage = xferkit.open_plugin("storage", "mooncake", master.options)
    return stack.enter_context(contextlib.closing(storage))


def test_records_that_were_spilled_to_disk_load(stack, start_master, tmp_path):
    master = start_master(f"--root_fs_dir={tmp_path}", "--default_kv_lease_ttl=2s")
    holder, values = master.add_memory(128 * MIB), pages(24)
    bare, connector = open_bare(stack, master), stack.enter_context(connect(master))
    assert all(connector.save(values).result().values())

    def on_disk(key):
        return [one.is_disk_replica() for one in replicas_of(bare, key)]

    eventually(lambda: all(any(on_disk(key)) for key in values))
    holder.terminate()
    eventually(lambda: all(on_disk(key) == [True] for key in values))
    # Together they are larger than the buffer that they are read through.
    region = xferkit.Region.allocate(24 * 3 * MIB)
    slots = [region.slot(3 * MIB * number, 3 * MIB) for number in range(24)]
    names = [record.name_of(key.encode()) for key in values]
    assert bare.read(names, slots) == [2 * MIB + 4096] * 24
    assert holds(connector, values) and connector.stats()["failures"] == 0


def test_a_record_with_two_replicas_outlives_one_holder(start_master):
    master = start_master("--client_ttl=3")
    holders, twice, once = [master.add_memory(128 * MIB) for _ in "ab"], pages(8), pages(24, "once")
    with connect(master, {"replicas": 2}) as careful, connect(master) as usual:
        assert all(careful.save(twice).result().values()) and all(
            usual.save(once).result().values()
        )
        holders[0].kill()
        eventually(lambda: not all(usual.contains(list(once))))
        eventually(lambda: holds(usual, twice))


@pytest.mark.parametrize("pin", ["soft", "hard"])
def test_pinned_records_stay_while_others_are_evicted(start_master, pin):
    master = start_master("--default_kv_lease_ttl=50ms")
    master.add_memory(32 * MIB)
    pinned, usual = pages(2, "pinned"), pages(2, "usual")
    with connect(master, {"pin": pin}) as pinning, connect(master) as connector:
        save_each(pinning, pinned)
        save_each(connector, usual | pages(32))
        assert connector.contains([*pinned, *usual]) == [True, True, False, False]


def test_hits_return_after_a_failover_between_two_masters(stack, start_master, tmp_path):
    port, peers = services.free_port(), f"http://127.0.0.1:{services.free_port()}"
    url = f"http://127.0.0.1:{port}"
    flags = [f"--data-dir={tmp_path}/etcd", f"--listen-client-urls={url}"]
    flags += [f"--advertise-client-urls={url}", f"--listen-peer-urls={peers}"]
    etcd = stack.enter_context(subprocess.Popen(["etcd", *flags], stderr=subprocess.DEVNULL))
    stack.callback(etcd.kill)
    eventually(lambda: services.listens(etcd, port))
    leader = start_master("--enable_ha", f"--etcd_endpoints=127.0.0.1:{port}")
    eventually(leader.is_serving, timeout=120)
    standby = start_master("--enable_ha", f"--etcd_endpoints=127.0.0.1:{port}")
    leader.add_memory(64 * MIB, master=(elector := f"etcd://127.0.0.1:{port}"))
    with connect(leader, {"master": elector}) as connector:
        helper = connector.stats()["plugins"]["mooncake"]["helper_pid"]
        save_each(connector, before := pages(2))
        assert holds(connector, before) and not standby.is_serving()
        leader.kill()
        assert connector.load(list(before)).result() == {}
        eventually(standby.is_serving, timeout=120)
        save_each(connector, after := pages(2, "after"))
        eventually(lambda: holds(connector, after))
        assert connector.stats()["plugins"]["mooncake"]["helper_pid"] == helper


def test_a_store_works_on_ipv6(start_master):
    master = start_master(host="::1")
    with connect(master, {"segment_size": "64MiB"}) as giver, connect(master) as other:
        assert all(other.save(values := pages(2)).result().values())
        assert holds(other, values) and holds(giver, values)


def test_the_client_runs_in_a_helper_without_torch_and_a_scheduler_gives_no_memory(master):
    config = xferkit.Config(storage="mooncake", mooncake=master.options | {"segment_size": "64MiB"})
    with xferkit.Connector(**config.for_lookups()) as scheduler, connect(master) as other:
        assert scheduler.contains(["k0"]) == [False]
        assert other.save(pages(1)).result() == {"k0": False}, "nobody has given memory"
        helper = scheduler.stats()["plugins"]["mooncake"]["helper_pid"]
        assert "libtorch" not in Path(f"/proc/{helper}/maps").read_text()


def test_a_record_that_is_touched_outlives_others(stack, start_master, monkeypatch):
    """As for a hit in a faster tier."""
    monkeypatch.setattr(store, "_FRESH_SECONDS", 0.01)
    master = start_master("--default_kv_lease_ttl=50ms")
    master.add_memory(32 * MIB)
    slot = xferkit.Region.allocate(MIB).slot(0, MIB)
    hot, cold, *others = (f"{number:064x}" for number in range(66))
    storage = open_bare(stack, master)
    assert storage.write([hot, cold], [slot] * 2) == [None] * 2
    for name in others:
        storage.touch([hot])
        eventually(lambda name=name: storage.write([name], [slot]) == [None])
        time.sleep(0.01)
    assert storage.contains([hot, cold]) == [True, False]
