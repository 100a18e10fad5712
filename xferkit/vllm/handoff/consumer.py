"""The decode side: asks for a request's blocks, and gives up on them in time."""

import logging
import time
import uuid
from concurrent.futures import Future
from typing import Any

import attrs

from xferkit import Metrics
from xferkit.vllm.handoff import messages
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Refuse
from xferkit.vllm.handoff.params import Params
from xferkit.vllm.kv import shards
from xferkit.vllm.kv.commands import BlockRange, Expect, GiveUp, Receive
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")


@attrs.define
class _Wait:
    state: RequestState
    sent: Future[Any]
    deadline: float
    accepted: bool = False


class Consumer:
    def __init__(self, setup: Setup, engine: Engine, mailbox: Mailbox, metrics: Metrics) -> None:
        self._timeout = setup.settings.handoff_timeout
        self._engine = engine
        self._mailbox = mailbox
        self._metrics = metrics
        # Requests whose prefill still holds blocks for them, with the nonce once they have asked.
        self._owed: dict[RequestState, tuple[Params, str | None]] = {}
        self._waits: dict[str, _Wait] = {}

    def add(self, state: RequestState, params: Params) -> None:
        self._owed[state] = (params, None)

    def expects(self, state: RequestState) -> bool:
        return state in self._owed

    def offered_tokens(self, state: RequestState) -> int:
        return _tokens(state) if self.expects(state) and state.prefixes else 0

    def ask(self, state: RequestState, external: int) -> bool:
        """Asks for the blocks if vLLM has just made room for them, and else lets them go."""
        if not external or state.local + external != self.offered_tokens(state):
            self.finish(state)
            return False
        engine, nonce = self._engine, uuid.uuid4().hex
        params, _ = self._owed[state]
        assert state.prefixes and params.transfer_id
        asked = BlockRequest(
            params.transfer_id,
            nonce,
            self._mailbox.address,
            engine.identity,
            state.prefixes.digest(_tokens(state)),
            params.remote_engine_id is not None,
            state.local,
            engine.topology,
            [address or "" for address in engine.addresses],
        )
        self._owed[state] = (params, nonce)
        sent = self._mailbox.send(params.peer, asked)
        self._waits[nonce] = _Wait(state, sent, time.monotonic() + self._timeout)
        engine.commands.inbound.append(Expect(state.request.request_id))
        return True

    def hear(self, message: Accept | Refuse) -> None:
        if (wait := self._waits.get(message.nonce)) is None:
            return
        engine, state = self._engine, wait.state
        if isinstance(message, Refuse):
            self._give_up(message.nonce, message.reason, fatal=message.fatal)
        elif not messages.fits(engine.topology, message.topology):
            self._give_up(message.nonce, "the two instances' ranks cannot be mapped to each other")
        elif not wait.accepted:
            wait.accepted, wait.deadline = True, time.monotonic() + self._timeout
            table = engine.table(state.request)
            chunks = [
                BlockRange(number, chunk.start, [table[number][index].block_id for index in chunk])
                for number, group in enumerate(engine.groups)
                for chunk in shards.chunks(
                    engine.needed(number, state.local, _tokens(state)), group.block_size
                )
            ]
            name = state.request.request_id
            engine.commands.inbound.append(Receive(name, message.nonce, chunks, message.topology))

    def step(self) -> None:
        for nonce, wait in list(self._waits.items()):
            if time.monotonic() > wait.deadline:
                self._metrics.count(expiries=1)
                self._give_up(nonce, f"nothing came within {self._timeout:g} s (handoff_timeout)")
            elif not wait.accepted and wait.sent.done() and (error := wait.sent.exception()):
                self._give_up(nonce, str(error))

    def finish(self, state: RequestState, *, delivered: bool = False) -> None:
        """Nothing more is wanted for this request. Telling prefill frees its blocks at once."""
        if (owed := self._owed.pop(state, None)) is None:
            return
        params, nonce = owed
        self._waits.pop(nonce or "", None)
        if not delivered and state.prefixes and params.transfer_id:
            digest = state.prefixes.digest(_tokens(state))
            self._mailbox.send(params.peer, Decline(params.transfer_id, digest, nonce))

    def _give_up(self, nonce: str, reason: str, *, fatal: bool = False) -> None:
        state = self._waits.pop(nonce).state
        name = state.request.request_id
        outcome = "failing it" if fatal else "computing its prompt here"
        log.warning("no prefill for request %r, so %s: %r", name, outcome, reason[:300])
        if fatal:
            state.rejection = reason
            self._metrics.count(rejections=1)
        self._engine.commands.inbound.append(GiveUp(name, fatal))


def _tokens(state: RequestState) -> int:
    return state.request.num_prompt_tokens - 1
