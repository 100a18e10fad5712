"""Greetings and small messages."""

import contextlib
import gc
import itertools
import threading

import pytest
import torch

import xferkit
from tests.push.party import PATIENCE, TIMEOUT
from tests.support import eventually
from xferkit import ConfigError, DeadlineExceeded, InputError, TransferError
from xferkit.push import messenger
from xferkit.push.driver.listener import Gate
from xferkit.push.messenger import Messenger
from xferkit.push.protocol.messages import MAX_SMALL_MESSAGE_BYTES


@pytest.fixture
def start(clock):
    with contextlib.ExitStack() as stack:
        yield lambda **config: stack.enter_context(Messenger(**{"timeout": TIMEOUT} | config))


def listening(start, listen="127.0.0.1:0", **config):
    one, heard = start(listen=listen, **config), []
    one.watch(heard.append)
    return one, heard


def test_messages_arrive_once_and_in_order_even_before_anyone_watches(start):
    rx, tx, heard = start(listen="127.0.0.1:0", secret="s"), start(secret="s"), []
    messages = [b"", bytes(MAX_SMALL_MESSAGE_BYTES), *(b"%d" % number for number in range(100))]
    for future in [tx.send(rx.address, message) for message in messages]:
        assert future.result(PATIENCE) is None
    rx.watch(heard.append)
    eventually(lambda: len(heard) >= len(messages))
    assert heard == messages


def test_lost_messages_and_lost_receipts_are_repeated(start, monkeypatch):
    admit, send, frames, receipts = Gate.admit, Gate.send, itertools.count(), itertools.count()
    monkeypatch.setattr(Gate, "admit", lambda *a: next(frames) not in (3, 9) and admit(*a))
    monkeypatch.setattr(Gate, "send", lambda *a: next(receipts) < 6 or send(*a))
    (rx, heard), tx, messages = listening(start), start(), [b"%d" % n for n in range(6)]
    for future in [tx.send(rx.address, message) for message in messages]:
        future.result(PATIENCE)
    eventually(lambda: len(heard) >= len(messages))
    assert heard == messages


def test_a_peer_that_restarts_gets_what_follows(start):
    (rx, _), tx = listening(start), start()
    tx.send(address := rx.address, b"before").result(PATIENCE)
    rx.close()
    future = tx.send(address, b"after")
    _, heard = listening(start, address)
    future.result(PATIENCE)
    assert eventually(lambda: heard) == [b"after"]


def test_a_message_to_nobody_fails_by_its_deadline_and_the_next_still_goes(
    start, unused_address, clock
):
    tx = start()
    lost = tx.send(unused_address, b"lost")
    clock.skip()
    with pytest.raises(DeadlineExceeded, match=f"{unused_address} took no message"):
        lost.result(PATIENCE)
    _, heard = listening(start, unused_address)
    tx.send(unused_address, b"next").result(PATIENCE)
    assert eventually(lambda: heard) == [b"next"]


def test_a_messenger_that_reads_nothing_holds_its_senders_back(start, monkeypatch):
    monkeypatch.setattr(messenger, "_MAX_UNREAD", 1)
    rx, tx, heard = start(listen="127.0.0.1:0"), start(), []
    first, second = tx.send(rx.address, b"1"), tx.send(rx.address, b"2")
    first.result(PATIENCE)
    with pytest.raises(TimeoutError):
        second.result(0.1)
    rx.watch(heard.append)
    second.result(PATIENCE)
    eventually(lambda: heard == [b"1", b"2"])


def test_messengers_and_connectors_greet_each_other_and_refuse_all_else(start, rx):
    other, _ = listening(start)
    other.introduce(b"messenger")
    rx.introduce(b"connector")
    assert (rx.greet(other.address), other.greet(rx.address)) == (b"messenger", b"connector")
    with pytest.raises(TransferError, match="is a connector"):
        other.send(rx.address, b"!").result(PATIENCE)
    with pytest.raises(TransferError, match="is a messenger"):
        rx.push("id", torch.ones(1), to=other.address).result(PATIENCE)


def test_a_greeting_waits_for_a_card(start):
    rx, tx = start(listen="127.0.0.1:0"), start()
    with pytest.raises(DeadlineExceeded, match="nobody answers"):
        tx.greet(rx.address, timeout=0.1)
    threading.Timer(0.2, rx.introduce, [b"late"]).start()
    assert tx.greet(rx.address) == b"late"


def test_another_secret_fails_a_message_at_once(start):
    rx, heard = listening(start, secret="one")
    with pytest.raises(TransferError, match=r"another secret.*Set the same secret"):
        start(secret="two").send(rx.address, b"!").result(PATIENCE)
    assert not heard


def test_an_empty_reply_is_a_refusal(start, tx, monkeypatch):
    with contextlib.closing(xferkit.open_plugin("reservation", "zmq")) as plugin:
        connect = type(plugin).connect

        def refused(self, host, port, on_reply):
            threading.Timer(0, on_reply, [b""]).start()
            return connect(self, host, port, on_reply)

        monkeypatch.setattr(type(plugin), "connect", refused)
        address = f"127.0.0.1:{plugin.listen('127.0.0.1', 0, lambda *_: None)}"
        for attempt in (
            lambda: start().send(address, b"!").result(PATIENCE),
            lambda: tx.greet(address),
            lambda: tx.push("id", torch.ones(1), to=address).result(PATIENCE),
        ):
            with pytest.raises(TransferError, match=r"refused the connection.*same release"):
                attempt()


def test_bad_input_is_refused(start, unused_address):
    tx = start()
    for message in ("text", bytes(MAX_SMALL_MESSAGE_BYTES + 1)):
        with pytest.raises(InputError, match="a message must be bytes"):
            tx.send(unused_address, message)
    with pytest.raises(InputError, match="address"):
        tx.send("nowhere", b"")
    with pytest.raises(ConfigError, match="does not listen"):
        tx.introduce(b"card")
    tx.close()
    with pytest.raises(InputError, match="closed"):
        tx.send(unused_address, b"")


def test_closing_or_dropping_ends_every_message_and_thread(unused_address):
    before = set(threading.enumerate())
    rx, tx = Messenger(listen="127.0.0.1:0"), Messenger()
    last, lost = tx.send(rx.address, b"last"), tx.send(unused_address, b"lost")
    tx.send(rx.address, b"connected").result(PATIENCE)
    tx.close()
    assert last.result(0) is None and lost.cancelled()
    del rx
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
