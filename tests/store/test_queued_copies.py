"""The core's side of staging that queues its copies, as on a GPU. The device is a stand-in."""

import concurrent.futures
import threading
import time

import pytest
import torch

import xferkit
from tests.store.late_staging import Copy, device
from tests.store.tiers import far, holds, tier
from tests.support import eventually, pattern, poisoned, same

BLOCKS = 120
SHAPE = (3, BLOCKS, 20_000)
SOURCE = pattern(SHAPE)


def blocks(tensor):
    values = xferkit.PagedCache(list(tensor)).blocks(range(BLOCKS)).split(1)
    return {str(key): value for key, value in enumerate(values)}


@pytest.fixture(params=["memory", "far", "memory+far"])
def connect_late(request, connect):
    storage = request.param.split("+")
    return lambda **config: connect(storage, staging="late", pool_size="16MiB", **config)


def poll(connector, future):
    eventually(lambda: connector.poll() or future.done())


def poll_once(connector, future):
    connector.poll()
    assert concurrent.futures.wait([future], 30).done


def wait_briefly(connector, future):
    with pytest.raises(TimeoutError):
        future.result(0.001)
    device.link.set()
    assert concurrent.futures.wait([future], 30).done


def wait_on_two_threads(connector, future):
    other = threading.Thread(target=future.result)
    other.start()
    future.result(30)
    other.join()


@pytest.mark.parametrize("wait", [poll, poll_once, wait_briefly, wait_on_two_threads])
def test_copies_that_end_in_any_order_give_exact_bytes_however_the_caller_waits(connect_late, wait):
    connector, target = connect_late(), poisoned(SHAPE)
    for start in (
        lambda: connector.save(blocks(SOURCE)),
        lambda: connector.load(blocks(target), blocks(target)),
    ):
        if wait is wait_briefly:
            device.link.clear()
        wait(connector, future := start())
        assert len(future.result(0)) == BLOCKS
    assert same(target, SOURCE)
    assert sorted(device.ended) == device.planned and len(device.planned) > 4


@pytest.mark.parametrize("interruptible", [True, False])
def test_the_main_thread_does_the_work_only_if_no_ctrl_c_can_come(
    connect, monkeypatch, interruptible
):
    connector, threads = connect("memory", staging="late", interruptible=interruptible), set()
    query = Copy.query
    monkeypatch.setattr(
        Copy, "query", lambda copy: threads.add(threading.current_thread()) or query(copy)
    )
    target = poisoned(SHAPE)
    connector.save(blocks(SOURCE)).result()
    connector.load(blocks(target), blocks(target)).result()
    assert same(target, SOURCE)
    assert (threading.main_thread() in threads) is not interruptible


def test_no_copy_starts_before_the_callers_stream_has_got_there(connect_late):
    connector, tensor = connect_late(), poisoned(SHAPE)
    device.stream.clear()
    save = connector.save(blocks(tensor))
    assert not concurrent.futures.wait([save], 0.1).done and not device.started
    tensor.copy_(SOURCE)
    device.stream.set()
    save.result()
    device.stream.clear()
    device.started.clear()
    load = connector.load(blocks(tensor), blocks(tensor))
    assert not concurrent.futures.wait([load], 0.1).done and not device.started
    tensor.zero_()
    device.stream.set()
    load.result()
    assert same(tensor, SOURCE)


@pytest.mark.parametrize("end", ["cancel", "timeout", "error"])
def test_a_save_that_never_starts_its_copies_gives_all_its_room_back(connect_late, end):
    connector = connect_late(timeout=0.2 if end == "timeout" else 30)
    if end == "error":
        device.error = RuntimeError("out of memory")
    else:
        device.stream.clear()
    save = connector.save(blocks(SOURCE))
    if end == "cancel":
        assert not concurrent.futures.wait([save], 0.05).done and save.cancel()
    else:
        with pytest.raises(RuntimeError if end == "error" else xferkit.DeadlineExceeded):
            save.result()
    device.error = None
    device.stream.set()
    eventually(lambda: connector.stats()["pool_used_bytes"] == 0)
    eventually(lambda: not connector.stats()["plugins"].get("memory", {}).get("used_bytes"))
    assert not device.started and not any(connector.contains(blocks(SOURCE)))


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_cancel_ends_only_with_the_copies_that_were_queued(connect_late, call):
    connector, values = connect_late(), blocks(SOURCE.clone())
    connector.save(values).result()
    device.link.clear()
    future = connector.save(values) if call == "save" else connector.load(values, values)
    eventually(lambda: len(device.started) > len(device.ended))
    future.abandon()
    assert not concurrent.futures.wait([future], 0.1).done and not future.values_free
    device.link.set()
    assert future.cancel()
    assert sorted(device.ended) == sorted(device.started)


