"""Counters and latency histograms, for the connector as a whole and for each plugin."""

import bisect
import copy
import threading
from collections import defaultdict
from typing import Any

# Upper bounds in seconds. A histogram has one more count, for all that is slower.
BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0)


class Metrics:
    """With no `plugin`, a figure is the connector's own. It is not a sum over plugins: a key that
    misses in one tier and hits in the next is one hit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the tables.
        self._tables: dict[str | None, dict[str, Any]] = defaultdict(dict)

    def count(self, plugin: str | None = None, /, **amounts: int) -> None:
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
            tables = copy.deepcopy(dict(self._tables))
        return {**tables.pop(None, {}), "plugins": tables}
