"""Pushes to another process, beside the transport's own writes of one packed run."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from xferkit.contracts.push import Extent, Revoking, Transport
from xferkit.push.protocol.messages import MAX_FRAGMENT_BYTES
from xferkit.registry import Registry
from xferkit.staging.regions import Region, checksum
from xferkit.tools.bench.harness import Case, Setup
from xferkit.tools.bench.suites import write
from xferkit.tools.bench.suites._pages import rounded
from xferkit.tools.bench.suites._pair import Pair

_HOST = "127.0.0.1"
_TIMEOUT = 60


def cases(setup: Setup) -> Iterator[Case]:
    bare = Pair(_Writer, _Target, (setup.config, setup.plugin, rounded(setup.size)))
    yield from write.against(setup, setup.plugin, {f"bare {setup.plugin}": bare})


class _Target:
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


class _Writer:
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
