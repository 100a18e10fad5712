"""Carries `Connector.stats()` to vLLM's log line and its Prometheus endpoint.

What travels is flat: `{"KIND|NAME|PLUGIN|DETAIL": number}`, where counters and histograms are
changes since the last time, and gauges are levels with their process as the detail. Missed tokens
have their reason as the detail.
"""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from xferkit import Config, Metrics

# vLLM shows what is below a warning only for loggers under its own.
log = logging.getLogger("vllm.xferkit")

# The `plugin` label of the connector's own figures.
WHOLE = "all"
_INTERVAL = 1.0
# A scheduler counts these as `missed_tokens_REASON`, and they are exported with a `reason` label.
_MISSED = "missed_tokens"
_EDGES = (0, *Metrics.BUCKETS, float("inf"))
# The facts that say where a tier is. A plugin's others might hold anything.
_PLACES = ("path", "server", "endpoint", "master")


def log_tiers(cache: str, config: Config, stats: Mapping[str, Any]) -> None:
    """The line that an instance logs at its start."""
    settings, described = config.settings, []
    for tier in filter(None, map(settings.tier, settings.tiers)):
        own = stats["plugins"][tier.name]
        facts = [str(own[place]) for place in _PLACES if place in own]
        if isinstance(capacity := own.get("capacity_bytes"), int):
            facts.append(f"{capacity / 2**30:.2f} GiB")
        if "io" in own:
            facts.append(f"{own['io']} I/O")
        if tier.read_only:
            facts.append("read-only")
        if not own["up"]:
            facts.append("down")
        described.append(f"{tier.name} ({', '.join(facts)})" if facts else tier.name)
    log.info("xferkit stores %s in: %s", cache, "; ".join(described))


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
        self._last: dict[str, float] = {}
        self._due = 0.0

    def mark(self) -> None:
        self._due = 0.0

    def take(self) -> dict[str, float]:
        if time.monotonic() < self._due:
            return {}
        self._due = time.monotonic() + _INTERVAL
        now: dict[str, float] = {}
        for stats in filter(None, (source() for source in self._sources)):
            for plugin, table in [(WHOLE, stats), *stats["plugins"].items()]:
                for key, value in self._flatten(plugin, table):
                    now[key] = now.get(key, 0) + value
        last, self._last = self._last, now
        # A count that a plugin keeps starts again when its helper process does.
        return {
            key: value if key.startswith("gauge") else max(value - last.get(key, 0), 0)
            for key, value in now.items()
            if value != last.get(key)
        }

    def _flatten(self, plugin: str, table: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
        for name, value in table.items():
            if isinstance(value, str):  # A plugin's own fact, whatever its name.
                continue
            if (reason := name.removeprefix(f"{_MISSED}_")) != name and plugin == WHOLE:
                yield f"counter|{_MISSED}|{plugin}|{reason}", value
            elif name in Metrics.COUNTERS and name != _MISSED:
                yield f"counter|{name}|{plugin}|", value
            elif name in Metrics.GAUGES:
                yield f"gauge|{name}|{plugin}|{self._process}", value
            elif name in Metrics.HISTOGRAMS:
                yield f"histogram|{name}|{plugin}|sum", value["sum"]
                for bucket, count in enumerate(value["counts"]):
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
            # The buckets are exact. A histogram takes only single values, so each gets the mean,
            # moved into its bucket.
            mean = data.get(f"histogram|{name}|{plugin}|sum", 0) / max(buckets.total(), 1)
            series = self._series(name, engine_idx, plugin)
            for bucket in buckets.elements():
                series.observe(min(max(mean, _EDGES[bucket] * 1.001), _EDGES[bucket + 1]))

    def _series(self, name: str, engine: int, *labels: str) -> Any:
        return self._metrics[name].labels(*self._engines[engine], self.cache, *labels)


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
