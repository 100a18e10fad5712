"""`mooncake` against its own engine, given the same pages."""

from collections.abc import Iterator
from typing import Any

from xferkit.registry import Registry
from xferkit.tools.bench.harness import Case, Setup
from xferkit.tools.bench.suites import write
from xferkit.tools.bench.suites._pair import Pair
from xferkit.tools.bench.suites._rivals import MooncakeTarget, MooncakeWriter


def cases(setup: Setup) -> Iterator[Case]:
    options: Any = Registry(setup.config).options("mooncake")
    engine = Pair(MooncakeWriter, MooncakeTarget, (setup.size, options.protocol, options.device))
    yield from write.against(setup, "mooncake", {f"raw engine over {options.protocol}": engine})
