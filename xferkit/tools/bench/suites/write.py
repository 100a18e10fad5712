"""Pushes to another process through any transport, with checksums on.

Scattered 32 KiB pages go into scattered pages, and 4 KiB tensors go one at a time.
"""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.contracts.push import Sharing
from xferkit.registry import Registry
from xferkit.staging.values import Value
from xferkit.tools.bench.harness import Case, Setup, median_time
from xferkit.tools.bench.suites import _rivals
from xferkit.tools.bench.suites._pages import Pages, rounded
from xferkit.tools.bench.suites._pair import Pair
from xferkit.tools.bench.suites._rivals import SMALL_BYTES, SMALL_TURNS


def cases(setup: Setup) -> Iterator[Case]:
    named = setup.config.get("transport", "tcp") if setup.plugin == "write" else setup.plugin
    yield from against(setup, named, nixl(setup, over_tcp=True))


def nixl(setup: Setup, *, over_tcp: bool) -> dict[str, Pair]:
    """NIXL, if it is installed."""
    name = "NIXL over TCP" if over_tcp else "NIXL on one host"
    pair = Pair(_rivals.NixlWriter, _rivals.NixlTarget, (setup.size, over_tcp), spins=True)
    return {name: pair} if _rivals.nixl_module() else {}


def against(setup: Setup, transport: str, rivals: Mapping[str, Pair]) -> Iterator[Case]:
    config = {**setup.config, "transport": transport, "storage": ()}
    config.pop("listen", None)
    with contextlib.closing(Registry(config).open("transport", transport)) as bare:
        # Reserve and grant, notice and outcome, and the bytes and their answer unless it shares.
        round_trips = 2 if isinstance(bare, Sharing) else 3
    ours = {transport: Pair(_PageSender, _PageReceiver, (config, setup.size))}
    yield from _case("push scattered 32 KiB pages", rounded(setup.size), {**ours, **rivals})
    ours = {transport: Pair(_SmallSender, _SmallReceiver, (config,))}
    pyzmq = Pair(_rivals.ZmqAsker, _rivals.ZmqAnswerer, (round_trips,))
    yield from _case("push 4 KiB", 0, {**ours, f"pyzmq, {2 * round_trips} messages": pyzmq})


def _case(name: str, nbytes: int, pairs: Mapping[str, Pair]) -> Iterator[Case]:
    try:
        yield Case(name, nbytes, pairs)
    finally:
        for pair in pairs.values():
            pair.close()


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
        id = next(self._ids)
        return median_time(lambda: self._connector.push(id, value, to=self._address).result())


class _PageReceiver(_Receiver):
    """It asks before the push, so the push is done only when the pages are in place."""

    def __init__(self, config: Mapping[str, Any], size: int) -> None:
        super().__init__(config)
        self._pages = Pages(size, source=False)
        self._arrival: Future[Value] = Future()

    def prepare(self) -> None:
        self._pages.prepare()
        self._arrival = self.connector.receive(next(self.ids), into=self._pages.blocks)

    def digest(self) -> int:
        self._arrival.result()
        return self._pages.digest()


class _PageSender(_Sender):
    def __init__(self, address: str, config: Mapping[str, Any], size: int) -> None:
        super().__init__(address, config)
        self._pages = Pages(size, source=True)

    def send(self) -> tuple[float, int]:
        return self.push(self._pages.blocks), self._pages.sent_digest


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
