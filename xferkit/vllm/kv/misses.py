"""Says why each token of a prompt was computed: in the metrics, and to a request that asks.

A hit is a prefix, so the tokens that were missed lie between its end and the prompt's. That stretch
is cut where the hit would have ended without each obstacle in turn: if its load had not failed, if
no tier had been declined, if nothing had been evicted, and so on.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from xferkit import Fault, Metrics
from xferkit.prefix import history, spans
from xferkit.prefix.keys import Prefixes
from xferkit.prefix.search import Hit
from xferkit.vllm.kv.commands import Values
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.metrics import Reason

# A reason, which holds for the missed tokens before this one that have no other.
Stretch = tuple[Reason, int]

# `MultiConnector` stops the engine if two of its connectors answer under the same name.
_explained: weakref.WeakSet[Any] = weakref.WeakSet()


class Misses:
    def __init__(self, engine: KVEngine, metrics: Metrics, transport: str | None) -> None:
        self._engine, self._metrics, self._transport = engine, metrics, transport
        self._history = history.History(engine)
        self._count(dict.fromkeys(Reason, 0))
        # The hits whose loads start in the step that is being planned, and in the one before.
        self._loading: list[tuple[Hit, Prefixes, str]] = []
        self._unnoted: list[tuple[Hit, Prefixes, str]] = []

    def step(self) -> None:
        """What is loaded enters the history a step later, so that no load waits for that."""
        for hit, prefixes, label in self._unnoted:
            for run in hit.runs:
                keys = spans.keys_of(run, self._engine.groups[run.group], prefixes, label)
                self._history.note(run.group, keys, history.STORED)
        self._unnoted, self._loading = self._loading, []

    def saved(self, saved: Iterable[Values], succeeded: bool) -> None:
        outcome = history.STORED if succeeded else history.REFUSED
        for values in saved:
            self._history.note(values.run.group, values.keys, outcome)

    def admitted(self, state: RequestState, external: int) -> None:
        """Call it when vLLM counts a request's hits, which it does again after a failed load."""
        request = state.request
        if request.num_preemptions or not (known := request.prefill_stats):
            return
        missed: Counter[str] = Counter()
        position = known.num_cached_tokens
        for reason, end in self._stretches(state, position):
            if end > position:
                missed[reason.value] += end - position
                position = end
        self._count(missed)
        if external and state.prefixes:
            self._loading.append((state.hit, state.prefixes, self._engine.key_label))
        if state.wishes.explain:
            state.account = {
                "prompt_tokens": known.num_prompt_tokens,
                "gpu_cache": known.num_local_cached_tokens,
                "loaded": self._loaded(state, external, known.num_external_cached_tokens),
                "missed": dict(missed),
                "tiers": state.lookup_faults | state.load_faults,
            }

    def explanation(self, state: RequestState) -> dict[str, Any]:
        """What to add to the `kv_transfer_params` of a request's response."""
        if not state.account or state.request in _explained:
            return {}
        _explained.add(state.request)
        return {"xferkit": state.account}

    def _count(self, missed: dict[Any, int]) -> None:
        self._metrics.count(**{f"missed_tokens_{why}": tokens for why, tokens in missed.items()})

    def _loaded(self, state: RequestState, own: int, by_any_connector: int) -> dict[str, int]:
        if not own:
            return {"another connector": by_any_connector} if by_any_connector else {}
        if state.from_prefill and self._transport:
            return {self._transport: own}
        return state.found.tokens_by_tier(state.local, state.local + own)

    def _stretches(self, state: RequestState, cached: int) -> Iterator[Stretch]:
        engine, request, end = self._engine, state.request, state.prompt_tokens
        params = request.kv_transfer_params or {}
        if request.skip_reading_external_kv or not state.prefixes:
            yield Reason.OPTED_OUT, end
        elif self._transport and params.get("do_remote_prefill"):
            yield Reason.NO_HANDOFF, state.handed_tokens
            yield Reason.UNALIGNED, end
        else:
            longest = engine.hit_within(end - engine.always_computed)
            allowed = min(engine.hit_within(state.local + state.wishes.max_loaded), longest)
            reached = cached
            for reason, stop in self._obstacles(state, cached, allowed):
                reached = max(reached, min(stop, allowed))
                yield reason, reached
            if allowed < longest:
                yield Reason.NEVER_SEEN, allowed
                yield Reason.OPTED_OUT, end
            else:
                yield Reason.UNALIGNED if reached >= longest else Reason.NEVER_SEEN, end

    def _obstacles(self, state: RequestState, cached: int, allowed: int) -> Iterator[Stretch]:
        """What kept a hit from reaching further, up to where the prompt is new."""
        assert state.prefixes
        # Without a failure, vLLM has left part of the hit that it was offered.
        yield _why_it_failed(state) if state.load_failed else Reason.UNALIGNED, state.found.tokens
        yield Reason.DECLINED, state.stored_tokens
        if state.lookup_failed:
            yield Reason.TIER_DOWN, allowed
            return
        start = self._engine.hit_within(max(cached, state.stored_tokens))
        if start >= allowed or not self._engine.tiers:
            return
        known = self._history.search(state.prefixes, self._engine.key_label, range(start, allowed))
        by_outcome = known.tokens_by_tier(start)
        yield Reason.EVICTED, start + by_outcome.get(history.STORED, 0)
        yield Reason.TIER_DOWN, known.tokens
        if self._engine.sparse_groups:
            # Full attention is stored that far, but no window or state was ever kept there.
            yield Reason.UNALIGNED, state.found.shared


def _why_it_failed(state: RequestState) -> Reason:
    """With no fault in any tier, a record has gone between the lookup and the load."""
    faults = state.load_faults.values()
    if Fault.DAMAGED in faults:
        return Reason.DAMAGED
    return Reason.TIER_DOWN if faults else Reason.EVICTED
