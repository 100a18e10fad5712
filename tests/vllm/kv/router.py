"""A router's index of one engine, built from its KV events alone.

It is as strict as the strictest of the real ones. Like llm-d's, it cannot file a block of full
attention whose parent it does not know, it drops every medium at `AllBlocksCleared`, and it has
one entry for a medium whatever the locality. No block may be stored twice in one.
"""

import threading
from collections import Counter

import msgspec
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from tests.vllm.engines import Model

CHAINED = ("full_attention", "mla_attention")
_ALIKE = ("block_size", "lora_id", "lora_name")
_ALIKE += ("kv_cache_spec_kind", "kv_cache_spec_sliding_window")


class Router:
    def __init__(self, block_sizes):
        self._block_sizes, self._lock = block_sizes, threading.Lock()
        # The locality of each group's block in each medium.
        self._index = {}
        # How the GPU's cache and the store have described each group's block.
        self.on_gpu, self.in_store = {}, {}
        self.counts, self.complaints = Counter(), []

    def hear(self, data):
        with self._lock:
            for event in msgspec.msgpack.decode(data, type=KVEventBatch).events:
                if isinstance(event, AllBlocksCleared):
                    self._index.clear()
                    continue
                self.counts[type(event).__name__, event.medium] += len(event.block_hashes)
                (self._store if isinstance(event, BlockStored) else self._remove)(event)

    def listed(self, medium):
        """Each group's block in that medium, with its locality."""
        with self._lock:
            return {key[1:]: locality for key, locality in self._index.items() if key[0] == medium}

    def check(self):
        assert not self.complaints
        with self._lock:
            for block in self.on_gpu.keys() & self.in_store.keys():
                assert self.in_store[block] == self.on_gpu[block]

    def _store(self, event):
        group, parent, size = event.group_idx, event.parent_block_hash, event.block_size
        is_gpu = event.medium == "GPU"
        knows_parent = any((one, group, parent) in self._index for one in ("GPU", "CPU", "STORAGE"))
        is_orphan = parent and not knows_parent and size >= self._block_sizes[group]
        if is_orphan and event.kv_cache_spec_kind in CHAINED and not is_gpu:
            return
        # vLLM leaves out the hashes of the blocks that it does not keep, but not their tokens.
        is_whole = len(event.token_ids) == size * len(event.block_hashes)
        if not (is_whole or is_gpu):
            self.complaints.append(("the tokens do not fill the blocks", event))
        for at, block in enumerate(event.block_hashes):
            if (event.medium, group, block) in self._index and not is_gpu:
                self.complaints.append(("stored twice", event))
            self._index[event.medium, group, block] = event.locality
            if is_whole:
                (self.on_gpu if is_gpu else self.in_store)[group, block, size] = {
                    "parent": parent,
                    "tokens": event.token_ids[at * size : (at + 1) * size],
                    "extra_keys": event.extra_keys[at],
                    "lookahead": event.lookahead_token_ids and event.lookahead_token_ids[at],
                    **{name: getattr(event, name) for name in _ALIKE},
                }
            parent = block

    def _remove(self, event):
        for block in event.block_hashes:
            locality = self._index.pop((event.medium, event.group_idx, block), event.locality)
            if locality != event.locality:
                self.complaints.append(("removed from another locality", event))


def followed(start, config, model=Model(), change=None, **keywords):  # noqa: B008
    """Starts an engine with KV events, and gives it with a router that hears them."""

    def with_events(vllm_config):
        vllm_config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        if change:
            change(vllm_config)

    engine = start(config, model, change=with_events, **keywords)
    router = Router([group["block_size"] for group in engine.core.get_kv_cache_group_metadata()])
    publisher = engine.scheduler.kv_event_publisher
    publisher.publish = lambda batch: router.hear(msgspec.msgpack.encode(batch))
    return engine, router


def promised(engine, router, request):
    """How many of a request's tokens the index says would load, and how many of them from the
    host's memory. The rules are those of vLLM's own cache."""
    manager = engine.scheduler.kv_cache_manager
    unit, coordinator = manager.block_pool.hash_block_size, manager.coordinator
    hashes = list(map(maybe_convert_block_hash, request.block_hashes))
    in_memory = router.listed("CPU").keys()
    listed = in_memory | router.listed("STORAGE").keys()
    groups = [
        (number, own)
        for number, own in enumerate(coordinator.single_type_managers)
        if manager.kv_cache_config.kv_cache_groups[number].prefix_cacheable
    ]

    def has(number, tokens, where=listed):
        return tokens // unit <= len(hashes) and (number, hashes[tokens // unit - 1]) in where

    def can_end_at(end):
        for number, own in groups:
            size, is_full = own.block_size, type(own).__name__ == "FullAttentionManager"
            first = own.get_num_skipped_tokens(end) // size
            for stop in range((first + 1) * size, end + size, size):
                if not (has(number, min(stop, end)) or (is_full and has(number, stop))):
                    return False
        return True

    step = unit if coordinator.enable_partial_hash_hits else engine.scheduler.block_size
    longest = (request.num_tokens - 1) // step * step
    # vLLM takes no hit that it would have to compute again whole, for a window that it rebuilds.
    ends = range(longest, engine.scheduler.prefix_replay_tokens, -step)
    end = next(filter(can_end_at, ends), 0)
    number, size = next(
        (number, own.block_size)
        for number, own in groups
        if type(own).__name__ == "FullAttentionManager"
    )
    stops = range(size, end + 1, size)
    return end, size * sum(has(number, stop, in_memory) for stop in stops)
