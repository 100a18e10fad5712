"""Stages CPU tensors and pages with plain memory copies."""

import ctypes
import itertools
import weakref
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import numpy.typing as npt
import torch

import xferkit
from xferkit import Blocks, PagedCache, Piece, Region

CONTRACT = 2

# The copies are numpy's: it releases the GIL, and unlike torch it starts no thread pool of its own
# under each of the core's threads.
Bytes = npt.NDArray[np.uint8]

# So many pages of this size take less time to copy than it takes to pass the GIL on.
_FEW_PAGES, _SMALL_PAGE = 4, 64 << 10


@attrs.frozen
class _Arrays:
    layers: list[Bytes]
    # All layers as one array [layer, block, ...], if they lie at even steps in one allocation.
    stacked: Bytes | None
    # Each layer's memory and its step between blocks, if pages are alike, contiguous and small.
    small: list[tuple[memoryview, int]]


class HostStaging:
    device_type = "cpu"

    def __init__(self) -> None:
        self._arrays: weakref.WeakKeyDictionary[PagedCache, _Arrays] = weakref.WeakKeyDictionary()

    def register(self, region: Region) -> None:
        pass

    def unregister(self, region: Region) -> None:
        pass

    def fence(self, device: torch.device) -> None:
        return None

    def gather(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if address := _one_run(piece):
                ctypes.memmove(piece.slot.address, address, piece.slot.nbytes)
                continue
            if pairs := self._small_pages(piece):
                for page, place in pairs:
                    place[:] = page
                continue
            for array, ids, packed in self._copies(piece):
                if ids is None:
                    _copy(packed, array)
                elif array.flags.c_contiguous:
                    # Any other mode, or a strided source, makes `take` copy twice.
                    np.take(array, ids, axis=0, out=packed, mode="clip")
                else:
                    for row, block in zip(packed, ids.tolist(), strict=True):
                        _copy(row, array[block])

    def scatter(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if address := _one_run(piece):
                ctypes.memmove(address, piece.slot.address, piece.slot.nbytes)
                continue
            if pairs := self._small_pages(piece):
                for page, place in pairs:
                    page[:] = place
                continue
            for array, ids, packed in self._copies(piece):
                if ids is None:
                    _copy(array, packed)
                else:
                    array[ids] = packed

    def close(self) -> None:
        self._arrays.clear()

    def _arrays_of(self, cache: PagedCache) -> _Arrays:
        if (arrays := self._arrays.get(cache)) is None:
            layers = [pages.numpy() for pages in cache.pages]
            page = cache.page_bytes[0]
            alike = all(one.shape[1:] == (page,) and one.size for one in layers)
            small = list(map(_flatten, layers)) if alike and page <= _SMALL_PAGE else []
            arrays = self._arrays[cache] = _Arrays(layers, _stack(cache.pages), small)
        return arrays

    def _small_pages(self, piece: Piece) -> list[tuple[memoryview, memoryview]]:
        """For a piece of a few small pages in each layer: each page, and its place in the slot."""
        value, view = piece.value, piece.slot.view
        if not isinstance(value, Blocks):
            return []
        arrays, count = self._arrays_of(value.cache), len(value.ids)
        page = value.cache.page_bytes[0]
        takes_one_call = count == 1 and arrays.stacked is not None
        if not arrays.small or takes_one_call or count > _FEW_PAGES:
            return []
        if piece.start % page or len(view) % page:
            return []
        every = itertools.product(arrays.small, value.ids.tolist())
        pages = itertools.islice(every, piece.start // page, None)
        return [
            (memory[block * step : block * step + page], view[at : at + page])
            for at, ((memory, step), block) in zip(range(0, len(view), page), pages, strict=False)
        ]

    def _copies(self, piece: Piece) -> Iterator[tuple[Bytes, npt.NDArray[np.int64] | None, Bytes]]:
        """`(array, rows of it or None for all, the slot's bytes in that shape)`, in order."""
        slot = np.frombuffer(piece.slot.view, dtype=np.uint8)
        at = 0
        for array, ids in self._sources(piece):
            shape = array.shape if ids is None else (len(ids), *array.shape[1:])
            size = array.size if ids is None else len(ids) * array[0].size
            yield array, ids, slot[at : at + size].reshape(shape)
            at += size

    def _sources(self, piece: Piece) -> Iterator[tuple[Bytes, npt.NDArray[np.int64] | None]]:
        value = piece.value
        if not isinstance(value, Blocks):
            yield from ((view.numpy(), None) for view in piece.views())
            return
        cache = value.cache
        arrays = self._arrays_of(cache)
        one_block = len(value.ids) == 1 and piece.slot.nbytes == cache.block_bytes
        if one_block and arrays.stacked is not None:
            yield arrays.stacked[:, value.ids[0]], None
            return
        for layer, ids, start, stop in piece.runs():
            if stop - start == cache.page_bytes[layer]:
                yield arrays.layers[layer], ids
            else:
                part = Piece(cache.pages[layer][ids[0]], start, piece.slot.cut(0, stop - start))
                yield from ((view.numpy(), None) for view in part.views())


def _one_run(piece: Piece) -> int | None:
    """Where the piece starts, if its value is a contiguous tensor. A view of that would take
    several calls of torch, and each gives up the GIL."""
    value = piece.value
    if not (isinstance(value, torch.Tensor) and value.is_contiguous() and value.data_ptr()):
        return None
    lies_within = 0 <= piece.start <= value.nbytes - piece.slot.nbytes
    return value.data_ptr() + piece.start if lies_within else None


def _flatten(layer: Bytes) -> tuple[memoryview, int]:
    """Slicing a memoryview is quicker than indexing an array."""
    (blocks, page), step = layer.shape, layer.strides[0]
    return np.lib.stride_tricks.as_strided(layer, ((blocks - 1) * step + page,), (1,)).data, step


def _stack(layers: Sequence[torch.Tensor]) -> Bytes | None:
    first = layers[0]
    kinds = {(one.untyped_storage().data_ptr(), one.shape, one.stride()) for one in layers}
    steps = {b.data_ptr() - a.data_ptr() for a, b in itertools.pairwise(layers)} or {0}
    if len(kinds) > 1 or len(steps) > 1 or min(steps) < 0:
        return None
    return first.as_strided((len(layers), *first.shape), (*steps, *first.stride())).numpy()


def _copy(destination: Bytes, source: Bytes) -> None:
    # In a transposed tensor the innermost run is one element. Copied as one word, not as bytes,
    # it is several times faster.
    run = source.shape[-1]
    if run in (2, 4, 8) and source.strides[-1] == destination.strides[-1] == 1:
        destination.view(f"u{run}")[...] = source.view(f"u{run}")
    else:
        destination[...] = source


@xferkit.hookimpl
def xferkit_staging() -> HostStaging:
    return HostStaging()
