"""All that the adapters need of vLLM beyond its connector interfaces.

No other module patches vLLM, reads its private members or looks up the call stack. `INTERNALS`
gives the reason for each member that is used. All are checked when an engine starts, and one that
is missing stops the start, because most of them guard against a wrong answer.
"""

import functools
import inspect
import itertools
import logging
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import vllm
from vllm.distributed.device_communicators.shm_object_storage import (
    SingleWriterShmObjectStorage,
    SingleWriterShmRingBuffer,
)
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.cpu import hints
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.worker_base import WorkerBase

from xferkit import ConfigError

log = logging.getLogger("vllm.xferkit")

OLDEST, NEWEST = (0, 35), (0, 36)
VERSION: tuple[int, ...] = vllm.__version_tuple__[:2]

# The default `timeout` for the last saves, and once more for the slower tiers.
_SECONDS_TO_STOP = 60

# For each of vLLM's classes, the members that are used, and what for.
INTERNALS = {
    "VllmConfig": {"instance_id": "to know whether weight files have changed since the start"},
    "EngineCore": {
        "_reset_caches": "to tell a sleep, which keeps the store, from an operator's reset",
        "model_executor": "to hear of calls that may change the weights",
        "shutdown": "to save what only the GPU holds while the workers still run",
    },
    "Executor": {
        "collective_rpc": "to hear of calls that may change the weights",
        "is_sleeping": "to leave the weights alone while they are not in memory",
    },
    "Scheduler": {
        "grammar_compile_error_reqs": "to answer bad transfer parameters with their cause",
        "recompute_kv_load_failures": "to know whether a bad hand-off is computed or refused",
        "update_from_output": "to hear whether a load was sound before a step's tokens are taken",
        "kv_event_publisher": "to publish KV events while the engine takes no step",
        "running": "to take back a request whose load failed under its step",
        "_preempt_request": "to take back a request whose load failed under its step",
    },
    "KVCacheCoordinator": {
        "cache_blocks": "to keep unchecked blocks out of vLLM's cache",
        "find_longest_cache_hit": "to know which free blocks a waiting request will keep",
    },
    "BlockPool": {
        "get_new_blocks": "to forget what a block held before it is overwritten",
        "free_block_queue": "to save blocks before vLLM reuses them",
    },
    "FreeKVCacheBlockQueue": {
        "iter_blocks_after": "to save blocks before vLLM reuses them",
        "remove": "to keep a save from changing the order in which blocks are reused",
        "prepend_n": "to keep a save from changing the order in which blocks are reused",
        "append_n": "to keep a save from changing the order in which blocks are reused",
    },
    "KVCacheManager": {"reset_prefix_cache": "to let go of blocks and check weights at a reset"},
    "hints": {"parse_cpu_actions": "to read a router's hints as vLLM's own offloader does"},
    "MambaManager": {"cache_blocks_on_free": "to store the recurrent state of an answer"},
    "Request": {
        "_all_token_ids": "to hash tokens in bulk, and to stop a prefill where decode takes over",
        "abort_immediately": "to free the prefill of a request that was refused",
        "drop_stale_output": "to drop the tokens that came from a load that failed",
        "kv_hints": "to retain and release what a router asks for",
        "num_in_flight_tokens": "to save only what has been computed",
        "prefill_stats": "to count the very tokens that vLLM counts as missed",
        "prefix_cache_hit_limit": "to keep a prefix hit from skipping a pushed encoder output",
        "prompt_is_token_ids": "to name a prompt that mixes tokens and embeddings",
        "resumable": "to leave out requests whose tokens may be replaced",
        "session_id": "to name a lease whose hint does not",
        "shared_prefix_boundary": "to keep windows and states where prompts fork",
        "skip_reading_external_kv": "to load nothing for a request that needs every position",
        "update_block_hashes": "to keep vLLM's cache from serving another picture under a uuid",
    },
    "Worker": {
        "get_model": "to take a checksum of the resident weights",
        "get_draft_model": "to take a checksum of the drafter's weights",
        "model_runner": "to know which files a LoRA adapter was read from",
    },
    "ModelRunner": {"lora_manager": "to know which files a LoRA adapter was read from"},
    "WorkerLoRAManager": {"_load_adapter": "to know which files a LoRA adapter was read from"},
    "Model": {"load_weights": "to hear of a trainer that writes weights in the engine's process"},
    "SupportsMultiModal": {"_language_model_names": "to tell an encoder's weights from the rest"},
    "SingleWriterShmObjectStorage": {
        "increment_reader_flag": "to hash media in shared memory without counting as a worker"
    },
    "Attention": {
        "_k_scale_float": "to make the scales of quantised KV part of its keys",
        "_v_scale_float": "to make the scales of quantised KV part of its keys",
    },
}

