"""The proxy's own Prometheus series. docs/proxy.md lists them."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from xferkit.tools.proxy.fleet import ServingInstance

_PREFIX = "xferkit_proxy"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
# Prometheus gives `instance` to every series itself.
_SERVER = ("role", "server")


class ProxyMetrics:
    def __init__(self, instances: Iterable[ServingInstance]) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace=_PREFIX, registry=registry)
        gauge = partial(Gauge, labelnames=_SERVER, namespace=_PREFIX, registry=registry)
        histogram = partial(Histogram, buckets=_SECONDS, namespace=_PREFIX, registry=registry)
        self.requests = counter("requests", "Clients' requests that ended", ["route", "status"])
        self.prompts = counter("prompts", "Generating requests, by how they were served", ["way"])
        self.sent = counter("sent", "Requests sent to a server", _SERVER)
        self.failures = counter("failures", "Requests that a server did not answer", _SERVER)
        self.prefill_seconds = histogram("prefill_seconds", "A prefill, to its answer")
        self.first_bytes_seconds = histogram("first_bytes_seconds", "A stream, to its first bytes")
        up, in_flight = gauge("up", "Whether a server is well"), gauge("in_flight", "Its requests")
        for one in instances:
            up.labels(one.role, one.name).set_function(lambda one=one: one.up)  # type: ignore[misc]
            in_flight.labels(one.role, one.name).set_function(lambda one=one: one.requests)  # type: ignore[misc]
            self.sent.labels(one.role, one.name)
            self.failures.labels(one.role, one.name)
