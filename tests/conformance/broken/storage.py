import contextlib
import ctypes
import fcntl
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests.conformance.broken import breaks
from xferkit import Bounded, Evicting, Expiring, Guarding, Immediate, Listing, Region, Touching
from xferkit.tools.scaffold.templates.storage import Options, Storage

__all__ = ["Options"]


def copy_of(slot):
    return Region(bytearray(slot.view)).slot(0, slot.nbytes)


@breaks("storage.visible", "another process misses a record")
class SucceedsBeforeVisible(Storage):
    """Writes behind. Its own reads wait for the queue, so only another process can tell."""

    def __init__(self, options):
        super().__init__(options)
        self.behind = {}

    def write_one(self, name, slot):
        self.behind[name] = copy_of(slot)

    def read_one(self, name, slot):
        if name in self.behind:
            super().write_one(name, self.behind.pop(name))
        return super().read_one(name, slot)


@breaks("storage.exact-bytes", r"expected \d+ bytes, found \d+ bytes")
class DropsTheLastByte(Storage):
    def write_one(self, name, slot):
        super().write_one(name, slot.cut(0, slot.nbytes - (slot.nbytes > 4096)))


@breaks("storage.exact-bytes", "expected 5000 bytes, found 0 bytes")
class StripsZeros(Storage):
    def read_one(self, name, slot):
        size = super().read_one(name, slot)
        return 0 if size == 5000 and not any(slot.view) else size


@breaks("storage.order", "in one batch|bytes at most")
class AnswersInCompletionOrder(Storage):
    def read(self, names, slots):
        def read(name, slot):
            time.sleep(slot.nbytes / 1e7)
            return self.read_one(name, slot)

        with ThreadPoolExecutor(8) as threads:
            futures = [threads.submit(read, *one) for one in zip(names, slots, strict=True)]
            return [future.result() for future in as_completed(futures)]


@breaks("storage.true-size", "gave 1 for a record of 2 bytes")
class CallsAShortReadAHit(Storage):
    def read_one(self, name, slot):
        size = super().read_one(name, slot)
        return size and min(size, slot.nbytes)


@breaks("storage.crash", "a torn record after its writer was killed")
class TearsOnAKill(Storage):
    def write_one(self, name, slot):
        with open(self.path / name, "wb", buffering=0) as file:
            for at in range(0, slot.nbytes, 1 << 17):
                file.write(slot.view[at : at + (1 << 17)])
                time.sleep(0.001)


@breaks("storage.atomic", "a torn record while")
class OverwritesInPlace(TearsOnAKill):
    pass


@breaks("storage.distinct-names", "named almost like another")
class CollidesKeys(Storage):
    def write_one(self, name, slot):
        super().write_one(name[:60], slot)

    def read_one(self, name, slot):
        return super().read_one(name[:60], slot)

    def contains(self, names):
        return super().contains([name[:60] for name in names])


@breaks("storage.no-leaks", r"left behind \d+ file descriptors", slow=True)
class LeaksADescriptor(Storage):
    def __init__(self, options):
        super().__init__(options)
        os.open(self.path, os.O_RDONLY)


@breaks("storage.no-leaks", "of memory", slow=True)
class HoardsWhatItReads(Storage):
    def __init__(self, options):
        super().__init__(options)
        self.kept = []

    def read_one(self, name, slot):
        self.kept.append(bytes(slot.view))
        return super().read_one(name, slot)


@breaks("storage.no-leaks", "region is still referenced", slow=True)
class KeepsItsRegions(Storage):
    kept = frozenset()

    def write_one(self, name, slot):
        KeepsItsRegions.kept |= {slot.region}
        super().write_one(name, slot)


@breaks("storage.close", r"close\(\) did not return .* in close", slow=True)
class HangsInClose(Storage):
    def close(self):
        threading.Event().wait()


@breaks("storage.close", r"close\(\) raised AttributeError")
class ClosesOnlyOnce(Storage):
    def close(self):
        del self.path


