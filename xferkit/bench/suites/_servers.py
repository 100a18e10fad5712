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
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from xferkit.errors import TransferError

_PATIENCE = 900
_SERVE = (sys.executable, "-m", "xferkit.bench.suites._serve", "serve")
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(
        self,
        model: str,
        folder: Path,
        kv: Mapping[str, Any] | None,
        env: Mapping[str, str] = {},
        *,
        flags: Sequence[str] = (),
        small: bool = True,
    ) -> None:
        command = [*_SERVE, model, "--distributed-executor-backend=uni", *flags]
        if small:
            command += ["--max-model-len=2048", "--kv-cache-memory-bytes=268435456"]
            command += ["--enforce-eager", "--gpu-memory-utilization=0.05"]
        # Most CPUs are ten times slower in 16 bits, which would hide what a connector costs.
        command += [] if torch.cuda.is_available() else ["--dtype=float32"]
        command += [f"--kv-transfer-config={json.dumps(kv)}"] if kv else []
        # Without it, a CPU gets a worker process whatever the executor asked for.
        self._start(command, folder, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **env})

    def _start(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        port = free_port()
        self._url, self._log = f"http://127.0.0.1:{port}", folder / f"server-{port}.log"
        command = [*command, "--host=127.0.0.1", f"--port={port}"]
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env={**os.environ, **env}, process_group=0
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _http.open(f"{self._url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise TransferError(f"vLLM did not start:\n{self._errors()}")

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
            raise TransferError(f"vLLM: {error}\n{self._errors()}") from None

    def count(self, name: str) -> float:
        """The sum of a metric's samples."""
        with _http.open(f"{self._url}/metrics", timeout=_PATIENCE) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _errors(self) -> str:
        """The log ends with the front end's traceback, and the cause stands far above that."""
        lines = self._log.read_text(errors="replace").splitlines()
        return "\n".join([line for line in lines if "Error" in line][-20:] or lines[-20:])


class Proxy(Server):
    def __init__(self, folder: Path, prefill: Server, decode: Server) -> None:
        command = [sys.executable, "-m", "xferkit", "proxy"]
        self._start([*command, "--prefill", prefill._url, "--decode", decode._url], folder, {})
