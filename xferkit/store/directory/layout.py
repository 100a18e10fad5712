"""What lies where in a store directory. Whatever does not fit these patterns is not ours."""

import contextlib
import errno
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from xferkit.errors import ConfigError

T = TypeVar("T")
# A `map` that gives a list, and may overlap its calls.
Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

VERSION = 1
MARKER = "xferkit-store.json"
HISTORY = "history"
CAPACITY = "xferkit-capacity.json"
TOP_FILES = (MARKER, HISTORY, CAPACITY)
LEDGER = re.compile(r"[0-9a-f]{32}\.ledger")
FOLDER = re.compile(r"[0-9a-f]{2}")
# Where no lock shows whether a writer lives, what it has not touched for this long is cleared up.
ABANDONED_AFTER = 3600
# Non-blocking, so that a pipe under a file's name cannot hang the open.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

_RECORD_OR_DRAFT = re.compile(r"[0-9a-f]{64}\.xfk|[0-9a-f]{32}-[0-9]+\.draft")


def record_path(root: Path | str, name: str) -> str:
    return f"{root}/records/{name[:2]}/{name}.xfk"


def record_folders(root: Path) -> list[str]:
    return listing(root / "records", FOLDER)


def list_folder(root: Path, folder: str) -> tuple[list[str], list[str]]:
    """The names of its records, and the paths of its drafts."""
    path = f"{root}/records/{folder}"
    files = listing(path, _RECORD_OR_DRAFT)
    names = [file[:64] for file in files if file.endswith(".xfk") and file[:2] == folder]
    return names, [f"{path}/{file}" for file in files if file.endswith(".draft")]


def scan(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every record's name and status."""
    for name in each_name(root):
        if found := status(record_path(root, name)):
            yield name, found


def each_name(root: Path) -> Iterator[str]:
    """Every record's name. It holds no folder's listing whole."""
    for folder in sorted(record_folders(root)):
        with ignoring(is_gone), os.scandir(f"{root}/records/{folder}") as files:
            for file in (one.name for one in files):
                if file[:2] == folder and file[64:] == ".xfk" and _RECORD_OR_DRAFT.match(file):
                    yield file[:64]


def check_format(root: Path) -> bool:
    """Whether `root` is a store already. Raises, and changes nothing, if it is not ours to open."""
    try:
        with open(root / MARKER, "rb") as file:
            version = json.loads(file.read(4096))["format"]
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if type(version) is not int:
        raise ConfigError(f"{root / MARKER} is damaged. Restore it, or choose another path.")
    if version != VERSION:
        raise ConfigError(
            f"{root} has store format {version}, and this xferkit reads format {VERSION}. "
            "Upgrade xferkit, or choose another path. The directory was not changed."
        )
    return True


def mark_as_store(root: Path, draft: str, fd: int) -> None:
    """Takes over `fd`, which is the open draft."""
    with open(fd, "w") as file:
        print(json.dumps({"format": VERSION}), file=file, flush=True)
        # An empty marker after a power cut would lock everyone out.
        os.fsync(file.fileno())
    os.rename(draft, root / MARKER)


def status(path: str) -> os.stat_result | None:
    """None unless it is a plain file."""
    try:
        found = os.lstat(path)
    except OSError as error:
        if is_gone(error):
            return None
        raise
    return found if stat.S_ISREG(found.st_mode) else None


def listing(folder: Path | str, pattern: re.Pattern[str]) -> list[str]:
    with ignoring(is_gone):
        return list(filter(pattern.fullmatch, os.listdir(folder)))
    return []


def read_start(path: str, most: int) -> tuple[bytes, int]:
    """The start of a record, and its size. An open file stays whole even if it is replaced."""
    fd = os.open(path, READ)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        wanted = min(most, found.st_size)
        if wanted < found.st_size:
            _advise(fd, "POSIX_FADV_RANDOM")  # The kernel would read four times as much.
        data = b""
        while len(data) < wanted and (more := os.read(fd, wanted - len(data))):
            data += more
        # A pass over a whole store must not push the servers' files out of the page cache.
        _advise(fd, "POSIX_FADV_DONTNEED")
        return data, found.st_size
    finally:
        os.close(fd)


def _advise(fd: int, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.posix_fadvise(fd, 0, 0, getattr(os, advice))


def remove(path: str, last_used_at: int | None = None) -> int | None:
    """Gives the bytes that it freed, or None if the record is absent or has been used since."""
    found = status(path)
    if found is None or last_used_at not in (None, found.st_mtime_ns):
        return None
    with ignoring(is_gone):
        os.unlink(path)
        return found.st_size
    return None


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def ignoring(is_expected: Callable[[OSError], bool]) -> Iterator[None]:
    """As `contextlib.suppress`, for errors that only their number tells apart."""
    try:
        yield
    except OSError as error:
        if not is_expected(error):
            raise


def attempt(action: Callable[..., T], *arguments: object) -> T | OSError:
    try:
        return action(*arguments)
    except OSError as error:
        return error


def is_gone(outcome: object) -> bool:
    """Whether this error says that a file is absent. ESTALE says that another host removed it."""
    absent = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
    return isinstance(outcome, OSError) and outcome.errno in absent


def is_full(outcome: object) -> bool:
    """Whether this is the error of a file system that is out of blocks, inodes or quota."""
    return isinstance(outcome, OSError) and outcome.errno in (errno.ENOSPC, errno.EDQUOT)
