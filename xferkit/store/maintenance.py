"""Inspects, verifies and trims a store directory, while servers may be using it."""

import bisect
import contextlib
import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import attrs

from xferkit.config.units import show_size
from xferkit.errors import InputError, TransferError
from xferkit.runtime.threads import Threads
from xferkit.store import record
from xferkit.store.directory.layout import MARKER, check_format, read_start, record_path, scan
from xferkit.store.directory.ledger import PAUSE
from xferkit.store.directory.maintenance import Maintenance

T = TypeVar("T")

# vLLM's keys start with a kind of cache and a model's label, in either order.
_LABEL = re.compile(r".*-[0-9a-f]{16}")
AGES = ("under an hour", "under a day", "under a week", "a week or more")
_AGE_BOUNDS = (3600, 86400, 7 * 86400)
_THREADS = 8
_BATCH = 256


@attrs.define
class Tally:
    records: int = 0
    bytes: int = 0

    def add(self, nbytes: int) -> None:
        self.records += 1
        self.bytes += nbytes

    def __str__(self) -> str:
        return f"{self.records:,} records, {show_size(self.bytes)}"


@attrs.frozen
class Finding:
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


def age_of(seconds: float) -> str:
    return AGES[bisect.bisect(_AGE_BOUNDS, seconds)]


def usage(root: Path) -> tuple[Tally, dict[str, Tally], dict[str, Tally]]:
    """The whole store, each model with the largest first, and each time since last use."""
    total, now = Tally(), time.time()
    models: dict[str, Tally] = defaultdict(Tally)
    ages = {age: Tally() for age in AGES}
    for found, model in _each(root, _model):
        for tally in (total, models[model], ages[age_of(now - found.st_mtime)]):
            tally.add(found.st_size)
    return total, dict(sorted(models.items(), key=lambda item: -item[1].bytes)), ages


def verify(root: Path, *, repair: bool) -> tuple[Tally, list[Finding]]:
    """What was checked, and each record that is not sound."""
    total, findings = Tally(), []
    for found, finding in _each(root, _examine):
        total.add(found.st_size)
        if finding:
            findings.append(finding)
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


def _each(root: Path, look: Callable[[str, str], T]) -> Iterator[tuple[os.stat_result, T]]:
    """`look(path, name)` for each record that is still there."""

    def attempt(listed: tuple[str, os.stat_result]) -> tuple[os.stat_result, T] | None:
        name, found = listed
        try:
            return found, look(record_path(root, name), name)
        except FileNotFoundError:
            return None

    records = scan(root)
    with contextlib.ExitStack() as stack:
        threads = Threads("maintenance", _THREADS)
        stack.callback(threads.close, 0)
        while batch := list(itertools.islice(records, _BATCH)):
            yield from filter(None, threads.map(attempt, batch))


def _model(path: str, name: str) -> str:
    try:
        data, size = read_start(path, record.HEADER_BYTES)
        key = record.read_header(data, name, size).key
    except FileNotFoundError:
        raise
    except record.NewerRecord:
        return "(newer format)"
    except (record.BadRecord, OSError):
        return "(damaged or unreadable)"
    if len(parts := key.decode(errors="replace").split("/")) > 2:
        for label, kind in (parts[:2], parts[1::-1]):
            if _LABEL.fullmatch(label):
                return f"{label} ({kind})"
    return "(other keys)"


def _examine(path: str, name: str) -> Finding | None:
    try:
        data, size = read_start(path, record.MAX_RECORD_BYTES)
        record.read_header(data, name, size)  # Catches a file that is longer than any record.
        record.verify(data, name)
    except FileNotFoundError:
        raise
    except OSError as error:
        return Finding(name, path, "unreadable", error.strerror or str(error))
    except record.BadRecord as error:
        state = "newer" if isinstance(error, record.NewerRecord) else "damaged"
        return Finding(name, path, state, str(error))
    return None


def _repair(directory: Maintenance, finding: Finding) -> Finding | None:
    """A server may have saved the key again since it was checked, so it is checked once more."""
    if finding.state != "damaged":
        return finding
    now: Finding | None = None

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
