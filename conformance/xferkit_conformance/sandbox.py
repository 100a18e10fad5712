"""A place where one rule runs at a time. No code of the plugin runs in the caller's process."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit_conformance import jobs
from xferkit_conformance.failures import Failure
from xferkit_conformance.process import NoAnswer, Process, template
from xferkit_conformance.trial import SLOW_START, TrialSetup, close_trial

_OUTPUT_BYTES = 2000
_CLOSE_SECONDS = 3.0


@attrs.frozen
class Subject:
    """What a run checks, and how."""

    plugin: str
    options: Mapping[str, Any] = attrs.field(repr=False)
    seed: int
    timeout: float
    insecure: bool = False


class Sandbox:
    """One thread uses it at a time, except that any thread may call `interrupt`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The watchdog cannot see a hang that keeps the GIL, so a whole job has a limit too.
        self._limit = (SLOW_START + 2) * timeout
        self._folder = tempfile.TemporaryDirectory(prefix="xferkit-conformance-")
        self._log = Path(self._folder.name, "output")
        # This process makes and removes scratch areas, so it outlives those that use them.
        self._area_process: Process | None = None
        self._running: Process | None = None

    @contextlib.contextmanager
    def setup(
        self, subject: Subject, hooks: tuple[str, ...], capacity: int
    ) -> Iterator[TrialSetup]:
        self._log.write_bytes(b"")
        area = self.run_in_area_process(jobs.enter_area, subject.plugin, subject.options, capacity)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
                yield TrialSetup(
                    subject.plugin,
                    hooks,
                    area,
                    subject.seed,
                    self._timeout,
                    Path(folder),
                    subject.insecure,
                )
        finally:
            self.run_in_area_process(jobs.leave_area)

    def run_in_area_process(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a job in the process that lasts from rule to rule."""
        self._area_process = self._area_process or self._start(group=False)
        try:
            # Importing a plugin or clearing its area may take longer than a short timeout.
            return self._area_process.call(max(self._limit, 60), job, *arguments)
        except Failure:
            self._end_area_process()
            raise

    def isolate(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a job in a new process, and then ends that with all that it started."""
        child = self._running = self._start(group=True)
        try:
            return child.call(self._limit, job, *arguments)
        except NoAnswer:
            child.signal(signal.SIGUSR1)  # It prints its stack.
            time.sleep(0.2)
            child.kill()
            raise
        except KeyboardInterrupt:
            child.kill()
            raise
        finally:
            self._running = None
            # A slow or failed close is ignored here, because other rules check closing.
            if child.alive():
                with contextlib.suppress(Failure):
                    child.call(min(_CLOSE_SECONDS, self._timeout), close_trial)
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
        self._end_area_process()
        self._folder.cleanup()

    def _end_area_process(self) -> None:
        if self._area_process:
            self._area_process.kill()
            self._area_process = None

    def _start(self, *, group: bool) -> Process:
        extra = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = [*(entry for entry in extra if entry and entry not in sys.path), *sys.path]
        child = template().fork(group=group)
        child.call(60, jobs.adopt_environment, dict(os.environ), path, os.getcwd(), self._log)
        return child
