"""A 3FS mount: its Python binding, its files, and a deadline for calls that go through FUSE."""

import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from xferkit import DeadlineExceeded, Threads, Unavailable, backoff

T = TypeVar("T")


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
    """The mount that holds `path`, which need not exist yet."""

    def __init__(self, path: Path, fix: str) -> None:
        self.io = binding()
        path = path.absolute()
        try:
            existing = next(one for one in (path, *path.parents) if one.exists())
            point = self.io.extract_mount_point(str(existing))
        except (OSError, RuntimeError) as error:
            raise Unavailable(
                f"cannot reach {path} ({error})", "Check that hf3fs_fuse_main is running."
            ) from None
        if point is None:
            raise Unavailable(f"{path} is not on a 3FS mount", fix)
        self.point: str = point

    def register(self, fd: int) -> int:
        """Lets rings use a descriptor. Closes it if that fails."""
        try:
            self.io.register_fd(fd)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def close(self, fd: int) -> None:
        """Deregisters first, or the next file with this number would be taken for this one."""
        try:
            self.io.deregister_fd(fd)
        finally:
            os.close(fd)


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
