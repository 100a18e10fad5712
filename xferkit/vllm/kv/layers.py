"""Makes a forward pass wait for the loads that still run beneath it.

vLLM calls a hook before each plain attention layer, but not within a graph of the whole step, and
not in models with kernels of their own. So a pass waits layer by layer only where all hooks are
sure to come, and else for the whole loads before it starts. A layer writes its new tokens before
its hook, but those lie past the last block that is loaded.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.compilation.breakable_cudagraph import is_breakable_cudagraph_enabled
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

from xferkit import LayeredLoad

log = logging.getLogger("xferkit")

# Exact names: a subclass may read its cache in another place.
_PLAIN_LAYERS = {"Attention", "MLAAttention"}
# The models in this package reach into the cache from their own kernels.
_TUNED_MODELS = "vllm.models."


class Arriving(NamedTuple):
    load: LayeredLoad
    # As it was given to `load_by_layer`.
    layers: int


class LayerWaits:
    """Used on the model's thread."""

    def __init__(self, vllm_config: Any, model: Any, layers: Sequence[str]) -> None:
        self._compilation = vllm_config.compilation_config
        self._numbers = {name: number for number, name in enumerate(layers)}
        modules = self._compilation.static_forward_context
        # A drafter runs after the pass, by when all layers have been waited for.
        self._targets = {n for n in layers if not getattr(modules.get(n), "is_draft_layer", False)}
        self._has_hooks = (
            all(_calls_hook(modules.get(name)) for name in self._targets)
            and not any(kind.__module__.startswith(_TUNED_MODELS) for kind in type(model).__mro__)
            and not vllm_config.parallel_config.use_ubatching
        )
        self._arriving: Sequence[Arriving] = ()
        self._unheard: set[str] = set()

    @property
    def by_layer(self) -> bool:
        """Whether a step that prefills can be expected to wait layer by layer."""
        graphs = self._compilation.cudagraph_mode
        return self._hooks_come(graphs.mixed_mode() if graphs else CUDAGraphMode.NONE)

    def before_pass(self, arriving: Sequence[Arriving]) -> None:
        self._arriving = arriving
        # vLLM sets no context for a graph of the whole step.
        context = get_forward_context() if is_forward_context_available() else None
        if context and context.attn_metadata and self._hooks_come(context.cudagraph_runtime_mode):
            self._unheard = set(self._targets)
        else:
            self._wait_for_all()

    def before_layer(self, name: str) -> None:
        if self._arriving:
            self._unheard.discard(name)
            # A layer that borrows another's cache has no number.
            number = self._numbers.get(name, len(self._numbers))
            for load, layers in self._arriving:
                load.wait_for_layer(min(number, layers - 1))

    def after_pass(self) -> bool:
        """False if a layer may have read its KV too early, which is not risked a second time."""
        self._wait_for_all()
        unheard, self._unheard = self._unheard, set()
        if unheard:
            self._has_hooks = False
            log.warning(
                "%s did not wait for its KV, so the requests that were loading are computed. From "
                "now on a step waits for whole loads.",
                min(unheard),
            )
        return not unheard

    def _hooks_come(self, mode: CUDAGraphMode) -> bool:
        if mode is CUDAGraphMode.PIECEWISE:
            breaks = is_breakable_cudagraph_enabled(self._compilation)
            return self._has_hooks and (
                breaks or self._compilation.is_attention_compiled_piecewise()
            )
        return self._has_hooks and mode is CUDAGraphMode.NONE

    def _wait_for_all(self) -> None:
        arriving, self._arriving = self._arriving, ()
        for load, layers in arriving:
            load.wait_for_layer(layers - 1)


def _calls_hook(module: Any) -> bool:
    """A direct call goes round the hook, or is compiled without it."""
    return type(module).__name__ in _PLAIN_LAYERS and not getattr(module, "use_direct_call", True)
