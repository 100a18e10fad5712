"""Stands in for `uva.cuda.Gpu`: the real kernels under Triton's interpreter, on host memory."""

import contextlib
import ctypes
import threading
from unittest import mock

import numpy as np
import torch

_one_at_a_time = threading.Lock()  # The interpreter keeps its state in globals.


@contextlib.contextmanager
def _hastened():
    """The interpreter would spend most of a launch on overflow checks whose results it drops, and
    on patching `triton.language` anew for each call of a function."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.interpreter_builder, "options", options),
    ):
        yield


class InterpretedGpu(contextlib.nullcontext):
    """Work runs at once. While `stalled`, kernels queue up instead, until `resume`."""

    device_type = "cpu"
    device = torch.device("cpu")
    batches_copies = True

    def __init__(self):
        super().__init__()
        self.stalled = False
        self.queued = []

    def resume(self):
        self.stalled = False
        while self.queued:
            self.queued.pop(0)()

    def side_kernel(self, name, streams, **constants):
        return self.kernel(name, **constants)

    def kernel(self, name, **constants):
        from triton.runtime.interpreter import InterpretedFunction

        from xferkit_plugins.uva.cuda import find_kernel

        kernel = find_kernel(name)
        assert isinstance(kernel, InterpretedFunction), "run the tests with TRITON_INTERPRET=1"

        def launch(stream, x, y, *arguments):
            def run():
                with _one_at_a_time, _hastened(), np.errstate(over="ignore"):
                    kernel[x, y](*arguments, **constants)

            self.queued.append(run)
            if not self.stalled:
                self.resume()

        return launch

    def copy(self, stream, target, source, nbytes):
        self.copy_rows(stream, (target, 0), (source, 0), nbytes, 1)

    def copy_many(self, stream, targets, sources, sizes):
        for row in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            self.copy(stream, *row)

    def upload(self, stream, target, data):
        ctypes.memmove(target, data, len(data))

    def copy_rows(self, stream, target, source, nbytes, rows):
        for row in range(rows):
            ctypes.memmove(target[0] + row * target[1], source[0] + row * source[1], nbytes)

    def empty(self, nbytes, stream):
        return torch.full((nbytes,), 0xEE, dtype=torch.uint8)

    def mapped(self, nbytes):
        return (torch.zeros(nbytes + 16, dtype=torch.uint8)[:nbytes],) * 2

    def event(self, sleeps=False):
        return _Event(self)

    def pin(self, address, nbytes):
        return False

    def fence(self, stream=None):
        return None

    def current_stream(self):
        return 0

    def own_stream(self, name):
        return 0

    def drain(self, stream):
        self.resume()


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self._before = None

    def record(self, stream):
        self._before = self._gpu.queued[-1] if self._gpu.queued else None

    mark = record

    def hold(self, stream):
        pass

    def query(self):
        return self._before not in self._gpu.queued

    def wait(self):
        self._gpu.resume()
