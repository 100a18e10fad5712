"""The decode side: keeps a request's claim alive, asks for its blocks, and gives up in time."""

import itertools
import logging
import time
import uuid
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

import attrs

from xferkit import Metrics
from xferkit.vllm.handoff import cuts, messages
from xferkit.vllm.handoff.contacts import Contacts
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Refuse, Renew, Renewed
from xferkit.vllm.handoff.params import Params
from xferkit.vllm.handoff.recent import Recent
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.commands import BlockRange, Expect, GiveUp, Receive
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")

_SECONDS_BETWEEN_REVIEWS = 0.05
_MOST_SECONDS_BETWEEN_RENEWALS = 1.0
_MAX_IDS_IN_A_MESSAGE = 1024


@attrs.define(eq=False)
class _Claim:
    """A request for which a prefill instance holds blocks, or will."""

    state: RequestState
    peer: str
    transfer_id: str
    prefilled: bool
    added_at: float
    renewed_at: float
    # False while it is not known whether this instance may contact the peer.
    allowed: bool = False
    # The oldest message about it that has not been seen to arrive.
    sent: Future[Any] | None = None
    # The start of the prefill instance that has said that it has the offer.
    boot: str | None = None
    # Names its pushes, once its blocks have been asked for.
    nonce: str | None = None


@attrs.define
class _Wait:
    """A claim whose blocks have been asked for."""

    claim: _Claim
    digest: str
    deadline: float
    # The push of its `BlockRequest`.
    sent: Future[Any]
    accept: Accept | None = None

    @property
    def is_unanswered(self) -> bool:
        """If so, prefill hears the `BlockRequest` before any message that is sent from now on."""
        return not self.accept and self.sent.done() and not self.sent.exception()


