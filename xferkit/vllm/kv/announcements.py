"""Stored values in the words of vLLM's KV events. A block is described as the GPU's cache does."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

from xferkit.prefix.catalog import Changes, Entry, Place, ValueName
from xferkit.prefix.groups import GroupKind
from xferkit.prefix.spans import Run
from xferkit.vllm.identity import Adapter
from xferkit.vllm.kv.engine import KVEngine


class _Common(msgspec.Struct, gc=False, frozen=True):
    """What all blocks of one event have in common, by the names of `BlockStored`."""

    block_size: int
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None
    lora_id: int | None
    lora_name: str | None
    session_id: str | None


class _Description(msgspec.Struct, gc=False):
    common: _Common
    hash: bytes
    parent_hash: bytes | None
    # Its own tokens and then those of the lookahead, as an array's bytes.
    tokens: bytes
    extra_keys: tuple[Any, ...] | None


class Announcements:
    """It changes nothing, so any thread may use it."""

    def __init__(self, engine: KVEngine) -> None:
        self._groups, self._lookahead = engine.groups, engine.lookahead
        self._hash_tokens = engine.manager.block_pool.hash_block_size
        self._kinds = [
            (
                get_kv_cache_kind(group.manager_config, group.kv_cache_specs.values()).value,
                getattr(group.manager_config.params, "sliding_window", None),
            )
            for group in engine.manager.kv_cache_config.kv_cache_groups
        ]

    def entries(
        self, request: Any, adapter: Adapter | None, run: Run, names: dict[int, ValueName]
    ) -> Iterable[Entry]:
        """For those of a run's values whose numbers are in `names`.

        A span loads only whole, so it is one large block. Of a tail, vLLM names only the last
        tokens that have a hash of their own."""
        group, lora, unit = self._groups[run.group], request.lora_request, self._hash_tokens
        size = unit if run.tail else run.width * group.block_size
        first = run.tail - unit if run.tail else run.start * group.block_size
        lora_id, lora_name = (lora.adapter_id, lora.name) if lora else (None, None)
        kind, window = self._kinds[run.group]
        common = _Common(size, run.group, kind, window, lora_id, lora_name, request.session_id)
        own_adapter = (adapter.name, adapter.content) if adapter else None
        # Only whole blocks of full attention form a chain from the prompt's start.
        is_chained = group.kind is GroupKind.FULL and not run.tail
        hashes, suffix = request.block_hashes, run.group.to_bytes(4, "little")
        for number, name in names.items():
            start = first + number * size
            stop = start + size + self._lookahead
            own = hashes[(start + size) // unit - 1]
            parent = hashes[start // unit - 1] if start else None
            tokens = array("i", request.all_token_ids[start:stop]).tobytes()
            extra_keys, _ = generate_block_hash_extra_keys(request, start, stop, 0)
            description = _Description(common, own, parent, tokens, extra_keys)
            needed = parent + suffix if parent and is_chained else None
            yield Entry(name, own + suffix, needed, start, own_adapter, description)

    def events(self, changes: Changes) -> list[Any]:
        return [*_removed(changes.left), *self._stored(changes.stored), *_removed(changes.removed)]

    def _stored(self, stored: Sequence[tuple[Entry, Place]]) -> list[BlockStored]:
        """One event for each chain of blocks."""
        chains: list[tuple[Place, list[_Description]]] = []
        by_end: dict[tuple[Place, _Common, bytes | None], list[_Description]] = {}
        for entry, place in stored:
            own: _Description = entry.description
            if (chain := by_end.pop((place, own.common, own.parent_hash), None)) is None:
                chains.append((place, chain := []))
            chain.append(own)
            by_end[place, own.common, own.hash] = chain
        return [self._event_of(*chain) for chain in chains]

    def _event_of(self, place: Place, chain: Sequence[_Description]) -> BlockStored:
        first, size = chain[0], chain[0].common.block_size
        tokens, lookaheads = list[int](), []
        for block in chain:
            own = array("i", block.tokens).tolist()
            tokens += own[:size]
            lookaheads.append(own[size:])
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(block.hash) for block in chain],
            parent_block_hash=first.parent_hash and maybe_convert_block_hash(first.parent_hash),
            token_ids=tokens,
            lookahead_token_ids=lookaheads if self._lookahead else None,
            extra_keys=to_event_extra_keys([block.extra_keys for block in chain]),
            **msgspec.structs.asdict(first.common),
            **place._asdict(),
        )


def _removed(removed: Sequence[tuple[Entry, Place]]) -> list[BlockRemoved]:
    hashes: dict[tuple[int, Place], list[Any]] = {}
    for entry, place in reversed(removed):  # Children go before their parents.
        own: _Description = entry.description
        alike = hashes.setdefault((own.common.group_idx, place), [])
        alike.append(maybe_convert_block_hash(own.hash))
    return [
        BlockRemoved(block_hashes=alike, group_idx=group, **place._asdict())
        for (group, place), alike in hashes.items()
    ]
