"""The storage plugin: the directory format of `file`, with its bytes moved by rings."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from xferkit import (
    ConfigError,
    DeadlineExceeded,
    Entry,
    RecordDirectory,
    Region,
    Seconds,
    Size,
    Slot,
    TransferError,
    Unavailable,
    option,
)
from xferkit_plugins.hf3fs.mount import DAEMON_ENDED, Mount, within
from xferkit_plugins.hf3fs.session import IoResult, MountSession

log = logging.getLogger("xferkit.hf3fs")

_FIX = 'Use storage "file", or set hf3fs.path.'


@attrs.frozen(kw_only=True)
class Options:
    path: Path = option(help="The store's directory, on a 3FS mount.", role="directory")
    capacity: Size | None = option(
        None,
        help="The most that all hosts together keep there. If unset: the store's own, or 1TiB for "
        "a new store.",
        role="capacity",
    )
    rings: int = option(4, help="How many rings read, and how many write. Each takes 16 MiB.")
    entries: int = option(32, help="How many records a ring has in flight at once.")
    threads: int = option(64, help="How many files are opened or closed at once, each way.")
    open_timeout: Seconds = option(60.0, help="How long opening the store may take.")

    def __attrs_post_init__(self) -> None:
        for name, most in (("rings", 64), ("entries", 4096), ("threads", 1024)):
            if not 1 <= (value := getattr(self, name)) <= most:
                raise ConfigError(f"hf3fs.{name} must be from 1 to {most}, not {value}.")


class Hf3fsStorage:
    def __init__(self, options: Options, read_only: bool = False) -> None:
        self._options = options
        self._reopening = threading.Lock()  # Guards the change of session.
        self._closed = False
        try:
            self._session, self._directory = within(
                options.open_timeout, "answer", lambda: self._open(read_only), _close_both
            )
        except DeadlineExceeded:
            raise Unavailable(
                f"{options.path} did not open within {options.open_timeout:g} s",
                "Check hf3fs_fuse_main and the cluster, or raise hf3fs.open_timeout.",
            ) from None
        self.capacity = self._directory.capacity
        self.expire_after = self._directory.expire_after
        self.take_evicted = self._directory.take_evicted

    def allocate(self, nbytes: int) -> Region:
        """The daemon moves bytes in this memory with no copy. A helper never asks for it."""
        timeout = self._options.open_timeout
        return within(timeout, "register the pool", lambda: self._session.allocate_pool(nbytes))

    def contains(self, names: Sequence[str]) -> list[bool]:
        with self._daemon():
            return self._directory.contains(names)

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[IoResult]:
        def read_files(files: Sequence[tuple[int, str]]) -> list[IoResult]:
            return session.move([(path, slots[i]) for i, path in files], reading=True)

        with self._daemon() as session:
            return self._directory.read(names, read_files)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def fill(drafts: Sequence[tuple[int, str]]) -> list[Exception | None]:
            moved = session.move([(path, slots[i]) for i, path in drafts], reading=False)
            return [one if isinstance(one, Exception) else None for one in moved]

        with self._daemon() as session:
            return self._directory.write(names, [slot.nbytes for slot in slots], fill)

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        with self._daemon():
            return self._directory.delete(names)

    def touch(self, names: Sequence[str]) -> None:
        with self._daemon():
            self._directory.touch(names)

    def pages(self) -> Iterator[Sequence[Entry]]:
        with self._daemon():
            yield from self._directory.pages()

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | Exception | None]:
        with self._daemon():
            return self._directory.read_starts(names, nbytes)

    def stats(self) -> dict[str, str | int]:
        session = self._session
        return {
            **self._directory.stats(),
            "ring_requests": sum(ring.requests for ring in session.rings),
            "ring_retries": sum(ring.retries for ring in session.rings),
            "copied_bytes": session.copied_bytes,
        }

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        deadline = time.monotonic() + 1.5
        with contextlib.suppress(DeadlineExceeded):
            within(1.5, "close", lambda: _close_both((self._session, self._directory)))
        self._session.close(max(deadline - time.monotonic(), 0))

    def _open(self, read_only: bool) -> tuple[MountSession, RecordDirectory]:
        options = self._options
        mount = Mount(options.path, _FIX)  # First, so that no store is made anywhere else.
        directory = RecordDirectory(
            options.path, options.capacity, read_only=read_only, default_capacity=1 << 40
        )
        try:
            return self._new_session(mount, directory), directory
        except BaseException:
            directory.close()
            raise

    def _new_session(self, mount: Mount, directory: RecordDirectory) -> MountSession:
        options = self._options
        return MountSession(mount, directory, options.rings, options.entries, options.threads)

    @contextlib.contextmanager
    def _daemon(self) -> Iterator[MountSession]:
        """Gives a session with the daemon that runs now, or raises `ConnectionError`."""
        if self._closed:
            raise TransferError("it is closed")
        try:
            with self._reopening:
                if self._session.lost:
                    self._replace_session()
            yield self._session
        except Unavailable as error:
            raise ConnectionError(f"the 3FS daemon has ended, and is not back: {error}") from None
        except OSError as error:
            if error.errno in DAEMON_ENDED:
                raise ConnectionError(f"the 3FS daemon of {self._options.path} has ended") from None
            raise

    def _replace_session(self) -> None:
        mount = Mount(self._options.path, "Restart hf3fs_fuse_main.")
        old, self._session = self._session, self._new_session(mount, self._directory)
        log.warning('storage "hf3fs": the 3FS daemon was restarted, and is in use again.')
        if old.pool:
            log.warning(
                'storage "hf3fs": the new daemon cannot be given the pool, so records now pass '
                "through a copy. Restart this process to end that."
            )
        old.close()
        if self._closed:
            self._session.close()


def _close_both(opened: tuple[MountSession, RecordDirectory]) -> None:
    for part in opened:
        part.close()
