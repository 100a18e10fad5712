"""Drives the `DecodeTable`, on the step thread: has the ranks receive a prompt, or give it up."""

import logging
import time
import uuid

from xferkit import Metrics
from xferkit.prefix.handoff.decode_table import (
    ClaimState,
    DecodeClaim,
    DecodeTable,
    PrefillLost,
    ReceiveBlocks,
)
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.commands import BlockRange, ExpectCommand, GiveUpCommand, ReceiveCommand
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.mailbox import Mailbox
from xferkit.vllm.kv.params import Params
from xferkit.vllm.kv.request import RequestState

log = logging.getLogger("xferkit")


class Decode:
    def __init__(
        self, timeout: float, engine: KVEngine, core: KVCore, mailbox: Mailbox, metrics: Metrics
    ) -> None:
        self._engine, self._core, self._mailbox, self._metrics = engine, core, mailbox, metrics
        caching = engine.manager.enable_caching
        self.table: DecodeTable[RequestState] = DecodeTable(
            engine, engine.identity, mailbox.address, timeout, caches_prefixes=caching
        )
        # A claim enters the table only when it is known that this instance may contact its peer.
        self._unchecked: dict[RequestState, DecodeClaim[RequestState]] = {}

    def add(self, state: RequestState, params: Params) -> None:
        assert params.transfer_id
        now, prefilled = time.monotonic(), params.remote_engine_id is not None
        if not state.request.abort_immediately:
            self._unchecked[state] = DecodeClaim(
                state, params.peer, params.transfer_id, prefilled, now, params.remote_only_sequence
            )
            self._check(state)
        elif self._mailbox.allows(params.peer, now):
            self.table.decline_all(params.peer, params.transfer_id)
            self._carry_out()

    def expects(self, state: RequestState) -> bool:
        return state in self._unchecked or state in self.table.claims

    def holds_back(self, state: RequestState) -> bool:
        """Whether it must wait before it can be told how many of its tokens will come."""
        return state in self._unchecked or self.table.waits_for_sibling(state)

    def ask(self, state: RequestState, external: int) -> bool:
        """Asks for the blocks if vLLM has just made room for them, and else lets them go."""
        if not external or state.local + external != self.table.offered_tokens(state):
            self.finish(state)
            return False
        nonce, addresses = uuid.uuid4().hex, [one or "" for one in self._engine.addresses]
        self.table.ask(state, nonce, addresses, time.monotonic())
        self._engine.commands.inbound.append(ExpectCommand(state.request.request_id, nonce))
        self._carry_out()
        return True

    def step(self) -> None:
        for state in list(self._unchecked):
            self._check(state)
        mailbox, now = self._mailbox, time.monotonic()
        for _ in range(len(mailbox.answers)):
            self.table.on_answer(mailbox.answers.popleft(), now)
        for _ in range(len(mailbox.undelivered)):
            self.table.on_undelivered(*mailbox.undelivered.popleft())
        self.table.on_step(now)
        self._carry_out()

    def finish(self, state: RequestState, *, delivered: bool = False) -> None:
        if state in self._unchecked:
            self._check(state)
            self._unchecked.pop(state, None)
        self.table.finish(state, delivered=delivered)
        self._carry_out()

    def reject(self, state: RequestState, cause: str) -> None:
        """A request's hand-off cannot be made. vLLM's policy for failed loads says what follows."""
        if state.is_refused or state.has_finished or state.request.abort_immediately:
            return
        self._metrics.count(rejections=1)
        request, cause = state.request, f"kv_transfer_params: {cause}"
        if self._core.recomputes_failed_loads:
            log.warning("computing request %r here: %s", request.request_id, cause)
        else:
            state.is_refused = True
            self._core.refuse(request, cause)

    def _check(self, state: RequestState) -> None:
        claim = self._unchecked[state]
        if (allowed := self._mailbox.allows(claim.peer, claim.added_at)) is None:
            return
        del self._unchecked[state]
        if allowed:
            self.table.add(claim)
        else:
            self.reject(state, f"{claim.peer!r} is not listed under peers")

    def _carry_out(self) -> None:
        self._mailbox.send_all(self.table.outbox)
        orders, self.table.orders = self.table.orders, []
        for order in orders:
            if isinstance(order, ReceiveBlocks):
                self._receive(order)
            else:
                self._give_up(order)

    def _receive(self, order: ReceiveBlocks[RequestState]) -> None:
        claim, request = order.claim, order.claim.request.request
        assert claim.source
        table = self._engine.table(request)
        ranges = [
            BlockRange(group, run.start, [table[group][index].block_id for index in run])
            for group, run in order.runs
        ]
        receive = ReceiveCommand(
            request.request_id, claim.nonce, ranges, claim.source, order.is_last
        )
        self._engine.commands.inbound.append(receive)

    def _give_up(self, loss: PrefillLost[RequestState]) -> None:
        name, reason = loss.claim.request.request.request_id, loss.reason[:300]
        log.warning("no prefill for request %r, so computing its prompt here: %r", name, reason)
        if loss.expired:
            self._metrics.count(expiries=1)
        if loss.claim.state is ClaimState.GIVEN_UP:
            self._engine.commands.inbound.append(GiveUpCommand(name))
        else:  # A load is counted as a recompute when it has ended, but this request has none.
            self._metrics.count(recomputes=1)
