"""An engine's part in hand-offs from prefill to decode. `xferkit.prefix.handoff` has the rules."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from xferkit import ConfigError, InputError, Metrics
from xferkit.vllm import internals
from xferkit.vllm.kv import params
from xferkit.vllm.kv.decode import Decode
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.mailbox import Mailbox
from xferkit.vllm.kv.prefill import Prefill
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.setup import Setup

log = logging.getLogger("vllm.xferkit")


class Handoff:
    """It has both sides, and `kv_role` says which of them a request may use."""

    def __init__(
        self,
        vllm_config: Any,
        setup: Setup,
        engine: KVEngine,
        core: internals.KVCore,
        metrics: Metrics,
    ) -> None:
        if not setup.settings.peers or not setup.settings.listen:
            raise ConfigError(
                "with a transport, set listen to this instance's HOST:PORT, and list under peers "
                "the instances that it may contact."
            )
        self._config, self._setup = vllm_config.kv_transfer_config, setup
        with contextlib.ExitStack() as stack:
            self.mailbox = mailbox = Mailbox(vllm_config.parallel_config, setup, engine.identity)
            stack.callback(mailbox.close)
            self.decode = Decode(setup.settings.handoff_timeout, engine, core, mailbox, metrics)
            self.prefill = Prefill(setup, engine, mailbox, metrics, self._config.engine_id)
            mailbox.start(self.prefill.hear)
            self.close = stack.pop_all().close
        if internals.VERSION >= (0, 36) and self._config.enable_kv_checksum:
            log.info("xferkit checks its hand-offs itself, so enable_kv_checksum adds no check")

    @property
    def busy(self) -> bool:
        return self.prefill.busy or bool(self.mailbox.answers)

    def add(self, state: RequestState) -> None:
        try:
            asked = params.parse(state.request.kv_transfer_params, self._config, self._setup)
            if asked.do_remote_decode:
                self.prefill.add(state, asked.transfer_id)
            elif asked.do_remote_prefill:
                self.decode.add(state, asked)
        except InputError as error:
            self.decode.reject(state, str(error))
            state.request.kv_transfer_params = None  # vLLM reads them too, and trusts their types.

    def step(self, progress: Sequence[tuple[RequestState, int]]) -> None:
        self.decode.step()
        self.prefill.step(progress, self.decode.table.has_queued_claims)

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        self.decode.finish(state)
        return self.prefill.finish(state)
