"""The SHA-256 of files, of which a large one is read only once for all who use it.

A result is noted in the user's cache. For a large file it is also noted beside that file, where
other pods and hosts find it. Engines that start together take turns, so one reads and the others
find its note.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from xferkit import Threads, backoff

log = logging.getLogger("xferkit")

NOTES_FOLDER = ".xferkit-hashes"
LARGE_BYTES = 64 << 20
# After waiting this long for another process's result, it reads the file itself.
_PATIENCE = 600.0
_SHA256 = re.compile(r"[0-9a-f]{64}")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_files(paths: Sequence[Path]) -> dict[str, str]:
    threads = Threads("hash", 16)
    try:
        return dict(zip((path.name for path in paths), threads.map(hash_file, paths), strict=True))
    finally:
        threads.close(timeout=0)


def signature(path: Path) -> list[object]:
    """Changes whenever the file does."""
    found = path.stat()
    return [str(path.resolve()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def hash_file(path: Path) -> str:
    real = path.resolve()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    notes = [cache / "xferkit" / "hashes" / digest(state := signature(real))]
    if large := real.stat().st_size >= LARGE_BYTES:
        # Its path and its inode may differ from one mount to the next.
        notes.append(real.parent / NOTES_FOLDER / digest([real.name, *state[2:]]))
    with open(real, "rb") as file:
        if not (found := _downloaded_as(real) or _noted(notes)):
            _take_turn(file)
            if not (found := _noted(notes)):
                log.log(logging.INFO if large else logging.DEBUG, "hashing %s", real)
                found = hashlib.file_digest(file, "sha256").hexdigest()
        for note in notes:
            _write(note, found)
    return found


def _downloaded_as(path: Path) -> str | None:
    """`hf download --local-dir` notes each file's commit, its hash, and when it was complete."""
    with contextlib.suppress(OSError, ValueError):
        note = path.parent / ".cache" / "huggingface" / "download" / f"{path.name}.metadata"
        _, found, when = note.read_text().split()
        if _SHA256.fullmatch(found) and path.stat().st_ctime <= float(when):
            return found
    return None


def _noted(notes: Sequence[Path]) -> str | None:
    for note in notes:
        with contextlib.suppress(OSError, ValueError):
            if _SHA256.fullmatch(known := note.read_text()):
                return known
    return None


def _take_turn(file: BinaryIO) -> None:
    """The turn lasts until the file is closed."""
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        for _ in backoff(_PATIENCE, longest=0.2):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _write(note: Path, found: str) -> None:
    with contextlib.suppress(OSError):  # Weights often lie on a read-only mount.
        if _noted([note]) != found:
            note.parent.mkdir(parents=True, exist_ok=True)
            draft = note.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(found)
            draft.rename(note)
