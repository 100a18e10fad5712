"""`vllm serve` processes on loopback, for a benchmark's duration."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from xferkit.errors import TransferError

_PATIENCE = 900
_SERVE = "from vllm.entrypoints.cli.main import main; main()"
# vLLM's MooncakeConnector asks for the current GPU, even where there is none.
_WITHOUT_GPU = (
    "import torch; a = torch.accelerator; "
    "a.current_device_index = a.set_device_index = lambda *_: 0; "
)
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(
        self, model: str, folder: Path, kv: Mapping[str, Any] | None, env: Mapping[str, str] = {}
    ) -> None:
        port = free_port()
        self._url, self._log = f"http://127.0.0.1:{port}", folder / f"server-{port}.log"
        code = _SERVE if torch.cuda.is_available() else _WITHOUT_GPU + _SERVE
        command = [sys.executable, "-c", code, "serve", model, "--host=127.0.0.1", f"--port={port}"]
        command += ["--max-model-len=2048", "--kv-cache-memory-bytes=268435456", "--enforce-eager"]
        command += ["--distributed-executor-backend=uni", "--gpu-memory-utilization=0.05"]
        command += [f"--kv-transfer-config={json.dumps(kv)}"] if kv else []
        # Forked, so that the engine's process keeps what `code` has set.
        fixed = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env={**os.environ, **fixed, **env}, process_group=0
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _http.open(f"{self._url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise TransferError(f"vLLM did not start:\n{self._log.read_text()[-3000:]}")

    def complete(self, prompt: object, max_tokens: int, **more: object) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body | more).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _http.open(request, timeout=_PATIENCE) as response:
                return json.load(response)
        except OSError as error:
            raise TransferError(f"vLLM: {error}\n{self._log.read_text()[-3000:]}") from None

    def count(self, name: str) -> float:
        """The sum of a metric's samples."""
        with _http.open(f"{self._url}/metrics", timeout=_PATIENCE) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
