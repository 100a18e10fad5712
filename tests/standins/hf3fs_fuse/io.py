"""The surface of `hf3fs_fuse.io`, with every edge that its source shows."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
import uuid
import weakref
from datetime import timedelta
from pathlib import Path

from hf3fs_fuse.daemon import Request, daemon


def _error(code):
    return OSError(code, os.strerror(code))


def extract_mount_point(path):
    if not isinstance(path, str):
        raise TypeError("the path must be a str")
    if not os.path.exists(path):
        raise RuntimeError(f"boost::filesystem::canonical: No such file or directory: {path}")
    real = Path(os.path.realpath(path))
    return next((str(p) for p in (real, *real.parents) if (p / "3fs-virt").is_dir()), None)


class _File:
    def __init__(self, fd):
        self.fd = os.dup(fd)
        self.access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        self.flying = set()

    def __del__(self, close=os.close):
        close(self.fd)


_mounts = set()


def _on_3fs(fd):
    try:
        path = os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return False
    if not path.startswith(tuple(_mounts)) and (folder := os.path.dirname(path)).startswith("/"):
        if not os.path.exists(folder) or not (mount := extract_mount_point(folder)):
            return False
        _mounts.add(mount + "/")
    return path.startswith("/")


def register_fd(fd, flags=0):
    if not _on_3fs(fd):
        raise _error(errno.EBADF)
    if fd in daemon.files:
        raise _error(errno.EINVAL)
    daemon.files[fd] = _File(fd)


def deregister_fd(fd):
    """Does nothing for a descriptor that is closed, so its number stays bound to the old file."""
    if _on_3fs(fd) and (file := daemon.files.pop(fd, None)) and file.flying:
        daemon.misuse("a file was deregistered with a request in flight")


def force_fsync(fd):
    return 0 if _on_3fs(fd) else -1


class _Mapping:
    def __init__(self, shm, link):
        self.link = link
        with open(f"/dev/shm/{shm.name}", "r+b") as file:
            self.view = memoryview(mmap.mmap(file.fileno(), 0))


class _Slice:
    def __init__(self, mapping, owner, base_off, size):
        self.mapping, self.owner, self.base_off, self.size = mapping, owner, base_off, size
        self.result, self.userdata = 0, None

    def __getitem__(self, span):
        start, stop, step = span.indices(self.size)
        if step != 1:
            raise ValueError("step not 1 when slicing iovec")
        return _Slice(self.mapping, self.owner, self.base_off + start, max(stop - start, 0))


class iovec:
    def __init__(self, shm, link):
        mapping = _Mapping(shm, link)
        os.symlink(f"/dev/shm/{shm.name}", link)
        self.link = link
        self.iov = _Slice(mapping, weakref.ref(self), 0, len(shm.buf))
        weakref.finalize(self, Path(link).unlink, missing_ok=True)

    def __getitem__(self, span):
        return self.iov[span]


def make_iovec(shm, hf3fs_mount_point, block_size=0, numa=-1):
    return iovec(shm, f"{hf3fs_mount_point}/3fs-virt/iovs/{uuid.uuid4()}")


class _Queues:
    """The part of a ring that the daemon sees."""

    def __init__(self, reading):
        self.reading = reading
        self.generation = daemon.generation
        self.changed = threading.Condition()
        self.completed = []
        self.wanted = 0

    def complete(self, request, result):
        if request.piece.owner() is None:
            daemon.misuses.append("an iovec was dropped with a request in flight")
        with self.changed:
            self.completed.append((request.piece, result, request.userdata))
            if len(self.completed) >= self.wanted:
                self.changed.notify()


class ioring:
    def __init__(self, mount, entries, reading, depth):
        link = Path(f"{mount}/3fs-virt/iovs/{uuid.uuid4()}.{'r' if reading else 'w'}{depth}")
        link.symlink_to("/dev/shm/ring")
        weakref.finalize(self, link.unlink, missing_ok=True)
        self._queues = _Queues(reading)
        self._entries, self._depth = entries, depth
        self._prepared = []
        self._taken = 0
        self._user = None

    def _claim(self):
        self._user = self._user or threading.current_thread()
        if self._user is not threading.current_thread():
            daemon.misuse("two threads used one ring")

    def prepare(self, iov, read, fd, off, userdata=None):
        self._claim()
        piece = iov.iov if isinstance(iov, iovec) else iov
        if userdata is None or isinstance(userdata, int):
            daemon.misuse("a shared object was userdata, and its count changes without the GIL")
        if piece.owner() is None:
            daemon.misuse("a slice outlived its iovec")
        if off < 0:
            raise TypeError("the offset must not be negative")
        if read != self._queues.reading or not piece.size:
            raise _error(errno.EINVAL)
        if not (file := daemon.files.get(fd)):
            raise _error(errno.EBADF)
        if file.access == (os.O_WRONLY if read else os.O_RDONLY):
            raise _error(errno.EACCES)
        if self._taken >= self._entries or daemon.chance("eagain", 0.1):
            raise _error(errno.EAGAIN)
        self._taken += 1
        request = Request(self._queues, piece, file, off, userdata)
        file.flying.add(request)
        self._prepared.append(request)
        if daemon.chance("eager", 0.3):
            self.submit()
        return self

    def submit(self):
        self._claim()
        # With a depth, only whole batches of that size ever start.
        count = len(self._prepared) - (len(self._prepared) % self._depth if self._depth > 0 else 0)
        ready, self._prepared = self._prepared[:count], self._prepared[count:]
        daemon.accept(ready)
        return self

    def wait(self, *, max_results=0, min_results=0, timeout=None):
        self._claim()
        if not isinstance(timeout, timedelta | float | None):
            raise TypeError("the timeout must be a timedelta or a float")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        queues = self._queues
        with queues.changed:
            queues.wanted = min_results
            queues.changed.wait_for(lambda: len(queues.completed) >= min_results, seconds)
            most = max(max_results, min_results, 1) * (2 if daemon.chance("surplus", 0.3) else 1)
            done, queues.completed = queues.completed[:most], queues.completed[most:]
        self._taken -= len(done)
        for piece, result, userdata in done:
            piece.result, piece.userdata = result, userdata
        return [piece for piece, _, _ in done]


def make_ioring(
    hf3fs_mount_point, entries, for_read=True, io_depth=0, priority=None, timeout=None, numa=-1
):
    with contextlib.suppress(FileNotFoundError):
        if entries > 0:
            return ioring(hf3fs_mount_point, entries, for_read, io_depth)
    raise _error(errno.EINVAL)
