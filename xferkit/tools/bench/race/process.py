"""One contender's engine, as the process that asks it for work sees it."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xferkit.errors import TransferError
from xferkit.tools.bench.process import LoggedProcess

_PATIENCE = 900.0
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class EngineProcess(LoggedProcess):
    def __init__(self, name: str, log: Path, arguments: Mapping[str, Any], **env: str) -> None:
        """`arguments` are those of `vllm.LLM`. It starts in the background."""
        self.name = name
        replies, theirs = os.pipe()
        engine = [sys.executable, "-m", "xferkit.tools.bench.race.engine"]
        super().__init__(
            [*engine, str(theirs), json.dumps(arguments)],
            log,
            env=_ENVIRONMENT | env | dict(os.environ),
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
        )
        os.close(theirs)
        self._replies = open(replies)  # noqa: SIM115

    def ask(self, work: str, *arguments: object) -> Any:
        """Runs a method of `Workloads`."""
        assert self._child.stdin
        try:
            print(json.dumps([work, *arguments]), file=self._child.stdin, flush=True)
            if select.select([self._replies], [], [], _PATIENCE)[0]:
                return json.loads(self._replies.readline())
        except (OSError, ValueError):
            pass
        detail = self.errors()
        raise TransferError(f'the engine for "{self.name}" did not answer. From its log:\n{detail}')

    def close(self) -> None:
        super().close()
        self._replies.close()
