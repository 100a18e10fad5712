"""Work that is in flight when a connector closes, or when its process ends."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import threading

import pytest
import torch

import xferkit
from tests.store.tiers import far, holds, tier
from tests.support import eventually, pattern

VALUE = {"a": pattern([100])}


def test_closing_gives_up_on_a_stuck_save_and_ends_its_future(connect):
    connector, gate = connect("far", timeout=0.2), far.stall("write")
    save = connector.save(VALUE)
    connector.close()
    assert concurrent.futures.wait([save], 30).done and far.closed
    gate.set()


def test_closing_removes_an_older_value_even_if_the_loop_is_late(connect, monkeypatch):
    monkeypatch.setattr("xferkit.store.changes._FIRST_PAUSE", 600)
    connector = connect()
    connector.save(VALUE).result()
    far.down = True
    connector.save({"a": pattern([100], seed=1)}).result()
    far.down = False
    eventually(lambda: tier(connector, "far")["up"])
    loop = connector._store._tiers.loop
    post = loop.post
    loop.post = lambda action: threading.Timer(0.1, post, [action]).start()
    assert far.records
    connector.close()
    assert not far.records


def test_every_future_ends_when_another_thread_closes_the_connector(connect):
    for _ in range(10):
        connector, futures = connect("far", pool_size="8MiB"), []

        def keep_saving(connector=connector, futures=futures):
            with contextlib.suppress(xferkit.InputError):
                while True:
                    futures.append(connector.save(VALUE))

        savers = [threading.Thread(target=keep_saving) for _ in range(3)]
        for saver in savers:
            saver.start()
        eventually(futures.copy)
        before = futures.copy()
        connector.close()
        for saver in savers:
            saver.join()
        assert not concurrent.futures.wait(futures, 30).not_done
        assert all(save.result() == {"a": True} for save in before)


def test_a_ctrl_c_while_closing_waits_still_releases_everything(connect):
    connector, gate = connect("far", timeout=600, tier_timeout=600), far.stall("read")
    load = connector.load(["a"])
    assert far.waiting.wait(30)
    main = threading.get_ident()

    def interrupt():
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "backoff")
        signal.pthread_kill(main, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            connector.close()
    finally:
        signal.signal(signal.SIGUSR1, usual)
        gate.set()
    assert load.cancelled() and far.closed


def test_a_done_callback_may_use_and_close_its_connector(connect):
    connector, seen = connect("far"), []
    gate = far.stall("write")
    connector.save(VALUE).add_done_callback(
        lambda _: seen.extend([holds(connector, VALUE), connector.close()])
    )
    gate.set()
    assert eventually(lambda: seen) == [True, None]


def test_saves_are_kept_at_exit_in_a_child_process_and_beside_a_thread_that_never_rests(root):
    program = """
import multiprocessing, sys, threading, torch, xferkit

def save(name):
    global connector
    connector = xferkit.Connector(file={"path": sys.argv[1]}, pool_size="8MiB")
    connector.save({f"{name} {number}": torch.ones(16384) for number in range(100)})

def keep_busy():
    try:
        last = connector.save({"busy": torch.ones(1)})
        while True:
            last, _ = connector.save({"busy": torch.ones(1)}), last.exception()
    except xferkit.InputError:
        pass

child = multiprocessing.get_context("fork").Process(target=save, args=["child"])
child.start()
child.join()
save("parent")
threading.Thread(target=keep_busy, daemon=True).start()
"""
    subprocess.run([sys.executable, "-c", program, root], check=True, timeout=120)
    keys = [f"{name} {number}" for name in ("child", "parent") for number in range(100)]
    with xferkit.Connector(file={"path": root}, helpers=False) as connector:
        assert holds(connector, dict.fromkeys(keys, torch.ones(16384)))
