"""Drives the `PrefillTable`: holds the blocks that it offers, and has the ranks push them.

A message is answered as it comes, so that decode is ready before the step that computes its blocks
has ended. Blocks are held, sent and released on the step thread alone.
"""

import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from xferkit import Address, Metrics
from xferkit.prefix.handoff import messages
from xferkit.prefix.handoff.cuts import BlockRun
from xferkit.prefix.handoff.messages import BlockRequest, Decline, RenewClaims
from xferkit.prefix.handoff.offers import Offer
from xferkit.prefix.handoff.prefill_table import FreeBlocks, HoldBlocks, PrefillTable, PushBlocks
from xferkit.vllm.identity import difference
from xferkit.vllm.kv.commands import BlockRange, SendCommand
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.mailbox import Mailbox
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

# What vLLM puts around a client's request id: a sample's number before it, a prompt's number after
# it, and then eight random digits.
_SEQUENCE_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*?)-\d+|(.*?))(?:-[0-9a-f]{8})?", re.S)
# A GPU has computed a shorter step almost as soon as it is launched.
_TOKENS_WORTH_MARKS = 2048

# vLLM's blocks, by their KV group and their number within the request.
Placement = dict[tuple[int, int], Any]


class Prefill:
    def __init__(
        self, setup: Setup, engine: KVEngine, mailbox: Mailbox, metrics: Metrics, engine_id: str
    ) -> None:
        self._setup, self._engine, self._engine_id = setup, engine, engine_id
        self._mailbox, self._metrics = mailbox, metrics
        self._offers: dict[RequestState, Offer[RequestState]] = {}
        self._held: dict[Offer[RequestState], Placement] = {}
        # The jobs that still push, by the nonce of the request for them.
        self._jobs: dict[str, set[int]] = {}
        self._lock = threading.Lock()  # Guards the two below.
        self._table: PrefillTable[RequestState] = PrefillTable(
            engine, engine.identity, setup.settings.handoff_timeout, lambda: uuid.uuid4().hex
        )
        self._declined_nonces: list[str] = []

    @property
    def busy(self) -> bool:
        """An offer without blocks needs no step but its request's, and must not hold up a pause."""
        return bool(self._held)

    def add(self, state: RequestState, transfer_id: str | None) -> None:
        parts = _SEQUENCE_ID.fullmatch(state.request.request_id)
        assert parts
        with self._lock:
            offer = self._table.add(state, parts[1] or parts[2], transfer_id, time.monotonic())
        self._offers[state] = offer
        self._mailbox.tell_first_engine()
        if self._engine.has_state and state.handed_tokens:
            self._engine.stop_prefill_at(state.request, state.handed_tokens)

    def hear(self, message: BlockRequest | Decline | RenewClaims) -> None:
        """Runs off the step thread."""
        problem = self._problem(message) if isinstance(message, BlockRequest) else None
        with self._lock:
            table, now = self._table, time.monotonic()
            if isinstance(message, BlockRequest):
                table.on_block_request(message, problem, now)
            elif isinstance(message, RenewClaims):
                table.on_renew(message, now)
            else:
                table.on_decline(message, now)
                if message.nonce and message.nonce in self._jobs:
                    self._declined_nonces.append(message.nonce)
            self._mailbox.send_all(table.outbox)

    def step(
        self, progress: Sequence[tuple[RequestState, int]], has_queued_claims: Callable[[], bool]
    ) -> None:
        commands = self._engine.commands
        with self._lock:
            while self._declined_nonces:
                commands.cancelled_jobs += self._jobs.get(self._declined_nonces.pop(), ())
            for state, computed in progress if self._offers else ():
                offer = self._offers.get(state)
                if offer is None or not offer.is_computing:
                    continue
                if computed - offer.computed >= _TOKENS_WORTH_MARKS:
                    commands.marks_layers = True
            self._table.on_step(progress, has_queued_claims, time.monotonic())
            self._carry_out()

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        """Gives the `kv_transfer_params` for the decode request."""
        if (offer := self._offers.pop(state, None)) is None:
            return None
        aborted = state.request.status.name in ("FINISHED_ABORTED", "FINISHED_ERROR")
        with self._lock:
            self._table.on_request_ended(offer, time.monotonic(), aborted=aborted)
            self._mailbox.send_all(self._table.outbox)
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
        """An engine in its caller's process takes no step before it sleeps, so its offers could
        neither be collected nor expire, and vLLM cannot clear a cache whose blocks are held."""
        with self._lock:
            for offer in self._table.offers:
                if offer.holds_blocks:
                    self._table.call_off(offer, "the prefill instance is clearing its cache")
            self._carry_out()

    def _problem(self, asked: BlockRequest) -> str | None:
        if different := difference(self._engine.identity, asked.identity):
            return f"the two instances differ in: {different}"
        if not messages.fits(self._engine.topology, asked.topology):
            return messages.UNFIT
        allowed = all(self._setup.allows(address, any_port=True) for address in asked.addresses)
        if not allowed or len(asked.addresses) != asked.topology.ranks:
            return "the decode instance has ranks that the prefill instance's peers do not list"
        return None

    def _carry_out(self) -> None:
        self._mailbox.send_all(self._table.outbox)
        orders, self._table.orders = self._table.orders, []
        for order in orders:
            match order:
                case HoldBlocks(offer, runs):
                    self._held[offer] = self._place(offer, runs)
                    self._engine.hold(self._held[offer].values())
                case PushBlocks(offer, runs):
                    self._push(offer, runs, self._held.get(offer) or self._place(offer, runs))
                case FreeBlocks(offer, expired):
                    self._engine.release(list(self._held.pop(offer).values()))
                    if expired:
                        self._metrics.count(expiries=1)

    def _place(self, offer: Offer[RequestState], runs: list[BlockRun]) -> Placement:
        table = self._engine.table(offer.request.request)
        return {(group, index): table[group][index] for group, run in runs for index in run}

    def _push(self, offer: Offer[RequestState], runs: list[BlockRun], blocks: Placement) -> None:
        asked = offer.asked
        assert asked

        def ended(succeeded: bool) -> None:
            self._jobs[asked.nonce].remove(job)
            if not self._jobs[asked.nonce]:
                del self._jobs[asked.nonce]
            if not succeeded:
                with self._lock:
                    self._table.call_off(offer, "a push failed")
                    self._mailbox.send_all(self._table.outbox)

        job = self._engine.start_job([blocks[g, i] for g, run in runs for i in run], ended)
        self._jobs.setdefault(asked.nonce, set()).add(job)
        ranges = [BlockRange(g, run.start, [blocks[g, i].block_id for i in run]) for g, run in runs]
        send = SendCommand(job, asked.nonce, ranges, asked.topology, asked.addresses)
        self._engine.commands.outbound.append(send)
