"""Shared memory that the 3FS daemon reads and writes, and that no crash leaves behind."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from xferkit import Region, Unavailable
from xferkit_plugins.hf3fs.mount import Mount

_SHM = Path("/dev/shm")
_PREFIX = "xferkit-hf3fs-"


class Registration(NamedTuple):
    """The daemon knows the memory while this lives. An iovec does not keep its memory alive."""

    iov: Any
    memory: mmap.mmap

    def is_lost(self) -> bool:
        """Whether the daemon that mapped the memory has ended. Its entry ends with it."""
        try:
            os.lstat(self.iov.link)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTCONN)
        return False


class SharedBuffer:
    """A file in /dev/shm that has a name only while the daemon opens it.

    The daemon pins what it maps, so it is not told before the first transfer. A process that only
    looks keys up never pays for the memory.
    """

    def __init__(self, mount: Mount, nbytes: int) -> None:
        self._mount = mount
        self._path = _SHM / f"{_PREFIX}{uuid.uuid4().hex}"
        self._lock = threading.Lock()  # Guards the two below.
        self._fd: int | None = None
        self._registration: Registration | None = None
        try:
            _sweep()
            room = os.statvfs(_SHM)
            # Touching a page that tmpfs has no room for would kill the process.
            if room.f_blocks and room.f_bavail * room.f_frsize < nbytes:
                raise OSError(errno.ENOSPC, f"{room.f_bavail * room.f_frsize} bytes are free")
            self._create(nbytes)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            raise Unavailable(
                f"cannot put a buffer of {nbytes} bytes in {_SHM} ({error.strerror})",
                "Enlarge it (in Docker, --ipc=host), or ask for less memory.",
            ) from None

    def registration(self) -> Registration | None:
        """None after `close`, and after a failure: a file that lost its name cannot get another."""
        with self._lock:
            if self._fd is not None:
                os.posix_fallocate(self._fd, 0, self.region.nbytes)
                fd, self._fd = self._fd, None
                try:
                    if not os.fstat(fd).st_nlink:
                        _link(fd, self._path)
                    # All that the binding uses of a SharedMemory, whose tracker we do not want.
                    shm = SimpleNamespace(name=self._path.name, buf=self.region.view)
                    iov = self._mount.io.make_iovec(shm, self._mount.point)
                    self._registration = Registration(iov, self._memory)
                finally:
                    self._path.unlink(missing_ok=True)
                    os.close(fd)
            return self._registration

    def close(self) -> None:
        """The memory lasts as long as its region, and as any request that is still in flight."""
        with self._lock:
            self._registration = None
            if self._fd is not None:
                self._path.unlink(missing_ok=True)
                os.close(self._fd)
                self._fd = None

    def _create(self, nbytes: int) -> None:
        try:
            self._fd = os.open(_SHM, os.O_RDWR | os.O_TMPFILE, 0o600)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        os.ftruncate(self._fd, nbytes)
        self._memory = mmap.mmap(self._fd, nbytes)
        self.region = Region(self._memory)
        # Some sandboxes have no nameless files. There the name must go at once.
        if os.fstat(self._fd).st_nlink:
            self.registration()


def registered(mount: Mount, nbytes: int) -> tuple[Region, Registration]:
    """A buffer that the daemon knows at once, and for as long as the registration lives."""
    with contextlib.closing(SharedBuffer(mount, nbytes)) as buffer:
        try:
            registration = buffer.registration()
        except OSError as error:
            raise Unavailable(
                f"cannot register memory with {mount.point} ({error.strerror or error})",
                "Check that hf3fs_fuse_main is running, and shares /dev/shm with this process.",
            ) from None
        assert registration
        return buffer.region, registration


def _link(fd: int, path: Path) -> None:
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Only with a directory descriptor does Python follow the link in /proc.
        os.link(f"/proc/self/fd/{fd}", path.name, dst_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _sweep() -> None:
    """Removes the buffer of any process that was killed in the moment when it had a name."""
    for path in _SHM.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            finally:
                os.close(fd)
