"""Connects to a server or a cluster, and explains its errors without showing a password."""

import contextlib
import re
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from xferkit import ConfigError, Unavailable
from xferkit_plugins.redis.options import Options

ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)

_SCHEMES = {"valkey": "redis", "valkeys": "rediss"}
_BAD_URL = (
    'url must look like "redis://HOST:PORT/DB", or start with rediss:// for TLS or unix:// for a '
    "socket. Put a password that has any of / ? # % [ ] into the option password."
)
_FIXES = (
    ("certificate verify failed", "Set ca_file, and use the host name that the certificate has."),
    ("certificate required", "Set cert_file and key_file."),
    ("password|authentic|noauth", "Set the right user and password, in url or in password."),
    ("permission", "Let this user run the commands that docs/redis.md lists, under the prefix."),
    ("maxmemory", "Set the server's maxmemory-policy to allkeys-lru or allkeys-lfu."),
    ("read only", "Point url at the primary, or mark this tier read_only."),
    ("db index", "Choose a database that the server has. A cluster has only 0."),
    ("number of clients", "Lower connections, or raise the server's maxclients."),
    ("cluster|slot", "Check `redis-cli cluster info`, and that every node can be reached."),
    ("", "Check that the server is up, and the host, port and scheme of url: TLS needs rediss://."),
)


class Server:
    def __init__(self, options: Options) -> None:
        self._settings = settings = _settings(options)
        self.address = settings.get("unix_socket_path") or f"{settings['host']}:{settings['port']}"
        self.in_cluster = False
        try:
            self.client: Any = redis.Redis(**settings)
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigError(
                "url has a ?parameter that redis-py does not take, or redis-py is older than 8."
            ) from None
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self.client.close)
                self.in_cluster = self._ask_mode() == b"cluster"
                if self.in_cluster:
                    settings.pop("db", None)
                    # A slot that no node serves costs only its own records.
                    self.client = redis.RedisCluster(**settings, require_full_coverage=False)
                else:
                    stack.pop_all()
        except ERRORS as error:
            raise Unavailable(*self.explain(error)) from None

    def explain(self, error: Exception) -> tuple[str, str]:
        """The cause and the fix. A server may quote a command that it refuses, AUTH included."""
        text = re.sub(r", with args beginning with.*", "", str(error), flags=re.DOTALL)
        for key in ("password", "ssl_password"):
            if secret := self._settings.get(key):
                text = text.replace(secret, "***")
        fix = next(fix for sign, fix in _FIXES if re.search(sign, text, re.IGNORECASE))
        return f"{self.address}: {text.strip().rstrip('.'):.300}", fix

    def evicts(self) -> bool:
        """False if the server says that it never drops keys that have no expiry, as ours have."""
        try:
            memory = self.client.info("memory")
        except ERRORS:
            return True
        policy = str(memory.get("maxmemory_policy", "allkeys"))
        return policy.startswith("allkeys") and bool(memory.get("maxmemory", 1))

    def pool_for(self, key: str) -> Any:
        """The connections to the node that has this key, as far as the client knows."""
        return self.client_for(key).connection_pool

    def client_for(self, key: str) -> Any:
        if not self.in_cluster:
            return self.client
        return self.client.get_redis_connection(self.client.get_node_from_key(key))

    def primaries(self) -> list[Any]:
        """A client for each server that has keys of its own."""
        if not self.in_cluster:
            return [self.client]
        return list(map(self.client.get_redis_connection, self.client.get_primaries()))

    def reconnect(self) -> None:
        """Drops the idle connections, so that the next ones look the server's name up again."""
        if not self.in_cluster:
            self.client.connection_pool.disconnect(inuse_connections=False)

    def _ask_mode(self) -> bytes | None:
        self.client.ping()
        try:
            hello = self.client.execute_command("HELLO")
        except redis.ResponseError:  # A proxy in front of the servers may not know the command.
            return None
        return dict(zip(hello[::2], hello[1::2], strict=False)).get(b"mode")


def _settings(options: Options) -> dict[str, Any]:
    """The keywords for redis-py's clients."""
    scheme, separator, rest = options.url.strip().partition("://")
    if not separator:
        scheme, rest = "redis", scheme
    scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        settings = redis.connection.parse_url(url)
    except ValueError:
        raise ConfigError(_BAD_URL) from None
    settings.pop("connection_class", None)
    if scheme == "unix" and parts.path:
        settings["unix_socket_path"] = settings.pop("path")
    elif (
        parts.hostname
        and re.fullmatch(r"(/\d*)?/?", parts.path)
        and "@" not in parts.query + parts.fragment
    ):
        settings.setdefault("port", 6379)
    else:
        # A part of an unescaped password would be taken for the host, and shown in errors.
        raise ConfigError(_BAD_URL)
    if options.password:
        settings["password"] = options.password
    files = {"ca_file": "ssl_ca_certs", "cert_file": "ssl_certfile", "key_file": "ssl_keyfile"}
    for key, keyword in files.items():
        if path := getattr(options, key):
            if scheme != "rediss":
                raise ConfigError(
                    f"{key} is set, but url does not use TLS. Start it with rediss://."
                )
            if not path.is_file():
                raise ConfigError(f"{key} {path} is not a file. Check that it is mounted.")
            settings[keyword] = str(path)
    return settings | {
        "ssl": scheme == "rediss",
        "protocol": 2,
        "decode_responses": False,
        "socket_timeout": options.timeout,
        "socket_connect_timeout": options.timeout,
        "socket_read_size": 1 << 20,
        "max_connections": 1 << 16,  # The core and `connections` bound them already.
        # One more try finds out that an idle connection was dropped, or that a cluster has changed.
        # A command that timed out is not sent again, because the first may still take effect.
        "retry": Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
    }
