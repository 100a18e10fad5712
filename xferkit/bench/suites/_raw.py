"""A back end's own client, driven by threads as a program without xferkit would drive it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xferkit.bench.generic.storage import Way
from xferkit.runtime.threads import Threads


def way(
    stack: contextlib.ExitStack,
    data: torch.Tensor,
    threads: int,
    put: Callable[[str, memoryview], object],
    get: Callable[[str], Any],
    delete: Callable[[Sequence[str]], object],
) -> Way:
    """A load ends with the client's own buffers. It is not timed on copying them into tensors."""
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
