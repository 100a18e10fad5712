"""`mooncake` against its own engine, given the same pages."""

from collections.abc import Iterator
from typing import Any

from xferkit.bench.harness import Case, Setup
from xferkit.bench.suites import write
from xferkit.bench.suites._pair import Pair
from xferkit.bench.suites._rivals import MooncakeTarget, MooncakeWriter
from xferkit.registry import Registry


def cases(setup: Setup) -> Iterator[Case]:
    options: Any = Registry(setup.config).options("mooncake")
    given = (setup.size, options.protocol, options.device)
    name = f"raw engine over {options.protocol}"
    yield from write.against(
        setup, "mooncake", {name: lambda: Pair(MooncakeWriter, MooncakeTarget, *given)}
    )
