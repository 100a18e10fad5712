"""`UseHistory`: the file that all processes of a tier share. docs/formats.md gives its layout."""

import contextlib
import logging
import mmap
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xferkit.errors import InputError
from xferkit.store.eviction import EPOCHS_A_TURNOVER, REORDERED, SPARE, USED, WRITTEN

log = logging.getLogger("xferkit")

# A smaller tier holds too few prompts to learn from, and a larger one's history would be too large.
_RECORDS = range(256, 600_000)
_DIGEST = 32
_MAGIC = int.from_bytes(b"XFERUSE1", "little")
# The words of the header. The positions of the latest epochs' starts follow them.
_FORMAT, _MADE_FOR, _NOW, _EVICTED, _NOTED, _APPLIED, _RANK, _PROBATION, _STARTS = range(9)
_HEADER_BYTES = 4096
# numpy keeps the GIL for arrays of up to 500 elements, and a tier may be locked meanwhile.
_BATCH = 480
_MOST_BATCHES_A_CALL = 8
_RETRY_AFTER = 60.0


class UseHistory:
    """Tells a tier which records to evict ahead of its least recently used ones.

    The tier keeps its own order of last use, in which a *position* is any number that grows, such
    as a time. A record goes first if it is `on_probation` and its position is at most `overdue`.
    Records are given as their names' 32 bytes each, joined.

    The file is made at the first eviction. Until then, or with no path, nothing is ever overdue.
    Only `note_evicted` and `move_positions` need a lock that shuts out the tier's other processes.
    """

    def __init__(self, path: Path | None, mode: int = 0o600) -> None:
        self._path, self._mode = path, mode
        self._file: _File | None = None
        self._retry_at = 0.0
        self._noting = threading.Lock()  # Guards this process's additions to the journal.

    @property
    def identity(self) -> int:
        """Changes when the file is made anew. Other processes must then `refresh`."""
        return self._file.inode if self._file else 0

    @property
    def uses_to_end_probation(self) -> int:
        """It is 0 while the tier is plain LRU."""
        return file.header[_RANK] + 1 if (file := self._file) and file.header[_RANK] else 0

    @property
    def overdue(self) -> int:
        """The position up to which probation has run out, or 0."""
        if not ((file := self._file) and file.header[_RANK]):
            return 0
        header = file.header
        return header[_STARTS + (header[_NOW] - header[_PROBATION] + 1) % EPOCHS_A_TURNOVER]

    def on_probation(self, digests: bytes) -> list[bool]:
        _check_whole(digests)
        if not (file := self._file):
            return [False] * (len(digests) // _DIGEST)
        rank, now = min(file.header[_RANK], 255), file.header[_NOW]
        answers: list[bool] = []
        for at in range(0, len(digests), _BATCH * _DIGEST):
            answers += file.table.ranks_below(
                digests[at : at + _BATCH * _DIGEST], rank, now
            ).tolist()
        return answers

    def note_used(self, digests: bytes) -> None:
        """A save or a load has asked for these records, and the tier holds them. This only copies
        them to the journal, so it may stand on a load's path."""
        self._note(digests, USED)

    def note_reordered(self, digests: bytes) -> None:
        """A caller still wants these records. They get no further use, but the history must know:
        it would otherwise take a conversation that goes on for one that has ended."""
        self._note(digests, REORDERED)

    def note_written(self, digests: bytes) -> None:
        """Keeps records off probation while they may still wait for a slower tier. One that was
        here before gets another use, and the others stay unknown until their save has ended."""
        _check_whole(digests)
        if self.uses_to_end_probation:
            self._note(digests, WRITTEN)

    def note_spare(self, digests: bytes) -> None:
        """These records take no room until their next use, and that use does not count."""
        self._note(digests, SPARE)

    def note_evicted(self, count: int, records: int, position: int) -> None:
        """`records` is how many the tier holds, and `position` that of the newest."""
        file = self._file
        if not file or records > 2 * file.records:
            file = self._start(records)
        if not file:
            return
        header, epoch = file.header, max(records // EPOCHS_A_TURNOVER, 1)
        header[_EVICTED] = min(header[_EVICTED] + count, EPOCHS_A_TURNOVER * epoch)
        if header[_EVICTED] >= epoch or header[_NOTED] - header[_APPLIED] >= _BATCH:
            file.apply_journal()
        while header[_EVICTED] >= epoch:
            header[_EVICTED] -= epoch
            header[_NOW] = (header[_NOW] + 1) % (1 << 32)
            header[_STARTS + header[_NOW] % EPOCHS_A_TURNOVER] = position
            plan = file.table.planner.end_epoch(records) if records in _RECORDS else (0, 0)
            header[_RANK], header[_PROBATION] = plan

    def move_positions(self, moved: Callable[[Sequence[int]], Sequence[int]]) -> None:
        """For a tier that numbers its records anew. `moved` translates a list of positions."""
        if file := self._file:
            starts = file.header[_STARTS : _STARTS + EPOCHS_A_TURNOVER]
            for at, position in enumerate(moved(starts.tolist())):
                starts[at] = position

    def refresh(self) -> None:
        """Follows the file that is now at the path, if that is another one."""
        try:
            if self._path and os.lstat(self._path).st_ino != self.identity:
                self._file = _File.open(self._path)
        except (OSError, ValueError):
            self._file = None

    def _note(self, digests: bytes, kind: int) -> None:
        _check_whole(digests)
        if file := self._file:
            with self._noting:
                file.append(digests, kind)

    def _start(self, records: int) -> "_File | None":
        if not self._path or records not in _RECORDS or time.monotonic() < self._retry_at:
            return self._file
        self.refresh()
        if not self._file or records > 2 * self._file.records:
            try:
                _File.create(self._path, self._mode, records)
            except OSError as error:
                if not self._retry_at:
                    log.warning(
                        "cannot make %s (%s), so eviction is plain LRU, which gives fewer hits. "
                        "Leave a little room on that file system.",
                        *(self._path, error.strerror),
                    )
                self._retry_at = time.monotonic() + _RETRY_AFTER
            self.refresh()
        return self._file


def _check_whole(digests: bytes) -> None:
    if len(digests) % _DIGEST:
        raise InputError(
            f"{len(digests)} bytes are not a whole number of names. Give {_DIGEST} bytes for each, "
            'as bytes.fromhex("".join(names)) does.'
        )


class _File:
    """A header, a ring of uses that are not in the table yet, and the table."""

    def __init__(self, memory: mmap.mmap, inode: int) -> None:
        from xferkit.store.eviction import table  # Only a full tier pays for importing numpy.

        self.inode = inode
        self.header = memoryview(memory)[:_HEADER_BYTES].cast("Q")
        self.records = self.header[_MADE_FOR]
        sound = self.header[_FORMAT] == _MAGIC and self.records in _RECORDS
        if not sound or len(memory) != self._size(self.records):
            raise ValueError("it is not a history, or not a finished one")
        self._ring = ring = self._ring_length(self.records)
        flags_at = _HEADER_BYTES + ring * _DIGEST
        self._digests = memoryview(memory)[_HEADER_BYTES:flags_at]
        self._kinds = memoryview(memory)[flags_at : flags_at + ring]
        self.table = table.Table(memory, flags_at + ring, self.records)

    @classmethod
    def open(cls, path: Path) -> "_File":
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            found = os.fstat(fd)
            # Writing to a hole of a full file system would kill the process with SIGBUS.
            whole = _HEADER_BYTES <= found.st_size <= found.st_blocks * 512
            if not (stat.S_ISREG(found.st_mode) and whole):
                raise ValueError("it is not a history")
            return cls(mmap.mmap(fd, 0), found.st_ino)
        finally:
            os.close(fd)

    @classmethod
    def create(cls, path: Path, mode: int, records: int) -> None:
        path.unlink(missing_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        try:
            os.posix_fallocate(fd, 0, cls._size(records))
            os.pwrite(fd, _MAGIC.to_bytes(8, "little") + records.to_bytes(8, "little"), 0)
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
            raise
        finally:
            os.close(fd)

    def append(self, digests: bytes, kind: int) -> None:
        """If two processes do this at once with no lock, one's uses are lost."""
        noted = self.header[_NOTED] % (1 << 62)
        while digests:
            at = noted % self._ring
            count = min(len(digests) // _DIGEST, self._ring - at)
            self._digests[at * _DIGEST : (at + count) * _DIGEST] = digests[: count * _DIGEST]
            self._kinds[at : at + count] = bytes([kind]) * count
            digests, noted = digests[count * _DIGEST :], noted + count
        self.header[_NOTED] = noted

    def apply_journal(self) -> None:
        header, noted = self.header, self.header[_NOTED]
        applied = min(max(header[_APPLIED], noted - self._ring), noted)
        for _ in range(_MOST_BATCHES_A_CALL):
            at = applied % self._ring
            if not (count := min(noted - applied, self._ring - at, _BATCH)):
                break
            digests = bytes(self._digests[at * _DIGEST : (at + count) * _DIGEST])
            self.table.note(digests, bytes(self._kinds[at : at + count]), header[_NOW])
            applied += count
        header[_APPLIED] = applied

    @staticmethod
    def _ring_length(records: int) -> int:
        return 4096 * min(-(-records // 512), 8)

    @classmethod
    def _size(cls, records: int) -> int:
        from xferkit.store.eviction import table

        return _HEADER_BYTES + cls._ring_length(records) * (_DIGEST + 1) + table.size_for(records)
