"""Real vLLM. On a GPU, a race against its own connectors. On a CPU, servers: what a hit gains, what
a miss costs, and a hand-over beside vLLM's own."""

import contextlib
import functools
import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from xferkit.errors import TransferError
from xferkit.tools.bench.harness import Case, Setup, median_time
from xferkit.tools.bench.race import heats
from xferkit.tools.bench.suites._servers import Fleet, Server, free_port, kv_config, require_vllm

_LOADED = "vllm:external_prefix_cache_hits_total"
_RECOMPUTES = "xferkit_recomputes_total"
_PROMPT_TOKENS = 520


def cases(setup: Setup) -> Iterator[Case]:
    require_vllm()
    if torch.cuda.is_available():
        yield from heats.cases(setup)
        return
    for make in (_storage, _handover):
        with contextlib.closing(Fleet(setup.model, setup.scratch)) as fleet:
            yield from make(setup, fleet)


def _storage(setup: Setup, fleet: Fleet) -> Iterator[Case]:
    @functools.cache
    def servers() -> list[Server]:
        """One that saves, one that loads, and one with no connector."""
        ours = kv_config("XferkitConnector", "kv_both", file={"path": str(setup.scratch / "store")})
        for config in (ours, ours, None):
            fleet.serve(config)
        return fleet.ready()

    def batch(number: int) -> None:
        servers()[number].complete([_prompt() for _ in range(4)], 8)

    def first_token(number: int) -> float:
        prompt = _prompt()
        if number == 1:
            servers()[0].complete(prompt, 1)
            time.sleep(0.5)  # The save runs behind the answer.
        return _timed(servers()[number], number == 1, lambda s: s.complete(prompt, 1))

    def beside_none(turn: Callable[[int], float | None], number: int) -> dict[str, Any]:
        return {"xferkit": lambda: turn(number), "no connector": lambda: turn(2)}

    yield Case("zero hits: 4 prompts, 8 tokens each", 0, beside_none(batch, 0))
    yield Case("first token of a stored prompt", 0, beside_none(first_token, 1))


def _handover(setup: Setup, fleet: Fleet) -> Iterator[Case]:
    options = {"protocol": "tcp", **setup.config.get("mooncake", {})}
    own, bootstrap = free_port(), free_port()
    ours = {"transport": "mooncake", "mooncake": options, "peers": ["127.0.0.1"]}
    ours["insecure"] = setup.config.get("insecure", False)
    theirs = {"mooncake_protocol": options["protocol"]}
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}

    @functools.cache
    def servers() -> list[Server]:
        fleet.serve(kv_config("XferkitConnector", "kv_producer", listen=f"127.0.0.1:{own}", **ours))
        fleet.serve(kv_config("XferkitConnector", "kv_consumer", listen="127.0.0.1:0", **ours))
        producer = kv_config("MooncakeConnector", "kv_producer", **theirs) | {"engine_id": "p"}
        fleet.serve(producer, **env)
        fleet.serve(kv_config("MooncakeConnector", "kv_consumer", **theirs), **env)
        return fleet.ready()

    def turn(first: int, where: Mapping[str, object]) -> float:
        """Both halves at once, as each connector's own proxy sends them."""
        prefill, decode = servers()[first : first + 2]
        prompt, name = _prompt(), {"transfer_id": uuid.uuid4().hex}
        with ThreadPoolExecutor(1) as beside:

            def ask(decode: Server) -> None:
                offer = {"do_remote_decode": True, "do_remote_prefill": False, **name}
                beside.submit(prefill.complete, prompt, 1, kv_transfer_params=offer)
                want = {"do_remote_decode": False, "do_remote_prefill": True, **name, **where}
                decode.complete(prompt, 1, kv_transfer_params=want)

            return _timed(decode, True, ask)

    here = {"remote_host": "127.0.0.1", "remote_port": own}
    there = {"remote_bootstrap_addr": f"http://127.0.0.1:{bootstrap}", "remote_engine_id": "p"}
    yield Case(
        "first token from a prefill and decode pair",
        0,
        {"xferkit": lambda: turn(0, here), "vLLM's MooncakeConnector": lambda: turn(2, there)},
    )


def _timed(server: Server, loads: bool, ask: Callable[[Server], object]) -> float:
    hits, recomputes = server.count(_LOADED), server.count(_RECOMPUTES)
    seconds = median_time(lambda: ask(server))
    loaded = server.count(_LOADED) > hits and server.count(_RECOMPUTES) == recomputes
    if loaded != loads:
        raise TransferError(f"the prompt's KV was {'not ' if loads else ''}loaded in a turn.")
    return seconds


def _prompt() -> list[int]:
    return random.choices(range(100, 20_000), k=_PROMPT_TOKENS)
