"""One Transfer Engine with one registered region, from its start to its end."""

import ctypes
import os
import socket
import struct
from typing import Any

from xferkit import Address, Region, Unavailable
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.options import Options

_GPU_FIX = (
    "Load the kernel module nvidia-peermem, or start with WITH_NVIDIA_PEERMEM=0 to use DMA-BUF. "
    "Turn torch's expandable_segments off. Or unset mooncake.gpu, to keep the pool in host memory."
)


class MooncakeEngine:
    """`native` must have no other holder at `close`, for dropping it is all that stops it."""

    def __init__(self, options: Options, host: str, region: Region) -> None:
        ip = _resolve(options.hostname or host)
        module = environment.load("engine")
        environment.check_family("engine", ip)
        written = f"[{ip}]" if ":" in ip else ip
        self.native: Any = module.TransferEngine()
        # An engine takes TCP only if it finds no RDMA device among those that it may use.
        devices = ",".join(options.devices) if options.protocol == "rdma" else "no-such-device"
        status = self.native.initialize(written, "P2PHANDSHAKE", options.protocol, devices)
        if status:
            self.native = None
            raise Unavailable(
                f"Mooncake's engine did not start over {options.protocol} (status {status})",
                "Its log on stderr says why. For RDMA, check mooncake.device and `ulimit -l`.",
            )
        self._port = self.native.get_rpc_port()
        self.name = str(Address(ip, self._port))
        # Only the batch form releases the GIL while pages are pinned.
        if status := self.native.batch_register_memory([region.address], [region.nbytes]):
            self.close()
            raise Unavailable(
                f"Mooncake cannot register {region.nbytes} bytes on {region.device} ({status})",
                "Raise `ulimit -l`, or lower pool_size." if region.on_host else _GPU_FIX,
            )

    def close(self) -> None:
        # Its destructor holds the GIL until an `accept` times out, which would stall this whole
        # process for up to a second. So shorten that timeout, and end the current wait.
        if self.native is not None and _shorten_accept_timeout(self._port):
            self.native.send_probe(self.name)
        self.native = None


def _resolve(host: str) -> str:
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"Mooncake needs this host's own address, and {host!r:.80} does not resolve ({error})",
            "Set advertise, or mooncake.hostname, to the address at which peers reach it.",
        ) from None


def _shorten_accept_timeout(port: int) -> bool:
    """Uses libc, since wrapping a descriptor in a `socket` can change its mode."""
    libc = ctypes.CDLL(None)
    for fd in map(int, os.listdir("/proc/self/fd")):
        name, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
        if libc.getsockname(fd, name, ctypes.byref(size)):
            continue
        family, own = struct.unpack_from("H", name)[0], struct.unpack_from("!H", name, 2)[0]
        if family not in (socket.AF_INET, socket.AF_INET6) or own != port:
            continue
        listening, size = ctypes.c_int(), ctypes.c_uint(4)
        option = (fd, socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        libc.getsockopt(*option, ctypes.byref(listening), ctypes.byref(size))
        if listening:
            limit = struct.pack("ll", 0, 1000)
            return not libc.setsockopt(fd, socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit, len(limit))
    return False
