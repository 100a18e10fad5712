"""Looks up the call stack for what vLLM does not tell a connector."""

import inspect
import traceback
from typing import Any


def model_runner() -> Any:
    """The object that owns the model, if it is among this call's callers."""
    return _caller_with("get_model")


def worker() -> Any:
    """vLLM's worker, which takes a trainer's weights, if it is among this call's callers."""
    return _caller_with("finish_weight_update")


def engine_core() -> Any:
    """The object that owns vLLM's scheduler and runs its steps, if it is among the callers."""
    return _caller_with("step_with_batch_queue")


def is_pausing() -> bool:
    """Whether vLLM is clearing its caches for a sleep or a pause, and not on an operator's word."""
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_reset_caches" for frame, _ in stack)


def _caller_with(method: str) -> Any:
    stack = traceback.walk_stack(inspect.currentframe())
    owners = (frame.f_locals.get("self") for frame, _ in stack)
    return next((one for one in owners if hasattr(type(one), method)), None)
