"""vLLM's KV events for what this instance stores and evicts, for cache-aware routers."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from xferkit import Connector
from xferkit.prefix.shards import record_suffixes
from xferkit.vllm.kv.commands import Values
from xferkit.vllm.kv.engine import KVEngine

MEDIUM = "STORAGE"
# A record that has been forgotten here is announced as removed, so no router keeps a stale entry.
_MAX_REMEMBERED = 1 << 18


class Events:
    def __init__(self, vllm_config: Any, engine: KVEngine) -> None:
        config = vllm_config.kv_events_config
        self.enabled = bool(config and config.enable_kv_cache_events)
        self._engine = engine
        self._announced: dict[str, tuple[int, tuple[Any, ...]]] = {}
        self._pending: list[Any] = []

    def stored(self, request: Any, saved: Sequence[Values]) -> None:
        if not self.enabled:
            return
        engine = self._engine
        for run, keys, _ in saved:
            size = engine.groups[run.group].block_size
            if run.tail or size != engine.manager.block_pool.hash_block_size:
                continue
            suffixes = record_suffixes(engine.topology, run.group, run.shards)
            for key, start in zip(keys, range(run.start, run.stop, run.width), strict=True):
                names = [Connector.record_name(key + suffix) for suffix in suffixes]
                new = not all(name in self._announced for name in names)
                if new and start + run.width <= len(request.block_hashes):
                    blocks = range(start, start + run.width)
                    hashes = tuple(self._announce(request, run.group, index) for index in blocks)
                    self._announced.update(dict.fromkeys(names, (run.group, hashes)))
        excess = len(self._announced) - _MAX_REMEMBERED
        self.evicted(list(itertools.islice(self._announced, max(excess, 0))))

    def evicted(self, names: Iterable[str]) -> None:
        gone = dict.fromkeys(self._announced.pop(name) for name in names if name in self._announced)
        for group, hashes in gone:
            self._pending.append(
                BlockRemoved(block_hashes=list(hashes), medium=MEDIUM, group_idx=group)
            )

    def take(self) -> list[Any]:
        events, self._pending = self._pending, []
        return events

    def _announce(self, request: Any, group: int, index: int) -> Any:
        size, lora = self._engine.groups[group].block_size, request.lora_request
        *parent, own = map(
            maybe_convert_block_hash, request.block_hashes[max(index - 1, 0) : index + 1]
        )
        self._pending.append(
            BlockStored(
                block_hashes=[own],
                parent_block_hash=parent[0] if parent else None,
                token_ids=list(request.all_token_ids[index * size : (index + 1) * size]),
                block_size=size,
                lora_id=lora.lora_int_id if lora else None,
                lora_name=lora.lora_name if lora else None,
                medium=MEDIUM,
                group_idx=group,
            )
        )
        return own
