"""vLLM's KV groups, and the set-ups that are refused."""

from collections.abc import Mapping
from typing import Any

import attrs

from xferkit import ConfigError
from xferkit.prefix.groups import Group, GroupKind, has_state

# Exact names: a subclass has rules of its own.
_KINDS = {
    "FullAttentionManager": GroupKind.FULL,
    "SlidingWindowManager": GroupKind.WINDOW,
    "ChunkedLocalAttentionManager": GroupKind.WINDOW,
    "MambaManager": GroupKind.STATE,
    "CircularBufferManager": GroupKind.RING,
}


@attrs.frozen
class EngineGroup(Group):
    # vLLM's spec of each layer.
    specs: Mapping[str, Any]
    # How many ranks share out a block's tokens under context parallelism.
    context_shards: int


def read_groups(vllm_config: Any, kv_cache_config: Any, settings: Any) -> list[EngineGroup]:
    """Raises for a set-up that the connector cannot serve."""
    refuse_settings(vllm_config, settings)
    groups, dcp = [], vllm_config.parallel_config.decode_context_parallel_size
    for group in kv_cache_config.kv_cache_groups:
        manager = group.manager_cls.__name__
        if manager not in _KINDS or group.host_resident or not group.enable_kv_transfer:
            raise _refusal(f"a KV cache of the kind {manager}", "this model")
        shards = dcp if dcp > 1 and group.dcp_sharded else 1
        size, specs = group.block_size * shards, group.kv_cache_specs
        groups.append(EngineGroup(_KINDS[manager], size, group.prefix_cacheable, specs, shards))
    if not any(group.stored for group in groups):
        raise _refusal("a model with no KV cache that outlasts a request", "this model")
    if has_state(groups):
        recurrent = any(group.kind is GroupKind.STATE for group in groups)
        refuse_state(vllm_config, settings, recurrent=recurrent)
    return groups


def has_several_schedulers(vllm_config: Any) -> bool:
    parallel = vllm_config.parallel_config
    launched_apart = parallel.distributed_executor_backend == "external_launcher"
    return bool(launched_apart and parallel.tensor_parallel_size > 1)


def refuse_settings(vllm_config: Any, settings: Any) -> None:
    """Needs only vLLM's config, so it can run before any weights load."""
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise no_prefixes("its pooler or its attention needs every position of a prompt")
    is_causal = getattr(model.hf_text_config, "is_causal", True)
    if vllm_config.attention_config.use_non_causal or not is_causal:
        raise no_prefixes("its attention is not causal")
    if model.is_encoder_decoder:
        raise _refusal("the cross-attention of an encoder-decoder", "this model")
    if parallel.prefill_context_parallel_size > 1:
        raise _refusal("blocks under prefill context parallelism", "prefill context parallelism")
    if has_several_schedulers(vllm_config) and settings.transport:
        raise _refusal("a hand-off between ranks that each have a scheduler", "a transport")
    if vllm_config.attention_config.hisparse_config:
        raise _refusal("the host-resident KV of HiSparse", "hisparse_config")
    if model.rswa_window:
        raise _refusal("reference sliding windows", "this model")
    if getattr(model.hf_text_config, "param_sink_number", 0):
        raise _refusal("static attention sinks", "this model")
    speculative = vllm_config.speculative_config
    if speculative and speculative.method == "extract_hidden_states":
        raise _refusal("extracted hidden states", "speculative_config")


def refuse_state(vllm_config: Any, settings: Any, *, recurrent: bool) -> None:
    """For a model with KV that cannot be wound back: recurrent state, or a group that is not
    stored."""
    if recurrent and settings.tiers and not vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError(
            "vLLM keeps recurrent state at block boundaries only with prefix caching, so there "
            "is none to store. Add --enable-prefix-caching."
        )
    if settings.transport and vllm_config.num_hash_lookahead_tokens > 1:
        what = "this model's state from prefill to decode under MTP with several modules"
        raise _refusal(what, "a transport or with num_speculative_tokens=1")


def no_prefixes(why: str) -> ConfigError:
    return ConfigError(
        f"this model cannot start from a prefix's KV, because {why}. Run it without "
        "XferkitConnector."
    )


def _refusal(what: str, remove: str) -> ConfigError:
    return ConfigError(
        f"XferkitConnector cannot map {what} exactly. "
        f"Run without {remove}, or without the connector."
    )
