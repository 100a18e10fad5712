"""What this machine offers Mooncake, and how to make it take the path that was asked for."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from xferkit import Unavailable
from xferkit_plugins.mooncake.options import Options

_DEVICES = Path("/sys/class/infiniband")
_VERBS = Path("/dev/infiniband")
_FORCE = {"tcp": "MC_FORCE_TCP", "rdma": "MC_FORCE_HCA"}
_starting = threading.Lock()  # Guards the process's environment while an engine reads it.


def load(name: str) -> ModuleType:
    """`mooncake.engine` or `mooncake.store`."""
    if module := sys.modules.get(f"mooncake.{name}"):
        return module
    try:
        # It reads its log level as it is imported, and by default logs every step.
        with _environment({"MC_LOG_LEVEL": os.environ.get("MC_LOG_LEVEL", "WARNING")}):
            return importlib.import_module(f"mooncake.{name}")
    except (ImportError, OSError) as error:
        raise Unavailable(
            f"cannot import mooncake.{name} ({error})",
            "Install mooncake-transfer-engine, or mooncake-transfer-engine-non-cuda on a machine "
            "without CUDA. Both need the system's libibverbs1.",
        ) from None


def rdma_devices() -> list[str]:
    """The RDMA devices that have an active port, and that this process can open."""
    if not any(os.access(node, os.R_OK | os.W_OK) for node in _VERBS.glob("uverbs*")):
        return []
    active = (path for path in _DEVICES.glob("*/ports/*/state") if "ACTIVE" in path.read_text())
    return sorted({path.parents[2].name for path in active})


def check_path(options: Options) -> None:
    """Refuses RDMA where there is none, since Mooncake would use TCP and say nothing."""
    if options.protocol != "rdma":
        return
    found = rdma_devices()
    if not found:
        raise Unavailable(
            'mooncake.protocol is "rdma", but no RDMA device here is active and open to this user',
            'Set mooncake.protocol to "tcp", or check `ibv_devinfo` and access to /dev/infiniband.',
        )
    for name in filter(None, map(str.strip, options.device.split(","))):
        if name not in found:
            raise Unavailable(
                f"mooncake.device names {name!r:.80}, which is not an active RDMA device",
                f"Choose from: {', '.join(found)}.",
            )


@contextlib.contextmanager
def forced_path(options: Options, **variables: str) -> Iterator[None]:
    """Encloses the start of an engine or a store client.

    Mooncake ignores its `protocol` argument and goes by the environment, so that is set meanwhile,
    along with any further `variables`.
    """
    check_path(options)
    with _environment(dict.fromkeys(_FORCE.values()) | {_FORCE[options.protocol]: "1"} | variables):
        yield


@contextlib.contextmanager
def _environment(wanted: dict[str, str | None]) -> Iterator[None]:
    with _starting:
        before = {name: os.environ.get(name) for name in wanted}
        _set(wanted)
        try:
            yield
        finally:
            _set(before)


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
