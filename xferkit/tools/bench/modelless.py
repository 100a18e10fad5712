"""vLLM's real engine core, scheduler and KV connector, on a CPU, around a rank that has no model.

The rank has one layer of small pages, which the connector saves and loads as it would any. A step
computes nothing and takes no time, so this shows which tokens hit, and says nothing of speed.
"""

import copy
import functools
import tempfile
import time
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any
from unittest import mock

import torch
import transformers
import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.sampling_params import SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import kv_connector as glue
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from xferkit.tools.bench.harness import require
from xferkit.vllm.kv import connector

_LAYER, _LAYOUT = "layers.0.attn", "LBNHC"
_ANSWER_TOKENS = 2
_STALL_SECONDS = 120


def _connect(config: Any, cache_config: Any, caches: Any) -> Any:
    """Makes a rank's connector with no process group. Gives what a model runner calls it by."""
    with mock.patch.multiple(
        connector,
        get_pp_group=lambda: types.SimpleNamespace(rank_in_group=0),
        get_tensor_model_parallel_rank=lambda: 0,
    ):
        own = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
    if isinstance(own, connector.XferkitConnector):
        # Steps take no time, so no tier would keep up unless each save waited for them all.
        store: Any = own._worker._connector
        save = store.save
        store.save = lambda *given, **more: save(*given, **more | {"write_behind": False})
    with mock.patch.object(glue, "get_kv_transfer_group", lambda: own):
        is_new = vllm.__version_tuple__[:2] >= (0, 36)
        arguments = (cache_config, caches, None) if is_new else (caches,)
        return glue.ActiveKVConnector(config, *arguments)


class _Attention:
    """What the connector reads of a layer."""

    use_direct_call = False

    def get_attn_backend(self) -> Any:
        return types.SimpleNamespace(get_name=lambda: "NONE")


class _Model(torch.nn.Module):
    def load_weights(self, weights: Any) -> None:
        """The connector watches this for new weights."""


class Rank(WorkerBase):
    def __init__(self, config: Any, page_bytes: int) -> None:
        self.config, self._page_bytes = config, page_bytes
        self._model = _Model()
        self._glue: Any = None
        self.model_runner = None

    def get_model(self) -> torch.nn.Module:
        return self._model

    def get_draft_model(self) -> None:
        return None

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        tokens = self.config.cache_config.block_size
        # A token has a key and a value, of two bytes a channel.
        channels = self._page_bytes // (4 * tokens)
        spec = AttentionSpec(tokens, num_kv_heads=1, head_size=channels, dtype=torch.float16)
        return {_LAYER: FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [_LAYOUT]

    def determine_available_memory(self) -> int:
        return int(self.config.cache_config.num_gpu_blocks_override * self._page_bytes)

    def initialize_from_config(self, configs: Sequence[Any]) -> None:
        caches = allocate_kv_cache(
            configs[0],
            torch.device("cpu"),
            KVCacheLayout[_LAYOUT],
            [self.config.cache_config.block_size],
            lambda size: torch.zeros(size, dtype=torch.int8),
        )
        self.config.compilation_config.static_forward_context[_LAYER] = _Attention()
        self._glue = _connect(self.config, configs[0], caches)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any]:
        return {(0, 0): self._glue.kv_connector.get_handshake_metadata()}

    def step(self, output: Any) -> Any:
        """Gives what the connector has to tell the scheduler."""
        if hasattr(self._glue, "handle_preemptions"):
            self._glue.handle_preemptions(output)
        with set_forward_context({_LAYER: None}, self.config):
            self._glue.pre_forward(output)
            if output.num_scheduled_tokens:
                self._glue.kv_connector.wait_for_layer_load(_LAYER)
        self._glue.finish_forward()
        return self._glue.post_forward(output.finished_req_ids)

    def shutdown(self) -> None:
        if self._glue:
            self._glue.kv_connector.shutdown()


class _OneRank(Executor):
    def _init_executor(self) -> None:
        self.rank = self.vllm_config.make_rank(self.vllm_config)
        self.requests: dict[str, Any] = {}
        self.computed = 0

    def collective_rpc(
        self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **_: Any
    ) -> list[Any]:
        if callable(method):
            return [method(self.rank, *args)]
        if method not in vars(Rank):
            return []
        return [getattr(self.rank, method)(*args, **kwargs or {})]

    def check_health(self) -> None:
        pass

    def execute_model(self, output: Any, non_block: bool = False) -> Future[Any]:
        sampled = []
        for name, count in output.num_scheduled_tokens.items():
            request = self.requests[name]
            # The scheduler has counted this step's tokens already.
            end = request.num_computed_tokens
            self.computed += max(min(end, request.num_prompt_tokens) - (end - count), 0)
            sampled.append([0] if end >= request.num_tokens else [])
        result = ModelRunnerOutput(
            req_ids=list(output.num_scheduled_tokens),
            sampled_token_ids=sampled,
            kv_connector_output=self.rank.step(output),
        )
        done: Future[Any] = Future()
        done.set_result(self.kv_output_aggregator.aggregate([result]))
        return done


@functools.cache
def _base_config() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 1}
        model = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
        model.save_pretrained(folder)
        arguments = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True)
        return arguments.create_engine_config()


class Engine:
    def __init__(
        self,
        kv_transfer: Mapping[str, Any],
        make_rank: Callable[[Any], Rank],
        *,
        blocks: int,
        block_tokens: int,
        step_tokens: int,
    ) -> None:
        config = copy.deepcopy(_base_config())
        config.make_rank, config.kv_transfer_config = make_rank, KVTransferConfig(**kv_transfer)
        cache, scheduler = config.cache_config, config.scheduler_config
        cache.block_size, cache.kv_cache_layout = block_tokens, None
        cache.num_gpu_blocks_override = blocks + 1  # vLLM keeps one block empty.
        config.model_config.max_model_len = blocks * block_tokens
        scheduler.max_num_batched_tokens = scheduler.max_num_scheduled_tokens = step_tokens
        scheduler.async_scheduling = False
        self.core = EngineCore(config, _OneRank, True)
        self._asked = 0
        # The counters of xferkit's scheduler half, by name and tier.
        self.counts: Counter[tuple[str, str]] = Counter()

    @property
    def computed(self) -> int:
        """How many tokens of prompts the rank was asked to compute."""
        return int(self.core.model_executor.computed)

    def answer(self, prompts: Sequence[list[int]]) -> None:
        """Returns when all are answered, and the connector has nothing left to do."""
        core, requests = self.core, self.core.model_executor.requests
        for tokens in prompts:
            self._asked += 1
            name, hasher = str(self._asked), core.request_block_hasher
            sampling = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True)
            requests[name] = Request(name, tokens, sampling, None, block_hasher=hasher)
            core.add_request(requests[name])
        deadline = time.monotonic() + _STALL_SECONDS
        while core.scheduler.has_requests():
            outputs, has_computed = core.step_fn()
            for one in (outputs or {}).values():
                if one.scheduler_stats:
                    self._count(one.scheduler_stats.kv_connector_stats or {})
            if has_computed:
                deadline = time.monotonic() + _STALL_SECONDS
            else:
                require(time.monotonic() < deadline, "the replay's engine is stuck. See the log.")
                time.sleep(0.0003)
        requests.clear()

    def close(self) -> None:
        self.core.scheduler.shutdown()
        self.core.model_executor.shutdown()

    def _count(self, stats: Mapping[str, Any]) -> None:
        for key, value in stats.items():
            if key.startswith("counter|"):
                _, name, tier, _ = key.split("|")
                self.counts[name, tier] += value
