"""Storage "s3" beside obstore alone, on the server that the config names."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from tests.benchmarks._storage import through_client
from xferkit.tools.bench.generic import storage
from xferkit.tools.bench.harness import BenchSetup, Case

_THREADS = 32


def cases(setup: BenchSetup) -> Iterator[Case]:
    yield from storage.cases(setup, {"obstore": _obstore})


def _obstore(stack: contextlib.ExitStack, options: Any, data: torch.Tensor) -> storage.Way:
    client = importlib.import_module("xferkit_plugins.s3.client")
    store = client.Bucket(client.Access(options)).clients().retrying
    return through_client(
        stack,
        data,
        _THREADS,
        put=lambda key, row: store.put(key, row, use_multipart=False),
        get=lambda key: store.get(key).bytes(),
        delete=store.delete,
    )
