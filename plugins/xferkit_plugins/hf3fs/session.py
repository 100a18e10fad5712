"""All that lasts as long as one run of the 3FS daemon: rings, registered memory and open files."""

import contextlib
import ctypes
import errno
import itertools
import os
import queue
import stat
from collections.abc import Iterator

from xferkit import Slot
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import Mount
from xferkit_plugins.hf3fs.ring import Request, Ring

# A record whose slot the daemon does not know passes through a cell. This size fits the largest
# that the core makes, and a larger one passes in pieces.
_CELL_BYTES = (4 << 20) + 4096
_CELLS_PER_RING = 4
# Non-blocking, so that a pipe under a record's name cannot hang the open.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Session:
    """Moves whole files to and from slots. Each direction has its own rings and cells, so that
    stuck writes hold up no read."""

    def __init__(self, mount: Mount, rings: int, entries: int) -> None:
        self.mount = mount
        self.pool: Buffer | None = None
        self.rings: list[Ring] = []
        self.copied_bytes = 0
        self._turn = itertools.count()
        cells = rings * _CELLS_PER_RING
        self._cells: Buffer | None = Buffer(mount, 2 * cells * _CELL_BYTES)
        self._free_cells: dict[bool, queue.SimpleQueue[int]] = {}
        for reading in (False, True):
            self._free_cells[reading] = queue.SimpleQueue()
            for number in range(cells):
                self._free_cells[reading].put((reading * cells + number) * _CELL_BYTES)
        try:
            for reading in [True] * rings + [False] * rings:
                self.rings.append(Ring(mount, entries, self._cells, reading=reading))
        except BaseException:
            self.close()
            raise
        self._rings = {True: self.rings[:rings], False: self.rings[rings:]}

    @property
    def lost(self) -> bool:
        return any(ring.lost for ring in self.rings) or self.mount.is_replaced()

    def check_memory(self, path: str) -> None:
        """Raises unless the daemon can use all that was registered. It reads from this file."""
        with contextlib.suppress(FileNotFoundError), self._registered(os.open(path, _READ)) as fd:
            for buffer in filter(None, (self._cells, self.pool)):
                self._rings[True][0].check_memory(buffer, fd)

    def read(self, path: str, slot: Slot) -> int | None:
        """Gives the size of the file, or None if there is none."""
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
        with self._registered(fd):
            return self._move(fd, slot.cut(0, found.st_size), reading=True)

    def write(self, path: str, slot: Slot) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with self._registered(fd, written=True):
            if self._move(fd, slot, reading=False) < slot.nbytes:
                raise OSError(errno.EIO, "3FS took only part of a record")

    def close(self) -> None:
        """What a request in flight still uses is released when that ends."""
        for ring in self.rings:
            ring.close(timeout=0)
        self.pool = self._cells = None

    @contextlib.contextmanager
    def _registered(self, fd: int, *, written: bool = False) -> Iterator[int]:
        self.mount.register(fd)
        try:
            yield fd
        finally:
            self.mount.close(fd, written=written)

    def _move(self, fd: int, slot: Slot, *, reading: bool) -> int:
        if (pool := self.pool) and slot.region is pool.region:
            return self._run(pool, Request(fd, 0, slot.offset, slot.nbytes), reading)
        if (buffer := self._cells) is None:
            raise OSError(errno.ECANCELED, "the session is closed")
        cell = self._free_cells[reading].get()
        ours, done = buffer.region.address + cell, 0
        try:
            while nbytes := min(slot.nbytes - done, _CELL_BYTES):
                if not reading:
                    ctypes.memmove(ours, slot.address + done, nbytes)
                moved = self._run(buffer, Request(fd, done, cell, nbytes), reading)
                if reading:
                    ctypes.memmove(slot.address + done, ours, moved)
                done += moved
                if moved < nbytes:
                    break
        finally:
            self._free_cells[reading].put(cell)
        self.copied_bytes += done
        return done

    def _run(self, buffer: Buffer, request: Request, reading: bool) -> int:
        rings = self._rings[reading]
        first = next(self._turn) % len(rings)
        ring = min(rings[first:] + rings[:first], key=lambda ring: ring.load)
        batch = ring.start(buffer, [request])
        # The core has the deadline, and keeps the slot in quarantine until this returns.
        batch.done.wait()
        if (result := batch.results[0] or 0) < 0:
            raise OSError(-result, os.strerror(-result))
        return result
