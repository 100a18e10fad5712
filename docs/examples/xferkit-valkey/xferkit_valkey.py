"""Keeps records in Valkey or Redis."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import redis

import xferkit
from xferkit import Seconds, Slot, option

CONTRACT = 2
# The server keeps all of its state, so it may run in a helper process.
TRAITS = xferkit.Traits(helper=True)


@attrs.frozen(kw_only=True)
class Options:
    url: str = option(help="The server, as redis://[:PASSWORD@]HOST:PORT/DB.", secret=True)
    prefix: str = option("xferkit:", help="What every key starts with.")
    timeout: Seconds = option(5.0, help="How long the server may stay silent.")


class ValkeyStorage:
    """The server evicts by its own `maxmemory-policy`. A lost connection raises, which makes
    xferkit leave this tier alone for a while; the next call connects again."""

    def __init__(self, options: Options) -> None:
        self._prefix, self._timeout = options.prefix, options.timeout
        self._client = _connect(options.url, options.timeout)

    def contains(self, names: Sequence[str]) -> list[bool]:
        answers = self._ask("EXISTS", names)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer  # A refusal is a failure, and no miss.
        return [answer == 1 for answer in answers]

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> list[int | Exception | None]:
        results: list[int | Exception | None] = []
        for record, slot in zip(self._ask("GET", names), slots, strict=True):
            found = isinstance(record, bytes)
            if found and len(record) <= slot.nbytes:
                slot.view[: len(record)] = record
            results.append(len(record) if found else record)
        return results

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> list[Exception | None]:
        return self._change(names, [slot.view for slot in slots])

    def delete(self, names: Sequence[str]) -> list[Exception | None]:
        return self._change(names, [b""] * len(names))

    def close(self) -> None:
        self._client.close()

    def _ask(self, command: str, names: Sequence[str]) -> list[Any]:
        """One round trip for the batch. A command that is refused gives its exception."""
        with self._client.pipeline(transaction=False) as batch:
            for name in names:
                batch.execute_command(command, self._prefix + name)
            return batch.execute(raise_on_error=False)

    def _change(self, names: Sequence[str], records: Sequence[Any]) -> list[Exception | None]:
        """Stores each record, or deletes where it is empty.

        A command that timed out may still arrive, and must not undo a later change. After WATCH,
        the server drops the batch if anyone has written one of its keys since. So a delete writes
        too: to delete an absent key would not count.
        """
        keys = [self._prefix + name for name in names]
        if not keys:
            return []
        for _ in xferkit.backoff(self._timeout):
            with self._client.pipeline() as batch, contextlib.suppress(redis.WatchError):
                batch.watch(*keys)
                batch.multi()
                for key, record in zip(keys, records, strict=True):
                    batch.set(key, record)
                    if not record:
                        batch.delete(key)
                batch.execute()
                return [None] * len(keys)
        raise TimeoutError("the server is silent, or others keep changing these records")


def _connect(url: str, timeout: float) -> redis.Redis:
    try:
        client = redis.Redis.from_url(url, socket_timeout=timeout, socket_connect_timeout=timeout)
    except ValueError:
        raise xferkit.ConfigError("url must look like redis://HOST:PORT/DB.") from None
    try:
        client.ping()
    except redis.RedisError as error:
        client.close()
        raise xferkit.Unavailable(
            f"the server does not answer ({error})", "Start it, or correct valkey.url."
        ) from None
    return client


@contextlib.contextmanager
def scratch(options: Mapping[str, Any], label: str) -> Iterator[dict[str, str]]:
    """Gives `xferkit conformance` keys of its own. It deletes those that it wrote."""
    yield {"prefix": f"{options.get('prefix', '')}{label}:"}


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    return ValkeyStorage(options)