@breaks("storage.absent", "ended by SIGSEGV")
class CrashesOnAMiss(Storage):
    def read_one(self, name, slot):
        return super().read_one(name, slot) or os.kill(os.getpid(), signal.SIGSEGV)


@breaks("storage.bounds", "the bytes after a slot")
class WritesPastItsSlot(Storage):
    def read_one(self, name, slot):
        return super().read_one(name, slot.region.slot(slot.offset, slot.nbytes + 1))


@breaks("storage.batch-failure", "record 3 of a batch")
class StopsAtAMiss(Storage):
    def read(self, names, slots):
        sizes = super().read(names, slots)
        first = [*sizes, None].index(None)
        return sizes[:first] + [None] * (len(sizes) - first)


@breaks("storage.batch-failure", "with files limited")
class SwallowsErrors(Storage):
    def write(self, names, slots):
        return [None for _ in super().write(names, slots)]


@breaks("storage.large-batch", "gave 1024 results for 2100")
class CutsLongBatches(Storage):
    def write(self, names, slots):
        return super().write(names[:1024], slots[:1024])


@breaks("storage.overwrite", "written over it")
class KeepsTheFirstWrite(Storage):
    def write_one(self, name, slot):
        if not (self.path / name).exists():
            super().write_one(name, slot)


@breaks("storage.delete", "were deleted")
class NeverDeletes(Storage):
    def delete(self, names):
        return [None] * len(names)


@breaks("storage.model", "at step")
class CachesStaleRecords(Storage):
    def __init__(self, options):
        super().__init__(options)
        self.cache = {}

    def write_one(self, name, slot):
        self.cache[name] = bytes(slot.view)
        super().write_one(name, slot)

    def read_one(self, name, slot):
        if name not in self.cache:
            return super().read_one(name, slot)
        slot.view[: len(self.cache[name])] = self.cache[name]
        return len(self.cache[name])


@breaks("storage.slots-released", "a slot, after its call returned")
class TouchesSlotsLater(Storage):
    def read_one(self, name, slot):
        def again():
            while True:
                Storage.read_one(self, name, slot)
                time.sleep(0.01)

        threading.Thread(target=again, daemon=True).start()
        return super().read_one(name, slot)


@breaks("storage.threads", "with 8 threads at work")
class SharesABuffer(Storage):
    def write_one(self, name, slot):
        self.buffer = copy_of(slot)
        time.sleep(0.01)
        super().write_one(name, self.buffer)


@breaks("storage.restart", "after its writer closed")
class EmptiesOnClose(Storage):
    def close(self):
        self.delete(os.listdir(self.path))


@breaks("storage.opens", "lacks part of xferkit.Evicting: take_evicted", offers=(Evicting,))
class HasHalfACapability(Storage):
    def touch(self, names):
        pass


@breaks("connector.store-exact-bytes", "0 hits|a save stored", hook="storage")
class LosesEverything(Storage):
    def write_one(self, name, slot):
        pass


@breaks("storage.absent", "gave no answer", slow=True)
class HangsWithTheGil(Storage):
    def contains(self, names):
        ctypes.PyDLL(None).sleep(3600)


@breaks("connector.store-exit", "0 of its 100 saves were kept", hook="storage")
class StopsAtExit(Storage):
    def write_one(self, name, slot):
        if not threading._SHUTTING_DOWN:
            time.sleep(0.5)
        if not threading._SHUTTING_DOWN:
            super().write_one(name, slot)


@breaks("storage.opens", "lacks part of xferkit.Bounded: capacity", offers=(Bounded,))
class DeclaresWhatItLacks(Storage):
    pass


@breaks("storage.immediate", r"try_lock\(\) did not return", slow=True, offers=(Immediate,))
class WaitsForItsLock(Storage):
    region = None

    def try_lock(self):
        self.held = os.open(self.path, os.O_RDONLY)
        return not fcntl.flock(self.held, fcntl.LOCK_EX)

    def unlock(self):
        os.close(self.held)

    def borrow(self, names):
        return [None] * len(names)

    claim = release = borrow


