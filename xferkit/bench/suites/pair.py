"""The first token from a prefill and a decode server behind the proxy, beside one server's.

All five are real vLLM, and share one GPU. The model is shaped like an 8B one, with random weights.
A CPU gets a far smaller model, and `tcp` in place of `cuda-ipc`.
"""

import contextlib
import functools
import importlib.util
import itertools
import json
import random
from collections.abc import Iterator, Mapping

import torch

from xferkit.bench.harness import Case, Setup, median_time
from xferkit.bench.race.models import SHAPES, Shape
from xferkit.bench.suites._servers import Proxy, Server
from xferkit.errors import TransferError, Unavailable

_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}
_GPU_FLAGS = (
    *("--max-model-len=33024", f"--kv-cache-memory-bytes={6 << 30}", "--max-num-seqs=256"),
    *("--gpu-memory-utilization=0.1", f"--compilation-config={json.dumps(_GRAPHS)}"),
)
_CPU_SHAPE = Shape(layers=2, hidden=256, inner=256, heads=2, kv_heads=2)
_ONE = "one server"


def cases(setup: Setup) -> Iterator[Case]:
    if not importlib.util.find_spec("vllm"):
        raise Unavailable("this benchmark starts vLLM, which is missing", "Install vllm.")
    with contextlib.ExitStack() as stack:
        fronts, decodes = start(setup, stack)
        for tokens in (1024, 8192, 32768) if torch.cuda.is_available() else (1024,):
            turns = {
                name: functools.partial(first_token, one, tokens) for name, one in fronts.items()
            }
            yield Case(f"first token of {tokens:,}", 0, turns)
        for name, decode in decodes.items():
            if decode.count("xferkit_recomputes_total") or not decode.count(
                "xferkit_receipts_total"
            ):
                raise TransferError(f"the decode server over {name} computed prompts by itself.")


def start(setup: Setup, stack: contextlib.ExitStack) -> tuple[dict[str, Server], dict[str, Server]]:
    """What a client asks for each contender, and each pair's decode server."""
    on_gpu = torch.cuda.is_available()
    model = str((SHAPES["8b"] if on_gpu else _CPU_SHAPE).write(setup.scratch / "model"))
    flags = ("--load-format=dummy", "--skip-tokenizer-init", *(_GPU_FLAGS if on_gpu else ()))

    def serve(kv: Mapping[str, object] | None) -> Server:
        server = Server(model, setup.scratch, kv, flags=flags, small=not on_gpu)
        return stack.enter_context(contextlib.closing(server))

    def half(role: str, transport: str) -> Server:
        extra = {**setup.config, "transport": transport, "weights_id": "random"}
        extra |= {"listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
        return serve(
            {
                "kv_connector": "XferkitConnector",
                "kv_role": role,
                "kv_connector_extra_config": extra,
            }
        )

    transports = ("cuda-ipc" if on_gpu else "tcp", "shm")
    pairs = {name: (half("kv_producer", name), half("kv_consumer", name)) for name in transports}
    single, fronts = serve(None), dict[str, Server]()
    for server in (single, *itertools.chain(*pairs.values())):
        server.wait()
    for name, pair in pairs.items():
        fronts[name] = stack.enter_context(contextlib.closing(Proxy(setup.scratch, *pair)))
    for front in fronts.values():
        front.wait()
        first_token(front, 16)  # From then on, the proxy starts both halves of a request at once.
    return fronts | {_ONE: single}, {name: decode for name, (_, decode) in pairs.items()}


def first_token(front: Server, tokens: int) -> float:
    prompt = random.choices(range(100, 16_000), k=tokens)
    return median_time(lambda: front.complete(prompt, 1))
