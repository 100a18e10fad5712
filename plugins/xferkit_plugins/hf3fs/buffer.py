"""Shared memory that the 3FS daemon reads and writes, and that no crash leaves behind."""

import contextlib
import errno
import fcntl
import mmap
import os
import uuid
from pathlib import Path
from types import SimpleNamespace

from xferkit import Region, Unavailable
from xferkit_plugins.hf3fs.mount import Mount

_SHM = Path("/dev/shm")
_PREFIX = "xferkit-hf3fs-"


class Buffer:
    """A file in /dev/shm that has a name only until the daemon has mapped it.

    The daemon knows the memory while this object lives, so whatever has a request in flight must
    hold it. The memory itself lasts as long as its region.
    """

    def __init__(self, mount: Mount, nbytes: int) -> None:
        path = _SHM / f"{_PREFIX}{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            try:
                _sweep()
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                stack.callback(os.close, fd)
                stack.callback(path.unlink, missing_ok=True)
                fcntl.flock(fd, fcntl.LOCK_SH)
                _commit(fd, nbytes)
                self.region = Region(mmap.mmap(fd, nbytes))
            except OSError as error:
                raise Unavailable(
                    f"cannot put a buffer of {nbytes} bytes in {_SHM} ({error.strerror})",
                    "Enlarge it (in Docker, --ipc=host), or ask for less memory.",
                ) from None
            try:
                # All that the binding uses of a SharedMemory, whose tracker we do not want.
                shm = SimpleNamespace(name=path.name, buf=self.region.view)
                self.iov = mount.on_own_thread(mount.io.make_iovec, shm, mount.point)
                self._mount = mount
            except OSError as error:
                raise Unavailable(
                    f"cannot register memory with {mount.point} ({error.strerror or error})",
                    "Check that hf3fs_fuse_main is running, and shares /dev/shm with this process.",
                ) from None

    def is_lost(self) -> bool:
        """Whether the daemon that mapped the memory has ended. Its entry ends with it."""
        return self._mount.has_forgotten(self.iov.link)


def _commit(fd: int, nbytes: int) -> None:
    """Takes the pages now: touching one that tmpfs has no room for would kill the process."""
    room = os.fstatvfs(fd)
    # Or a hopeless request would take all the memory that there is before it failed.
    if room.f_blocks and room.f_bavail * room.f_frsize < nbytes:
        raise OSError(errno.ENOSPC, f"{room.f_bavail * room.f_frsize} bytes are free")
    os.ftruncate(fd, nbytes)
    os.posix_fallocate(fd, 0, nbytes)


def _sweep() -> None:
    """Removes the buffer of any process that was killed in the moment when it had a name."""
    for path in _SHM.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                # The maker of an empty one may be about to lock it.
                if os.fstat(fd).st_size:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            finally:
                os.close(fd)
