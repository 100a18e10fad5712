"""`xferkit store`. Only `trim` and `--repair` change anything, and servers may run meanwhile."""

import argparse
import bisect
import contextlib
import itertools
import os
import re
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import attrs

from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.errors import InputError, TransferError
from xferkit.options import parse_size
from xferkit.store import record
from xferkit.store.directory.directory import MARKER, Maintenance, check_format
from xferkit.store.directory.survey import scan
from xferkit.units import show_size

T = TypeVar("T")

# vLLM's keys start with a kind of cache and a model's label, in either order.
_LABEL = re.compile(r".*-[0-9a-f]{16}")
_AGES = {"under an hour": 3600, "under a day": 86400, "under a week": 7 * 86400}
_THREADS = 8
_BATCH = 256
_MAX_ROWS = 50
# Seconds between turns on the lock: longer than those who wait for it sleep.
_TURN = 0.003


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(
        name: str, action: Callable[[Path, argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary.capitalize() + ".")
        command.add_argument("path", type=Path, metavar="PATH", help="the store's directory")
        add_json_flag(command)
        command.set_defaults(action=action)
        return command

    add("info", _info, "show the size by model and by time since last use")
    verify = add("verify", _verify, "check every record, and exit with 1 if any is damaged")
    verify.add_argument("--repair", action="store_true", help="remove the damaged records")
    trim = add("trim", _trim, "remove the least recently used records, down to a size")
    trim.add_argument(
        "--to", "--size", required=True, metavar="SIZE", help='such as "100GiB"; 0 removes all'
    )


def run(args: argparse.Namespace) -> int:
    root = Path(os.path.expanduser(args.path))
    try:
        if not root.is_dir() or not check_format(root):
            raise InputError(
                f"{root} is not a store: it has no {MARKER}. Pass the path from the config, "
                "such as file.path."
            )
        return args.action(root, args)
    except OSError as error:
        kind = InputError if isinstance(error, PermissionError) else TransferError
        raise kind(
            f"cannot use {error.filename or root}: {error.strerror or error}. "
            "Check the mount, and run this as the user that owns the store."
        ) from None


@attrs.define
class _Tally:
    records: int = 0
    bytes: int = 0

    def add(self, found: os.stat_result) -> None:
        self.records += 1
        self.bytes += found.st_size

    def __str__(self) -> str:
        return f"{self.records:,} records, {show_size(self.bytes)}"


@attrs.frozen
class _Finding:
    name: str
    path: str
    # "damaged", "removed", "unreadable" or "newer".
    state: str
    problem: str


def _info(root: Path, args: argparse.Namespace) -> int:
    total, now = _Tally(), time.time()
    models: dict[str, _Tally] = defaultdict(_Tally)
    ages = {age: _Tally() for age in (*_AGES, "a week or more")}
    for found, model in _each(root, _model):
        age = bisect.bisect([*_AGES.values()], now - found.st_mtime)
        for tally in (total, models[model], [*ages.values()][age]):
            tally.add(found)
    models = dict(sorted(models.items(), key=lambda item: -item[1].bytes))
    if args.json:
        groups = {"models": models, "ages": ages}
        tables = {k: {n: attrs.asdict(t) for n, t in group.items()} for k, group in groups.items()}
        print_json({"path": str(root), **attrs.asdict(total), **tables})
        return 0
    for title, group in (("model", models), ("last used", ages)):
        rows = ((name, f"{one.records:,}", show_size(one.bytes)) for name, one in group.items())
        print_table((title, "records", "size"), rows)
        print()
    print(f"{total} in all.")
    return 0


def _verify(root: Path, args: argparse.Namespace) -> int:
    total, findings = _Tally(), []
    for found, finding in _each(root, _examine):
        total.add(found)
        if finding:
            findings.append(finding)
    if args.repair and any(one.state == "damaged" for one in findings):
        with _maintain(root) as directory:
            findings = [*filter(None, (_repair(directory, one) for one in findings))]
    counts = Counter(dict.fromkeys(("damaged", "removed", "unreadable", "newer"), 0))
    counts.update(one.state for one in findings)
    if args.json:
        listed = [attrs.asdict(one) for one in findings]
        print_json({"path": str(root), **attrs.asdict(total), **counts, "findings": listed})
    else:
        if findings:
            rows = [(one.path, one.state, one.problem) for one in findings[:_MAX_ROWS]]
            print_table(("record", "state", "why"), rows)
        if len(findings) > _MAX_ROWS:
            print(f"... and {len(findings) - _MAX_ROWS:,} more. --json lists all.")
        summary = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        print(f"Checked {total}: {summary or 'all sound'}.")
        if counts["damaged"] and not args.repair:
            print("A damaged record is a miss, never a wrong byte. --repair removes it.")
    return 1 if counts["damaged"] or counts["unreadable"] else 0


def _trim(root: Path, args: argparse.Namespace) -> int:
    try:
        size = 0 if re.fullmatch(r"0\s*([kmgtp]i?)?b?", args.to, re.I) else parse_size(args.to)
    except ValueError as expected:
        raise InputError(f"--to must be 0 or {expected}, not {args.to!r:.80}.") from None
    before = _count(root)
    with _maintain(root) as directory:
        directory.trim(size)
    after = _count(root)
    if args.json:
        print_json({"path": str(root), "before": attrs.asdict(before), **attrs.asdict(after)})
    else:
        print(f"The store had {before}, and has {after}.")
    return 0


def _count(root: Path) -> _Tally:
    tally = _Tally()
    for _, found in scan(root):
        tally.add(found)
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

    def attempt(name: str, found: os.stat_result) -> list[tuple[os.stat_result, T]]:
        try:
            return [(found, look(f"{root}/records/{name[:2]}/{name}.xfk", name))]
        except FileNotFoundError:
            return []

    records = scan(root)
    with ThreadPoolExecutor(_THREADS, "xferkit-store") as threads:
        while batch := list(itertools.islice(records, _BATCH)):
            for seen in threads.map(attempt, *zip(*batch, strict=True)):
                yield from seen


def _read(path: str, most: int) -> tuple[bytes, int]:
    """The start of a record, and its size. An open file stays whole even if it is replaced."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            raise FileNotFoundError(path)
        with open(fd, "rb", closefd=False) as file:
            data = file.read(min(most, found.st_size))
        # A pass over a whole store must not push the servers' files out of the page cache.
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return data, found.st_size
    finally:
        os.close(fd)


def _model(path: str, name: str) -> str:
    try:
        data, size = _read(path, record.HEADER_BYTES)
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


def _examine(path: str, name: str) -> _Finding | None:
    try:
        data, size = _read(path, record.MAX_RECORD_BYTES)
        record.read_header(data, name, size)  # Sees a file that is longer than any record.
        record.verify(data, name)
    except FileNotFoundError:
        raise
    except OSError as error:
        return _Finding(name, path, "unreadable", error.strerror or str(error))
    except record.BadRecord as error:
        state = "newer" if isinstance(error, record.NewerRecord) else "damaged"
        return _Finding(name, path, state, str(error))
    return None


def _repair(directory: Maintenance, finding: _Finding) -> _Finding | None:
    """A server may have saved the key again since it was checked, so it is checked once more."""
    if finding.state != "damaged":
        return finding
    now: _Finding | None = None

    def still_damaged() -> bool:
        nonlocal now
        with contextlib.suppress(FileNotFoundError):
            now = _examine(finding.path, finding.name)
        return now is not None and now.state == "damaged"

    time.sleep(_TURN)
    try:
        removed = directory.delete_if(finding.name, still_damaged)
    except OSError as error:
        return attrs.evolve(finding, problem=f"{finding.problem}; not removed: {error.strerror}")
    return attrs.evolve(finding, state="removed") if removed else now
