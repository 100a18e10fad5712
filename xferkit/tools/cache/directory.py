"""`xferkit store`: opens, verifies and trims a store directory, while servers may be using it."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from xferkit.errors import InputError, TransferError
from xferkit.runtime.threads import Threads
from xferkit.store import record
from xferkit.store.directory.capacity import read_note
from xferkit.store.directory.directory import RecordDirectory
from xferkit.store.directory.layout import MARKER, check_format, read_start, record_path, scan
from xferkit.store.directory.ledger import PAUSE
from xferkit.store.directory.maintenance import Maintenance
from xferkit.tools.cache.tiers import OpenTier
from xferkit.tools.cache.usage import Tally

_THREADS = 8
_BATCH = 256


@attrs.frozen
class RecordFault:
    name: str
    path: str
    # "damaged", "removed", "unreadable" or "newer".
    state: str
    problem: str


@contextlib.contextmanager
def store_at(root: Path) -> Iterator[None]:
    """Checks that `root` is a store, and explains the errors of its file system."""
    try:
        if not root.is_dir() or not check_format(root):
            raise InputError(
                f"{root} is not a store: it has no {MARKER}. Pass the path from the config, "
                "such as file.path."
            )
        yield
    except OSError as error:
        kind = InputError if isinstance(error, PermissionError) else TransferError
        raise kind(
            f"cannot use {error.filename or root}: {error.strerror or error}. "
            "Check the mount, and run this as the user that owns the store."
        ) from None


@contextlib.contextmanager
def as_tier(root: Path) -> Iterator[OpenTier]:
    """The store as a read-only tier. Its capacity is known only if its writers have noted one."""
    with contextlib.closing(RecordDirectory(root, None, read_only=True)) as storage:
        note = read_note(root)
        yield OpenTier(
            "store",
            local=not storage.on_network,
            read_only=True,
            storage=storage,
            place=str(root),
            capacity=note.capacity if note else None,
        )


def verify(root: Path, *, repair: bool) -> tuple[Tally, list[RecordFault]]:
    """What was checked, and each record that is not sound."""

    def attempt(listed: tuple[str, os.stat_result]) -> tuple[int, RecordFault | None] | None:
        name, found = listed
        try:
            return found.st_size, _examine(record_path(root, name), name)
        except FileNotFoundError:
            return None  # It has gone since it was listed.

    total, findings, records = Tally(), [], scan(root)
    threads = Threads("maintenance", _THREADS)
    try:
        while batch := list(itertools.islice(records, _BATCH)):
            for size, finding in filter(None, threads.map(attempt, batch)):
                total.add(size)
                if finding:
                    findings.append(finding)
    finally:
        threads.close(0)
    if repair and any(one.state == "damaged" for one in findings):
        with _maintain(root) as directory:
            findings = [*filter(None, (_repair(directory, one) for one in findings))]
    return total, findings


def trim(root: Path, size: int) -> tuple[Tally, Tally]:
    """Evicts down to `size` bytes, and gives what the store held before and after."""
    before = _count(root)
    with _maintain(root) as directory:
        directory.trim(size)
    return before, _count(root)


def _count(root: Path) -> Tally:
    tally = Tally()
    for _, found in scan(root):
        tally.add(found.st_size)
    return tally


@contextlib.contextmanager
def _maintain(root: Path) -> Iterator[Maintenance]:
    owner = (root / MARKER).stat()
    with contextlib.ExitStack() as stack:
        # Under sudo, a ledger that belonged to root would lock the servers out.
        if os.geteuid() == 0 and owner.st_uid != 0:
            stack.callback(os.setegid, os.getegid())
            os.setegid(owner.st_gid)
            stack.callback(os.seteuid, 0)
            os.seteuid(owner.st_uid)
        yield stack.enter_context(contextlib.closing(Maintenance(root)))


def _examine(path: str, name: str) -> RecordFault | None:
    try:
        data, size = read_start(path, record.MAX_RECORD_BYTES)
        record.read_header(data, name, size)  # Catches a file that is longer than any record.
        record.verify(data, name)
    except FileNotFoundError:
        raise
    except OSError as error:
        return RecordFault(name, path, "unreadable", error.strerror or str(error))
    except record.BadRecord as error:
        state = "newer" if isinstance(error, record.NewerRecord) else "damaged"
        return RecordFault(name, path, state, str(error))
    return None


def _repair(directory: Maintenance, finding: RecordFault) -> RecordFault | None:
    """A server may have saved the key again since it was checked, so it is checked once more."""
    if finding.state != "damaged":
        return finding
    now: RecordFault | None = None

    def still_damaged() -> bool:
        nonlocal now
        with contextlib.suppress(FileNotFoundError):
            now = _examine(finding.path, finding.name)
        return now is not None and now.state == "damaged"

    time.sleep(PAUSE)  # Servers get their turn on the store's lock.
    try:
        removed = directory.delete_if(finding.name, still_damaged)
    except OSError as error:
        return attrs.evolve(finding, problem=f"{finding.problem}; not removed: {error.strerror}")
    return attrs.evolve(finding, state="removed") if removed else now
