"""Looks up the call stack for what vLLM does not tell a connector."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def model_runner() -> Any:
    """The object that owns the model, if it is among this call's callers."""
    owners = (frame.f_locals.get("self") for frame in _frames())
    return next((one for one in owners if hasattr(type(one), "get_model")), None)


def worker() -> Any:
    """vLLM's worker, which takes a trainer's weights, if it is among this call's callers."""
    owners = (frame.f_locals.get("self") for frame in _frames())
    return next((one for one in owners if hasattr(type(one), "finish_weight_update")), None)


def scheduler() -> Any:
    """vLLM's scheduler, if the engine that owns it is among this call's callers."""
    owners = (frame.f_locals.get("self") for frame in _frames())
    engines = (one for one in owners if hasattr(type(one), "step_with_batch_queue"))
    return getattr(next(engines, None), "scheduler", None)


def is_pausing() -> bool:
    """Whether vLLM is clearing its caches for a sleep or a pause, and not on an operator's word."""
    return any(frame.f_code.co_name == "_reset_caches" for frame in _frames())


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
