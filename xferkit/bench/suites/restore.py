"""Restoring 8,192 tokens of an 8B model: against computing them, by layer, and from tmpfs."""

import time
from collections.abc import Callable, Iterator

import attrs
import torch
from torch.nn import functional

from xferkit.bench.harness import Case, Setup
from xferkit.bench.suites import _gpu

_TOKENS, _HIDDEN, _INNER, _HEADS, _KV_HEADS = 8192, 4096, 14336, 32, 8
_NBYTES = _TOKENS // _gpu.BLOCK_TOKENS * _gpu.LAYERS * _gpu.page_bytes(_KV_HEADS)


def cases(setup: Setup) -> Iterator[Case]:
    _gpu.require()
    data = _gpu.Scattered(_gpu.page_bytes(_KV_HEADS), _NBYTES, 1)
    values = data.values("prompt")
    with _gpu.connect(setup, "memory", 5 * _NBYTES // 4) as connector:
        data.check_round_trip(connector, values)
        contenders = {"memory": lambda: _gpu.load(connector, values), "prefill": _prefill()}
        yield Case(f"restore {_TOKENS} tokens", 0, contenders)
    yield from _layers(setup, 64)
    for heads, pool in ((8, "1GiB"), (8, "256MiB"), (1, "1GiB")):
        yield from _tmpfs(attrs.evolve(setup, config={**setup.config, "pool_size": pool}), heads)


def _layers(setup: Setup, blocks_a_key: int) -> Iterator[Case]:
    data = _gpu.Scattered(_gpu.page_bytes(_KV_HEADS), _NBYTES, blocks_a_key)
    values = data.values("prompt")
    with _gpu.connect(setup, "memory", 5 * _NBYTES // 4) as connector:
        data.check_round_trip(connector, values)

        def until(layer: int) -> float:
            times: list[float] = []
            began = time.perf_counter()
            connector.load(
                values, values, on_layer=lambda _: times.append(time.perf_counter())
            ).result()
            return times[layer] - began

        contenders = {"first layer": lambda: until(0), "last layer": lambda: until(-1)}
        yield Case(f"layer by layer, {blocks_a_key} blocks a key", 0, contenders)


def _tmpfs(setup: Setup, heads: int) -> Iterator[Case]:
    data = _gpu.Scattered(_gpu.page_bytes(heads), _NBYTES, 1)
    values = data.values("prompt")
    link = _gpu.Link(data)
    with _gpu.connect(setup, "file", 2 * _NBYTES) as connector:
        data.check_round_trip(connector, values)
        contenders = {
            "file": lambda: _gpu.load(connector, values),
            "contiguous copy": lambda: link.copy(False, True),
        }
        name = f"file on tmpfs load, {heads} KV heads, pool_size {setup.config['pool_size']}"
        yield Case(name, data.nbytes, contenders)


def _prefill() -> Callable[[], None]:
    """The layers of Llama 3 8B, with random weights. Plain torch, with no output head."""

    def weight(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda") / columns**0.5

    heads = [_HEADS, _KV_HEADS, _KV_HEADS]
    qkv, out = weight(sum(heads) * _gpu.HEAD_SIZE, _HIDDEN), weight(_HIDDEN, _HIDDEN)
    gate, up, down = weight(_INNER, _HIDDEN), weight(_INNER, _HIDDEN), weight(_HIDDEN, _INNER)
    prompt = torch.randn(1, _TOKENS, _HIDDEN, dtype=torch.bfloat16, device="cuda")

    angles = torch.outer(torch.arange(_TOKENS), 5e5 ** -(torch.arange(0, 1, 2 / _gpu.HEAD_SIZE)))
    cos, sin = (one.to("cuda", torch.bfloat16) for one in (angles.cos(), angles.sin()))
    cache = prompt.new_empty(_gpu.LAYERS, 2, _KV_HEADS, _TOKENS, _gpu.HEAD_SIZE)

    def rotate(heads: torch.Tensor) -> torch.Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def run() -> None:
        x = prompt
        for layer in cache:
            mixed = functional.linear(functional.rms_norm(x, [_HIDDEN]), qkv)
            q, k, v = mixed.view(1, _TOKENS, -1, _gpu.HEAD_SIZE).transpose(1, 2).split(heads, 1)
            q, k = rotate(q), rotate(k)
            layer[0], layer[1] = k[0], v[0]
            seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + functional.linear(seen.transpose(1, 2).flatten(2), out)
            normed = functional.rms_norm(x, [_HIDDEN])
            inner = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
            x = x + functional.linear(inner, down)
        torch.cuda.synchronize()

    return run
