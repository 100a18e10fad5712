"""Real vLLM. On a GPU, a race against its own connectors. On a CPU, servers: what a hit gains, what
a miss costs, and a hand-over beside vLLM's own."""

import contextlib
import functools
import importlib.util
import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from xferkit.bench.harness import Case, Setup, median_time
from xferkit.bench.race import heats
from xferkit.bench.suites._servers import Server, free_port
from xferkit.errors import TransferError, Unavailable

_LOADED = "vllm:external_prefix_cache_hits_total"
_RECOMPUTES = "xferkit_recomputes_total"
_PROMPT_TOKENS = 520

Start = Callable[..., Server]


def cases(setup: Setup) -> Iterator[Case]:
    if not importlib.util.find_spec("vllm"):
        raise Unavailable("this benchmark starts vLLM, which is missing", "Install vllm.")
    if torch.cuda.is_available():
        yield from heats.cases(setup)
        return
    for make in (_storage, _handover):
        with contextlib.ExitStack() as stack:

            def start(*arguments: Any, stack: contextlib.ExitStack = stack) -> Server:
                server = Server(setup.model, setup.scratch, *arguments)
                return stack.enter_context(contextlib.closing(server))

            yield from make(setup, start)


def _storage(setup: Setup, start: Start) -> Iterator[Case]:
    @functools.cache
    def servers() -> list[Server]:
        config = _kv("XferkitConnector", "kv_both", file={"path": str(setup.scratch / "store")})
        return _ready(start(config), start(config), start(None))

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


def _handover(setup: Setup, start: Start) -> Iterator[Case]:
    options = {"protocol": "tcp", **setup.config.get("mooncake", {})}
    own, bootstrap = free_port(), free_port()
    ours = {"transport": "mooncake", "mooncake": options, "peers": ["127.0.0.1"]}
    theirs = {"mooncake_protocol": options["protocol"]}
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}

    @functools.cache
    def servers() -> list[Server]:
        return _ready(
            start(_kv("XferkitConnector", "kv_producer", listen=f"127.0.0.1:{own}", **ours)),
            start(_kv("XferkitConnector", "kv_consumer", listen="127.0.0.1:0", **ours)),
            start(_kv("MooncakeConnector", "kv_producer", **theirs) | {"engine_id": "p"}, env),
            start(_kv("MooncakeConnector", "kv_consumer", **theirs), env),
        )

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


def _ready(*servers: Server) -> list[Server]:
    for server in servers:
        server.wait()
    return list(servers)


def _prompt() -> list[int]:
    return random.choices(range(100, 20_000), k=_PROMPT_TOKENS)


def _kv(connector: str, role: str, **extra: object) -> dict[str, object]:
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}
