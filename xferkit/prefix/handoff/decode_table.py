"""The decode side of the hand-off. The package's docstring explains how it works."""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

import attrs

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
from xferkit.prefix.handoff.requests import R
from xferkit.prefix.recent import Recent
from xferkit.prefix.shards import Topology

_SECONDS_BETWEEN_REVIEWS = 0.05
_MOST_SECONDS_BETWEEN_RENEWALS = 1.0
_MAX_IDS_IN_A_MESSAGE = 1024


class ClaimState(enum.Enum):
    QUEUED = "its request has no blocks yet"
    ASKED = "its blocks have been asked for"
    RECEIVING = "prefill has accepted, and announces its pushes"
    GIVEN_UP = "its ranks have been told to stop receiving"


# A claim leaves the table from any state, when its request needs nothing more.
_NEXT_STATE = {
    (ClaimState.QUEUED, "ask"): ClaimState.ASKED,
    (ClaimState.ASKED, "accepted"): ClaimState.RECEIVING,
    (ClaimState.ASKED, "give up"): ClaimState.GIVEN_UP,
    (ClaimState.RECEIVING, "accepted"): ClaimState.RECEIVING,
    (ClaimState.RECEIVING, "give up"): ClaimState.GIVEN_UP,
}


@attrs.define(eq=False)
class DecodeClaim(Generic[R]):
    """A request for which a prefill instance holds blocks, or will."""

    request: R
    peer: str
    transfer_id: str
    # Whether the prefill request had finished before this one was sent.
    prefilled: bool
    added_at: float
    # Whether the router has said that the transfer has no other sequence.
    is_only_sequence: bool = False
    state: ClaimState = ClaimState.QUEUED
    renewed_at: float = -math.inf
    # The start of the prefill instance that has said that it has the offer.
    boot: str | None = None
    # From ASKED on: what names its pushes, and until when they may take.
    nonce: str = ""
    deadline: float = math.inf
    # From RECEIVING on: the prefill instance's ranks, and how many cuts it has announced.
    source: Topology | None = None
    known_cuts: int = 0

    def move(self, event: str) -> None:
        self.state = _NEXT_STATE[self.state, event]


class ReceiveBlocks(NamedTuple, Generic[R]):
    """Receive the pushes of these blocks of the claim's request."""

    claim: DecodeClaim[R]
    runs: list[BlockRun]
    is_last: bool


class PrefillLost(NamedTuple, Generic[R]):
    """Compute the prompt here. A claim that is GIVEN_UP has a load, which must be stopped first."""

    claim: DecodeClaim[R]
    reason: str
    expired: bool = False


