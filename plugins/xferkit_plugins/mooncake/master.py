"""How a master is named: by its address, or by the service in which several elect a leader."""

import socket
from typing import NamedTuple

from xferkit import Address, ConfigError, Unavailable

_CONNECT_TIMEOUT = 5.0


class Master(NamedTuple):
    # "etcd" or "redis", or empty if the one address is the master's own.
    elector: str
    addresses: list[Address]

    def __str__(self) -> str:
        """As Mooncake takes it."""
        addresses = ";".join(map(str, self.addresses))
        return f"{self.elector}://{addresses}" if self.elector else addresses

    @staticmethod
    def parse(text: str | None) -> "Master":
        if text is None:
            raise ConfigError(
                "mooncake.master is not set. Start mooncake_master, and give its HOST:PORT."
            )
        if "@" in text:
            raise ConfigError("mooncake.master takes no password. Set MC_REDIS_PASSWORD.")
        elector, _, rest = text.strip().lower().rpartition("://")
        parts = rest.replace(",", ";").split(";")
        addresses = [one for part in parts if (one := Address.parse(part)) and one.port]
        fits = elector == "etcd" or (elector in ("", "redis") and len(parts) == 1)
        if not fits or len(addresses) < len(parts):
            raise ConfigError(
                "mooncake.master must be HOST:PORT, etcd://HOST:PORT;HOST:PORT or "
                f"redis://HOST:PORT, not {text!r:.80}."
            )
        return Master(elector, addresses)

    def own_address(self) -> str:
        """This host's address on the route to the first of the addresses that answers."""
        for address in self.addresses:
            try:
                with socket.create_connection(address, _CONNECT_TIMEOUT) as connection:
                    return connection.getsockname()[0]
            except (OSError, UnicodeError) as error:
                problem = error
        start = f" with `mooncake_master --rpc_port={address.port}`" if not self.elector else ""
        raise Unavailable(
            f"cannot reach {self.elector or 'mooncake_master'} at {self} ({problem})",
            f"Start it{start}, or correct mooncake.master.",
        )
