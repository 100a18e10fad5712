"""A prefill and a decode server of real vLLM, beside one server and beside vLLM's own pairs.

All servers share one GPU. The model is shaped like an 8B one, with random weights. A CPU gets a far
smaller model, and `tcp` in place of `cuda-ipc`. xferkit's pair and the one server stay throughout.
The other pairs come one after the other, since a GPU has no room for them all.
"""

import contextlib
import functools
import json
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import attrs
import torch

from xferkit.tools.bench import pairs
from xferkit.tools.bench.harness import BenchSetup, Case, median_time, require
from xferkit.tools.bench.race.models import SHAPES, Shape
from xferkit.tools.bench.servers import SMALL, VLLM, ServerGroup, require_vllm

_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}
_GPU_FLAGS = (
    *("--max-model-len=33024", f"--kv-cache-memory-bytes={6 << 30}", "--max-num-seqs=256"),
    *("--gpu-memory-utilization=0.1", f"--compilation-config={json.dumps(_GRAPHS)}"),
)
_CPU_SHAPE = Shape(layers=2, hidden=256, inner=256, heads=2, kv_heads=2)
_CLIENTS, _PROMPTS, _BUSY_TOKENS, _ANSWER_TOKENS = 8, 24, 1024, 16


@attrs.frozen
class _Work:
    prompts: int
    tokens: int
    answer_tokens: int = 1

    def run(self, pair: pairs.Pair) -> float:
        """The median time of a first token, or the time for all the answers."""
        prompts = [random.choices(range(100, 16_000), k=self.tokens) for _ in range(self.prompts)]
        seconds: list[float] = []

        def ask(prompt: list[int]) -> float:
            return median_time(lambda: pair.complete(prompt, self.answer_tokens))

        before = pair.handed_over()
        with ThreadPoolExecutor(_CLIENTS) as clients:
            whole = median_time(lambda: seconds.extend(clients.map(ask, prompts)))
        # A pair may leave the last block of each prompt to decode.
        is_whole = pair.handed_over() - before > 0.8 * self.prompts * self.tokens
        require(is_whole or not pair.decode, "a decode server computed prompts by itself.")
        return whole if self.answer_tokens > 1 else statistics.median(seconds)


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    over_shm = functools.partial(pairs.of_xferkit, {**setup.config, "transport": "shm"})
    yield from race(setup, {**pairs.rivals(), "xferkit over shm": over_shm})


def race(
    setup: BenchSetup, others: Mapping[str, Callable[[ServerGroup], pairs.Pair]], module: str = VLLM
) -> Iterator[Case]:
    """`others` start their servers in the group that they are given, which runs `module`."""
    on_gpu = torch.cuda.is_available()
    model = str((SHAPES["8b"] if on_gpu else _CPU_SHAPE).write(setup.scratch / "model"))
    flags = ("--load-format=dummy", "--skip-tokenizer-init", *(_GPU_FLAGS if on_gpu else SMALL))
    config = {"transport": "cuda-ipc" if on_gpu else "tcp", **setup.config}

    def new_group() -> contextlib.closing[ServerGroup]:
        return contextlib.closing(ServerGroup(model, setup.scratch, flags, module))

    with new_group() as staying:
        ours: pairs.Pair | None = None
        for other, start in others.items():
            works = {f"{name}, beside {other}": work for name, work in _works(on_gpu).items()}
            if not any(map(setup.wants, works)):
                continue
            if ours is None:
                single = pairs.Pair(staying.serve(None).complete)
                ours = pairs.of_xferkit(config, staying)
            with new_group() as visiting:
                field = {f"xferkit over {config['transport']}": ours, other: start(visiting)}
                field["one server"] = single
                for name, work in works.items():
                    turns = {who: functools.partial(work.run, one) for who, one in field.items()}
                    yield Case(name, 0, turns)


def _works(on_gpu: bool) -> dict[str, _Work]:
    lengths = (1024, 8192, 32768) if on_gpu else (1024,)
    works = {f"first token of {tokens:,}": _Work(1, tokens) for tokens in lengths}
    return works | {
        f"first token with {_CLIENTS} clients": _Work(_PROMPTS, _BUSY_TOKENS),
        f"{_PROMPTS} answers to {_CLIENTS} clients": _Work(_PROMPTS, _BUSY_TOKENS, _ANSWER_TOKENS),
    }
