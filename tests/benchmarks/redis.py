"""Storage "redis" beside redis-py alone, on the server that the config names."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from tests.benchmarks._storage import through_client
from xferkit.tools.bench.generic import storage
from xferkit.tools.bench.harness import BenchSetup, Case


def cases(setup: BenchSetup) -> Iterator[Case]:
    yield from storage.cases(setup, {"redis-py": _redis_py})


def _redis_py(stack: contextlib.ExitStack, options: Any, data: torch.Tensor) -> storage.Way:
    client = importlib.import_module("xferkit_plugins.redis.server").Server(options).client
    stack.callback(client.close)
    return through_client(
        stack,
        data,
        options.connections,
        put=lambda key, row: client.set(options.prefix + key, row),
        get=lambda key: client.get(options.prefix + key),
        delete=lambda keys: client.delete(*(options.prefix + key for key in keys)),
    )
