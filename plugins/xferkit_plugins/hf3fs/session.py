"""All that lasts as long as one run of the 3FS daemon: rings, registered memory and open files."""

import contextlib
import errno
import itertools
import os
import stat
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from xferkit import Slot, TransferError
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import Mount
from xferkit_plugins.hf3fs.ring import Request, Ring

T = TypeVar("T")
R = TypeVar("R")

_BOUNCE_BYTES = 16 << 20


class _File(NamedTuple):
    fd: int
    slot: Slot
    nbytes: int


# The size of a file, None if there is none, or why it could not be moved.
Outcome = int | Exception | None


class Session:
    """Moves whole files to and from slots."""

    def __init__(
        self, mount: Mount, rings: int, entries: int, map_calls: Callable[..., list[Any]]
    ) -> None:
        self.pool: Buffer | None = None
        self.rings: list[Ring] = []
        self.copied_bytes = 0
        self.mount = mount
        self._entries = entries
        self._map = map_calls
        self._turn = itertools.count()
        # For each direction: a buffer for slots outside the pool, and the lock of its one user.
        self._bounces: dict[bool, Buffer] = {}
        self._bouncing = {True: threading.Lock(), False: threading.Lock()}
        canary = Buffer(mount, 4096)
        try:
            for reading in [True] * rings + [False] * rings:
                self.rings.append(Ring(mount, entries, canary, reading=reading))
        except BaseException:
            self.close()
            raise
        self._rings = {True: self.rings[:rings], False: self.rings[rings:]}

    @property
    def lost(self) -> bool:
        return any(ring.lost for ring in self.rings)

    def move(self, files: Sequence[tuple[str, Slot]], *, reading: bool) -> list[Outcome]:
        """Reads or creates each file, some at a time, since each takes two descriptors."""
        outcomes: list[Outcome] = []
        for at in range(0, len(files), self._entries):
            outcomes += self._move_some(files[at : at + self._entries], reading)
        return outcomes

    def close(self) -> None:
        for ring in self.rings:
            ring.close(timeout=0)
        self.pool = None
        self._bounces.clear()

    def _move_some(self, files: Sequence[tuple[str, Slot]], reading: bool) -> list[Outcome]:
        opened = self._map(_or_error(self._open if reading else self._create), files)
        ready = [one for one in opened if isinstance(one, _File)]
        try:
            results = self._transfer(ready, reading) if ready else []
        finally:
            # Closing is what makes the length of a written file final.
            errors = self._map(_or_error(self.mount.close), [one.fd for one in ready])
        moved = (
            _outcome(result, file.nbytes, reading) if reading or not error else error
            for file, result, error in zip(ready, results, errors, strict=True)
        )
        outcomes: list[Outcome] = [next(moved) if isinstance(o, _File) else o for o in opened]
        for outcome in outcomes:
            if isinstance(outcome, OSError) and outcome.errno == errno.ENOTCONN:
                raise TransferError(f"the 3FS daemon of {self.mount.point} has ended")
        return outcomes

    def _open(self, file: tuple[str, Slot]) -> _File | int | None:
        path, slot = file
        try:
            # Non-blocking, so that a pipe under a record's name cannot hang the open.
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, fd)
            # This needs no round trip, since the lookup has just brought the attributes.
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                return None
            if not 0 < found.st_size <= slot.nbytes:
                return found.st_size
            stack.pop_all()
        return _File(self.mount.register(fd), slot, found.st_size)

    def _create(self, file: tuple[str, Slot]) -> _File:
        path, slot = file
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        return _File(self.mount.register(fd), slot, slot.nbytes)

    def _transfer(self, files: list[_File], reading: bool) -> list[int]:
        if (pool := self.pool) and all(file.slot.region is pool.region for file in files):
            requests = [Request(fd, 0, slot.offset, nbytes) for fd, slot, nbytes in files]
            return self._run(pool, requests, reading)
        results: list[int] = []
        with self._bouncing[reading]:
            while len(results) < len(files):
                results += self._bounce(files[len(results) :], reading)
        return results

    def _bounce(self, files: list[_File], reading: bool) -> list[int]:
        """Moves as many of the files as fit, through a copy."""
        buffer = self._bounces.get(reading) or Buffer(self.mount, _BOUNCE_BYTES)
        self._bounces[reading] = buffer
        if files[0].nbytes > _BOUNCE_BYTES:
            return [-errno.EFBIG]
        requests, pairs, at = [], [], 0
        for fd, slot, nbytes in files:
            if at + nbytes > _BOUNCE_BYTES:
                break
            requests.append(Request(fd, 0, at, nbytes))
            pairs.append((slot.view[:nbytes], buffer.region.view[at : at + nbytes]))
            at += nbytes
        self.copied_bytes += at
        if not reading:
            for theirs, ours in pairs:
                ours[:] = theirs
        results = self._run(buffer, requests, reading)
        if reading:
            for (theirs, ours), result in zip(pairs, results, strict=True):
                theirs[: max(result, 0)] = ours[: max(result, 0)]
        return results

    def _run(self, buffer: Buffer, requests: list[Request], reading: bool) -> list[int]:
        rings = self._rings[reading]
        first = next(self._turn) % len(rings)
        ring = min(rings[first:] + rings[:first], key=lambda ring: ring.load)
        batch = ring.start(buffer, requests)
        # The core has the deadline, and keeps the slots in quarantine until this returns.
        batch.done.wait()
        return [result or 0 for result in batch.results]


def _outcome(result: int, nbytes: int, reading: bool) -> Outcome:
    if result < 0:
        return OSError(-result, os.strerror(-result))
    if result < nbytes and not reading:
        return OSError(errno.EIO, "3FS took only part of a record")
    return result


def _or_error(action: Callable[[T], R]) -> Callable[[T], R | Exception]:
    def attempt(item: T) -> R | Exception:
        try:
            return action(item)
        except OSError as error:
            return error

    return attempt
