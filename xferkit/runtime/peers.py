"""The list under `peers`: which addresses an instance may contact.

Nothing is resolved, since whoever controls a name could point it anywhere. So a network matches
numeric hosts only, and a name or a pattern matches names only.
"""

import contextlib
import fnmatch
import ipaddress
import re
import socket
from collections.abc import Iterable

import attrs

from xferkit.errors import ConfigError
from xferkit.runtime.address import Address

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_WITH_PORTS = re.compile(r"(\[.*\](?:/\d+)?|[^:]*):(\d{1,5})(?:-(\d{1,5}))?", re.A)
_NAME = re.compile(r"[\w.*-]{1,253}", re.A)
_FORMS = (
    'Write a host, a network like "10.0.0.0/8" or a pattern like "*.prefill.svc", with ":7400" or '
    '":7400-7499" after it to limit the ports. With a port, IPv6 stands in brackets.'
)


@attrs.frozen
class PeerRule:
    # A single numeric address is a network too.
    hosts: Network | str
    ports: range | None

    @property
    def is_pattern(self) -> bool:
        return isinstance(self.hosts, str) and "*" in self.hosts

    @property
    def is_network(self) -> bool:
        return not isinstance(self.hosts, str) and self.hosts.num_addresses > 1

    def covers(self, host: str) -> bool:
        if not isinstance(self.hosts, str):
            with contextlib.suppress(ValueError):
                return ipaddress.ip_address(host) in self.hosts
            return False
        if not self.is_pattern:
            return host == self.hosts
        wanted, labels = self.hosts.split("."), host.split(".")
        if wanted[0] == "*":
            labels = labels[-len(wanted) :]
        alike = len(labels) == len(wanted) and all(map(fnmatch.fnmatchcase, labels, wanted))
        return alike and not _reads_as_a_number(host)


class Peers:
    def __init__(self, listed: Iterable[str]) -> None:
        self.entries = [_parse(text) for text in listed]

    def allows(self, address: str, *, any_port: bool = False) -> bool:
        if (asked := Address.parse(address)) is None:
            return False
        covering = (entry for entry in self.entries if entry.covers(asked.host))
        return any(any_port or not one.ports or asked.port in one.ports for one in covering)

    def addresses(self) -> list[Address]:
        """The entries that name one host and one port."""
        return [
            Address(str(entry.hosts).partition("/")[0], entry.ports.start)
            for entry in self.entries
            if entry.ports and len(entry.ports) == 1 and not (entry.is_pattern or entry.is_network)
        ]

    def listed_below(self, address: Address) -> Address | None:
        """The nearest lower port of that host which an entry names by itself."""
        covering = (entry.ports for entry in self.entries if entry.covers(address.host))
        ports = [one.start for one in covering if one and len(one) == 1]
        nearest = max((port for port in ports if port < address.port), default=None)
        return Address(address.host, nearest) if nearest else None


def _parse(text: str) -> PeerRule:
    def refuse(problem: str, fix: str = _FORMS) -> ConfigError:
        return ConfigError(f"peers: {text!r:.80} {problem}. {fix}")

    hosts, ports = text.strip(), None
    if match := _WITH_PORTS.fullmatch(hosts):
        hosts, ports = match[1], range(int(match[2]), int(match[3] or match[2]) + 1)
        if not ports or ports.stop > 65536:
            raise refuse("has a port above 65535, or a range that runs backwards")
        ports = None if ports == range(1) else ports  # As in `listen`, port 0 is any port.
    hosts = hosts.removeprefix("[").removesuffix("]").replace("]/", "/")
    if given := _as_interface(hosts):
        if int(given.ip) != int(given.network.network_address):
            fix = f'Write "{given.network}" for the network, or "{given.ip}" for that host.'
            raise refuse("is a host's address with a network's length", fix)
        return PeerRule(given.network, ports)
    if not _NAME.fullmatch(hosts):
        raise refuse("is no host, network or pattern")
    if "*" in hosts and not re.search("[a-z]", hosts, re.I):
        raise refuse("is a pattern without a name", 'For numbers, write a network: "10.0.0.0/8".')
    return PeerRule(hosts.lower(), ports)


def _as_interface(text: str) -> ipaddress.IPv4Interface | ipaddress.IPv6Interface | None:
    try:
        return ipaddress.ip_interface(text)
    except ValueError:
        return None


def _reads_as_a_number(host: str) -> bool:
    """A resolver also takes "0x7f.1" and the like for an IP address."""
    try:
        socket.inet_aton(host)
    except OSError:
        return ":" in host
    return True
