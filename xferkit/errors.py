"""Every error that xferkit raises on purpose."""

import difflib
from collections.abc import Iterable


class XferkitError(Exception):
    """The base of all xferkit errors."""


class ConfigError(XferkitError, ValueError):
    """A config cannot be used as written."""


class InputError(XferkitError, ValueError):
    """A call's arguments are wrong. The object that was called is still usable."""


class Unavailable(XferkitError):
    """A plugin cannot run here, for `reason`. `fix` tells the operator what to do."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.reason.rstrip('.')}. {self.fix}"


class TransferError(XferkitError):
    """Bytes could not be moved."""


class DeadlineExceeded(TransferError, TimeoutError):
    """A wait ran out of time."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows an error about an unknown name."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word[:100], names, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
