"""Saves and loads of 2 MiB records. They have random keys, and each turn deletes its own."""

import contextlib
import functools
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from xferkit.config.config import Config
from xferkit.config.options import fold, with_role
from xferkit.connector import Connector
from xferkit.contracts.storage import Allocating, Registering
from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.staging.regions import Region
from xferkit.tools.bench.harness import BenchSetup, Case, Contender, beside_busy_thread, median_time
from xferkit.tools.bench.limits import Limits
from xferkit.tools.trial import one_tier

log = logging.getLogger("xferkit.bench")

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


def cases(setup: BenchSetup, rivals: Mapping[str, Rival] | None = None) -> Iterator[Case]:
    name, count = setup.plugin, max(setup.size // RECORD, 1)
    with contextlib.ExitStack() as stack:
        directories = _directories(setup)
        config = Config(**{name: {**directories, **setup.config.get(fold(name), {})}})
        area = stack.enter_context(config.scratch(name, 2 * setup.size + 32 * RECORD))
        # An area that is only a prefix shares the store's room, as on a Redis at its maxmemory.
        if not (directories or area.capacity or setup.may_evict):
            log.warning(
                'storage "%s" was not measured: it has no scratch area with room of its own, so '
                "the benchmark could evict real records. If the store has room for --size, never "
                "evicts or is not in use, add --may-evict.",
                name,
            )
            return
        source = torch.empty((count, RECORD // 8), dtype=torch.int64).random_().view(torch.uint8)
        values = one_tier(setup.config, name, **area.options)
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
        alone = functools.partial(ways["xferkit"].turn, source, "load")
        contenders = {"xferkit": functools.partial(beside_busy_thread, alone), "alone": alone}
        yield Case(f"{name}: load beside a busy thread", source.nbytes, contenders)


def _directories(setup: BenchSetup) -> dict[str, Path]:
    """For each directory among the plugin's options: its default, or else the one under --dir."""
    options_class = Registry({}).options_class(setup.plugin)
    fields = attrs.fields_dict(options_class)
    defaults = {key: fields[key].default for key in with_role(options_class, "directory")}
    return {key: one if isinstance(one, Path) else setup.scratch for key, one in defaults.items()}


def through_connector(connector: Connector, data: torch.Tensor) -> Way:
    rows = list(data)
    return Way(
        data,
        lambda keys: connector.save(dict(zip(keys, rows, strict=True))).result(),
        lambda keys: connector.load(keys, dict(zip(keys, rows, strict=True))).result(),
        connector.delete,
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
