"""Keeps each record as a file in one directory."""

import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

import xferkit
from xferkit import Slot

CONTRACT = 2
# List here each capability that you add, such as `xferkit.Evicting`.
TRAITS = xferkit.Traits(capabilities=(), helper=True)

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Options:
    path: Path | None = xferkit.option(
        None, help="The directory. ~/.cache/xferkit/@NAME@ if unset.", role="directory"
    )


class Storage:
    """An `xferkit.Storage`. Calls come from several threads, and give one result a name."""

    def __init__(self, options: Options) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = options.path or cache / "xferkit" / "@NAME@"
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise xferkit.Unavailable(
                f"cannot make {self.path}: {error.strerror}", "Set path to another directory."
            ) from None

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [self.has(name) for name in names]

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        return _each(self.read_one, names, slots)

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        return _each(self.write_one, names, slots)

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return _each(lambda name: (self.path / name).unlink(missing_ok=True), names)

    def close(self) -> None:
        """Releases connections and threads, of which this has none. May be called twice."""

    def has(self, name: str) -> bool:
        """Any other error is raised. `Path.exists` would make a miss of some failures."""
        try:
            (self.path / name).stat()
        except FileNotFoundError:
            return False
        return True

    def read_one(self, name: str, slot: Slot) -> int | None:
        """The record's whole size, even if the slot is too small for it. None if it is absent."""
        try:
            with open(self.path / name, "rb") as file:
                return file.readinto(slot.view) + len(file.read())
        except FileNotFoundError:
            return None

    def write_one(self, name: str, slot: Slot) -> None:
        # The record appears by a rename, so that nobody sees a part of it, even after a crash.
        draft = self.path / f"draft-{secrets.token_hex(8)}"
        try:
            draft.touch(mode=0o600)  # A record reveals its prompt, so it is its user's alone.
            draft.write_bytes(slot.view)
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def _each(action: Callable[..., T], *columns: Sequence[Any]) -> list[T | Exception]:
    """An exception that is returned fails one record. Raising one says the back end is down."""
    results: list[T | Exception] = []
    for row in zip(*columns, strict=True):
        try:
            results.append(action(*row))
        except OSError as error:
            results.append(error)
    return results


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    return Storage(options)
