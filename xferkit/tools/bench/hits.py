"""Replays a request trace on vLLM's scheduler and the real connector, to show where prompts hit.

Hits depend only on how many blocks fit, so the replay is a scale model. Its pages are small, and
each tier is sized to hold as many of its records as the real tier would hold of the real ones,
with their headers and after packing. A CPU packs nothing, so packing is only that arithmetic.
"""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import psutil

from xferkit.config.config import Config
from xferkit.config.options import with_role
from xferkit.config.units import show_size
from xferkit.errors import InputError
from xferkit.prefix.spans import MAX_SMALL_BLOCK_BYTES, SPAN_TOKENS
from xferkit.registry import Registry
from xferkit.store.record import HEADER_BYTES
from xferkit.tools.bench.replay import Request
from xferkit.tools.trial import narrow

if TYPE_CHECKING:
    from xferkit.tools.bench.modelless import Engine

# How far a GPU shrinks bf16 KV.
PACKING = 1.46
# The tokens of a block and of a step, in vLLM on a large GPU.
PAGE_TOKENS, _STEP_TOKENS = 64, 16384


@attrs.frozen
class Load:
    """The engine that is modelled, and what it is asked. A block is one id of the trace."""

    requests: Sequence[Request]
    gpu_blocks: int
    block_tokens: int
    block_bytes: int
    at_once: int
    # Whether a tier may be replayed in the room that its real records take.
    may_evict: bool = False


@attrs.frozen
class Point:
    tier: str
    blocks: int
    packing: bool
    # These are shares of all prompt tokens.
    computed: float
    gpu: float
    tiers: Mapping[str, float]
    hit_ratio: float


@attrs.frozen
class Scale:
    """What stands for a block of the trace: so many of vLLM's pages."""

    pages: int
    page_tokens: int
    page_bytes: int
    # How many pages most records hold.
    record_pages: int

    @classmethod
    def of(cls, load: Load) -> "Scale":
        pages = load.block_tokens // PAGE_TOKENS
        if load.block_bytes // pages > MAX_SMALL_BLOCK_BYTES:
            # Such a model's records are all alike. So are those of pages as long as a span.
            return cls(1, SPAN_TOKENS, 4 << 10, 1)
        # Spans lie beside single pages, which must be large enough for a header to matter little.
        return cls(pages, PAGE_TOKENS, 32 << 10, SPAN_TOKENS // PAGE_TOKENS)

    def capacity(self, load: Load, real_bytes: int, packing: bool) -> int:
        payload = load.block_bytes / self.pages * self.record_pages / (PACKING if packing else 1)
        records = real_bytes / (payload + HEADER_BYTES)
        return math.ceil(records * (self.record_pages * self.page_bytes + HEADER_BYTES))


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            "--gpu-blocks replays the trace on vLLM's scheduler, and vLLM is not installed. "
            "Install vLLM 0.35 or 0.36. The replay needs no GPU and no model."
        )
    # vLLM logs to the standard output, where the result goes.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def measure(
    load: Load, values: Mapping[str, Any], blocks: int, scratch: Path, advance: Callable[[], None]
) -> Point:
    """The config's first tier has the room of so many unpacked `blocks`."""
    scale = Scale.of(load)
    with (
        _in_scratch_areas(load, scale, values, blocks, scratch) as config,
        contextlib.closing(start(load, scale, "XferkitConnector", dict(config))) as engine,
    ):
        asked = play(load, scale, engine, advance)
    settings, computed = config.settings, engine.computed / asked
    tiers = {name: engine.counts["hit_tokens", name] / asked for name in settings.tiers}
    loaded = (engine.counts["hit_tokens", "all"] - engine.counts["lost_tokens", "all"]) / asked
    gpu = max(1 - computed - loaded, 0)
    return Point(settings.tiers[0], blocks, settings.packing, computed, gpu, tiers, 1 - computed)


def start(
    load: Load, scale: Scale, connector: str, options: Mapping[str, Any], rank: type | None = None
) -> "Engine":
    """`rank` is for a connector whose worker half cannot run on a CPU."""
    from xferkit.tools.bench.modelless import Engine, Rank

    needed = load.gpu_blocks * scale.pages * scale.page_bytes
    if needed > psutil.virtual_memory().available:
        raise InputError(
            f"the replay's GPU cache would take {show_size(needed)}, which this host does not have "
            "free. Lower --gpu-blocks."
        )
    return Engine(
        {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": options},
        functools.partial(rank or Rank, page_bytes=scale.page_bytes),
        blocks=load.gpu_blocks * scale.pages,
        block_tokens=scale.page_tokens,
        step_tokens=_STEP_TOKENS * scale.pages * scale.page_tokens // load.block_tokens,
    )


def play(load: Load, scale: Scale, engine: "Engine", advance: Callable[[], None]) -> int:
    """Gives the tokens of all prompts. `advance` is called after each request."""
    asked = 0
    tokens_of: dict[int | str, int] = {}

    def prompt(request: Request) -> list[int]:
        tokens: list[int] = []
        # One block is left for the answer.
        for block in request.hash_ids[: load.gpu_blocks - 1]:
            token = tokens_of.setdefault(block, len(tokens_of) + 1)
            tokens += [token] * (scale.pages * scale.page_tokens)
        # vLLM always computes a prompt's last token, which must not cost a whole block.
        tokens.append(0)
        return tokens

    requests = iter(load.requests)
    while prompts := list(map(prompt, itertools.islice(requests, load.at_once))):
        asked += sum(map(len, prompts))
        engine.answer(prompts)
        for _ in prompts:
            advance()
    return asked


@contextlib.contextmanager
def _in_scratch_areas(
    load: Load, scale: Scale, values: Mapping[str, Any], blocks: int, scratch: Path
) -> Iterator[Config]:
    """The config with each tier scaled down, and apart from any that is in use."""
    config, registry = Config(**values), Registry(values)
    tiers: list[dict[str, Any]] = []
    settings = config.settings
    whole_trace = len({block for one in load.requests for block in one.hash_ids})
    with contextlib.ExitStack() as stack:
        for tier in filter(None, map(settings.tier, settings.tiers)):
            directories = set(with_role(registry.options_class(tier.name), "directory"))
            unset = dict.fromkeys(directories - set(registry.table(tier.name)), scratch)
            own = config.narrow(**{tier.name: unset})
            real_bytes = blocks * load.block_bytes
            if tiers:
                limits = Registry(own).options_with_role(tier.name, "capacity").values()
                real_bytes = min([2 * whole_trace * load.block_bytes, *filter(None, limits)])
            capacity = scale.capacity(load, real_bytes, settings.packing)
            area = stack.enter_context(own.scratch(tier.name, capacity))
            if not area.confined:
                raise InputError(
                    f'storage "{tier.name}" cannot keep the replay\'s records apart from real '
                    "ones. Name the other tiers after `bench`."
                )
            if not tiers and not area.capacity:
                raise InputError(
                    f'storage "{tier.name}" does not evict within a capacity of its own, so '
                    '--blocks cannot size it. Put "memory" or "file" first.'
                )
            if not (directories or area.capacity or load.may_evict):
                raise InputError(
                    f'storage "{tier.name}" has no scratch area with room of its own, so the '
                    "replay could evict real records. Add --may-evict, or name the other tiers."
                )
            tiers.append(attrs.asdict(tier) | {"options": area.options, "optional": False})
        # A step takes no time here, so every load would seem slower than computing.
        own_values = narrow(config, storage=tiers, decline_slow_loads=False, weights_id="replay")
        yield Config(**own_values)
