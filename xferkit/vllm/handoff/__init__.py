"""Prefill to decode. The decode instance asks, and the prefill instance pushes.

    decode                                      prefill
    has the request   -- Renew, while it waits -> keeps its *offer* of the prompt's blocks
    allocates blocks  -- BlockRequest ---------> checks the model and the prompt
    posts receives    <-- Accept, or Refuse ----  once for each step that computes more
                      <== runs of blocks =======  from rank to rank

The two requests may run at once, or prefill may have finished long before. A decode instance that
will not take the blocks says `Decline`, and an offer that nobody renews expires.

A transfer id stands for one client's request, which may have several sequences. Each has an offer
of its own, and is found among them by its prompt's digest.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from xferkit import ConfigError, InputError, Metrics
from xferkit.vllm import internals
from xferkit.vllm.handoff import params
from xferkit.vllm.handoff.consumer import Consumer
from xferkit.vllm.handoff.contacts import Contacts
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, Hello, Message, Refuse, Renewed, Sibling
from xferkit.vllm.handoff.producer import Producer
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

log = logging.getLogger("vllm.xferkit")


class Handoff:
    """Both parts, of which `kv_role` says which requests may ask for."""

    def __init__(
        self, vllm_config: Any, setup: Setup, engine: Engine, core: KVCore, metrics: Metrics
    ) -> None:
        if not setup.settings.peers or not setup.settings.listen:
            raise ConfigError(
                "with a transport, set listen to this instance's HOST:PORT, and list under peers "
                "the instances that it may contact."
            )
        self._config = vllm_config.kv_transfer_config
        self._setup = setup
        parallel = vllm_config.parallel_config
        offset = parallel.data_parallel_index * (parallel.world_size + 1)
        with contextlib.ExitStack() as stack:
            self._mailbox = mailbox = Mailbox(setup, offset)
            stack.callback(mailbox.close)
            # An engine can tell the first one of its port only if the two are on one host.
            beside_first = parallel.data_parallel_rank_local in (None, parallel.data_parallel_index)
            self._contacts = Contacts(setup, mailbox, engine.identity, offset * beside_first)
            self.consumer = Consumer(setup, engine, core, mailbox, self._contacts, metrics)
            self._producer = Producer(
                setup,
                engine,
                mailbox,
                metrics,
                self._config.engine_id,
                lambda: bool(offset) or self._contacts.knows_siblings,
                self.consumer.has_queued_claims,
            )
            mailbox.listen(self._hear)
            self._contacts.check_at_start_up()
            self.close = stack.pop_all().close
        if internals.VERSION >= (0, 36) and self._config.enable_kv_checksum:
            log.info("xferkit checks its hand-offs itself, so enable_kv_checksum adds no check")

    @property
    def busy(self) -> bool:
        return self._producer.busy or self._mailbox.has_unread

    def add(self, state: RequestState) -> None:
        try:
            asked = params.parse(state.request.kv_transfer_params, self._config, self._setup)
            if asked.do_remote_decode:
                self._producer.add(state, asked.transfer_id)
                self._contacts.tell_first_engine()
            elif asked.do_remote_prefill:
                self.consumer.add(state, asked)
        except InputError as error:
            state.rejection = f"kv_transfer_params: {error}"
            state.request.kv_transfer_params = None  # vLLM reads them too, and trusts their types.

    def step(self, progress: Sequence[tuple[RequestState, int]]) -> None:
        for message in self._mailbox.take():
            self.consumer.hear(message)
        self._producer.step(progress)
        self.consumer.step()

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        self.consumer.finish(state)
        return self._producer.finish(state)

    def withdraw_offers(self) -> None:
        """An engine in its caller's process takes no step before it sleeps, so its offers could
        neither be collected nor expire, and vLLM cannot clear a cache whose blocks are held."""
        self._producer.withdraw_finished()

    def _hear(self, message: Message) -> bool:
        """Runs on the mailbox's thread. False leaves the message for the next step."""
        if isinstance(message, Accept | Refuse | Renewed):
            return False
        if isinstance(message, Hello | Sibling):
            self._contacts.hear(message)
        else:
            self._producer.hear(message)
        return True
