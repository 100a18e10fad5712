"""Stands in for `cuda.bindings.driver` and four GPUs, with host memory, for `cuda-ipc`'s tests."""

import ctypes
import enum
import secrets
import threading
from types import SimpleNamespace

import numpy as np
import torch

from xferkit_plugins import cuda_ipc
from xferkit_plugins.cuda_ipc import gpu


class Result(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_INVALID_HANDLE = 400


OK = Result.CUDA_SUCCESS


class _Thread(threading.local):
    device = 0  # As in CUDA, whatever the thread that started it had.
    context = None


class Driver:
    CUpointer_attribute = SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)

    class CUipcMemHandle:
        def __init__(self, address=0):
            self.words = (ctypes.c_uint64 * 8)(address)

        def getPtr(self):
            return ctypes.addressof(self.words)

    def __init__(self, monkeypatch):
        self.contexts, self.mapped, self.freed_while_mapped = set(), [], []
        self.allocated, self._kept = {}, []
        self._thread = thread = _Thread()
        for name, stand_in in {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "device_count": lambda: 4,
            "current_device": lambda: thread.device,
            "set_device": lambda index: setattr(thread, "device", index),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(gpu, "driver", lambda: self)
        monkeypatch.setattr(gpu, "_context", gpu._context.__wrapped__)
        monkeypatch.setattr(torch, "as_tensor", _on_host)
        # No two objects are in one process, so each writer has to map its target.
        monkeypatch.setattr(cuda_ipc, "_process", secrets.token_hex)

    def cuDeviceGet(self, index):
        return OK, index

    def cuDevicePrimaryCtxRetain(self, device):
        self.contexts.add(device)
        return OK, device

    def cuCtxPushCurrent(self, context):
        self._thread.context = context
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, None

    def cuMemAlloc(self, nbytes):
        self._kept.append(memory := np.zeros(nbytes, np.uint8))
        self.allocated[memory.ctypes.data] = (self._thread.context, nbytes)
        return OK, memory.ctypes.data

    def cuMemFree(self, address):
        self.freed_while_mapped += [address] * (address in self.mapped)
        del self.allocated[address]
        return (OK,)

    def cuPointerGetAttribute(self, _, address):
        return OK, self.allocated[address][0]

    def cuMemGetAddressRange(self, address):
        return OK, address, self.allocated[address][1]

    def cuIpcGetMemHandle(self, address):
        return OK, self.CUipcMemHandle(address)

    def cuIpcOpenMemHandle(self, handle, _):
        if (address := handle.words[0]) not in self.allocated:
            return Result.CUDA_ERROR_INVALID_HANDLE, None
        self.mapped.append(address)
        return OK, address

    def cuIpcCloseMemHandle(self, address):
        self.mapped.remove(address)
        return (OK,)


def _on_host(owner, device):
    owner.__array_interface__ = owner.__cuda_array_interface__
    return torch.from_numpy(np.asarray(owner))
