"""What the benchmarks of storage share."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.runtime.threads import Threads
from xferkit.staging.values import Value
from xferkit.tools.bench.generic.storage import Move, Way
from xferkit.tools.bench.harness import require


def save_all(connector: Connector, values: Mapping[str, Value]) -> None:
    saved = connector.save(values).result()
    require(all(saved.values()), "a save in the benchmark failed. See the log.")


def load_all(connector: Connector, values: Mapping[str, Value]) -> None:
    loaded = connector.load(values, into=values).result()
    require(len(loaded) == len(values), "a load in the benchmark missed. See the log.")


def through_client(
    stack: contextlib.ExitStack,
    data: torch.Tensor,
    threads: int,
    put: Callable[[str, memoryview], object],
    get: Callable[[str], Any],
    delete: Move,
) -> Way:
    """A back end's own client, driven by threads as a program without xferkit would drive it.

    A load ends with the client's own buffers. It is not timed on copying them into tensors.
    """
    pool, rows = Threads("raw", threads), [row.numpy().data for row in data]
    stack.callback(pool.close, 1)
    loaded: list[Any] = []

    def finish(keys: list[str]) -> None:
        for row, body in zip(rows, loaded, strict=False):
            row[:] = body
        loaded.clear()
        delete(keys)

    return Way(
        data,
        lambda keys: pool.map(lambda pair: put(*pair), list(zip(keys, rows, strict=True))),
        lambda keys: loaded.extend(pool.map(get, keys)),
        finish,
    )
