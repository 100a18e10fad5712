"""Carries `Connector.stats()` to vLLM's log line and its Prometheus endpoint.

What travels is flat: `{"KIND|NAME|PLUGIN|DETAIL": number}`, where counters and histograms are
changes since the last time, and gauges are levels with their process as the detail. Missed tokens
have their reason as the detail.
"""

import contextlib
import enum
import functools
import itertools
import math
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from xferkit import Config, Metrics, XferkitError

# The `plugin` label of the connector's own figures.
WHOLE = "all"
_INTERVAL = 1.0
# A scheduler counts these as `missed_tokens_REASON`, and they are exported with a `reason` label.
_MISSED = "missed_tokens"
# The figures that a tier has, and those of a transport. The connector has all but a tier's own.
_ONLY_OF_TIERS = (
    *("evictions", "outages", "writes", "failed_writes"),
    *("lookup_seconds", "read_seconds", "write_seconds"),
)
_OF_TIERS = (
    *_ONLY_OF_TIERS,
    *("hits", "misses", "corrupt", "failures", "bytes_loaded", "bytes_saved"),
    *("hit_tokens", "prefill_seconds_saved"),
)
_OF_TRANSPORTS = (
    *("pushes", "receipts", "cancelled_pushes", "bytes_pushed", "bytes_received", "hit_tokens"),
    *("corrupt", "failures", "expiries", "bad_messages", "retirements"),
    *("push_seconds", "receive_seconds"),
)


class Reason(enum.StrEnum):
    """Why a token was missed. These are exported from the start."""

    NEVER_SEEN = "never_seen"
    EVICTED = "evicted"
    TIER_DOWN = "tier_down"
    DAMAGED = "damaged"
    DECLINED = "declined"
    OPTED_OUT = "opted_out"
    UNALIGNED = "unaligned"
    NO_HANDOFF = "no_handoff"


class TokenCounts:
    """What loads spare an engine. Each dict gives tokens by the plugin that they come from."""

    def __init__(self, metrics: Metrics, tiers: Sequence[str]) -> None:
        self._metrics = metrics
        metrics.count(lost_tokens=0)
        for plugin in (None, *tiers):
            metrics.count(plugin, hit_tokens=0, prefill_seconds_saved=0)

    def promised(self, request: Any, tokens: int, by_plugin: Mapping[str, int]) -> None:
        """A load starts. This is when vLLM counts its external hits, but not after a preemption."""
        if not request.num_preemptions:
            self._metrics.count(hit_tokens=tokens)
            for plugin, own in by_plugin.items():
                self._metrics.count(plugin, hit_tokens=own)

    def loaded(self, by_tier: Mapping[str, int], seconds_a_token: float) -> None:
        for tier, tokens in by_tier.items():
            for plugin in (None, tier):
                self._metrics.count(plugin, prefill_seconds_saved=tokens * seconds_a_token)


class Deltas:
    """Reads one process's stats, at most once a second unless something has happened."""

    def __init__(self, process: str, *sources: Callable[[], Mapping[str, Any] | None]) -> None:
        """A source gives None while it has no connector."""
        self._process = process
        self._sources = sources
        # What each source last gave, by plugin and name.
        self._last: list[dict[tuple[str, str], Any]] = [{} for _ in sources]
        self._due = 0.0

    def mark(self) -> None:
        self._due = 0.0

    def take(self) -> dict[str, float]:
        if time.monotonic() < self._due:
            return {}
        self._due = time.monotonic() + _INTERVAL
        changes: dict[str, float] = {}
        for source, last in zip(self._sources, self._last, strict=True):
            if not (stats := source()):
                last.clear()
                continue
            for plugin, table in [(WHOLE, stats), *stats["plugins"].items()]:
                for name, value in table.items():
                    if isinstance(value, str) or value == (before := last.get((plugin, name))):
                        continue  # A text is a plugin's own fact, whatever its name.
                    last[plugin, name] = value
                    for key, change in self._changes(plugin, name, value, before):
                        changes[key] = changes.get(key, 0) + change
        return changes

    def _changes(
        self, plugin: str, name: str, value: Any, before: Any
    ) -> Iterator[tuple[str, float]]:
        """A count that has fallen has started again from 0, as a plugin's does with its helper."""
        reason = ""
        if name.startswith(_MISSED):
            name, reason = _MISSED, name.removeprefix(f"{_MISSED}_")
            if plugin != WHOLE or reason == _MISSED:
                return
        if name in Metrics.COUNTERS:
            goes_on = before is not None and value >= before
            yield f"counter|{name}|{plugin}|{reason}", value - before if goes_on else value
        elif name in Metrics.GAUGES:
            yield f"gauge|{name}|{plugin}|{self._process}", value
        elif name in Metrics.HISTOGRAMS:
            counts, total = value["counts"], value["sum"]
            if before and all(map(operator.ge, counts, before["counts"])):
                counts = list(map(operator.sub, counts, before["counts"]))
                total -= before["sum"]
            yield f"histogram|{name}|{plugin}|sum", total
            for bucket, count in enumerate(counts):
                if count:
                    yield f"histogram|{name}|{plugin}|{bucket}", count