class Consumer:
    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        core: KVCore,
        mailbox: Mailbox,
        contacts: Contacts,
        metrics: Metrics,
    ) -> None:
        self._timeout = setup.settings.handoff_timeout
        self._engine = engine
        self._mailbox = mailbox
        self._contacts = contacts
        self._metrics = metrics
        self._core = core
        self._claims: dict[RequestState, _Claim] = {}
        self._waits: dict[str, _Wait] = {}
        # For each transfer that has had a request here, the digests of the prompts that have come.
        self._delivered: Recent[str, set[str | None]] = Recent()
        self._next_review = 0.0

    def add(self, state: RequestState, params: Params) -> None:
        assert params.transfer_id
        now, prefilled = time.monotonic(), params.remote_engine_id is not None
        claim = _Claim(state, params.peer, params.transfer_id, prefilled, now, now)
        claim.allowed = bool(self._contacts.allows(claim.peer, now))
        if not state.request.abort_immediately:
            self._claims[state] = claim
            self._delivered.setdefault(claim.transfer_id, set())
        elif claim.allowed and claim.transfer_id not in self._delivered:
            # It has no prompt, and stands for a request that vLLM refused before any engine saw it.
            self._mailbox.send(claim.peer, Decline(claim.transfer_id, messages.ANY_PROMPT, None))

    def expects(self, state: RequestState) -> bool:
        return state in self._claims

    def has_queued_claims(self) -> bool:
        """Whether some request lacks only its turn and its blocks to ask for its prefill."""
        unasked = [state for state, claim in self._claims.items() if not claim.nonce]
        return not all(map(self.holds_back, unasked))

    def holds_back(self, state: RequestState) -> bool:
        """Whether it must wait before it can be told how many of its tokens will come."""
        if (claim := self._claims.get(state)) is None:
            return False
        if not claim.allowed:
            allowed = self._contacts.allows(claim.peer, claim.added_at)
            if allowed is False:
                state.rejection = f"kv_transfer_params: {claim.peer!r} is not listed under peers"
                del self._claims[state]
            if not allowed:
                return True
            claim.allowed = True
        if not self._engine.manager.enable_caching or self._sibling_has_it(claim):
            return False
        # A sibling is fetching the same prompt, which will then be in vLLM's own cache.
        return any(
            wait.claim.transfer_id == claim.transfer_id and wait.digest == state.handed_digest
            for wait in self._waits.values()
        )

    def offered_tokens(self, state: RequestState) -> int:
        if (claim := self._claims.get(state)) is None or not state.prefixes:
            return 0
        # As on one server, a further sample computes the end of its prompt that fills no block.
        little_is_left = state.handed_tokens - state.local < self._engine.hit_tokens
        return 0 if little_is_left and self._sibling_has_it(claim) else state.handed_tokens

    def ask(self, state: RequestState, external: int) -> bool:
        """Asks for the blocks if vLLM has just made room for them, and else lets them go."""
        if not external or state.local + external != self.offered_tokens(state):
            self.finish(state)
            return False
        engine, claim, nonce = self._engine, self._claims[state], uuid.uuid4().hex
        claim.nonce, digest = nonce, state.handed_digest
        assert digest
        asked = BlockRequest(
            claim.transfer_id,
            nonce,
            self._mailbox.address,
            engine.identity,
            digest,
            claim.prefilled,
            state.local,
            engine.topology,
            [address or "" for address in engine.addresses],
            messages.FEATURES,
        )
        sent = self._mailbox.send(claim.peer, asked)
        claim.sent = claim.sent if claim.sent and not claim.sent.done() else sent
        self._waits[nonce] = _Wait(claim, digest, time.monotonic() + self._timeout, sent)
        engine.commands.inbound.append(Expect(state.request.request_id, nonce))
        return True

    def hear(self, message: messages.Message) -> None:
        match message:
            case Renewed():
                self._on_renewed(message)
            case Refuse(nonce, reason, fatal) if nonce in self._waits:
                self._give_up(nonce, reason, fatal=fatal)
            case Accept(nonce) if nonce in self._waits:
                self._on_accept(self._waits[nonce], message)

    def step(self) -> None:
        if not self._claims or (now := time.monotonic()) < self._next_review:
            return
        self._next_review = now + _SECONDS_BETWEEN_REVIEWS
        for nonce, wait in list(self._waits.items()):
            if now > wait.deadline:
                self._metrics.count(expiries=1)
                self._give_up(nonce, f"nothing came within {self._timeout:g} s (handoff_timeout)")
        by_peer = defaultdict(list)
        for claim in list(self._claims.values()):
            if claim.sent and claim.sent.done():
                error, claim.sent = claim.sent.exception(), None
                if error:
                    self._lose(claim, str(error))
                    continue
            if claim.allowed or self._contacts.allows(claim.peer, claim.added_at):
                by_peer[claim.peer].append(claim)
        for peer, claims in by_peer.items():
            self._renew_if_due(peer, claims, now)

    def finish(self, state: RequestState, *, delivered: bool = False) -> None:
        """Nothing more is wanted for this request. Telling prefill frees its blocks at once."""
        if (claim := self._claims.pop(state, None)) is None:
            return
        self._waits.pop(claim.nonce or "", None)
        if delivered:
            self._delivered.setdefault(claim.transfer_id, set()).add(state.handed_digest)
        elif claim.allowed or self._contacts.allows(claim.peer, claim.added_at):
            digest = state.handed_digest or messages.ANY_PROMPT
            self._mailbox.send(claim.peer, Decline(claim.transfer_id, digest, claim.nonce))

    def reject(self, state: RequestState) -> None:
        assert state.rejection
        self._metrics.count(rejections=1)
        self._core.explain_failure(state.request.request_id, state.rejection)

    def _sibling_has_it(self, claim: _Claim) -> bool:
        delivered = self._delivered.get(claim.transfer_id)
        return bool(delivered and claim.state.handed_digest in delivered)

    def _on_accept(self, wait: _Wait, accept: Accept) -> None:
        engine, state, earlier = self._engine, wait.claim.state, wait.accept
        tokens = state.handed_tokens
        if not earlier and not messages.fits(engine.topology, accept.topology):
            return self._give_up(accept.nonce, messages.UNFIT)
        if accept.cuts is None:
            if earlier:
                return
            chunks, is_last = cuts.fixed(engine, state.local, tokens), True
        elif not cuts.are_sound(accept.cuts, tokens):
            return self._give_up(accept.nonce, "the prefill instance cut the prompt wrongly")
        else:
            # Each message repeats the cuts of those before it, which it may have overtaken.
            known = len(earlier.cuts or ()) if earlier else 0
            if earlier and len(accept.cuts) <= known:
                return
            spans = list(itertools.pairwise((0, *accept.cuts)))[known:]
            chunks = [c for span in spans for c in cuts.between(engine, state.local, tokens, *span)]
            is_last = tokens in accept.cuts
        source = earlier.topology if earlier else accept.topology
        wait.accept = Accept(accept.nonce, source, accept.cuts)
        wait.claim.boot = accept.boot
        wait.deadline = time.monotonic() + self._timeout
        table = engine.table(state.request)
        ranges = [
            BlockRange(g, run.start, [table[g][i].block_id for i in run]) for g, run in chunks
        ]
        if ranges or is_last:
            name, sliced = state.request.request_id, accept.cuts is not None
            receive = Receive(name, accept.nonce, ranges, source, sliced, is_last)
            engine.commands.inbound.append(receive)

    def _renew_if_due(self, peer: str, claims: list[_Claim], now: float) -> None:
        hello = self._contacts.find(peer)
        if not hello or messages.LEASES not in hello.features:
            return
        lease = min(self._timeout, hello.lease or self._timeout)
        interval = min(lease / 4, _MOST_SECONDS_BETWEEN_RENEWALS)
        if now - min(claim.renewed_at for claim in claims) < interval:
            return
        for at in range(0, len(claims), _MAX_IDS_IN_A_MESSAGE):
            some = claims[at : at + _MAX_IDS_IN_A_MESSAGE]
            ids = list({claim.transfer_id for claim in some})
            asked = (one.nonce for one in some if one.nonce in self._waits)
            nonces = tuple(nonce for nonce in asked if self._waits[nonce].is_unanswered)
            sent = self._mailbox.send(peer, Renew(peer, self._mailbox.address, ids, nonces))
            for claim in some:
                claim.renewed_at, claim.sent = now, claim.sent or sent

    def _on_renewed(self, message: Renewed) -> None:
        offered, lost = set(message.transfer_ids), set(message.lost_nonces)
        for claim in list(self._claims.values()):
            if claim.peer != message.to:
                continue
            if claim.boot not in (None, message.boot) or claim.nonce in lost:
                self._lose(claim, "the prefill instance has restarted")
            elif claim.transfer_id in offered:
                claim.boot = message.boot
                if wait := self._waits.get(claim.nonce or ""):
                    wait.deadline = time.monotonic() + self._timeout

    def _lose(self, claim: _Claim, reason: str) -> None:
        """A request that is still in the queue goes on as if it had never had a prefill. Else each
        would take its blocks in its turn, and wait for the lost instance all over again."""
        if claim.nonce is None:
            _log_loss(claim.state, "computing its prompt here", reason)
            self._metrics.count(recomputes=1)
            self.finish(claim.state)
        elif claim.nonce in self._waits:
            self._give_up(claim.nonce, reason)

    def _give_up(self, nonce: str, reason: str, *, fatal: bool = False) -> None:
        state = self._waits.pop(nonce).claim.state
        _log_loss(state, "failing it" if fatal else "computing its prompt here", reason)
        if fatal:
            state.rejection = f"kv_transfer_params: {reason[:300]}"
            self.reject(state)
        self._engine.commands.inbound.append(GiveUp(state.request.request_id, fatal))


def _log_loss(state: RequestState, outcome: str, reason: str) -> None:
    name = state.request.request_id
    log.warning("no prefill for request %r, so %s: %r", name, outcome, reason[:300])
