"""Checks of a storage tier. Its records go beside a live store, so that none is evicted for them.

Where a plugin has no scratch area, they are few, have random keys, and are deleted.
"""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.config import Config
from xferkit.config.options import with_role
from xferkit.config.scratch import nearest_existing
from xferkit.config.units import show_size
from xferkit.connector import Connector
from xferkit.contracts import Reporting
from xferkit.errors import TransferError, Unavailable, XferkitError
from xferkit.registry import Registry
from xferkit.store.directory.capacity import read_note
from xferkit.store.directory.layout import MARKER, check_format, scan
from xferkit.store.record import MAX_RECORD_BYTES
from xferkit.tools.doctor.findings import Finding, Warnings, explain, moved, split_off_fix
from xferkit.tools.doctor.machine import PIECE, compare, sample
from xferkit.tools.trial import for_inspection, one_tier

_PIECES = 16
_PIECES_IN_A_SHARED_STORE = 4
_PIECES_WHEN_SHORT_OF_ROOM = 2
# A scratch area holds both turns of a round trip, and has room to spare.
_CAPACITY_PER_PIECE = 3 * PIECE
# How the store logs an error that a plugin raised, before it says how long the tier rests.
_RAISED = re.compile(r"""storage "[^"]*": \w+\((['"])(?P<message>.*)\1\); [^;]*""")


class _NotSaved(Unavailable):
    pass


def tier(values: Mapping[str, Any], name: str) -> Iterator[Finding]:
    registry = Registry(one_tier(values, name))
    keys = with_role(registry.options_class(name), "directory")
    if (configured := registry.settings.tier(name)) and configured.read_only:
        with contextlib.closing(registry.open("storage", name)) as plugin:
            plugin.contains([secrets.token_hex(32)])
        found = "it opens and answers a lookup. It is read-only, so no bytes were moved"
        yield Finding("", "ok", found)
    elif keys and not registry.plugin(name).scratch:
        yield from _in_a_directory(registry, name, keys[0])
    else:
        yield from _in_a_shared_store(registry, name)


def _in_a_shared_store(registry: Registry, name: str) -> Iterator[Finding]:
    """Donates memory to the store only if a save fails without. Others may put records in that
    memory, and would lose them when the doctor ends."""
    pieces, donations = _PIECES_IN_A_SHARED_STORE, registry.options_with_role(name, "donation")
    with Config(**registry.values).scratch(name, pieces * _CAPACITY_PER_PIECE) as area:
        member = one_tier(registry.values, name, **area.options)
        try:
            yield from _round_trip(one_tier(member, name, **dict.fromkeys(donations)), name, pieces)
        except _NotSaved:
            if not any(donations.values()):
                raise
            yield from _round_trip(member, name, pieces)


def _in_a_directory(registry: Registry, name: str, key: str) -> Iterator[Finding]:
    root = Path(getattr(registry.options(name), key) or _default_path(registry, name)).absolute()
    if os.access(root / MARKER, os.R_OK):
        check_format(root)
    total, _, free = shutil.disk_usage(nearest_existing(root))
    roomy = not total or free > 2 * _PIECES * _CAPACITY_PER_PIECE  # Some report no size at all.
    pieces = _PIECES if roomy else _PIECES_WHEN_SHORT_OF_ROOM
    config = Config(**one_tier(registry.values, name, **{key: root}))
    capacities = registry.options_with_role(name, "capacity")
    with config.scratch(name, pieces * _CAPACITY_PER_PIECE) as area:
        # If the real directory is missing, the plugin must show that it can make one.
        scratch = Path(area.options[key], "" if root.exists() else "new")
        trial = one_tier(config, name, **{**area.options, key: scratch})
        try:
            findings = [*_round_trip(trial, name, pieces)]
            made = os.listdir(scratch)
            if MARKER not in made:
                # Opening an existing store shows whether the options fit it. Otherwise a new one
                # of the configured size is made, since a plugin may take all of its room at once.
                exists = made and all((root / one).exists() for one in made)
                shutil.rmtree(scratch)
                scratch.mkdir()
                whole = config if exists else one_tier(trial, name, **capacities)
                Registry(whole).open("storage", name).close()
            elif unset := [one for one in capacities if capacities[one] is None]:
                # The store has its own capacity, and a new one shows the plugin's default.
                place = root if (root / MARKER).exists() else scratch / "unset"
                member = one_tier(trial, name, **capacities, **{key: place})
                facts = _facts(member, name, read_only=place == root)
                capacities |= dict.fromkeys(unset, facts.get("capacity_bytes"))
        except XferkitError as error:
            findings, made = [explain("", error)], []
    for finding in findings:  # The user knows the store's path, and not the scratch area's.
        found = finding.found.replace(str(scratch), str(root))
        path = finding.path and finding.path.replace(str(scratch), str(root))
        yield attrs.evolve(finding, found=found, path=path)
    if MARKER in made:
        _check_owner(root)
        for option, capacity in capacities.items():
            if capacity is not None:
                room = free if total else None
                yield from _check_capacity(root, f"{name}.{option}", capacity, room)


