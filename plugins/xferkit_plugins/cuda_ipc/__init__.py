"""Pushes from GPU to GPU between processes on one host, never through host memory."""

import contextlib
import os
import socket
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import msgspec
import torch

import xferkit
from xferkit import Extent, Region, TransferError, Unavailable, option
from xferkit_plugins.cuda_ipc import gpu
from xferkit_plugins.cuda_ipc.claims import Claim, Export

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Sharing,))

_OWN_PROCESS = os.urandom(16).hex()

# CUDA refuses to open a handle in the process that made it, so those are looked up here.
_exported: weakref.WeakValueDictionary[str, Region] = weakref.WeakValueDictionary()


@attrs.frozen(kw_only=True)
class Options:
    device: int | Literal["current"] | None = option(
        "current",
        help='The GPU that holds the pool. "current" is the one that is current when the connector '
        "is made, so each rank uses its own.",
    )


class _Descriptor(msgspec.Struct):
    host: str
    boot: str
    process: str
    handle: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{128}\Z")]
    size: Annotated[int, msgspec.Meta(gt=0)]
    # Names the file on which writers claim the memory.
    export: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]


def check() -> None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise Unavailable(
            "torch finds no CUDA device",
            'Install a CUDA build of torch and check nvidia-smi, or use the transport "shm".',
        )
    gpu.driver()


class CudaIpcTransport:
    """The region is an allocation of the driver's own. torch's allocator would share a block with
    other tensors, and would hand it out again while a peer can still write to it."""

    def __init__(self, options: Options) -> None:
        device = options.device
        self._index = device if isinstance(device, int) else torch.cuda.current_device()
        if not 0 <= self._index < torch.cuda.device_count():
            raise xferkit.ConfigError(
                f"cuda-ipc.device is {self._index}, but this process sees GPUs 0 to "
                f"{torch.cuda.device_count() - 1}."
            )
        self._export = Export()
        self._handle = ""
        self._region: Region | None = None
        self._target: Region | None = None
        self._stream: Any = None

    def allocate(self, nbytes: int) -> Region:
        index, export = self._index, self._export
        try:
            address = int(gpu.call(index, "cuMemAlloc", nbytes))
        except TransferError as error:
            raise Unavailable(
                f"cannot allocate {nbytes} bytes on cuda:{index}: {error}",
                "Lower pool_size, or leave more of the GPU's memory free.",
            ) from None

        def free() -> None:
            export.when_unclaimed(lambda: gpu.release(index, "cuMemFree", address))

        self._region = gpu.wrap(index, address, nbytes, free)
        return self._region

    def listen(self, host: str, advertised: str) -> bytes:
        assert self._region is not None
        self._handle = gpu.get_handle(self._index, self._region.address).hex()
        _exported[self._handle] = self._region
        where = (socket.gethostname(), _boot_id(), _process())
        name = self._export.open()
        return msgspec.json.encode(_Descriptor(*where, self._handle, self._region.nbytes, name))

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        try:
            peer = msgspec.json.decode(descriptor, type=_Descriptor)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise TransferError(
                f'the peer at {host} sent no cuda-ipc handle. Set its transport to "cuda-ipc".'
            ) from None
        if peer.boot != _boot_id():
            raise TransferError(
                f"the peer at {host} runs on another host, {peer.host!r:.80}, and cuda-ipc works "
                'within one. Use the transport "mooncake" or "tcp".'
            )
        self._target = _exported.get(peer.handle) if peer.process == _process() else self._map(peer)
        if self._target is None:
            raise TransferError(f"the peer at {host} has closed. Push to one that is running.")

    def target_region(self) -> Region:
        assert self._target is not None
        return self._target

    def write(self, extents: Sequence[Extent]) -> list[Exception | None]:
        target, index = self.target_region(), self._index
        if self._stream is None:  # It waits for no other stream, and goes first.
            self._stream = gpu.call(index, "cuStreamCreateWithPriority", gpu.NON_BLOCKING, -100)
        results: list[Exception | None] = []
        runs: list[list[int]] = []  # Extents that follow each other at both ends go as one copy.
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
        for start, source, nbytes in runs:
            gpu.call(index, "cuMemcpyAsync", target.address + start, source, nbytes, self._stream)
        gpu.call(index, "cuStreamSynchronize", self._stream)
        return results

    def close(self) -> None:
        """Memory is unmapped when its last slot is gone, and freed once no writer maps it."""
        _exported.pop(self._handle, None)
        self._export.withdraw()
        stream, self._stream, self._region, self._target = self._stream, None, None, None
        self._handle = ""  # The driver may give the same handle to a later allocation.
        if stream is not None:
            gpu.release(self._index, "cuStreamDestroy", stream)

    def _map(self, peer: _Descriptor) -> Region:
        index = self._index
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(Claim(peer.export).close)
                address = gpu.open_handle(index, bytes.fromhex(peer.handle))
                stack.callback(gpu.release, index, "cuIpcCloseMemHandle", address)
                size = gpu.call(index, "cuMemGetAddressRange", address)
            except (TransferError, OSError) as error:
                raise TransferError(
                    f"cannot map the peer's GPU memory: {error}. Check that the peer is running, "
                    "that its GPU is visible here and can be reached from this one (nvidia-smi "
                    "topo -p2p w), and that containers share --ipc and --pid. Or use the transport "
                    '"shm".'
                ) from None
            return gpu.wrap(index, address, min(peer.size, size), stack.pop_all().close)


def _process() -> str:
    return f"{_OWN_PROCESS}-{os.getpid()}"


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@xferkit.hookimpl
def xferkit_write(options: Options) -> CudaIpcTransport:
    return CudaIpcTransport(options)
