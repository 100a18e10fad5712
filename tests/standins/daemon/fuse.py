"""The kernel's FUSE protocol, version 7.31, as far as `Files` needs it. See <linux/fuse.h>."""

import contextlib
import ctypes
import errno
import os
import struct
from collections import Counter
from typing import NamedTuple

OPERATIONS = {
    1: "lookup",
    2: "forget",
    3: "getattr",
    4: "setattr",
    5: "readlink",
    6: "symlink",
    9: "mkdir",
    10: "unlink",
    11: "rmdir",
    12: "rename",
    14: "open",
    15: "read",
    16: "write",
    17: "statfs",
    18: "release",
    20: "fsync",
    25: "flush",
    26: "init",
    27: "opendir",
    29: "releasedir",
    35: "create",
    36: "interrupt",
    39: "ioctl",
    42: "forget",
    44: "readdir",
    32: "lock",
    33: "lock",
}
# 3FS's defaults for how long the kernel trusts what it was told.
PRESENT_FOR, ABSENT_FOR = 30, 5

_IN, _OUT = struct.Struct("IIQQIII4x"), struct.Struct("IiQ")
_MAX_WRITE = 1 << 20
# Asynchronous reads, atomic O_TRUNC, big writes, automatic invalidation, readdirplus and max_pages.
_FEATURES = 1 | 1 << 3 | 1 << 5 | 1 << 12 | 1 << 13 | 1 << 22
_FLOCK_IS_OURS = 1 << 10
_INVALIDATE_INODE = 2
_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


class Call(NamedTuple):
    node: int
    thread: int
    body: memoryview

    def numbers(self, layout):
        return struct.unpack_from(layout, self.body)

    def names(self, offset=0):
        return os.fsdecode(bytes(self.body[offset:-1])).split("\0")


class Mount:
    def __init__(self, point, kind, files, levers, timers):
        self._point, self._files, self._levers = os.fsencode(point), files, levers
        self._timers = timers
        # By operation, of those that reach the cluster.
        self.calls, self.most_at_once, self._waiting = Counter(), Counter(), Counter()
        self._buffer = memoryview(bytearray(_MAX_WRITE + 4096))
        self._unanswered = []
        self.fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        options = (
            f"fd={self.fd},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
        )
        if _libc.mount(b"stand-in", self._point, f"fuse.{kind}".encode(), 0, options.encode()):
            raise OSError(ctypes.get_errno(), "cannot mount FUSE; this needs root")

    def unmount(self):
        _libc.umount2(self._point, _MNT_DETACH)

    def serve(self):
        with contextlib.suppress(BlockingIOError):
            for _ in range(16):
                self._answer(os.readv(self.fd, [self._buffer]))

    def _answer(self, size):
        _, opcode, unique, node, _, _, thread = _IN.unpack_from(self._buffer)
        call = Call(node, thread, self._buffer[_IN.size : size])
        name = OPERATIONS.get(opcode, "unknown")
        if name in ("forget", "interrupt"):
            return
        slow = self._files.reaches_cluster(name, call)
        try:
            reply = self._init() if name == "init" else getattr(self._files, name)(call) or b""
            message = _OUT.pack(_OUT.size + len(reply), 0, unique) + reply
        except OSError as error:
            message = _OUT.pack(_OUT.size, -(error.errno or errno.EIO), unique)
        if slow and name in ("flush", "fsync", "ioctl"):  # The file's length is now known.
            self._send(
                _OUT.pack(_OUT.size + 24, _INVALIDATE_INODE, 0), struct.pack("Qqq", node, -1, 0)
            )
        self.calls[name] += slow
        if slow and self._levers.hung:
            self._unanswered.append(message)
        elif slow and self._levers.latency:
            self._waiting[name] += 1
            self.most_at_once[name] = max(self.most_at_once[name], self._waiting[name])
            self._timers.enter(self._levers.latency, 0, self._send_late, [name, message])
        else:
            self._send(message)

    def resume(self):
        while self._unanswered and not self._levers.hung:
            self._send(self._unanswered.pop())

    def _init(self):
        features = _FEATURES | (0 if self._levers.locks else _FLOCK_IS_OURS)
        return struct.pack(
            "4I2H2IH34x", 7, 31, _MAX_WRITE, features, 32, 24, _MAX_WRITE, 10**9, 256
        )

    def _send_late(self, name, message):
        self._waiting[name] -= 1
        self._send(message)

    def _send(self, *parts):
        with contextlib.suppress(FileNotFoundError):  # The kernel no longer waits for it.
            os.writev(self.fd, parts)


def attributes(node, found):
    times = (int(found.st_atime), int(found.st_mtime), int(found.st_ctime), 0, 0, 0)
    owner = (found.st_mode, found.st_nlink, found.st_uid, found.st_gid)
    return struct.pack("6Q10I", node, found.st_size, found.st_blocks, *times, *owner, 0, 4096, 0)


def attributes_reply(node, found):
    return struct.pack("Q8x", PRESENT_FOR) + attributes(node, found)


def entry(node, found):
    return struct.pack("4Q8x", node, 0, PRESENT_FOR, PRESENT_FOR) + attributes(node, found)


def absence():
    return struct.pack("4Q96x", 0, 0, ABSENT_FOR, 0)


def handle(number):
    return struct.pack("Q8x", number)


def directory_entry(node, found, name, following):
    name = os.fsencode(name)
    head = struct.pack("QQII", node, following, len(name), found.st_mode >> 12)
    return entry(node, found) + head + name + bytes(-len(name) % 8)
