"""All that this package asks of a GPU, through the CUDA driver's C interface.

torch has no strided DMA and cannot pin to the byte. And a call through torch or Triton gives up the
GIL, which beside a busy thread costs far more than the call does.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from xferkit import TransferError, Unavailable

_NOT_READY = 600
_ALREADY_PINNED = 712
_PORTABLE_AND_MAPPED = 3
_BLOCKING_EVENT, _UNTIMED_EVENT = 1, 2
_UNIFIED_MEMORY = 4
_MAX_PITCH = 1 << 30
_MAX_ARGUMENTS = 16
_INLINE_BYTES = 64 << 10
# CUmemcpyAttributes: read the sources in stream order, and leave the multiprocessors alone.
_BATCH_ATTRIBUTES, _FROM_THE_FIRST = (c_uint * 6)(1, 0, 0, 0, 0, 1), (c_size_t * 1)(0)
WARPS = 4

_P, _A = c_void_p, c_uint64
_SIGNATURES = {
    "cuCtxPopCurrent_v2": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxSynchronize": (),
    "cuDeviceGet": (_P, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuEventCreate": (_P, c_uint),
    "cuEventDestroy_v2": (_P,),
    "cuEventQuery": (_P,),
    "cuEventRecord": (_P, _P),
    "cuEventSynchronize": (_P,),
    "cuGetErrorName": (c_int, _P),
    "cuGraphAddKernelNode_v2": (_P, _P, _P, c_size_t, _P),
    "cuGraphCreate": (_P, c_uint),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuGraphExecKernelNodeSetParams_v2": (_P, _P, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, c_uint64),
    "cuGraphLaunch": (_P, _P),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
    "cuMemHostGetDevicePointer_v2": (_P, _P, c_uint),
    "cuMemHostRegister_v2": (_P, c_size_t, c_uint),
    "cuMemHostUnregister": (_P,),
    "cuMemcpy2DAsync_v2": (_P, _P),
    "cuMemcpyAsync": (_A, _A, c_size_t, _P),
    "cuMemcpyBatchAsync": (_P, _P, _P, c_size_t, _P, _P, c_size_t, _P, _P),
    "cuMemcpyHtoDAsync_v2": (_A, ctypes.c_char_p, c_size_t, _P),
    "cuModuleGetFunction": (_P, _P, ctypes.c_char_p),
    "cuModuleLoadData": (_P, ctypes.c_char_p),
    "cuStreamCreateWithPriority": (_P, c_uint, c_int),
    "cuStreamSynchronize": (_P,),
    "cuStreamWaitEvent": (_P, _P, c_uint),
}
_OTHER_RESULTS = {"cuEventQuery": _NOT_READY, "cuMemHostRegister_v2": _ALREADY_PINNED}

# Enqueues a kernel: `(stream, programs on two axes, *arguments)`.
Kernel = Callable[..., None]


def check() -> None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise Unavailable(
            "torch finds no CUDA device", "Install a CUDA build of torch, and check nvidia-smi."
        )
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed", "Run `pip install triton`.")


@functools.cache
def _driver(loader: type[ctypes.CDLL]) -> Any:
    library = loader("libcuda.so.1")

    def raise_errors(result: int, function: Any, _: object) -> int:
        if result and result != _OTHER_RESULTS.get(function.__name__):
            name = ctypes.c_char_p()
            library.cuGetErrorName(result, byref(name))
            raise TransferError(
                f"{function.__name__} gave {(name.value or b'').decode() or result}"
            )
        return result

    for name, arguments in _SIGNATURES.items():
        if function := getattr(library, name, None):  # Drivers before CUDA 12.8 lack the batch.
            function.argtypes, function.errcheck = arguments, raise_errors
    return library


def find_kernel(name: str) -> Any:
    """A kernel of `kernels`, or "module.kernel" for one of another module of this package."""
    module, _, kernel = name.rpartition(".")
    return getattr(importlib.import_module(f"xferkit_plugins.uva.{module or 'kernels'}"), kernel)


def compile_kernel(name: str, constants: dict[str, int], capability: int) -> Any:
    """A kernel with a constant `WARPS` gets that many warps."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = find_kernel(name)
    signature = {one: "constexpr" if one in constants else "i64" for one in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    options = {"num_warps": constants.get("WARPS", WARPS)}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


class Gpu:
    """One device. Streams, events and kernels are used inside `with gpu:`, on any thread."""

    device_type = "cuda"

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.device = torch.device("cuda", index)
        # Calls that only enqueue keep the GIL. Calls that may wait give it up.
        self._quick, self._slow = _driver(ctypes.PyDLL), _driver(ctypes.CDLL)
        self._context, handle = c_void_p(), c_int()
        self._slow.cuDeviceGet(byref(handle), index)
        self._slow.cuDevicePrimaryCtxRetain(byref(self._context), handle)
        self.batches_copies = hasattr(self._quick, "cuMemcpyBatchAsync")
        self._popped = byref(c_void_p())
        self._lock = threading.Lock()  # Guards the two below.
        self._functions: dict[object, tuple[c_void_p, tuple[int, ...]]] = {}
        self._streams: dict[object, int] = {}
        self._self_test()

    def __enter__(self) -> None:
        self._quick.cuCtxPushCurrent_v2(self._context)

    def __exit__(self, *_: object) -> None:
        self._quick.cuCtxPopCurrent_v2(self._popped)

    def current_stream(self) -> int:
        # `torch.cuda.current_stream` takes longer than a whole launch.
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def own_stream(self, name: object) -> int:
        """A stream that waits for no other and goes first. It lasts as long as the process, since
        torch's allocator remembers it."""
        with self._lock:
            if name not in self._streams:
                stream = c_void_p()
                self._slow.cuStreamCreateWithPriority(byref(stream), 1, -100)
                self._streams[name] = stream.value or 0
            return self._streams[name]

    def fence(self, stream: int | None = None) -> "GpuFence":
        """Marks a stream, by default the current one."""
        with self:
            event = self.event()
            event.mark(self.current_stream() if stream is None else stream)
        return GpuFence(self, event)

    def event(self, *, sleeps: bool = False) -> "Event":
        """Waiting for one that `sleeps` takes no CPU time, but wakes later."""
        return Event(self._quick, self._slow, sleeps)

    def drain(self, stream: int) -> None:
        self._slow.cuStreamSynchronize(stream)

    def empty(self, nbytes: int, stream: int) -> torch.Tensor:
        # Memory freed on another stream may still be in use there.
        with self, torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device)):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, address: int, nbytes: int) -> bool:
        """False if someone else has pinned it, and so will unpin it."""
        try:
            with self:
                return not self._slow.cuMemHostRegister_v2(address, nbytes, _PORTABLE_AND_MAPPED)
        except TransferError as error:
            raise Unavailable(
                f"cannot pin {nbytes} bytes ({nbytes / 2**30:.2f} GiB) of host memory: {error}",
                "Lower pool_size or memory.capacity, or raise the limit on locked memory "
                "(ulimit -l; in Docker, --ulimit memlock=-1). Shared memory must be on tmpfs.",
            ) from None

    def unpin(self, address: int) -> None:
        with contextlib.suppress(TransferError), self:
            self._slow.cuMemHostUnregister(address)

    def mapped(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Zeroed, pinned host memory as a CPU and a GPU tensor. It lasts as long as either."""
        memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        # A fork would otherwise move this process to copies of the pages that the GPU sees.
        memory.madvise(mmap.MADV_DONTFORK)
        array = np.frombuffer(memory, dtype=np.uint8)
        address, seen_at = array.ctypes.data, c_uint64()
        self.pin(address, len(array))
        weakref.finalize(array, self._unmap, address, memory).atexit = False
        with self:
            self._slow.cuMemHostGetDevicePointer_v2(byref(seen_at), address, 0)
        interface = {"shape": array.shape, "typestr": "|u1", "data": (seen_at.value, False)}
        owner = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}, array=array)
        with self:
            on_gpu = torch.as_tensor(owner, device=self.device)
        return torch.from_numpy(array)[:nbytes], on_gpu[:nbytes]

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        self._quick.cuMemcpyAsync(target, source, nbytes, stream)

    def copy_many(self, stream: int, targets: Any, sources: Any, sizes: Any) -> None:
        """Takes arrays of int64. For copies of 180 KB, one call for all is twice as fast as one
        each, and takes a tenth of the host's time."""
        if not self.batches_copies:
            for row in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
                self.copy(stream, *row)
            return
        lists = targets.tobytes(), sources.tobytes(), sizes.tobytes(), len(sizes)
        attributes = _BATCH_ATTRIBUTES, _FROM_THE_FIRST, 1
        self._quick.cuMemcpyBatchAsync(*lists, *attributes, byref(c_size_t()), stream)

    def upload(self, stream: int, target: int, data: bytes) -> None:
        """The driver takes its own copy. In small parts, that travels in the stream's commands,
        so it waits neither for the stream nor for other streams' DMA."""
        for at in range(0, len(data), _INLINE_BYTES):
            part = data[at : at + _INLINE_BYTES]
            self._quick.cuMemcpyHtoDAsync_v2(target + at, part, len(part), stream)

    def copy_rows(
        self, stream: int, target: tuple[int, int], source: tuple[int, int], nbytes: int, rows: int
    ) -> None:
        """One DMA for evenly spaced rows. Each end is `(address, pitch)`."""
        if max(target[1], source[1]) > _MAX_PITCH:
            for row in range(rows):
                self.copy(stream, target[0] + row * target[1], source[0] + row * source[1], nbytes)
            return
        ends = [(0, 0, _UNIFIED_MEMORY, 0, at, 0, pitch) for at, pitch in (source, target)]
        self._quick.cuMemcpy2DAsync_v2((c_uint64 * 16)(*ends[0], *ends[1], nbytes, rows), stream)

    def kernel(self, name: str, **constants: int) -> Kernel:
        """A launcher for the caller's streams, which can be full. For one thread at a time."""
        function, needs = self._function(name, constants)
        values, pointers = _arguments()

        def launch(stream: int, x: int, y: int, *arguments: int) -> None:
            values[: len(arguments)] = arguments
            self._slow.cuLaunchKernel(function, x, y, 1, *needs, stream, pointers, None)

        return launch

    def side_kernel(self, name: str, streams: Sequence[int], **constants: int) -> Kernel:
        """A launcher for streams of our own. For one thread at a time.

        Each launch is a graph of one node. Once plain launches have alternated between streams a
        few times, the driver spends 0.2 microseconds more on every kernel of the process, for good.
        That slows each step of a model by up to 9%.
        """
        function, needs = self._function(name, constants)
        values, pointers = _arguments()
        node = _KernelNode(function, 1, 1, 1, *needs, ctypes.addressof(pointers))
        with self:
            graphs = {stream: _Graph(self._quick, node) for stream in streams}

        def launch(stream: int, x: int, y: int, *arguments: int) -> None:
            values[: len(arguments)] = arguments
            node.x, node.y, node.arguments = x, y, ctypes.addressof(pointers)
            graphs[stream].launch(node, stream)

        return launch

    def _function(self, name: str, constants: dict[str, int]) -> tuple[c_void_p, tuple[int, ...]]:
        """The compiled kernel, and its threads on three axes and bytes of shared memory."""
        key = (name, *constants.items())
        with self._lock, self._compiling():
            if key not in self._functions:
                major, minor = torch.cuda.get_device_capability(self.device)
                compiled = compile_kernel(name, constants, 10 * major + minor)
                module, function = c_void_p(), c_void_p()
                self._slow.cuModuleLoadData(byref(module), compiled.asm["cubin"])
                self._slow.cuModuleGetFunction(byref(function), module, compiled.name.encode())
                needs = (32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared)
                self._functions[key] = function, needs
        return self._functions[key]

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            with self:
                yield
        except Exception as error:
            raise Unavailable(
                f"cannot build a Triton kernel for {self.device}: {error!r:.2000}",
                "Install the Triton that this torch asks for, and unset TRITON_INTERPRET.",
            ) from error

    def _unmap(self, address: int, _: mmap.mmap) -> None:
        with contextlib.suppress(TransferError), self:
            self._slow.cuCtxSynchronize()  # A queued kernel may still read it.
        self.unpin(address)

    def _self_test(self) -> None:
        """Some platforms map host memory, but show the GPU a stale copy of it."""
        # Kept, because freeing it would wait for all the work on the device.
        self._probe = host, seen = self.mapped(2)
        with self:
            stream = self.own_stream("self-test")
            with torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device)):
                for value in (0x5A, 0xC3):
                    host[0] = value
                    torch.bitwise_not(seen[:1], out=seen[1:])
                    self.drain(stream)
                    if host[1] != value ^ 0xFF:
                        raise Unavailable(
                            f"{self.device} and the CPU see different bytes in pinned memory",
                            "UVA is not coherent here, as under confidential computing. "
                            "Use a GPU without that mode.",
                        )


