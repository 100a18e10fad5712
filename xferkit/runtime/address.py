"""Addresses as people write them: `host:port`, or `[::1]:port`."""

import ipaddress
import re
import socket
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]{1,253})):(\d{1,5})", re.A | re.I)


class Address(NamedTuple):
    """A host and a port. `str` gives it as text, with an IPv6 host in brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @staticmethod
    def parse(text: str, *, default_host: str = "") -> "Address | None":
        """None if the text is no address. With a `default_host`, `:PORT` is one too."""
        text = text.strip()
        if text.count(":") == 1 and text.startswith(":"):
            text = default_host + text
        match = _ADDRESS.fullmatch(text)
        if not match or int(match[3]) > 65535 or (match[1] and not is_numeric(match[1])):
            return None
        ipv6, percent, interface = (match[1] or "").partition("%")
        return Address((ipv6 or match[2]).lower() + percent + interface, int(match[3]))


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def resolve(host: str) -> str:
    """One numeric address, chosen alike by listeners and senders. May wait for DNS."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("it is not a valid host name") from None
    best = min(found, key=lambda one: one[0] != socket.AF_INET)
    return host if is_numeric(host) else str(best[4][0])
