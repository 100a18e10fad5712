"""Records for a bare `RecordDirectory`, known by their numbers."""

import hashlib
from pathlib import Path

from xferkit.store.directory import layout

SIZE = 100


def named(numbers):
    return [hashlib.sha256(b"%d" % number).hexdigest() for number in numbers]


def fill(drafts):
    for _, path in drafts:
        Path(path).write_bytes(bytes(SIZE))
    return [None] * len(drafts)


def put(store, numbers):
    names = named(numbers)
    assert store.write(names, [SIZE] * len(names), fill) == [None] * len(names)
    store.touch(names[::-1])


def count(root):
    return len(list(layout.scan(root)))
