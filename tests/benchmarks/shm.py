"""`shm` against NIXL on one host."""

from collections.abc import Iterator

from tests.benchmarks import write
from xferkit.tools.bench.harness import Case, Setup


def cases(setup: Setup) -> Iterator[Case]:
    yield from write.against(setup, "shm", write.nixl(setup, over_tcp=False))
