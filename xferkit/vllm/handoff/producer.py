"""The prefill side: offers a request's blocks, and pushes those that are wanted, step by step.

A message is answered as it comes, so that decode is ready before the step that computes its blocks
has ended. Blocks are held, sent and released on the step thread alone.
"""

import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xferkit import Address, Metrics
from xferkit.vllm.handoff import cuts, messages
from xferkit.vllm.handoff.cuts import BlockRun
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Refuse, Renew, Renewed
from xferkit.vllm.handoff.offers import Offer, Offers
from xferkit.vllm.handoff.recent import Recent
from xferkit.vllm.identity import difference
from xferkit.vllm.kv.commands import BlockRange, Send
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

_MAX_EARLY_FOR_AN_ID = 1024
# The sequences of one request reach an engine within this time of each other.
_SIBLING_SECONDS = 2.0
# How long an engine that is full of finished offers keeps decode waiting for a further one.
_STALL_SECONDS = 5.0
# A GPU has computed a shorter step almost as soon as it is launched.
_TOKENS_WORTH_MARKS = 2048
_ANOTHER_PROMPT = "transfer_id belongs to a request with another prompt"
_NEW_WEIGHTS = "the prefill instance's weights have changed"


class _Early(NamedTuple):
    """A message whose offer has not come yet."""

    message: BlockRequest | Decline
    heard_at: float


