"""The prefill side of the hand-off. The package's docstring explains how it works."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple

from xferkit.prefix.geometry import Geometry
from xferkit.prefix.handoff import cuts, messages
from xferkit.prefix.handoff.cuts import BlockRun
from xferkit.prefix.handoff.messages import (
    Accept,
    BlockRequest,
    ClaimsRenewed,
    Decline,
    Refuse,
    RenewClaims,
)
from xferkit.prefix.handoff.offers import Offer, Offers, OfferState
from xferkit.prefix.handoff.requests import R
from xferkit.prefix.recent import Recent

_MAX_EARLY_FOR_AN_ID = 1024
# The sequences of one request reach an engine within this time of each other.
_SIBLING_SECONDS = 2.0
# How long an engine that is full of finished offers keeps decode waiting for a further one.
_STALL_SECONDS = 5.0
_ANOTHER_PROMPT = "the prefill instance has another prompt under this transfer_id"
_NEW_WEIGHTS = "the prefill instance's weights have changed"


class HoldBlocks(NamedTuple, Generic[R]):
    """Keep these blocks of the offer's request, also when that has ended."""

    offer: Offer[R]
    runs: list[BlockRun]


class PushBlocks(NamedTuple, Generic[R]):
    """Push these blocks after this step. If that fails, call the offer off."""

    offer: Offer[R]
    runs: list[BlockRun]


class FreeBlocks(NamedTuple, Generic[R]):
    """Let go of the blocks that are held for the offer."""

    offer: Offer[R]
    expired: bool


class _Early(NamedTuple):
    """A message whose offer has not come yet."""

    message: BlockRequest | Decline
    heard_at: float


