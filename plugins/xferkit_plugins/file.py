"""Keeps records as files in a directory, with direct I/O on a thread pool."""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

import xferkit
from xferkit import RecordDirectory, Size, Slot, Threads, option

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(
        xferkit.Bounded,
        xferkit.Evicting,
        xferkit.Expiring,
        xferkit.Listing,
        xferkit.Reordering,
        xferkit.Reporting,
    ),
    helper=True,
)

T = TypeVar("T")
log = logging.getLogger("xferkit.file")

_BLOCK = 4096
_O_DIRECT = getattr(os, "O_DIRECT", 0)
# Non-blocking, so that a pipe under a record's name cannot hang the open.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# On a network file system, ESTALE says that another host has removed the file.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


@attrs.frozen(kw_only=True)
class Options:
    path: Path | None = option(
        None, help="The store's directory. ~/.cache/xferkit/store if unset.", role="directory"
    )
    capacity: Size | None = option(
        None,
        help="The most that all processes together keep there. If unset: the store's own, or "
        "10GiB for a new store.",
        role="capacity",
    )
    threads: int | None = option(
        None, help="How many reads and writes are in flight. 8 if unset, or 64 on a network mount."
    )
    direct: bool = option(True, help="Bypass the page cache where the file system allows it.")

    def __attrs_post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= 1024:
            raise xferkit.ConfigError(f"file.threads must be from 1 to 1024, not {self.threads}.")


class FileStorage:
    def __init__(self, options: Options, read_only: bool = False) -> None:
        directory = RecordDirectory(_root(options), options.capacity, read_only=read_only)
        self._directory = directory
        self._threads = Threads("file", options.threads or (64 if directory.on_network else 8))
        # A value that is larger than the whole disk would evict everything in vain.
        disk = shutil.disk_usage(directory.root).total  # 0 if the file system has no limit.
        self.capacity = min(directory.capacity, disk or directory.capacity)
        self._overflow = mmap.mmap(-1, _BLOCK)  # Only ever written.
        self._direct = options.direct and bool(_O_DIRECT)
        self.contains = directory.contains
        self.delete = directory.delete
        self.touch = directory.touch
        self.expire_after = directory.expire_after
        self.pages = directory.pages
        self.read_starts = directory.read_starts
        self.reorder = directory.reorder
        self.take_evicted = directory.take_evicted

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        return self._directory.read(
            names, lambda files: self._each(self._read, [(path, slots[i]) for i, path in files])
        )

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        return self._directory.write(
            names,
            [slot.nbytes for slot in slots],
            lambda drafts: self._each(self._write, [(path, slots[i]) for i, path in drafts]),
        )

    def stats(self) -> dict[str, str | int]:
        return {"io": "direct" if self._direct else "buffered", **self._directory.stats()}

    def close(self) -> None:
        self._threads.close(timeout=0)
        self._directory.close()

    def _each(
        self, action: Callable[[str, Slot], T], files: Sequence[tuple[str, Slot]]
    ) -> list[T | Exception]:
        def attempt(file: tuple[str, Slot]) -> T | Exception:
            try:
                return action(*file)
            except OSError as error:
                return error

        return self._threads.map(attempt, files)

    def _read(self, path: str, slot: Slot) -> int | None:
        """For a record that fits an aligned slot, three system calls do."""
        if not (slot.address | slot.nbytes) % _BLOCK:
            with contextlib.suppress(OSError):
                fd = os.open(path, _READ | _O_DIRECT if self._direct else _READ)
                try:
                    size = os.preadv(fd, [slot.view, self._overflow], 0)
                    if 0 < size <= slot.nbytes:
                        return size
                finally:
                    os.close(fd)
        try:
            return self._read_any(path, slot)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def _read_any(self, path: str, slot: Slot) -> int | None:
        fd = os.open(path, _READ)
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                return None
            if found.st_size > slot.nbytes:
                return found.st_size
            # A direct read may ask for more than the file has, which spares a buffered tail.
            return self._move(os.preadv, fd, slot, found.st_size)
        finally:
            os.close(fd)

    def _write(self, path: str, slot: Slot) -> None:
        fd = self._directory.create(path)
        try:
            if self._move(os.pwritev, fd, slot, slot.nbytes) < slot.nbytes:
                raise OSError(errno.EIO, "the file system took only part of a record")
        finally:
            os.close(fd)

    def _move(self, call: Callable[..., int], fd: int, slot: Slot, size: int) -> int:
        """Whole blocks go direct. The rest, or all of an unaligned slot, goes buffered."""
        view, done = slot.view, 0
        whole = min(size + _BLOCK - 1, slot.nbytes) // _BLOCK * _BLOCK
        if self._direct and whole and slot.address % _BLOCK == 0:
            try:
                fcntl.fcntl(fd, fcntl.F_SETFL, _O_DIRECT)
                done = call(fd, [view[:whole]], 0)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._go_buffered()
            if done < size:
                fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        while done < size and (moved := call(fd, [view[done:size]], done)):
            done += moved
        return done

    def _go_buffered(self) -> None:
        if self._direct:
            self._direct = False
            log.warning(
                'storage "file": the file system of %s refuses O_DIRECT, so I/O is buffered, '
                "which is slower on a disk. Use ext4 or XFS, or set file.direct to false.",
                self._directory.root,
            )


def _root(options: Options) -> Path:
    if options.path:
        return options.path
    cache = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if not os.path.isabs(cache):
        raise xferkit.ConfigError(
            f"file.path is not set, and the user's cache directory {cache!r:.80} is not an "
            "absolute path. Set file.path, or correct XDG_CACHE_HOME."
        )
    return Path(cache, "xferkit", "store")


def exists(options: Options) -> bool:
    return RecordDirectory.exists(_root(options))


@xferkit.hookimpl
def xferkit_storage(options: Options, read_only: bool) -> FileStorage:
    return FileStorage(options, read_only)
