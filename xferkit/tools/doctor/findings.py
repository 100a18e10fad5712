"""What a check finds, and how a check is run."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Literal

import attrs

from xferkit.config.units import show_speed
from xferkit.errors import Unavailable

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_PROBE = re.compile(r"(?:push|receive) '(?:probe|doctor)-[^']*': ")


@attrs.frozen
class Finding:
    # A check may leave this empty, and `examine` then fills in its name.
    check: str
    status: Literal["ok", "warning", "failed"]
    found: str
    fix: str | None = None
    # Where bytes were moved: how, and the bytes a second in each direction.
    path: str | None = None
    speeds: Mapping[str, float] = attrs.Factory(dict)


def moved(path: str, nbytes: int, **seconds: float) -> Finding:
    shown = ", ".join(f"{way} {show_speed(nbytes, took)}" for way, took in seconds.items())
    speeds = {way: nbytes / took for way, took in seconds.items()}
    return Finding("", "ok", f"{path}: {shown}", None, path, speeds)


def split_off_fix(message: str) -> tuple[str, str]:
    """xferkit's errors give the cause in their first sentence, and the fix after it."""
    cause, *fix = _SENTENCE_END.split(message, maxsplit=1)
    return cause, "".join(fix)


def explain(check: str, error: BaseException) -> Finding:
    if isinstance(error, Unavailable):
        return Finding(check, "failed", f"{error.reason.rstrip('.')}.", error.fix)
    cause, fix = split_off_fix(_PROBE.sub("", str(error) or repr(error)))
    general = "Correct it in the config." if check == "config" else "Check the back end's own log."
    return Finding(check, "failed", cause, fix or general)


def examine(name: str, check: Iterator[Finding], patience: float) -> list[Finding]:
    """Runs a check on a thread that can be abandoned: even a `stat` can hang on a dead mount."""
    findings: list[Finding] = []

    def run() -> None:
        try:
            for finding in check:
                findings.append(attrs.evolve(finding, check=finding.check or name))
        except Exception as error:
            findings.append(explain(name, error))

    thread = threading.Thread(target=run, name="xferkit-doctor", daemon=True)
    thread.start()
    thread.join(patience)
    if thread.is_alive():
        fix = "Check the mount or the server behind it, or raise --timeout."
        return [*findings, Finding(name, "failed", f"no answer within {patience:g} s.", fix)]
    return findings


class Warnings(logging.Handler):
    """Collects xferkit's log: a save that fails gives its cause only there."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []
        self._logger = logging.getLogger("xferkit")

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())

    def __enter__(self) -> list[str]:
        self._logger.addHandler(self)
        return self.lines

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
