"""A contender as two processes: one that sends and times, and one that receives and checks."""

import contextlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from typing import Any, Protocol

import attrs

from xferkit.tools.bench.harness import require

_PATIENCE = 120


class Sending(Protocol):
    def send(self) -> tuple[float, object]:
        """One turn. Gives its seconds, and a digest of what was sent."""


class Receiving(Protocol):
    def describe(self) -> object:
        """What the sender is made with."""

    def prepare(self) -> None:
        """Readies a turn: spoils the destination, so that only a real transfer passes the check."""

    def digest(self) -> object: ...


class _EndProcess:
    """Holds one object, and calls its methods."""

    def __init__(self, kind: type, *arguments: object) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["xferkit.connector"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: str) -> Any:
        with contextlib.suppress(OSError):  # If it has ended, it has left word of why.
            self._pipe.send(method)
        try:
            if not self._pipe.poll(_PATIENCE):
                raise EOFError
            ok, result = self._pipe.recv()
        except (EOFError, OSError):
            ok, result = False, "it does not answer. See its output above."
        require(ok, f"a process of the benchmark failed: {result}")
        return result

    def signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def close(self) -> None:
        self._process.kill()
        self._process.join(10)
        self._pipe.close()


@attrs.define
class TwoEnds:
    """The processes start at the first turn, a warm-up, so a skipped case costs nothing."""

    sending: type[Sending]
    receiving: type[Receiving]
    # What both ends are made with.
    arguments: tuple[object, ...]
    # Processes that spin are stopped between turns, so as to slow no other contender.
    spins: bool = False
    _processes: list[_EndProcess] = attrs.Factory(list)

    def __call__(self) -> float:
        if not self._processes:
            self._processes.append(_EndProcess(self.receiving, *self.arguments))
            peer = self._processes[0].call("describe")
            self._processes.append(_EndProcess(self.sending, peer, *self.arguments))
            self()
        receiver, sender = self._processes
        self._signal(signal.SIGCONT)
        receiver.call("prepare")
        seconds, digest = sender.call("send")
        arrived = receiver.call("digest") == digest
        require(arrived, "the benchmark's bytes did not arrive as they were sent")
        self._signal(signal.SIGSTOP)
        return seconds

    def close(self) -> None:
        for process in reversed(self._processes):
            process.close()

    def _signal(self, number: int) -> None:
        for process in self._processes if self.spins else ():
            process.signal(number)


def _serve(pipe: Connection, kind: type, arguments: tuple[object, ...]) -> None:
    try:
        made = kind(*arguments)
        while True:
            pipe.send((True, getattr(made, pipe.recv())()))
    except EOFError:
        pass
    except Exception as error:
        pipe.send((False, str(error) or repr(error)))