@breaks("storage.late-copies", "took a copy that came too late", offers=(Guarding,))
class TakesEveryCopy(Storage):
    region = Region(bytearray(1 << 16))

    def mark(self):
        return 0

    def was_removed(self):
        return False

    def note_changed(self, names):
        pass

    def borrow(self, names):
        return self.claim([1] * len(names))

    def claim(self, sizes):
        return [self.region.slot(8192 * at, size) for at, size in enumerate(sizes)]

    def write_copies(self, names, slots, mark):
        return [error is None for error in self.write(names, slots)]

    publish_copies, release = write_copies, note_changed


class Lists(Storage):
    def pages(self):
        names = sorted(name for name in os.listdir(self.path) if len(name) == 64)
        for at in range(0, len(names), 1000):
            yield [self.entry(name) for name in names[at : at + 1000]]

    def entry(self, name):
        found = (self.path / name).stat()
        return name, found.st_size, found.st_mtime

    def read_starts(self, names, nbytes):
        paths = [self.path / name for name in names]
        return [path.read_bytes()[:nbytes] if path.exists() else None for path in paths]


@breaks("storage.listing", "gave the time", offers=(Listing,))
class ListsMilliseconds(Lists):
    def entry(self, name):
        name, size, used_at = super().entry(name)
        return name, size, 1000 * used_at


@breaks("storage.listing-under-deletes", "skipped 1000 records", offers=(Listing,))
class PagesByOffset(Lists):
    def pages(self):
        for number in range(100):
            yield from list(super().pages())[number : number + 1]


@breaks("storage.read-starts", "expected 4096 bytes, found 4097", offers=(Listing,))
class TakesARangesEndAsItsLastByte(Lists):
    def read_starts(self, names, nbytes):
        return super().read_starts(names, nbytes + 1)


@breaks("storage.expiry", "after its ttl", offers=(Expiring,))
class NeverExpires(Storage):
    def expire_after(self, seconds):
        pass


@breaks("storage.outage", r"no right to its directory, contains\(\) hid a failure as a miss")
class TakesAnyErrorForAbsence(Storage):
    def has(self, name):
        return os.path.exists(self.path / name)


@breaks("storage.outage", r"delete\(\) hid a failure as a success")
class IgnoresAFailedDelete(Storage):
    def delete(self, names):
        return [None for _ in super().delete(names)]


@breaks("storage.late-writes", "no descriptor left landed after it had returned")
class SendsFailedWritesLater(Storage):
    failed = ()

    def write(self, names, slots):
        for name, slot in self.failed:
            with contextlib.suppress(OSError):
                self.write_one(name, slot)
        errors = super().write(names, slots)
        rows = zip(names, slots, errors, strict=True)
        self.failed += tuple((name, copy_of(slot)) for name, slot, error in rows if error)
        return errors


@breaks("storage.late-writes", "that succeeded landed after a later (write|delete)")
class WritesASecondCopy(Storage):
    def write_one(self, name, slot):
        super().write_one(name, slot)
        threading.Timer(0.8, super().write_one, (name, copy_of(slot))).start()


class KeepsTimes(Lists):
    ttl = math.inf

    def expire_after(self, seconds):
        self.ttl = seconds

    def has(self, name):
        return super().has(name) and time.time() - self.entry(name)[2] < self.ttl

    def touch(self, names):
        pass


@breaks("storage.touch", "never reached the back end", slow=True, offers=(Touching,))
class TouchesNothing(KeepsTimes):
    pass


@breaks("storage.touch", "after touch", offers=(Touching,))
class TouchesRecordsIntoBeing(KeepsTimes):
    def touch(self, names):
        for name in names:
            (self.path / name).touch()


@breaks("storage.uses-listed", "did not move the time", slow=True, offers=(Listing, Touching))
class ListsTheTimeOfTheWrite(KeepsTimes):
    pass


@breaks("storage.uses-renew", "although it was touched", offers=(Expiring, Touching))
class ExpiresWhatIsInUse(KeepsTimes):
    pass
