"""Keeps Ctrl-C out of code that must not stop halfway.

Python runs a signal's handler on the main thread between any two instructions. If the handler
raises there, a lock may stay held or a slot may be lost. So while the main thread changes
xferkit's state, signals are only noted, and their handlers run as it leaves.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it, at many times the cost.
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_SIGNALS = [
    int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "ALRM", "HUP", "USR1", "USR2")
]
_sigaction = ctypes.PyDLL(None).sigaction
# Setting a handler in Python also resets what a C library may have told the kernel about that
# signal. So the kernel's own record is kept, unread, and put back.
_kernel_records = {number: ctypes.create_string_buffer(512) for number in _SIGNALS}

# Only the main thread uses these.
_handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
_noted: list[tuple[int, FrameType | None]] = []
_holding = False


def uninterrupted(function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
    """Calls a function that never waits for long. A signal takes effect when it has returned."""
    global _holding
    if _holding or threading.current_thread() is not threading.main_thread():
        return function(*arguments, **keywords)
    try:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)) and handler is not _note:
                _handlers[number] = handler
                _set_handler(number, _note)
        _holding = True
        return function(*arguments, **keywords)
    finally:
        _holding = False
        try:
            _restore_handlers()
        finally:
            while _noted:
                number, frame = _noted.pop(0)
                _handlers[number](number, frame)


def _note(number: int, frame: FrameType | None) -> None:
    if _holding:
        _noted.append((number, frame))
    else:  # It came while the handlers were being changed.
        _handlers[number](number, frame)


def _restore_handlers() -> None:
    for number, handler in _handlers.items():
        if _signal.getsignal(number) is _note:
            _set_handler(number, handler)


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    _sigaction(number, None, _kernel_records[number])
    with contextlib.suppress(ValueError):  # A subinterpreter handles no signals.
        _signal.signal(number, handler)
    _sigaction(number, _kernel_records[number], None)


def _stop_holding() -> None:
    """Another thread may have forked while the main thread held signals back."""
    global _holding
    _holding = False
    _noted.clear()


os.register_at_fork(after_in_child=_stop_holding)
