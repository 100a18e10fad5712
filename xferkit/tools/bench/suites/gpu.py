"""Every GPU benchmark, in one run."""

from collections.abc import Iterator

from xferkit.tools.bench.harness import Case, Setup
from xferkit.tools.bench.suites import _gpu, cuda_ipc, matmul, memory, toolkit, uva


def cases(setup: Setup) -> Iterator[Case]:
    _gpu.require()
    for suite in (uva, toolkit, cuda_ipc, memory, matmul):
        yield from suite.cases(setup)
