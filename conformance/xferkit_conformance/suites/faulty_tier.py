"""A storage plugin that passes its calls on to the plugin under test, and spoils its writes.

It exists only in the process of a rule, which installs it there.
"""

import sys
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import xferkit
from xferkit import Slot
from xferkit_conformance.trial import Trial

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Registering,))
NAME = "conformance_faulty"


class FaultyTier:
    """The next connector whose storage is `NAME` gets the one that was made last."""

    latest: ClassVar["FaultyTier"]

    def __init__(self, trial: Trial) -> None:
        _install(trial)
        FaultyTier.latest = self
        self._storage = storage = trial.open()
        if trial.offers(storage, xferkit.Registering):
            self.register = storage.register
        self.contains, self.read, self.delete = storage.contains, storage.read, storage.delete
        self.close = storage.close
        # The names of the records that were written, and the error that writes now raise.
        self.written: list[str] = []
        self.error: Exception | None = None
        # The three steps of a write that is held.
        self.arrived, self.released, self.landed = (threading.Event() for _ in range(3))
        self._hold = False

    def hold_next_write(self) -> None:
        for event in (self.arrived, self.released, self.landed):
            event.clear()
        self._hold = True

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> Sequence[Exception | None]:
        if self.error:
            raise self.error
        held, self._hold = self._hold, False
        if held:
            self.arrived.set()
            self.released.wait()
        self.written += names
        try:
            return self._storage.write(names, slots)
        finally:
            if held:
                self.landed.set()


def _install(trial: Trial) -> None:
    site = trial.setup.folder / "site"
    if not site.exists():
        (package := site / f"{NAME}-0.dist-info").mkdir(parents=True)
        (package / "METADATA").write_text(f"Name: {NAME}\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[xferkit]\n{NAME} = {__name__}\n")
        sys.path.append(str(site))


@xferkit.hookimpl
def xferkit_storage() -> Any:
    return FaultyTier.latest
