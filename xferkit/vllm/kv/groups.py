"""vLLM's KV groups in one shape for all its versions, and the set-ups that are refused."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import vllm

from xferkit import ConfigError


class Kind(enum.Enum):
    FULL = "full attention"
    WINDOW = "windowed attention"
    STATE = "recurrent state"
    RING = "circular buffer"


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
    "CircularBufferManager": Kind.RING,
}


# These guess from the tokens alone, and so change no KV.
_DRAFTERS_WITHOUT_MODEL = ("ngram", "ngram_gpu", "suffix")


@attrs.frozen
class Group:
    kind: Kind
    # The tokens of a block, over all the ranks that share them out under context parallelism.
    block_size: int
    specs: Mapping[str, Any]
    context_shards: int
    # If not, vLLM rebuilds it after a hit, or has no need of it there. Only a hand-off moves it.
    stored: bool


def read_groups(vllm_config: Any, kv_cache_config: Any, settings: Any) -> list[Group]:
    """Raises for a set-up that the connector cannot serve."""
    refuse_settings(vllm_config, settings)
    groups, dcp = [], vllm_config.parallel_config.decode_context_parallel_size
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
        special = group.host_resident or not group.enable_kv_transfer
        if (kind := kinds.pop()) is None or kinds or special:
            raise _refusal(f"a KV cache of the kind {' and '.join(sorted(names))}", "this model")
        shards = dcp if dcp > 1 and group.dcp_sharded else 1
        stored = getattr(group, "prefix_cacheable", True)
        groups.append(Group(kind, block_size * shards, specs, shards, stored))
    if not any(group.stored for group in groups):
        raise _refusal("a model with no KV cache that outlasts a request", "this model")
    if has_state(groups):
        recurrent = any(group.kind is Kind.STATE for group in groups)
        refuse_state(vllm_config, settings, recurrent=recurrent)
    return groups


def draft_model(vllm_config: Any) -> Any:
    """The config of the model that drafts tokens, if one does."""
    speculative = vllm_config.speculative_config
    if speculative and speculative.method not in _DRAFTERS_WITHOUT_MODEL:
        return speculative.draft_model_config
    return None


def lookahead_tokens(vllm_config: Any) -> int:
    """How many tokens after a position the drafter reads for that position's KV."""
    return int(getattr(vllm_config, "num_hash_lookahead_tokens", 0))


def has_several_schedulers(vllm_config: Any) -> bool:
    parallel = vllm_config.parallel_config
    launched_apart = parallel.distributed_executor_backend == "external_launcher"
    return bool(launched_apart and parallel.tensor_parallel_size > 1)


def refuse_settings(vllm_config: Any, settings: Any) -> None:
    """Needs only vLLM's config, so it can run before any weights load."""
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise no_prefixes("its pooler or its attention needs every position of a prompt")
    non_causal = getattr(vllm_config.attention_config, "use_non_causal", False)
    if non_causal or not getattr(model.hf_text_config, "is_causal", True):
        raise no_prefixes("its attention is not causal")
    if model.is_encoder_decoder:
        raise _refusal("the cross-attention of an encoder-decoder", "this model")
    if parallel.prefill_context_parallel_size > 1:
        raise _refusal("blocks under prefill context parallelism", "prefill context parallelism")
    if has_several_schedulers(vllm_config) and settings.transport:
        raise _refusal("a hand-off between ranks that each have a scheduler", "a transport")
    if getattr(vllm_config.attention_config, "hisparse_config", None):
        raise _refusal("the host-resident KV of HiSparse", "hisparse_config")
    if getattr(model, "rswa_window", None):
        raise _refusal("reference sliding windows", "this model")
    if getattr(model.hf_text_config, "param_sink_number", 0):
        raise _refusal("static attention sinks", "this model")
    speculative = vllm_config.speculative_config
    if speculative and speculative.method == "extract_hidden_states":
        raise _refusal("extracted hidden states", "speculative_config")
    if vllm.__version_tuple__[:2] < (0, 35):
        if speculative and (draft_model(vllm_config) or model.is_hybrid):
            raise _refusal("this speculation before vLLM 0.35", "speculative_config")
        if parallel.decode_context_parallel_size > 1:
            raise _refusal("context parallelism before vLLM 0.35", "context parallelism")
    if getattr(vllm_config.cache_config, "calculate_kv_scales", False):
        raise _refusal("fp8 scales that each process works out anew", "--calculate-kv-scales")
    # Cascade attention takes a block's reference count to mean that all requests share it, and a
    # block that is held for a save has one reference more.
    if not getattr(model, "disable_cascade_attn", True):
        raise _refusal("blocks under cascade attention", "--no-disable-cascade-attn")


def refuse_state(vllm_config: Any, settings: Any, *, recurrent: bool) -> None:
    """For a model with KV that cannot be wound back: recurrent state, or a group that is not
    stored."""
    if recurrent and settings.tiers and not vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError(
            "vLLM keeps recurrent state at block boundaries only with prefix caching, so there "
            "is none to store. Add --enable-prefix-caching."
        )
    if settings.transport and lookahead_tokens(vllm_config) > 1:
        what = "this model's state from prefill to decode under MTP with several modules"
        raise _refusal(what, "a transport or with num_speculative_tokens=1")


def has_state(groups: Iterable[Group]) -> bool:
    return any(group.kind is Kind.STATE or not group.stored for group in groups)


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
