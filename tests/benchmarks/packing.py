"""The packing kernels alone, checksums included, and the reference codec on one CPU core.

`python -m tests.benchmarks.packing MODEL TEXT_FILE` prints how far a real model's KV shrinks.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from xferkit.errors import TransferError
from xferkit.staging import packed
from xferkit.staging.sections import MAX_SECTIONS, SECTION_BYTES, TABLE_BYTES, Sections
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit_plugins.uva import cuda, packer, tables

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
_PIECE = MAX_SECTIONS * SECTION_BYTES
# A batch is 64 MiB. A turn has several, so that none is still in the GPU's cache.
_PIECES, _BATCHES = 16, 6
_ROWS = _PIECES * _BATCHES
# An 8B model's KV heads in half of its layers, and one head's bytes for 64 tokens.
_HEADS, _PAGE = 128, 32 << 10


def cases(setup: BenchSetup) -> Iterator[Case]:
    for name, dtype in _DTYPES.items():
        yield from _on_cpu(name, dtype)
        if torch.cuda.is_available():
            yield from _OnGpu(dtype).cases(name)


def _on_cpu(name: str, dtype: torch.dtype) -> Iterator[Case]:
    raw = _bytes_of(torch.randn(_PIECE // dtype.itemsize).to(dtype))
    sections, back = packed.pack(raw, dtype), memoryview(bytearray(_PIECE))
    table, data = Sections.of(sections), memoryview(b"".join(sections))

    def pack() -> None:
        packed.pack(raw, dtype)

    def unpack() -> None:
        packed.unpack(data, table, dtype, back)

    unpack()
    if back != raw:
        raise TransferError("the benchmark unpacked other bytes than it packed")
    yield Case(f"pack {name} on a CPU", _PIECE, {"xferkit": pack}, f"{_PIECE / len(data):.3f}x")
    yield Case(f"unpack {name} on a CPU", _PIECE, {"xferkit": unpack})


class _OnGpu:
    def __init__(self, dtype: torch.dtype) -> None:
        self._gpu, self._dtype = cuda.gpu(), dtype
        shape = (_HEADS, _ROWS, _PAGE // dtype.itemsize)
        self._source = torch.randn(shape, device="cuda").to(dtype).view(torch.uint8)
        self._target = torch.zeros_like(self._source)
        self._buffer = torch.empty((_ROWS + 1) * _PIECE, dtype=torch.uint8, device="cuda")
        self._host, self._seen = self._gpu.mapped(_ROWS * (TABLE_BYTES + 8))
        with self._gpu:
            stream = self._gpu.own_stream("benchmark")
            self._packer = packer.Packer(self._gpu, stream)
            for outward in (True, False):
                self._packer.compile(dtype, 1024, outward=outward)
        self._stream = torch.cuda.ExternalStream(stream)

    def cases(self, name: str) -> Iterator[Case]:
        steps = {
            "measure": functools.partial(self._launch, self._packer.measure, self._source),
            "pack": functools.partial(self._launch, self._packer.pack, self._source),
            "unpack": functools.partial(self._launch, self._packer.unpack, self._target),
        }
        for step in steps.values():
            step()
        if not torch.equal(self._source, self._target):
            raise TransferError("the benchmark unpacked other bytes than it packed")
        copy = functools.partial(self._timed, lambda: self._target.copy_(self._source))
        for way, step in steps.items():
            contenders = {"xferkit": step, "copy on the GPU": copy}
            yield Case(f"{way} {name} on the GPU", self._source.nbytes, contenders)

    def _launch(self, method: Callable[..., None], heads: torch.Tensor) -> float:
        layout, layout_index = tables.describe(list(heads)), _ROWS * packer.ROW_BYTES // 8
        ids_index = layout_index + len(layout.words) // 8
        sections = self._host[: _ROWS * TABLE_BYTES].view(_ROWS, -1).numpy()
        rows = [
            packer.row(_PIECE, 0, layout_index, ids_index + i, 1, one.tobytes())
            for i, one in enumerate(sections)
        ]
        ids = np.random.default_rng(0).permutation(_ROWS).tobytes()
        words = bytearray(b"".join(rows) + layout.words + ids)
        table = torch.frombuffer(words, dtype=torch.uint8).cuda()
        tables_at = self._seen.data_ptr()

        def launch() -> None:
            for first in range(0, _ROWS, _PIECES):
                batch = packer.Batch(
                    *(table.data_ptr(), first, _PIECES, 0, MAX_SECTIONS),
                    *(self._buffer.data_ptr() + first * _PIECE, _PIECE),
                    *(tables_at, tables_at + _ROWS * TABLE_BYTES),
                )
                method(self._dtype, layout.run, batch)

        return self._timed(launch)

    def _timed(self, work: Callable[[], object]) -> float:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        with self._gpu, torch.cuda.stream(self._stream):
            began.record()
            work()
            ended.record()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.flatten().view(torch.uint8).numpy().data


def print_ratios(model_name: str, text: str, tokens: int = 512) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    with torch.no_grad():
        layers = model.model(ids[:, :tokens], use_cache=True).past_key_values.layers
    # By layer, head and token, with a token's K before its V. A value holds 64 tokens.
    kv = torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in layers])
    for name, dtype in _DTYPES.items():
        values = [_bytes_of(value.to(dtype)) for value in kv.split(64, dim=2)]
        after = sum(len(section) for raw in values for section in packed.pack(raw, dtype))
        print(f"{name}: {sum(map(len, values)) / after:.3f}x")


if __name__ == "__main__":
    print_ratios(sys.argv[1], Path(sys.argv[2]).read_text())
