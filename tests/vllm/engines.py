"""vLLM's real engine core, scheduler, cache specs and allocator, with stand-ins for the ranks.

A rank runs no model. For each token it writes bytes that follow from the prefix, the layer, the
head and its one weight, and before each step it checks every byte that attention would read. So any
number of ranks and any layout fit in one process, and one wrong byte raises. Only a request that
runs under its load may read one. It then samples wrong tokens, and writes wrong KV on every rank.

A "draft" layer's bytes also follow from the next token, as EAGLE's do. Under speculation a rank
accepts some of each step's drafts, and leaves other bytes in the slots of the rest.
"""

import contextlib
import copy
import functools
import pickle
import tempfile
import time
import types
import uuid
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple
from unittest import mock

import attrs
import numpy as np
import torch
import transformers
import vllm
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.sampling_params import SamplingParams
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import kv_connector as glue
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from tests.support import POISON
from xferkit.connector import _open_connectors
from xferkit.vllm.kv import connector
from xferkit.vllm.metrics import KVStats

BLOCK, WINDOW, HEAD_SIZE, DRAFTS = 16, 40, 8, 3
# What a request samples after it has read wrong KV.
WRONG = 31999
# A circular buffer must hold the tokens since the last multiple of this.
RING_GROUP = 4
# What a recurrent layer asks of the chunks of a prefill.
PREFILL_ALIGNMENT = 1
# How a back end packs a page: the fields of its spec, for a rank with so many heads.
PAGES = {
    "fused": lambda heads: {},
    "split": lambda heads: {
        "num_head_slots": 2 * heads,
        "state_content_bytes": 2 * HEAD_SIZE,
        "kv_head_major_slots": True,
    },
    "planes": lambda heads: {"num_head_slots": 2, "state_content_bytes": heads * 2 * HEAD_SIZE},
    "fp8": lambda heads: {
        "dtype": torch.uint8,
        "kv_quant_mode": KVQuantMode.FP8_PER_TOKEN_HEAD,
        "state_content_bytes": 2 * (HEAD_SIZE + 4),
    },
    "padded": lambda heads: {"page_size_padded": heads * BLOCK * 4 * HEAD_SIZE + 256},
    "mla": lambda heads: {"num_kv_heads": 1, "max_tp_shards": 1},
    "kernel blocks": lambda heads: {},
}


@attrs.frozen
class Model:
    heads: int = 2
    # Each is a kind, or a function that gives a layer's cache config for vLLM's config.
    layers: tuple = ("full", "full")
    layout: str = "LBNHC"
    page: str = "fused"
    k_scale: float = 1.0
    # vLLM's name for a method, such as "ngram" or "eagle".
    speculation: str | None = None
    block: int = BLOCK


@functools.cache
@mock.patch.object(VllmConfig, "_validate_model_runner", lambda _: None)  # It has no drafter here.
def _base_config(heads, speculation):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": heads}
        config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
        config.save_pretrained(folder)
        drafter = {"prompt_lookup_max": 3} if speculation == "ngram" else {"model": folder}
        drafter |= {"method": speculation, "num_speculative_tokens": DRAFTS}
        return EngineArgs(
            folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=1024,
            speculative_config=speculation and drafter,
        ).create_engine_config()


class Work(NamedTuple):
    """One request's part of a step."""

    # For each token up to the last that is computed, and for one more.
    digests: np.ndarray
    table: tuple
    start: int
    rejected: int
    # The first token whose window vLLM rebuilds, if it replays one.
    replay_start: int
    name: str
    # Whether its load may still be running.
    unchecked: bool


class OneWeight(torch.nn.ParameterDict):
    def load_weights(self, version):
        self["version"].data.fill_(version)


class Attention:
    """What the connector reads of a layer."""

    _v_scale_float = None
    use_direct_call = False

    def __init__(self, k_scale, is_draft_layer):
        self._k_scale_float, self.is_draft_layer = k_scale, is_draft_layer

    def get_attn_backend(self):
        return types.SimpleNamespace(get_name=lambda: "B12X")


class Adapters:
    def _load_adapter(self, lora):
        pass


class Runner:
    def __init__(self):
        self.lora_manager = Adapters()