# The calls from an engine to its workers that are known to leave the weights as they are. Any
# other, such as `reset_weights`, `apply_model` or a method of an extension, may change them.
_HARMLESS_CALLS = frozenset(
    {
        *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
        *("add_lora", "remove_lora", "pin_lora", "list_loras"),
        *("check_health", "probe_forward", "profile", "synchronize_device", "shutdown"),
        *("reset_mm_cache", "reset_encoder_cache", "set_kv_cache_reclaimable"),
        *("get_kv_connector_handshake_metadata", "get_supported_tasks", "get_encoder_timing_stats"),
        *("flush_aux_output", "release_late_interaction_query_cache"),
        *("has_incomplete_weight_update", "supports_draft_weight_updates"),
    }
)


@functools.cache
def check_version() -> None:
    supported = f"{OLDEST[0]}.{OLDEST[1]} and {NEWEST[0]}.{NEWEST[1]}"
    if VERSION < OLDEST:
        raise ConfigError(
            f"xferkit supports vLLM {supported}, and this is {vllm.__version__}. Upgrade vLLM."
        )
    if VERSION > NEWEST:
        log.warning(
            "vLLM %s is untested with xferkit, which supports %s. It starts only if it has all "
            "the internals that xferkit uses.",
            vllm.__version__,
            supported,
        )


class Core:
    """The engine around a connector's scheduler half. Make it in a call from that engine."""

    def __init__(self) -> None:
        self._core = _checked("EngineCore", _caller(EngineCore))
        self._executor = _checked("Executor", self._core.model_executor)
        _checked("Request", Request("probe", [0], SamplingParams(), None))

    @property
    def is_asleep(self) -> bool:
        return bool(self._executor.is_sleeping)

    def before_weights_may_change(self, callback: Callable[[], None]) -> None:
        def around(call: Callable[..., Any], method: Any, *arguments: Any, **keywords: Any) -> Any:
            if not (isinstance(method, str) and method in _HARMLESS_CALLS):
                callback()
            return call(method, *arguments, **keywords)

        _wrap(self._executor, "collective_rpc", around)


