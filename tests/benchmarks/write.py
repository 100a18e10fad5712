"""The config's transport against NIXL over TCP. Other benchmarks of pushes build on this one."""

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping

import attrs

from tests.benchmarks import _rivals
from xferkit.contracts.push import Sharing
from xferkit.registry import Registry
from xferkit.tools.bench.generic import transport
from xferkit.tools.bench.generic.ends import TwoEnds
from xferkit.tools.bench.harness import BenchSetup, Case


class SpinningEnds(TwoEnds):
    """Its processes spin, so they are stopped between turns, so as to slow no other contender."""

    def __call__(self) -> float:
        self._signal(signal.SIGCONT)
        seconds = super().__call__()
        self._signal(signal.SIGSTOP)
        return seconds

    def _signal(self, number: int) -> None:
        for end in self._processes:
            if end.process.is_alive():
                os.kill(end.process.pid, number)


def cases(setup: BenchSetup) -> Iterator[Case]:
    yield from against(setup, setup.config.get("transport", "tcp"), nixl(setup, over_tcp=True))


def nixl(setup: BenchSetup, *, over_tcp: bool) -> dict[str, TwoEnds]:
    """NIXL, if it is installed."""
    name = "NIXL over TCP" if over_tcp else "NIXL on one host"
    pair = SpinningEnds(_rivals.NixlWriter, _rivals.NixlTarget, (setup.size, over_tcp))
    return {name: pair} if _rivals.nixl_module() else {}


def against(setup: BenchSetup, name: str, rivals: Mapping[str, TwoEnds]) -> Iterator[Case]:
    """The pages race `rivals`, and the small pushes as many bare messages as they take."""
    with contextlib.closing(Registry(setup.config).open("transport", name)) as bare:
        # Reserve and grant, notice and outcome, and the bytes and their answer unless it shares.
        round_trips = 2 if isinstance(bare, Sharing) else 3
    pyzmq = TwoEnds(_rivals.ZmqAsker, _rivals.ZmqAnswerer, (round_trips,))
    small = {f"pyzmq, {2 * round_trips} messages": pyzmq}
    yield from transport.cases(attrs.evolve(setup, plugin=name), rivals, small)
