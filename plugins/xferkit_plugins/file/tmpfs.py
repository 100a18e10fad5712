"""Batched reads on tmpfs, through the C library's POSIX AIO.

A read there is a plain copy. Python's threads would spend longer passing the GIL around than
copying, and the C library's do not need it. Nothing else here can wait, so it keeps the GIL.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from xferkit import Slot

_TMPFS_MAGIC = 0x01021994
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
# glibc's `struct aiocb`: the descriptor, the buffer, its size, and how to notify.
_REQUEST = struct.Struct("=i12xQQ12xi120x")
_SIGEV_NONE = _LIO_NOWAIT = 1
_MAX_OPEN = 64

_quick, _slow = ctypes.PyDLL(None), ctypes.CDLL(None)
# A forked child would wait for the threads of the process that first used them.
_users: list[int] = []


def serves(path: Path) -> bool:
    if platform.libc_ver()[0] != "glibc" or sys.maxsize < 1 << 32:
        return False
    ctypes.CDLL("librt.so.1", ctypes.RTLD_GLOBAL)  # Before glibc 2.34, AIO was there.
    statfs = (ctypes.c_long * 32)()
    return not _slow.statfs(os.fsencode(path), statfs) and statfs[0] == _TMPFS_MAGIC


def read(paths: Sequence[str], slots: Sequence[Slot]) -> list[bool]:
    """Says for each file whether it had exactly its slot's size, and has been read."""
    if not _users:
        _users.append(os.getpid())
    if _users[0] != os.getpid():
        return [False] * len(paths)
    batches = (slice(at, at + _MAX_OPEN) for at in range(0, len(paths), _MAX_OPEN))
    return [done for batch in batches for done in _read(paths[batch], slots[batch])]


def _read(paths: Sequence[str], slots: Sequence[Slot]) -> list[bool]:
    memory = ctypes.create_string_buffer(_REQUEST.size * len(paths))
    requests: dict[int, ctypes.c_void_p] = {}
    fds = [_quick.open(os.fsencode(path), _OPEN) for path in paths]
    try:
        for index, (fd, slot) in enumerate(zip(fds, slots, strict=True)):
            if _quick.lseek(fd, ctypes.c_long(0), os.SEEK_END) == slot.nbytes:
                at = index * _REQUEST.size
                _REQUEST.pack_into(memory, at, fd, slot.address, slot.nbytes, _SIGEV_NONE)
                requests[index] = ctypes.c_void_p(ctypes.addressof(memory) + at)
        listed = (ctypes.c_void_p * len(requests))(*requests.values())
        _slow.lio_listio(_LIO_NOWAIT, listed, len(listed), None)  # Each request has its own result.
    finally:
        for request in reversed(requests.values()):
            while _quick.aio_error(request) == errno.EINPROGRESS:
                _slow.aio_suspend(ctypes.byref(request), 1, None)
        for fd in fds:
            _quick.close(fd)
    sizes = {index: _quick.aio_return(request) for index, request in requests.items()}
    return [sizes.get(index) == slot.nbytes for index, slot in enumerate(slots)]
