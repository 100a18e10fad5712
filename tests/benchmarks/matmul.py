"""How much an 8B model's matmuls slow down while a save or a load runs beside them."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from tests.benchmarks import _gpu
from xferkit.errors import TransferError
from xferkit.tools.bench.harness import BenchSetup, Case

# Tokens in a step, and as many products as take some 50 ms on an H100.
_STEPS = {8192: 40, 512: 600}


def cases(setup: BenchSetup) -> Iterator[Case]:
    _gpu.require()
    data = _gpu.Scattered(_gpu.page_bytes(8), 1 << 30, 1)
    values = data.values("beside")
    with _gpu.connect(setup, ["memory"], 5 * data.nbytes // 2) as connector:
        data.check_round_trip(connector, values)
        for tokens, products in _STEPS.items():
            matmuls = _matmuls(tokens, products)
            for name, start in (
                ("save", lambda: connector.save(values)),
                ("load", lambda: connector.load(values, into=values)),
            ):
                yield from _beside(f"matmuls of {tokens} tokens", name, matmuls, start, data.nbytes)


def _beside(
    what: str,
    name: str,
    matmuls: Callable[[], float],
    start: Callable[[], Future[Any]],
    nbytes: int,
) -> Iterator[Case]:
    def slowed() -> float:
        # Each transfer starts the next, so that one is running from the first product to the last.
        running, going = [start()], [True]

        def again(_: object) -> None:
            if going:
                running.append(start())
                running[-1].add_done_callback(again)

        running[0].add_done_callback(again)
        seconds = matmuls()
        going.clear()
        for future in running:
            if not future.result():
                raise TransferError("a transfer in the benchmark failed. See the log.")
        return seconds

    def transfer(busy: bool) -> float:
        ended: list[float] = []
        began = time.perf_counter()
        future = start()
        future.add_done_callback(lambda _: ended.append(time.perf_counter()))
        while not ended:
            if busy:
                matmuls()
            else:
                future.result()
        return ended[0] - began

    yield Case(f"{what} beside a {name}", 0, {"beside": slowed, "alone": matmuls})
    speeds = {"beside": lambda: transfer(True), "alone": lambda: transfer(False)}
    yield Case(f"{name} beside {what}", nbytes, speeds)


def _matmuls(tokens: int, products: int) -> Callable[[], float]:
    """Replayed as a graph, as engines do, and timed on the GPU."""
    left = torch.randn(tokens, 4096, dtype=torch.bfloat16, device="cuda")
    right = torch.randn(4096, 14336, dtype=torch.bfloat16, device="cuda")
    out = left @ right
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        for _ in range(products):
            torch.matmul(left, right, out=out)

    def run(_: object = (left, right, out)) -> float:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(stream):
            began.record()
            graph.replay()
            ended.record()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1e3

    return run
