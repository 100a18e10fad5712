"""Nothing that a program does around its pushes may wedge a connector, or lose a push."""

import inspect
import itertools
import os
import signal
import subprocess
import sys
import threading

import attrs
import pytest
import torch

import xferkit
from tests.push.driver.test_listener import assert_serves
from tests.push.party import MIB, PATIENCE
from tests.support import eventually, pattern, poisoned, same
from xferkit import DeadlineExceeded, TransferError
from xferkit.runtime.loop import Loop
from xferkit_plugins.host import HostStaging

VALUE = pattern((64,))
LARGE = pattern((MIB,), torch.uint8)


def interrupt_at(step, action):
    """Presses Ctrl-C at the action's nth chance. False if it has fewer. Python runs a signal's
    handler as a function begins, and after a call has returned."""
    chances, home = itertools.count(), os.path.dirname(xferkit.__file__)

    def watch(frame, event, _):
        is_chance = event != "c_call" and frame.f_code.co_filename.startswith(home)
        if is_chance and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(chances) == step:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    return False


@pytest.mark.parametrize("call", ["push", "send", "receive", "cancel", "abandon", "stats"])
def test_ctrl_c_at_any_point_of_a_call_leaves_both_connectors_sound(connect, call):
    rx, tx = connect(transport="shm", listen="127.0.0.1:0"), connect(transport="shm")
    lost_futures = 0
    for step in itertools.count():
        id, receives = str(step), []
        if call in ("send", "cancel", "abandon"):
            ticket = tx.reserve(id, VALUE.shape, VALUE.dtype, to=rx.address, request=id)
            eventually(lambda: rx.stats()["pool_used_bytes"])
        action = {
            "push": lambda: tx.push(id, VALUE, to=rx.address),  # noqa: B023
            "send": lambda: ticket.send(VALUE),  # noqa: B023
            "receive": lambda: receives.append(rx.receive(id)) or receives[0].cancel(),  # noqa: B023
            "cancel": lambda: tx.cancel(id),  # noqa: B023
            "abandon": lambda: ticket.future.abandon(),  # noqa: B023
            "stats": lambda: (tx.stats(), rx.stats()),
        }[call]
        interrupted = interrupt_at(step, action)
        if call in ("cancel", "abandon"):
            assert ticket.cancel()
            id += " again"
        assert all(receive.cancel() for receive in receives)
        if rx.stats()["pending_receives"]:  # It came as the future was being returned.
            lost_futures += 1
            tx.push(id, VALUE, to=rx.address).result(PATIENCE)
        else:
            tx.push(id, VALUE, to=rx.address).result(PATIENCE)
            assert same(rx.receive(id).result(PATIENCE), VALUE)
        eventually(lambda: not rx.stats()["pool_used_bytes"])
        if not interrupted:
            break
    assert lost_futures <= 3  # One for each function that hands the future on.
    assert step > 5 and tx.stats()["pending_pushes"] == rx.stats()["pending_receives"] == 0


@pytest.mark.parametrize("call", ["save", "load", "poll", "result", "cancel"])
def test_ctrl_c_at_any_point_of_a_call_leaves_a_store_sound(tmp_path, call):
    with xferkit.Connector(storage="file", file={"path": str(tmp_path)}) as connector:
        connector.save({"a": VALUE}).result(PATIENCE)
        for step in itertools.count(0, 3):
            load = connector.load(["a"])
            action = {
                "save": lambda: connector.save({"a": VALUE}),
                "load": lambda: connector.load(["a"]),
                "poll": connector.poll,
                "result": load.result,
                "cancel": load.cancel,
            }[call]
            interrupted = interrupt_at(step, action)
            assert same(connector.load(["a"]).result(PATIENCE)["a"], VALUE)
            eventually(lambda: not (connector._store._jobs or connector.stats()["pool_used_bytes"]))
            if not interrupted:
                break
        assert step > 0


