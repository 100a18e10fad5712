"""The prefill side: offers a request's blocks, and pushes each chunk once it is wanted."""

import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any

import attrs

from xferkit import Address, InputError, Metrics
from xferkit.vllm.greeting import difference
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Message, Refuse
from xferkit.vllm.kv import shards
from xferkit.vllm.kv.commands import BlockRange, Send
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import Phase, RequestState
from xferkit.vllm.setup import Setup

_MAX_REMEMBERED = 4096


@attrs.define(eq=False)
class _Offer:
    transfer_id: str
    state: RequestState
    # All but the prompt's last token, which decode computes for its logits.
    tokens: int
    asked: BlockRequest | None = None
    # The chunks that are wanted and not yet sent, as (group, block numbers).
    unsent: list[tuple[int, range]] = attrs.Factory(list)
    # Once the prompt is computed: every block that could be wanted, by (group, block number).
    held: dict[tuple[int, int], Any] | None = None
    deadline: float = float("inf")

    @property
    def digest(self) -> str | None:
        return self.state.prefixes.digest(self.tokens) if self.state.prefixes else None


class Producer:
    def __init__(
        self, setup: Setup, engine: Engine, mailbox: Mailbox, metrics: Metrics, engine_id: str
    ) -> None:
        self._setup = setup
        self._engine = engine
        self._mailbox = mailbox
        self._metrics = metrics
        self._engine_id = engine_id
        self._offers: dict[str, _Offer] = {}
        self._by_request: dict[RequestState, _Offer] = {}
        # Messages that came before their request was scheduled, each with its deadline.
        self._early: list[tuple[BlockRequest | Decline, float]] = []
        self._ended: dict[str, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._offers)

    def add(self, state: RequestState, transfer_id: str | None) -> None:
        if transfer_id in self._offers:
            raise InputError("transfer_id belongs to another request. Give each its own.")
        tokens = state.request.num_prompt_tokens - 1
        if self._engine.has_state and tokens:
            _stop_before_last_token(state.request, self._engine.manager.block_pool.hash_block_size)
        offer = _Offer(transfer_id or uuid.uuid4().hex, state, tokens)
        self._offers[offer.transfer_id] = self._by_request[state] = offer
        self._ended.pop(offer.transfer_id, None)

    def screen(self, message: Message) -> bool:
        """Refuses at once what can never be given. Runs off the step thread, and only reads."""
        if not isinstance(message, BlockRequest):
            return True
        if not self._setup.allows(message.reply_to, any_port=True):
            return False
        if problem := self._problem(message) or self._gone(message):
            self._refuse(message, problem)
        return not problem

    def hear(self, message: BlockRequest | Decline) -> None:
        self._early.append((message, time.monotonic() + self._setup.settings.handoff_timeout))

    def step(self, progress: Sequence[tuple[RequestState, int]]) -> None:
        if not self._offers and not self._early:
            return
        now = time.monotonic()
        self._early = [
            (message, deadline)
            for message, deadline in self._early[-_MAX_REMEMBERED:]
            if now < deadline and not self._settle(message)
        ]
        computed = dict(progress)
        for offer in list(self._offers.values()):
            if offer.held is None and offer.state in computed:
                self._advance(offer, computed[offer.state])
            if offer.held is not None and offer.asked:
                self._send(offer, offer.unsent, offer.held)
                self._drop(offer)
            elif now > offer.deadline:
                self._metrics.count(expiries=1)
                self._drop(offer)

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        if (offer := self._by_request.pop(state, None)) is None:
            return None
        aborted = state.request.status.name in ("FINISHED_ABORTED", "FINISHED_ERROR")
        if self._offers.get(offer.transfer_id) is offer and (aborted or offer.held is None):
            if offer.asked:
                self._refuse(offer.asked, "the prefill request ended early")
            self._drop(offer)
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

    def _problem(self, asked: BlockRequest) -> str | None:
        if different := difference(self._engine.identity, asked.identity):
            return f"the two instances differ in: {different}"
        if not messages.fits(self._engine.topology, asked.topology):
            return "the two instances' ranks cannot be mapped to each other"
        allowed = all(self._setup.allows(address, any_port=True) for address in asked.addresses)
        if not allowed or len(asked.addresses) != asked.topology.ranks:
            return "the decode instance has ranks that the prefill instance's peers do not list"
        return None

    def _gone(self, asked: BlockRequest) -> str | None:
        began = asked.prefilled or asked.transfer_id in self._ended
        if began and asked.transfer_id not in self._offers:
            return "the prefill has expired, or was taken already"
        return None

    def _settle(self, message: BlockRequest | Decline) -> bool:
        """Acts on a message, unless its request has yet to be scheduled."""
        offer = self._offers.get(message.transfer_id)
        if offer is None:
            if isinstance(message, Decline):
                return message.transfer_id in self._ended
            if gone := self._gone(message):
                self._refuse(message, gone)
            return bool(gone)
        if offer.state.phase is Phase.NEW and not offer.state.prefixes:
            return False
        if isinstance(message, Decline):
            own = not offer.asked or offer.asked.nonce == message.nonce
            if own and message.digest == offer.digest:
                self._drop(offer)
        elif offer.digest is None or offer.asked:
            self._refuse(message, "the prefill cannot be identified, or was taken already")
        elif message.digest != offer.digest or not 0 <= message.local_tokens < offer.tokens:
            self._refuse(
                message, "transfer_id belongs to a request with another prompt", fatal=True
            )
        else:
            offer.asked = message
            offer.unsent = [
                (number, chunk)
                for number, group in enumerate(self._engine.groups)
                for chunk in shards.chunks(
                    self._engine.needed(number, message.local_tokens, offer.tokens),
                    group.block_size,
                )
            ]
            self._mailbox.send(message.reply_to, Accept(message.nonce, self._engine.topology))
        return True

    def _advance(self, offer: _Offer, computed: int) -> None:
        engine = self._engine
        complete = computed >= offer.state.request.num_prompt_tokens
        if not complete and not offer.asked:
            return
        table = engine.table(offer.state.request)
        if complete:
            # They are held now, because a sliding window has moved on when the request ends.
            groups = range(len(engine.groups) if offer.tokens else 0)
            offer.held = {
                (g, i): table[g][i] for g in groups for i in engine.needed(g, 0, offer.tokens)
            }
            engine.hold(offer.held.values())
            offer.deadline = time.monotonic() + self._setup.settings.handoff_timeout
            return
        ready = [
            (g, c) for g, c in offer.unsent if c.stop * engine.groups[g].block_size <= computed
        ]
        offer.unsent = [chunk for chunk in offer.unsent if chunk not in ready]
        self._send(offer, ready, {(g, i): table[g][i] for g, chunk in ready for i in chunk})

    def _send(
        self, offer: _Offer, chunks: list[tuple[int, range]], blocks: dict[tuple[int, int], Any]
    ) -> None:
        if not chunks or not (asked := offer.asked):
            return
        used = [blocks[group, index] for group, chunk in chunks for index in chunk]
        job = self._engine.start_job(used, functools.partial(self._sent, offer))
        listed = [BlockRange(g, c.start, [blocks[g, i].block_id for i in c]) for g, c in chunks]
        self._engine.commands.outbound.append(
            Send(job, asked.nonce, listed, asked.topology, asked.addresses)
        )

    def _sent(self, offer: _Offer, succeeded: bool) -> None:
        if not succeeded and offer.asked:
            self._refuse(offer.asked, "a push failed")
            self._drop(offer)

    def _refuse(self, asked: BlockRequest, reason: str, *, fatal: bool = False) -> None:
        self._mailbox.send(asked.reply_to, Refuse(asked.nonce, reason, fatal))

    def _drop(self, offer: _Offer) -> None:
        if self._offers.get(offer.transfer_id) is offer:
            del self._offers[offer.transfer_id]
            self._engine.release(list((offer.held or {}).values()))
            self._ended[offer.transfer_id] = None
            if len(self._ended) > _MAX_REMEMBERED:
                del self._ended[next(iter(self._ended))]


def _stop_before_last_token(request: Any, hash_block_size: int) -> None:
    """Recurrent state cannot be wound back, so prefill must not see the token that decode runs."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[-1:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:-1]
    del request._all_token_ids[-1:]  # noqa: SLF001  # vLLM's own, with no public way to change it.
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
    del request.block_hashes[request.num_prompt_tokens // hash_block_size :]
