"""Which NUMA nodes the GPUs are on, and how memory is put there. Nothing here starts CUDA."""

import ctypes
import errno
import mmap
import platform
from pathlib import Path
from typing import Any

import torch

from xferkit_plugins.memory.tables import FRAME, Geometry

MAX_NODES = 1024

_MBIND = {"x86_64": 237, "aarch64": 235}
_PREFER_NODE = 1
_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def gpu_nodes(root: Path = Path("/")) -> list[int]:
    """Those of the GPUs that this process sees, or before CUDA has started, of the host's."""
    if torch.cuda.is_initialized():
        buses = list(map(_bus_of, range(torch.cuda.device_count())))
    else:
        buses = [path.name for path in root.glob("proc/driver/nvidia/gpus/*")]
    return sorted({node for bus in buses if (node := _node_of(bus, root)) is not None})


def own_node(root: Path = Path("/")) -> int | None:
    """That of this thread's GPU."""
    if not torch.cuda.is_initialized():
        return None
    return _node_of(_bus_of(torch.cuda.current_device()), root)


def place(memory: mmap.mmap, geometry: Geometry) -> None:
    """Asks for each zone on its node, and raises `OSError` if that is refused. On a tmpfs the
    policy stays with the file, whoever touches its pages. The tables go with the first zone."""
    starts = [geometry.data_at + fence * FRAME for fence in geometry.fences]
    bounds = [0, *(start // _HUGE_PAGE * _HUGE_PAGE for start in starts), len(memory)]
    for node, start, stop in zip(geometry.nodes, bounds, bounds[1:], strict=False):
        _prefer(memory, start, stop, node)


def _prefer(memory: mmap.mmap, start: int, stop: int, node: int) -> None:
    if (number := _MBIND.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, f"NUMA node {node}")
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + start
    head = map(ctypes.c_long, (number, address, stop - start, _PREFER_NODE))
    nodes = (1 << node).to_bytes(MAX_NODES // 8, "little")
    if _libc.syscall(*head, nodes, ctypes.c_long(MAX_NODES + 1), ctypes.c_long(0)):
        raise OSError(ctypes.get_errno(), f"NUMA node {node}")


def _bus_of(device: int) -> str:
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def _node_of(bus: str, root: Path) -> int | None:
    try:
        node = int((root / f"sys/bus/pci/devices/{bus}/numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