class Producer:
    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        mailbox: Mailbox,
        metrics: Metrics,
        engine_id: str,
        has_sibling_engines: Callable[[], bool],
        has_queued_claims: Callable[[], bool],
    ) -> None:
        self._setup = setup
        self._lease = setup.settings.handoff_timeout
        self._engine = engine
        self._mailbox = mailbox
        self._metrics = metrics
        self._engine_id = engine_id
        self._has_sibling_engines = has_sibling_engines
        self._has_queued_claims = has_queued_claims
        self._boot = uuid.uuid4().hex
        self._by_request: dict[RequestState, Offer] = {}
        # The jobs that still push, by the nonce of the request for them.
        self._jobs: dict[str, set[int]] = {}
        self._heard_nonces: Recent[str, None] = Recent()  # Used on the mailbox's thread alone.
        self._lock = threading.Lock()  # Guards all below, and the offers' fields.
        self._offers = Offers()
        self._early: Recent[str, list[_Early]] = Recent()
        self._stepped_at = 0.0
        self._stalled_since: float | None = None
        # For the next step: blocks to release, and nonces whose pushes are to be cancelled.
        self._unwanted_blocks: list[list[Any]] = []
        self._unwanted_nonces: list[str] = []

    @property
    def busy(self) -> bool:
        """An offer without blocks needs no step but its request's, and must not hold up a pause."""
        with self._lock:
            holds = any(offer.held is not None for offer in self._offers)
            return holds or bool(self._unwanted_blocks)

    def add(self, state: RequestState, transfer_id: str | None) -> None:
        with self._lock:
            self._by_request[state] = self._offers.add(state, transfer_id)
            self._stepped_at = time.monotonic()
        if self._engine.has_state and state.handed_tokens:
            self._engine.stop_prefill_at(state.request, state.handed_tokens)

    def hear(self, message: BlockRequest | Decline | Renew) -> None:
        """Runs off the step thread."""
        if not isinstance(message, Decline) and not self._mailbox.may_answer(message.reply_to):
            return
        if isinstance(message, BlockRequest):
            self._heard_nonces[message.nonce] = None
            if problem := self._problem(message):
                self._refuse(message, problem)
                message = Decline(message.transfer_id, messages.ANY_PROMPT, None)
        with self._lock:
            now = time.monotonic()
            if isinstance(message, Renew):
                return self._renew(message, now)
            early = self._early.setdefault(message.transfer_id, [])
            if isinstance(message, Decline) and message.nonce:
                if message.nonce in self._jobs:
                    self._unwanted_nonces.append(message.nonce)
                early[:] = [one for one in early if one.message.nonce != message.nonce]
            early.append(_Early(message, now))
            del early[:-_MAX_EARLY_FOR_AN_ID]
            self._settle(message.transfer_id, now)

    def step(self, progress: Sequence[tuple[RequestState, int]]) -> None:
        with self._lock:
            self._stepped_at = now = time.monotonic()
            for nonce in self._unwanted_nonces:
                self._engine.commands.cancelled_jobs += self._jobs.get(nonce, ())
            self._unwanted_nonces.clear()
            computed = dict(progress) if self._offers else {}
            for offer in self._offers:
                if offer.held is None and offer.state in computed:
                    self._advance(offer, computed[offer.state], now)
                if offer.transfer_id in self._early:
                    self._settle(offer.transfer_id, now)
                if self._is_stale(offer) and offer in self._offers:
                    self._call_off(offer, _NEW_WEIGHTS)
                if offer.asked and (offer.held is not None or offer.state in computed):
                    self._send_ready(offer)
                elif now > offer.deadline and offer in self._offers:
                    self._metrics.count(expiries=1)
                    self._drop(offer)
            if progress:
                self._stalled_since = None
            else:
                self._break_stall(now)
            self._release_unwanted()

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        if (offer := self._by_request.pop(state, None)) is None:
            return None
        aborted = state.request.status.name in ("FINISHED_ABORTED", "FINISHED_ERROR")
        with self._lock:
            if offer in self._offers and (aborted or offer.held is None):
                self._call_off(offer, "the prefill request ended early")
                self._settle(offer.transfer_id, time.monotonic())
        if aborted:
            return None
        where = Address.parse(self._mailbox.address)
        assert where
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "transfer_id": offer.transfer_id,
            "remote_engine_id": self._engine_id,
            "remote_request_id": state.request.request_id,
            "remote_host": where.host,
            "remote_port": where.port,
            # Routers expect the field. Block ids stay inside each instance.
            "remote_block_ids": [],
        }

    def withdraw_finished(self) -> None:
        """Gives back the blocks of all offers now, without waiting for a step."""
        with self._lock:
            for offer in self._offers:
                if offer.held is not None:
                    self._call_off(offer, "the prefill instance is clearing its cache")
            self._release_unwanted()

    def _release_unwanted(self) -> None:
        while self._unwanted_blocks:
            self._engine.release(self._unwanted_blocks.pop())

    def _problem(self, asked: BlockRequest) -> str | None:
        if different := difference(self._engine.identity, asked.identity):
            return f"the two instances differ in: {different}"
        if not messages.fits(self._engine.topology, asked.topology):
            return messages.UNFIT
        allowed = all(self._setup.allows(address, any_port=True) for address in asked.addresses)
        if not allowed or len(asked.addresses) != asked.topology.ranks:
            return "the decode instance has ranks that the prefill instance's peers do not list"
        return None

    def _break_stall(self, now: float) -> None:
        """Decode may have given all its blocks to prompts that find no room here, while the blocks
        here wait for room there. Two instances with both roles may also each be full of offers
        for the other. Both sides would renew for ever, so decode is told to compute something."""
        held = [offer for offer in self._offers if offer.held]
        given_up = [offer for offer in self._offers if offer.asked and offer.is_queued]
        patience = min(self._lease, _STALL_SECONDS) if held and given_up else self._lease
        if held and not given_up and self._has_queued_claims():
            given_up = held
        if not given_up or self._stalled_since is None:
            self._stalled_since = now if given_up else None
        elif now - self._stalled_since > patience:
            self._stalled_since = None
            for offer in given_up:
                self._call_off(offer, "the prefill instance has no room for it")

    def _renew(self, message: Renew, now: float) -> None:
        for transfer_id in message.transfer_ids:
            for offer in self._offers.of(transfer_id):
                offer.deadline = max(offer.deadline, now + self._lease)
            self._settle(transfer_id, now)
        # An engine that hangs must not keep others waiting for ever.
        stepping = now - self._stepped_at < self._lease
        offered = [one for one in message.transfer_ids if stepping and self._offers.of(one)]
        lost = tuple(nonce for nonce in message.nonces if nonce not in self._heard_nonces)
        self._mailbox.send(message.reply_to, Renewed(message.to, self._boot, offered, lost))

    def _settle(self, transfer_id: str, now: float) -> None:
        """Acts on those of a transfer's messages that can be acted on, and keeps the others."""
        left = []
        for early in self._early.pop(transfer_id, ()):
            message, waited = early.message, now - early.heard_at
            if waited > self._lease and not self._offers.of(transfer_id):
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
        offers = self._offers.of(message.transfer_id)
        free = [offer for offer in offers if not offer.asked]
        if message.digest == messages.ANY_PROMPT and not message.nonce:
            for offer in free:
                self._drop(offer)
            return False  # More of its sequences may come.
        own = [one for one in offers if one.asked and one.asked.nonce == message.nonce]
        if meant := own or [one for one in free if one.digest == message.digest]:
            self._drop(meant[0])
            return True
        return bool(message.nonce) and message.transfer_id in self._offers.ended

    def _answer(self, asked: BlockRequest, waited: float) -> bool:
        offers = self._offers.of(asked.transfer_id)
        alike = [offer for offer in offers if offer.digest == asked.digest]
        ended = self._offers.ended.get(asked.transfer_id, set())
        if free := next((offer for offer in alike if not offer.asked), None):
            self._accept(free, asked)
        elif any(offer.awaits_digest for offer in offers):
            return False
        elif alike or ended & {asked.digest, None} or (asked.prefilled and not offers):
            self._refuse(asked, "the prefill has expired, or was taken already")
        elif any(map(self._is_stale, offers)):
            self._refuse(asked, _NEW_WEIGHTS)
        elif any(offer.digest is None for offer in offers):
            self._refuse(asked, "the prefill cannot be identified")
        elif asked.prefilled:
            # vLLM spreads a request's prompts over its engines, and names only one of those.
            self._refuse(asked, _ANOTHER_PROMPT, fatal=not self._has_sibling_engines())
        elif (offers or ended) and waited > _SIBLING_SECONDS and all(o.answered for o in offers):
            self._refuse(asked, _ANOTHER_PROMPT)
        else:
            return False
        return True

    def _is_stale(self, offer: Offer) -> bool:
        return offer.root not in ("", self._engine.root)

    def _accept(self, offer: Offer, asked: BlockRequest) -> None:
        if not 0 <= asked.local_tokens < offer.tokens:
            return self._refuse(asked, _ANOTHER_PROMPT, fatal=True)
        offer.asked, offer.root = asked, offer.root or self._engine.root
        if messages.CUTS in asked.features:
            self._cut(offer)
        else:
            offer.unsent = cuts.fixed(self._engine, asked.local_tokens, offer.tokens)
        self._say_accepted(offer)

    def _cut(self, offer: Offer) -> bool:
        """Adds the pushes for what has been computed since the last cut, if there are any."""
        assert offer.asked
        start, stop = offer.cuts[-1] if offer.cuts else 0, offer.tokens
        if offer.held is None:
            stop = min(offer.computed, stop - 1) // cuts.GRAIN * cuts.GRAIN
        chunks = cuts.between(self._engine, offer.asked.local_tokens, offer.tokens, start, stop)
        if stop <= start or not (chunks or stop == offer.tokens):
            return False
        offer.cuts.append(stop)
        offer.unsent += chunks
        return True

    def _say_accepted(self, offer: Offer) -> None:
        assert offer.asked
        accept = Accept(offer.asked.nonce, self._engine.topology)
        if messages.CUTS in offer.asked.features:
            accept = Accept(accept.nonce, accept.topology, tuple(offer.cuts), self._boot)
        self._mailbox.send(offer.asked.reply_to, accept)

    def _advance(self, offer: Offer, computed: int, now: float) -> None:
        if offer not in self._offers:
            return
        engine = self._engine
        engine.commands.marks_layers |= computed - offer.computed >= _TOKENS_WORTH_MARKS
        offer.computed, offer.root = computed, offer.root or engine.root
        if computed >= offer.state.request.num_prompt_tokens:
            # They are held now, because a sliding window has moved on when the request ends.
            table = engine.table(offer.state.request)
            groups = range(len(engine.groups) if offer.tokens else 0)
            offer.held = {
                (g, i): table[g][i] for g in groups for i in engine.needed(g, 0, offer.tokens)
            }
            engine.hold(offer.held.values())
            offer.deadline = now + self._lease
        if offer.asked and messages.CUTS in offer.asked.features and self._cut(offer):
            self._say_accepted(offer)

    def _send_ready(self, offer: Offer) -> None:
        engine = self._engine
        if offer not in self._offers:
            return
        if offer.held is not None:
            self._send(offer, offer.unsent, offer.held)
            self._drop(offer)
        else:
            sizes = [group.block_size for group in engine.groups]
            table = engine.table(offer.state.request)
            ready = [
                one for one in offer.unsent if one.blocks.stop * sizes[one.group] <= offer.computed
            ]
            offer.unsent = [chunk for chunk in offer.unsent if chunk not in ready]
            self._send(offer, ready, {(g, i): table[g][i] for g, blocks in ready for i in blocks})

    def _send(
        self, offer: Offer, chunks: list[BlockRun], blocks: Mapping[tuple[int, int], Any]
    ) -> None:
        if not chunks or not (asked := offer.asked):
            return

        def ended(succeeded: bool) -> None:
            self._jobs[asked.nonce].remove(job)
            if not self._jobs[asked.nonce]:
                del self._jobs[asked.nonce]
            if not succeeded:
                with self._lock:
                    self._call_off(offer, "a push failed")

        job = self._engine.start_job([blocks[g, i] for g, run in chunks for i in run], ended)
        self._jobs.setdefault(asked.nonce, set()).add(job)
        listed = [BlockRange(g, c.start, [blocks[g, i].block_id for i in c]) for g, c in chunks]
        sliced = messages.CUTS in asked.features
        self._engine.commands.outbound.append(
            Send(job, asked.nonce, listed, asked.topology, asked.addresses, sliced)
        )

    def _refuse(self, asked: BlockRequest, reason: str, *, fatal: bool = False) -> None:
        self._mailbox.send(asked.reply_to, Refuse(asked.nonce, reason, fatal))

    def _call_off(self, offer: Offer, reason: str) -> None:
        if offer.asked:
            self._refuse(offer.asked, reason)
        self._drop(offer)

    def _drop(self, offer: Offer) -> None:
        if offer in self._offers:
            self._offers.remove(offer)
            if offer.held:
                self._unwanted_blocks.append(list(offer.held.values()))
