"""Two storage plugins in this process's memory, which a test can stop, stall and break."""

import collections
import threading
import time

import xferkit
from tests.support import same
from xferkit.store import record


class Shelf:
    """A plugin, and its storage object too."""

    CONTRACT = 2

    def __init__(self):
        self.reset()

    def reset(self):
        self.records = {}
        self.calls = collections.Counter()
        self.down = False
        # How long a call takes to fail while it is down.
        self.silence = 0.0
        self.asked = []
        self.full = False
        self.closed = False
        # For a method's name: what its next call waits for, before it has any effect.
        self.gates = {}
        self.waiting = threading.Event()

    def stall(self, method):
        self.waiting.clear()
        gate = self.gates[method] = threading.Event()
        return gate

    @xferkit.hookimpl
    def xferkit_storage(self):
        self._enter("open")
        del self.calls["open"]
        return self

    def contains(self, names):
        self.asked += names
        self._enter("contains")
        return [name in self.records for name in names]

    def read(self, names, slots):
        found = [self.records.get(name) for name in names]
        self._enter("read")
        for data, slot in zip(found, slots, strict=True):
            if data and len(data) <= slot.nbytes:
                slot.view[: len(data)] = data
        return [data and len(data) for data in found]

    def write(self, names, slots):
        self._enter("write")
        if self.full:
            return [OSError("full")] * len(names)
        self.records.update(zip(names, (bytes(slot.view) for slot in slots), strict=True))
        return [None] * len(names)

    def delete(self, names):
        self._enter("delete")
        for name in names:
            self.records.pop(name, None)
        return [None] * len(names)

    def close(self):
        self.closed = True

    def _enter(self, method):
        self.calls[method] += 1
        if self.down:
            time.sleep(self.silence)
            raise ConnectionError("it is down")
        if gate := self.gates.pop(method, None):
            self.waiting.set()
            assert gate.wait(60)


near, far = Shelf(), Shelf()


def holds(connector, values):
    loaded = connector.load(list(values)).result()
    return loaded.keys() == values.keys() and all(same(loaded[k], values[k]) for k in values)


def tier(connector, name):
    return connector.stats()["plugins"][name]


def name_of(key, part):
    return record.name_of(key.encode(), part)
