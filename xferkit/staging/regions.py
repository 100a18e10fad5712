"""xferkit's end of every copy: regions of memory that it owns, and the slots cut from them.

This module does not import torch until a tensor is asked for, so that a storage plugin starts
quickly in a helper process.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import operator
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import xxhash

from xferkit.errors import InputError, Unavailable

if TYPE_CHECKING:
    import torch

ALIGNMENT = 4096
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def checksum(data: bytes | memoryview) -> int:
    """XXH3-64 with seed 0: the checksum of every record and every push."""
    return xxhash.xxh3_64_intdigest(data)


class Region:
    """A run of bytes that slots are cut from: a writable buffer, or a flat uint8 tensor.

    The memory lives as long as the region or any of its slots, so a late thread that still holds
    a slot can never write into memory that has a new owner.

    If the buffer is a shared mapping of a file, `file` may give `(descriptor, offset)` of its first
    byte. A helper process can then map it too. The caller keeps the descriptor open.
    """

    def __init__(
        self,
        memory: torch.Tensor | memoryview | mmap.mmap | bytearray,
        *,
        file: tuple[int, int] | None = None,
    ) -> None:
        self.file = file
        self._tensor: torch.Tensor | None = None
        self._view: memoryview | None = None
        if hasattr(memory, "data_ptr"):
            self._wrap_tensor(memory)  # type: ignore[arg-type]
        else:
            self._view = memoryview(memory).cast("B")
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._view))
            self.nbytes = self._view.nbytes
        self.on_host = self._view is not None

    @classmethod
    def allocate(cls, nbytes: int) -> Region:
        """Private host memory on huge pages, which direct I/O needs for its full speed."""
        region = cls(_on_huge_page_boundary(nbytes))
        _libc.madvise(region.address, nbytes, mmap.MADV_HUGEPAGE)
        return region

    @classmethod
    def map(cls, fd: int, nbytes: int, offset: int = 0) -> Region:
        """Part of a file on tmpfs, shared with all who map it. The caller keeps `fd` open."""
        region = cls(_on_huge_page_boundary(nbytes), file=(fd, offset))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(region.address, nbytes, access, flags, fd, offset) != region.address:
            raise _no_memory(nbytes, os.strerror(ctypes.get_errno()))
        return region

    def use_huge_pages(self, start: int, stop: int) -> None:
        """For a region from `map`: takes these bytes now, on huge pages if the kernel has them.
        Their content stays as it is. Memory that is pinned already is left alone."""
        assert self.file
        fd, origin = self.file
        whole = range(start // _HUGE_PAGE * _HUGE_PAGE, stop - _HUGE_PAGE + 1, _HUGE_PAGE)
        for offset in whole:
            os.posix_fallocate(fd, origin + offset, 1)  # The kernel collapses no empty range.
        _libc.madvise(self.address + whole.start, len(whole) * _HUGE_PAGE, _MADV_COLLAPSE)

    @property
    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            import torch

            with torch.inference_mode(False):
                self._tensor = torch.frombuffer(self.view, dtype=torch.uint8)
        return self._tensor

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def view(self) -> memoryview:
        if self._view is None:
            raise InputError(f"this region is on {self.device}, so it has no host view")
        return self._view

    def slot(self, offset: int, nbytes: int) -> Slot:
        return Slot(self, 0, self.nbytes).cut(offset, nbytes)

    def slots(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[Slot]:
        """As `slot` for each pair, but faster."""
        ends = map(operator.add, offsets, sizes)
        if offsets and (min(offsets) < 0 or min(sizes) < 0 or max(ends) > self.nbytes):
            return list(map(self.slot, offsets, sizes))
        return self.unchecked_slots(offsets, sizes)

    def unchecked_slots(self, offsets: Iterable[int], sizes: Iterable[int]) -> list[Slot]:
        """For pairs that are known to lie in this region."""
        # This costs a third of what calling the class does.
        fields = zip(itertools.repeat(self), offsets, sizes, strict=False)
        return list(map(tuple.__new__, itertools.repeat(Slot), fields))

    def _wrap_tensor(self, tensor: torch.Tensor) -> None:
        if str(tensor.dtype) != "torch.uint8" or tensor.dim() != 1 or not tensor.is_contiguous():
            raise InputError("a Region needs a flat, contiguous uint8 tensor, or a buffer")
        self._tensor = tensor
        self._view = tensor.numpy().data if tensor.is_cpu else None
        self.address, self.nbytes = tensor.data_ptr(), tensor.numel()


class Slot(NamedTuple):
    """`nbytes` of a region, from `offset`."""

    region: Region
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.region.address + self.offset

    @property
    def view(self) -> memoryview:
        return self.region.view[self.offset : self.offset + self.nbytes]

    @property
    def tensor(self) -> torch.Tensor:
        return self.region.tensor[self.offset : self.offset + self.nbytes]

    @property
    def runs(self) -> Sequence[Slot]:
        """The contiguous slots that it is made of, in order."""
        return (self,)

    def cut(self, offset: int, nbytes: int) -> Slot:
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise InputError(f"{nbytes} bytes at {offset} do not fit in {self.nbytes} bytes")
        return Slot(self.region, self.offset + offset, nbytes)


class SplitSlot(Slot):
    """A slot whose bytes lie in several `runs`. Only `Framed` storage lends one, and only `Packing`
    staging is given one. `offset` is that of the first run, and `nbytes` counts them all."""

    _runs: Sequence[Slot]

    @classmethod
    def of(cls, runs: Sequence[Slot]) -> Slot:
        """A plain slot if there is only one run."""
        if len(runs) == 1:
            return runs[0]
        nbytes = sum(map(operator.itemgetter(2), runs))
        slot = tuple.__new__(cls, (runs[0].region, runs[0].offset, nbytes))
        slot._runs = runs
        return slot

    @property
    def runs(self) -> Sequence[Slot]:
        return self._runs

    @property
    def address(self) -> NoReturn:
        raise InputError("a split slot is not contiguous. Use each of its runs.")

    view = tensor = address

    def cut(self, offset: int, nbytes: int) -> Slot:
        super().cut(offset, nbytes)
        runs = []
        for run in self._runs:
            start, stop = max(offset, 0), min(offset + nbytes, run.nbytes)
            if start < stop:
                runs.append(run.cut(start, stop - start))
            offset -= run.nbytes
        return SplitSlot.of(runs or [self._runs[0].cut(0, 0)])


def copy_slot(target: Slot, source: Slot) -> None:
    """Copies a host slot to the start of another. Either may be split. It gives up the GIL."""
    at = 0
    for run in source.runs:
        address = run.address
        for part in target.cut(at, run.nbytes).runs:
            ctypes.memmove(part.address, address, part.nbytes)
            address += part.nbytes
        at += run.nbytes


def _on_huge_page_boundary(nbytes: int) -> memoryview:
    try:
        memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise _no_memory(nbytes, error) from None
    start = -Region(memory).address % _HUGE_PAGE
    return memoryview(memory)[start : start + nbytes]


def _no_memory(nbytes: int, cause: object) -> Unavailable:
    return Unavailable(f"cannot allocate {nbytes} bytes ({cause})", "Lower pool_size.")
