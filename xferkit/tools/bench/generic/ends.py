"""A contender as two processes: one that sends and times, and one that receives and checks."""

import contextlib
import multiprocessing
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
        self.process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self.process.start()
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

    def close(self) -> None:
        self.process.kill()
        self.process.join(10)
        self._pipe.close()


@attrs.define
class TwoEnds:
    """The processes start at the first turn, a warm-up, so a skipped case costs nothing."""

    sending: type[Sending]
    receiving: type[Receiving]
    # What both ends are made with.
    arguments: tuple[object, ...]
    _processes: list[_EndProcess] = attrs.Factory(list)

    def __call__(self) -> float:
        if not self._processes:
            self._processes.append(_EndProcess(self.receiving, *self.arguments))
            peer = self._processes[0].call("describe")
            self._processes.append(_EndProcess(self.sending, peer, *self.arguments))
            self._turn()
        return self._turn()

    def _turn(self) -> float:
        receiver, sender = self._processes
        receiver.call("prepare")
        seconds, digest = sender.call("send")
        arrived = receiver.call("digest") == digest
        require(arrived, "the benchmark's bytes did not arrive as they were sent")
        return seconds

    def close(self) -> None:
        for process in reversed(self._processes):
            process.close()


def _serve(pipe: Connection, kind: type, arguments: tuple[object, ...]) -> None:
    try:
        made = kind(*arguments)
        while True:
            pipe.send((True, getattr(made, pipe.recv())()))
    except EOFError:
        pass
    except Exception as error:
        pipe.send((False, str(error) or repr(error)))
