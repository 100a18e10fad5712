"""The file system: each method answers the FUSE operation of its name, from a backing directory."""

import contextlib
import errno
import itertools
import os
import struct
import time

import fuse

_ROOT = 1
_MAGIC_IOCTL, _FSYNC_IOCTL, _MAGIC = 0x80046802, 0x8004680B, 0x8F3F5FFF
_MODE, _GID, _SIZE, _MTIME, _MTIME_NOW = 1, 4, 8, 32, 256
_METADATA = {
    "lookup",
    "getattr",
    "setattr",
    "statfs",
    "create",
    "mkdir",
    "unlink",
    "rmdir",
    "rename",
}


def _error(code):
    return OSError(code, os.strerror(code))


class Files:
    """A node stands for one inode, as on any network file system. So a host that has a name in its
    cache goes on seeing the old file after another host has replaced it."""

    def __init__(self, backing, scratch, levers, timers, rings):
        self._levers, self._timers, self._rings = levers, timers, rings
        self._virtual, self._iovs = f"{scratch}/3fs-virt", f"{scratch}/3fs-virt/iovs"
        self._trash = f"{backing}/.trash"
        os.makedirs(self._iovs)
        os.makedirs(self._trash, exist_ok=True)
        os.symlink(rings.address, f"{self._iovs}/submit-ios")
        self._paths = {_ROOT: (backing, os.stat(backing).st_ino)}
        self._nodes = {}
        self._serial = itertools.count(_ROOT + 1)
        self._listings = {}
        self.handles = {}  # The node of each open descriptor.
        self.written = set()  # Nodes whose length the cluster does not know yet.

    def reaches_cluster(self, name, call):
        if self._paths.get(call.node, ("",))[0].startswith(self._virtual):
            return False
        match name:
            case "flush" | "fsync":
                return call.node in self.written
            case "open":
                return bool(call.numbers("I")[0] & os.O_ACCMODE)
            case "readdir":
                return call.numbers("QQ")[1] == 0
            case "ioctl":
                return call.numbers("QII")[2] == _FSYNC_IOCTL
        return name in _METADATA

    def path(self, node):
        path, inode = self._paths[node]
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.lstat(path).st_ino == inode:
                return path
        if not self._levers.stale and os.path.exists(removed := f"{self._trash}/{inode}"):
            return removed
        raise _error(errno.ESTALE)

    def unknown(self, call):
        raise _error(errno.ENOSYS)

    def lock(self, call):
        raise _error(errno.ENOLCK)

    def lookup(self, call):
        is_virtual = (call.node, *call.names()) == (_ROOT, "3fs-virt")
        try:
            return fuse.entry(*self._node(self._virtual if is_virtual else self._child(call)))
        except FileNotFoundError:
            return fuse.absence()

    def getattr(self, call):
        found = os.lstat(self.path(call.node))
        return fuse.attributes_reply(call.node, found)

    def setattr(self, call):
        valid, size, mtime, mode, gid = call.numbers("I12xQ16xQ20xI8xI")
        path = self.path(call.node)
        if valid & _GID:
            os.chown(path, -1, gid)
        if valid & _MODE:
            os.chmod(path, mode & 0o7777)
        if valid & _SIZE:
            os.truncate(path, size)
        if valid & _MTIME:
            os.utime(path, (int(time.time()) if valid & _MTIME_NOW else mtime,) * 2)
        return fuse.attributes_reply(call.node, os.lstat(path))

    def statfs(self, call):
        disk = os.statvfs(self._trash)
        counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
        return struct.pack("5Q3I28x", *counts, disk.f_frsize, 255, disk.f_frsize)

    def readlink(self, call):
        return os.fsencode(os.readlink(self.path(call.node)))

    def symlink(self, call):
        name, target = call.names()
        if (folder := self.path(call.node)) == self._iovs:
            self._rings.register(name, target, call.thread)
        os.symlink(target, f"{folder}/{name}")
        return fuse.entry(*self._node(f"{folder}/{name}"))

    def mkdir(self, call):
        os.mkdir(path := self._child(call, 8), call.numbers("I")[0])
        return fuse.entry(*self._node(path))

    def rmdir(self, call):
        os.rmdir(self._child(call))

    def unlink(self, call):
        if self.path(call.node) == self._iovs:
            self._rings.deregister(*call.names())
        self._keep_for_a_while(path := self._child(call))
        os.unlink(path)

    def rename(self, call):
        old, new = call.names(8)
        source, target = f"{self.path(call.node)}/{old}", f"{self.path(*call.numbers('Q'))}/{new}"
        self._keep_for_a_while(target)
        inode = os.lstat(source).st_ino
        os.rename(source, target)
        if node := self._nodes.pop((source, inode), None):
            self._nodes[target, inode], self._paths[node] = node, (target, inode)

    def create(self, call):
        flags, mode = call.numbers("II")
        path = self._child(call, 16)
        fd = os.open(path, flags & (os.O_EXCL | os.O_TRUNC) | os.O_CREAT | os.O_RDWR, mode)
        node, found = self._node(path)
        self.handles[fd] = node
        return fuse.entry(node, found) + fuse.handle(fd)

    def open(self, call):
        fd = os.open(self.path(call.node), call.numbers("I")[0] & os.O_TRUNC | os.O_RDWR)
        self.handles[fd] = call.node
        return fuse.handle(fd)

    def read(self, call):
        fd, offset, size = call.numbers("QQI")
        if self._levers.stale:
            self.path(call.node)
        return os.pread(fd, size, offset)

    def write(self, call):
        fd, offset = call.numbers("QQ")
        self.written.add(call.node)
        return struct.pack("I4x", os.pwrite(fd, call.body[40:], offset))

    def flush(self, call):
        self.written.discard(call.node)

    fsync = flush

    def release(self, call):
        (fd,) = call.numbers("Q")
        del self.handles[fd]
        os.close(fd)

    def ioctl(self, call):
        if call.numbers("QII")[2] not in (_MAGIC_IOCTL, _FSYNC_IOCTL):
            raise _error(errno.ENOTTY)
        return struct.pack("16xI", _MAGIC)

    def opendir(self, call):
        self._listings[number := next(self._serial)] = (self.path(call.node), call.thread, [])
        return fuse.handle(number)

    def readdir(self, call):
        number, offset, room = call.numbers("QQI")
        folder, _, names = self._listings[number]
        if not offset:
            names[:] = [name for name in os.listdir(folder) if name != ".trash"]
        reply = bytearray()
        for index in range(offset, len(names)):
            with contextlib.suppress(FileNotFoundError):
                node, found = self._node(f"{folder}/{names[index]}")
                entry = fuse.directory_entry(node, found, names[index], index + 1)
                if len(reply) + len(entry) > room:
                    break
                reply += entry
        return bytes(reply)

    def releasedir(self, call):
        """This is how 3FS learns of a client's death: it frees what the *thread* that opened the
        folder of registrations had registered."""
        folder, thread, _ = self._listings.pop(*call.numbers("Q"))
        if folder == self._iovs:
            for name in self._rings.registered_by(thread):
                self._rings.deregister(name)
                os.unlink(f"{folder}/{name}")

    def _child(self, call, offset=0):
        return f"{self._paths[call.node][0]}/{call.names(offset)[0]}"

    def _node(self, path):
        """The backing directory reuses an inode's number, so a new path means a new node."""
        found = os.lstat(path)
        identity = (path, found.st_ino)
        if identity not in self._nodes:
            self._nodes[identity] = node = next(self._serial)
            self._paths[node] = identity
        return self._nodes[identity], found

    def _keep_for_a_while(self, path):
        """3FS collects removed files later."""
        with contextlib.suppress(OSError):
            os.link(path, kept := f"{self._trash}/{os.lstat(path).st_ino}", follow_symlinks=False)
            self._timers.enter(fuse.PRESENT_FOR + 1, 0, os.unlink, [kept])
