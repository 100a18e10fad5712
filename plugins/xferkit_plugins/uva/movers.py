"""Launches the kernels that copy and hash pieces as they are."""

from xferkit_plugins.uva import tables
from xferkit_plugins.uva.cuda import Gpu, Kernel

_STRIPE_ROWS, _WORDS, _HASH_ROWS, _UNROLL = 32, 256, 16, 32


class Mover:
    """`rows` is the address of a batch's first row, `count` its pieces, and `longest` the bytes of
    the longest. `run` is that of `tables.common_run`. For one thread at a time."""

    def __init__(self, gpu: Gpu, stream: int, outward: bool) -> None:
        self._gpu, self._stream, self._outward = gpu, stream, outward
        self._kernels: dict[object, Kernel] = {}
        self._keys = gpu.empty(len(tables.KEYS), stream)
        self._keys_at = self._keys.data_ptr()
        gpu.upload(stream, self._keys_at, tables.KEYS)

    def compile(self, run: int) -> None:
        self._copier(run)
        self._stripes(1024, None)
        self._finisher()

    def copy(self, rows: int, count: int, longest: int, run: int) -> None:
        if run >= 64:
            programs = -(-longest // (1024 * _STRIPE_ROWS))
            self._copier(run)(self._stream, programs, count, rows, self._keys_at)
        else:
            self._copier(run)(self._stream, -(-longest // (run * _WORDS)), count, rows)

    def hash(self, rows: int, count: int, longest: int, run: int, results: int) -> None:
        """On the way in, a piece with the wrong checksum is left out of the copy that follows."""
        stream, keys, blocks = self._stream, self._keys_at, -(-longest // 1024)
        if not (self._outward and run >= 64):  # That gather has summed each block already.
            self._stripes(1024, None)(stream, -(-blocks // _STRIPE_ROWS), count, rows, keys)
        self._finisher()(stream, -(-count // _HASH_ROWS), 1, rows, keys, results, count, blocks)

    def _copier(self, run: int) -> Kernel:
        if run < 64:
            return self._kernel("copy_words", WORD=run, GATHER=self._outward, WORDS=_WORDS)
        # Few variants, since each takes a second to compile.
        return self._stripes(1024 if run == 1024 else 256 if run >= 256 else 64, self._outward)

    def _stripes(self, run: int, gather: bool | None) -> Kernel:
        ways = {"GATHER": gather is True, "SCATTER": gather is False}
        return self._kernel("copy_stripes", RUN=run, **ways, ROWS=_STRIPE_ROWS)

    def _finisher(self) -> Kernel:
        return self._kernel(
            "finish_hashes", CHECK=not self._outward, ROWS=_HASH_ROWS, UNROLL=_UNROLL
        )

    def _kernel(self, name: str, **constants: int) -> Kernel:
        key = (name, *constants.values())
        if key not in self._kernels:
            self._kernels[key] = self._gpu.side_kernel(name, [self._stream], **constants)
        return self._kernels[key]
