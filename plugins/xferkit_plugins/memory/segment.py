"""The shared file: how it is made and placed, and the locks on it. See docs/formats.md.

An `flock` on the file guards the index. A lock on byte n shows that borrower number n is alive, and
all who have the file open share a lock on byte 64. Every lock belongs to an open file, so the
kernel drops them when a process dies.
"""

import contextlib
import ctypes
import errno
import fcntl
import logging
import mmap
import os
import stat
import struct
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from xferkit import (
    ConfigError,
    DeadlineExceeded,
    Region,
    Threads,
    TransferError,
    Unavailable,
    backoff,
)
from xferkit_plugins.memory import limits, migration, numa
from xferkit_plugins.memory.tables import (
    BUSY,
    HEADER,
    MAGIC,
    MAX_BORROWERS,
    MAX_ZONES,
    STATE_AT,
    VERSION,
    ZONE_NODES,
    Geometry,
)

log = logging.getLogger("xferkit")

DEFAULT_CAPACITY = 1 << 30

_FLOCK = struct.Struct("hhqqi4x")
# Whoever has the file open shares a lock on this byte. Each borrower locks one before it.
_IN_USE = MAX_BORROWERS
_CREATION_TIMEOUT = 300.0
# Ranks that start together each have an old segment open for a moment, and so hinder its migration.
_MIGRATION_TIMEOUT = 3.0
_AT_FDCWD, _STATX_INO = -100, 0x100
# Of `struct statx`: the inode, and the device's two numbers.
_STATX = struct.Struct("32xQ96xII112x")

# Its calls keep the GIL. One that gave it up while holding the lock would hold up every process.
_libc = ctypes.PyDLL(None, use_errno=True)
_open_segments: "weakref.WeakSet[Segment]" = weakref.WeakSet()
# A tier that is made again after a removal gets the size that it had, unless one is named.
_sizes_of_removed: dict[bytes, int] = {}


def check() -> None:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux", 'Use storage "file".')


