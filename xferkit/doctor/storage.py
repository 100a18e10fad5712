"""Checks of a storage tier. Its records go beside a live store, so that none is evicted for them.

Where a plugin has no place beside its store, they are few, have random keys, and are deleted.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.connector import Connector
from xferkit.doctor.findings import Finding, Warnings, explain, moved
from xferkit.doctor.machine import PIECE, compare, sample
from xferkit.errors import TransferError, Unavailable, XferkitError
from xferkit.options import fold
from xferkit.registry import Registry
from xferkit.store.directory.directory import MARKER, check_format
from xferkit.store.directory.survey import scan
from xferkit.store.record import MAX_RECORD_BYTES
from xferkit.trial import folder_at, one_tier
from xferkit.units import show_size

_PIECES = 16
_PIECES_IN_A_SHARED_STORE = 4
_SCRATCH_CAPACITY = 3 * _PIECES * PIECE


def tier(values: Mapping[str, Any], name: str) -> Iterator[Finding]:
    registry = Registry(one_tier(values, name))
    options: Any = registry.options(name)
    if fold(name) == "memory":
        yield from _memory(values, registry, options)
    elif fold(name) == "mooncake":
        yield from _mooncake(values, options)
    elif fold(name) in ("file", "hf3fs"):
        yield from _directory(values, name, options.path or _default_path(registry, name), options)
    else:
        yield from _round_trip(one_tier(values, name), name, _PIECES_IN_A_SHARED_STORE)


def _default_path(registry: Registry, name: str) -> Path:
    with contextlib.closing(registry.open("storage", name)) as plugin:
        return Path(plugin.stats()["path"])


def _directory(values: Mapping[str, Any], name: str, root: Path, options: Any) -> Iterator[Finding]:
    root = root.absolute()
    is_store = os.access(root / MARKER, os.R_OK) and check_format(root)
    with folder_at(root) as scratch:
        trial = one_tier(values, name, path=scratch, capacity=_SCRATCH_CAPACITY)
        findings = [*_as_if(root, scratch, _round_trip(trial, name, _PIECES))]
        total, _, free = shutil.disk_usage(scratch)
    yield from findings
    if findings[0].status == "failed":
        return
    if is_store:
        inside = [
            *root.glob("records/*"),
            *(root / one for one in ("records", "drafts", "ledgers")),
        ]
        if denied := [one for one in inside if one.exists() and not os.access(one, os.W_OK)]:
            raise Unavailable(
                f"cannot write to {denied[0]}, which another user made",
                "Run all the processes of a store as one user, or change its owner.",
            )
    if options.capacity < MAX_RECORD_BYTES:
        raise Unavailable(
            f"{name}.capacity is {show_size(options.capacity)}, which is less than one record",
            'Raise it. A bare number is bytes, so give a unit, as in "200GiB".',
        )
    # Only a disk that is nearly too small is worth a scan. Some report no size at all.
    if total and free < options.capacity and (room := free + _stored(root)) < options.capacity:
        yield Finding(
            "",
            "warning",
            f"{name}.capacity is {show_size(options.capacity)}, but the file system has room for "
            f"{show_size(room)}. Once it is full, saves fail where they would evict.",
            f"Lower {name}.capacity, or free some space.",
        )


def _stored(root: Path) -> int:
    return sum(found.st_size for _, found in scan(root))


def _memory(values: Mapping[str, Any], registry: Registry, options: Any) -> Iterator[Finding]:
    segment = options.directory / f"xferkit-memory-{os.geteuid()}-{options.name}"
    # A segment outlives its users, so none is made under its real name.
    changes = {}
    if live := segment.exists():
        registry.open("storage", "memory").close()
        changes = {"capacity": 4 * PIECE}
    with folder_at(options.directory) as scratch:
        if not options.directory.is_dir():
            raise Unavailable(f"{options.directory} does not exist", "Set memory.directory.")
        trial = one_tier(values, "memory", directory=scratch, **changes)
        pieces = 1 if live else min(max((options.capacity or 1 << 30) // PIECE // 3, 1), _PIECES)
        yield from _as_if(options.directory, scratch, _round_trip(trial, "memory", pieces))


def _mooncake(values: Mapping[str, Any], options: Any) -> Iterator[Finding]:
    """It gives the store no memory if it can help it: records of others would be lost with that."""
    guest = one_tier(values, "mooncake", segment_size=None)
    try:
        yield from _round_trip(guest, "mooncake", _PIECES_IN_A_SHARED_STORE)
    except _NotSaved:
        if not options.segment_size:
            raise
        yield from _round_trip(one_tier(values, "mooncake"), "mooncake", _PIECES_IN_A_SHARED_STORE)


def _as_if(real: Path, scratch: Path, findings: Iterator[Finding]) -> Iterator[Finding]:
    """Names the configured path in place of the scratch one."""
    try:
        found = [*findings]
    except XferkitError as error:
        found = [explain("", error)]
    for one in found:
        text, path = (t and t.replace(str(scratch), str(real)) for t in (one.found, one.path))
        yield attrs.evolve(one, found=text or "", path=path)


class _NotSaved(Unavailable):
    pass


def _round_trip(values: Mapping[str, Any], name: str, pieces: int) -> Iterator[Finding]:
    source, target = sample(pieces)
    with Warnings() as logged, Connector(**values) as connector:
        for _ in range(2):  # The first turn warms up.
            keys = [f"doctor/{secrets.token_hex(16)}" for _ in source]
            try:
                began = time.perf_counter()
                saved = connector.save(dict(zip(keys, source, strict=True))).result()
                between = time.perf_counter()
                if not all(saved.values()):
                    raise _NotSaved(
                        f"a save failed ({logged[0] if logged else 'it had no room'})",
                        "Check that the back end is up, and that it has free space and capacity.",
                    )
                loaded = connector.load(keys, dict(zip(keys, target, strict=True))).result()
                ended = time.perf_counter()
            finally:
                with contextlib.suppress(TransferError):
                    connector.delete(keys)
            if len(loaded) < len(keys):
                raise Unavailable(
                    f"a record was saved, but did not load ({logged[0] if logged else 'absent'})",
                    "Check the back end's health and its capacity.",
                )
            compare(source, target)
        stats = connector.stats()["plugins"][name]
    path = ", ".join(f"{key} {value}" for key, value in stats.items() if isinstance(value, str))
    yield moved(path or name, source.nbytes, save=between - began, load=ended - between)
    for line in dict.fromkeys(logged):
        yield attrs.evolve(explain("", XferkitError(line)), status="warning")
