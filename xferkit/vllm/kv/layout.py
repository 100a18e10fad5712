"""One rank's KV tensors as pages that can be cut by head.

Axes come from vLLM's specs and never from a shape: with two heads, two layouts look alike.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from vllm import envs

from xferkit import Blocks, ConfigError, PagedCache
from xferkit.prefix.groups import GroupKind
from xferkit.prefix.shards import Heads
from xferkit.prefix.spans import span_width
from xferkit.vllm import internals
from xferkit.vllm.identity import draft_model
from xferkit.vllm.kv.groups import EngineGroup, no_prefixes

# Back ends whose two head slots are a K and a V plane, each [token, head, channel]. Others with
# two slots shuffle their planes.
_PLAIN_PLANES = {"B12X"}
_HEAD_COUNT_KEY = re.compile(r"(key_value|kv)_heads|heads_in_group")


@attrs.frozen(eq=False)
class _Wider(Blocks):
    """One block, packed like a record that also has other ranks' heads."""

    like: Blocks

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape


class Layout:
    def __init__(
        self,
        vllm_config: Any,
        groups: Sequence[EngineGroup],
        kv_caches: Mapping[str, torch.Tensor],
        layout_name: str | None,
        position: int,
    ) -> None:
        tp = vllm_config.parallel_config.tensor_parallel_size
        modules = vllm_config.compilation_config.static_forward_context
        model_heads = _uniform_heads(vllm_config, groups)
        self.layers: list[tuple[str, ...]] = []
        self.heads: list[int] = []
        self.block_bytes: list[int] = []
        self._groups = groups
        # What a page's bytes mean, for each layer. The same under any TP size that can share them.
        self.descriptions: dict[str, str] = {}
        self._views: dict[str, torch.Tensor] = {}
        self._first_head: dict[str, int] = {}
        self._caches: dict[object, tuple[PagedCache, Blocks | None]] = {}
        for group in groups:
            names = _own_layers(group, kv_caches)
            for name in names:
                _refuse_non_causal(name, modules.get(name))
            backends = {name: _backend(modules.get(name)) for name in names}
            views = {n: _by_head(kv_caches[n], group.specs[n], backends[n], n) for n in names}
            totals = {_total_heads(group.specs[n], views[n], tp, model_heads) for n in names}
            # Under context parallelism, ranks with the same heads hold different tokens.
            total = totals.pop() if len(totals) == 1 and group.context_shards == 1 else None
            for name in names:
                view = views[name]
                if view is None or total is None:
                    view = _by_block(kv_caches[name], group.specs[name], name).unsqueeze(1)
                self._views[name] = view
                self._first_head[name] = position * (total or tp) // tp
                module, spec = modules.get(name), group.specs[name]
                self.descriptions[name] = repr(
                    (
                        (group.kind.value, group.block_size, type(spec).__name__),
                        (str(view.dtype), tuple(view.shape[2:]), total or f"tp{tp}"),
                        (vllm_config.cache_config.cache_dtype, getattr(spec, "dtypes", None)),
                        (layout_name, backends[name], getattr(module, "isa", None)),
                        internals.kv_scales(module),
                        *_state_layout(group),
                        *_token_layout(vllm_config, group),
                    )
                )
            self.layers.append(names)
            self.heads.append(total or tp)
            self.block_bytes.append(sum(self._views[name][0].nbytes for name in names))

    def blocks(self, layers: tuple[str, ...], heads: Heads, ids: Sequence[int]) -> Blocks:
        """Some of this rank's heads of some layers."""
        return self._cache(layers, heads, spans=False)[0].blocks(ids)

    def values(
        self, layers: tuple[str, ...], heads: Heads, ids: Sequence[int], width: int
    ) -> list[Blocks]:
        """These blocks, `width` to a value. Heads that this rank lacks go to scratch memory."""
        cache, like = self._cache(layers, heads, spans=width > 1)
        values = cache.blocks(ids).split(width)
        return [_Wider(cache, one.ids, one.device, like) for one in values] if like else values

    def samples(self) -> list[Blocks]:
        """A value of each form that this rank saves."""
        samples = []
        for group, layers in zip(self._groups, self.layers, strict=True):
            if layers:
                first = self._first_head[layers[0]]
                heads = (first, first + self._views[layers[0]].shape[1])
                samples.append(self.blocks(layers, heads, [0]))
                if span_width(group) > 1:
                    samples.append(self._cache(layers, heads, spans=True)[0].blocks([0]))
        return samples

    def _cache(
        self, layers: tuple[str, ...], heads: Heads, *, spans: bool
    ) -> tuple[PagedCache, Blocks | None]:
        if (layers, heads, spans) not in self._caches:
            make = self._cache_by_head if spans else self._cache_by_layer
            self._caches[layers, heads, spans] = make(layers, heads)
        return self._caches[layers, heads, spans]

    def _cache_by_layer(
        self, layers: tuple[str, ...], heads: Heads
    ) -> tuple[PagedCache, Blocks | None]:
        pages, scratch = [], []
        for name in layers:
            view = self._views[name]
            first, end = (head - self._first_head[name] for head in heads)
            own = view[:, max(first, 0) : end]
            before, after = max(-first, 0), max(end - view.shape[1], 0)
            if not before and not after:
                pages.append(own)
                continue
            scratch.append(view.new_empty((1, end - first, *view.shape[2:])))
            sink = scratch[-1].expand(len(view), *scratch[-1].shape[1:])
            parts = (sink[:, :before], own, sink[:, end - first - after :])
            pages += [part for part in parts if part.shape[1]]
        return PagedCache(pages), PagedCache(scratch).blocks([0]) if scratch else None

    def _cache_by_head(self, layers: tuple[str, ...], heads: Heads) -> tuple[PagedCache, None]:
        """A span packs head after head, so that a rank can take its own from a wider one."""
        pages = []
        for name in layers:
            view = self._views[name]
            for head in (head - self._first_head[name] for head in range(*heads)):
                if 0 <= head < view.shape[1]:
                    pages.append(view[:, head])
                else:
                    pages.append(view.new_empty(view.shape[2:]).expand(len(view), *view.shape[2:]))
        return PagedCache(pages), None


