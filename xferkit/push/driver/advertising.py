"""What a connector that listens on every interface calls itself, if `advertise` does not say.

The others must be able to reach that host, and must find it in their `peers`. Their lists are
taken to be written like this one's. Each process asks its own host, so the ranks of one instance
may lie on several.
"""

import ipaddress
import socket
from pathlib import Path

from xferkit.runtime.peers import Peers

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def own_host(peers: Peers, *, ipv6: bool) -> str:
    """With `ipv6` the listener takes both families."""
    if not any(entry.is_network for entry in peers.entries):
        if any(entry.is_pattern for entry in peers.entries):
            return socket.getfqdn().lower()
        if any(isinstance(entry.hosts, str) for entry in peers.entries):
            return socket.gethostname()
    networks = [entry.hosts for entry in peers.entries if not isinstance(entry.hosts, str)]
    routed = _interfaces_with_a_default_route()

    def merit(candidate: tuple[str, Interface]) -> tuple[bool, ...]:
        name, own = candidate
        listed = any(own.ip in network for network in networks)
        beside_a_peer = any(network.network_address in own.network for network in networks)
        return (
            not own.ip.is_loopback and listed,
            not own.ip.is_loopback and beside_a_peer,
            listed,
            not own.ip.is_loopback,
            name in routed,
            own.version == (6 if ipv6 else 4),
        )

    usable = [one for one in _addresses() if ipv6 or one[1].version == 4]
    return str(max(usable, key=merit)[1].ip) if usable else socket.gethostname()


def _addresses() -> list[tuple[str, Interface]]:
    import psutil  # Few processes get here, and it takes a while to import.

    found = []
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for one in addresses:
            if name in up and one.family in (socket.AF_INET, socket.AF_INET6) and one.netmask:
                length = int(ipaddress.ip_address(one.netmask)).bit_count()
                own = ipaddress.ip_interface(f"{one.address}/{length}")
                if not own.ip.is_link_local:
                    found.append((name, own))
    return found


def _interfaces_with_a_default_route() -> set[str]:
    table = Path("/proc/thread-self/net/route")
    rows = map(str.split, table.read_text().splitlines()) if table.exists() else ()
    return {row[0] for row in rows if row[1] == row[7] == "00000000"}