class PrefillTable(Generic[R]):
    def __init__(
        self,
        geometry: Geometry,
        identity: Mapping[str, str],
        lease: float,
        new_id: Callable[[], str],
    ) -> None:
        """`identity` is a live view, whose "weights" may change."""
        self.offers: Offers[R] = Offers(new_id)
        # For the driver to take: messages with their addresses, and orders.
        self.outbox: list[tuple[str, messages.Message]] = []
        self.orders: list[HoldBlocks[R] | PushBlocks[R] | FreeBlocks[R]] = []
        self._geometry, self._identity, self._lease = geometry, identity, lease
        self._boot = new_id()
        self._early: Recent[str, list[_Early]] = Recent()
        self._heard_nonces: Recent[str, None] = Recent()
        self._stepped_at = 0.0
        self._stalled_since: float | None = None

    def add(self, request: R, family: str, transfer_id: str | None, now: float) -> Offer[R]:
        self._stepped_at = now
        return self.offers.add(request, family, transfer_id)

    def on_block_request(self, asked: BlockRequest, problem: str | None, now: float) -> None:
        """`problem` says why this instance can serve nothing to the one that asks, if it cannot."""
        self._heard_nonces[asked.nonce] = None
        if problem:
            self._refuse(asked, problem)
            self.on_decline(Decline(asked.transfer_id, messages.ANY_PROMPT, None), now)
        else:
            self._hear(asked, now)

    def on_decline(self, decline: Decline, now: float) -> None:
        if decline.nonce and (early := self._early.get(decline.transfer_id)):
            early[:] = [one for one in early if one.message.nonce != decline.nonce]
        self._hear(decline, now)

    def on_renew(self, renew: RenewClaims, now: float) -> None:
        for transfer_id in renew.transfer_ids:
            for offer in self.offers.of(transfer_id):
                offer.deadline = max(offer.deadline, now + self._lease)
            self._settle(transfer_id, now)
        # An engine that hangs must not keep others waiting for ever.
        stepping = now - self._stepped_at < self._lease
        offered = [one for one in renew.transfer_ids if stepping and self.offers.of(one)]
        lost = tuple(nonce for nonce in renew.nonces if nonce not in self._heard_nonces)
        answer = ClaimsRenewed(renew.to, self._boot, self._lease, offered, lost)
        self.outbox.append((renew.reply_to, answer))

    def on_step(
        self, progress: Iterable[tuple[R, int]], has_queued_claims: Callable[[], bool], now: float
    ) -> None:
        """`progress` has the tokens that each request of this step will have computed after it."""
        self._stepped_at = now
        if not self.offers:
            self._stalled_since = None
            return
        computed = dict(progress)
        for offer in self.offers:
            runs_now = offer.request in computed
            if runs_now and offer.is_computing:
                self._advance(offer, computed[offer.request], now)
            if offer.transfer_id in self._early:
                self._settle(offer.transfer_id, now)
            if offer.state is OfferState.ENDED:
                continue
            if self._is_stale(offer):
                self.call_off(offer, _NEW_WEIGHTS)
            elif offer.state is OfferState.READY:
                self._push(offer, offer.unsent)
                self._end(offer)
            elif offer.state is OfferState.STREAMING and runs_now:
                self._push(offer, [run for run in offer.unsent if self._is_computed(offer, run)])
            elif now > offer.deadline:
                self._end(offer, expired=True)
        if computed:
            self._stalled_since = None
        else:
            self._break_stall(has_queued_claims, now)

    def on_request_ended(self, offer: Offer[R], now: float, *, aborted: bool) -> None:
        if offer.state is not OfferState.ENDED and (aborted or not offer.holds_blocks):
            self.call_off(offer, "the prefill request ended early")
            self._settle(offer.transfer_id, now)

    def call_off(self, offer: Offer[R], reason: str) -> None:
        """Also for an offer that has ended, but whose last push has then failed."""
        if offer.asked:
            self._refuse(offer.asked, reason)
        if offer.state is not OfferState.ENDED:
            self._end(offer)

    def _break_stall(self, has_queued_claims: Callable[[], bool], now: float) -> None:
        """Decode may have given all its blocks to prompts that find no room here, while the blocks
        here wait for room there. Two instances with both roles may also each be full of offers
        for the other. Both sides would renew for ever, so decode is told to compute something."""
        held = [one for one in self.offers if one.holds_blocks and one.request.handed_tokens]
        given_up = [one for one in self.offers if one.asked and one.request.is_queued]
        patience = min(self._lease, _STALL_SECONDS) if held and given_up else self._lease
        if held and not given_up and has_queued_claims():
            given_up = held
        if not given_up:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since > patience:
            self._stalled_since = None
            for offer in given_up:
                self.call_off(offer, "the prefill instance has no room for it")

    def _hear(self, message: BlockRequest | Decline, now: float) -> None:
        early = self._early.setdefault(message.transfer_id, [])
        early.append(_Early(message, now))
        del early[:-_MAX_EARLY_FOR_AN_ID]
        self._settle(message.transfer_id, now)

    def _settle(self, transfer_id: str, now: float) -> None:
        """Acts on those of a transfer's messages that can be acted on, and keeps the others."""
        left = []
        for early in self._early.pop(transfer_id, ()):
            message, waited = early.message, now - early.heard_at
            if waited > self._lease and not self.offers.of(transfer_id):
                continue
            if isinstance(message, Decline):
                settled = self._decline(message)
            else:
                settled = self._answer(message, waited)
            if not settled:
                left.append(early)
        if left:
            self._early[transfer_id] = left

    def _decline(self, message: Decline) -> bool:
        offers = self.offers.of(message.transfer_id)
        free = [offer for offer in offers if not offer.asked]
        own = [one for one in offers if one.asked and one.asked.nonce == message.nonce]
        if message.digest == messages.ANY_PROMPT and not own:
            for offer in free:
                self._end(offer)
            return False  # More of its sequences may come.
        if meant := own or [one for one in free if one.digest == message.digest]:
            self._end(meant[0])
            return True
        return bool(message.nonce) and message.transfer_id in self.offers.ended

    def _answer(self, asked: BlockRequest, waited: float) -> bool:
        offers = self.offers.of(asked.transfer_id)
        alike = [offer for offer in offers if offer.digest == asked.digest]
        ended = self.offers.ended.get(asked.transfer_id, set())
        all_finished = all(offer.request.has_finished for offer in offers)
        none_to_come = asked.is_only_sequence or (all_finished and waited > _SIBLING_SECONDS)
        if free := next((offer for offer in alike if not offer.asked), None):
            self._accept(free, asked)
        elif any(offer.request.awaits_digest for offer in offers):
            return False
        elif alike or ended & {asked.digest, None} or (asked.prefilled and not offers):
            self._refuse(asked, "the prefill has expired, or was taken already")
        elif any(map(self._is_stale, offers)):
            self._refuse(asked, _NEW_WEIGHTS)
        elif any(offer.digest is None for offer in offers):
            self._refuse(asked, "the prefill cannot be identified")
        elif asked.prefilled or ((offers or ended) and none_to_come):
            self._refuse(asked, _ANOTHER_PROMPT)
        else:
            return False
        return True

    def _is_stale(self, offer: Offer[R]) -> bool:
        return offer.weights not in (None, self._identity["weights"])

    def _is_computed(self, offer: Offer[R], run: BlockRun) -> bool:
        """A preemption may have taken away blocks that lie before a cut."""
        return run.blocks.stop * self._geometry.groups[run.group].block_size <= offer.computed

    def _accept(self, offer: Offer[R], asked: BlockRequest) -> None:
        if not 0 <= asked.local_tokens < offer.request.handed_tokens:
            return self._refuse(asked, _ANOTHER_PROMPT)
        offer.move("asked")
        offer.asked, offer.weights = asked, offer.weights or self._identity["weights"]
        self._cut(offer, asked)
        self._say_accepted(offer, asked)

    def _advance(self, offer: Offer[R], computed: int, now: float) -> None:
        offer.computed, offer.weights = computed, offer.weights or self._identity["weights"]
        if computed >= offer.request.prompt_tokens:
            offer.move("computed")
            offer.deadline = now + self._lease
            # They are held now, because a sliding window has moved on when the request ends.
            tokens = offer.request.handed_tokens
            runs = cuts.between(self._geometry, 0, tokens, 0, tokens) if tokens else []
            self.orders.append(HoldBlocks(offer, runs))
        if offer.asked and self._cut(offer, offer.asked):
            self._say_accepted(offer, offer.asked)

    def _cut(self, offer: Offer[R], asked: BlockRequest) -> bool:
        """Adds the pushes for what has been computed since the last cut, if there are any."""
        start = offer.cuts[-1] if offer.cuts else 0
        stop = tokens = offer.request.handed_tokens
        if not offer.holds_blocks:
            stop = min(offer.computed, tokens - 1) // cuts.GRAIN * cuts.GRAIN
        runs = cuts.between(self._geometry, asked.local_tokens, tokens, start, stop)
        if stop <= start or not (runs or stop == tokens):
            return False
        offer.cuts.append(stop)
        offer.unsent += runs
        return True

    def _push(self, offer: Offer[R], runs: list[BlockRun]) -> None:
        if runs:
            self.orders.append(PushBlocks(offer, runs))
            offer.unsent = [run for run in offer.unsent if run not in runs]

    def _say_accepted(self, offer: Offer[R], asked: BlockRequest) -> None:
        accept = Accept(asked.nonce, self._geometry.topology, tuple(offer.cuts), self._boot)
        self.outbox.append((asked.reply_to, accept))

    def _refuse(self, asked: BlockRequest, reason: str) -> None:
        self.outbox.append((asked.reply_to, Refuse(asked.nonce, reason)))

    def _end(self, offer: Offer[R], *, expired: bool = False) -> None:
        if offer.holds_blocks:
            self.orders.append(FreeBlocks(offer, expired))
        self.offers.end(offer)
