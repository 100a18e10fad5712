"""How many tokens fit in a tier."""

from collections.abc import Sequence

from xferkit.prefix import spans
from xferkit.prefix.groups import GroupKind
from xferkit.vllm.kv.engine import KVEngine

# As in docs/formats.md: each part of a value has a header, and a record fills whole pages.
_PAGE_BYTES, _PART_BYTES = 4096, 4 << 20
# The figure is for prompts of this length, or of the model's longest if that is less.
PROMPT_TOKENS = 8192


def bytes_a_token(
    engine: KVEngine, ranks: Sequence[int], prompt_tokens: int, step_tokens: int
) -> float:
    """What these ranks store for each token of such a prompt, before packing, if each step of its
    prefill has `step_tokens`."""
    topology, total = engine.topology, 0
    tokens = max(prompt_tokens - prompt_tokens % engine.hit_tokens, engine.hit_tokens)
    for group in engine.stored_groups:
        runs = _stored_runs(engine, group, tokens, step_tokens)
        # Ranks with the same layers and heads store the same records.
        sizes = {
            (rank // topology.tp, topology.heads_of(rank, group)): engine.rank_bytes[rank][group]
            for rank in ranks
            if topology.layers(rank, group)
        }
        total += sum(run.values * _stored(run.width * n) for run in runs for n in sizes.values())
    return total / tokens


def _stored_runs(engine: KVEngine, number: int, tokens: int, step_tokens: int) -> list[spans.Run]:
    """The blocks that `Saves` stores of a prompt."""
    group = engine.groups[number]
    blocks = spans.Run(number, 1, 1, 0, tokens // group.block_size)
    if group.kind is GroupKind.FULL:
        return spans.lay_out(blocks, group, blocks.stop) if engine.uses_spans[number] else [blocks]
    interval = engine.manager.coordinator.retention_interval
    if interval is None:  # All is retained, but a state exists only where a step has ended.
        steps = step_tokens // engine.hit_tokens if group.kind is GroupKind.STATE else 1
        interval = max(steps, 1) * engine.hit_tokens
    interval = interval or tokens
    ends = [*range(interval, tokens, interval), tokens]
    needed = set[int]().union(*(engine.needed(number, 0, end) for end in ends))
    return spans.consecutive(number, 1, sorted(needed))


def _stored(nbytes: int) -> int:
    pages, headers = -(-nbytes // _PAGE_BYTES), -(-nbytes // _PART_BYTES)
    return (pages + headers) * _PAGE_BYTES
