"""Saves and loads of 2 MiB records. They have random keys, and each turn deletes its own."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from xferkit.config.config import Config
from xferkit.config.options import fold
from xferkit.connector import Connector
from xferkit.contracts.storage import Allocating, Registering
from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region
from xferkit.staging.values import Value
from xferkit.tools.bench.harness import Case, Contender, Setup, median_time, require
from xferkit.tools.bench.limits import Limits
from xferkit.tools.trial import one_tier

RECORD = 2 << 20
_BATCH = 32

Move = Callable[[list[str]], object]


@attrs.frozen
class Way:
    """A way to store the rows of `data`, and to bring them back."""

    data: torch.Tensor
    write: Move
    read: Move
    delete: Move

    def turn(self, source: torch.Tensor, timed: str) -> float:
        """Saves and loads the rows of `source`, and gives the seconds of "save" or of "load"."""
        keys = [secrets.token_hex(32) for _ in source]
        self.data.copy_(source)
        try:
            seconds = {"save": median_time(lambda: self.write(keys))}
            self.data.zero_()
            seconds["load"] = median_time(lambda: self.read(keys))
        finally:
            self.delete(keys)
        if not torch.equal(self.data, source):
            raise TransferError(
                "what was saved did not all come back. If the store is smaller than --size, lower "
                "that. Otherwise run `xferkit conformance` on the plugin."
            )
        return seconds[timed]


# Opens a back end's own client, given the plugin's options and a tensor to move the rows of.
Rival = Callable[[contextlib.ExitStack, Any, torch.Tensor], Way]


def cases(setup: Setup, rivals: Mapping[str, Rival] | None = None) -> Iterator[Case]:
    name, count = setup.plugin, max(setup.size // RECORD, 1)
    source = torch.empty((count, RECORD // 8), dtype=torch.int64).random_().view(torch.uint8)
    with contextlib.ExitStack() as stack:
        given = dict(setup.config.get(fold(name), {}))
        if "path" in attrs.fields_dict(Registry({}).options_class(name)):
            given.setdefault("path", setup.scratch)
        # Where the plugin has a place beside its store, as for the conformance suite, it gets that.
        scratch = Config(**{name: given}).scratch(name, 2 * setup.size + 32 * RECORD)
        values = one_tier(setup.config, name, **stack.enter_context(scratch).options)
        connector = stack.enter_context(Connector(**values))
        ways = {
            "xferkit": through_connector(connector, torch.empty_like(source)),
            f"bare {name}": _bare(stack, Registry(values).open("storage", name), count),
        }
        for who, rival in (rivals or {}).items():
            ways[who] = rival(stack, Registry(values).options(name), torch.empty_like(source))
        limits = stack.enter_context(contextlib.closing(Limits(source.nbytes, setup.scratch)))
        for verb in ("save", "load"):
            contenders: dict[str, Contender] = {
                who: functools.partial(way.turn, source, verb) for who, way in ways.items()
            }
            contenders |= limits.on_disk(write=verb == "save") | limits.in_memory()
            yield Case(f"{name}: {verb} 2 MiB records", source.nbytes, contenders)


def save_all(connector: Connector, values: Mapping[str, Value]) -> None:
    saved = connector.save(values).result()
    require(all(saved.values()), "a save in the benchmark failed. See the log.")


def load_all(connector: Connector, values: Mapping[str, Value]) -> None:
    loaded = connector.load(values, into=values).result()
    require(len(loaded) == len(values), "a load in the benchmark missed. See the log.")


def through_connector(connector: Connector, data: torch.Tensor) -> Way:
    rows = list(data)
    return Way(
        data,
        lambda keys: connector.save(dict(zip(keys, rows, strict=True))).result(),
        lambda keys: connector.load(keys, dict(zip(keys, rows, strict=True))).result(),
        connector.delete,
    )


def through_client(
    stack: contextlib.ExitStack,
    data: torch.Tensor,
    threads: int,
    put: Callable[[str, memoryview], object],
    get: Callable[[str], Any],
    delete: Move,
) -> Way:
    """A back end's own client, driven by threads as a program without xferkit would drive it.

    A load ends with the client's own buffers. It is not timed on copying them into tensors.
    """
    pool, rows = Threads("raw", threads), [row.numpy().data for row in data]
    stack.callback(pool.close, 1)
    loaded: list[Any] = []

    def finish(keys: list[str]) -> None:
        for row, body in zip(rows, loaded, strict=False):
            row[:] = body
        loaded.clear()
        delete(keys)

    return Way(
        data,
        lambda keys: pool.map(lambda pair: put(*pair), list(zip(keys, rows, strict=True))),
        lambda keys: loaded.extend(pool.map(get, keys)),
        finish,
    )


def _bare(stack: contextlib.ExitStack, plugin: Any, count: int) -> Way:
    stack.callback(plugin.close)
    region = (plugin if isinstance(plugin, Allocating) else Region).allocate(count * RECORD)
    if isinstance(plugin, Registering):
        plugin.register(region)
    slots = [region.slot(at * RECORD, RECORD) for at in range(count)]

    def in_batches(call: Callable[..., object], names: list[str]) -> None:
        for at in range(0, count, _BATCH):
            call(names[at : at + _BATCH], slots[at : at + _BATCH])

    return Way(
        region.tensor[: count * RECORD].view(count, RECORD),
        functools.partial(in_batches, plugin.write),
        functools.partial(in_batches, plugin.read),
        plugin.delete,
    )
