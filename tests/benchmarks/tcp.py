"""`tcp` against plain sockets, as many as it has streams, and against NIXL over TCP."""

import contextlib
from collections.abc import Iterator

from tests.benchmarks import _rivals, write
from xferkit.registry import Registry
from xferkit.tools.bench.generic.ends import TwoEnds
from xferkit.tools.bench.harness import BenchSetup, Case


def cases(setup: BenchSetup) -> Iterator[Case]:
    with contextlib.closing(Registry(setup.config).open("transport", "tcp")) as bare:
        streams = bare.streams()
    sockets = TwoEnds(_rivals.SocketWriter, _rivals.SocketTarget, (setup.size, streams))
    rivals = {f"{streams} plain sockets": sockets, **write.nixl(setup, over_tcp=True)}
    yield from write.against(setup, "tcp", rivals)
