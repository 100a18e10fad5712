import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import xferkit
from tests import cloud
from tests.plugins import late
from tests.services import free_port
from tests.support import eventually, pattern, poisoned, raw, same
from xferkit_plugins.mooncake import store

pytestmark = pytest.mark.system

MIB = 1 << 20
NAME = "a" * 64
VALUES = {
    "small": pattern([3, 5]),
    "page": pattern([MIB], seed=1),
    "several parts": pattern([5 * MIB + 1], seed=2),
}


def connect(master, options=(), **config):
    mooncake = master.options | dict(options)
    return xferkit.Connector(storage="mooncake", mooncake=mooncake, tier_rest=0.05, **config)


def holds(connector, values):
    loaded = connector.load(list(values)).result()
    return loaded.keys() == values.keys() and all(same(loaded[k], values[k]) for k in values)


class Spy:
    """Stands between a plugin and its real client. `hooks[name](real, *arguments)` takes a call."""

    def __init__(self, storage, **hooks):
        self.calls, self.hooks = [], hooks
        self._real, storage._client.store = storage._client.store, self

    def __getattr__(self, name):
        real = getattr(self._real, name)

        def call(*arguments):
            self.calls.append((name, arguments))
            return (
                self.hooks.pop(name)(real, *arguments) if name in self.hooks else real(*arguments)
            )

        return call


