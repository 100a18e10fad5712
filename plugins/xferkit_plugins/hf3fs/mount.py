"""One run of a 3FS mount's daemon, and ways round the rough edges of its Python binding."""

import errno
import fcntl
import importlib
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from xferkit import DeadlineExceeded, Threads, Unavailable, backoff

T = TypeVar("T")

DAEMON_ENDED = (errno.ENOTCONN, errno.ECONNABORTED)
_FSYNC_IOCTL = 0x8004680B  # HF3FS_IOC_FSYNC


def binding() -> Any:
    try:
        return importlib.import_module("hf3fs_fuse.io")
    except (ImportError, OSError) as error:
        raise Unavailable(
            f"cannot import hf3fs_fuse.io ({error})",
            "Install it from the source of your 3FS installation (`pip install .` there), "
            'or use storage "file".',
        ) from None


class Mount:
    """The mount that holds `path`, which need not exist yet. Whatever is registered through this
    object must keep it alive.

    The daemon learns of a client's death when its folder of registrations is closed. It then frees
    what was registered by the *thread* that opened the folder. So one thread does both.
    """

    def __init__(self, path: Path, fix: str) -> None:
        self.io = binding()
        self._thread = Threads("hf3fs-mount", 1)
        weakref.finalize(self, self._thread.close, 0).atexit = False
        path = path.absolute()
        try:
            # This also fills the kernel's cache, which the binding then reads with the GIL held.
            existing = next(one for one in (path, *path.parents) if one.exists())
            if (point := self.io.extract_mount_point(str(existing))) is None:
                raise Unavailable(f"{path} is not on a 3FS mount", fix)
            self.point: str = point
            self._folder = self.on_own_thread(os.open, f"{point}/3fs-virt/iovs", os.O_DIRECTORY)
            weakref.finalize(self, os.close, self._folder).atexit = False
            self._device = os.fstat(self._folder).st_dev
        except (OSError, RuntimeError) as error:
            raise Unavailable(
                f"cannot reach {path} ({error})", "Check that hf3fs_fuse_main is running."
            ) from None

    def on_own_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """Every call that registers memory or makes a ring must go through this."""
        return self._thread.submit(function, *arguments).result()

    def is_replaced(self) -> bool:
        """Whether the mount point is now empty, or is served by another daemon."""
        try:
            return os.stat(f"{self.point}/3fs-virt").st_dev != self._device
        except OSError:
            return True

    def has_forgotten(self, link: str) -> bool:
        """Whether a registration is gone. Unlike `stat`, this is never answered from a cache."""
        try:
            os.readlink(os.path.basename(link), dir_fd=self._folder)
        except OSError as error:
            return error.errno in (errno.ENOENT, *DAEMON_ENDED)
        return False

    def register(self, fd: int) -> int:
        """Lets rings use a descriptor. Closes it if that fails."""
        try:
            for _ in backoff(2.0):
                try:
                    self.io.register_fd(fd)
                    return fd
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                self._forget_dead_files(fd)
            raise OSError(errno.EINVAL, "3FS's binding refuses the descriptor's number")
        except BaseException:
            os.close(fd)
            raise

    def close(self, fd: int, *, written: bool) -> None:
        """Deregisters first, or the next file with this number would be taken for this one."""
        try:
            if written:  # Or deregistering would settle the file's length, with the GIL held.
                os.fsync(fd)
        finally:
            try:
                self.io.deregister_fd(fd)
            finally:
                os.close(fd)

    def refresh_length(self, fd: int) -> None:
        """As the binding's `force_fsync`, which holds the GIL until the cluster answers."""
        try:
            fcntl.ioctl(fd, _FSYNC_IOCTL, bytes(4))
        except OSError as error:
            # Only the binding knows the number if another version of 3FS has changed it.
            if error.errno not in (errno.ENOTTY, errno.EINVAL) or self.io.force_fsync(fd):
                raise

    def _forget_dead_files(self, fd: int) -> None:
        """The binding cannot deregister a file whose daemon has died, and refuses its number from
        then on. It can once a live file has that number. The refused number is either that of
        `fd`, or the lowest free one, which the binding takes for a duplicate."""
        duplicate = os.dup(fd)
        try:
            self.io.deregister_fd(fd)
            self.io.deregister_fd(duplicate)
        finally:
            os.close(duplicate)


def within(
    timeout: float, what: str, action: Callable[[], T], undo: Callable[[T], object] | None = None
) -> T:
    """Runs `action` on a thread that can be abandoned. `undo` gets a result that comes too late."""
    thread = Threads("hf3fs-call", 1)
    future = thread.submit(action)
    thread.close(timeout=0)
    try:
        future.exception(timeout)
    except BaseException as error:
        if undo:
            future.add_done_callback(lambda late: late.exception() or undo(late.result()))
        if not isinstance(error, TimeoutError):
            raise
        raise DeadlineExceeded(
            f"3FS did not {what} within {timeout:g} s. Check hf3fs_fuse_main and the cluster."
        ) from None
    return future.result()


def poll(condition: Callable[[], bool], deadline: float, problem: str) -> None:
    if not any(condition() for _ in backoff(deadline - time.monotonic(), longest=1e-3)):
        raise DeadlineExceeded(f"{problem} in time. Raise timeout.")
