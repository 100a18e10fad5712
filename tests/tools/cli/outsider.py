"""A third party's plugin with all five hooks, and faults to order."""

import threading
from typing import Literal

import attrs

import xferkit

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Reporting, xferkit.Revoking))

Fault = Literal["loses", "garbles", "full", "hangs", "stalls", "pins little"]

records = {}
released = threading.Event()


@attrs.frozen(kw_only=True)
class Options:
    fault: Fault | None = xferkit.option(None, help="What goes wrong.")


class Storage:
    def __init__(self, fault):
        self.fault = fault
        if fault == "hangs":
            released.wait(120)
            raise xferkit.Unavailable("the test has ended", "None.")

    def contains(self, names):
        return [name in records for name in names]

    def read(self, names, slots):
        found = [None if self.fault == "loses" else records.get(name) for name in names]
        for record, slot in zip(found, slots, strict=True):
            if record and len(record) <= slot.nbytes:
                slot.view[: len(record)] = record
                slot.view[len(record) - 1] ^= self.fault == "garbles"
        return [record and len(record) for record in found]

    def write(self, names, slots):
        if self.fault == "stalls":
            released.wait(120)
        if self.fault == "full":
            return [OSError("out of quota")] * len(names)
        records.update({name: bytes(slot.view) for name, slot in zip(names, slots, strict=True)})
        return [None] * len(names)

    def delete(self, names):
        for name in names:
            records.pop(name, None)
        return [None] * len(names)

    def close(self):
        pass


@xferkit.hookimpl
def xferkit_storage(options):
    return Storage(options.fault)


@xferkit.hookimpl
def xferkit_staging(options):
    staging = xferkit.open_plugin("staging", "host")
    if options.fault == "loses":
        staging.scatter = lambda pieces: None
    if options.fault == "pins little":
        staging.register = _pin_little
    return staging


def _pin_little(region):
    if region.nbytes > 64 << 20:
        raise xferkit.Unavailable(f"cannot pin {region.nbytes} bytes", "Lower pool_size.")


@xferkit.hookimpl
def xferkit_write():
    return xferkit.open_plugin("transport", "tcp")


@xferkit.hookimpl
def xferkit_reservation():
    return xferkit.open_plugin("reservation", "zmq")


@xferkit.hookimpl
def xferkit_notify():
    return xferkit.open_plugin("notify", "zmq")
