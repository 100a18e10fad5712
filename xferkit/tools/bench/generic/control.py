"""The latency of a small push whose control messages take the plugin, within this process."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.errors import DeadlineExceeded, TransferError
from xferkit.registry import Registry
from xferkit.tools.bench.harness import BenchSetup, Case, median_time
from xferkit.tools.bench.limits import Limits
from xferkit.tools.trial import narrow

_HOST = "127.0.0.1"
_MESSAGE = bytes(range(128))
_TURNS = 100
_PATIENCE = 60


def cases(setup: BenchSetup, key: str) -> Iterator[Case]:
    """`key` is "reservation" or "notify"."""
    name = setup.plugin
    values = narrow(setup.config, transport=setup.config.get("transport", "tcp"), **{key: name})
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(Connector(**values | {"listen": f"{_HOST}:0"}))
        sender = stack.enter_context(Connector(**values))
        # A smaller value would travel in its reservation, with no notice.
        ids, value = map(str, itertools.count()), torch.arange(4096)

        def push() -> None:
            arrival = receiver.receive(id := next(ids))
            sender.push(id, value, to=receiver.address).result()
            arrival.result()

        near, far = (
            stack.enter_context(contextlib.closing(Registry(values).open(key, name)))
            for _ in range(2)
        )
        ask = _round_trip(key, near, far)
        limits = stack.enter_context(contextlib.closing(Limits(0, setup.scratch)))
        contenders = {
            "xferkit, the whole push": lambda: median_time(push, _TURNS),
            f"bare {name}, one round trip": lambda: median_time(ask, _TURNS),
            **limits.round_trip(len(_MESSAGE), _TURNS),
        }
        yield Case(f"{name} for {key}: push 32 KiB", 0, contenders)


def _round_trip(key: str, near: Any, far: Any) -> Callable[[], None]:
    answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    if key == "reservation":
        port = far.listen(_HOST, 0, lambda message, reply: reply(message))
        channel = near.connect(_HOST, port, answers.put)
    else:
        back = far.connect(_HOST, near.listen(_HOST, 0, answers.put))
        channel = near.connect(_HOST, far.listen(_HOST, 0, back.send))

    def ask() -> None:
        channel.send(_MESSAGE)
        try:
            if answers.get(timeout=_PATIENCE) != _MESSAGE:
                raise TransferError("a message was changed. Run `xferkit conformance` on it.")
        except queue.Empty:
            raise DeadlineExceeded("a message was lost. Run `xferkit conformance` on it.") from None

    return ask
