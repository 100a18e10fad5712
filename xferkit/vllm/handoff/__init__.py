"""Prefill to decode. The decode instance asks, and the prefill instance pushes.

    decode                                      prefill
    allocates blocks  -- BlockRequest ------>   checks the model and the prompt
    posts receives    <-- Accept or Refuse --
                      <== runs of blocks ====   as each is computed, from rank to rank

The two requests may run at once, or prefill may have finished long before.
"""

from collections.abc import Sequence
from typing import Any

from xferkit import ConfigError, InputError, Metrics
from xferkit.vllm.handoff import params
from xferkit.vllm.handoff.consumer import Consumer
from xferkit.vllm.handoff.mailbox import Mailbox
from xferkit.vllm.handoff.messages import Accept, BlockRequest, Decline, Refuse
from xferkit.vllm.handoff.producer import Producer
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup


class Handoff:
    """Both parts, of which `kv_role` says which requests may ask for."""

    def __init__(self, vllm_config: Any, setup: Setup, engine: Engine, metrics: Metrics) -> None:
        if not setup.settings.peers or not setup.settings.listen:
            raise ConfigError(
                "with a transport, set listen to this instance's HOST:PORT, and list under peers "
                "the instances that it may contact."
            )
        self._config = vllm_config.kv_transfer_config
        self._setup = setup
        parallel = vllm_config.parallel_config
        offset = parallel.data_parallel_index * (parallel.world_size + 1)
        self._mailbox = Mailbox(setup, offset, engine.identity)
        self.close = self._mailbox.close
        self._producer = Producer(setup, engine, self._mailbox, metrics, self._config.engine_id)
        self._mailbox.screen = self._producer.screen
        self.consumer = Consumer(setup, engine, self._mailbox, metrics)

    @property
    def busy(self) -> bool:
        return self._producer.busy or self._mailbox.has_unread

    def add(self, state: RequestState) -> None:
        try:
            asked = params.parse(state.request.kv_transfer_params, self._config, self._setup)
            if asked.do_remote_decode:
                self._producer.add(state, asked.transfer_id)
            elif asked.do_remote_prefill:
                self.consumer.add(state, asked)
        except InputError as error:
            state.rejection = f"kv_transfer_params: {error}"
            state.request.kv_transfer_params = None  # vLLM reads them too, and trusts their types.

    def step(self, progress: Sequence[tuple[RequestState, int]]) -> None:
        for message in self._mailbox.take():
            if isinstance(message, BlockRequest | Decline):
                self._producer.hear(message)
            elif isinstance(message, Accept | Refuse):
                self.consumer.hear(message)
        self._producer.step(progress)
        self.consumer.step()

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        self.consumer.finish(state)
        return self._producer.finish(state)
