"""The host time of `StagedWriteTensor`, against vLLM's class if vLLM can be imported."""

import contextlib
import functools
import importlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from xferkit.errors import TransferError
from xferkit.registry import Registry
from xferkit.tools.bench.harness import BenchSetup, Case

_SHAPE = (256, 8192)
_LOADS = [(8, 1), (256, 1), (256, 16), (16, 4096)]
_STEPS = 30


class _Indexing:
    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.gpu = torch.zeros(shape, dtype=dtype, device=device)

    def stage_write(self, index: int, start: int, x: list[int]) -> None:
        self.gpu[index, start : start + len(x)] = torch.tensor(x, dtype=self.gpu.dtype)

    def apply_write(self) -> None:
        pass


def cases(setup: BenchSetup) -> Iterator[Case]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    classes = {"xferkit": Registry({}).module("uva").StagedWriteTensor}
    if device.type == "cuda":
        with contextlib.suppress(ImportError):
            theirs = importlib.import_module("vllm.v1.worker.gpu.buffer_utils").StagedWriteTensor
            classes[f"vLLM {importlib.import_module('vllm').__version__}"] = theirs
    if len(classes) == 1:
        classes["plain indexing"] = _Indexing
    for count, length in _LOADS:
        values = torch.randint(128_000, (count, length), dtype=torch.int32)
        contenders = {
            name: functools.partial(_step, make(_SHAPE, torch.int32, device), values)
            for name, make in classes.items()
        }
        yield Case(f"{count} staged writes of {length}", 0, contenders)


def _step(tensor: Any, values: torch.Tensor) -> float:
    """The median time to stage Python lists and apply them, with the GPU idle at each start."""
    rows, seconds = values.tolist(), []
    tensor.gpu.zero_()
    for _ in range(_STEPS):
        if tensor.gpu.is_cuda:
            torch.cuda.synchronize()
        began = time.perf_counter()
        for index, row in enumerate(rows):
            tensor.stage_write(index, 3, row)
        tensor.apply_write()
        seconds.append(time.perf_counter() - began)
    if not torch.equal(tensor.gpu[: len(rows), 3 : 3 + len(rows[0])].cpu(), values):
        raise TransferError("the benchmark's writes did not arrive")
    return statistics.median(seconds)