def test_closing_gives_up_on_a_hung_copy_although_a_silent_tier_keeps_failing(connect):
    connector = connect(("memory", "far"), staging="late", timeout=1)
    far.down, far.silence = True, 0.3
    assert connector.contains(["a"]) == [False]
    device.link.clear()
    connector.save(blocks(SOURCE))
    eventually(lambda: device.started)
    closing = threading.Thread(target=connector.close)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()


def test_only_a_load_that_finds_the_device_idle_begins_with_a_short_copy(connect):
    connector, values = connect("memory", staging="late"), blocks(pattern((1, BLOCKS, 100)))
    connector.save(values).result()
    device.link.clear()
    before = len(device.planned)
    loads = [connector.load(values, values) for _ in range(3)]
    eventually(lambda: len(device.started) >= before + 5)
    device.link.set()
    assert all(len(load.result()) == BLOCKS for load in loads)
    assert len(device.planned) - before == 3 + 1 + 1


def test_a_record_that_the_device_still_reads_is_not_reused(connect):
    connector, target = connect("memory", staging="late", hub="20MiB"), poisoned(SHAPE)
    connector.save(blocks(SOURCE)).result()
    device.link.clear()
    first = {"0": blocks(target)["0"]}
    load = connector.load(first, first)
    eventually(lambda: len(device.started) > len(device.ended))
    other = connect("memory", hub="20MiB")
    other.delete(["0"])
    other.save({f"other {key}": torch.zeros(30_000) for key in range(400)}).result()
    device.link.set()
    assert load.result() and same(target[:, 0], SOURCE[:, 0])


def test_a_record_that_the_device_finds_damaged_is_a_miss(connect):
    connector, target = connect("far", staging="late"), poisoned(SHAPE)
    connector.save(blocks(SOURCE)).result()
    data = far.records[name := connector.record_name("7")]
    far.records[name] = data[:-1] + bytes([data[-1] ^ 1])
    assert blocks(target).keys() - connector.load(blocks(target), blocks(target)).result() == {"7"}
    expected = SOURCE.clone()
    expected[:, 7] = poisoned(SHAPE)[:, 7]
    assert same(target, expected) and tier(connector, "far")["corrupt"] == 1


def test_a_copy_that_outlasts_its_connector_keeps_its_memory_and_ends_its_future(connect):
    connector, value = connect("memory", staging="late", timeout=0.2), {"a": pattern([100])}
    connect("memory").save(value).result()
    device.link.clear()
    load = connector.load(["a"], {"a": poisoned([100])})
    eventually(lambda: device.started)
    connector.close()
    assert not load.done()
    device.link.set()
    assert concurrent.futures.wait([load], 30).done and load.cancelled()
    eventually(lambda: not any(one.name == "xferkit-close" for one in threading.enumerate()))
    assert holds(connect("memory"), value)


def test_a_layer_is_announced_before_the_last_copy_has_been_started(connect, monkeypatch):
    connector = connect(["memory"], staging="late", hub="120MiB")
    value = {"a": xferkit.PagedCache(list(torch.ones(7, 1, 1 << 20))).blocks([0])}
    assert all(connector.save(value).result().values())
    start, started = Copy.start, []

    def slow_start(copy):
        time.sleep(0.05)
        start(copy)

    monkeypatch.setattr(Copy, "start", slow_start)
    connector.load(value, value, on_layer=lambda _: started.append(len(device.started))).result()
    assert len(started) == 7 and started[0] < len(device.started)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_pushes_go_through_the_same_queued_copies(connect, transport):
    config = {"transport": transport, "staging": "late", "pool_size": "4MiB"}
    with xferkit.Connector(listen="127.0.0.1:0", **config) as connector:
        target = poisoned(SHAPE)
        received = connector.receive("id", target)
        connector.push("id", SOURCE, to=connector.address).result(30)
        assert received.result(30) is target and same(target, SOURCE)
    assert sorted(device.ended) == device.planned and len(device.planned) > 4
