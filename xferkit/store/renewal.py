"""Opens a connector's tiers anew when one of them was removed under it.

A removed tier fails every call, since no purge could reach it. But its memory is lent to the GPU
and mapped by the helpers, so `Reopening` cannot swap it alone. A whole new `Tiers` takes the new
jobs, and the old one is closed when its own have ended.

The new tier may not fit until every process has let the old one go. So here each tier is optional,
and when the first one opens late, all are opened once more to make it the hub.
"""

import gc
import logging
import math
import os
import threading
from collections.abc import Callable

from xferkit.config.relative import join, relative_paths
from xferkit.registry import Registry
from xferkit.runtime.threads import Threads

log = logging.getLogger("xferkit")

_LOOK_EVERY, _AFTER_FAILURE = 0.25, 10.0
# The old mapping lasts as long as any slot refers to it, and another thread may still hold one at
# first. So garbage is collected this many looks after a renewal.
_COLLECT_AFTER = (0, 4, 32, 256)


class Renewal:
    """It has a thread of its own, on which it calls `is_due` and `renew`."""

    def __init__(
        self, registry: Registry, is_due: Callable[[], bool], renew: Callable[[Registry], None]
    ) -> None:
        self._is_due, self._renew = is_due, renew
        self._config = registry.values | {
            "storage": [_as_optional(registry, name) for name in registry.settings.tiers]
        }
        self._closed = threading.Event()
        self._thread = Threads.spawn("renewal", self._run)

    def close(self) -> None:
        self._closed.set()
        self._thread.close(timeout=1)

    def _run(self) -> None:
        looks = math.inf
        while not self._closed.wait(_LOOK_EVERY):
            looks += 1
            try:
                if self._is_due():
                    self._renew(Registry(self._config))
                    looks = 0
                if looks in _COLLECT_AFTER:
                    gc.collect()
            except Exception as error:
                log.warning("cannot open the tiers anew: %s", error)
                self._closed.wait(_AFTER_FAILURE)


def _as_optional(registry: Registry, name: str) -> dict[str, object]:
    """Its paths stay where they are, wherever the process has moved by then."""
    (item,) = registry.tier_config(name)["storage"]
    paths = relative_paths(registry.options(name))
    fixed = {key: str(join(os.getcwd(), path)) for key, path in paths.items()}
    return {**item, "optional": True, "options": item["options"] | fixed}
