"""Keeps a CUDA stream busy, to see what waits for it."""

from collections.abc import Callable

import torch

from xferkit_conformance.failures import Failure, Skip

_CYCLES_A_SECOND = 2_000_000_000


def need_cuda(device_type: str = "cuda") -> None:
    if device_type != "cuda":
        raise Skip(f"needs staging for cuda, not for {device_type}")
    if not torch.cuda.is_available():
        raise Skip("needs a CUDA device")


def stall(seconds: float) -> torch.cuda.Event:
    """Queues a slow kernel on the current stream, and gives the event of its end."""
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
    end = torch.cuda.Event()
    end.record()
    return end


def expect_no_wait(action: Callable[[torch.cuda.Event], object], seen: str) -> None:
    """`action(end)` returns while the stream is still busy. A slow host gets longer stalls."""
    for seconds in (0.2, 1, 4):
        end = stall(seconds)
        action(end)
        waited = end.query()
        end.synchronize()
        if not waited:
            return
    raise Failure(seen)
