"""Pushes from GPU to GPU between processes on one host, never through host memory."""

import contextlib
import ctypes
import functools
import json
import os
import socket
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import attrs
import torch

import xferkit
from xferkit import Extent, Region, TransferError, Unavailable, option

CONTRACT = 1

_OWN_PROCESS = os.urandom(16).hex()
_MAX_DESCRIPTOR_BYTES = 4096
_DEVICE_OF_POINTER = 9

# CUDA refuses to open a handle in the process that made it, so those are looked up here.
_exported: weakref.WeakValueDictionary[bytes, Region] = weakref.WeakValueDictionary()


@attrs.frozen(kw_only=True)
class Options:
    device: int | None = option(None, help="The GPU that holds the pool. The current one if unset.")


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _Owner:
    """What a tensor over foreign GPU memory keeps alive."""

    def __init__(self, interface: dict[str, object]) -> None:
        self.__cuda_array_interface__ = interface


def check() -> None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise Unavailable(
            "torch finds no CUDA device",
            'Install a CUDA build of torch and check nvidia-smi, or use the transport "shm".',
        )


class CudaIpcTransport:
    """The region is an allocation of the driver's own. torch's allocator would share a block with
    other tensors, and would hand it out again while a peer can still write to it."""

    def __init__(self, options: Options) -> None:
        self._index = torch.cuda.current_device() if options.device is None else options.device
        if not 0 <= self._index < torch.cuda.device_count():
            raise xferkit.ConfigError(
                f"cuda-ipc.device is {self._index}, but this process sees GPUs 0 to "
                f"{torch.cuda.device_count() - 1}."
            )
        self._region: Region | None = None
        self._target: Region | None = None
        self._stream = c_void_p()

    def allocate(self, nbytes: int) -> Region:
        address = c_uint64()
        try:
            with _current(self._index) as driver:
                driver.cuMemAlloc_v2(byref(address), nbytes)
        except TransferError as error:
            raise Unavailable(
                f"cannot allocate {nbytes} bytes on cuda:{self._index}: {error}",
                "Lower pool_size, or leave more of the GPU's memory free.",
            ) from None
        self._region = _wrap(self._index, address.value, nbytes, "cuMemFree_v2")
        return self._region

    def listen(self, host: str, advertised: str) -> bytes:
        assert self._region is not None
        handle = _Handle()
        with _current(self._index) as driver:
            driver.cuIpcGetMemHandle(byref(handle), self._region.address)
        _exported[bytes(handle)] = self._region
        where = {"host": socket.gethostname(), "boot": _boot_id(), "process": _process()}
        return json.dumps(
            {**where, "handle": bytes(handle).hex(), "size": self._region.nbytes}
        ).encode()

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        try:
            peer = json.loads(descriptor[:_MAX_DESCRIPTOR_BYTES])
            handle, nbytes = bytes.fromhex(peer["handle"]), peer["size"]
            name, boot, process = peer["host"], peer["boot"], peer["process"]
            if len(handle) != ctypes.sizeof(_Handle) or type(nbytes) is not int or nbytes < 1:
                raise ValueError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise TransferError(
                f'the peer at {host} sent no cuda-ipc handle. Set its transport to "cuda-ipc".'
            ) from None
        if boot != _boot_id():
            raise TransferError(
                f"the peer at {host} runs on another host, {name!r:.80}, and cuda-ipc works within "
                'one. Use the transport "mooncake" or "tcp".'
            )
        if process != _process():
            self._target = self._open(handle, nbytes)
        elif (region := _exported.get(handle)) is not None:
            self._target = region
        else:
            raise TransferError(f"the peer at {host} has closed. Push to one that is running.")

    def target_region(self) -> Region:
        assert self._target is not None
        return self._target

    def write(self, extents: Sequence[Extent]) -> list[Exception | None]:
        target = self.target_region()
        results: list[Exception | None] = []
        runs: list[list[int]] = []
        for extent in extents:
            start, source, nbytes = extent.offset, extent.source.address, extent.source.nbytes
            if not 0 <= start <= target.nbytes - nbytes:
                why = f"{nbytes} bytes at {start} lie outside the peer's {target.nbytes} bytes"
                results.append(TransferError(why))
                continue
            results.append(None)
            if runs and (last := runs[-1])[0] + last[2] == start and last[1] + last[2] == source:
                last[2] += nbytes
            else:
                runs.append([start, source, nbytes])
        with _current(self._index) as driver:
            if not self._stream:
                driver.cuStreamCreateWithPriority(byref(self._stream), 1, -100)
            for start, source, nbytes in runs:
                driver.cuMemcpyAsync(target.address + start, source, nbytes, self._stream)
            driver.cuStreamSynchronize(self._stream)
        return results

    def close(self) -> None:
        """Memory is freed or unmapped when its last slot is gone."""
        if self._region is not None:
            for handle in [key for key, region in _exported.items() if region is self._region]:
                del _exported[handle]
        self._region = self._target = None
        if self._stream:
            with contextlib.suppress(TransferError), _current(self._index) as driver:
                driver.cuStreamDestroy_v2(self._stream)
            self._stream = c_void_p()

    def _open(self, handle: bytes, nbytes: int) -> Region:
        address, size = c_uint64(), c_size_t()
        try:
            with _current(self._index) as driver:
                driver.cuIpcOpenMemHandle_v2(byref(address), _Handle.from_buffer_copy(handle), 1)
                driver.cuMemGetAddressRange_v2(None, byref(size), address)
        except TransferError as error:
            raise TransferError(
                f"cannot map the peer's GPU memory: {error}. Check that the peer is running, that "
                "its GPU is visible here and can be reached from this one (nvidia-smi topo -p2p "
                'w), and that containers share --ipc and --pid. Or use the transport "shm".'
            ) from None
        return _wrap(self._index, address.value, min(nbytes, size.value), "cuIpcCloseMemHandle")


