"""Saves and loads of 2 MiB records. They have random keys, and each turn deletes its own."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from xferkit.bench.harness import Case, Contender, Setup, median_time
from xferkit.bench.limits import Limits
from xferkit.config import Config
from xferkit.connector import Connector
from xferkit.contracts.storage import Allocating, Registering
from xferkit.errors import TransferError
from xferkit.options import fold
from xferkit.regions import Region
from xferkit.registry import Registry
from xferkit.trial import one_tier

_RECORD = 2 << 20
_BATCH = 32

Move = Callable[[list[str]], object]


@attrs.frozen
class Way:
    """A way to store the rows of `data`, and to bring them back."""

    data: torch.Tensor
    write: Move
    read: Move
    delete: Move

    def turn(self, source: torch.Tensor, timed: int) -> float:
        keys = [secrets.token_hex(32) for _ in source]
        self.data.copy_(source)
        try:
            seconds = [median_time(lambda: self.write(keys))]
            self.data.zero_()
            seconds.append(median_time(lambda: self.read(keys)))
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
    name, count = setup.plugin, max(setup.size // _RECORD, 1)
    source = torch.empty((count, _RECORD // 8), dtype=torch.int64).random_().view(torch.uint8)
    with contextlib.ExitStack() as stack:
        values = one_tier(setup.config, name, **stack.enter_context(_options(setup)))
        ways = {
            "xferkit": _whole(stack, values, torch.empty_like(source)),
            f"bare {name}": _bare(stack, Registry(values).open("storage", name), count),
        }
        for who, rival in (rivals or {}).items():
            ways[who] = rival(stack, Registry(values).options(name), torch.empty_like(source))
        limits = stack.enter_context(contextlib.closing(Limits(source.nbytes, setup.scratch)))
        for timed, verb in enumerate(("save", "load")):
            contenders: dict[str, Contender] = {
                who: functools.partial(way.turn, source, timed) for who, way in ways.items()
            }
            contenders |= limits.on_disk(write=verb == "save") | limits.in_memory()
            yield Case(f"{name}: {verb} 2 MiB records", source.nbytes, contenders)


@contextlib.contextmanager
def _options(setup: Setup) -> Iterator[Mapping[str, Any]]:
    """Where the plugin has a place beside its store, as for the conformance suite, it gets that."""
    given = dict(setup.config.get(fold(setup.plugin), {}))
    if "path" in attrs.fields_dict(Registry({}).options_class(setup.plugin)):
        given.setdefault("path", setup.scratch)
    config = Config(**{setup.plugin: given})
    with config.scratch(setup.plugin, 2 * setup.size + 32 * _RECORD) as area:
        yield area.options


def _whole(stack: contextlib.ExitStack, values: Mapping[str, Any], data: torch.Tensor) -> Way:
    connector, rows = stack.enter_context(Connector(**values)), list(data)
    return Way(
        data,
        lambda keys: connector.save(dict(zip(keys, rows, strict=True))).result(),
        lambda keys: connector.load(keys, dict(zip(keys, rows, strict=True))).result(),
        connector.delete,
    )


def _bare(stack: contextlib.ExitStack, plugin: Any, count: int) -> Way:
    stack.callback(plugin.close)
    region = (plugin if isinstance(plugin, Allocating) else Region).allocate(count * _RECORD)
    if isinstance(plugin, Registering):
        plugin.register(region)
    slots = [region.slot(at * _RECORD, _RECORD) for at in range(count)]

    def in_batches(call: Callable[..., object], names: list[str]) -> None:
        for at in range(0, count, _BATCH):
            call(names[at : at + _BATCH], slots[at : at + _BATCH])

    return Way(
        region.tensor[: count * _RECORD].view(count, _RECORD),
        functools.partial(in_batches, plugin.write),
        functools.partial(in_batches, plugin.read),
        plugin.delete,
    )