class KVCore(Core):
    """What the KV connector needs beside that. vLLM's scheduler must have been made."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._scheduler = _checked("Scheduler", self._core.scheduler)
        self._manager = _checked("KVCacheManager", manager)
        _checked("MambaManager", MambaManager)
        _checked("hints", hints)
        self._coordinator = _checked("KVCacheCoordinator", manager.coordinator)
        self._cache_blocks = self._coordinator.cache_blocks
        self._pool = _checked("BlockPool", manager.block_pool)
        self._queue = _checked("FreeKVCacheBlockQueue", self._pool.free_block_queue)
        self._call_workers = self._executor.collective_rpc
        self._kept_out: set[str] = set()
        # Whether vLLM is clearing its caches for a sleep or a pause, and not on an operator's word.
        self.is_pausing = False
        _wrap(self._core, "_reset_caches", self._around_pausing)

    @property
    def has_one_connector(self) -> bool:
        """False within `MultiConnector`, or within any other that wraps xferkit's."""
        return type(self._scheduler.connector).__name__ == "XferkitConnector"

    def around_cache_resets(self, around: Callable[[Callable[[], bool]], bool]) -> None:
        """vLLM tells no connector that its prefix cache is reset."""
        _wrap(self._manager, "reset_prefix_cache", around)

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        """vLLM tells a scheduler's connector only after it has stopped the workers."""

        def around(shutdown: Callable[[], None]) -> None:
            try:
                callback()
            finally:
                shutdown()

        _wrap(self._core, "shutdown", around)

    def call_workers(self, function: Callable[..., None], timeout: float, *arguments: Any) -> None:
        """Waits while each worker runs `function(worker, *arguments)`, between two steps."""
        self._call_workers(function, timeout=timeout, args=arguments)

    def after_allocations(self, callback: Callable[[Sequence[Any]], None]) -> None:
        def around(allocate: Callable[[int], Sequence[Any]], count: int) -> Sequence[Any]:
            callback(blocks := allocate(count))
            return blocks

        _wrap(self._pool, "get_new_blocks", around)

    def free_blocks(self, but: Collection[int] = ()) -> Iterator[Any]:
        """In the order in which vLLM will reuse them."""
        return (one for one in self._queue.iter_blocks_after(None) if one.block_id not in but)

    def cached_blocks(self, request: Any, tokens: int) -> Sequence[Any]:
        """Those of the first KV group that vLLM's cache has for a request's first tokens."""
        blocks: Sequence[Sequence[Any]]
        blocks, *_ = self._coordinator.find_longest_cache_hit(request.block_hashes, tokens)
        return blocks[0]

    def move_in_queue(self, blocks: Iterable[Any], *, to_head: bool) -> None:
        """Those that are free and cached will be reused in this order, first or last of all."""
        free = [one for one in blocks if not one.ref_cnt and one.block_hash is not None]
        empty = []
        if to_head:  # Blocks that hold nothing still go before them.
            empty = list(
                itertools.takewhile(lambda one: one.block_hash is None, self.free_blocks())
            )
        for block in empty + free:
            self._queue.remove(block)
        (self._queue.prepend_n if to_head else self._queue.append_n)(empty + free)

    @property
    def recomputes_failed_loads(self) -> bool:
        return bool(self._scheduler.recompute_kv_load_failures)

    def refuse(self, request: Any, cause: str) -> None:
        """Has vLLM end a request after the next step, with status 400 and the cause. Its one way to
        do so was made for bad grammars."""
        log.warning("failing request %r: %s", request.request_id, cause)
        error = RequestError("validation_error", cause)
        self._scheduler.grammar_compile_error_reqs[request.request_id] = error
        request.prefix_cache_hit_limit = None  # With one, vLLM lets no connector hold it back.

    def publish(self, batch: Any) -> None:
        """From any thread. vLLM asks a connector for its KV events only at the end of a step."""
        self._scheduler.kv_event_publisher.publish(batch)

    def before_output_is_read(self, callback: Callable[[Any, Any], None]) -> None:
        """`callback` gets a step's commands, and what the workers' connectors said, if anything."""

        def around(update: Callable[[Any, Any], Any], step: Any, output: Any) -> Any:
            callback(step.kv_connector_metadata, output.kv_connector_output)
            return update(step, output)

        _wrap(self._scheduler, "update_from_output", around)

    def keep_out_of_cache(self, request_id: str, keep_out: bool) -> None:
        """While this holds, vLLM neither caches nor announces that request's blocks. It asks for
        every request in every step, so its own method is in place whenever none is kept out."""
        (self._kept_out.add if keep_out else self._kept_out.discard)(request_id)
        method = self._cache_others if self._kept_out else self._cache_blocks
        self._coordinator.cache_blocks = method

    def take_back(self, request: Any) -> None:
        """Puts a request back in the queue, and drops what its steps in flight sample. vLLM does
        so for invalid blocks only from 0.36, and only if its policy for all failed loads is to
        recompute."""
        if request.status is RequestStatus.RUNNING:
            self._scheduler.running.remove(request)
            self._scheduler._preempt_request(request, time.monotonic())
            # Else its answer would still say that the tokens of the load were cached.
            request.num_preemptions -= 1
        request.drop_stale_output = True

    def _cache_others(self, request: Any, tokens: int) -> None:
        if request.request_id not in self._kept_out:
            self._cache_blocks(request, tokens)

    def _around_pausing(self, reset: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self.is_pausing = True
        try:
            reset(*arguments, **keywords)
        finally:
            self.is_pausing = False


class Rank:
    """The worker around a connector's worker half. Make it in a call from that worker, when the
    model has been loaded."""

    def __init__(self, vllm_config: Any) -> None:
        self._worker = _checked("Worker", _caller(WorkerBase))
        self._adapters = None
        _checked("Model", self.model)
        if vllm_config.lora_config:
            runner = _checked("ModelRunner", self._worker.model_runner)
            self._adapters = _checked("WorkerLoRAManager", runner.lora_manager)

    @property
    def model(self) -> Any:
        return self._worker.get_model()

    @property
    def draft_model(self) -> Any:
        return self._worker.get_draft_model()

    @property
    def reads_other_files(self) -> bool:
        """Whether the model has asked its loader for weights from beyond its folder's top level."""
        asked = ("secondary_weights", "allow_patterns_overrides")  # Few models have either.
        return any(getattr(self.model, name, None) for name in asked)

    def language_model_names(self) -> tuple[str, ...]:
        return tuple(_checked("SupportsMultiModal", self.model)._language_model_names)

    def before_weights_load(self, callback: Callable[[], None]) -> None:
        def around(load: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            callback()
            return load(*arguments, **keywords)

        _wrap(self.model, "load_weights", around)

    def around_adapter_loads(self, around: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        if self._adapters:
            _wrap(self._adapters, "_load_adapter", around)


class _Onlooker(SingleWriterShmObjectStorage):
    def increment_reader_flag(self, data_view: memoryview) -> None:
        """An item is kept until every worker has read it, and this reader is none of them."""


class SharedMediaCache:
    """With `--mm-processor-cache-type shm`, an item holds only the address of its tensors."""

    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config.model_config.multimodal_config
        _checked("SingleWriterShmObjectStorage", SingleWriterShmObjectStorage)
        # Guards the storage, whose decoder serves one call at a time.
        self._lock = threading.Lock()
        self._storage: _Onlooker | None = None

    def resolve(self, feature: Any) -> Any:
        data = feature.data
        if not data or "address" not in data:
            return data
        handle = [data[key].data for key in ("address", "monotonic_id", "signature")]
        with self._lock:
            # vLLM's front end may make the buffer after the engine has started.
            self._storage = self._storage or self._open()
            return self._storage.get(*handle, feature.mm_hash or feature.identifier)

    def _open(self) -> _Onlooker:
        config = self._config
        size, name = int(config.mm_processor_cache_gb * 2**30), config.mm_shm_cache_buffer_name
        buffer = SingleWriterShmRingBuffer(size, name, create=False)
        largest = config.mm_shm_cache_max_object_size_mb * 2**20
        return _Onlooker(largest, 1, buffer, reader_lock=threading.Lock())


def allow_time_to_stop() -> None:
    """By default a server kills its engine at once when it is stopped, and with it all that is not
    stored yet. It reads this limit in its own process, which makes no connector."""
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_SECONDS_TO_STOP))


def signals_end_this_process() -> bool:
    """In the processes that vLLM starts, a signal only ever begins the shutdown. An engine can
    also run in its caller's process, which may go on after a Ctrl-C."""
    return multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))


