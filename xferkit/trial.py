"""Configs for trying out one part of a user's config, clear of what its servers keep."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xferkit import config
from xferkit.errors import Unavailable
from xferkit.options import fold, fold_keys
from xferkit.registry import Registry

_SERVERS_OWN = ("transport", "listen", "advertise", "notify_port")


def narrow(values: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """The config with no storage or transport but those in `changes`, nor options for any other.

    It has none of the config's ports either, since a running server may hold them.
    """
    table = {k: v for k, v in fold_keys(values.items()).items() if k not in _SERVERS_OWN}
    table |= {"storage": (), **changes}
    if isinstance(tcp := table.get("tcp"), Mapping):
        table["tcp"] = {key: value for key, value in tcp.items() if fold(key) != "port"}
    plugins = {fold(name) for name in Registry({}).names}
    used = {fold(name) for _, name in config.parse(table, plugins).settings.selected}
    unused = plugins - used - set(config.DEFAULT_STAGING.values())
    return {key: value for key, value in table.items() if key not in unused}


def one_tier(values: Mapping[str, Any], name: str, **options: Any) -> dict[str, Any]:
    """The config with one storage plugin, and some of that plugin's options changed."""
    own = fold_keys(values.get(fold(name), {}).items()) | options
    return narrow({**values, fold(name): own}, storage=name)


@contextlib.contextmanager
def folder_at(path: Path) -> Iterator[Path]:
    """A new directory on the file system of `path`, which need not exist and is not created."""
    path = path.absolute()
    try:
        near = next(one for one in (path, *path.parents) if os.path.lexists(one))
        folder = tempfile.TemporaryDirectory("", ".xferkit-", near, ignore_cleanup_errors=True)
    except OSError as error:
        raise Unavailable(
            f"cannot write to {path} ({error.strerror})",
            "Choose a directory that this user may write to, or fix its permissions.",
        ) from None
    with folder as name:
        yield Path(name)
