"""The `file` plugin, with writes that can be held up from another process.

A write that begins while the file `hold` is in the gate's folder makes the file `held`, and waits
for the file `release`.
"""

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
        file = {"path": options.path, "capacity": options.capacity}
        self._file = xferkit.open_plugin("storage", "file", file)
        for method in ("contains", "read", "delete", "touch", "take_evicted", "close"):
            setattr(self, method, getattr(self._file, method))

    def write(self, names, slots):
        if (self._gate / "hold").exists():
            (self._gate / "held").touch()
            while self._gate.exists() and not (self._gate / "release").exists():
                time.sleep(0.002)
        return self._file.write(names, slots)


@xferkit.hookimpl
def xferkit_storage(options):
    return Gated(options)
