"""`tcp` against NIXL over TCP."""

from collections.abc import Iterator

from xferkit.bench.harness import Case, Setup
from xferkit.bench.suites import write


def cases(setup: Setup) -> Iterator[Case]:
    yield from write.against(setup, "tcp", write.nixl(setup, over_tcp=True))
