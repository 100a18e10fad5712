"""Confines a plugin to an area of its own, for the doctor, the benchmarks and the suite."""

import contextlib
import os
import secrets
import tempfile
import typing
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


@contextlib.contextmanager
def confine(registry: Registry, name: str, capacity: int) -> Iterator[Area]:
    """Runs the plugin's own `scratch` function if it has one, and else moves its directories."""
    module, options_class = registry.module(name), registry.options_class(name)
    options = registry.table(name)
    label = f"xferkit-scratch-{secrets.token_hex(6)}"
    with contextlib.ExitStack() as stack:
        if hasattr(module, "scratch"):
            changes = dict(stack.enter_context(module.scratch(expand(options, name), label)))
        else:
            changes = {
                key: str(stack.enter_context(_directory(f"{name}.{key}", options.get(key), label)))
                for key in directory_options(registry, name)
            }
        limits = dict.fromkeys(capacity_options(registry, name) if changes else (), capacity)
        ports = dict.fromkeys(with_role(options_class, "port"), 0)
        yield Area(options | ports | changes | limits, bool(changes), capacity if limits else None)


def directory_options(registry: Registry, name: str) -> list[str]:
    """A plugin of contract version 1 declares no roles, so its names and types must tell."""
    options_class = registry.options_class(name)
    if registry.traits(name).capabilities is not None:
        return with_role(options_class, "directory")
    given, hints = expand(registry.table(name), name), typing.get_type_hints(options_class)
    found = []
    for key, field in attrs.fields_dict(options_class).items():
        value = given.get(key, field.default)
        is_path = Path in (hints[key], *typing.get_args(hints[key])) and value is not None
        # An existing file is something to read, such as a certificate.
        is_file = isinstance(value, str | Path) and os.path.isfile(os.path.expanduser(value))
        if key == "path" or field.metadata.get("role") == "directory" or (is_path and not is_file):
            found.append(key)
    return found


def capacity_options(registry: Registry, name: str) -> list[str]:
    options_class = registry.options_class(name)
    declares_roles = registry.traits(name).capabilities is not None
    if not declares_roles and "capacity" in attrs.fields_dict(options_class):
        return ["capacity"]
    return with_role(options_class, "capacity")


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
