"""A program that runs beside a benchmark, such as vLLM."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class LoggedProcess:
    """Its output goes to the file `log`. `more` are arguments of `subprocess.Popen`."""

    def __init__(self, command: Sequence[str], log: Path, **more: Any) -> None:
        self._log = log
        with open(log, "w") as output:
            self._child = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True, text=True, **more
            )

    def errors(self) -> str:
        """The log ends with the front end's traceback, and the cause stands far above that."""
        lines = self._log.read_text(errors="replace").splitlines()
        causes = [line for line in lines[:-20] if "Error" in line]
        return "\n".join(causes[:20] + lines[-20:])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)  # vLLM has started processes of its own.
        self._child.communicate()
