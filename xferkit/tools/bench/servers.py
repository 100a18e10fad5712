"""`vllm serve` processes on loopback, for a benchmark's duration."""

import contextlib
import importlib.util
import json
import logging
import os
import socket
import sys
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from xferkit.errors import TransferError, Unavailable
from xferkit.runtime.backoff import backoff
from xferkit.tools.bench.process import LoggedProcess

log = logging.getLogger("xferkit")

_PATIENCE = 900
VLLM = "vllm.entrypoints.cli.main"
SMALL = (
    *("--max-model-len=2048", "--kv-cache-memory-bytes=268435456"),
    *("--enforce-eager", "--gpu-memory-utilization=0.05"),
)
_ENVIRONMENT = {
    # Without these two, NIXL listens on every interface.
    "UCX_NET_DEVICES": "lo",
    "VLLM_EC_SIDE_CHANNEL_HOST": "127.0.0.1",
    # Without it, NIXL reads from a GPU that has no NVLink over TCP, a hundred times more slowly.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Without it, a CPU gets a worker process whatever the executor asked for.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def require_vllm() -> None:
    if not importlib.util.find_spec("vllm"):
        raise Unavailable("this benchmark starts vLLM, which is missing", "Install vllm.")


def has_nixl(rival: str) -> bool:
    if not (found := bool(importlib.util.find_spec("nixl"))):
        log.warning("vLLM's %s is left out. To race it, run `pip install nixl`.", rival)
    return found


def kv_config(connector: str, role: str, **extra: object) -> dict[str, object]:
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LocalServer(LoggedProcess):
    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*command, "--host=127.0.0.1", f"--port={port}"]
        super().__init__(command, folder / f"server-{port}.log", env={**os.environ, **env})

    def wait(self) -> None:
        for _ in backoff(_PATIENCE, first=0.5, longest=0.5):
            with contextlib.suppress(OSError), _http.open(f"{self.url}/health", timeout=5):
                return
            if self._child.poll() is not None:
                break
        raise TransferError(f"vLLM did not start:\n{self.errors()}")

    def complete(self, prompt: object, max_tokens: int, **more: object) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", body | more)

    def post(self, path: str, body: object) -> dict[str, Any]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with _http.open(request, timeout=_PATIENCE) as response:
                return json.load(response)
        except OSError as error:
            raise TransferError(f"vLLM: {error}\n{self.errors()}") from None

    def count(self, name: str) -> float:
        """The sum of a metric's samples."""
        with _http.open(f"{self.url}/metrics", timeout=_PATIENCE) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


class ServerGroup:
    """Servers of one model, which start side by side and end with `close`."""

    def __init__(
        self, model: str, folder: Path, flags: Sequence[str] = SMALL, module: str = VLLM
    ) -> None:
        self._folder = folder
        self._command = [sys.executable, "-m", module, "serve", model]
        self._command += ["--distributed-executor-backend=uni", *flags]
        # Most CPUs are ten times slower in 16 bits, which would hide what a connector costs.
        if not torch.cuda.is_available():
            self._command.append("--dtype=float32")
        self._servers: list[LocalServer] = []

    def serve(self, kv: Mapping[str, Any] | None, *flags: str, **env: str) -> LocalServer:
        if kv:
            flags += (f"--kv-transfer-config={json.dumps(kv)}",)
        return self._start([*self._command, *flags], **_ENVIRONMENT, **env)

    def proxy(self, prefill: LocalServer, decode: LocalServer) -> LocalServer:
        command = [sys.executable, "-m", "xferkit", "proxy"]
        return self._start([*command, "--prefill", prefill.url, "--decode", decode.url])

    def ready(self) -> list[LocalServer]:
        """Waits for all that were started, and gives them in that order."""
        for server in self._servers:
            server.wait()
        return self._servers

    def close(self) -> None:
        for server in reversed(self._servers):
            server.close()

    def _start(self, command: Sequence[str], **env: str) -> LocalServer:
        self._servers.append(LocalServer(command, self._folder, env))
        return self._servers[-1]
