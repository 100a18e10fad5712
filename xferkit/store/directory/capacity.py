"""The most that a store may hold, which the store notes for processes that were given no figure.

A process that was given a capacity keeps to it and notes it. Any other follows the note. If no
writer has noted a capacity that it was given, the default applies. But a store that holds more than
that was filled by a writer with a larger one, so there the capacity becomes what the store holds,
with room to spare.
"""

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import Annotated

import msgspec

from xferkit.config.units import show_size
from xferkit.store.directory import layout
from xferkit.store.directory.access import Access
from xferkit.store.directory.layout import closing_fd

log = logging.getLogger("xferkit")

_NOTE_BYTES = 128
# A writer that was given a capacity checks the note after this many seconds.
_CHECK_EVERY = 10.0
_SHARE_TO_SPARE = 1 / 4
# A full store may seem this much too large without any writer having a larger capacity.
_LOCAL_DRIFT, _NETWORK_DRIFT = 1 / 16, 1 / 4


class Note(msgspec.Struct, frozen=True):
    capacity: Annotated[int, msgspec.Meta(gt=0)]
    # Whether a writer was given it. Otherwise it is only the least that the store may hold.
    given: bool = False


def read_note(root: Path) -> Note | None:
    """A damaged note counts as none, which loses no record."""
    try:
        data, _ = layout.read_start(f"{root}/{layout.CAPACITY}", _NOTE_BYTES)
        return msgspec.json.decode(data, type=Note)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


class Capacity:
    def __init__(
        self, root: Path, access: Access, given: int | None, default: int, on_network: bool
    ) -> None:
        self._root, self._access = root, access
        self._given, self._default = given, default
        self._drift = _NETWORK_DRIFT if on_network else _LOCAL_DRIFT
        self._note = read_note(root)
        self._check_at = 0.0

    @property
    def nbytes(self) -> int:
        if self._given is not None:
            return self._given
        if not (note := self._note):
            return self._default
        return note.capacity if note.given else max(note.capacity, self._default)

    def open(self, *, is_new_store: bool) -> None:
        """Never lowers the note, since a process may open a store only to load or to delete."""
        note = self._note = read_note(self._root)
        if self._given and (not note or self._given > note.capacity):
            self._write(Note(self._given, given=note.given if note else is_new_store))
        elif is_new_store and not note:
            self._write(Note(self._default), replace=False)

    def follow_note(self) -> None:
        if self._given is None:
            self._note = read_note(self._root) or self._note

    def note_given(self) -> None:
        """For a process that is about to save."""
        if self._given is not None and time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_EVERY
            if read_note(self._root) != (wanted := Note(self._given, given=True)):
                self._write(wanted)

    def allow_for(self, stored: int) -> None:
        """Takes in what the store was found to hold, before anything is evicted."""
        note = self._note
        if self._given is not None or (note and note.given):
            return
        was_kept_to = note and note.capacity == self.nbytes
        if stored > self.nbytes * (1 + self._drift if was_kept_to else 1):
            self._write_unless_given(stored + int(stored * _SHARE_TO_SPARE))
            log.warning(
                "%s holds %s, and this process was given no capacity, so it takes %s. To choose "
                "another, set the capacity of one writer.",
                *(self._root, show_size(stored), show_size(self.nbytes)),
            )
        elif not was_kept_to:
            self._write_unless_given(self.nbytes)

    def _write_unless_given(self, nbytes: int) -> None:
        if (note := read_note(self._root)) and note.given:
            self._note = note
        else:
            self._write(Note(nbytes))

    def _write(self, note: Note, *, replace: bool = True) -> None:
        """In place, so that it needs no new block on a full disk. Writes go on without a note."""
        self._note = note
        flags = os.O_WRONLY | os.O_NONBLOCK | (0 if replace else os.O_EXCL)
        path = self._root / layout.CAPACITY
        with contextlib.suppress(OSError), closing_fd(self._access.create(path, flags)) as fd:
            os.pwrite(fd, msgspec.json.encode(note).ljust(_NOTE_BYTES), 0)
