"""Sends one request for each record, and all the requests of a call at once.

The threads only wait: obstore does its I/O outside the GIL.
"""

import ctypes
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from xferkit import Entry, Slot, Threads, TransferError, Unavailable
from xferkit_plugins.s3.changes import LONGEST_DELAY, TOMBSTONE_BYTES, S3Changes, is_tombstone
from xferkit_plugins.s3.client import ERRORS, Problem, connect, endpoint_of
from xferkit_plugins.s3.options import Options

T = TypeVar("T")

_NAME = re.compile(r"[0-9a-f]{64}")
# As many objects as S3 lists in one reply. obstore follows the continuation tokens.
_PAGE = 1000
# A reply is copied to its slot in pieces that stay in the processor's cache.
_PIECE = 256 << 10


class S3Storage:
    def __init__(self, options: Options) -> None:
        self._store = connect(options)
        self._stats = {
            "path": f"s3://{options.bucket}/{options.prefix.strip('/')}",
            "endpoint": endpoint_of(options) or "AWS",
        }
        try:
            # A listing names a missing bucket or a wrong key, where a lookup gives a bare status.
            # Without the right to list, S3 would also answer each miss with 403.
            self._store.list_with_delimiter(secrets.token_hex(8))
        except ERRORS as error:
            problem = Problem.of(error)
            where = f"{self._stats['path']} at {self._stats['endpoint']}"
            raise Unavailable(f"cannot list {where}: {problem.reason}", problem.fix) from None
        # Each kind of call has its own threads, so that a lookup never waits behind a transfer.
        self._lookups = Threads("s3-lookup", options.connections)
        self._reads = Threads("s3-read", options.connections)
        self._writes = Threads("s3-write", max(options.connections // 4, 1))
        self._changes = S3Changes(self._store, options.timeout)
        self._closed = False
        self._ttl = math.inf

    def expire_after(self, seconds: float) -> None:
        """S3 knows only when an object was written, so that is its last use."""
        self._ttl = seconds

    def contains(self, names: Sequence[str]) -> list[bool]:
        def is_there(index: int) -> bool:
            found = self._store.head(names[index])
            return self._is_fresh(found["last_modified"]) and not self._is_tombstone(found)

        answers = self._each(self._lookups, is_there, len(names))
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [answer is True for answer in answers]

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        def read_one(index: int) -> int | Exception | None:
            reply, slot = self._store.get(names[index]), slots[index]
            if not self._is_fresh(reply.meta["last_modified"]):
                return None
            if (size := reply.meta["size"]) > slot.nbytes:
                return None if self._is_tombstone(reply.meta) else size
            received = 0
            for piece in reply.stream(_PIECE):
                if received + len(piece) <= size:
                    slot.view[received : received + len(piece)] = piece
                received += len(piece)
            if received != size:
                return TransferError(f"the server sent {received} bytes of an object of {size}")
            return None if is_tombstone(slot.view[:size]) else size

        return self._each(self._reads, read_one, len(names))

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def write_one(index: int) -> None:
            # A copy is sent, since obstore may go on reading it after a request has failed.
            body = ctypes.string_at(slots[index].address, slots[index].nbytes)
            self._changes.put(names[index], body)

        return self._each(self._writes, write_one, len(names), may_be_absent=False)

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return self._each(
            self._writes, lambda index: self._changes.delete(names[index]), len(names)
        )

    def pages(self) -> Iterator[list[Entry]]:
        try:
            for page in self._store.list(chunk_size=_PAGE):
                yield [
                    (one["path"], one["size"], one["last_modified"].timestamp())
                    for one in page
                    if _NAME.fullmatch(one["path"]) and not self._must_stay(one)
                ]
        except ERRORS as error:
            raise Problem.of(error).as_error() from None

    def read_starts(self, names: Sequence[str], nbytes: int) -> list[bytes | Exception | None]:
        def read_start(index: int) -> bytes | None:
            end = max(nbytes, TOMBSTONE_BYTES + 1)
            start = bytes(self._store.get_range(names[index], start=0, end=end))
            return None if is_tombstone(start) else start[:nbytes]

        return self._each(self._reads, read_start, len(names))

    def stats(self) -> dict[str, str]:
        return self._stats

    def close(self) -> None:
        self._closed = True
        for threads in (self._lookups, self._reads, self._writes):
            threads.close(timeout=0.2)

    def _is_tombstone(self, found: Any) -> bool:
        """The core's records are all larger, so for them this sends no request."""
        if found["size"] != TOMBSTONE_BYTES:
            return False
        try:
            return is_tombstone(bytes(self._store.get(found["path"]).bytes()))
        except FileNotFoundError:
            return True

    def _must_stay(self, found: Any) -> bool:
        """A tombstone is listed, for a purge or `ttl` to remove, only once it has served."""
        is_recent = time.time() - found["last_modified"].timestamp() < LONGEST_DELAY
        return is_recent and self._is_tombstone(found)

    def _is_fresh(self, written_at: datetime) -> bool:
        """The server's time is cut to whole seconds."""
        return time.time() - written_at.timestamp() < self._ttl + 1

    def _each(
        self, threads: Threads, request: Callable[[int], T], count: int, may_be_absent: bool = True
    ) -> list[T | Exception | None]:
        """Gives None for an absent object. Once the whole tier has failed, it sends no more."""
        fatal: list[Exception] = []

        def attempt(index: int) -> T | Exception | None:
            if self._closed:
                fatal.append(TransferError("it is closed"))
            if fatal:
                return None
            try:
                return request(index)
            except TransferError as error:
                return error
            except ERRORS as error:
                problem = Problem.of(error)
            if problem.is_absence and may_be_absent:
                return None
            if not problem.concerns_one_record:
                fatal.append(problem.as_error())
            return problem.as_error()

        results = threads.map(attempt, range(count))
        if fatal:
            raise fatal[0]
        return results
