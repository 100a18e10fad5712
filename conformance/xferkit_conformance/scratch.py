"""Confines a plugin's options to an area that the run makes, and removes it afterwards."""

import contextlib
import shutil
import tempfile
import typing
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import attrs

import xferkit

CAPACITY = 128 << 20
SMALL_CAPACITY = 32 << 20


@attrs.frozen
class Area:
    options: Mapping[str, Any] = attrs.field(repr=False)
    confined: bool
    # Set if the suite chose it, which it does only inside an area of its own.
    capacity: int | None


def fold(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@contextlib.contextmanager
def confine(name: str, given: Mapping[str, Any], label: str, capacity: int) -> Iterator[Area]:
    """Runs the plugin's own `scratch` if it has one, and otherwise redirects its paths."""
    module = next(one for one in entry_points(group="xferkit") if one.name == name).load()
    fields = attrs.fields_dict(module.Options) if hasattr(module, "Options") else {}
    options = {fold(key): value for key, value in given.items()}
    with contextlib.ExitStack() as stack:
        if hasattr(module, "scratch"):
            changes = dict(stack.enter_context(module.scratch(dict(options), label)))
        else:
            hints = typing.get_type_hints(module.Options) if fields else {}
            changes = {
                key: str(stack.enter_context(_directory(key, options.get(key), label)))
                for key, field in fields.items()
                if _is_place(key, hints[key], options.get(key, field.default))
            }
        if changes and "capacity" in fields:
            yield Area(options | changes | {"capacity": capacity}, True, capacity)
        else:
            yield Area(options | changes, bool(changes), None)


def _is_place(key: str, hint: object, value: object) -> bool:
    """A `Path` that names an existing file is something to read, such as a certificate."""
    if key == "path":
        return True
    if Path not in (hint, *typing.get_args(hint)) or value is None:
        return False
    return not (isinstance(value, str | Path) and Path(value).expanduser().is_file())


@contextlib.contextmanager
def _directory(key: str, inside: object, label: str) -> Iterator[Path]:
    """Inside the configured directory, so that it is on the file system that is to be tested."""
    if inside is not None and (not isinstance(inside, str | Path) or not str(inside)):
        raise xferkit.ConfigError(f"{key} must be a path, not {inside!r:.80}.")
    parent = Path(inside or tempfile.gettempdir()).expanduser().absolute()
    area = parent / f"{label}-{key}"
    missing = [folder for folder in area.parents if not folder.exists()]
    try:
        area.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise xferkit.ConfigError(
            f"cannot make a scratch directory in {parent}: {error.strerror}. "
            f"Set {key} to a directory that this user may write to."
        ) from None
    try:
        yield area
    finally:
        shutil.rmtree(area, ignore_errors=True)
        for folder in missing:
            with contextlib.suppress(OSError):
                folder.rmdir()
