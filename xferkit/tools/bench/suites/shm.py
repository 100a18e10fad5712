"""`shm` against NIXL on one host."""

from collections.abc import Iterator

from xferkit.tools.bench.harness import Case, Setup
from xferkit.tools.bench.suites import write


def cases(setup: Setup) -> Iterator[Case]:
    yield from write.against(setup, "shm", write.nixl(setup, over_tcp=False))