def test_no_call_touches_a_signal_handler_or_turns_the_loop_on_the_main_thread(tx, rx, monkeypatch):
    turners, turn = set(), Loop._turn
    monkeypatch.setattr(
        Loop, "_turn", lambda *a: turners.add(threading.current_thread()) or turn(*a)
    )
    with monkeypatch.context() as patch:
        patch.delattr("_signal.signal")
        assert_serves(tx, rx)
    assert turners and threading.main_thread() not in turners


def test_ctrl_c_while_close_waits_still_ends_every_push_and_thread(connect, unused_address):
    before = set(threading.enumerate())
    tx = connect()
    future = tx.push("id", VALUE, to=unused_address)

    def interrupt(_, frame):
        while frame and frame.f_code.co_name != "wait_for":
            frame = frame.f_back
        if frame:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        with pytest.raises(KeyboardInterrupt):
            tx.close()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert future.cancelled()
    eventually(lambda: set(threading.enumerate()) <= before)


def run(script, *arguments):
    command = [sys.executable, "-c", f"if True:\n{script}", *arguments]
    subprocess.run(command, check=True, timeout=3 * PATIENCE)


def test_a_forked_child_is_refused_all_that_its_parent_was_handed_and_keeps_no_port():
    run("""
        import os, pytest, torch, xferkit
        rx, value = xferkit.Connector(transport="tcp", listen="127.0.0.1:0"), torch.ones(9)
        ticket, waiting = rx.reserve("id", [9], value.dtype, to=rx.address), rx.receive("id")
        (checked, say_checked), (may_end, say_end) = os.pipe(), os.pipe()
        with rx._transport().control.loop._lock:  # The child's copy of this lock is never released.
            if not os.fork():
                ticket.future.abandon()
                for call in (lambda: ticket.send(value), ticket.cancel, waiting.result):
                    with pytest.raises(xferkit.InputError, match="forked"):
                        call()
                os.write(say_checked, b"!")
                os.read(may_end, 1)
                os._exit(0)
        os.close(say_checked)
        assert os.read(checked, 1)
        ticket.send(value)
        assert torch.equal(waiting.result(), value)
        address = rx.address
        rx.close()
        xferkit.Connector(transport="tcp", listen=address).close()
        os.write(say_end, b"!")
    """)


def test_a_forked_child_holds_no_port_even_if_its_parent_never_closes():
    run("""
        import os, psutil, xferkit
        rx = xferkit.Connector(transport="tcp", listen="127.0.0.1:0")
        assert len(psutil.Process().net_connections()) >= 2
        if not (child := os.fork()):
            os._exit(len(psutil.Process().net_connections()))
        assert os.waitpid(child, 0)[1] == 0
        rx.introduce(b"card")
        assert rx.greet(rx.address) == b"card"
    """)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_first_push_arrives_at_an_exit_that_refuses_new_threads(connect, transport):
    rx = connect(transport=transport, listen="127.0.0.1:0")
    script = """
        import atexit, sys, threading, torch, xferkit
        tx = xferkit.Connector(transport=sys.argv[1], timeout=60)

        def refuse(_):  # As Python 3.12 does.
            raise RuntimeError("can't create new thread at interpreter shutdown")

        def push():
            threading.Thread.start = refuse
            tx.push("id", torch.ones(1 << 19), to=sys.argv[2].replace("127.0.0.1", "localhost"))

        atexit.register(push)
    """
    run(script, transport, rx.address)
    assert list(rx.arrivals()) == ["id"]
    assert rx.receive("id").result(PATIENCE).all()


def test_a_push_arrives_from_a_child_of_multiprocessing_that_never_closes(rx):
    script = """
        import multiprocessing, sys, torch, xferkit

        def push():
            global tx
            tx = xferkit.Connector(transport="tcp", timeout=60)
            tx.reserve("never sent", [1], torch.uint8, to=sys.argv[1])
            tx.push("id", torch.zeros(1 << 21, dtype=torch.uint8), to=sys.argv[1])

        multiprocessing.get_context("fork").Process(target=push).start()
    """
    run(script, rx.address)
    assert list(rx.arrivals()) == ["id"]


