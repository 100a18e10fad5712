"""Pushes to another process, with checksums on, beside the transport's own write of one run.

Scattered 32 KiB pages go into scattered pages, and 4 KiB tensors go one at a time.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.contracts.push import Extent, Revoking, Transport
from xferkit.push.protocol.messages import MAX_FRAGMENT_BYTES
from xferkit.registry import Registry
from xferkit.staging.regions import ALIGNMENT, Region, checksum
from xferkit.staging.values import Value
from xferkit.tools.bench.generic.ends import TwoEnds
from xferkit.tools.bench.generic.pages import Pages, rounded
from xferkit.tools.bench.harness import BenchSetup, Case, median_time
from xferkit.tools.bench.limits import Limits
from xferkit.tools.trial import narrow

SMALL_BYTES = 4096
SMALL_TURNS = 200
_HOST = "127.0.0.1"
_TIMEOUT = 60


def cases(
    setup: BenchSetup,
    page_rivals: Mapping[str, TwoEnds] | None = None,
    small_rivals: Mapping[str, TwoEnds] | None = None,
) -> Iterator[Case]:
    name, nbytes = setup.plugin, rounded(setup.size)
    config = narrow(setup.config, transport=name)
    with contextlib.closing(Registry(config).open("transport", name)) as transport:
        # The pages lie where the transport's pool does, on the host or on a GPU.
        device = str(transport.allocate(ALIGNMENT).device)
    ends = {
        name: TwoEnds(_PageSender, _PageReceiver, (config, nbytes, device)),
        f"bare {name}": TwoEnds(_BareWriter, _BareTarget, (config, name, nbytes)),
        **(page_rivals or {}),
    }
    with _closing_all(ends), contextlib.closing(Limits(nbytes, setup.scratch)) as limits:
        yield Case("push scattered 32 KiB pages", nbytes, {**ends, **limits.in_memory()})
        if device == "cpu" and torch.cuda.is_available():
            between_gpus = TwoEnds(_PageSender, _PageReceiver, (config, nbytes, "cuda"))
            with contextlib.closing(between_gpus):
                yield Case("push such pages between GPUs", nbytes, ends | {name: between_gpus})
    ends = {name: TwoEnds(_SmallSender, _SmallReceiver, (config,)), **(small_rivals or {})}
    with _closing_all(ends), contextlib.closing(Limits(0, setup.scratch)) as limits:
        yield Case("push 4 KiB", 0, {**ends, **limits.round_trip(SMALL_BYTES, SMALL_TURNS)})


def _closing_all(ends: Mapping[str, TwoEnds]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for one in ends.values():
        stack.callback(one.close)
    return stack


class _Receiver:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.connector = Connector(**{**config, "listen": f"{_HOST}:0"})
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

    def __init__(self, config: Mapping[str, Any], size: int, device: str) -> None:
        super().__init__(config)
        self._pages = Pages(size, source=False, device=device)
        self._arrival: Future[Value] = Future()

    def prepare(self) -> None:
        self._pages.prepare()
        self._arrival = self.connector.receive(next(self.ids), into=self._pages.blocks)

    def digest(self) -> int:
        self._arrival.result()
        return self._pages.digest()


class _PageSender(_Sender):
    def __init__(self, address: str, config: Mapping[str, Any], size: int, device: str) -> None:
        super().__init__(address, config)
        self._pages = Pages(size, source=True, device=device)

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


class _BareTarget:
    def __init__(self, config: Mapping[str, Any], name: str, nbytes: int) -> None:
        self._transport: Transport = Registry(config).open("transport", name)
        self._region = self._transport.allocate(nbytes)

    def describe(self) -> object:
        descriptor, token = self._transport.listen(_HOST, _HOST), b""
        if isinstance(self._transport, Revoking):
            [token] = self._transport.grant([self._region.slot(0, self._region.nbytes)])
        return descriptor, token

    def prepare(self) -> None:
        self._region.tensor.zero_()
        if self._region.tensor.is_cuda:
            torch.cuda.synchronize(self._region.device)

    def digest(self) -> int:
        return _digest(self._region)


class _BareWriter:
    def __init__(self, peer: Any, config: Mapping[str, Any], name: str, nbytes: int) -> None:
        descriptor, token = peer
        self._transport: Transport = Registry(config).open("transport", name)
        region = self._transport.allocate(nbytes)
        region.tensor.view(torch.int64).random_()
        self._digest = _digest(region)
        self._transport.connect(_HOST, descriptor, _TIMEOUT)
        self._extents = [
            Extent(region.slot(at, min(MAX_FRAGMENT_BYTES, nbytes - at)), at, token)
            for at in range(0, nbytes, MAX_FRAGMENT_BYTES)
        ]

    def send(self) -> tuple[float, int]:
        began = time.perf_counter()
        for error in filter(None, self._transport.write(self._extents)):
            raise error
        return time.perf_counter() - began, self._digest


def _digest(region: Region) -> int:
    return checksum(region.tensor.cpu().numpy().data)
