"""Keeps the meaning of a config's relative paths for a tier that is opened later, or elsewhere.

By then the process may have moved, and its first working directory may be renamed or removed. A
store's directory stays at the path that it had at the start, since a running tier and its
neighbours go on using that path. Any other file, such as a certificate, moves with its folder.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.options import with_role
from xferkit.errors import ConfigError
from xferkit.registry import Registry


class StartFolder:
    """The working directory at the moment when this was made."""

    def __init__(self) -> None:
        # None if it had been removed already.
        self.name: str | None = None
        self._fd: int | None = None
        with contextlib.suppress(FileNotFoundError, PermissionError):
            self.name = os.getcwd()
            self._fd = os.open(".", os.O_PATH)

    def find(self) -> str | None:
        """Where it is now, or else a folder that has taken its name. None if neither can be
        entered."""
        places = [self.name]
        if self._fd is not None:
            with contextlib.suppress(OSError):
                places.insert(0, os.readlink(f"/proc/self/fd/{self._fd}"))
        return next((place for place in places if place and os.path.isdir(f"{place}/.")), None)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


class AnchoredRegistry(Registry):
    """Its plugins get absolute paths. Directories start from `stores_from`, and other paths from
    `files_from`. With None, those stay relative."""

    def __init__(
        self, values: Mapping[str, Any], stores_from: str | None, files_from: str | None
    ) -> None:
        super().__init__(values)
        self._stores_from, self._files_from = stores_from, files_from

    def options(self, name: str) -> object:
        options: Any = super().options(name)
        stores, changes = with_role(type(options), "directory"), {}
        for key, path in relative_paths(options).items():
            if start := self._stores_from if key in stores else self._files_from:
                changes[key] = type(getattr(options, key))(join(start, path))
        return attrs.evolve(options, **changes) if changes else options


def relative_paths(options: Any) -> dict[str, Path]:
    """Those of a plugin's options that are relative paths."""
    stores, found = with_role(type(options), "directory"), {}
    for key, value in attrs.asdict(options, recurse=False).items():
        if isinstance(value, Path) or (key in stores and value and isinstance(value, str)):
            found[key] = Path(os.path.expanduser(value))
    return {key: path for key, path in found.items() if not path.is_absolute()}


def check_start(registry: Registry, folder: StartFolder) -> None:
    """Refuses a tier's relative path if it has nothing to start from."""
    for name in () if folder.name else registry.settings.tiers:
        for key in relative_paths(registry.options(name)):
            raise ConfigError(
                f"{name}.{key} is a relative path, but the working directory has been removed. "
                "Give an absolute path, or start in a directory that exists."
            )


def join(start: str, path: Path) -> Path:
    """A leading ".." is taken now, so that the result does not lead through `start`."""
    folder, parts = Path(start), list(path.parts)
    while parts[:1] == [".."]:
        folder, parts = folder.parent, parts[1:]
    return folder.joinpath(*parts)