def _default_path(registry: Registry, name: str) -> str:
    options_class = registry.options_class(name)
    fields = attrs.fields_dict(options_class)
    # Without its capacity, which the store would note and other processes would then take.
    unset = [one for one in with_role(options_class, "capacity") if fields[one].default is None]
    member = one_tier(registry.values, name, **dict.fromkeys(unset))
    return str(_facts(member, name).get("path", tempfile.gettempdir()))


def _facts(values: Mapping[str, Any], name: str, *, read_only: bool = False) -> Mapping[str, Any]:
    """What a tier says of itself."""
    registry = for_inspection(Registry(values), name, read_only=read_only)
    with contextlib.closing(registry.open("storage", name)) as plugin:
        return plugin.stats() if registry.traits(name).offers(plugin, Reporting) else {}


def _check_owner(root: Path) -> None:
    for folder in (*root.glob("records/*"), root / "records", root / "drafts", root / "ledgers"):
        if folder.exists() and not os.access(folder, os.W_OK):
            raise Unavailable(
                f"cannot write to {folder}, which another user made",
                "Run all the processes of a store as one user, or change its owner.",
            )


def _check_capacity(root: Path, key: str, capacity: int, free: int | None) -> Iterator[Finding]:
    if capacity < MAX_RECORD_BYTES:
        raise Unavailable(
            f"{key} is {show_size(capacity)}, which is less than one record",
            'Raise it. A bare number is bytes, so give a unit, as in "200GiB".',
        )
    if (note := read_note(root)) and note.given and note.capacity > capacity:
        found = (
            f"{key} is {show_size(capacity)}, but the store was last given "
            f"{show_size(note.capacity)}. Saves will evict what exceeds the lower figure."
        )
        yield Finding("", "warning", found, f"Remove {key} to take the store's.")
    # Only a disk that is nearly too small is worth a scan.
    if free is None or free >= capacity:
        return
    if (room := free + sum(found.st_size for _, found in scan(root))) < capacity:
        found = (
            f"{key} is {show_size(capacity)}, but the file system has room for {show_size(room)}."
        )
        yield Finding("", "warning", found, f"Lower {key}, or free some space.")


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
                    cause, fix = _last_fault(logged)
                    raise _NotSaved(
                        f"a save failed ({cause or 'it had no room'})",
                        fix or "Check that the back end is up, and has free space and capacity.",
                    )
                loaded = connector.load(keys, dict(zip(keys, target, strict=True))).result()
                ended = time.perf_counter()
            finally:
                with contextlib.suppress(TransferError):
                    connector.delete(keys)
            if len(loaded) < len(keys):
                cause, fix = _last_fault(logged)
                raise Unavailable(
                    f"a record was saved, but did not load ({cause or 'absent'})",
                    fix or "Check the back end's health and its capacity.",
                )
            compare(source, target)
        stats = connector.stats()["plugins"][name]
    path = ", ".join(f"{key} {value}" for key, value in stats.items() if isinstance(value, str))
    yield moved(path or name, source.nbytes, save=between - began, load=ended - between)
    for line in dict.fromkeys(logged):
        yield attrs.evolve(explain("", XferkitError(line)), status="warning")


def _last_fault(logged: list[str]) -> tuple[str, str]:
    """The cause that the store logged, and the plugin's fix if it gave one. A plugin's own warnings
    may have come before it."""
    line = logged[-1] if logged else ""
    if raised := _RAISED.fullmatch(line):
        line = raised["message"]
    cause, fix = split_off_fix(line)
    return cause.rstrip("."), fix
