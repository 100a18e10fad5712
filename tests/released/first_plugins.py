"""Plugins as they were written for contract 1: no traits, and only the names of release 0.1.0."""

import collections
import threading
import types

import torch

import xferkit

calls = collections.Counter()


class Storage:
    def __init__(self):
        self.records = {}

    def contains(self, names):
        return [name in self.records for name in names]

    def read(self, names, slots):
        calls["read"] += 1
        found = list(map(self.records.get, names))
        for data, slot in zip(found, slots, strict=True):
            if data and len(data) <= slot.nbytes:
                slot.view[: len(data)] = data
        return [data and len(data) for data in found]

    def write(self, names, slots):
        calls["write"] += 1
        self.records.update(zip(names, (bytes(slot.view) for slot in slots), strict=True))
        return [None] * len(names)

    def delete(self, names):
        for name in names:
            self.records.pop(name, None)
        return [None] * len(names)

    def close(self):
        pass


class LendingStorage(Storage):
    """It never reuses its memory."""

    def __init__(self):
        super().__init__()
        self.region = xferkit.Region(torch.empty(64 << 20, dtype=torch.uint8))
        self._slots, self._used, self._lock = {}, 0, threading.Lock()

    def borrow(self, names):
        return self._lend([self._slots[name] if name in self.records else None for name in names])

    def claim(self, sizes):
        return self._lend(list(map(self._cut, sizes)))

    def publish(self, names, slots):
        self._slots.update(zip(names, slots, strict=True))
        self.records.update(zip(names, (slot.view for slot in slots), strict=True))

    def release(self, slots):
        with self._lock:
            calls["released"] += len(slots)

    def write(self, names, slots):
        copies = [self._cut(slot.nbytes) for slot in slots]
        for copy, slot in zip(copies, slots, strict=True):
            copy.view[:] = slot.view
        self.publish(names, copies)
        return [None] * len(names)

    def try_lock(self):
        raise AssertionError("contract 1 gave this name no meaning")

    unlock = try_lock

    def _cut(self, size):
        with self._lock:
            slot = self.region.slot(self._used, size)
            self._used += -(-size // 4096) * 4096
        return slot

    def _lend(self, slots):
        with self._lock:
            calls["lent"] += len(list(filter(None, slots)))
        return slots


class Staging:
    device_type = "cpu"

    def register(self, region):
        pass

    def unregister(self, region):
        pass

    def fence(self, device):
        return types.SimpleNamespace(query=lambda: True)

    def gather(self, pieces):
        calls["gather"] += 1
        for view, packed in self._pairs(pieces):
            packed.copy_(view)

    def scatter(self, pieces):
        calls["scatter"] += 1
        for view, packed in self._pairs(pieces):
            view.copy_(packed)

    def close(self):
        pass

    def _pairs(self, pieces):
        assert isinstance(pieces, list)
        for piece in pieces:
            views = list(piece.views())
            for view, packed in zip(
                views, piece.slot.tensor.split([one.numel() for one in views]), strict=True
            ):
                yield view, packed.view(view.shape)


class StoragePlugin:
    CONTRACT = 1

    def __init__(self, make):
        self._make = make

    @xferkit.hookimpl
    def xferkit_storage(self):
        return self._make()


class StagingPlugin:
    CONTRACT = 1

    @xferkit.hookimpl
    def xferkit_staging(self):
        return Staging()


copying, lending, staging = StoragePlugin(Storage), StoragePlugin(LendingStorage), StagingPlugin()
