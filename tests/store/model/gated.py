"""The `file` plugin, with writes that can be held up from another process.

A write that begins while the file `hold` is in the gate's folder makes the file `held`, and waits
for the file `release`. While the file `slow` is there each write takes a while, and while the file
`flaky` is, some lookups and writes fail, a write before or after it has landed.
"""

import itertools
import time
from pathlib import Path

import attrs

import xferkit

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Bounded, xferkit.Evicting), helper=True)


@attrs.frozen(kw_only=True)
class Options:
    path: Path = xferkit.option(help="The store.")
    capacity: xferkit.Size = xferkit.option(help="The store's capacity.")
    gate: Path = xferkit.option(help="The gate's folder.")


class Gated:
    def __init__(self, options):
        self.capacity, self._gate = options.capacity, options.gate
        self._calls = itertools.count()
        file = {"path": options.path, "capacity": options.capacity}
        self._file = xferkit.open_plugin("storage", "file", file)
        for method in ("read", "delete", "touch", "take_evicted", "close"):
            setattr(self, method, getattr(self._file, method))

    def contains(self, names):
        self._fail_now_and_then()
        return self._file.contains(names)

    def write(self, names, slots):
        if (self._gate / "hold").exists():
            (self._gate / "held").touch()
            while self._gate.exists() and not (self._gate / "release").exists():
                time.sleep(0.002)
        if (self._gate / "slow").exists():
            time.sleep(0.05)
        self._fail_now_and_then()
        errors = self._file.write(names, slots)
        self._fail_now_and_then()
        return errors

    def _fail_now_and_then(self):
        if (self._gate / "flaky").exists() and next(self._calls) % 5 == 3:
            raise ConnectionError("it is flaky")


@xferkit.hookimpl
def xferkit_storage(options):
    return Gated(options)
