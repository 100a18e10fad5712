"""The surface of `hf3fs_fuse.io`, with every edge that its source shows.

Where the real binding makes a system call with the GIL held, so does this one, through `_libc`.
"""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import json
import os
import random
import select
import socket
import threading
import time
import uuid
import weakref
from datetime import timedelta
from pathlib import Path

_libc = ctypes.PyDLL(None, use_errno=True)
_MAGIC_IOCTL, _FSYNC_IOCTL, _MAGIC = 0x80046802, 0x8004680B, 0x8F3F5FFF
_AT_EMPTY_PATH, _AT_STATX_DONT_SYNC, _STATX_INO = 0x1000, 0x4000, 0x100

# By descriptor number, both the caller's and its duplicate. Closing one does not remove it.
registered = {}
# A descriptor for each mount that the process has ever made a ring on. It is never closed.
_signs_of_life = {}
_serial = itertools.count()


class Misuse(AssertionError):
    """A use of the binding that would corrupt memory or data on real 3FS."""


def _error(code):
    return OSError(code, os.strerror(code))


def _ioctl(fd, command):
    result = ctypes.c_uint32()
    return None if _libc.ioctl(fd, ctypes.c_ulong(command), ctypes.byref(result)) else result.value


def extract_mount_point(path):
    if not isinstance(path, str):
        raise TypeError("the path must be a str")
    rows = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    points = [row[4] for row in rows if row[-3] == "fuse.hf3fs"]
    points = [one for one in points if not _libc.access(f"{one}/3fs-virt".encode(), os.F_OK)]
    real = ctypes.create_string_buffer(4096)
    if _libc.access(os.fsencode(path), os.F_OK):
        raise RuntimeError(f"boost::filesystem::canonical: {os.strerror(ctypes.get_errno())}")
    _libc.realpath(os.fsencode(path), real)
    return next((one for one in points if Path(os.fsdecode(real.value)).is_relative_to(one)), None)


class _File:
    def __init__(self, fd):
        self.duplicate = _libc.dup(fd)
        self.access = _libc.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        found = (ctypes.c_uint64 * 32)()
        _libc.statx(fd, b"", _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC, _STATX_INO, found)
        self.node = found[4]
        self.flying = {}


def register_fd(fd, flags=0):
    if _ioctl(fd, _MAGIC_IOCTL) != _MAGIC:
        raise _error(errno.EBADF)
    if fd in registered:
        raise _error(errno.EINVAL)
    if (file := _File(fd)).duplicate in registered:
        _libc.close(file.duplicate)
        raise _error(errno.EINVAL)
    registered[fd] = registered[file.duplicate] = file


def deregister_fd(fd):
    """Does nothing if the descriptor is closed or its daemon has died. Closing the duplicate makes
    the cluster work out the length of a file that was written."""
    if _ioctl(fd, _MAGIC_IOCTL) == _MAGIC and (file := registered.pop(fd, None)):
        del registered[file.duplicate]
        for ring in list(file.flying.values()):
            ring.tell(misuse="a file was deregistered with a request in flight")
        _libc.close(file.duplicate)


def force_fsync(fd):
    return -1 if _ioctl(fd, _FSYNC_IOCTL) is None else 0


class _Slice:
    def __init__(self, name, owner, base_off, size):
        self.name, self.owner, self.base_off, self.size = name, owner, base_off, size
        self.result, self.userdata = 0, None

    def __getitem__(self, span):
        start, stop, step = span.indices(self.size)
        if step != 1:
            raise ValueError("step not 1 when slicing iovec")
        return _Slice(self.name, self.owner, self.base_off + start, max(stop - start, 0))


class iovec:
    def __init__(self, name, link, size):
        self.link = link
        self.iov = _Slice(name, weakref.ref(self), 0, size)

    def __del__(self, unlink=os.unlink):
        with contextlib.suppress(OSError):  # The real one prints this error.
            unlink(self.link)

    def __getitem__(self, span):
        return self.iov[span]


def make_iovec(shm, hf3fs_mount_point, block_size=0, numa=-1):
    name = str(uuid.uuid4())
    os.symlink(f"/dev/shm/{shm.name}", link := f"{hf3fs_mount_point}/3fs-virt/iovs/{name}")
    return iovec(name, link, len(shm.buf))


class _Link:
    """A ring's way to its daemon. As with shared memory, nothing shows that the daemon has died."""

    def __init__(self, address):
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self._socket.close)
        self._socket.connect(address)
        self._unread, self._dead = b"", False

    def tell(self, **message):
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def listen(self, seconds):
        poll = select.poll()
        if not self._dead:
            poll.register(self._socket, select.POLLIN)
        data = b""
        if poll.poll(None if seconds is None else seconds * 1000):
            with contextlib.suppress(ConnectionError):
                data = self._socket.recv(1 << 20)
            self._dead = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(json.loads, lines))


