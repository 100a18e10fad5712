"""The process's file descriptors. A request takes one for its client and one for each instance."""

import contextlib
import errno
import logging
import math
import os
import resource
import time

import aiohttp

log = logging.getLogger("xferkit.proxy")

_SECONDS_BETWEEN_WARNINGS = 10.0
# A shortage comes and goes as connections close, so it is taken to last this long.
_SECONDS_OF_A_SHORTAGE = 2.0
_ran_out_at = _warned_at = -math.inf


def shortage() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"the proxy has run out of open files (its limit is {limit}). "
        "Raise the hard limit (`ulimit -Hn`), or run more proxies."
    )


def have_run_out(error: object) -> bool:
    """Whether that is why `error` came, so that it says nothing of an instance. Logs it if so."""
    global _ran_out_at, _warned_at
    if not isinstance(error, OSError) or error.errno == errno.ECONNREFUSED:
        return False
    now = time.monotonic()
    # A lookup that cannot open a file or a socket may say only that the name is unknown.
    hides_cause = isinstance(error, aiohttp.ClientConnectorError)
    if error.errno in (errno.EMFILE, errno.ENFILE) or (hides_cause and not _can_open(8)):
        _ran_out_at = now
    elif not (hides_cause and now - _ran_out_at < _SECONDS_OF_A_SHORTAGE):
        return False
    if now - _warned_at >= _SECONDS_BETWEEN_WARNINGS:
        _warned_at = now
        log.error(shortage())
    return True


def _can_open(count: int) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return True
    return False
