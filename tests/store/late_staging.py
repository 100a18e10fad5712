"""A stand-in for a GPU's staging plugin, for CPU values. Its fences are passed late, and its copies
run by themselves, in any order, some time after they were started."""

import random
import threading
import time
import types

import xferkit
from tests.support import eventually

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Queueing,))


class Device:
    """What a test can see and hold. The caller's stream runs while `stream` is set, and copies
    end while `link` is set."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.stream, self.link = threading.Event(), threading.Event()
        self.stream.set()
        self.link.set()
        self.planned, self.started, self.ended = [], [], []
        self.regions = set()
        self.error = None  # What `Copy.start` raises.


device = Device()


class Copy:
    def __init__(self, run):
        self._run, self._checksums, self._number = run, None, len(device.planned)
        device.planned.append(self._number)

    def start(self):
        if device.error:
            raise device.error
        device.started.append(self._number)
        timer = threading.Timer(random.uniform(0, 0.01), self._copy)
        timer.daemon = True
        timer.start()

    def run(self):
        self.start()
        eventually(self.query)

    def query(self):
        return self._checksums is not None

    def checksums(self):
        assert self.query(), "the checksums were read before the copy had ended"
        return self._checksums

    def _copy(self):
        assert device.link.wait(60)
        checksums = self._run()
        device.ended.append(self._number)
        self._checksums = checksums


class Staging:
    device_type = "cpu"

    def __init__(self):
        host = xferkit.open_plugin("staging", "host")
        self.gather, self.scatter, self.close = host.gather, host.scatter, host.close
        self.register, self.unregister = device.regions.add, device.regions.discard

    def fence(self, _):
        due = time.monotonic() + random.uniform(0, 0.003)
        return types.SimpleNamespace(
            query=lambda: device.stream.is_set() and time.monotonic() > due
        )

    def prepare(self, values):
        pass

    def plan_gather(self, pieces):
        def run():
            self.gather(list(pieces))
            return [xferkit.checksum(piece.slot.view) for piece in pieces]

        return Copy(run)

    def plan_scatter(self, pieces, checksums):
        def run():
            found = [xferkit.checksum(piece.slot.view) for piece in pieces]
            rows = zip(pieces, found, checksums, strict=True)
            self.scatter([piece for piece, actual, expected in rows if actual == expected])
            return found

        return Copy(run)


@xferkit.hookimpl
def xferkit_staging():
    return Staging()
