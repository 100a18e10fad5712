"""`mooncake` against its own engine, given the same pages."""

from collections.abc import Iterator
from typing import Any

from tests.benchmarks import write
from tests.benchmarks._rivals import MooncakeTarget, MooncakeWriter
from xferkit.registry import Registry
from xferkit.tools.bench.generic.ends import TwoEnds
from xferkit.tools.bench.harness import BenchSetup, Case


def cases(setup: BenchSetup) -> Iterator[Case]:
    options: Any = Registry(setup.config).options("mooncake")
    engine = TwoEnds(MooncakeWriter, MooncakeTarget, (setup.size, options.protocol, options.device))
    yield from write.against(setup, "mooncake", {f"raw engine over {options.protocol}": engine})
