"""The storage plugin: the directory format of `file`, with its bytes moved by rings."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from xferkit import (
    ConfigError,
    DeadlineExceeded,
    RecordDirectory,
    Region,
    Seconds,
    Size,
    Slot,
    Threads,
    TransferError,
    Unavailable,
    option,
)
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import Mount, within
from xferkit_plugins.hf3fs.session import Outcome, Session

log = logging.getLogger("xferkit.hf3fs")

_FIX = 'Use storage "file", or set hf3fs.path.'
# A call that the kernel answers from its cache takes far less than this.
_ROUND_TRIP = 200e-6


@attrs.frozen(kw_only=True)
class Options:
    path: Path = option(help="The store's directory, on a 3FS mount.", role="directory")
    capacity: Size = option(
        1 << 40, help="The most that all hosts together keep there.", role="capacity"
    )
    rings: int = option(4, help="How many rings read, and how many write.")
    entries: int = option(32, help="How many records a ring has in flight at once.")
    threads: int = option(32, help="How many metadata calls are in flight at once.")
    open_timeout: Seconds = option(60.0, help="How long opening the store may take.")

    def __attrs_post_init__(self) -> None:
        for name, most in (("rings", 64), ("entries", 4096), ("threads", 1024)):
            if not 1 <= (value := getattr(self, name)) <= most:
                raise ConfigError(f"hf3fs.{name} must be from 1 to {most}, not {value}.")


class _Connection(NamedTuple):
    session: Session
    directory: RecordDirectory

    def close(self) -> None:
        self.session.close()
        self.directory.close()


class Hf3fsStorage:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._threads = Threads("hf3fs-metadata", options.threads)
        self._map = functools.partial(self._threads.map, if_slower_than=_ROUND_TRIP)
        self._reopening = threading.Lock()
        self._closed = False
        try:
            self._connection = within(options.open_timeout, "answer", self._open, _Connection.close)
        except BaseException as error:
            self._threads.close(timeout=0)
            if isinstance(error, DeadlineExceeded):
                raise Unavailable(
                    f"{options.path} did not open within {options.open_timeout:g} s",
                    "Check hf3fs_fuse_main and the cluster, or raise hf3fs.open_timeout.",
                ) from None
            raise

    def allocate(self, nbytes: int) -> Region:
        session = self._connection.session
        pool = session.pool = within(
            self._options.open_timeout, "register the pool", lambda: Buffer(session.mount, nbytes)
        )
        return pool.region

    def contains(self, names: Sequence[str]) -> list[bool]:
        return self._current().directory.contains(names)

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Outcome]:
        session, directory = self._current()
        return session.move(list(zip(map(directory.path, names), slots, strict=True)), reading=True)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        session, directory = self._current()

        def fill(drafts: Sequence[tuple[int, str]]) -> list[Exception | None]:
            moved = session.move([(path, slots[i]) for i, path in drafts], reading=False)
            return [one if isinstance(one, Exception) else None for one in moved]

        return directory.write(names, [slot.nbytes for slot in slots], fill)

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return self._current().directory.delete(names)

    def touch(self, names: Sequence[str]) -> None:
        self._current().directory.touch(names)

    def take_evicted(self) -> list[str]:
        return self._connection.directory.take_evicted()

    def stats(self) -> dict[str, str | int]:
        session, directory = self._connection
        return {
            "path": str(directory.root),
            "ring_requests": sum(ring.requests for ring in session.rings),
            "ring_retries": sum(ring.retries for ring in session.rings),
            "copied_bytes": session.copied_bytes,
        }

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        deadline = time.monotonic() + 1
        with contextlib.suppress(DeadlineExceeded):
            within(1, "close", self._connection.close)
        self._threads.close(max(deadline - time.monotonic(), 0))
        for ring in self._connection.session.rings:
            ring.close(max(deadline - time.monotonic(), 0))

    def _open(self) -> _Connection:
        options = self._options
        session = Session(Mount(options.path, _FIX), options.rings, options.entries, self._map)
        try:
            directory = RecordDirectory(options.path, options.capacity, spread=self._map)
        except BaseException:
            session.close()
            raise
        return _Connection(session, directory)

    def _current(self) -> _Connection:
        """Rings, registrations and locks all end with the daemon, so a new one needs them anew."""
        if self._closed:
            raise TransferError("it is closed")
        with self._reopening:
            if self._connection.session.lost:
                old, self._connection = self._connection, self._open()
                with contextlib.suppress(OSError):
                    old.close()
                if self._closed:
                    self._connection.close()
                log.warning(
                    'storage "hf3fs": the 3FS daemon was restarted. Records now pass through a '
                    "copy on the host, which is slower. Restart this process to end that."
                )
            return self._connection
