"""A contender as two processes: one that sends and times, and one that receives and checks."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Protocol

from xferkit.errors import TransferError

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


class _Process:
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
        if not ok:
            raise TransferError(f"a process of the benchmark failed: {result}")
        return result

    def signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def close(self) -> None:
        self._process.kill()
        self._process.join(10)
        self._pipe.close()


class Pair:
    """With `spins`, both processes are stopped between turns, so as to slow no other contender."""

    def __init__(
        self,
        sending: type[Sending],
        receiving: type[Receiving],
        *given: object,
        spins: bool = False,
    ) -> None:
        self._spins = spins
        with contextlib.ExitStack() as stack:
            self._receiver = stack.enter_context(contextlib.closing(_Process(receiving, *given)))
            peer = self._receiver.call("describe")
            self._sender = stack.enter_context(contextlib.closing(_Process(sending, peer, *given)))
            self()
            self.close = stack.pop_all().close

    def __call__(self) -> float:
        with self._awake():
            self._receiver.call("prepare")
            seconds, digest = self._sender.call("send")
            if self._receiver.call("digest") != digest:
                raise TransferError("the benchmark's bytes did not arrive as they were sent")
        return seconds

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        processes = (self._receiver, self._sender) if self._spins else ()
        for process in processes:
            process.signal(signal.SIGCONT)
        yield
        for process in processes:
            process.signal(signal.SIGSTOP)


def _serve(pipe: Connection, kind: type, arguments: tuple[object, ...]) -> None:
    try:
        made = kind(*arguments)
        while True:
            pipe.send((True, getattr(made, pipe.recv())()))
    except EOFError:
        pass
    except Exception as error:
        pipe.send((False, str(error) or repr(error)))
