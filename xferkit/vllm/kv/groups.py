"""vLLM's KV groups in one shape for all its versions, and the set-ups that are refused."""

import enum
from collections.abc import Mapping
from typing import Any

import attrs

from xferkit import ConfigError


class Kind(enum.Enum):
    FULL = "full attention"
    WINDOW = "windowed attention"
    STATE = "recurrent state"


# vLLM 0.35 tells groups apart by their manager, and earlier versions by their spec. Exact names:
# a subclass has rules of its own.
_KINDS = {
    "FullAttentionManager": Kind.FULL,
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    "SlidingWindowSpec": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.WINDOW,
    "MambaManager": Kind.STATE,
    "MambaSpec": Kind.STATE,
}


@attrs.frozen
class Group:
    kind: Kind
    block_size: int
    specs: Mapping[str, Any]


def read_groups(kv_cache_config: Any) -> list[Group]:
    groups = []
    for group in kv_cache_config.kv_cache_groups:
        if hasattr(group, "kv_cache_specs"):
            specs, block_size = group.kv_cache_specs, group.block_size
            names = {group.manager_cls.__name__}
        else:
            spec, block_size = group.kv_cache_spec, group.kv_cache_spec.block_size
            each = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
            specs = {name: each[name] for name in group.layer_names if name in each}
            names = {type(one).__name__ for one in each.values() or [spec]}
        kinds = {_KINDS.get(name) for name in names}
        special = getattr(group, "prefix_replay_tokens", 0) or group.host_resident
        if (kind := kinds.pop()) is None or kinds or special or not group.enable_kv_transfer:
            raise _refusal(f"a KV cache of the kind {' and '.join(sorted(names))}", "this model")
        groups.append(Group(kind, block_size, specs))
    if not groups:
        raise _refusal("a model with no KV cache", "this model")
    return groups


def refuse_unmappable(vllm_config: Any, groups: list[Group], *, storage: bool) -> None:
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
    speculative, model = vllm_config.speculative_config, vllm_config.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise no_prefixes("its pooler or its attention needs every position of a prompt")
    non_causal = getattr(vllm_config.attention_config, "use_non_causal", False)
    if non_causal or not getattr(model.hf_text_config, "is_causal", True):
        raise no_prefixes("its attention is not causal")
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise _refusal("blocks that are split by context parallelism", "context parallelism")
    if speculative and speculative.method not in ("ngram", "ngram_gpu", "suffix"):
        raise _refusal(f"the draft KV of {speculative.method} speculation", "speculative_config")
    if getattr(cache, "calculate_kv_scales", False):
        raise _refusal("fp8 scales that each process works out anew", "--calculate-kv-scales")
    # Cascade attention takes a block's reference count to mean that all requests share it, and a
    # block that is held for a save has one reference more.
    if not getattr(vllm_config.model_config, "disable_cascade_attn", True):
        raise _refusal("blocks under cascade attention", "--no-disable-cascade-attn")
    if any(group.kind is Kind.STATE for group in groups):
        if speculative:
            raise _refusal("recurrent state under speculation", "speculative_config")
        if storage and not cache.enable_prefix_caching:
            raise ConfigError(
                "vLLM keeps recurrent state at block boundaries only with prefix caching, so there "
                "is none to store. Add --enable-prefix-caching."
            )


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
