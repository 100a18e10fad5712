"""Processes that run functions on request.

Every one descends by fork from a *template* that has imported torch and the core, and that never
runs a plugin or starts CUDA. So a new process costs milliseconds, and is as clean as a new
interpreter. Requests are pickled, and travel only over socket pairs that these processes inherit.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

import xferkit
from xferkit_conformance.failures import Failure, Skip, explain

_PR_SET_CHILD_SUBREAPER = 36
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from xferkit_conformance import process; process.serve_as_template(int(sys.argv[2]))"
)
_PATIENCE = 120.0

# These three are used in a process that answers requests. `cleanup` runs when its caller has gone.
cleanup = contextlib.ExitStack()
_caller: Connection
_answering = threading.Lock()

_groups: set[int] = set()  # In the template: the process groups that are not reaped yet.
_templates: dict[int, Process] = {}
_starting = threading.Lock()  # Guards `_templates`.


class NoAnswer(Failure):
    """A process is alive, and does not answer."""


class Process:
    def __init__(self, connection: Connection, pid: int, parent: Process | None) -> None:
        self.pid = pid
        self._connection = connection
        self._parent = parent
        self._lock = threading.Lock()  # One request at a time.

    def call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            self.start(function, *arguments)
            return self.result(timeout)

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # If it has died, `result` says so.
            self._connection.send((function, arguments))

    def result(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        try:
            while not self._connection.poll(0.2):
                # Something that it forked may keep the socket open after its death.
                if not self.alive() and not self._connection.poll():
                    raise EOFError
                if time.monotonic() > deadline:
                    raise NoAnswer(f"a process gave no answer within {timeout:g} s")
            value, error = self._connection.recv()
        except (EOFError, OSError):
            raise Failure(f"a process {self._death()}") from None
        if error:
            raise error
        return value

    def fork(self, *, group: bool = False) -> Process:
        """A child of this process. A `group` is killed with all that it started."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            self.start(_fork_for_caller, group)
            reduction.send_handle(self._connection, theirs.fileno(), self.pid)
            return Process(ours, self.result(_PATIENCE), self)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def alive(self) -> bool:
        return _state(self.pid) not in "ZX"

    def freeze(self) -> None:
        """Returns when all its threads have stopped."""
        self.signal(signal.SIGSTOP)
        with contextlib.suppress(OSError):
            for _ in xferkit.backoff(2):
                if all(_state(one) in "TtZX" for one in os.listdir(f"/proc/{self.pid}/task")):
                    return

    def kill(self) -> None:
        """Returns when it is dead, and all of its group too."""
        if self._parent and not self._connection.closed:
            self._parent.call(_PATIENCE, _reap, self.pid)
            self._connection.close()

    def _death(self) -> str:
        code = self._parent.call(_PATIENCE, _reap, self.pid) if self._parent else None
        self._connection.close()
        if code is None:
            return "died"
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def template() -> Process:
    """This process's template. It starts at the first call, and ends when this process does."""
    with _starting:
        found = _templates.get(os.getpid())
        if found is None or not found.alive():
            ours, theirs = Pipe()
            with theirs:
                path = json.dumps([str(entry) for entry in sys.path])
                child = subprocess.Popen(
                    [sys.executable, "-c", _START, path, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            threading.Thread(target=child.wait, name="conformance-template", daemon=True).start()
            found = _templates[os.getpid()] = Process(ours, child.pid, None)
        return found


def fork_here() -> Process:
    """A child of the calling process, which must not have run a plugin yet."""
    ours, theirs = Pipe()
    with theirs:
        return Process(ours, _fork(theirs, ours), None)


def abort(failure: Failure) -> NoReturn:
    """Answers the running request from another thread, and ends the process."""
    with _answering, contextlib.suppress(OSError):
        _caller.send((None, failure))
    os._exit(1)


def serve_as_template(fd: int) -> NoReturn:
    # Orphans come to this process, so `_reap` can wait for the last of a group.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in dir(xferkit):  # Or each of the rules' processes would import them anew.
        getattr(xferkit, name)
    gc.freeze()
    cleanup.callback(lambda: [_reap(pid) for pid in list(_groups)])
    _serve(Connection(fd))


def _state(task: int | str) -> str:
    """The kernel's letter for a process or a thread: T or t when stopped, Z or X when dead."""
    try:
        return Path(f"/proc/{task}/stat").read_text().rpartition(") ")[2][0]
    except (OSError, IndexError):
        return "X"


def _serve(connection: Connection) -> NoReturn:
    global _caller
    _caller = connection
    try:
        with cleanup, contextlib.suppress(EOFError, ConnectionError):
            while True:
                function, arguments = connection.recv()
                answer: tuple[Any, Exception | None]
                try:
                    answer = function(*arguments), None
                except (Failure, Skip, xferkit.ConfigError) as error:
                    answer = None, error
                except BaseException as error:
                    answer = None, Failure(explain(error))
                with _answering:
                    connection.send(answer)
                del answer, arguments
    except BaseException:
        traceback.print_exc()
    finally:
        # A normal exit would wait for the plugin's threads, which may be stuck.
        os._exit(0)


def _fork_for_caller(group: bool) -> int:
    with Connection(reduction.recv_handle(_caller)) as connection:
        pid = _fork(connection)
    if group:
        os.setpgid(pid, pid)
        _groups.add(pid)
    return pid


def _fork(connection: Connection, *others: Connection) -> int:
    if pid := os.fork():
        return pid
    for inherited in (_caller, *others):
        inherited.close()
    _groups.clear()
    # Several processes share the cores, and torch's idle threads spin. It also rebuilds its pool
    # at the first use after a fork, which fails if two threads get there at once.
    torch.set_num_threads(1)
    _serve(connection)


def _reap(pid: int) -> int | None:
    """Kills a child, or its group, and gives the child's exit code."""
    whom = -pid if pid in _groups else pid
    _groups.discard(pid)
    code = None
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.kill(whom, signal.SIGKILL)
        for _ in xferkit.backoff(30):  # `waitpid` raises once none of them is left.
            ended, status = os.waitpid(whom, os.WNOHANG)
            if ended == pid:
                code = os.waitstatus_to_exitcode(status)
    return code
