"""A place where one rule runs at a time. No code of the plugin runs in the caller's process."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit_conformance import jobs
from xferkit_conformance.process import Process, Silent, template
from xferkit_conformance.rule import Failure
from xferkit_conformance.trial import SLOW_START, Setup

_OUTPUT_BYTES = 2000
_TIDY_SECONDS = 3.0


@attrs.frozen
class Subject:
    """What a run checks, and how."""

    plugin: str
    options: Mapping[str, Any] = attrs.field(repr=False)
    seed: int
    timeout: float


class Bay:
    """Used by one thread at a time, but for `interrupt`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The backstop for a hang that keeps the GIL, which the watchdog cannot see.
        self._limit = (SLOW_START + 2) * timeout
        self._folder = tempfile.TemporaryDirectory(prefix="xferkit-conformance-")
        self._log = Path(self._folder.name, "output")
        # Makes and removes scratch areas, and so outlives the processes that use them.
        self._keeper: Process | None = None
        self._running: Process | None = None

    @contextlib.contextmanager
    def setup(self, subject: Subject, hooks: tuple[str, ...], capacity: int) -> Iterator[Setup]:
        self._log.write_bytes(b"")
        label = f"xferkit-conformance-{secrets.token_hex(6)}"
        area = self.keep(jobs.enter_area, subject.plugin, subject.options, label, capacity)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
                yield Setup(subject.plugin, hooks, area, subject.seed, self._timeout, Path(folder))
        finally:
            self.keep(jobs.leave_area)

    def keep(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a job in the process that lasts from rule to rule."""
        self._keeper = self._keeper or self._start(group=False)
        try:
            # Importing a plugin, or clearing its area, is not what a short timeout is about.
            return self._keeper.call(max(self._limit, 60), job, *arguments)
        except Failure:
            self._dismiss_keeper()
            raise

    def isolate(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a job in a new process, and then ends that with all that it started."""
        child = self._running = self._start(group=True)
        try:
            return child.call(self._limit, job, *arguments)
        except Silent:
            child.signal(signal.SIGUSR1)  # It prints its stack.
            time.sleep(0.2)
            child.kill()
            raise
        except KeyboardInterrupt:
            child.kill()
            raise
        finally:
            self._running = None
            # Closing is a courtesy here: the rules that judge it have deadlines of their own.
            if child.state() not in "ZX":
                with contextlib.suppress(Failure):
                    child.call(min(_TIDY_SECONDS, self._timeout), jobs.tidy)
            child.kill()

    def output(self) -> str:
        """The end of what was printed since the last `setup`."""
        with open(self._log, "ab+") as file:
            file.seek(max(file.tell() - _OUTPUT_BYTES, 0))
            return file.read(_OUTPUT_BYTES).decode(errors="replace").strip()

    def interrupt(self) -> None:
        if child := self._running:
            child.signal(signal.SIGKILL)

    def close(self) -> None:
        self._dismiss_keeper()
        self._folder.cleanup()

    def _dismiss_keeper(self) -> None:
        if self._keeper:
            self._keeper.kill()
            self._keeper = None

    def _start(self, *, group: bool) -> Process:
        extra = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [*(entry for entry in extra if entry and entry not in sys.path), *sys.path]
        child = template().fork(group=group)
        child.call(60, jobs.arrive, dict(os.environ), path, os.getcwd(), self._log)
        return child
