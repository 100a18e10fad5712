"""`uva` staging of scattered pages, with checksums and without packing, and how long a save or a
load holds its caller."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from tests.benchmarks import _gpu
from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.staging.regions import Region
from xferkit.staging.stager import Stager
from xferkit.staging.values import Piece
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.trial import narrow

_PIECE = 2 << 20
_HEADER = 4096


def cases(setup: BenchSetup) -> Iterator[Case]:
    _gpu.require()
    for kib in (2, 8, 32, 64, 2048):
        yield from _staging(setup, kib)
    for heads in (8, 1):
        yield from _held(setup, heads)


def _staging(setup: BenchSetup, kib: int) -> Iterator[Case]:
    data = _gpu.Scattered(kib << 10, setup.size, max(_PIECE // (_gpu.LAYERS * kib << 10), 1))
    spans = [(blocks, at) for blocks in data.blocks for at in range(0, blocks.nbytes, _PIECE)]
    # The slots lie as they do in a store, with a header before each.
    region = Region.allocate(len(spans) * (_HEADER + _PIECE))
    pieces = [
        Piece(blocks, at, region.slot(index * (_HEADER + _PIECE) + _HEADER, _PIECE))
        for index, (blocks, at) in enumerate(spans)
    ]
    with contextlib.closing(Stager(Registry(narrow(setup.config, staging="uva")))) as staging:
        staging.register(region)
        checksums = staging.gather(pieces)

        def gather() -> None:
            staging.gather(pieces)

        def scatter() -> None:
            if not all(staging.scatter(pieces, checksums)):
                raise TransferError("a slot in the benchmark failed its checksum")

        link = _gpu.Link(data)
        for way, ours in (("to host", gather), ("to GPU", scatter)):
            contenders = {"uva": ours, **link.baselines(ours is gather)}
            yield Case(f"staging {kib} KiB pages {way}", data.nbytes, contenders)


def _held(setup: BenchSetup, heads: int) -> Iterator[Case]:
    data = _gpu.Scattered(_gpu.page_bytes(heads), 256 << 20, 1)
    values = data.values("held")
    with _gpu.connect(setup, ["memory"], 3 * data.nbytes) as connector:
        data.check_round_trip(connector, values)
        calls: dict[str, Callable[[], Future[Any]]] = {
            "save": lambda: connector.save(values),
            "load": lambda: connector.load(values, into=values),
        }
        for name, call in calls.items():

            def held(call: Callable[[], Future[Any]] = call) -> float:
                began = time.perf_counter()
                future = call()
                seconds = time.perf_counter() - began
                future.result()
                return seconds

            yield Case(
                f"caller held by a {name} of 256 MiB in {len(values)} keys", 0, {"uva": held}
            )