class Segment:
    def __init__(self, path: Path, capacity: int | None, nodes: Sequence[int]) -> None:
        """A new one lies on these NUMA nodes, or with none on those of the GPUs."""
        self.path = path
        self.history_path = _history_of(path)
        self._full_path = os.fsencode(path.absolute())
        self._removed = False
        try:
            with contextlib.ExitStack() as stack:
                self._fd = _open_as_user(path, capacity)
                self._close = weakref.finalize(self, os.close, self._fd)
                stack.callback(self._close)
                _open_segments.add(self)
                found = os.fstat(self._fd)
                if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid():
                    raise ConfigError(f"{path} is not this user's file. Set another memory.name.")
                if not (size := self._ready_size()):
                    usual = _sizes_of_removed.get(self._full_path, DEFAULT_CAPACITY)
                    self.lock(_CREATION_TIMEOUT)
                    size = self._ready_size() or self._create(capacity or usual, nodes)
                    self.unlock()
                if capacity not in (None, size):
                    raise ConfigError(
                        f"{path} has {size} bytes, but memory.capacity is {capacity}. Give all its "
                        "users one capacity, set another memory.name, or remove it with "
                        "`xferkit cache remove`."
                    )
                if migration.is_due(self._fd, size):  # An earlier release has just made it.
                    raise _used_by_earlier_release(path)
                self._size, self._identity = size, (found.st_ino, found.st_dev)
                self.memory = self._map(size)
                stack.pop_all()
        except OSError as error:
            raise Unavailable(
                f"cannot open {path}: {error.strerror or error}",
                "Set memory.directory to a tmpfs that this user can write to.",
            ) from None

    def was_removed(self) -> bool:
        """Whether the path now leads to another file, or to none."""
        with contextlib.suppress(PermissionError):  # This process has given up its rights.
            if not self._removed and _identity_of(self._full_path) != self._identity:
                _sizes_of_removed[self._full_path] = self._size
                self._removed = True
        return self._removed

    def lock(self, timeout: float) -> None:
        """Shuts out every other `Segment` of this file."""
        if not any(self.try_lock() for _ in backoff(timeout, first=10e-6)):
            raise DeadlineExceeded(
                f"another process has kept {self.path} locked for {timeout:g} s. "
                "If it is stopped, continue it or end it."
            )

    def try_lock(self) -> bool:
        if not _libc.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
        if (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
            raise OSError(code, f"cannot lock {self.path}: {os.strerror(code)}")
        return False

    def fileno(self) -> int:
        """A helper process that maps this keeps our loans alive while it may touch them."""
        return self._fd

    def unlock(self) -> None:
        _libc.flock(self._fd, fcntl.LOCK_UN)

    def take_number(self, number: int) -> bool:
        """Shows this object as alive under that number until it is closed, if nobody else is."""
        return _lock_bytes(self._fd, fcntl.F_WRLCK, number, 1)

    def number_is_free(self, number: int) -> bool:
        """Whether no other object has it. False if that cannot be told, as after `close`."""
        lock = ctypes.create_string_buffer(_FLOCK.pack(fcntl.F_WRLCK, 0, number, 1, 0))
        failed = _libc.fcntl(self._fd, fcntl.F_OFD_GETLK, lock)
        return not failed and _FLOCK.unpack_from(lock)[0] == fcntl.F_UNLCK

    def close(self) -> None:
        """The mapping stays for as long as a slot refers to it."""
        self._fd = -1
        self._close()

    def _ready_size(self) -> int:
        if not (header := os.pread(self._fd, HEADER.size, 0)):
            return 0
        magic, version, size = HEADER.unpack(header.ljust(HEADER.size, b"\xff"))
        if magic == MAGIC and version not in (VERSION, migration.OLD_VERSION):
            raise ConfigError(
                f"{self.path} has layout {version}, and this xferkit reads layout {VERSION}. Set "
                "another memory.name, or remove that file. It was not changed."
            )
        if magic != MAGIC or (size and size != os.fstat(self._fd).st_size):
            raise ConfigError(
                f"{self.path} is damaged or not xferkit's. Remove it, or set another memory.name."
            )
        return int(size)

    def _create(self, size: int, nodes: Sequence[int]) -> int:
        try:
            os.ftruncate(self._fd, 0)
            with contextlib.suppress(OSError):
                self.history_path.unlink()  # That of a tier that was removed.
            free = os.fstatvfs(self._fd)
            too_large = free.f_blocks and size > free.f_bavail * free.f_frsize
            if too_large or size > limits.host_available():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if size > (left := limits.container_available()):
                raise Unavailable(
                    f"cannot allocate {size} bytes ({size / 2**30:.2f} GiB): this container's "
                    f"memory limit leaves {left / 2**30:.2f} GiB, and shared memory counts too",
                    "Lower memory.capacity, or raise the limit.",
                )
            os.pwrite(self._fd, HEADER.pack(MAGIC, VERSION, 0), 0)
            os.ftruncate(self._fd, size)
            with self._map(size) as memory:
                zones = _place(memory, nodes)
                self._use_huge_pages(size)
                # All of it now, or a full tmpfs would later kill the process with SIGBUS.
                os.posix_fallocate(self._fd, 0, size)
                words = [node + 1 for node in zones] + [0] * (MAX_ZONES - len(zones))
                ZONE_NODES.pack_into(memory, HEADER.size, *words)
                memory[STATE_AT + 8 * BUSY] = 1  # Its first user builds the index.
        except BaseException as error:
            os.ftruncate(self._fd, 0)
            if isinstance(error, OSError):
                raise Unavailable(
                    f"cannot allocate {size} bytes ({size / 2**30:.2f} GiB) in {self.path.parent}: "
                    f"{error.strerror}",
                    "Lower memory.capacity, or enlarge that file system (in Docker, --shm-size).",
                ) from None
            raise
        os.pwrite(self._fd, HEADER.pack(MAGIC, VERSION, size), 0)
        return size

    def _use_huge_pages(self, size: int) -> None:
        """A disk reads into them several times as fast, and they are quicker to pin."""
        threads, step = Threads("memory", 8), 256 << 20
        with self._reopened() as file, contextlib.ExitStack() as stack:
            stack.callback(threads.close, timeout=1)
            region = Region.map(file.fileno(), size)
            threads.map(
                lambda at: region.use_huge_pages(at, min(at + step, size)), range(0, size, step)
            )

    def _reopened(self) -> IO[bytes]:
        """For mappings, which would keep the locks of their open file alive."""
        return open(f"/proc/self/fd/{self._fd}", "r+b", buffering=0)

    def _map(self, size: int) -> mmap.mmap:
        with self._reopened() as file:
            memory = mmap.mmap(file.fileno(), size)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory


def is_made(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # Opening it explains any other error.


def remove(path: Path) -> int:
    """Gives the bytes that it freed. It refuses a tier that is in use, since its users would make
    it anew."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not _lock_bytes(fd, fcntl.F_WRLCK, 0, _IN_USE + 1):
                raise TransferError(
                    f"{path} is in use. Stop its servers first, or empty it with "
                    "`xferkit cache purge --all`."
                )
            _history_of(path).unlink(missing_ok=True)
            path.unlink()
            return os.fstat(fd).st_size
        finally:
            os.close(fd)
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise Unavailable(
            f"cannot remove {path}: {error.strerror}", "Run this as the user that owns it."
        ) from None


def _place(memory: mmap.mmap, nodes: Sequence[int]) -> list[int]:
    """Gives the node of each zone. Only nodes that the user has named must be had."""
    geometry = Geometry(len(memory), nodes or numa.gpu_nodes())
    try:
        numa.place(memory, geometry)
    except OSError as error:
        problem = f"cannot place memory on {error.strerror}: {os.strerror(error.errno or 0)}"
        if nodes:
            raise ConfigError(f"{problem}. Change or remove memory.numa_node.") from None
        if geometry.zones > 1:
            log.warning("%s. In Docker, pass --cap-add SYS_NICE.", problem)
        return []
    return geometry.nodes


def _identity_of(path: bytes) -> tuple[int, int] | None:
    """A file's inode and device, or None if it is absent. `os.stat` gives up the GIL, so it is
    only asked when `statx` fails."""
    found = ctypes.create_string_buffer(_STATX.size)
    if not _libc.statx(_AT_FDCWD, path, 0, _STATX_INO, found):
        inode, major, minor = _STATX.unpack(found.raw)
        return inode, os.makedev(major, minor)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_dev


def _open_as_user(path: Path, capacity: int | None) -> int:
    """Opens the file, and keeps `remove` away. If that is at work, it waits and makes a new one.
    A segment of an earlier release is migrated, once nobody else has it open."""
    began = time.monotonic()
    for _ in backoff(_CREATION_TIMEOUT):
        with contextlib.ExitStack() as stack:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, fd)
            if os.fstat(fd).st_uid == os.geteuid() and migration.is_due(fd, capacity):
                migrated = _lock_bytes(fd, fcntl.F_WRLCK, 0, _IN_USE + 1) and migration.begin(fd)
                if not migrated and time.monotonic() - began > _MIGRATION_TIMEOUT:
                    raise _used_by_earlier_release(path)
            elif _lock_bytes(fd, fcntl.F_RDLCK, _IN_USE, 1) and os.fstat(fd).st_nlink:
                stack.pop_all()
                return fd
    raise OSError(errno.EBUSY, "it is being removed")


def _used_by_earlier_release(path: Path) -> Unavailable:
    return Unavailable(
        f"{path} has the layout of an earlier xferkit, and another process still has it open",
        "Stop the servers of that release, and its records are kept. Or set another memory.name.",
    )


def _lock_bytes(fd: int, kind: int, start: int, length: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _history_of(path: Path) -> Path:
    return path.with_name(path.name.replace("-memory-", "-history-", 1))


def _leave_locks_to_parent() -> None:
    for segment in list(_open_segments):
        segment.close()


os.register_at_fork(after_in_child=_leave_locks_to_parent)
