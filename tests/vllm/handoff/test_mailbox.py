"""Messages between schedulers. The bytes here are those of release 0.1.0, and must not change."""

import contextlib
import threading

import msgspec
import pytest
import torch

from tests.support import eventually
from xferkit import Connector
from xferkit.prefix.shards import Topology
from xferkit.vllm.encoder.greeting import Card
from xferkit.vllm.handoff import mailbox, messages
from xferkit.vllm.handoff.contacts import Contacts
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Hello, Refuse
from xferkit.vllm.setup import Setup

pytestmark = pytest.mark.vllm

MODEL, TOPOLOGY = {"weights": "w"}, Topology(1, ((("layer",),),), (2,))
RELEASED = [
    (
        b"\x84\xa4type\xa5Hello\xa8identity\x81\xa7weights\xa1w\xa7address\xa3a:1\xa8reply_to\xc0",
        Hello(MODEL, "a:1", None),
    ),
    (
        b"\x8a\xa4type\xa4Want\xabtransfer_id\xa1t\xa5nonce\xa1n\xa8reply_to\xa3a"
        b":1\xa8identity\x81\xa7weights\xa1w\xa6digest\xa1d\xa9prefilled\xc3\xacl"
        b"ocal_tokens\x00\xa8topology\x83\xa2tp\x01\xa6stages\x91\x91\x91\xa5layer\xa5h"
        b"eads\x91\x02\xa9addresses\x91\xa3a:2",
        BlockRequest("t", "n", "a:1", MODEL, "d", True, 0, TOPOLOGY, ["a:2"]),
    ),
    (
        b"\x84\xa4type\xa7Decline\xabtransfer_id\xa1t\xa6digest\xa1d\xa5nonce\xa1n",
        Decline("t", "d", "n"),
    ),
    (
        b"\x83\xa4type\xa6Accept\xa5nonce\xa1n\xa8topology\x83\xa2tp\x01\xa6stages\x91\x91"
        b"\x91\xa5layer\xa5heads\x91\x02",
        Accept("n", TOPOLOGY),
    ),
    (
        b"\x84\xa4type\xa6Refuse\xa5nonce\xa1n\xa6reason\xa3why\xa5fatal\xc3",
        Refuse("n", "why", True),
    ),
]
CARD = (
    b"\x84\xa5model\x81\xa7weights\xa1w\xa9transport\xa3tcp\xa6shards\x02\xa9pool_size\xcd\x10\x00"
)


@pytest.fixture
def ends():
    setup = Setup({"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]})
    with (
        contextlib.closing(mailbox.Mailbox(setup, 0)) as box,
        Connector(transport="tcp", listen="127.0.0.1:0", pool_size="4MiB") as peer,
    ):
        contacts = Contacts(setup, box, MODEL, 0)
        box.listen(lambda one: isinstance(one, Hello) and not contacts.hear(one))
        yield box, peer


def post(peer, box, id, data):
    peer.push(id, torch.frombuffer(bytearray(data), dtype=torch.uint8), to=box.address).result()


@pytest.mark.parametrize(("data", "message"), RELEASED, ids=range(len(RELEASED)))
def test_each_message_reads_and_is_written_as_it_was(data, message):
    assert (messages.decode(data), messages.encode(message)) == (message, data)


def test_a_card_reads_and_is_written_as_it_was():
    card = Card(MODEL, "tcp", 2, 4096)
    assert (msgspec.msgpack.decode(CARD, type=Card), msgspec.msgpack.encode(card)) == (card, CARD)


def test_the_greeting_of_a_released_instance_is_answered(ends):
    box, peer = ends
    post(peer, box, "id", messages.encode(Hello({}, peer.address, peer.address)))
    [id] = eventually(peer.arrivals)
    answer = messages.decode(peer.receive(id).result().numpy().data)
    assert answer == Hello(MODEL, box.address, None, None, messages.FEATURES, 60.0)


def test_what_is_too_large_or_no_message_is_dropped(ends):
    box, peer = ends
    post(peer, box, "large", messages.encode(Refuse("n", "x" * mailbox.MAX_MESSAGE_BYTES)))
    post(peer, box, "garbage", b"garbage")
    peer.push("floats", torch.ones(3), to=box.address).result()
    post(peer, box, "sound", messages.encode(Refuse("n", "x")))
    assert eventually(box.take) == [Refuse("n", "x")]


def test_an_idle_engine_keeps_only_the_latest_messages(monkeypatch, request):
    monkeypatch.setattr(mailbox, "MAX_UNREAD", 2)
    box, peer = request.getfixturevalue("ends")
    for nonce in "abc":
        post(peer, box, nonce, messages.encode(Refuse(nonce, "x")))
    eventually(lambda: Refuse("c", "x") in [*box._unread])
    assert [message.nonce for message in box.take()] == ["b", "c"]


def test_a_message_that_is_answered_while_the_mailbox_closes_logs_no_error(ends, caplog):
    peer = ends[1]
    box = mailbox.Mailbox(Setup({"transport": "tcp", "listen": "127.0.0.1:0"}), 0)
    heard, closed, threads = threading.Event(), threading.Event(), []

    def answer_late(message):
        threads.append(threading.current_thread())
        heard.set()
        closed.wait(60)
        return box.send(peer.address, message)

    box.listen(answer_late)
    box.send(box.address, Refuse("n", "why"))
    assert heard.wait(60)
    box.close()
    closed.set()
    threads[0].join(60)
    assert not [one for one in caplog.records if one.levelname == "ERROR"]
