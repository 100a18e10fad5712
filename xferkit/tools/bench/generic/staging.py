"""Gathers and scatters of 32 KiB pages, beside one contiguous copy between the same memories."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import torch

from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.staging.regions import Region
from xferkit.staging.stager import Stager
from xferkit.staging.values import PagedCache, Piece
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.trial import narrow

_LAYERS, _PAGE, _BLOCKS_A_PIECE = 32, 32 << 10, 2
_PIECE = _LAYERS * _PAGE * _BLOCKS_A_PIECE


def cases(setup: BenchSetup) -> Iterator[Case]:
    name, count = setup.plugin, max(setup.size // _PIECE, 1)
    registry = Registry(narrow(setup.config, staging=name))
    region = Region.allocate(count * _PIECE)
    with (
        contextlib.closing(Stager(registry)) as stager,
        contextlib.closing(registry.open("staging", name)) as bare,
    ):
        stager.register(region)
        bare.register(region)
        device = torch.device(bare.device_type)
        shape = (_LAYERS, 2 * count * _BLOCKS_A_PIECE, _PAGE // 8)
        pages = torch.empty(shape, dtype=torch.int64, device=device).random_()
        ids = torch.randperm(shape[1])[: shape[1] // 2]
        cache = PagedCache(list(pages))
        pieces = [
            Piece(cache.blocks(some), 0, region.slot(at * _PIECE, _PIECE))
            for at, some in enumerate(ids.view(count, -1))
        ]
        expected = pages[:, ids]
        packed = torch.zeros(region.nbytes, dtype=torch.uint8, device=device)
        _settle(device)
        checksums = stager.gather(pieces)

        def turn(gather: Callable[[], object], scatter: Callable[[], object], timed: str) -> float:
            region.tensor.zero_()
            seconds = {"gather": _time(gather, device)}
            pages[:, ids] = 0
            seconds["scatter"] = _time(scatter, device)
            if not torch.equal(pages[:, ids], expected):
                raise TransferError(
                    "other bytes were scattered than were gathered. Run `xferkit conformance` on "
                    "the plugin."
                )
            return seconds[timed]

        ways = {
            "xferkit": (lambda: stager.gather(pieces), lambda: stager.scatter(pieces, checksums)),
            f"bare {name}": (lambda: bare.gather(pieces), lambda: bare.scatter(pieces)),
        }
        for verb, copy in (
            ("gather", lambda: region.tensor.copy_(packed)),
            ("scatter", lambda: packed.copy_(region.tensor)),
        ):
            contenders = {who: functools.partial(turn, *way, verb) for who, way in ways.items()}
            contenders["contiguous copy"] = functools.partial(_time, copy, device)
            yield Case(f"{name}: {verb} 32 KiB pages", region.nbytes, contenders)


def _time(action: Callable[[], object], device: torch.device) -> float:
    _settle(device)
    began = time.perf_counter()
    action()
    _settle(device)
    return time.perf_counter() - began


def _settle(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()
