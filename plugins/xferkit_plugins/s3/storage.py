"""Sends one request for each record, and all the requests of a call at once.

The threads only wait: obstore does its I/O outside the GIL.

S3's errors do not say how far they reach. A 403 may be one object's or a revoked key's, a HEAD's
error has no body to name its cause, and its 404 may be the bucket's. So a *control* decides: the
same kind of request, for a name that no record has. If that gets the answer of a sound bucket, the
error is one object's. Otherwise the whole tier has failed, and the control's reply says why.
"""

import ctypes
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from obstore.store import S3Store

from xferkit import Entry, Slot, Threads, TransferError, Unavailable
from xferkit_plugins.s3.access import Access
from xferkit_plugins.s3.changes import LONGEST_DELAY, TOMBSTONE_BYTES, S3Changes, is_tombstone
from xferkit_plugins.s3.client import Bucket
from xferkit_plugins.s3.options import Options
from xferkit_plugins.s3.problems import ERRORS, Problem

T = TypeVar("T")

_NAME = re.compile(r"[0-9a-f]{64}")
# A reply is copied to its slot in pieces that stay in the processor's cache.
_PIECE = 256 << 10
# For how many seconds lookups remember an object that could not be read, and how many of those.
_UNREADABLE_FOR, _MAX_UNREADABLE = 60.0, 1 << 16


