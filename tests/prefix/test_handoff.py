"""The two tables of the hand-off, joined by a wire that takes no time and a clock that is set."""

import itertools
import random

import attrs
import pytest

from tests.prefix.caches import BLOCK, geometry
from xferkit.prefix.handoff import messages
from xferkit.prefix.handoff.decode_table import DecodeClaim, DecodeTable, PrefillLost, ReceiveBlocks
from xferkit.prefix.handoff.messages import Accept
from xferkit.prefix.handoff.prefill_table import FreeBlocks, HoldBlocks, PrefillTable, PushBlocks

LEASE = 10.0
_IDS = map(str, itertools.count())


@attrs.define(eq=False)
class Request:
    prompt_tokens: int = 1000
    handed_digest: str = "prompt"
    local: int = 0
    awaits_digest: bool = False
    is_queued: bool = False
    has_finished: bool = False

    @property
    def handed_tokens(self):
        return self.prompt_tokens - 1


class Pair:
    def __init__(self):
        self.now, self.identity = 0.0, {"weights": "first"}
        self.restart_prefill()
        self.decode = DecodeTable(geometry(2), self.identity, "d:1", 60, caches_prefixes=True)

    def restart_prefill(self):
        self.prefill = PrefillTable(geometry(), self.identity, LEASE, _IDS.__next__)

    def offer(self, request):
        return self.prefill.add(request, "family", "t", self.now)

    def claim(self, request, *, prefilled=False, only=False):
        self.decode.add(DecodeClaim(request, "p:1", "t", prefilled, self.now, only))
        return request

    def ask(self, request):
        self.decode.ask(request, next(_IDS), ["d:2", "d:3"], self.now)

    def step(self, *progress, seconds=0.1):
        self.now += seconds
        self.prefill.on_step(progress, lambda: False, self.now)
        self.decode.on_step(self.now)
        for message in _take(self.decode.outbox, "p:1"):
            if isinstance(message, messages.BlockRequest):
                self.prefill.on_block_request(message, None, self.now)
            elif isinstance(message, messages.RenewClaims):
                self.prefill.on_renew(message, self.now)
            else:
                self.prefill.on_decline(message, self.now)
        for message in _take(self.prefill.outbox, "d:1"):
            self.decode.on_answer(message, self.now)

    def orders(self, kind):
        return [one for one in self.prefill.orders + self.decode.orders if type(one) is kind]

    def runs(self, kind):
        return [run for order in self.orders(kind) for run in order.runs]


def _take(outbox, address):
    assert all(to == address for to, _ in outbox)
    taken = [messages.decode(messages.encode(message)) for _, message in outbox]
    outbox.clear()
    return taken


