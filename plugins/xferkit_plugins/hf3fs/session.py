"""All that lasts as long as one run of the 3FS daemon: rings, registered memory and open files."""

import contextlib
import ctypes
import errno
import itertools
import os
import queue
import stat
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from xferkit import RecordDirectory, Region, Slot, Threads
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import DAEMON_ENDED, Mount
from xferkit_plugins.hf3fs.ring import IoRing, RingEntry

T = TypeVar("T")
R = TypeVar("R")
# The size of a file, None if there is none, or why it could not be moved.
IoResult = int | Exception | None

# Files go to a ring in groups. A group's bytes fit four of the core's largest records, and its
# files are few, since each takes two descriptors.
_GROUP_BYTES = 4 * ((4 << 20) + 4096)
_GROUP_FILES = 16
# Opening a file that the kernel has in its cache takes less than this, and needs no other thread.
_CACHED_OPEN = 1e-3
# Non-blocking, so that a pipe under a record's name cannot hang the open.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _OpenFile(NamedTuple):
    fd: int
    # Only as much of the caller's slot as the file fills.
    slot: Slot


class _Way:
    """What reads have to themselves, and writes likewise, so that neither holds up the other."""

    def __init__(self, reading: bool, rings: int, threads: int) -> None:
        self.reading = reading
        self.rings: list[IoRing] = []
        self.groups = Threads("hf3fs-group", 2 * rings)
        self.files = Threads("hf3fs-file", threads)
        # Offsets in the session's buffer, each with room for one group.
        self.free_room: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(rings, 2 * rings) if reading else range(rings):
            self.free_room.put(number * _GROUP_BYTES)

    def each(self, action: Callable[[T], R], items: Sequence[T]) -> list[R | Exception]:
        def attempt(item: T) -> R | Exception:
            try:
                return action(item)
            except OSError as error:
                return error.with_traceback(None)  # It would keep the session's memory registered.

        return self.files.map(attempt, items, if_slower_than=_CACHED_OPEN if self.reading else 0)


