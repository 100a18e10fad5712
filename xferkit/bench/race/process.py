"""One contender's engine, as the process that asks it for work sees it."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xferkit.errors import TransferError

_PATIENCE = 900.0
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class EngineProcess:
    def __init__(self, name: str, log: Path, arguments: Mapping[str, Any], **env: str) -> None:
        """`arguments` are those of `vllm.LLM`. It starts in the background."""
        self.name, self._log = name, log
        replies, theirs = os.pipe()
        with open(log, "w") as output:
            self._child = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "xferkit.bench.race.engine",
                    str(theirs),
                    json.dumps(arguments),
                ],
                env=_ENVIRONMENT | env | dict(os.environ),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                start_new_session=True,
                text=True,
            )
        os.close(theirs)
        self._replies = open(replies)  # noqa: SIM115

    def ask(self, work: str, *arguments: object) -> Any:
        """Runs a method of `Works`."""
        assert self._child.stdin
        try:
            print(json.dumps([work, *arguments]), file=self._child.stdin, flush=True)
            if select.select([self._replies], [], [], _PATIENCE)[0]:
                return json.loads(self._replies.readline())
        except (OSError, ValueError):
            pass
        log = self._log.read_text(errors="replace")
        errors = [line for line in log.splitlines() if "Error" in line]
        detail = "\n".join(errors[:6]) + "\n" + log[-1500:]
        raise TransferError(f'the engine for "{self.name}" did not answer. From its log:\n{detail}')

    def close(self) -> None:
        if self._child.returncode is None:
            os.killpg(self._child.pid, signal.SIGKILL)  # vLLM has started processes of its own.
            self._child.communicate()
            self._replies.close()
