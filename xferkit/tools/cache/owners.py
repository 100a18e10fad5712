"""Whose a listed record is, by its header."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xferkit.contracts.storage import Entry
from xferkit.store.header import HEADER_BYTES, BadRecord, read_fields
from xferkit.store.tag import Tag
from xferkit.vllm.namespaces import Namespace


class Unknown(enum.Enum):
    """Why that cannot be told."""

    UNTAGGED = "carry no tag"
    UNREADABLE = "are damaged, unreadable or of a newer format"


class Owner(NamedTuple):
    tag: Tag | Unknown
    namespace: Namespace | None = None


_UNREADABLE = Owner(Unknown.UNREADABLE)


def owners(storage: Any, page: Sequence[Entry]) -> Iterator[tuple[Entry, Owner]]:
    """Each record with its owner, but for those that have gone since they were listed."""
    starts = storage.read_starts([name for name, _, _ in page], HEADER_BYTES)
    for entry, start in zip(page, starts, strict=True):
        if isinstance(start, Exception):
            yield entry, _UNREADABLE
        elif start is not None:
            try:
                *_, key, tag = read_fields(start, entry[0])
            except BadRecord:
                yield entry, _UNREADABLE
            else:
                # Only the first two parts of a key tell of its namespace.
                yield entry, _owner(key[: key.find(b"/", key.find(b"/") + 1) + 1], tag)


@functools.lru_cache(1024)
def _owner(key_start: bytes, packed_tag: bytes) -> Owner:
    tag = Tag.unpack(packed_tag)
    return Owner(tag or Unknown.UNTAGGED, Namespace.of_record(key_start, tag))
