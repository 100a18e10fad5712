"""Refuses a plugin whose ports other hosts could reach, unless the config says `insecure`."""

import fcntl
import socket
import struct

from xferkit.errors import ConfigError

_SIOCGIFFLAGS, _IFF_UP, _IFF_LOOPBACK = 0x8913, 0x1, 0x8
_IFREQ = struct.Struct("16sH22x")


def refuse_if_reachable() -> None:
    """For a plugin that listens on every interface. Loopback alone exposes nothing."""
    if interfaces := _outward_interfaces():
        raise ConfigError(
            "it opens ports with no authentication on every interface (here "
            f"{', '.join(interfaces):.80}), whatever listen and secret say. Whoever reaches them "
            "can read and replace tensors. Set insecure = true on a network that you trust, or "
            "run in a network namespace that has only loopback."
        )


def _outward_interfaces() -> list[str]:
    """Those of this thread's network namespace that are up."""
    found = []
    with socket.socket(socket.AF_UNIX) as any_socket:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0))
                flags = _IFREQ.unpack(reply)[1]
            except OSError:
                flags = _IFF_UP  # What cannot be seen to be down counts as up.
            if flags & _IFF_UP and not flags & _IFF_LOOPBACK:
                found.append(name)
    return found
