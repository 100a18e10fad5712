"""Decides when a request starts: within its load's step, before its load ends, or after that.

A step that waits for a load makes every request in it wait. So only a request that is alone in its
engine, or whose load fits under its own prefill, loads within its first step. Any other loads in
the background, and each rank lets it go when the rest of its load fits.

A request that starts early is *unchecked* until every rank has ended its load, which a rank waits
for before it gives the step's output. Until then none of its blocks enters vLLM's cache, so no
other request can share them, and none is saved. If the load fails, the request is preempted before
vLLM reads that output, and what its steps have sampled is dropped.
"""

from collections.abc import Sequence
from typing import Any

from xferkit.prefix.groups import GroupKind
from xferkit.vllm.kv.commands import RankInfo, Start
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.groups import has_several_schedulers
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.kv.speeds import Speeds

# The share of a request's prefill that its load may take, since both times are estimates.
_SHARE = 0.75
# Starting so many seconds early is not worth a load by layer.
_LEAST_SLACK = 0.005
# The longest load from a slow tier that a step waits for. Requests that arrive meanwhile wait too.
_LONGEST_WAIT = 0.25


def can_overlap(vllm_config: Any, engine: KVEngine, *, is_only_connector: bool) -> bool:
    return (
        # Another connector would save what was computed from unchecked bytes.
        is_only_connector
        # Windows and states are read, moved and freed with no word to a connector.
        and [group.kind for group in engine.groups] == [GroupKind.FULL]
        # vLLM zeroes the blocks of a load within the step.
        and not engine.manager.kv_cache_config.needs_kv_cache_zeroing
        # It keeps a step's by-products, such as routed experts, by the hashes of blocks.
        and not vllm_config.aux_output_config.enabled
        # A stage that waited for its verdict would hold up the stages behind it.
        and vllm_config.parallel_config.pipeline_parallel_size == 1
        # They would each decide by their own clock.
        and not has_several_schedulers(vllm_config)
    )


class Overlap:
    def __init__(
        self, vllm_config: Any, ranks: Sequence[RankInfo], speeds: Speeds, slow_tiers: Sequence[str]
    ) -> None:
        self._speeds, self._slow_tiers = speeds, slow_tiers
        self._by_layer = all(rank.waits_by_layer for rank in ranks)
        # Data-parallel engines may step together, so one's request is never alone.
        self._has_siblings = vllm_config.parallel_config.data_parallel_size > 1
        config = vllm_config.scheduler_config
        limits = (config.max_num_scheduled_tokens, config.long_prefill_token_threshold)
        self._step_tokens = min(filter(None, (config.max_num_batched_tokens, *limits)))

    def start_of(self, state: RequestState, *, is_alone: bool, link_is_free: bool) -> Start:
        """For a request whose lookup has found a hit."""
        new = min(state.request.num_tokens - state.hit.tokens, self._step_tokens)
        # A step of single tokens replays one graph, in which no layer can wait.
        by_layer = self._by_layer and new > 1
        slack = _SHARE * new * self._speeds.seconds_a_token if by_layer else 0.0
        if link_is_free:
            tier = state.slowest_tier
            seconds = self._speeds.load_seconds(tier, state.hit.tokens - state.local)
            is_quick = tier not in self._slow_tiers or seconds <= _LONGEST_WAIT
            if is_quick and (seconds <= slack or (is_alone and not self._has_siblings)):
                return Start(within_step=True, by_layer=by_layer)
        return Start(by_layer=True, slack=slack) if slack >= _LEAST_SLACK else Start()
