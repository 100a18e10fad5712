"""The CPU time that pushes cost while they only wait, with both ends in this process."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import torch

from xferkit.connector import Connector
from xferkit.runtime.backoff import backoff
from xferkit.tools.bench.harness import BenchSetup, Case, require
from xferkit.tools.trial import narrow

_PUSHES = 10_000
_SECONDS = 5.0
_VALUE_BYTES = 4096
_PATIENCE = 600


def cases(setup: BenchSetup) -> Iterator[Case]:
    config = narrow(setup.config, transport=setup.config.get("transport", "tcp"))
    value = torch.zeros(_VALUE_BYTES, dtype=torch.uint8)
    # For each way to wait: the pool's size, and what starts a push.
    ways: dict[str, tuple[int, Callable[[Connector, str, str], object]]] = {
        "for room": (
            _VALUE_BYTES,
            lambda tx, id, to: tx.push(id, value, to=to, request="all"),
        ),
        "for their values": (
            _PUSHES * _VALUE_BYTES,
            lambda tx, id, to: tx.reserve(id, value.shape, value.dtype, to=to),
        ),
    }
    for name, (pool_size, start) in ways.items():
        config |= {"pool_size": pool_size, "timeout": _PATIENCE}
        with contextlib.ExitStack() as stack:
            receiver = stack.enter_context(Connector(**config | {"listen": "127.0.0.1:0"}))
            sender = stack.enter_context(Connector(**config))
            stack.callback(sender.cancel, "all")
            for number in range(_PUSHES):
                start(sender, str(number), receiver.address)
            for _ in backoff(_PATIENCE):
                if receiver.stats()["pool_used_bytes"] == pool_size:
                    break
            turn = functools.partial(_cpu_time_a_second, sender)
            yield Case(f"CPU time a second: {_PUSHES:,} pushes wait {name}", 0, {"xferkit": turn})


def _cpu_time_a_second(sender: Connector) -> float:
    began = time.process_time()
    time.sleep(_SECONDS)
    used = time.process_time() - began
    require(sender.stats()["pending_pushes"] >= _PUSHES - 1, "the benchmark's pushes did not wait.")
    return used / _SECONDS