class Rank(WorkerBase):
    def __init__(self, config, model, stage, position):
        self.config, self.model, self.stage, self.position = config, model, stage, position
        parallel = config.parallel_config
        self.tp, share = parallel.tensor_parallel_size, len(model.layers)
        share //= parallel.pipeline_parallel_size
        self.numbers = {f"layers.{n}.attn": n for n in range(stage * share, (stage + 1) * share)}
        total = 1 if model.page == "mla" else model.heads
        self.heads = position * total // self.tp + np.arange(max(total // self.tp, 1))
        self.weights = OneWeight({"version": torch.full((1,), float(config.stand_in_weights))})
        self.model_runner = Runner()
        # The layers that call no hook, and the requests that read wrong KV in the latest step.
        self.silent_layers, self.misread = set(), set()

    def get_model(self):
        return self.weights

    def get_draft_model(self):
        return None

    def add_lora(self, lora):
        self.model_runner.lora_manager._load_adapter(lora)

    def reload_weights(self, version):
        self.weights.load_weights(version)

    def reset_weights(self):
        self.weights["version"].data.fill_(7)

    def update_weights(self, version):
        """As a trainer's updates do, it passes by every method that loads weights."""
        self.weights["version"].data.fill_(version)

    def finish_weight_update(self):
        pass

    def checkpoint_prepare(self):
        self.connector.checkpoint_prepare()

    def checkpoint_restore(self, engine_id):
        self.connector.checkpoint_restore()

    def discard(self, tags):
        self.sleep(1)

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        self.poison()

    def wake_up(self, tags):
        self.connector.restore_kv_caches()

    def poison(self):
        for cache in self.caches.values():
            cache[:] = POISON

    def get_kv_cache_layer_configs(self):
        return {name: self._layer(self.model.layers[n]) for name, n in self.numbers.items()}

    def _layer(self, kind):
        if callable(kind):
            return kind(self.config)
        fields = {"num_kv_heads": len(self.heads), "head_size": HEAD_SIZE, "dtype": torch.float16}
        fields |= PAGES[self.model.page](len(self.heads))
        block = self.model.block
        spec = (MLAAttentionSpec if self.model.page == "mla" else AttentionSpec)(block, **fields)
        if kind == "state":
            if not self.config.cache_config.enable_prefix_caching:
                block = self.config.model_config.max_model_len  # One state for each request.
            return managers.MambaManager.layer_config(
                MambaSpec(block, ((8,),), (torch.float32,), page_size_padded=spec.page_size_bytes),
                enable_prefix_caching=self.config.cache_config.enable_prefix_caching,
                num_speculative_blocks=self.config.num_speculative_tokens,
                **({"prefill_chunk_alignment": PREFILL_ALIGNMENT} if PREFILL_ALIGNMENT > 1 else {}),
            )
        if kind == "ring":
            return managers.CircularBufferManager.layer_config(spec)
        if kind in ("window", "replayed window"):
            return managers.SlidingWindowManager.layer_config(
                spec, sliding_window=WINDOW, bounded_replay=kind != "window"
            )
        return managers.FullAttentionManager.layer_config(spec)

    def get_supported_kv_cache_layouts(self):
        return [self.model.layout]

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, configs):
        config = configs[self.stage * self.tp + self.position]
        self.groups = {
            name: (number, group)
            for number, group in enumerate(config.kv_cache_groups)
            for name in group.layer_names
        }
        split = 2 if self.model.page == "kernel blocks" else 1
        caches = allocate_kv_cache(
            config,
            torch.device("cpu"),
            KVCacheLayout[self.model.layout],
            [group.block_size // split for group in config.kv_cache_groups],
            lambda size: torch.full((size,), POISON, dtype=torch.uint8).view(torch.int8),
        )
        self.caches = {name: cache.view(torch.uint8).numpy() for name, cache in caches.items()}
        self.config.compilation_config.static_forward_context.update(
            (name, Attention(self.model.k_scale, self.model.layers[number] == "draft"))
            for name, number in self.numbers.items()
        )
        with mock.patch.multiple(
            connector,
            get_pp_group=lambda: types.SimpleNamespace(rank_in_group=self.stage),
            get_tensor_model_parallel_rank=lambda: self.position,
        ):
            role = KVConnectorRole.WORKER
            self.connector = KVConnectorFactory.create_connector(self._on_host(), role, config)
        with mock.patch.object(glue, "get_kv_transfer_group", lambda: self.connector):
            arguments = (
                (config, caches, None) if vllm.__version_tuple__[:2] >= (0, 36) else (caches,)
            )
            self.glue = glue.ActiveKVConnector(self.config, *arguments)

    def _on_host(self):
        """With `hosts`, ranks are spread evenly over hosts that each have a config of their own."""
        if not (hosts := self.config.stand_in_hosts):
            return self.config
        config = copy.copy(self.config)
        config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.node_rank = (
            (self.stage * self.tp + self.position) * len(hosts) // parallel.world_size
        )
        config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
        config.kv_transfer_config.kv_connector_extra_config.update(hosts[parallel.node_rank])
        return config

    def get_kv_connector_handshake_metadata(self):
        return {(self.stage, self.position): self.connector.get_handshake_metadata()}

    def shutdown(self):
        if hasattr(self, "connector"):
            self.connector.shutdown()

    def forward(self, output, work):
        """A step of single tokens stands for a graph of the whole step, which calls no hook."""
        if hasattr(self.glue, "handle_preemptions"):
            self.glue.handle_preemptions(output)
        for cache in self.caches.values():
            for pair in output.kv_cache_block_copies or ():
                cache[pair.dst_block_id] = cache[pair.src_block_id]
        self.misread = set()
        has_hooks = max(output.num_scheduled_tokens.values(), default=0) > 1
        drafts = [name for name, n in self.numbers.items() if self.model.layers[n] == "draft"]
        context = set_forward_context(dict.fromkeys(self.numbers), self.config)
        with context if has_hooks else contextlib.nullcontext():
            self.glue.pre_forward(output)
            for name in (name for name in self.numbers if name not in drafts):
                if has_hooks and name not in self.silent_layers:
                    self.connector.wait_for_layer_load(name)
                self._run_layer(name, work)
        self.glue.finish_forward()
        for name in drafts:
            self._run_layer(name, work)

    def spoil(self, work):
        for name in self.numbers:
            self._run_layer(name, [one._replace(digests=~one.digests) for one in work])

    def _run_layer(self, name, work):
        number, group = self.groups[name]
        run = self._recur if group.manager_cls is managers.MambaManager else self._attend
        for one in work:
            run(name, self.numbers[name], group, np.array(one.table[number]), one)

    def _salt(self, layer):
        return layer + 100 * int(self.weights["version"].data)

    def _attend(self, name, layer, group, table, work):
        cache, spec, start = self.caches[name], group.kv_cache_specs[name], work.start
        drafts = self.model.layers[layer] == "draft"
        digests = work.digests[1:] if drafts else work.digests[:-1]
        digests = np.concatenate([digests, np.ones(work.rejected, np.uint64)])
        first = max(start - group.sliding_window_reach, 0) if group.sliding_window_reach else 0
        if chunk := getattr(group.manager_config.params, "attention_chunk_size", None):
            first = start - start % chunk
        if is_ring := group.manager_cls is managers.CircularBufferManager:
            first = start - start % RING_GROUP
        elif not group.prefix_cacheable:
            first = max(first, work.replay_start)
        # The tokens that have a row on this rank, and the numbers of those rows.
        dcp = self.config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1
        at = np.arange(first, len(digests))
        at = at[((at + 1) % spec.tokens_per_state == 0) & (at % dcp == self.position % dcp)]
        index, row = divmod(at // dcp // spec.tokens_per_state, spec.num_states)
        blocks, rows = divmod(table[index * (not is_ring)] * spec.num_states + row, cache.shape[2])
        # To [block, token, head, ...], as this kind of back end addresses its pages.
        view = cache.swapaxes(1, 2)
        if self.model.page == "planes":
            view = view.reshape(*view.shape[:3], len(self.heads), -1).swapaxes(2, 3)
        elif self.model.page == "split":
            view = view.reshape(*view.shape[:2], len(self.heads), 2, -1)
        assert np.may_share_memory(view, cache)
        heads = np.arange(spec.num_kv_heads) if callable(self.model.layers[layer]) else self.heads
        expected = _content(digests[at], self._salt(layer), heads, view.shape[3:])
        old = np.count_nonzero(at < start)
        if not np.array_equal(view[blocks[:old], rows[:old]], expected[:old]):
            assert work.unchecked, "wrong KV"
            self.misread.add(work.name)
        view[blocks[old:], rows[old:]] = expected[old:]

    def _recur(self, name, layer, group, table, work):
        def place(tokens):
            index = (tokens - 1) // group.block_size
            page = self.caches[name][table[index if caching else 0], 0, 0]
            last = work.digests[tokens - 1 : tokens]
            return page, _content(last, self._salt(layer), [self.position], page.shape)[0, 0]

        caching, end = self.config.cache_config.enable_prefix_caching, len(work.digests) - 1
        assert not work.start or np.array_equal(*place(work.start)), "wrong state"
        # Drafts that cross a block's end leave the state of that place behind.
        boundary = end - end % group.block_size
        if self.model.speculation and work.start < boundary and end - work.start <= DRAFTS + 1:
            np.copyto(*place(boundary))
        np.copyto(*place(end))


def _content(digests, layer, heads, shape):
    """[token, head, *shape] of bytes."""
    index = np.arange(np.prod(shape)) + 1000 * np.array(heads)[:, None] + 100_000 * layer
    mixed = digests[:, None, None] * (2 * index.astype(np.uint64) + 1)
    return (mixed >> 40).astype(np.uint8).reshape(len(digests), len(heads), *shape)


def _digests(tokens):
    return np.array(_chain(tokens), dtype=np.int64).view(np.uint64)


def _chain(tokens):
    chain = [0]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def continuation(tokens, count):
    """What these ranks sample after a prompt."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(_chain(tokens)[-1] % 1000)
    return tokens[len(tokens) - count :]


def _sent(value):
    """As it would arrive in another process."""
    return pickle.loads(pickle.dumps(value))


class Ranks(Executor):
    supports_pp = True

    def _init_executor(self):
        parallel, model = self.parallel_config, self.vllm_config.stand_in
        self.ranks = [
            Rank(self.vllm_config, model, stage, position)
            for stage in range(parallel.pipeline_parallel_size)
            for position in range(parallel.tensor_parallel_size)
        ]
        self.tokens, self.tables, self.computed = {}, {}, Counter()
        self._requests, self._next, self._sampled = {}, {}, []
        # For each request, the steps that ran under its load, and those that read wrong KV.
        self.unchecked, self.misread = Counter(), Counter()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if callable(method):
            return [method(rank, *args) for rank in self.ranks]
        if method not in vars(Rank):
            return []
        return _sent([getattr(rank, method)(*args, **kwargs or {}) for rank in self.ranks])

    def check_health(self):
        pass

    def execute_model(self, output, non_block=False):
        cached = output.scheduled_cached_reqs
        for new in output.scheduled_new_reqs:
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.tables[new.req_id] = copy.deepcopy(new.block_ids)
            self._requests[new.req_id], self._next[new.req_id] = new, new.num_computed_tokens
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self.tables[name], blocks or (), strict=False):
                table += more
        work, sampled, counts = [], [], {}
        unchecked = getattr(output.kv_connector_metadata, "unchecked", ())
        for name, count in output.num_scheduled_tokens.items():
            tokens, start, request = self.tokens[name], self._next[name], self._requests[name]
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            rejected = tokens[-1] % (drafts + 1)
            self._next[name] = end = start + count - rejected
            allowed = request.sampling_params.allowed_token_ids
            sampled.append(
                continuation(tokens, end + 1 - len(tokens)) if end >= len(tokens) else []
            )
            sampled[-1] = allowed if allowed and sampled[-1] else sampled[-1]
            tokens += sampled[-1]
            digests = _digests(tokens[: end + 1])
            place = (self.tables[name], start, rejected, request.replay_start)
            work.append(Work(digests, *place, name, name in unchecked))
            counts[name] = count - drafts
        self._sampled = [
            name for name, own in zip(output.num_scheduled_tokens, sampled, strict=True) if own
        ]
        output = copy.copy(output)
        output.kv_connector_metadata = _sent(output.kv_connector_metadata)
        names = list(output.num_scheduled_tokens)
        for rank in self.ranks:
            rank.forward(output, work)
        misread = set().union(*(rank.misread for rank in self.ranks))
        self.computed.update({name: counts[name] for name in counts.keys() - misread})
        self.unchecked.update(unchecked)
        self.misread.update(misread)
        for name in misread:
            sampled[names.index(name)] = [WRONG] * len(sampled[names.index(name)])
        results = []
        for rank in self.ranks:
            rank.spoil([one for one in work if one.name in misread])
            said = _sent(rank.glue.post_forward(output.finished_req_ids))
            fields = {"req_ids": names, "sampled_token_ids": sampled, "kv_connector_output": said}
            results.append(ModelRunnerOutput(**fields))
        self._last = Future()
        self._last.set_result(self.kv_output_aggregator.aggregate(results))
        return self._last

    def take_draft_token_ids(self):
        return DraftTokenIds(self._sampled, [[0] * DRAFTS for _ in self._sampled])

    def sample_tokens(self, grammar_output, non_block=False):
        return self._last if non_block else self._last.result()


@attrs.define
class Answer:
    engine: "Engine"
    name: str
    tokens: list = attrs.Factory(list)
    reason: str | None = None
    params: dict | None = None
    error: object = None

    @property
    def computed(self):
        """How many tokens the ranks ran for it, but for those that came from wrong KV."""
        return self.engine.core.model_executor.computed[self.name]

    @property
    def overlapped(self):
        """Whether it was started before its load had been checked."""
        return bool(self.engine.core.model_executor.unchecked[self.name])

    @property
    def misread(self):
        return bool(self.engine.core.model_executor.misread[self.name])


class Engine:
    def __init__(
        self, kv, model, tp=1, pp=1, blocks=200, batch=256, overlap=False, change=None, hosts=()
    ):
        config = copy.deepcopy(_base_config(model.heads, model.speculation))
        config.stand_in, config.kv_transfer_config = model, KVTransferConfig(**kv)
        config.instance_id = str(time.time_ns())
        config.stand_in_hosts, config.stand_in_weights = hosts, 0
        parallel, cache = config.parallel_config, config.cache_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.world_size = tp * pp
        cache.block_size, cache.num_gpu_blocks_override, cache.kv_cache_layout = (
            model.block,
            blocks,
            None,
        )
        cache.mamba_block_size = model.block
        config.model_config.max_model_len = (blocks - 2) * BLOCK // len(set(model.layers))
        config.scheduler_config.max_num_batched_tokens = batch
        config.scheduler_config.max_num_scheduled_tokens = batch
        config.scheduler_config.async_scheduling = overlap
        if change:
            change(config)
        self.core = EngineCore(config, Ranks, True)
        self.scheduler = self.core.scheduler
        self.answers, self.counts, self.sources = {}, Counter(), Counter()

    def add(self, tokens, count=3, params=None, prompt_logprobs=None, **more):
        extra = None if params is None else {"kv_transfer_params": params}
        sampling = SamplingParams(
            max_tokens=count, ignore_eos=True, extra_args=extra, prompt_logprobs=prompt_logprobs
        )
        name, hasher = uuid.uuid4().hex, self.core.request_block_hasher
        self.core.add_request(
            Request(name, list(tokens), sampling, None, block_hasher=hasher, **more)
        )
        return self.answers.setdefault(name, Answer(self, name))

    def abort(self, answer):
        self.core.abort_requests([answer.name])
        answer.reason = answer.reason or "abort"

    def step(self):
        for outputs in (self.core.step_fn()[0] or {}).values():
            for output in outputs.outputs:
                answer = self.answers[output.request_id]
                assert WRONG not in output.new_token_ids, "wrong KV"
                answer.tokens += output.new_token_ids
                if output.finish_reason is not None:
                    answer.error = output.error
                    answer.reason, answer.params = (
                        str(output.finish_reason),
                        output.kv_transfer_params,
                    )
            if outputs.scheduler_stats and (data := outputs.scheduler_stats.kv_connector_stats):
                # `MultiConnector` keeps each connector's under its name.
                self.counts.update(KVStats(data.get("XferkitConnector", data)).reduce())
            if outputs.scheduler_stats:
                self.sources.update(
                    outputs.scheduler_stats.connector_prefix_cache_stats.hits_by_source
                )

    @property
    def idle(self):
        return not self.scheduler.has_requests() and not self.core.batch_queue

    @property
    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def forget(self):
        """Empties vLLM's own cache, and poisons every page."""
        assert self.scheduler.reset_prefix_cache()
        for rank in self.core.model_executor.ranks:
            rank.poison()

    def reload_weights(self, version):
        self.core.model_executor.collective_rpc("reload_weights", args=(version,))

    def close(self):
        self.scheduler.shutdown()
        self.core.model_executor.shutdown()


def _writes_behind():
    stores = [one._store for one in list(_open_connectors) if one._close.alive and one._store]
    return any(queue.busy for store in stores for queue in store._tiers.queues)


def run(*engines, until=None):
    """Steps the engines until they have nothing left to do, and slower tiers have caught up."""
    deadline = time.monotonic() + 50
    while not (until() if until else all(one.idle for one in engines) and not _writes_behind()):
        assert time.monotonic() < deadline, "the engines did not get there in time"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