class ioring:
    def __init__(self, mount, entries, reading, depth):
        folder = f"{mount}/3fs-virt/iovs"
        link = f"{folder}/{uuid.uuid4()}.{'r' if reading else 'w'}{depth}".encode()
        memory = Path(f"/dev/shm/hf3fs-iov-{uuid.uuid4()}")
        memory.write_bytes(bytes(4096))
        failed = _libc.symlink(bytes(memory), link) and ctypes.get_errno()
        memory.unlink()
        if failed:
            raise _error(failed)
        weakref.finalize(self, _libc.unlink, link).atexit = False
        if mount not in _signs_of_life:
            _signs_of_life[mount] = _libc.open(folder.encode(), os.O_DIRECTORY)
        self._daemon = _Link(os.readlink(f"{folder}/submit-ios"))
        (hello,) = self._daemon.listen(None)
        self._random = hello["seed"] and random.Random(hello["seed"])
        self._name = f"{os.getpid()}/{next(_serial)}"
        self._entries, self._reading, self._depth = entries, reading, depth
        self._prepared, self._completed, self._flying = [], [], {}
        self._user = None

    def _misuse(self, what):
        self._daemon.tell(misuse=what)
        raise Misuse(what)

    def _chance(self, fault, odds):
        if happens := self._random and self._random.random() < odds:
            self._daemon.tell(fault=fault)
        return happens

    def _claim(self):
        self._user = self._user or threading.current_thread()
        if self._user is not threading.current_thread():
            self._misuse("two threads used one ring")

    def prepare(self, iov, read, fd, off, userdata=None):
        self._claim()
        piece = iov.iov if isinstance(iov, iovec) else iov
        if userdata is None or isinstance(userdata, int):
            self._misuse("a shared object was userdata, and its count changes without the GIL")
        if piece.owner() is None:
            self._misuse("a slice outlived its iovec")
        if off < 0:
            raise TypeError("the offset must not be negative")
        if read != self._reading or not piece.size:
            raise _error(errno.EINVAL)
        if not (file := registered.get(fd)):
            raise _error(errno.EBADF)
        if file.access == (os.O_WRONLY if read else os.O_RDONLY):
            raise _error(errno.EACCES)
        if len(self._flying) >= self._entries or self._chance("eagain", 0.1):
            raise _error(errno.EAGAIN)
        index = next(_serial)
        self._flying[index], file.flying[index] = (piece, file, userdata), self._daemon
        memory = {"memory": piece.name, "offset": piece.base_off, "nbytes": piece.size}
        place = {"node": file.node, "position": off}
        self._prepared.append(
            {"ring": self._name, "index": index, "reading": read} | memory | place
        )
        if self._chance("eager", 0.3):
            self.submit()
        return self

    def submit(self):
        self._claim()
        # With a depth, only whole batches of that size ever start.
        count = len(self._prepared) - (len(self._prepared) % self._depth if self._depth > 0 else 0)
        ready, self._prepared = self._prepared[:count], self._prepared[count:]
        for request in ready:
            self._daemon.tell(**request)
        return self

    def wait(self, *, max_results=0, min_results=0, timeout=None):
        self._claim()
        if not isinstance(timeout, timedelta | float | None):
            raise TypeError("the timeout must be a timedelta or a float")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = time.monotonic() + (1e6 if seconds is None else seconds)
        if not min_results:
            self._completed += self._daemon.listen(0)
        while len(self._completed) < min_results and (left := deadline - time.monotonic()) > 0:
            self._completed += self._daemon.listen(left)
        most = max(max_results, min_results, 1)
        most *= 2 if self._completed and self._chance("surplus", 0.3) else 1
        done, self._completed = self._completed[:most], self._completed[most:]
        return [self._complete(**completion) for completion in done]

    def _complete(self, index, result):
        piece, file, userdata = self._flying.pop(index)
        del file.flying[index]
        if piece.owner() is None:
            self._daemon.tell(misuse="an iovec was dropped with a request in flight")
        piece.result, piece.userdata = result, userdata
        return piece


def make_ioring(
    hf3fs_mount_point, entries, for_read=True, io_depth=0, priority=None, timeout=None, numa=-1
):
    if entries <= 0:
        raise _error(errno.EINVAL)
    return ioring(hf3fs_mount_point, entries, for_read, io_depth)