class DecodeTable(Generic[R]):
    def __init__(
        self,
        geometry: Geometry,
        identity: Mapping[str, str],
        address: str,
        timeout: float,
        *,
        caches_prefixes: bool,
    ) -> None:
        """`identity` is a live view, and `address` is where prefill instances are to answer."""
        self.claims: dict[R, DecodeClaim[R]] = {}
        # For the driver to take: messages with their addresses, and orders.
        self.outbox: list[tuple[str, messages.Message]] = []
        self.orders: list[ReceiveBlocks[R] | PrefillLost[R]] = []
        self._geometry, self._identity, self._address = geometry, identity, address
        self._timeout, self._caches_prefixes = timeout, caches_prefixes
        # The claims that are ASKED or RECEIVING, by their nonces.
        self._waiting: dict[str, DecodeClaim[R]] = {}
        # For each transfer that has had a request here, the digests of the prompts that have come.
        self._delivered: Recent[str, set[str | None]] = Recent()
        self._leases: Recent[str, float] = Recent()
        self._next_review = 0.0

    def add(self, claim: DecodeClaim[R]) -> None:
        self.claims[claim.request] = claim
        self._delivered.setdefault(claim.transfer_id, set())
        # The first renewal to a peer goes at once, and its answer says how soon others are due.
        if claim.peer in self._leases:
            claim.renewed_at = claim.added_at

    def decline_all(self, peer: str, transfer_id: str) -> None:
        """For a request that was refused before any engine saw its prompts."""
        if transfer_id not in self._delivered:
            self.outbox.append((peer, Decline(transfer_id, messages.ANY_PROMPT, None)))

    def has_queued_claims(self) -> bool:
        """Whether some request lacks only its turn and its blocks to ask for its prefill."""
        queued = (one for one in self.claims.values() if one.state is ClaimState.QUEUED)
        return not all(self.waits_for_sibling(claim.request) for claim in queued)

    def waits_for_sibling(self, request: R) -> bool:
        """Whether another sample is fetching its prompt into the engine's cache."""
        claim = self.claims.get(request)
        if claim is None or not self._caches_prefixes or self._sibling_has_it(claim):
            return False
        return any(
            other.transfer_id == claim.transfer_id
            and other.request.handed_digest == request.handed_digest
            for other in self._waiting.values()
        )

    def offered_tokens(self, request: R) -> int:
        if (claim := self.claims.get(request)) is None or not request.handed_digest:
            return 0
        # As on one server, a further sample computes the end of its prompt that fills no block.
        little_is_left = request.handed_tokens - request.local < self._geometry.hit_tokens
        return 0 if little_is_left and self._sibling_has_it(claim) else request.handed_tokens

    def ask(self, request: R, nonce: str, rank_addresses: Sequence[str], now: float) -> None:
        """For a request that has been given blocks for its `offered_tokens`."""
        claim, digest = self.claims[request], request.handed_digest
        assert digest
        claim.move("ask")
        claim.nonce, claim.deadline = nonce, now + self._timeout
        self._waiting[nonce] = claim
        asked = BlockRequest(
            claim.transfer_id,
            nonce,
            self._address,
            dict(self._identity),
            digest,
            claim.prefilled,
            request.local,
            self._geometry.topology,
            list(rank_addresses),
            claim.is_only_sequence,
        )
        self.outbox.append((claim.peer, asked))

    def finish(self, request: R, *, delivered: bool = False) -> None:
        """Nothing more is wanted for this request. Telling prefill frees its blocks at once."""
        if (claim := self.claims.pop(request, None)) is None:
            return
        self._waiting.pop(claim.nonce, None)
        if delivered:
            self._delivered.setdefault(claim.transfer_id, set()).add(request.handed_digest)
            return
        # The prefill instance may have rendered another prompt, which nobody else will ask for.
        digest = None if claim.is_only_sequence else request.handed_digest
        decline = Decline(claim.transfer_id, digest or messages.ANY_PROMPT, claim.nonce or None)
        self.outbox.append((claim.peer, decline))

    def on_answer(self, answer: Accept | Refuse | ClaimsRenewed, now: float) -> None:
        match answer:
            case ClaimsRenewed():
                self._on_renewed(answer, now)
            case Refuse(nonce, reason) if nonce in self._waiting:
                self._lose(PrefillLost(self._waiting[nonce], reason))
            case Accept(nonce) if nonce in self._waiting:
                self._on_accept(self._waiting[nonce], answer, now)

    def on_undelivered(self, peer: str, reason: str, sent_at: float) -> None:
        """A claim that is newer than the message may be for an instance that has started since."""
        for claim in list(self.claims.values()):
            if claim.peer == peer and claim.added_at <= sent_at:
                self._lose(PrefillLost(claim, reason))

    def on_step(self, now: float) -> None:
        if not self.claims or now < self._next_review:
            return
        self._next_review = now + _SECONDS_BETWEEN_REVIEWS
        for claim in list(self._waiting.values()):
            if now > claim.deadline:
                reason = f"nothing came within {self._timeout:g} s (handoff_timeout)"
                self._lose(PrefillLost(claim, reason, expired=True))
        by_peer = defaultdict(list)
        for claim in self.claims.values():
            by_peer[claim.peer].append(claim)
        for peer, claims in by_peer.items():
            self._renew_if_due(peer, claims, now)

    def _sibling_has_it(self, claim: DecodeClaim[R]) -> bool:
        delivered = self._delivered.get(claim.transfer_id)
        return bool(delivered and claim.request.handed_digest in delivered)

    def _on_accept(self, claim: DecodeClaim[R], accept: Accept, now: float) -> None:
        local, tokens = claim.request.local, claim.request.handed_tokens
        if not (claim.source or messages.fits(self._geometry.topology, accept.topology)):
            return self._lose(PrefillLost(claim, messages.UNFIT))
        if not cuts.are_sound(accept.cuts, tokens):
            return self._lose(PrefillLost(claim, "the prefill instance cut the prompt wrongly"))
        if claim.state is ClaimState.RECEIVING and len(accept.cuts) <= claim.known_cuts:
            return
        runs = []
        for start, stop in list(itertools.pairwise((0, *accept.cuts)))[claim.known_cuts :]:
            runs += cuts.between(self._geometry, local, tokens, start, stop)
        claim.move("accepted")
        claim.source, claim.known_cuts = claim.source or accept.topology, len(accept.cuts)
        claim.boot, claim.deadline = accept.boot, now + self._timeout
        is_last = tokens in accept.cuts
        if runs or is_last:
            self.orders.append(ReceiveBlocks(claim, runs, is_last))

    def _renew_if_due(self, peer: str, claims: list[DecodeClaim[R]], now: float) -> None:
        lease = min(self._timeout, self._leases.get(peer, math.inf))
        interval = min(lease / 4, _MOST_SECONDS_BETWEEN_RENEWALS)
        if now - min(claim.renewed_at for claim in claims) < interval:
            return
        for at in range(0, len(claims), _MAX_IDS_IN_A_MESSAGE):
            some = claims[at : at + _MAX_IDS_IN_A_MESSAGE]
            ids = list({claim.transfer_id for claim in some})
            nonces = tuple(claim.nonce for claim in some if claim.state is ClaimState.ASKED)
            self.outbox.append((peer, RenewClaims(peer, self._address, ids, nonces)))
        for claim in claims:
            claim.renewed_at = now

    def _on_renewed(self, message: ClaimsRenewed, now: float) -> None:
        self._leases[message.to] = message.lease
        offered, lost = set(message.transfer_ids), set(message.lost_nonces)
        for claim in list(self.claims.values()):
            if claim.peer != message.to:
                continue
            if claim.boot not in (None, message.boot) or claim.nonce in lost:
                self._lose(PrefillLost(claim, "the prefill instance has restarted"))
            elif claim.transfer_id in offered:
                claim.boot, claim.deadline = message.boot, now + self._timeout

    def _lose(self, loss: PrefillLost[R]) -> None:
        """A request that is still in the queue goes on as if it had never had a prefill. Else each
        would take its blocks in its turn, and wait for the lost instance all over again."""
        claim = loss.claim
        if claim.state is ClaimState.GIVEN_UP:
            return
        self.orders.append(loss)
        if claim.state is ClaimState.QUEUED:
            self.finish(claim.request)
        else:
            claim.move("give up")
            del self._waiting[claim.nonce]