class MountSession:
    """Moves whole files to and from slots. Slots outside `pool` are copied through a buffer."""

    def __init__(
        self, mount: Mount, directory: RecordDirectory, rings: int, entries: int, threads: int
    ) -> None:
        self.mount = mount
        self._directory = directory
        self.pool: Buffer | None = None
        self.copied_bytes = 0
        self._turn = itertools.count()
        self._reads, self._writes = (_Way(reading, rings, threads) for reading in (True, False))
        self._buffer: Buffer | None = Buffer(mount, 2 * rings * _GROUP_BYTES)
        try:
            for way in [self._reads, self._writes] * rings:
                way.rings.append(IoRing(mount, entries, self._buffer, reading=way.reading))
            self._check_memory()
        except BaseException:
            self.close()
            raise

    @property
    def rings(self) -> list[IoRing]:
        return self._reads.rings + self._writes.rings

    @property
    def lost(self) -> bool:
        return any(ring.lost for ring in self.rings) or self.mount.is_replaced()

    def allocate_pool(self, nbytes: int) -> Region:
        pool = self.pool = Buffer(self.mount, nbytes)
        self._check_memory()
        return pool.region

    def move(self, files: Sequence[tuple[str, Slot]], *, reading: bool) -> list[IoResult]:
        """Reads or creates each file."""
        way = self._reads if reading else self._writes
        groups: list[list[tuple[str, Slot]]] = []
        room = 0
        copying = not self._are_in_pool([slot for _, slot in files])
        for path, slot in files:
            if not groups or (copying and slot.nbytes > room) or len(groups[-1]) == _GROUP_FILES:
                groups.append([])
                room = _GROUP_BYTES
            groups[-1].append((path, slot))
            room -= slot.nbytes
        moved = way.groups.map(lambda group: self._move_group(way, group), groups)
        outcomes = list(itertools.chain.from_iterable(moved))
        for outcome in outcomes:
            if isinstance(outcome, OSError) and outcome.errno in DAEMON_ENDED:
                raise OSError(*outcome.args)
        return outcomes

    def close(self, timeout: float = 0) -> None:
        """What a request in flight still uses is released when that ends."""
        deadline = time.monotonic() + timeout
        self.pool = self._buffer = None
        for way in (self._reads, self._writes):
            for close in [*(ring.close for ring in way.rings), way.groups.close, way.files.close]:
                close(max(deadline - time.monotonic(), 0))

    def _check_memory(self) -> None:
        """Raises unless the daemon can use all that was registered. It reads from the one file that
        every store has."""
        with contextlib.suppress(FileNotFoundError):
            fd = self.mount.register(os.open(self._directory.root / "xferkit-store.json", _READ))
            try:
                for buffer in filter(None, (self._buffer, self.pool)):
                    self._reads.rings[0].check_memory(buffer, fd)
            finally:
                self.mount.close(fd, written=False)

    def _move_group(self, way: _Way, group: list[tuple[str, Slot]]) -> list[IoResult]:
        opened = way.each(self._open if way.reading else self._create, group)
        files = [one for one in opened if isinstance(one, _OpenFile)]
        try:
            results = self._transfer(way, files) if files else []
        finally:
            errors = way.each(lambda f: self.mount.close(f.fd, written=not way.reading), files)
        outcomes: list[IoResult] = []
        for file, result, error in zip(files, results, errors, strict=True):
            if result < 0:
                outcomes.append(OSError(-result, os.strerror(-result)))
            elif way.reading:
                outcomes.append(result)
            elif result < file.slot.nbytes:
                outcomes.append(OSError(errno.EIO, "3FS took only part of a record"))
            else:
                outcomes.append(error or result)
        return [outcomes.pop(0) if isinstance(one, _OpenFile) else one for one in opened]

    def _open(self, file: tuple[str, Slot]) -> _OpenFile | int | None:
        path, slot = file
        try:
            fd = os.open(path, _READ)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                return None
            raise
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, fd)
            # This needs no round trip, since the lookup has just brought the attributes.
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                return None
            if not 0 < found.st_size <= slot.nbytes:
                return found.st_size
            stack.pop_all()
        return _OpenFile(self.mount.register(fd), slot.cut(0, found.st_size))

    def _create(self, file: tuple[str, Slot]) -> _OpenFile:
        path, slot = file
        return _OpenFile(self.mount.register(self._directory.create(path)), slot)

    def _are_in_pool(self, slots: Sequence[Slot]) -> bool:
        return (pool := self.pool) is not None and all(slot.region is pool.region for slot in slots)

    def _transfer(self, way: _Way, files: list[_OpenFile]) -> list[int]:
        pool, buffer = self.pool, self._buffer
        if pool and self._are_in_pool([slot for _, slot in files]):
            return self._run(way, pool, [RingEntry(fd, 0, s.offset, s.nbytes) for fd, s in files])
        if buffer is None or sum(slot.nbytes for _, slot in files) > _GROUP_BYTES:
            return [-errno.EFBIG if buffer else -errno.ECANCELED] * len(files)
        room, base = way.free_room.get(), buffer.region.address
        try:
            offsets = list(itertools.accumulate((s.nbytes for _, s in files), initial=room))
            self.copied_bytes += offsets.pop() - room
            places = list(zip(files, offsets, strict=True))
            if not way.reading:
                for (_, slot), at in places:
                    ctypes.memmove(base + at, slot.address, slot.nbytes)
            results = self._run(
                way, buffer, [RingEntry(fd, 0, at, s.nbytes) for (fd, s), at in places]
            )
            if way.reading:
                for ((_, slot), at), result in zip(places, results, strict=True):
                    ctypes.memmove(slot.address, base + at, max(result, 0))
            return results
        finally:
            way.free_room.put(room)

    def _run(self, way: _Way, buffer: Buffer, requests: list[RingEntry]) -> list[int]:
        first = next(self._turn) % len(way.rings)
        ring = min(way.rings[first:] + way.rings[:first], key=lambda ring: ring.load)
        batch = ring.start(buffer, requests)
        # The core has the deadline, and keeps the slots in quarantine until this returns.
        batch.done.wait()
        return [result or 0 for result in batch.results]
