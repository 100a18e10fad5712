"""Whose a listed record is, by its header."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

from xferkit.contracts.storage import Entry
from xferkit.store import record
from xferkit.store.tag import Tag


class Unknown(enum.Enum):
    """Why that cannot be told."""

    UNTAGGED = "carry no tag"
    UNREADABLE = "are damaged, unreadable or of a newer format"


def owners(storage: Any, page: Sequence[Entry]) -> Iterator[tuple[Entry, Tag | Unknown]]:
    """Leaves out the records that have gone since they were listed."""
    starts = storage.read_starts([name for name, _, _ in page], record.HEADER_BYTES)
    for entry, start in zip(page, starts, strict=True):
        if isinstance(start, Exception):
            yield entry, Unknown.UNREADABLE
        elif start is not None:
            try:
                yield entry, record.read_tag(start, entry[0]) or Unknown.UNTAGGED
            except record.BadRecord:
                yield entry, Unknown.UNREADABLE
