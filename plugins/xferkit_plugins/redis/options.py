"""The options of storage "redis"."""

from pathlib import Path

import attrs

from xferkit import ConfigError, Seconds, option

DEFAULT_PREFIX = "xferkit:"


@attrs.frozen(kw_only=True)
class Options:
    url: str = option(
        help="The server, or any node of a cluster, as redis://[USER:PASSWORD@]HOST:PORT/DB. "
        "rediss:// uses TLS, and unix://PATH a local socket.",
        secret=True,
    )
    password: str | None = option(
        None, help="In place of one in the URL. It needs no escaping.", secret=True
    )
    prefix: str = option(DEFAULT_PREFIX, help="What every key starts with.")
    ca_file: Path | None = option(None, help="For TLS: further certificates to trust, in PEM.")
    cert_file: Path | None = option(None, help="For TLS: this client's own certificate.")
    key_file: Path | None = option(None, help="For TLS: the private key of that certificate.")
    connections: int = option(8, help="How many connections to each node one call may use.")
    timeout: Seconds = option(5.0, help="How long the server may stay silent.")

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.connections <= 256:
            raise ConfigError(f"connections must be from 1 to 256, not {self.connections}.")
