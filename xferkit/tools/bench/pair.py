"""The first token from a prefill and a decode server behind the proxy, beside one server's.

All five are real vLLM, and share one GPU. The model is shaped like an 8B one, with random weights.
A CPU gets a far smaller model, and `tcp` in place of `cuda-ipc`.
"""

import contextlib
import functools
import json
import random
from collections.abc import Iterator

import torch

from xferkit.tools.bench.harness import BenchSetup, Case, median_time, require
from xferkit.tools.bench.race.models import SHAPES, Shape
from xferkit.tools.bench.servers import SMALL, LocalServer, ServerGroup, kv_config, require_vllm

_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}
_GPU_FLAGS = (
    *("--max-model-len=33024", f"--kv-cache-memory-bytes={6 << 30}", "--max-num-seqs=256"),
    *("--gpu-memory-utilization=0.1", f"--compilation-config={json.dumps(_GRAPHS)}"),
)
_CPU_SHAPE = Shape(layers=2, hidden=256, inner=256, heads=2, kv_heads=2)


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    on_gpu = torch.cuda.is_available()
    model = str((SHAPES["8b"] if on_gpu else _CPU_SHAPE).write(setup.scratch / "model"))
    flags = ("--load-format=dummy", "--skip-tokenizer-init", *(_GPU_FLAGS if on_gpu else SMALL))
    transports = ("cuda-ipc" if on_gpu else "tcp", "shm")
    with contextlib.closing(ServerGroup(model, setup.scratch, flags)) as fleet:
        pairs = {name: _start_pair(setup, fleet, name) for name in transports}
        single = fleet.serve(None)
        fleet.ready()
        fronts = {name: fleet.proxy(*pair) for name, pair in pairs.items()}
        fleet.ready()
        for front in fronts.values():
            # After one request, the proxy starts both halves of each at once.
            _first_token(front, 16)
        fronts["one server"] = single
        for tokens in (1024, 8192, 32768) if on_gpu else (1024,):
            turns = {
                name: functools.partial(_first_token, one, tokens) for name, one in fronts.items()
            }
            yield Case(f"first token of {tokens:,}", 0, turns)
        for name, (_, decode) in pairs.items():
            recomputes = decode.count("xferkit_recomputes_total")
            received = decode.count("xferkit_receipts_total") and not recomputes
            require(received, f"the decode server over {name} computed prompts by itself.")


def _start_pair(setup: BenchSetup, fleet: ServerGroup, transport: str) -> list[LocalServer]:
    extra = {**setup.config, "transport": transport, "weights_id": "random"}
    extra |= {"listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    roles = ("kv_producer", "kv_consumer")
    return [fleet.serve(kv_config("XferkitConnector", role, **extra)) for role in roles]


def _first_token(front: LocalServer, tokens: int) -> float:
    prompt = random.choices(range(100, 16_000), k=tokens)
    return median_time(lambda: front.complete(prompt, 1))