@pytest.fixture
def bare(master):
    """Two bare plugin objects, and slots that hold two versions of a record and room for one."""
    master.add_memory(64 * MIB)
    first, second = (xferkit.open_plugin("storage", "mooncake", master.options) for _ in range(2))
    region = xferkit.Region.allocate(3 * MIB)
    slots = [region.slot(n * MIB, MIB) for n in range(3)]
    for seed, slot in enumerate(slots):
        slot.view[:] = raw(pattern([MIB // 2], seed=seed))
    yield first, second, slots
    first.close()
    second.close()


def test_it_conforms(master, tmp_path):
    master.add_memory(1024 * MIB)
    (tmp_path / "config.json").write_text(json.dumps({"mooncake": master.options}))
    command = ["conformance", "mooncake", "--hook", "storage", "--config", tmp_path / "config.json"]
    # Most of the time goes by while clients close, so more rules than cores run at once.
    command += ["--parallel=4", "--timeout=60"]
    run = subprocess.run(
        [sys.executable, "-m", "xferkit", *command], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout


def test_connectors_share_replace_and_delete_values(master):
    with connect(master, {"segment_size": "64MiB"}) as giver, connect(master) as other:
        assert all(other.save(VALUES).result().values())
        assert holds(giver, VALUES) and holds(other, VALUES)
        # Far more than the segment, all under leases: no version may be kept beside the next.
        for seed in range(12):
            changed = {key: pattern([2 * MIB + seed // 2], seed=seed) for key in VALUES}
            assert all(other.save(changed).result().values())
            assert holds(giver, changed)
        giver.delete(VALUES)
        assert other.contains(VALUES) == [False] * 3
        assert giver.stats()["corrupt"] == other.stats()["failures"] == 0


def test_a_batch_is_two_calls_each_way_straight_from_the_slots(bare):
    storage, _, slots = bare
    names, spy = [digit * 64 for digit in "123"], Spy(storage)
    assert storage.contains(names) == [False] * 3
    assert [name for name, _ in spy.calls] == ["batch_is_exist"]
    assert storage.write(names, slots) == [None] * 3
    assert storage.read(names, slots) == [MIB] * 3
    calls = [call for call in spy.calls[1:] if call[0] != "register_buffer"]
    expected = ["batch_remove", "batch_put_from", "batch_get_into", "batch_get_into"]
    assert [name for name, _ in calls] == expected
    assert calls[1][1][1] == calls[2][1][1] == [slot.address for slot in slots]


@pytest.mark.parametrize("change", ["write", "delete"])
def test_a_record_that_is_replaced_under_a_read_is_a_miss(bare, change):
    reader, writer, (old, new, out) = bare
    writer.write([NAME], [old])

    def torn(real, *arguments):
        sizes = real(*arguments)
        assert (writer.write([NAME], [new]) if change == "write" else writer.delete([NAME])) == [
            None
        ]
        out.view[-100:] = new.view[-100:]
        return sizes

    Spy(reader, batch_get_into=torn)
    assert reader.read([NAME], [out]) == [None]
    if change == "delete":
        writer.write([NAME], [new])
    assert reader.read([NAME], [out]) == [MIB]
    assert out.view == new.view


def test_a_seal_that_was_taken_over_from_a_rival_still_outlasts_a_slow_read(bare):
    reader, writer, (old, new, out) = bare
    writer.write([NAME], [old])
    rival, seal = reader._client.store, f"xferkit/{NAME}/seal"

    def with_a_rival_in_the_next(real, *arguments):
        spy.hooks["batch_upsert_from"] = after_a_rival_has_begun
        return real(*arguments)

    def after_a_rival_has_begun(real, *arguments):
        assert rival.batch_remove([seal], True) == rival.batch_put_session_start([seal], [8]) == [0]
        return real(*arguments)

    def torn(real, *arguments):
        sizes = real(*arguments)
        assert writer.write([NAME], [new]) == writer.write([NAME], [new]) == [None]
        out.view[-100:] = new.view[-100:]
        return sizes

    spy = Spy(writer, batch_upsert_from=with_a_rival_in_the_next)
    Spy(reader, batch_get_into=torn)
    assert reader.read([NAME], [out]) == [None] and not spy.hooks


def test_an_error_of_a_lookup_or_of_a_seal_is_a_failure_and_no_miss(bare):
    storage, _, (slot, _, room) = bare
    assert storage.write([NAME], [slot]) == [None]
    spy = Spy(storage, batch_is_exist=lambda real, keys: [-1])
    with pytest.raises(OSError, match="error -1"):
        storage.contains([NAME])

    def fail_the_next(real, *arguments):
        spy.hooks["batch_get_into"] = lambda *_: [-800]
        return real(*arguments)

    spy.hooks["batch_get_into"] = fail_the_next
    assert "the transfer failed" in str(storage.read([NAME], [room])[0])


def test_a_write_takes_over_from_a_writer_that_died(bare, monkeypatch):
    dead, writer, (_, new, out) = bare
    monkeypatch.setattr(store, "_RIVAL_WAIT", 0.05)
    assert dead._client.store.batch_put_session_start([f"xferkit/{NAME}"], [MIB]) == [0]
    assert writer.read([NAME], [out]) == [None]
    assert writer.write([NAME], [new]) == [None]
    assert writer.read([NAME], [out]) == [MIB]
    assert out.view == new.view


def test_a_transfer_that_mooncake_gave_up_on_is_ended_before_the_call_returns(bare, monkeypatch):
    storage, _, (old, _, out) = bare
    storage.write([NAME], [old])
    client, entered, leave = storage._client, threading.Event(), threading.Event()

    def slow(real, *arguments):
        entered.set()
        assert leave.wait(30)
        return real(*arguments)

    Spy(storage, batch_get_into=lambda *_: [-800], batch_is_exist=slow)
    with ThreadPoolExecutor(2) as threads, monkeypatch.context() as patch:
        patch.setattr(store, "_GIVES_UP_AFTER", 0)
        lookup = threads.submit(storage.contains, [NAME])
        assert entered.wait(30)
        read = threads.submit(storage.read, [NAME], [out])
        eventually(lambda: client.retired)
        assert not read.done() and not client.closed.is_set()
        leave.set()
        assert lookup.result() == [True]
        with pytest.raises(xferkit.TransferError, match="stuck"):
            read.result()
    assert client.closed.is_set()
    assert storage.read([NAME], [out]) == [MIB]
    assert out.view == old.view


def test_a_frozen_or_dead_holder_is_a_miss(master):
    holder = master.add_memory(64 * MIB)
    values, into = {"page": VALUES["page"]}, {"page": poisoned([MIB])}
    with connect(master, tier_timeout=1) as connector:
        eventually(lambda: connector.save(values).result()["page"])
        holder.send_signal(signal.SIGSTOP)
        os.waitpid(holder.pid, os.WUNTRACED)
        assert connector.load(["page"], into).result() == {}
        assert connector.stats()["quarantined_bytes"] > 0
        holder.send_signal(signal.SIGCONT)
        eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
        eventually(lambda: holds(connector, values))
        holder.kill()
        holder.wait()
        assert connector.load(["page"], into).result() == {}
        assert same(into["page"], poisoned([MIB]))


def relay_to(port, pipe):
    """In a process of its own, since Mooncake holds the GIL while it starts and closes."""
    relay = cloud.Relay(port)
    relay.stall(late.NAME.encode(), [2])  # After the removal and the put's start.
    pipe.send(relay.port)
    pipe.recv()
    pipe.send(len(relay.stalled))
    relay.release()


@pytest.mark.parametrize("later", [b"newer", None])
def test_a_put_whose_end_reaches_the_master_late_undoes_no_later_change(master, monkeypatch, later):
    monkeypatch.setenv("MC_RPC_TIMEOUT_MS", "1000")
    master.add_memory(64 * MIB)
    pipe, theirs = multiprocessing.Pipe()
    relay = multiprocessing.get_context("spawn").Process(
        target=relay_to, args=(master.port, theirs), daemon=True
    )
    relay.start()
    with (
        late.opened("mooncake", master.options | {"master": f"127.0.0.1:{pipe.recv()}"}) as slow,
        late.opened("mooncake", master.options) as other,
    ):
        with pytest.raises(ConnectionError):
            late.change(slow, b"late")
        assert late.change(other, later) == [None]
        pipe.send("release")
        assert pipe.recv() == 1
        relay.join(30)
        assert relay.exitcode == 0 and late.stored(other) == later


def test_a_restarted_master_is_used_again(master):
    with connect(master, {"segment_size": "64MiB"}, tier_timeout=1) as connector:
        eventually(lambda: all(connector.save(VALUES).result().values()))
        master.kill()
        assert connector.load(list(VALUES)).result() == {}
        assert not any(connector.save(VALUES).result().values())
        assert connector.stats()["failures"] > 0
        master.start()
        eventually(lambda: all(connector.save(VALUES).result().values()), timeout=60)
        eventually(lambda: holds(connector, VALUES))


def test_a_full_store_evicts_and_an_empty_one_says_how_to_add_memory(master, caplog):
    with connect(master) as connector:
        assert connector.save({"a": VALUES["page"]}).result() == {"a": False}
        assert "segment_size" in caplog.text
        master.add_memory(32 * MIB)
        for number in range(32):
            values = {f"k{number}": VALUES["page"]}
            eventually(lambda values=values: all(connector.save(values).result().values()))
        assert holds(connector, values)


def test_a_bad_setup_names_the_cause_and_the_fix(master, monkeypatch):
    with pytest.raises(xferkit.Unavailable, match=r"cannot reach mooncake_master.*Start it"):
        connect(master, {"master": f"127.0.0.1:{free_port()}"})
    with pytest.raises(xferkit.ConfigError, match=r"mooncake\.master is not set"):
        connect(master, {"master": None})
    for bad in ("127.0.0.1", "127.0.0.1:x", "http://127.0.0.1:80", ":1", "etcd://", "a:1;b:2"):
        with pytest.raises(xferkit.ConfigError, match="must be HOST:PORT"):
            connect(master, {"master": bad})
    with pytest.raises(xferkit.Unavailable, match="RDMA"):
        connect(master, {"protocol": "rdma", "device": "absent"})
    with pytest.raises(xferkit.Unavailable, match="cannot reach etcd at"):
        connect(master, {"master": f"etcd://127.0.0.1:{free_port()}, 127.0.0.1:{free_port()}"})
    with pytest.raises(xferkit.ConfigError, match="MC_REDIS_PASSWORD") as refusal:
        connect(master, {"master": "redis://:hunter2@127.0.0.1:1"})
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(xferkit.ConfigError, match=r"mooncake\.replicas must be from 1"):
        connect(master, {"replicas": 0})
    monkeypatch.setenv("MC_RPC_TIMEOUT_MS", "200")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(xferkit.Unavailable, match=r"cannot join the store.*--rpc_port"),
    ):
        connect(master, {"master": f"127.0.0.1:{silent.getsockname()[1]}"})
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(xferkit.Unavailable, match=r"cannot import mooncake\.store.*Install"):
        connect(master, helpers=False)
