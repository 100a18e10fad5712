"""`shm` against NIXL on one host."""

from collections.abc import Iterator

from xferkit.cli.bench.harness import Case, Setup
from xferkit.cli.bench.suites import write


def cases(setup: Setup) -> Iterator[Case]:
    yield from write.against(setup, "shm", write.nixl(setup, over_tcp=False))
