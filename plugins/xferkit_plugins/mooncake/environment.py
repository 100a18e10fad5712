"""What this machine offers Mooncake, and how to make it take the path that was asked for.

Mooncake takes some settings only from the environment, and its engines start on worker threads,
where changing that could crash any thread that reads it. So the first object to open, on the thread
that makes the connector, sets what is needed for good. Later ones find nothing to change.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from xferkit import Unavailable
from xferkit_plugins.mooncake.options import Options

log = logging.getLogger("xferkit.mooncake")

_DEVICES = Path("/sys/class/infiniband")
_VERBS = Path("/dev/infiniband")
# The variables that would make Mooncake take another path than each protocol.
_OVERRIDES = {
    "tcp": ("MC_FORCE_HCA", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK"),
    "rdma": ("MC_FORCE_TCP",),
}
# Each of Mooncake's modules speaks one IP family, which it chooses as it is loaded.
_speaks_ipv6: dict[str, bool] = {}


def check_installed() -> None:
    """Loads only the engine's library. Importing the package would also load the store's, before
    anything has told it which IP family to speak."""
    if "mooncake.engine" in sys.modules:
        load("engine")
        return
    with _loading("engine"):
        package = importlib.util.find_spec("mooncake")
        folders = package and package.submodule_search_locations
        found = importlib.machinery.PathFinder.find_spec("mooncake.engine", folders or [])
        if not found:
            raise ImportError("it is not installed")
        ctypes.CDLL(found.origin)


def load(name: str, ip: str = "") -> ModuleType:
    """`mooncake.engine` or `mooncake.store`. With `ip`, for a module that will use that address."""
    if ":" in ip and "mooncake" not in sys.modules:
        os.environ.setdefault("MC_USE_IPV6", "1")
    with _loading(name):
        module = importlib.import_module(f"mooncake.{name}")
    _speaks_ipv6.setdefault("store", "MC_USE_IPV6" in os.environ)
    if ":" in ip:
        check_family(name, ip)
    return module


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    os.environ.setdefault("MC_LOG_LEVEL", "WARNING")  # By default it logs every step.
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        raise Unavailable(
            f"cannot import mooncake.{name} ({error})",
            "Install mooncake-transfer-engine, or mooncake-transfer-engine-non-cuda on a machine "
            "without CUDA. Both need the system's libibverbs1.",
        ) from None
    _speaks_ipv6.setdefault(name, "MC_USE_IPV6" in os.environ)


def check_family(name: str, ip: str) -> None:
    if (":" in ip) != _speaks_ipv6[name]:
        raise Unavailable(
            f"Mooncake speaks only IPv{4 if ':' in ip else 6} in this process, so not to {ip}",
            "Start every process with MC_USE_IPV6=1 for IPv6, and without it for IPv4.",
        )


def rdma_devices() -> list[str]:
    """The RDMA devices that have an active port, and that this process can open."""
    if not any(os.access(node, os.R_OK | os.W_OK) for node in _VERBS.glob("uverbs*")):
        return []
    active = (path for path in _DEVICES.glob("*/ports/*/state") if "ACTIVE" in path.read_text())
    return sorted({path.parents[2].name for path in active})


def choose_path(options: Options) -> None:
    """An engine ignores its `protocol` argument. It uses RDMA if it finds a device, and TCP if it
    does not, and says nothing. So this refuses RDMA where there is none."""
    for name in _OVERRIDES[options.protocol]:
        if os.environ.pop(name, None) is not None:
            log.warning('%s is unset, since mooncake.protocol is "%s"', name, options.protocol)
    if options.protocol == "rdma":
        _check_rdma(options)


def _check_rdma(options: Options) -> None:
    found = rdma_devices()
    if not found:
        raise Unavailable(
            'mooncake.protocol is "rdma", but no RDMA device here is active and open to this user',
            'Set mooncake.protocol to "tcp", or check `ibv_devinfo` and access to /dev/infiniband.',
        )
    for name in options.devices:
        if name not in found:
            raise Unavailable(
                f"mooncake.device names {name!r:.80}, which is not an active RDMA device",
                f"Choose from: {', '.join(found)}.",
            )
    if not _verbs_find_a_device():
        raise Unavailable(
            f"libibverbs has no driver for {', '.join(found)}",
            "Install it (Debian: ibverbs-providers), and check `ibv_devinfo`.",
        )


def _verbs_find_a_device() -> bool:
    verbs, count = ctypes.CDLL("libibverbs.so.1"), ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value > 0
