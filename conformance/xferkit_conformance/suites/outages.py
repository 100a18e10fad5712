"""Cuts the rule's own process off from a back end, whatever its kind. The back end stays as it is,
so other users of a live one notice nothing."""

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any

from xferkit_conformance.failures import Raised
from xferkit_conformance.trial import Trial, background

_NOBODY = 65534


class Outages:
    """Make it before the plugin is opened, so that it knows which sockets are the suite's."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._own_sockets = trial, set(_sockets().values())
        # Each kind, by the words for a report.
        self.kinds = {"with its connections cut and no descriptor left": self._no_descriptors}
        if trial.setup.area.directories:
            self.kinds["with no right to its directory"] = self._no_permission

    def call(self, kind: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Gives the call's result, or None if it raised. The outage ends in time for a plugin that
        waits it out."""
        with self.kinds[kind]():
            call = background(method, *arguments)
            wait([call], self._trial.timeout / 2)
        with contextlib.suppress(Raised):
            return call.result()
        return None

    @contextlib.contextmanager
    def _no_descriptors(self) -> Iterator[None]:
        for fd, identity in _sockets().items():
            if identity not in self._own_sockets:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as copy:
                    if self._is_back_end(copy.getpeername()):  # A listener raises.
                        copy.shutdown(socket.SHUT_RDWR)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def _is_back_end(self, peer: object) -> bool:
        """A local socket that no option names is a library's own affair."""
        if isinstance(peer, tuple):
            return True
        options = os.path.expandvars(str(self._trial.setup.area.options))
        return isinstance(peer, str) and bool(peer) and os.path.basename(peer) in options

    @contextlib.contextmanager
    def _no_permission(self) -> Iterator[None]:
        """Where the system refuses a step there is no outage, and the right answers pass."""
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):
                if os.geteuid() == 0:  # Root ignores modes, and the directories are its own.
                    os.seteuid(_NOBODY)
                    undo.callback(os.seteuid, 0)
                else:
                    for directory in self._trial.setup.area.directories:
                        mode = os.stat(directory).st_mode
                        os.chmod(directory, 0)
                        undo.callback(os.chmod, directory, mode)
            yield


def _sockets() -> dict[int, str]:
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found[int(fd)] = target
    return found
