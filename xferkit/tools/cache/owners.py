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


def owners(storage: Any, page: Sequence[Entry]) -> Iterator[tuple[Entry, Tag | Unknown, bytes]]:
    """Each record with its owner and its key, but for those that have gone since they were listed.
    The key of an unreadable record is empty."""
    starts = storage.read_starts([name for name, _, _ in page], record.HEADER_BYTES)
    for entry, start in zip(page, starts, strict=True):
        if isinstance(start, Exception):
            yield entry, Unknown.UNREADABLE, b""
        elif start is not None:
            try:
                key, tag = record.read_key_and_tag(start, entry[0])
            except record.BadRecord:
                yield entry, Unknown.UNREADABLE, b""
            else:
                yield entry, tag or Unknown.UNTAGGED, key
