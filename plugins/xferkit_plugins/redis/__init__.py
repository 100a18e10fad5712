"""Keeps each record under a key of Redis or Valkey, on one server or in a cluster."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import xferkit
from xferkit_plugins.redis.options import DEFAULT_PREFIX, Options

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(xferkit.Expiring, xferkit.Listing, xferkit.Reporting, xferkit.Touching),
    helper=True,
)


def check() -> None:
    if not importlib.util.find_spec("redis"):
        raise xferkit.Unavailable(
            "it needs redis-py",
            'Install xferkit with its extra "redis", or run `pip install redis hiredis`.',
        )


@contextlib.contextmanager
def scratch(options: Mapping[str, Any], label: str) -> Iterator[dict[str, str]]:
    """Keys inside the configured prefix, so that the same access rules apply."""
    changes = {"prefix": f"{options.get('prefix', DEFAULT_PREFIX)}{label}:"}
    try:
        yield changes
    finally:
        with contextlib.suppress(xferkit.XferkitError, ConnectionError):
            storage = xferkit.open_plugin("storage", "redis", {**options, **changes})
            with contextlib.closing(storage):
                storage.drop_unfinished()


@xferkit.hookimpl
def xferkit_storage(options: Options, read_only: bool) -> xferkit.Storage:
    # Only the process that opens the tier, which is usually a helper, imports the client.
    from xferkit_plugins.redis.storage import RedisStorage

    return RedisStorage(options, read_only)
