"""Counters and latency histograms, for the connector as a whole and for each plugin."""

import bisect
import threading
from collections import defaultdict
from typing import Any

# Upper bounds in seconds. A histogram has one more count, for all that is slower.
BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0)

# What is exported to Prometheus, each as xferkit_NAME.
COUNTERS = {
    "hits": "Keys that were loaded and passed their check. For a plugin: records.",
    "misses": "Keys that were looked for and not delivered. For a plugin: absent records.",
    "hit_tokens": "Prompt tokens that vLLM was told not to compute, since a load would bring them.",
    "lost_tokens": "Tokens that were computed after all, because their load failed.",
    "missed_tokens": "Prompt tokens that neither vLLM's cache nor a load supplied, by reason.",
    "prefill_seconds_saved": "An estimate of the time that computing loaded tokens would take.",
    "evictions": "Records that this process removed from a full tier to make room.",
    "corrupt": "Records and pushes that failed their checksum.",
    "failures": "Reads, writes and pushes that ended in an error or ran out of time.",
    "outages": "Times that a tier failed as a whole, and was left alone for a while.",
    "writes": "Records that a tier was asked to store.",
    "failed_writes": "Records that a tier was asked to store, and did not.",
    "expiries": "Grants, tensors and prefills that nobody used in time.",
    "saves": "Keys that were stored.",
    "failed_saves": "Keys that no tier stored.",
    "pushes": "Pushes that their receivers confirmed.",
    "receipts": "Pushes that arrived and passed their check.",
    "cancelled_pushes": "Pushes and tickets that were cancelled.",
    "bad_messages": "Control messages that were garbage, replayed, stale or without the secret.",
    "retirements": "Pools that were replaced to get quarantined memory back.",
    "recomputes": "vLLM requests that were computed because their load failed.",
    "declined_loads": "vLLM requests that were computed because loading would have been slower.",
    "skipped_writes": "Records that a slower tier did not get, because it was slow, down or full.",
    "rejections": "vLLM requests that were failed for their transfer parameters.",
    "bytes_loaded": "Bytes of hits.",
    "bytes_saved": "Bytes stored.",
    "bytes_pushed": "Bytes that travelled for confirmed pushes, after packing.",
    "bytes_received": "Bytes that travelled for receipts, after packing.",
}
GAUGES = {
    "pool_bytes": "The size of the pools.",
    "pool_used_bytes": "Pool memory in use, quarantine included.",
    "quarantined_bytes": "Pool memory that a late write may still touch.",
    "used_bytes": "How much a tier holds, for all who share it.",
    "capacity_bytes": "How much a tier may hold.",
    "queued_writes": "Records that wait to be written from `memory` to a slower tier.",
    "overdue_calls": "Calls to a tier that have outlasted tier_timeout, and are still running.",
    "up": "0 while a tier is left alone after a failure.",
}
HISTOGRAMS = {
    "load_seconds": "From a load's call to its end.",
    "save_seconds": "From a save's call to its end.",
    "lookup_seconds": "One lookup in a tier.",
    "read_seconds": "One batch of reads in a storage plugin.",
    "write_seconds": "One batch of writes in a storage plugin.",
    "push_seconds": "From a push's call to its confirmation.",
    "receive_seconds": "From a receive's call to its end.",
}


class Metrics:
    """With no `plugin`, a figure is the connector's own. It is not a sum over plugins: a key that
    misses in one tier and hits in the next is one hit."""

    # For an adapter that exports `stats()`.
    BUCKETS, COUNTERS, GAUGES, HISTOGRAMS = BUCKETS, COUNTERS, GAUGES, HISTOGRAMS

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the tables.
        self._tables: dict[str | None, dict[str, Any]] = defaultdict(dict)

    def count(self, plugin: str | None = None, /, **amounts: float) -> None:
        """Adds to counters. Adding 0 makes one appear."""
        with self._lock:
            table = self._tables[plugin]
            for name, amount in amounts.items():
                table[name] = table.get(name, 0) + amount

    def observe(self, name: str, seconds: float, plugin: str | None = None) -> None:
        with self._lock:
            table = self._tables[plugin]
            if name not in table:
                table[name] = {"counts": [0] * (len(BUCKETS) + 1), "sum": 0.0}
            table[name]["counts"][bisect.bisect_left(BUCKETS, seconds)] += 1
            table[name]["sum"] += seconds

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            tables = {
                plugin: {name: _copy(figure) for name, figure in table.items()}
                for plugin, table in self._tables.items()
            }
        return {**tables.pop(None, {}), "plugins": tables}


def _copy(figure: Any) -> Any:
    return figure | {"counts": figure["counts"][:]} if isinstance(figure, dict) else figure
