"""The facade that vLLM calls. It has no logic: each callback goes to one of the two halves."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.distributed import (
    get_pp_group,
    get_tensor_model_parallel_rank,
    model_parallel_is_initialized,
)
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from xferkit import ConfigError, Connector
from xferkit.vllm import internals
from xferkit.vllm.kv.commands import Commands, KVReport, RankInfo
from xferkit.vllm.kv.groups import has_several_schedulers, read_groups
from xferkit.vllm.kv.scheduler import Scheduler
from xferkit.vllm.kv.worker import Worker, receives_pushes
from xferkit.vllm.metrics import KVPrometheus, KVStats
from xferkit.vllm.setup import Setup

# vLLM imports this module only if the connector is configured, and then in every process.
internals.allow_time_to_stop()


def _rank(vllm_config: Any) -> int:
    tp = vllm_config.parallel_config.tensor_parallel_size
    return get_pp_group().rank_in_group * tp + get_tensor_model_parallel_rank()


class XferkitConnector(KVConnectorBase_V1, SupportsHMA):
    # These hold GPU memory from before vLLM sizes its KV cache: this process's staging buffers for
    # good, and room for a pool of pushes until the worker half makes its own.
    _early_staging: Connector | None = None
    _early_pool: Connector | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A worker asks this before it measures its free memory, and makes its connector only
        afterwards. Memory that is taken now is part of vLLM's budget."""
        is_worker = torch.cuda.is_initialized() and model_parallel_is_initialized()
        if is_worker and not cls._early_staging:
            setup = Setup(kv_transfer_config.kv_connector_extra_config)
            cls._early_staging = setup.open(storage=(), transport=None)
            cls._early_staging.prepare([torch.empty(0, device="cuda")])
            if receives_pushes(kv_transfer_config, setup):
                cls._early_pool = setup.open(storage=(), staging=(), **setup.config.ports(None))
        return super().kv_cache_access(kv_transfer_config)

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        internals.check_version()
        super().__init__(vllm_config, role, kv_cache_config)
        self._setup = Setup(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._groups = read_groups(vllm_config, kv_cache_config, self._setup.settings)
        self._in_lockstep = has_several_schedulers(vllm_config)
        self._config, self._manager = vllm_config, None
        self._half: Scheduler | Worker | None = None
        if role == KVConnectorRole.WORKER:
            if self._early_pool:
                self._early_pool.close()
                XferkitConnector._early_pool = None
            rank = _rank(vllm_config)
            self._half = Worker(vllm_config, kv_cache_config, self._setup, self._groups, rank)

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return True

    def checkpoint_prepare(self) -> None:
        if isinstance(self._half, Worker):
            self._half.close()
        else:
            self._scheduler.disconnect()
        gc.collect()  # Shared memory is unmapped only when nothing refers to it.

    def checkpoint_restore(self) -> None:
        """The scheduler half waits for the workers' next handshake, with their new addresses."""
        if isinstance(self._half, Worker):
            self._half.reconnect()

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    def get_kv_connector_stats(self) -> KVStats | None:
        data = self._half.deltas.take() if self._half else None
        return KVStats(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KVStats:
        return KVStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> KVPrometheus:
        return KVPrometheus(*arguments, **keywords)

    # The worker half.

    @property
    def _worker(self) -> Worker:
        assert isinstance(self._half, Worker)
        return self._half

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.release_caches()

    @property
    def supports_transfer_polling(self) -> bool:
        """A CPU's forward pass is over when the call returns, so it has no time to poll in."""
        return not (current_platform.is_cpu() or self._in_lockstep)

    def get_handshake_metadata(self) -> RankInfo:
        return self._worker.info()

    def handle_preemptions(self, kv_connector_metadata: Commands) -> None:
        """This is the first call of a step. vLLM prepares the step's inputs only after it."""
        if kv_connector_metadata.unchecked:
            self._worker.begin_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Commands) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)
        self._worker.before_pass(connector_metadata)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        """Loads have started already. vLLM may call this only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.before_layer(layer_name)

    def finish_forward(self) -> None:
        self._worker.after_pass()

    def save_kv_layer(self, layer_name: str, *_: Any, **__: Any) -> None:
        """A block is saved with all its layers, after the forward pass. A push may start sooner."""
        self._worker.layer_computed(layer_name)

    def wait_for_save(self) -> None:
        self._worker.end_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return KVConnectorTransferResults(finished_recving=self._worker.poll())

    def build_connector_worker_meta(self) -> KVReport | None:
        # vLLM tells a scheduler nothing of a step with no report, and all must hear of each step.
        return self._worker.take_report() or (KVReport() if self._in_lockstep else None)

    # The scheduler half. It is made when the workers have said what they hold.

    @property
    def _scheduler(self) -> Scheduler:
        if not isinstance(self._half, Scheduler):
            raise ConfigError("XferkitConnector got no handshake from its workers.")
        return self._half

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], RankInfo]
    ) -> None:
        if self._half is None:
            self._half = Scheduler(self._config, self._setup, self._groups, self._manager, metadata)
        else:  # It comes again after each sleep.
            self._scheduler.reconnect(metadata)

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # Blocks are held by reference, so a preemption loses none.

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrived(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._setup.settings.tiers) or super().may_load_async(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return self._scheduler.loaded_groups(request)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        sources = self._scheduler.hit_sources(request, num_external_tokens)
        return {CacheHitSource(name): tokens for name, tokens in sources.items() if tokens}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        return self._scheduler.build(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        report, ended = connector_output.kv_connector_worker_meta, connector_output.finished_recving
        connector_output.finished_recving = self._scheduler.absorb(report, ended or set()) or None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def register_finished_partial_tail(self, request: Any, block_ids: Any, tails: Any) -> bool:
        self._scheduler.ends_with_snapshots(request, tails)
        return False

    def has_pending_push_work(self) -> bool:
        return self._half is not None and self._scheduler.busy

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_soon

    def take_events(self) -> Iterable[Any]:
        """This is the last call of a step. KV events do not wait for it."""
        self._scheduler.step_ended()
        return ()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True