class Stats:
    """The methods that vLLM wants of KV stats and of encoder stats alike."""

    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Any) -> Self:
        merged = dict(self.data)
        for key, value in other.data.items():
            merged[key] = value if key.startswith("gauge") else merged.get(key, 0) + value
        self.data = merged
        return self

    def reduce(self) -> dict[str, int | float]:
        """The connector's own counters, for vLLM's log line."""
        counts = {}
        for key, value in self.data.items():
            kind, name, plugin, reason = key.split("|")
            if kind == "counter" and plugin == WHOLE and value:
                counts[f"{name}_{reason}" if reason else name] = round(value, 3)
        return counts


class Exporter:
    """Metrics named `xferkit_*`, labelled by `cache` and `plugin`. Mix it with vLLM's class."""

    cache: str

    def __init__(
        self,
        vllm_config: Any,
        metric_types: Mapping[type, type],
        labelnames: list[str],
        per_engine_labelvalues: Mapping[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)  # type: ignore[call-arg]
        self._engines = per_engine_labelvalues
        self._metrics = _declare(tuple(metric_types.items()), (*labelnames, "cache", "plugin"))
        # Prometheus sees no increase in a series that first appears with a count in it.
        for plugin, names in _expected(self._extra_config(vllm_config)):
            for engine, name in itertools.product(self._engines, names):
                if name != _MISSED:
                    self._series(name, engine, plugin)
                elif self.cache == "kv":
                    for reason in Reason:
                        self._series(name, engine, plugin, reason.value)

    def observe(self, data: Mapping[str, float], engine_idx: int = 0) -> None:
        counts: dict[tuple[str, str], Counter[int]] = {}
        for key, value in data.items():
            kind, name, plugin, detail = key.split("|")
            if kind == "counter":
                self._series(name, engine_idx, plugin, *filter(None, [detail])).inc(value)
            elif kind == "gauge":
                self._series(name, engine_idx, plugin, detail).set(value)
            elif detail != "sum":
                counts.setdefault((name, plugin), Counter())[int(detail)] = int(value)
        for (name, plugin), buckets in counts.items():
            series = self._series(name, engine_idx, plugin)
            for seconds in _times(buckets, data.get(f"histogram|{name}|{plugin}|sum", 0)):
                series.observe(seconds)

    def _extra_config(self, vllm_config: Any) -> Mapping[str, Any] | None:
        raise NotImplementedError

    def _series(self, name: str, engine: int, *labels: str) -> Any:
        return self._metrics[name].labels(*self._engines[engine], self.cache, *labels)


def _expected(extra_config: Mapping[str, Any] | None) -> Iterator[tuple[str, Iterable[str]]]:
    """The counters and histograms that an instance with this config will report, by plugin."""
    yield WHOLE, [n for n in Metrics.COUNTERS | Metrics.HISTOGRAMS if n not in _ONLY_OF_TIERS]
    # The engine explains a bad config. A server apart from its engines may lack the config's file.
    with contextlib.suppress(XferkitError):
        settings = Config(**(extra_config or {})).settings
        yield from ((tier, _OF_TIERS) for tier in settings.tiers)
        if settings.transport:
            yield settings.transport, _OF_TRANSPORTS


def _times(buckets: Counter[int], total: float) -> Iterator[float]:
    """Times that fall in these buckets and add up to `total`, since a histogram takes only single
    values. Each lies equally far between the bounds of its bucket."""
    lows = [0.0, *(math.nextafter(bound, math.inf) for bound in Metrics.BUCKETS)]
    highs = [*Metrics.BUCKETS, max(total, lows[-1])]
    least, most = (sum(ends[n] * buckets[n] for n in buckets) for ends in (lows, highs))
    share = max((total - least) / (most - least), 0) if most > least else 0
    for bucket in buckets.elements():
        yield min(lows[bucket] + share * (highs[bucket] - lows[bucket]), highs[bucket])


@functools.cache
def _declare(types: tuple[tuple[type, type], ...], labels: tuple[str, ...]) -> dict[str, Any]:
    """Once a process: both connectors, and two of one under `MultiConnector`, share the names."""
    make = dict(types)
    counter, gauge = make[prometheus_client.Counter], make[prometheus_client.Gauge]
    histogram = make[prometheus_client.Histogram]
    metrics = {}
    for name, text in Metrics.COUNTERS.items():
        own = (*labels, "reason") if name == _MISSED else labels
        metrics[name] = counter(name=f"xferkit_{name}", documentation=text, labelnames=own)
    for name, text in Metrics.GAUGES.items():
        metrics[name] = gauge(
            name=f"xferkit_{name}",
            documentation=text,
            labelnames=(*labels, "process"),
            multiprocess_mode="mostrecent",
        )
    for name, text in Metrics.HISTOGRAMS.items():
        metrics[name] = histogram(
            name=f"xferkit_{name}", documentation=text, labelnames=labels, buckets=Metrics.BUCKETS
        )
    return metrics


class KVStats(Stats, KVConnectorStats):
    pass


class KVPrometheus(Exporter, KVConnectorPromMetrics):
    cache = "kv"

    def _extra_config(self, vllm_config: Any) -> Any:
        return vllm_config.kv_transfer_config.kv_connector_extra_config
