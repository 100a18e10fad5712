"""Confines a plugin to an area of its own, for the doctor, the benchmarks and the suite."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.options import convert, expand, with_role
from xferkit.errors import ConfigError
from xferkit.registry import Registry


@attrs.frozen
class Area:
    # The plugin's options, changed so that it stays inside the area.
    options: Mapping[str, Any] = attrs.field(repr=False)
    # False if the plugin has no way to keep records apart, so that it works among the live ones.
    confined: bool
    # None if the capacity is still the configured one.
    capacity: int | None
    # The directories that were made for it.
    directories: tuple[str, ...] = ()


@contextlib.contextmanager
def confine(registry: Registry, name: str, capacity: int) -> Iterator[Area]:
    """Runs the plugin's own `scratch` function if it has one, and else moves its directories."""
    plugin = registry.plugin(name)
    options = registry.table(name)
    label = f"xferkit-scratch-{secrets.token_hex(6)}"
    with contextlib.ExitStack() as stack:
        if plugin.scratch:
            changes = dict(stack.enter_context(plugin.scratch(expand(options, name), label)))
        else:
            changes = {
                key: str(stack.enter_context(_directory(f"{name}.{key}", options.get(key), label)))
                for key in with_role(plugin.Options, "directory")
            }
        limits = dict.fromkeys(with_role(plugin.Options, "capacity") if changes else (), capacity)
        ports = dict.fromkeys(with_role(plugin.Options, "port"), 0)
        yield Area(
            options | ports | changes | limits,
            confined=bool(changes),
            capacity=capacity if limits else None,
            directories=() if plugin.scratch else tuple(changes.values()),
        )


def nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if os.path.lexists(one))


@contextlib.contextmanager
def _directory(key: str, configured: object, label: str) -> Iterator[Path]:
    """A new directory on the file system of the configured one, which need not exist yet."""
    given = (
        tempfile.gettempdir() if configured is None else expand(configured, key, allow_gaps=False)
    )
    try:
        path = convert(given, Path).absolute()
    except ValueError as expected:
        raise ConfigError(f"{key} must be {expected}, not {configured!r:.80}.") from None
    try:
        parent = nearest_existing(path)
        folder = tempfile.TemporaryDirectory("", f".{label}-", parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise ConfigError(
            f"cannot write to {path} ({error.strerror}). Set {key} to a directory that this user "
            "may write to, or fix its permissions."
        ) from None
    with folder as made:
        yield Path(made)