def _state_layout(group: EngineGroup) -> list[str]:
    """vLLM can transpose a convolution's state at equal size. The usual order adds nothing, so that
    keys stay what they were before this was part of them."""
    layout = envs.VLLM_SSM_CONV_STATE_LAYOUT
    return [layout] if group.kind is GroupKind.STATE and layout not in (None, "SD") else []


def _token_layout(vllm_config: Any, group: EngineGroup) -> list[int]:
    """Which of a block's tokens a rank holds. Keys say nothing of it if the rank holds all."""
    if group.context_shards == 1:
        return []
    return [group.context_shards, vllm_config.parallel_config.cp_kv_cache_interleave_size]


def _refuse_non_causal(name: str, module: object) -> None:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {"PrefillPrefixLMAttention", "EncoderOnlyAttention"}:
        raise no_prefixes(f"{name} attends to later tokens too")


def _own_layers(group: EngineGroup, kv_caches: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
    """In model order, less those that only borrow another layer's cache."""

    def order(name: str) -> list[object]:
        return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    owners: dict[object, str] = {}
    for name in sorted(group.specs, key=order):
        if not isinstance(kv_caches.get(name), torch.Tensor):
            raise _unmappable(name, "it is not one tensor")
        owners.setdefault(kv_caches[name].data_ptr(), name)
    return tuple(owners.values())


def _backend(module: Any) -> str | None:
    return module.get_attn_backend().get_name() if hasattr(module, "get_attn_backend") else None


def _by_block(tensor: torch.Tensor, spec: Any, name: str) -> torch.Tensor:
    """[block, kernel block, head slot, token, channel]"""
    if not (
        tensor.dim() == 4
        and tensor.shape[1] == spec.num_heads
        and tensor.shape[3] * tensor.element_size() == spec.state_content_size_bytes
        and spec.num_states % tensor.shape[2] == 0
        and len(tensor) % (spec.num_states // tensor.shape[2]) == 0
    ):
        raise _unmappable(name, f"its shape {list(tensor.shape)} is not what its spec describes")
    return tensor.unflatten(0, (-1, spec.num_states // tensor.shape[2]))


def _by_head(
    tensor: torch.Tensor, spec: Any, backend: str | None, name: str
) -> torch.Tensor | None:
    """[block, head, ...], or None if a page's heads cannot be told apart."""
    view = _by_block(tensor, spec, name)
    heads = getattr(spec, "num_kv_heads", None)
    if heads is None:
        return view.movedim(2, 1) if getattr(spec, "tp_replicated", False) else None
    if internals.has_page_parts(spec, tensor):
        return None
    if spec.num_head_slots is None:
        return view.movedim(2, 1)
    if spec.num_head_slots == 2 * heads and getattr(spec, "kv_head_major_slots", False):
        return view.unflatten(2, (heads, 2)).movedim(2, 1)
    if spec.num_head_slots == 2 and backend in _PLAIN_PLANES:
        return view.unflatten(4, (heads, -1)).movedim(4, 1)
    return None


def _total_heads(spec: Any, view: torch.Tensor | None, tp: int, model: int | None) -> int | None:
    if view is None:
        return None
    local = view.shape[1]
    if local > 1:
        return local * tp
    # With one head a rank, ranks may hold replicas. Where that is not known for sure, each rank
    # counts as different, which can cost a hit but never mixes up heads.
    if getattr(spec, "tp_replicated", False) or type(spec).__name__ == "MLAAttentionSpec":
        model = getattr(spec, "max_tp_shards", 1)
    distinct = getattr(spec, "max_tp_shards", None) or model or tp
    return distinct if tp % distinct == 0 else tp


def _uniform_heads(vllm_config: Any, groups: Sequence[EngineGroup]) -> int | None:
    """The model's count of KV heads, if nothing suggests that it differs between layers."""
    models = list(filter(None, [vllm_config.model_config, draft_model(vllm_config)]))
    total = models[0].get_total_num_kv_heads()
    specs = [spec for g in groups if g.kind is not GroupKind.STATE for spec in g.specs.values()]
    counts = _head_counts([model.hf_text_config.to_dict() for model in models])
    alike = len({(spec.num_kv_heads, spec.head_size) for spec in specs}) == 1
    return total if alike and all(count in (None, total) for count in counts) else None


def _head_counts(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from [inner] if _HEAD_COUNT_KEY.search(str(key)) else _head_counts(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _head_counts(inner)


def _unmappable(name: str, why: str) -> ConfigError:
    return ConfigError(
        f"XferkitConnector cannot map the KV cache of {name} exactly: {why}. "
        "Try another attention back end, or run without the connector."
    )
