"""Turns a segment of version 1 into one of today's, in place and with its records.

Version 1 has the same frames, and `loans`, `names`, `size` and `stamp` in the same places. Each of
its records is an extent of one run. So no record moves, and only the other tables are made anew.

It takes two steps. `begin` changes the version in the header, which shuts earlier releases out.
`convert` is part of the rebuild that follows, and is repeated if its process dies.
"""

import contextlib
import errno
import fcntl
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from xferkit_plugins.memory.tables import (
    BORROWERS,
    BUSY,
    FRAME,
    HEADER,
    HOLDERS,
    MAGIC,
    MIGRATING,
    NAME,
    RETAINED_UNTIL,
    STATE_AT,
    TICKS_A_SECOND,
    VERSION,
    Tables,
)

OLD_VERSION = 1
# The plausible times, in milliseconds: from 2001 to 2286.
_EARLIEST, _LATEST = 10**12, 10**13


def is_due(fd: int, capacity: int | None) -> bool:
    """False also for a file that is going to be refused, so that it stays as it is."""
    size = os.fstat(fd).st_size
    if size < FRAME or capacity not in (None, size):
        return False
    return os.pread(fd, HEADER.size, 0) == HEADER.pack(MAGIC, OLD_VERSION, size)


def begin(fd: int) -> bool:
    """Gives False if the file is open elsewhere. A process of an earlier release reads the version
    only when it opens the file, and would go on to use the tables in its own way."""
    with _alone_with(fd) as alone:
        if alone and is_due(fd, None):
            for word in (BUSY, MIGRATING):
                os.pwrite(fd, (1).to_bytes(8, "little"), STATE_AT + 8 * word)
            os.pwrite(fd, HEADER.pack(MAGIC, VERSION, os.fstat(fd).st_size), 0)
        return alone


def convert(tables: Tables) -> None:
    """Fills the tables that are true and that version 1 lacks. It changes nothing that it reads.

    Version 1 keeps the time of a record's last use in `names`, at its second frame, XORed with the
    start of its name. Not every record has one.
    """
    tables.split[:] = tables.chain[:] = tables.buckets[:] = 0
    heads = np.flatnonzero(tables.stamp)
    starts = tables.names.view(np.uint64)[:: NAME.itemsize // 8]
    times = starts[np.minimum(heads + 1, tables.frames)] ^ starts[heads]
    timed = (times > _EARLIEST) & (times < _LATEST) & (tables.size[heads] > FRAME)
    tables.used[heads] = np.where(timed, times, 0) * TICKS_A_SECOND // 1000 % (1 << 32)
    tables.note_words[heads[tables.has_note(heads)] + 1, RETAINED_UNTIL] = 0
    tables.state[HOLDERS] = tables.state[BORROWERS]
    tables.state[MIGRATING] = 0


@contextlib.contextmanager
def _alone_with(fd: int) -> Iterator[bool]:
    """The kernel grants a lease only if nobody else has the file open or mapped, in any container.
    Whoever opens it meanwhile waits, and we get a signal, which must be one that does no harm."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        refusal = error.errno
    else:
        try:
            yield True
        finally:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return
    yield refusal != errno.EAGAIN and not _is_mapped(fd)


def _is_mapped(fd: int) -> bool:
    """For a kernel that has no leases. It sees only the processes of this container."""
    name = os.fsencode(Path(f"/proc/self/fd/{fd}").readlink()) + b"\n"
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            if name in maps.read_bytes():
                return True
    return False
