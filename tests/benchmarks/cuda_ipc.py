"""`cuda-ipc` to another process, as a bare write and as a whole push, against a copy on the GPU."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from tests.benchmarks import _gpu
from xferkit.connector import Connector
from xferkit.contracts.push import Extent
from xferkit.errors import TransferError
from xferkit.registry import open_plugin
from xferkit.staging.regions import aligned
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.trial import narrow

_HOST = "127.0.0.1"
_PATIENCE = 120
_PAGE_BYTES = 32 << 10


def cases(setup: BenchSetup) -> Iterator[Case]:
    _gpu.require()
    size = aligned(setup.size)
    config = {"pool_size": 4 * size, **narrow(setup.config, transport="cuda-ipc")}
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    peer = context.Process(target=_serve, args=(theirs, config, size), daemon=True)
    with contextlib.ExitStack() as stack:
        peer.start()
        theirs.close()
        stack.callback(peer.kill)
        stack.callback(peer.join, 10)
        stack.callback(pipe.close)
        writer = stack.enter_context(contextlib.closing(_transport(config)))
        source = writer.allocate(size)
        source.tensor.copy_(torch.randint_like(source.tensor, 256))
        expected, target = _digest(source.tensor), torch.empty_like(source.tensor)
        writer.connect(_HOST, _answer(pipe), _PATIENCE)

        def copy() -> None:
            target.copy_(source.tensor)
            torch.cuda.synchronize()

        def write() -> None:
            if any(writer.write([Extent(source.slot(0, size), 0)])):
                raise TransferError("a write in the benchmark was refused")

        write()
        pipe.send(None)
        if _answer(pipe) != expected:
            raise TransferError("the benchmark's write did not arrive")
        yield Case("cuda-ipc write", size, {"cuda-ipc": write, "copy on the GPU": copy})

        pipe.send(None)
        address, serial = _answer(pipe), itertools.count()
        sender = stack.enter_context(Connector(**config))

        pages = _gpu.Scattered(_PAGE_BYTES, size, _blocks_in(size))
        sent = _pages_digest(pages)

        def push() -> float:
            pipe.send(name := f"push-{next(serial)}")
            _answer(pipe)
            began = time.monotonic()
            sender.push(name, pages.blocks[0], to=address).result()
            ended, digest = _answer(pipe)
            if digest != sent:
                raise TransferError("the benchmark's push did not arrive")
            return float(ended - began)

        contenders = {"cuda-ipc": push, "copy on the GPU": copy}
        yield Case("cuda-ipc push of scattered 32 KiB pages, checked", pages.nbytes, contenders)


def _serve(pipe: Connection, config: Mapping[str, Any], size: int) -> None:
    with contextlib.suppress(EOFError), contextlib.closing(_transport(config)) as target:
        region = target.allocate(size)
        pipe.send(target.listen(_HOST, _HOST))
        pipe.recv()
        pipe.send(_digest(region.tensor))
        pipe.recv()
        with Connector(**{**config, "listen": f"{_HOST}:0"}) as receiver:
            pipe.send(receiver.address)
            pages = _gpu.Scattered(_PAGE_BYTES, size, _blocks_in(size))
            while name := pipe.recv():
                for layer in pages.cache.layers:
                    layer.zero_()
                torch.cuda.synchronize()
                arrival = receiver.receive(name, into=pages.blocks[0])
                pipe.send(None)
                arrival.result()
                pipe.send((time.monotonic(), _pages_digest(pages)))


def _transport(config: Mapping[str, Any]) -> Any:
    return open_plugin("transport", "cuda-ipc", config.get("cuda_ipc"))


def _digest(tensor: torch.Tensor) -> int:
    return int(tensor.view(torch.int64).sum())


def _blocks_in(size: int) -> int:
    return max(size // (_gpu.LAYERS * _PAGE_BYTES), 1)


def _pages_digest(pages: _gpu.Scattered) -> list[int]:
    ids = torch.from_numpy(pages.ids[0]).cuda()
    return [_digest(layer[ids]) for layer in pages.cache.layers]


def _answer(pipe: Connection) -> Any:
    with contextlib.suppress(EOFError):
        if pipe.poll(_PATIENCE):
            return pipe.recv()
    raise TransferError("the benchmark's second process does not answer. See its output above.")
