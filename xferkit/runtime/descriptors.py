"""Says so when the process has run out of file descriptors, whichever call was first to notice."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from xferkit.errors import Unavailable


@contextlib.contextmanager
def needing_descriptors(who: str) -> Iterator[None]:
    """Raises `Unavailable` in place of any error that a lack of descriptors has led to."""
    try:
        # With none left, Python finds no entry points and says nothing.
        os.close(os.open(os.devnull, os.O_RDONLY))
        yield
    except Exception as error:
        is_explained = isinstance(error, Unavailable) and "run out of file desc" in error.reason
        number = None if is_explained else _shortage_behind(error)
        if number == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise Unavailable(
                f"{who}: this process has run out of file descriptors (its limit is {limit})",
                "Raise the limit with `ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit "
                "nofile, or find what keeps so many files open.",
            ) from None
        if number == errno.ENFILE:
            raise Unavailable(
                f"{who}: this host has run out of file descriptors",
                "Raise the sysctl fs.file-max, or find what keeps so many files open.",
            ) from None
        raise


def raise_limit() -> None:
    """Takes all the descriptors that it may. Only for a process that is xferkit's own."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _shortage_behind(error: BaseException | None) -> int | None:
    """An error that was raised `from None` still has its context."""
    while error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return error.errno
        error = error.__context__
    return None