def test_slow_callbacks_hold_up_no_push_and_no_deadline(tx, rx):
    go_on, entered = threading.Event(), []

    def dawdle(what):
        entered.append(what)
        go_on.wait(3 * PATIENCE)

    rx.watch_arrivals(dawdle)
    tx.push("unasked", VALUE, to=rx.address)
    for id, value in (("a", VALUE), ("b", LARGE), ("c", LARGE)):
        ticket = tx.reserve(id, value.shape, value.dtype, to=rx.address)
        for future in (ticket.future, rx.receive(id)):
            future.add_done_callback(dawdle)
        ticket.send(value)
    eventually(lambda: len(entered) == 7)
    assert_serves(tx, rx)
    assert isinstance(rx.receive("late", timeout=0.05).exception(PATIENCE), DeadlineExceeded)
    go_on.set()


@pytest.fixture
def stuck_copy(monkeypatch):
    """Makes every copy of a strided value wait. Gives the events "begun" and "go on"."""
    begun, go_on = threading.Event(), threading.Event()
    for name in ("gather", "scatter"):

        def dawdle(*arguments, real=getattr(HostStaging, name)):  # noqa: B008
            begun.set()
            go_on.wait(PATIENCE)
            real(*arguments)

        monkeypatch.setattr(HostStaging, name, dawdle)
    yield begun, go_on
    go_on.set()


@pytest.mark.parametrize("side", ["push", "receive"])
def test_abandon_and_close_do_not_wait_for_a_stuck_copy(tx, rx, stuck_copy, side):
    begun, go_on = stuck_copy
    if side == "push":
        connector, future = tx, tx.push("id", LARGE[::2], to=rx.address)
    else:
        connector, future = rx, rx.receive("id", torch.empty_like(LARGE))
        tx.push("id", LARGE, to=rx.address)
    assert begun.wait(PATIENCE)
    future.abandon()
    assert not future.done()
    pushes = connector._transport()
    for driver in filter(None, (pushes._sender, pushes._receiver)):
        driver._settings = attrs.evolve(driver._settings, timeout=0.1)
    connector.close()
    assert not future.done()
    go_on.set()
    eventually(future.cancelled)


class Stream:
    """A fence that passes when it is told to."""

    passed = False

    def query(self):
        return self.passed


def test_receives_behind_a_busy_stream_hold_up_no_other_and_leave_their_values_alone(
    tx, rx, monkeypatch
):
    stream, destinations = Stream(), [poisoned(VALUE.shape) for _ in range(5)]
    with monkeypatch.context() as patch:
        patch.setattr(HostStaging, "fence", lambda *_: stream)
        waiting = [rx.receive(str(n), into) for n, into in enumerate(destinations)]
        hasty = rx.receive("hasty", poisoned(VALUE.shape), timeout=0.05)
    for id in (*"01234", "hasty"):
        tx.push(id, VALUE, to=rx.address)
    tx.push("other", LARGE, to=rx.address)
    assert same(rx.receive("other").result(PATIENCE), LARGE)
    assert isinstance(hasty.exception(PATIENCE), DeadlineExceeded)
    assert all(same(into, poisoned(VALUE.shape)) for into in destinations)
    stream.passed = True
    assert all(same(future.result(PATIENCE), VALUE) for future in waiting)
    assert same(rx.receive("hasty").result(PATIENCE), VALUE)


def test_a_stream_that_fails_fails_its_receive(rx, monkeypatch):
    monkeypatch.setattr(Stream, "query", lambda _: 1 / 0)
    monkeypatch.setattr(HostStaging, "fence", lambda *_: Stream())
    with pytest.raises(TransferError, match="receive 'id': the caller's stream failed"):
        rx.receive("id", poisoned(VALUE.shape)).result(PATIENCE)