def test_both_sides_agree_on_the_pushes_whenever_decode_asks_and_prefill_is_preempted():
    for seed in range(300):
        chance, pair = random.Random(seed), Pair()
        first = Request(chance.randrange(2, 2000))
        local = chance.randrange(first.handed_tokens) // BLOCK * BLOCK
        second = pair.claim(Request(first.prompt_tokens, local=local))
        pair.offer(first)
        asks_in, computed = chance.randrange(10), 0
        for step in range(1000):
            if step == asks_in:
                pair.ask(second)
            if computed == first.prompt_tokens:
                pair.step()
                if step > asks_in:
                    break
                continue
            if step < 10 and chance.random() < 0.2:
                computed = 0
            computed = min(computed + chance.randrange(1, 600), first.prompt_tokens)
            before = len(pair.runs(PushBlocks))
            pair.step((first, computed))
            if computed < first.prompt_tokens:
                assert all(
                    r.blocks.stop * BLOCK <= computed for r in pair.runs(PushBlocks)[before:]
                )
        pushed = sorted(pair.runs(PushBlocks), key=lambda run: run.blocks.start)
        assert pushed == pair.runs(ReceiveBlocks), seed
        wanted = range(local // BLOCK, -(-first.handed_tokens // BLOCK))
        assert [block for run in pushed for block in run.blocks] == list(wanted), seed
        assert [one.is_last for one in pair.orders(ReceiveBlocks)].count(True) == 1
        assert len(pair.orders(HoldBlocks)) == len(pair.orders(FreeBlocks)) == 1
        assert not pair.prefill.offers and not pair.orders(PrefillLost)


@pytest.fixture
def held():
    """Prefill has computed a prompt, and holds its blocks."""
    pair, request = Pair(), Request()
    pair.offer(request)
    pair.step((request, request.prompt_tokens))
    request.has_finished = True
    return pair


def test_blocks_that_nobody_renews_expire(held):
    held.step(seconds=LEASE - 1)
    assert not held.orders(FreeBlocks)
    held.step(seconds=2)
    assert [order.expired for order in held.orders(FreeBlocks)] == [True]


def test_a_claim_keeps_its_blocks_until_it_is_declined(held):
    request = held.claim(Request())
    for _ in range(100):
        held.step(seconds=1)
    assert not held.orders(FreeBlocks)
    held.decode.finish(request)
    held.step()
    assert [order.expired for order in held.orders(FreeBlocks)] == [False]


def test_another_prompt_under_the_same_id_is_refused_and_takes_nothing_away(held):
    held.ask(other := held.claim(Request(handed_digest="other"), prefilled=True))
    held.step()
    assert ["another prompt" in loss.reason for loss in held.orders(PrefillLost)] == [True]
    held.decode.finish(other)
    held.step()
    assert not held.orders(PushBlocks) and not held.orders(FreeBlocks)


@pytest.mark.parametrize("asks", ["before the offer", "after the offer", "for nothing"])
def test_an_only_sequence_that_renders_differently_waits_for_nothing_and_frees_the_prefill(asks):
    pair, first = Pair(), Request()
    second = pair.claim(Request(handed_digest="other"), only=True)
    if asks == "before the offer":
        pair.ask(second)
        pair.step()
        assert not pair.orders(PrefillLost)
    pair.offer(first)
    if asks == "after the offer":
        pair.ask(second)
    pair.step((first, 500))
    assert len(pair.orders(PrefillLost)) == (asks != "for nothing")
    pair.step((first, first.prompt_tokens))
    pair.decode.finish(second)
    pair.step()
    assert [order.expired for order in pair.orders(FreeBlocks)] == [False]
    assert not pair.orders(PushBlocks)


def test_an_only_sequence_that_is_given_up_in_mid_transfer_ends_its_offer():
    pair, first = Pair(), Request()
    pair.offer(first)
    pair.ask(second := pair.claim(Request(), only=True))
    pair.step((first, 500))
    pair.decode.finish(second)
    pair.step()
    assert not pair.prefill.offers


def test_blocks_of_earlier_weights_are_not_pushed(held):
    held.ask(held.claim(Request()))
    held.step()
    held.identity["weights"] = "second"
    held.step()
    assert ["weights have changed" in loss.reason for loss in held.orders(PrefillLost)] == [True]
    assert not held.orders(PushBlocks) and held.orders(FreeBlocks)


def test_a_claim_is_lost_when_prefill_restarts(held):
    held.claim(Request())
    held.step()
    held.restart_prefill()
    held.step(seconds=1)
    assert [loss.reason for loss in held.orders(PrefillLost)] == [
        "the prefill instance has restarted"
    ]
    assert not held.decode.claims


def test_a_message_that_did_not_arrive_loses_only_the_claims_before_it(held):
    old, sent_at = held.claim(Request()), held.now
    held.step()
    new = held.claim(Request())
    held.decode.on_undelivered("p:1", "it is down", sent_at)
    assert [loss.claim.request for loss in held.orders(PrefillLost)] == [old]
    assert list(held.decode.claims) == [new]


@pytest.mark.parametrize("cuts", [(0,), (512, 256), (256, 256), (1000,)])
def test_unsound_cuts_fill_no_block(cuts):
    pair = Pair()
    request = pair.claim(Request())
    pair.ask(request)
    nonce = pair.decode.claims[request].nonce
    pair.decode.on_answer(Accept(nonce, geometry().topology, cuts, "boot"), pair.now)
    assert pair.orders(PrefillLost) and not pair.orders(ReceiveBlocks)
