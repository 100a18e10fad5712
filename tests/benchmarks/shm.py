"""`shm` against NIXL on one host."""

from collections.abc import Iterator

from tests.benchmarks import write
from xferkit.tools.bench.harness import BenchSetup, Case


def cases(setup: BenchSetup) -> Iterator[Case]:
    yield from write.against(setup, "shm", write.nixl(setup, over_tcp=False))
