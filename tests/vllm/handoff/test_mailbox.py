"""Greetings and messages between schedulers."""

import contextlib
import logging
import types

import msgspec
import pytest

from tests.support import eventually
from xferkit import Messenger, TransferError
from xferkit.prefix.handoff import messages
from xferkit.prefix.handoff.messages import Decline, Refuse, RenewClaims
from xferkit.vllm.contacts import Contacts
from xferkit.vllm.encoder.instance import EncoderCard
from xferkit.vllm.kv import mailbox
from xferkit.vllm.setup import Setup

pytestmark = pytest.mark.vllm

SETUP = {"transport": "tcp", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
ONE_ENGINE = types.SimpleNamespace(data_parallel_index=0, data_parallel_rank_local=0, world_size=1)


@pytest.fixture
def ends():
    identity, heard = {"weights": "w"}, []
    with (
        contextlib.closing(mailbox.Mailbox(ONE_ENGINE, Setup(SETUP), identity)) as box,
        Messenger() as peer,
    ):
        box.start(heard.append)
        yield types.SimpleNamespace(box=box, peer=peer, identity=identity, heard=heard)


def post(ends, message):
    ends.peer.send(ends.box.address, messages.encode(message)).result()


def test_the_card_follows_the_weights(ends):
    for weights in ("w", "new"):
        ends.identity["weights"] = weights
        ends.box.update_card()
        card = msgspec.msgpack.decode(ends.peer.greet(ends.box.address), type=mailbox.HandoffCard)
        assert card.identity == {"weights": weights}


def test_the_encoder_connector_does_not_take_a_kv_connector_for_its_peer(ends):
    card = EncoderCard(ends.identity, 1, 4096)
    with (
        contextlib.closing(Contacts(Setup(SETUP), None, card)) as contacts,
        pytest.raises(TransferError, match="not a vLLM instance with this connector"),
    ):
        contacts.find(ends.box.address).card.result()


def test_what_is_no_message_is_dropped(ends):
    ends.peer.send(ends.box.address, b"garbage").result()
    post(ends, Refuse("n", "x"))
    assert eventually(lambda: list(ends.box.answers)) == [Refuse("n", "x")]


def test_a_message_that_wants_its_answer_at_an_unlisted_address_is_ignored(ends, caplog):
    post(ends, RenewClaims(ends.box.address, "127.0.0.2:1", ["t"]))
    post(ends, Decline("t", "d", None))
    assert eventually(lambda: ends.heard) == [Decline("t", "d", None)]
    assert "not listed under peers" in caplog.text


def test_an_idle_engine_keeps_only_the_latest_messages(monkeypatch, request):
    monkeypatch.setattr(mailbox, "MAX_UNREAD", 2)
    ends = request.getfixturevalue("ends")
    for nonce in "abc":
        post(ends, Refuse(nonce, "x"))
    eventually(lambda: Refuse("c", "x") in list(ends.box.answers))
    assert [message.nonce for message in ends.box.answers] == ["b", "c"]


def test_a_message_that_is_too_large_counts_as_undelivered(ends):
    ends.box.send_all([(ends.box.address, Refuse("n", "x" * (4 << 20)))])
    [(to, _, _)] = eventually(lambda: list(ends.box.undelivered))
    assert to == ends.box.address and not ends.box.answers


def test_an_answer_after_the_mailbox_has_closed_raises_nothing_and_logs_no_error(ends, caplog):
    ends.box.close()
    ends.box.send_all([(ends.box.address, Refuse("n", "why"))])
    assert ends.box.undelivered
    assert not [one for one in caplog.records if one.levelno >= logging.ERROR]
