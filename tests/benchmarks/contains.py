"""`contains` in a `file` store of 100,000 records, beside one of 10,000."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from xferkit.connector import Connector
from xferkit.tools.bench.harness import BenchSetup, Case, Contender, require


def cases(setup: BenchSetup) -> Iterator[Case]:
    value = torch.zeros(0)
    contenders: dict[str, Contender] = {}
    with contextlib.ExitStack() as stack:
        for count in (100_000, 10_000):
            options = {"path": setup.scratch / str(count), "direct": False}
            connector = stack.enter_context(Connector(file=options))
            for start in range(0, count, 1000):
                connector.save({str(key): value for key in range(start, start + 1000)}).result()
            keys = [str(key) for key in range(0, 2 * count, count // 500)]
            contenders[f"{count:,} records"] = functools.partial(_ask, connector, keys)
        yield Case("contains, 500 stored and 500 absent keys", 0, contenders)


def _ask(connector: Connector, keys: list[str]) -> None:
    found = connector.contains(keys).count(True)
    require(found == len(keys) // 2, "the store lacks what was saved")