def start_time_ns(vllm_config: Any) -> int:
    """When the engine was configured, which is before it read any weights."""
    started = _checked("VllmConfig", vllm_config).instance_id
    if not started.isdecimal():
        raise _missing("VllmConfig.instance_id as a time", INTERNALS["VllmConfig"]["instance_id"])
    return int(started)


def is_read_from_files(lora: Any) -> bool:
    """A trainer may hand a worker an adapter's tensors, in a request of another class."""
    return type(lora) is LoRARequest


def kv_scales(layer: Any) -> list[float | None]:
    """Those of K and V. A layer that is no plain attention, such as a recurrent one, has none."""
    if any(kind.__name__ in ("Attention", "MLAAttention") for kind in type(layer).__mro__):
        _checked("Attention", layer)
    return [getattr(layer, name, None) for name in INTERNALS["Attention"]]


def plain_tensors(weight: Any) -> Iterator[torch.Tensor]:
    """Some quantised weights keep their bytes in inner tensors."""
    if hasattr(weight, "__tensor_flatten__"):
        inner = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    elif type(weight).__name__ == "SharedWeightParameter":
        inner = list(weight.partitions.values())
    else:
        yield weight.data
        return
    for one in reversed(inner):
        yield from plain_tensors(one)


def token_ids(request: Any) -> Sequence[int]:
    """The array behind `all_token_ids`, which would make an object of each."""
    tokens: Sequence[int] = request._all_token_ids
    return tokens


