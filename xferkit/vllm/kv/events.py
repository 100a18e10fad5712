"""vLLM's KV events for what this instance stores and evicts, for cache-aware routers."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from xferkit.store import record
from xferkit.vllm.kv.commands import Row
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.shards import record_suffixes

MEDIUM = "STORAGE"
# A record that has been forgotten here is announced as removed, so no router keeps a stale entry.
_MAX_REMEMBERED = 1 << 18


class Events:
    def __init__(self, vllm_config: Any, engine: Engine) -> None:
        config = vllm_config.kv_events_config
        self._enabled = bool(config and config.enable_kv_cache_events)
        self._engine = engine
        self._announced: dict[str, tuple[int, Any]] = {}
        self._pending: list[Any] = []

    def stored(self, requests: Iterable[Any], rows: Sequence[Row]) -> None:
        if not self._enabled:
            return
        engine = self._engine
        hash_size = engine.manager.block_pool.hash_block_size
        for request, row in zip(requests, rows, strict=True):
            size = engine.groups[row.group].block_size
            index = row.first_token // size
            if size != hash_size or index >= len(request.block_hashes):
                continue
            hashes = request.block_hashes[max(index - 1, 0) : index + 1]
            *parent, own = map(maybe_convert_block_hash, hashes)
            lora = request.lora_request
            self._pending.append(
                BlockStored(
                    block_hashes=[own],
                    parent_block_hash=parent[0] if parent else None,
                    token_ids=list(request.all_token_ids[row.first_token : row.first_token + size]),
                    block_size=size,
                    lora_id=lora.lora_int_id if lora else None,
                    lora_name=lora.lora_name if lora else None,
                    medium=MEDIUM,
                    group_idx=row.group,
                )
            )
            for suffix in record_suffixes(engine.topology, row.group, row.shards):
                self._announced[record.name_of(record.encode_key(row.key + suffix))] = (
                    row.group,
                    own,
                )
        while len(self._announced) > _MAX_REMEMBERED:
            self.evicted([next(iter(self._announced))])

    def evicted(self, names: Iterable[str]) -> None:
        gone = dict.fromkeys(self._announced.pop(name) for name in names if name in self._announced)
        for group, own in gone:
            self._pending.append(BlockRemoved(block_hashes=[own], medium=MEDIUM, group_idx=group))

    def take(self) -> list[Any]:
        events, self._pending = self._pending, []
        return events
