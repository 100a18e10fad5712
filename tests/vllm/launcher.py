"""Starts `vllm serve` by forking a process that has imported vLLM already.

Importing takes most of a small server's start, and a server does it again for each of its
processes. Nothing of xferkit's is imported before the fork.
"""

import ctypes
import functools
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.support import eventually

_PRELOADED = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.llama",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
)
# Held from a question to its answer, since a test may wait for servers on several threads.
_asking = threading.Lock()


class Forked:
    """As much of `subprocess.Popen` as the tests use. It leads a session of its own."""

    def __init__(self, arguments, log, env):
        network = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        self.pid = _ask(arguments=arguments, log=str(log), env=env, network=network)
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=60):
        eventually(lambda: self.poll() is not None, timeout=timeout)
        return self.returncode

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


@functools.cache
def _launcher():
    """It ends when this process does, since its input then closes."""
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root)


def _ask(**question):
    with _asking:
        launcher = _launcher()
        print(json.dumps(question), file=launcher.stdin, flush=True)
        assert select.select([launcher.stdout], [], [], 280)[0], "the launcher does not answer"
        return json.loads(launcher.stdout.readline())


def _answer_until_forked():
    """Returns in each child, with what that is to run."""
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # vLLM logs to stdout.
        for name in _PRELOADED:
            importlib.import_module(name)
        for question in map(json.loads, sys.stdin):
            if "poll" in question:
                ended, status = os.waitpid(question["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif not (answer := os.fork()):
                return question
            print(json.dumps(answer), file=answers, flush=True)
    sys.exit()


def _serve(arguments, log, env, network):
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    os.setsid()
    if not os.path.samefile(network, "/proc/self/ns/net"):
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    with open(log, "a") as output, open(os.devnull) as nothing:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    # The CPU platform asks for "spawn" for OpenMP's sake, and these servers have one thread.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    # vLLM inspects a model's class in a new interpreter, for CUDA's sake.
    registry._run_in_subprocess = lambda function: function()
    sys.argv = ["vllm", *arguments]
    main()


if __name__ == "__main__":
    _serve(**_answer_until_forked())
