"""The facade that vLLM calls. It has no logic: each callback goes to one of the two halves."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorRole
from vllm.distributed.ec_transfer.ec_connector.metrics import (
    ECConnectorPromMetrics,
    ECConnectorStats,
)

from xferkit import ConfigError, InputError
from xferkit.vllm import internals
from xferkit.vllm.encoder.commands import EncoderCommands, EncoderReport
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.encoder.scheduler import EncoderScheduler
from xferkit.vllm.encoder.worker import Cache, EncoderWorker
from xferkit.vllm.metrics import Exporter, Stats

# vLLM imports this module only if the connector is configured, and then in every process.
internals.allow_time_to_stop()


class EncoderStats(Stats, ECConnectorStats):
    pass


class EncoderPrometheus(Exporter, ECConnectorPromMetrics):
    cache = "encoder"

    def _extra_config(self, vllm_config: Any) -> Any:
        return vllm_config.ec_transfer_config.ec_connector_extra_config


def _rank() -> int | None:
    return get_tensor_model_parallel_rank() if get_pp_group().is_first_rank else None


class XferkitECConnector(ECConnectorBase):
    def __init__(self, vllm_config: Any, role: ECConnectorRole) -> None:
        internals.check_version()
        super().__init__(vllm_config, role)
        self._half: EncoderScheduler | EncoderWorker
        if role == ECConnectorRole.SCHEDULER:
            self._half = EncoderScheduler(EncoderInstance(vllm_config))
        elif role == ECConnectorRole.WORKER:
            self._half = EncoderWorker(EncoderInstance(vllm_config), _rank())
        else:
            raise ConfigError(
                f"XferkitECConnector does not know the role {role!r}. "
                "Pass ECConnectorRole.SCHEDULER or ECConnectorRole.WORKER."
            )

    def shutdown(self) -> None:
        """May be called again."""
        self._half.close()

    def reset(self) -> None:
        """vLLM's encoder cache has been emptied, perhaps because the weights have changed."""
        self._half.cache_was_reset()

    def get_ec_connector_stats(self) -> EncoderStats | None:
        data = self._half.deltas.take()
        return EncoderStats(data) if data else None

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> EncoderStats:
        return EncoderStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> EncoderPrometheus:
        return EncoderPrometheus(*arguments, **keywords)

    # The worker half.

    @property
    def _worker(self) -> EncoderWorker:
        if not isinstance(self._half, EncoderWorker):
            raise InputError("that is a worker's callback, and this connector is a scheduler's")
        return self._half

    def register_caches(self, ec_caches: dict[str, torch.Tensor]) -> None:
        """Peers write into xferkit's pool, so no memory of vLLM's needs registering."""

    def start_worker_services(self) -> None:
        self._worker.start()

    def start_save_caches(self, encoder_cache: Cache, **_: Any) -> None:
        self._worker.carry_out(self._get_connector_metadata(), encoder_cache)

    def start_load_caches(self, encoder_cache: Cache, **_: Any) -> None:
        self._worker.carry_out(self._get_connector_metadata(), encoder_cache)

    def save_caches(self, encoder_cache: Cache, mm_hash: str, **_: Any) -> None:
        self._worker.publish(encoder_cache)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, None]:
        """No request is kept for a transfer: that has its own reference to the tensor."""
        return None, None

    def build_connector_worker_meta(self) -> EncoderReport | None:
        return self._worker.report()

    # The scheduler half.

    @property
    def _scheduler(self) -> EncoderScheduler:
        if not isinstance(self._half, EncoderScheduler):
            raise InputError("that is a scheduler's callback, and this connector is a worker's")
        return self._half

    def bind_encoder_cache_query(self, query: Callable[[Any, int], int | None]) -> None:
        self._scheduler.cached_rows = query

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        return self._scheduler.is_ready(request, num_computed_tokens)

    def has_cache_item(self, identifier: str) -> bool:
        return self._scheduler.is_held(identifier)

    def requires_encoder_cache_readmission(self, request: Any, input_id: int) -> bool:
        return self._scheduler.needs_fetch(request, input_id)

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        self._scheduler.allocated(request, index)

    def update_state_after_free(self, request: Any, index: int) -> None:
        self._scheduler.freed(request, index)

    def build_connector_meta(self, scheduler_output: Any) -> EncoderCommands:
        return self._scheduler.build(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output.ec_connector_worker_meta)

    def take_unavailable_requests(self) -> set[str]:
        return self._scheduler.take_failed()

    def request_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def take_events(self) -> Iterable[Any]:
        """vLLM tells of its own cache, and a store is shared by all: a router has no use for it."""
        return ()
