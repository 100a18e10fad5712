"""Every GPU benchmark, in one run."""

from collections.abc import Iterator

from tests.benchmarks import _gpu, cuda_ipc, matmul, memory, toolkit, uva
from xferkit.tools.bench.harness import BenchSetup, Case


def cases(setup: BenchSetup) -> Iterator[Case]:
    _gpu.require()
    for suite in (uva, toolkit, cuda_ipc, memory, matmul):
        yield from suite.cases(setup)
