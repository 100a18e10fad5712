"""Real vLLM. On a GPU, a race against its own connectors. On a CPU, servers that show what a hit
gains and what a miss costs."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xferkit.tools.bench.harness import BenchSetup, Case, median_time, require
from xferkit.tools.bench.race import heats
from xferkit.tools.bench.servers import LocalServer, ServerGroup, kv_config, require_vllm

_LOADED = "vllm:external_prefix_cache_hits_total"
_RECOMPUTES = "xferkit_recomputes_total"
_PROMPT_TOKENS = 520


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    if torch.cuda.is_available():
        yield from heats.cases(setup)
        return
    with contextlib.closing(ServerGroup(setup.model, setup.scratch)) as fleet:
        yield from _storage(setup, fleet)


def _storage(setup: BenchSetup, fleet: ServerGroup) -> Iterator[Case]:
    @functools.cache
    def servers() -> list[LocalServer]:
        """One that saves, one that loads, and one with no connector."""
        ours = kv_config("XferkitConnector", "kv_both", file={"path": str(setup.scratch / "store")})
        for config in (ours, ours, None):
            fleet.serve(config)
        return fleet.ready()

    def batch(number: int) -> None:
        servers()[number].complete([_random_prompt() for _ in range(4)], 8)

    def first_token(number: int) -> float:
        prompt = _random_prompt()
        if number == 1:
            servers()[0].complete(prompt, 1)
            time.sleep(0.5)  # The save runs behind the answer.
        return _time_first_token(servers()[number], prompt, loads=number == 1)

    def beside_none(turn: Callable[[int], float | None], number: int) -> dict[str, Any]:
        return {"xferkit": lambda: turn(number), "no connector": lambda: turn(2)}

    yield Case("zero hits: 4 prompts, 8 tokens each", 0, beside_none(batch, 0))
    yield Case("first token of a stored prompt", 0, beside_none(first_token, 1))


def _time_first_token(server: LocalServer, prompt: list[int], *, loads: bool) -> float:
    """Raises unless the prompt was loaded, or computed, as `loads` expects."""
    hits, recomputes = server.count(_LOADED), server.count(_RECOMPUTES)
    seconds = median_time(lambda: server.complete(prompt, 1))
    loaded = server.count(_LOADED) > hits and server.count(_RECOMPUTES) == recomputes
    require(loaded == loads, f"the prompt's KV was {'not ' if loads else ''}loaded in a turn.")
    return seconds


def _random_prompt() -> list[int]:
    return random.choices(range(100, 20_000), k=_PROMPT_TOKENS)