class Event:
    """A point in a stream, which can be moved on again and again."""

    def __init__(self, quick: Any, slow: Any, sleeps: bool) -> None:
        self._quick, self._slow = quick, slow
        self._handle = c_void_p()
        flags = _UNTIMED_EVENT | (_BLOCKING_EVENT if sleeps else 0)
        quick.cuEventCreate(byref(self._handle), flags)
        weakref.finalize(self, _destroy, quick.cuEventDestroy_v2, self._handle).atexit = False

    def record(self, stream: int) -> None:
        """For a stream whose queue may well be full."""
        self._slow.cuEventRecord(self._handle, stream)

    def mark(self, stream: int) -> None:
        """As `record`, but it keeps the GIL."""
        self._quick.cuEventRecord(self._handle, stream)

    def hold(self, stream: int) -> None:
        """Makes a stream wait for the point that it marks now."""
        self._quick.cuStreamWaitEvent(stream, self._handle, 0)

    def query(self) -> bool:
        return not self._quick.cuEventQuery(self._handle)

    def wait(self) -> None:
        self._slow.cuEventSynchronize(self._handle)


class GpuFence:
    """An event that any thread may poll. A new thread's device is GPU 0, and polling one of
    torch's events from there can make a context on that GPU."""

    def __init__(self, gpu: Gpu, event: Event) -> None:
        self._gpu, self._event = gpu, event

    def query(self) -> bool:
        with self._gpu:
            return self._event.query()

    def hold_stream(self) -> None:
        with self._gpu:
            self._event.hold(self._gpu.current_stream())


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2"""

    _fields_ = (
        ("function", c_void_p),
        *((name, c_uint) for name in ("x", "y", "z", "threads_x", "threads_y", "threads_z")),
        ("shared_bytes", c_uint),
        *((name, c_void_p) for name in ("arguments", "extra", "kernel", "context")),
    )


class _Graph:
    def __init__(self, driver: Any, node: _KernelNode) -> None:
        self._driver = driver
        graph, self._node, self._runnable = c_void_p(), c_void_p(), c_void_p()
        driver.cuGraphCreate(byref(graph), 0)
        weakref.finalize(self, _destroy, driver.cuGraphDestroy, graph).atexit = False
        driver.cuGraphAddKernelNode_v2(byref(self._node), graph, None, 0, byref(node))
        driver.cuGraphInstantiateWithFlags(byref(self._runnable), graph, 0)
        weakref.finalize(self, _destroy, driver.cuGraphExecDestroy, self._runnable).atexit = False

    def launch(self, node: _KernelNode, stream: int) -> None:
        """Launches that are queued already keep the arguments that they had."""
        self._driver.cuGraphExecKernelNodeSetParams_v2(self._runnable, self._node, byref(node))
        self._driver.cuGraphLaunch(self._runnable, stream)


def _arguments() -> tuple[Any, Any]:
    """Room for a kernel's arguments, and a pointer to each. Triton adds pointers to scratch memory,
    which these kernels do not use. They stay null."""
    values = (c_uint64 * _MAX_ARGUMENTS)()
    first = ctypes.addressof(values)
    return values, (c_void_p * _MAX_ARGUMENTS)(*range(first, first + ctypes.sizeof(values), 8))


def _destroy(destroy: Callable[[c_void_p], None], handle: c_void_p) -> None:
    with contextlib.suppress(TransferError):
        destroy(handle)


_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()  # Guards changes to `_gpus`.


def gpu(index: int | None = None) -> Gpu:
    """The device with this index, or the current one. UVA is tested on it the first time."""
    if index not in _gpus:
        if not _gpus:
            check()
        index = torch.cuda.current_device() if index is None else index
        with _opening:
            if index not in _gpus:
                _gpus[index] = Gpu(index)
    assert index is not None
    return _gpus[index]