class S3Storage:
    def __init__(self, options: Options) -> None:
        access = Access(options)
        self._bucket: Bucket
        if access.is_express:
            from xferkit_plugins.s3.express import DirectoryBucket  # It imports botocore.

            self._bucket = DirectoryBucket(access)
        else:
            self._bucket = Bucket(access)
        self._stats = {
            "path": f"s3://{options.bucket}/{options.prefix.strip('/')}",
            "endpoint": access.url or "AWS",
        }
        try:
            # The code with which this server says that an object is absent: NoSuchKey, as a rule.
            self._absent_code = self._check_access()
        except BaseException:
            self._bucket.close()
            raise
        # Each kind of call has its own threads, so that a lookup never waits behind a transfer.
        self._lookups = Threads("s3-lookup", options.connections)
        self._reads = Threads("s3-read", options.connections)
        self._writes = Threads("s3-write", max(options.connections // 4, 1))
        self._changes = S3Changes(self._bucket, options.timeout)
        # Until when each object that a GET was refused counts as absent. A HEAD finds an archived
        # object, so without this no save would ever replace it.
        self._unreadable: dict[str, float] = {}
        self._closed = False
        self._ttl = math.inf

    def expire_after(self, seconds: float) -> None:
        """S3 knows only when an object was written, so that is its last use."""
        self._ttl = seconds

    def contains(self, names: Sequence[str]) -> list[bool | Exception]:
        def is_there(index: int) -> bool:
            if index == len(names):  # It goes with the others, so that a miss takes no longer.
                self._get_absent()
                return False
            found = self._store.head(names[index])
            if time.monotonic() < self._unreadable.get(names[index], 0):
                return False
            return self._is_fresh(found["last_modified"]) and not self._is_tombstone(found)

        def control() -> None:
            self._get_absent()
            self._expect_absent(self._store.head, "")

        if not names:
            return []
        *answers, of_bucket = self._each(
            self._lookups, is_there, len(names) + 1, control, ("", self._absent_code)
        )
        if isinstance(of_bucket, Exception):
            raise of_bucket
        return [answer or False for answer in answers]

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

        sizes = self._each(self._reads, read_one, len(names), self._get_absent, [self._absent_code])
        self._note_unreadable(names, sizes)
        return sizes

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        def write_one(index: int) -> None:
            # A copy is sent, since obstore may go on reading it after a request has failed.
            body = ctypes.string_at(slots[index].address, slots[index].nbytes)
            self._changes.put(names[index], body)
            self._unreadable.pop(names[index], None)

        return self._each(self._writes, write_one, len(names), self._changes.try_put, ())

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        def delete_one(index: int) -> None:
            self._changes.delete(names[index])

        def control() -> None:
            self._get_absent()
            self._changes.try_delete()

        return self._each(self._writes, delete_one, len(names), control, [self._absent_code])

    def pages(self) -> Iterator[list[Entry]]:
        try:
            for page in self._bucket.pages():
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

        return self._each(
            self._reads, read_start, len(names), self._get_absent, [self._absent_code]
        )

    def stats(self) -> dict[str, str]:
        return self._stats

    def close(self) -> None:
        self._closed = True
        for threads in (self._lookups, self._reads, self._writes):
            threads.close(timeout=0.2)
        self._bucket.close()

    @property
    def _store(self) -> S3Store:
        return self._bucket.clients().retrying

    def _check_access(self) -> str:
        """Gives the code of a GET for an absent object."""
        where = f"{self._stats['path']} at {self._stats['endpoint']}"
        try:
            # Any web server has 404s, but only S3 lists.
            list(self._bucket.pages(secrets.token_hex(8)))
        except ERRORS as error:
            problem = Problem.of(error)
            raise Unavailable(f"cannot list {where}: {problem.reason}", problem.fix) from None
        try:
            self._store.get(secrets.token_hex(32))
        except ERRORS as error:
            if (problem := Problem.of(error)).status == 404:
                return problem.code
            fix = problem.fix
            if problem.status == 403:
                fix = (
                    "Allow s3:GetObject on the prefix, and s3:ListBucket on the bucket with no "
                    "condition on the prefix. Without that, S3 answers each miss with 403."
                )
            raise Unavailable(f"cannot tell a miss in {where}: {problem.reason}", fix) from None
        raise Unavailable(f"{where} gives an object that was never stored", "Correct endpoint.")

    def _get_absent(self) -> None:
        self._expect_absent(self._store.get, self._absent_code)

    def _expect_absent(self, request: Callable[[str], object], code: str) -> None:
        """Raises unless the server says, in its usual way, that a new name has no object."""
        try:
            request(secrets.token_hex(32))
        except ERRORS as error:
            if ((problem := Problem.of(error)).status, problem.code) != (404, code):
                raise self._failure_of_tier(problem) from None
        else:
            raise TransferError("it gives an object that was never stored. Check endpoint.")

    def _failure_of_tier(self, problem: Problem) -> Exception:
        if problem.status in (400, 401, 403):
            self._bucket.note_refusal()
        return problem.as_error()

    def _note_unreadable(self, names: Sequence[str], sizes: Sequence[object]) -> None:
        if len(self._unreadable) > _MAX_UNREADABLE:
            self._unreadable.clear()
        for name, size in zip(names, sizes, strict=True):
            if isinstance(size, _ObjectRefused):
                self._unreadable[name] = time.monotonic() + _UNREADABLE_FOR
            else:
                self._unreadable.pop(name, None)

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
        self,
        threads: Threads,
        request: Callable[[int], T],
        count: int,
        control: Callable[[], None],
        absent_codes: Sequence[str],
    ) -> list[T | Exception | None]:
        """Gives None for a 404 with one of `absent_codes`, and an exception for one object's error.
        Once the whole tier has failed, it sends no more, and raises."""
        fatal: list[Exception] = []
        judging = threading.Lock()  # One control answers for all the errors that came before it.
        sound_at = -math.inf

        def judge(failed_at: float) -> None:
            nonlocal sound_at
            with judging:
                if fatal or failed_at < sound_at:
                    return
                began = time.monotonic()
                try:
                    control()
                    sound_at = began
                except ERRORS as error:
                    fatal.append(self._failure_of_tier(Problem.of(error)))
                except (TransferError, ConnectionError) as error:
                    fatal.append(error)

        def attempt(index: int) -> T | Exception | None:
            if self._closed:
                fatal.append(TransferError("it is closed"))
            if fatal:
                return None
            try:
                return request(index)
            except (TransferError, ConnectionError) as error:
                return error
            except ERRORS as error:
                problem = Problem.of(error)
            if problem.status == 404 and problem.code in absent_codes:
                return None
            if problem.may_concern_one_object:
                judge(time.monotonic())
            else:
                fatal.append(problem.as_error())
            if problem.status == 404 and absent_codes:  # The control has vouched for the bucket.
                return None
            lasts = problem.status is not None and not problem.is_passing
            return (_ObjectRefused if lasts else TransferError)(str(problem.as_error()))

        results = threads.map(attempt, range(count))
        if fatal:
            raise fatal[0]
        return results


class _ObjectRefused(TransferError):
    """The server will refuse this object again: it is archived, say, or its key is disabled."""