def lease_hints(request: Any) -> tuple[list[str], dict[str, float]]:
    """The leases that a request's hints release, and the seconds of those that they retain."""
    if request.kv_hints is None:
        return [], {}
    if VERSION < (0, 36):
        released, retained = hints.parse_cpu_actions(request.kv_hints)
        return released, retained
    actions = hints.parse_cpu_actions(request.kv_hints, request.session_id)
    return actions.releases + actions.invalidations, actions.retains


def truncate_prompt(request: Any, tokens: int, hash_block_size: int, lookahead: int) -> None:
    """As vLLM's own connectors do it on a prefill instance."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    request.truncate_block_hashes(hash_block_size, lookahead)


def prefill_alignment(kv_cache_config: Any) -> int:
    """Under `VLLM_BATCH_INVARIANT`, some recurrent layers need each chunk of a prefill to start at
    a multiple of this, and to have more than one token."""
    if VERSION < (0, 36):
        return 1
    params = (group.manager_config.params for group in kv_cache_config.kv_cache_groups)
    recurrent = (one for one in params if isinstance(one, MambaManager.Params))
    return max((one.prefill_chunk_alignment for one in recurrent), default=1)


def has_page_parts(spec: Any, tensor: torch.Tensor) -> bool:
    """Whether a page is several arrays back to back, each with heads of its own, as NVFP4's is."""
    if VERSION < (0, 36):
        return False
    return len(spec.slice_for_tp_transfer(tensor.view(torch.uint8))) > 1


def _caller(kind: type) -> Any:
    """vLLM hands a connector neither its engine nor its worker, but both are among its callers."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
    raise _missing(f"{kind.__name__} among the connector's callers", "to follow the weights")


def _checked(owner: str, found: Any) -> Any:
    for name, reason in INTERNALS[owner].items():
        if not hasattr(found, name):
            raise _missing(f"{owner}.{name}", reason)
    return found


def _missing(what: str, reason: str) -> ConfigError:
    return ConfigError(
        f"vLLM {vllm.__version__} has no {what}, which xferkit needs {reason}. Use vLLM "
        f"{NEWEST[0]}.{NEWEST[1]} with its own worker and scheduler, or run without the connector."
    )


def _wrap(owner: object, method: str, around: Callable[..., Any]) -> None:
    """Makes this one object's method call `around`, with the real method as its first argument."""
    real = getattr(owner, method)
    setattr(owner, method, functools.wraps(real)(functools.partial(around, real)))
