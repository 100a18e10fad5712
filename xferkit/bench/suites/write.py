"""Pushes to another process through any transport, with checksums on.

Scattered 32 KiB pages go into scattered pages, and 4 KiB tensors go one at a time.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from xferkit.bench.harness import Case, Setup
from xferkit.bench.suites import _rivals
from xferkit.bench.suites._pages import Pages, rounded
from xferkit.bench.suites._pair import Pair
from xferkit.bench.suites._rivals import SMALL_BYTES, SMALL_TURNS
from xferkit.connector import Connector
from xferkit.contracts.push import Sharing
from xferkit.registry import Registry
from xferkit.values import Value

Rivals = Mapping[str, Callable[[], Pair]]


def cases(setup: Setup) -> Iterator[Case]:
    named = setup.config.get("transport", "tcp") if setup.plugin == "write" else setup.plugin
    yield from against(setup, named, nixl(setup, over_tcp=True))


def nixl(setup: Setup, *, over_tcp: bool) -> Rivals:
    """NIXL, if it is installed."""
    ends = (_rivals.NixlWriter, _rivals.NixlTarget)
    name = "NIXL over TCP" if over_tcp else "NIXL on one host"
    rival = {name: lambda: Pair(*ends, setup.size, over_tcp, spins=True)}
    return rival if _rivals.nixl_module() else {}


def against(setup: Setup, transport: str, rivals: Rivals) -> Iterator[Case]:
    config = {**setup.config, "transport": transport, "storage": ()}
    config.pop("listen", None)
    with contextlib.closing(Registry(config).open("transport", transport)) as bare:
        # Reserve and grant, notice and outcome, and the bytes and their answer unless it shares.
        round_trips = 2 if isinstance(bare, Sharing) else 3
    ours = {transport: lambda: Pair(_PageSender, _PageReceiver, config, setup.size)}
    yield from _case("push scattered 32 KiB pages", rounded(setup.size), {**ours, **rivals})
    small = {
        transport: lambda: Pair(_SmallSender, _SmallReceiver, config),
        f"pyzmq, {2 * round_trips} messages": lambda: Pair(
            _rivals.ZmqAsker, _rivals.ZmqAnswerer, round_trips
        ),
    }
    yield from _case("push 4 KiB", 0, small)


def _case(name: str, nbytes: int, makers: Rivals) -> Iterator[Case]:
    """Processes start at their first turn, which is a warm-up, so a skipped case costs nothing."""
    with contextlib.ExitStack() as stack:
        pairs: dict[str, Pair] = {}

        def turn(contender: str) -> float:
            if contender not in pairs:
                pairs[contender] = stack.enter_context(contextlib.closing(makers[contender]()))
            return pairs[contender]()

        yield Case(name, nbytes, {one: functools.partial(turn, one) for one in makers})


class _Receiver:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.connector = Connector(**config, listen="127.0.0.1:0")
        self.ids = map(str, itertools.count())

    def describe(self) -> object:
        return self.connector.address


class _Sender:
    def __init__(self, address: str, config: Mapping[str, Any]) -> None:
        self._address = address
        self._connector = Connector(**config)
        self._ids = map(str, itertools.count())

    def push(self, value: Value) -> float:
        id, began = next(self._ids), time.perf_counter()
        self._connector.push(id, value, to=self._address).result()
        return time.perf_counter() - began


class _PageReceiver(_Receiver):
    """It asks before the push, so the push is done only when the pages are in place."""

    def __init__(self, config: Mapping[str, Any], size: int) -> None:
        super().__init__(config)
        self._pages = Pages(size, source=False)
        self._arrival: Future[Value] = Future()

    def prepare(self) -> None:
        self._pages.spoil()
        self._arrival = self.connector.receive(next(self.ids), into=self._pages.blocks)

    def digest(self) -> int:
        self._arrival.result()
        return self._pages.digest()


class _PageSender(_Sender):
    def __init__(self, address: str, config: Mapping[str, Any], size: int) -> None:
        super().__init__(address, config)
        self._pages = Pages(size, source=True)
        self._digest = self._pages.digest()

    def send(self) -> tuple[float, int]:
        return self.push(self._pages.blocks), self._digest


class _SmallReceiver(_Receiver):
    def prepare(self) -> None:
        pass

    def digest(self) -> list[int]:
        futures = [self.connector.receive(next(self.ids)) for _ in range(SMALL_TURNS)]
        return [int(torch.as_tensor(future.result()).sum()) for future in futures]


class _SmallSender(_Sender):
    def send(self) -> tuple[float, list[int]]:
        tensors = list(torch.randint(256, (SMALL_TURNS, SMALL_BYTES), dtype=torch.uint8))
        seconds = statistics.median([self.push(tensor) for tensor in tensors])
        return seconds, [int(tensor.sum()) for tensor in tensors]
