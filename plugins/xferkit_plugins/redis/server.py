"""Connects to a server or a cluster, and explains its errors without showing a password."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import REDIS_ALLOWED_KEYS
from redis.crc import key_slot
from redis.retry import Retry

from xferkit import ConfigError, Unavailable
from xferkit_plugins.redis.changes import queue_of
from xferkit_plugins.redis.options import Options

ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)

_SCHEMES = {"valkey": "redis", "valkeys": "rediss"}
_BAD_URL = (
    'url must look like "redis://HOST:PORT/DB", or start with rediss:// for TLS or unix:// for a '
    "socket. Put a password that has any of / ? # % [ ] into the option password."
)
_FIXES = (
    ("too many open files", "Raise this process's limit with `ulimit -n`, or lower connections."),
    ("certificate verify failed", "Set ca_file, and use the host name that the certificate has."),
    ("certificate required", "Set cert_file and key_file."),
    ("password|authentic|noauth", "Set the right user and password, in url or in password."),
    ("permission", "Let this user run the commands that docs/redis.md lists, under the prefix."),
    ("maxmemory", "Set the server's maxmemory-policy to allkeys-lru or allkeys-lfu."),
    ("misconf", "The server cannot write to its disk. Repair that, or turn its persistence off."),
    ("noreplicas", "Bring the server's replicas back, or lower its min-replicas-to-write."),
    ("masterdown", "Bring this replica's primary back, or set replica-serve-stale-data."),
    ("read only", "Point url at the primary, or mark this tier read_only."),
    (
        "db index|select is not allowed",
        "Choose a database that the server has, or keep deployments apart by prefix. A cluster "
        "has only 0, unless it is Valkey's and sets cluster-databases.",
    ),
    ("number of clients", "Lower connections, or raise the server's maxclients."),
    ("cluster|slot", "Check `redis-cli cluster info`, and that every node can be reached."),
    ("", "Check that the server is up, and the host, port and scheme of url: TLS needs rediss://."),
)


class Server:
    def __init__(self, options: Options) -> None:
        self._settings = settings = _settings(options)
        self.address = settings.get("unix_socket_path") or f"{settings['host']}:{settings['port']}"
        try:
            self.client: Any = redis.Redis(**settings)
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigError(
                "url has a ?parameter that redis-py does not take, or redis-py is older than 8."
            ) from None
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self.client.close)
                mode = self._ask_mode()
                self.in_cluster, self.is_proxy = mode == b"cluster", mode is None
                if self.in_cluster:
                    self.client = _join_cluster(settings, options.prefix)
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

    def infos(self) -> list[dict[str, Any]]:
        """The reply to INFO of each server that has keys of its own, if it gives one."""
        found = []
        for client in self.primaries():
            with contextlib.suppress(*ERRORS):
                found.append(client.info())
        return found

    def client_for(self, key: str) -> Any:
        """That of the node which has this key, as far as the client knows."""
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
        try:
            self.client.ping()
        except redis.ResponseError as error:
            # A server that cannot write to its disk refuses PING, and a user who may only read may
            # lack the right to it. Both can still load.
            if not re.search("^misconf|no permissions to run the 'ping'", str(error), re.I):
                raise
        try:
            hello = self.client.execute_command("HELLO")
        except redis.ResponseError:  # A proxy in front of the servers may not know the command.
            return None
        return dict(zip(hello[::2], hello[1::2], strict=False)).get(b"mode")


def pipelined(client: Any, commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Takes one round trip. A command that is refused has an exception for its reply."""
    with client.pipeline(transaction=False) as pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return pipeline.execute(raise_on_error=False)


def _join_cluster(settings: dict[str, Any], prefix: str) -> Any:
    if "unix_socket_path" in settings:
        raise ConfigError("url is the socket of a cluster's node. Give its HOST:PORT.")
    if dropped := sorted(settings.keys() - set(REDIS_ALLOWED_KEYS)):
        raise ConfigError(f"url has ?{dropped[0]}, which has no effect in a cluster. Remove it.")
    key = prefix + "0" * 64
    if key_slot(key.encode()) != key_slot(queue_of(prefix, key).encode()):
        raise ConfigError("in a cluster, prefix may have braces only around a hash tag, as in {a}.")
    keywords = dict(settings)
    # redis-py's cluster client takes no database, though Valkey's cluster can have several.
    if database := keywords.pop("db", 0):
        keywords["redis_connect_func"] = functools.partial(_select, database)
    # A slot that no node serves costs only its own records.
    return redis.RedisCluster(**keywords, require_full_coverage=False)


def _select(database: int, connection: Any) -> None:
    connection.send_command("SELECT", database)
    connection.read_response()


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
    if "#" in rest:
        raise ConfigError(_BAD_URL)
    if scheme == "unix" and parts.path and parts.hostname in (None, "localhost"):
        settings["unix_socket_path"] = settings.pop("path")
    elif (
        scheme != "unix"
        and parts.hostname
        and re.fullmatch(r"(/\d*)?/?", parts.path)
        and "@" not in parts.query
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
    fixed = {
        "ssl": scheme == "rediss",
        "protocol": 2,
        "encoding": "utf-8",
        "decode_responses": False,
        "socket_timeout": options.timeout,
        "socket_connect_timeout": options.timeout,
        "socket_read_size": 1 << 20,
        "max_connections": 1 << 16,  # The core and `connections` bound them already.
        # One more try finds out that an idle connection was dropped, or that a cluster has changed.
        # A command that timed out is not sent again, because the first may still take effect.
        "retry": Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
    }
    taken = {*fixed, "host", "port", "path"} - {"ssl"}
    if scheme != "unix" and parts.path.strip("/"):
        taken.add("db")
    _check_parameters(parts.query, taken, tls=scheme == "rediss")
    return settings | fixed


def _check_parameters(query: str, taken: set[str], tls: bool) -> None:
    """Refuses what would be dropped in silence. It shows no text that may be a password's."""
    parameters = parse_qsl(query, keep_blank_values=True)
    if len(dict(parameters)) < len(parameters) or not all(value for _, value in parameters):
        raise ConfigError("url has a ?parameter twice, or with no value. Give each one value.")
    for name, _ in parameters:
        if name.startswith("ssl") and not tls:
            raise ConfigError("url has a ?parameter for TLS. Start it with rediss://.")
        if name in taken:
            raise ConfigError(
                f"url has ?{name}, which the rest of the URL, the option timeout or xferkit itself "
                "decides. Remove it."
            )
