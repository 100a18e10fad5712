"""Helpers that many tests share."""

import math
import time

import torch

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]
POISON = 0xA5


def pattern(shape, dtype=torch.float16, seed=0, device="cpu"):
    """Random bytes as a tensor, the same for the same arguments in every process."""
    nbytes = math.prod(shape) * dtype.itemsize
    top = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(top, (nbytes + 16,), dtype=torch.uint8, generator=generator)
    return data[:nbytes].view(dtype).reshape(shape).to(device)


def poisoned(shape, dtype=torch.float16, device="cpu"):
    nbytes = math.prod(shape) * dtype.itemsize
    data = torch.full((nbytes + 16,), POISON, dtype=torch.uint8, device=device)
    return data[:nbytes].view(dtype).reshape(shape)


def raw(tensor):
    """A tensor's bytes in row-major order. Comparing these also compares NaNs."""
    flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[:-1]
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes()


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and raw(a) == raw(b)


def eventually(condition, timeout=30):
    """Waits until `condition()` is true, and gives what it returned."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)
    return value
