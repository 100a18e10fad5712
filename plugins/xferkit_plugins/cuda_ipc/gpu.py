"""Calls of the CUDA driver. Each names its GPU, so none depends on the thread that makes it."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from xferkit import Region, TransferError, Unavailable

NON_BLOCKING = 1
_LAZY_ENABLE_PEER_ACCESS = 1
_HANDLE_BYTES = 64


class _MemoryOwner:
    """What a tensor over memory that torch did not allocate keeps alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface


def driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unavailable("it needs cuda-bindings", "Run `pip install cuda-bindings`.") from None
    return driver


def call(index: int, function: str, *arguments: object) -> Any:
    """Gives the last of the function's results."""
    _call("cuCtxPushCurrent", _context(index))
    try:
        return _call(function, *arguments)
    finally:
        _call("cuCtxPopCurrent")


def release(index: int, function: str, resource: object) -> None:
    with contextlib.suppress(TransferError):
        call(index, function, resource)


def get_handle(index: int, address: int) -> bytes:
    handle = call(index, "cuIpcGetMemHandle", address)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def open_handle(index: int, data: bytes) -> int:
    handle = driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
    return int(call(index, "cuIpcOpenMemHandle", handle, _LAZY_ENABLE_PEER_ACCESS))


def wrap(index: int, address: int, nbytes: int, on_unused: Callable[[], None]) -> Region:
    """`on_unused` is called when the region, and every slot and tensor of it, is gone."""
    owner, pid = _MemoryOwner(address, nbytes), os.getpid()

    def finalize() -> None:
        if os.getpid() == pid:  # A forked child must leave its parent's memory alone.
            on_unused()

    weakref.finalize(owner, finalize).atexit = False
    ordinal = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    home = call(index, "cuPointerGetAttribute", ordinal, address)
    # If it were asked for any other device than the memory's own, torch would make a copy.
    return Region(torch.as_tensor(owner, device=torch.device("cuda", home)))


@functools.cache
def _context(index: int) -> Any:
    torch.cuda.init()
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


def _call(function: str, *arguments: object) -> Any:
    results = getattr(driver(), function)(*arguments)
    if int(results[0]):
        raise TransferError(f"{function} gave {results[0].name}")
    return results[-1]