def _wrap(index: int, address: int, nbytes: int, release: str) -> Region:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    owner, home = _Owner(interface), c_int()
    weakref.finalize(owner, _release, index, address, release).atexit = False
    with _current(index) as driver:
        driver.cuPointerGetAttribute(byref(home), _DEVICE_OF_POINTER, address)
    # Asked for any other device, torch would make a copy.
    return Region(torch.as_tensor(owner, device=torch.device("cuda", home.value)))


def _release(index: int, address: int, function: str) -> None:
    with contextlib.suppress(TransferError), _current(index) as driver:
        getattr(driver, function)(address)


@contextlib.contextmanager
def _current(index: int) -> Iterator[Any]:
    driver = _driver()
    driver.cuCtxPushCurrent_v2(_context(index))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def _context(index: int) -> c_void_p:
    torch.cuda.init()
    device, context = c_int(), c_void_p()
    _driver().cuDeviceGet(byref(device), index)
    _driver().cuDevicePrimaryCtxRetain(byref(context), device)
    return context


@functools.cache
def _driver() -> Any:
    library = ctypes.CDLL("libcuda.so.1")

    def raise_errors(result: int, function: Any, _: object) -> int:
        if result:
            name = ctypes.c_char_p()
            library.cuGetErrorName(result, byref(name))
            raise TransferError(
                f"{function.__name__} gave {(name.value or b'').decode() or result}"
            )
        return result

    for name, arguments in {
        "cuCtxPopCurrent_v2": (c_void_p,),
        "cuCtxPushCurrent_v2": (c_void_p,),
        "cuDeviceGet": (c_void_p, c_int),
        "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
        "cuIpcCloseMemHandle": (c_uint64,),
        "cuIpcGetMemHandle": (c_void_p, c_uint64),
        "cuIpcOpenMemHandle_v2": (c_void_p, _Handle, c_uint),
        "cuMemAlloc_v2": (c_void_p, c_size_t),
        "cuMemFree_v2": (c_uint64,),
        "cuMemGetAddressRange_v2": (c_void_p, c_void_p, c_uint64),
        "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
        "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
        "cuStreamCreateWithPriority": (c_void_p, c_uint, c_int),
        "cuStreamDestroy_v2": (c_void_p,),
        "cuStreamSynchronize": (c_void_p,),
    }.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = arguments, raise_errors
    return library


def _process() -> str:
    return f"{_OWN_PROCESS}-{os.getpid()}"


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@xferkit.hookimpl
def xferkit_write(options: Options) -> CudaIpcTransport:
    return CudaIpcTransport(options)
