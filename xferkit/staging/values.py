"""The caller's end of every copy: tensors, and blocks of a paged cache.

A value's *flat form* is its elements in row-major order, whatever its strides. That is what
slots, records and the wire hold, as it is or packed.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt
import torch

from xferkit.errors import InputError
from xferkit.staging.regions import Region, Slot, SplitSlot

MAX_DIMENSIONS = 32
MAX_VALUE_BYTES = 1 << 40
_MAX_PIECES = 512  # In one copy.

DTYPES: Mapping[str, torch.dtype] = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
# A view can have a quantised dtype without being `is_quantized`.
_PLAIN_DTYPES = frozenset(DTYPES.values())

_ids, _cache = operator.attrgetter("ids"), operator.attrgetter("cache")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class PagedCache:
    """An engine's paged memory: one strided tensor a layer, with blocks on axis 0.

    A *page* is one block of one layer. `pages` holds each layer as uint8, blocks still on axis 0
    and the other axes merged where strides allow, for staging plugins.
    """

    def __init__(self, layers: Sequence[torch.Tensor] | Mapping[Any, torch.Tensor]) -> None:
        given = list(layers.values() if isinstance(layers, Mapping) else layers)
        if not given or not all(isinstance(one, torch.Tensor) and one.dim() for one in given):
            raise InputError("PagedCache needs one tensor a layer, each with blocks on axis 0")
        self.layers = tuple(layer.detach() for layer in given)
        first = self.layers[0]
        for index, layer in enumerate(self.layers):
            # Blocks that all share one page are a sink, for bytes that nobody wants.
            sink = _is_dense(layer) and layer.stride(0) == 0
            _check_tensor(layer[:1] if sink else layer, f"layer {index}", writable=True)
            if (layer.device, len(layer)) != (first.device, len(first)):
                raise InputError(
                    f"layer {index} has {len(layer)} blocks on {layer.device}, but layer 0 has "
                    f"{len(first)} on {first.device}. Make one PagedCache for each kind of layer."
                )
        self.device = first.device
        self.num_blocks = len(first)
        self.pages = tuple(_as_bytes(layer, keep=1) for layer in self.layers)
        self.page_bytes = tuple(math.prod(pages.shape[1:]) for pages in self.pages)
        self.page_ends = tuple(itertools.accumulate(self.page_bytes))
        self.block_bytes = self.page_ends[-1]
        alike = all((one.dtype, one.shape) == (first.dtype, first.shape) for one in self.layers)
        self._dtype = first.dtype if alike else torch.uint8
        self._page_shape = tuple(first.shape[1:]) if alike else None
        storages = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in self.layers}
        self._storages = list(storages.values())
        self._memory = self._find_memory()
        # The most blocks that one value may have, or -1 if none is within the limits.
        block = Blocks(self, np.zeros(1, np.int64), self.device)
        self._most_blocks = MAX_VALUE_BYTES // _limited_size(block)
        if len(block.shape) > MAX_DIMENSIONS:
            self._most_blocks = -1

    def _find_memory(self) -> list[tuple[int, int]]:
        return [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]

    def _check_memory(self) -> None:
        """Staging remembers where the pages are, so they must not have moved."""
        if self._find_memory() != self._memory:
            raise InputError(
                "the memory of this PagedCache has been freed or moved. Make a new PagedCache."
            )

    def blocks(self, ids: Sequence[int] | npt.NDArray[np.integer] | torch.Tensor) -> Blocks:
        """The blocks with these ids, in this order, to use wherever a tensor goes."""
        try:
            array = np.array(ids.tolist() if isinstance(ids, torch.Tensor) else ids)
        except ValueError:
            array = np.array(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"block ids must be a flat list of integers, not {ids!r:.80}")
        if array.size:
            # numpy's reductions cost more than the whole call for the usual single block.
            ends = array.tolist() if array.size < 32 else (array.min(), array.max())
            if min(ends) < 0 or max(ends) >= self.num_blocks:
                raise InputError(
                    f"block id {min(ends) if min(ends) < 0 else max(ends)} is out of range: "
                    f"this cache has blocks 0 to {self.num_blocks - 1}"
                )
        return Blocks(self, array.astype(np.int64, copy=False), self.device)


@attrs.frozen(eq=False)
class Blocks:
    """Some blocks of a `PagedCache`.

    They stand for `torch.stack([layer[ids] for layer in layers])`. If the layers differ in dtype
    or shape, they stand for the same bytes as flat uint8.
    """

    cache: PagedCache
    ids: npt.NDArray[np.int64]
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return self.cache._dtype

    @property
    def nbytes(self) -> int:
        return len(self.ids) * self.cache.block_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        page = self.cache._page_shape
        return (self.nbytes,) if page is None else (len(self.cache.layers), len(self.ids), *page)

    def split(self, count: int) -> list[Blocks]:
        """These blocks as values of `count` blocks each. It is far quicker than a call of
        `PagedCache.blocks` for each."""
        if count < 1 or len(self.ids) % count:
            raise InputError(f"{len(self.ids)} blocks cannot be split into values of {count}")
        cache, device = itertools.repeat(self.cache), itertools.repeat(self.device)
        return list(map(Blocks, cache, self.ids.reshape(-1, count), device))


Value = torch.Tensor | Blocks


class Piece(NamedTuple):
    """A slot, and the bytes of a value's flat form that belong in it, from `start`."""

    value: Value
    start: int
    slot: Slot

    def views(self) -> Iterator[torch.Tensor]:
        """Strided uint8 views of the value that, laid one after another, fill the slot."""
        if isinstance(self.value, torch.Tensor):
            yield from _cover(_as_bytes(self.value), self.start, self.start + self.slot.nbytes)
            return
        cache = self.value.cache
        for layer, ids, start, stop in self.runs():
            for block in ids.tolist():
                yield from _cover(cache.pages[layer][block], start, stop)

    def runs(self) -> Iterator[tuple[int, npt.NDArray[np.int64], int, int]]:
        """For blocks, `(layer, ids, start, stop)`: the same bytes of each of some pages, in order.

        Only the first and the last run can hold a part of a page.
        """
        assert isinstance(self.value, Blocks)
        ids = self.value.ids
        start, stop = self.start, self.start + self.slot.nbytes
        for layer, page in enumerate(self.value.cache.page_bytes):
            size = page * len(ids)
            if stop <= 0:
                return
            if start < size and size:
                for first, last, low, high in _spans(page, max(start, 0), min(stop, size)):
                    yield layer, ids[first:last], low, high
            start, stop = start - size, stop - size


@attrs.frozen(eq=False)
class Pieces:
    """Pieces of one region, by column: at the speed of a GPU's link there is no time for an object
    each. Piece `i` is `sizes[i]` bytes of `values[i]` from `starts[i]`, at `offsets[i]`.

    Only `Packing` staging meets `splits`, which has the slot of each piece that is not contiguous.
    """

    values: Sequence[Value]
    starts: Sequence[int]
    region: Region
    offsets: Sequence[int]
    sizes: Sequence[int]
    splits: Mapping[int, Slot] = attrs.Factory(dict)

    @staticmethod
    def grouped(pieces: Sequence[Piece]) -> Iterator[tuple[list[int], Pieces]]:
        """Sorts any pieces into groups that one copy can take, each with its pieces' places."""
        groups = defaultdict(list)
        for place, (value, _, slot) in enumerate(pieces):
            groups[value.device, slot.region].append(place)
        for (_, region), group in groups.items():
            for at in range(0, len(group), _MAX_PIECES):
                places = group[at : at + _MAX_PIECES]
                values, starts, slots = zip(*(pieces[place] for place in places), strict=True)
                _, offsets, sizes = zip(*slots, strict=True)
                yield places, Pieces(values, starts, region, offsets, sizes, splits_among(slots))

    def take(self, places: Sequence[int]) -> Pieces:
        """Those at these places."""
        columns = self.values, self.starts, self.offsets, self.sizes
        values, starts, offsets, sizes = (
            list[Any](map(one.__getitem__, places)) for one in columns
        )
        splits = {new: self.splits[old] for new, old in enumerate(places) if old in self.splits}
        return Pieces(values, starts, self.region, offsets, sizes, splits)

    def one(self, place: int, slot: Slot) -> Pieces:
        """A single piece, in another slot."""
        value, start = self.values[place], self.starts[place]
        return Pieces([value], [start], slot.region, [slot.offset], [slot.nbytes])

    def slot(self, place: int, nbytes: int) -> Slot:
        """The start of a piece's slot. That of a packed piece may be shorter than the piece."""
        if place in self.splits:
            return self.splits[place].cut(0, nbytes)
        return self.region.slot(self.offsets[place], nbytes)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Piece]:
        if self.splits:
            slots = list(map(self.slot, range(len(self)), self.sizes))
        else:
            slots = self.region.slots(self.offsets, self.sizes)
        return map(Piece, self.values, self.starts, slots)


def splits_among(slots: Sequence[Slot]) -> dict[int, Slot]:
    """The split ones, by their places."""
    if SplitSlot not in map(type, slots):
        return {}
    return {place: slot for place, slot in enumerate(slots) if type(slot) is SplitSlot}


def check_values(values: Mapping[str, object], *, writable: bool) -> list[Value]:
    """As `as_source` or `as_destination` for each, but quicker for an engine's many blocks."""
    given: list[Any] = list(values.values())
    if set(map(type, given)) == {Blocks}:
        caches, longest = set(map(_cache, given)), max(map(len, map(_ids, given)))
        if all(longest <= cache._most_blocks for cache in caches):
            for cache in caches:
                cache._check_memory()
            if writable and longest > 1:
                for name, blocks in zip(values, given, strict=True):
                    _check_distinct(blocks, name)
            return given
    return list(map(as_destination if writable else as_source, given, values))


def as_source(value: object, name: str) -> Value:
    """Checks something that the caller wants read."""
    if isinstance(value, Blocks):
        value.cache._check_memory()
        _check_limits(value, name)
        return value
    tensor = _check_tensor(value, name, writable=False).detach()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def as_destination(value: object, name: str) -> Value:
    """Checks something that the caller wants filled."""
    if not isinstance(value, Blocks):
        return _check_tensor(value, name, writable=True)
    as_source(value, name)
    _check_distinct(value, name)
    return value


def check_fit(into: Value, dtype: torch.dtype, shape: tuple[int, ...], name: str) -> None:
    if into.dtype != dtype or tuple(into.shape) != shape:
        raise InputError(
            f"into for {name!r:.80} is {dtype_name(into.dtype)} of shape {list(into.shape)} "
            f"({into.nbytes} bytes), but the value is {dtype_name(dtype)} of shape {list(shape)} "
            f"({math.prod(shape) * dtype.itemsize} bytes). Pass a destination of that size, "
            "shape and dtype."
        )


def _check_tensor(value: object, name: str, *, writable: bool) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        problem = f"is a {type(value).__name__}. Pass a torch.Tensor or PagedCache.blocks()."
    elif not _is_dense(value):
        problem = "is sparse, quantised, nested or without data. Pass a dense tensor."
    elif _is_wrapper(value):
        problem = (
            f"is a {type(value).__name__}, which has no bytes of its own. Pass the plain tensor "
            "that it wraps: for a DTensor, to_local() or full_tensor()."
        )
    elif _reach(value) > value.untyped_storage().nbytes():
        problem = "has had its memory freed or shrunk. Pass it while it holds its data."
    elif writable and (value.is_conj() or value.is_neg() or _overlaps_itself(value)):
        problem = "is an expanded, overlapping or conjugate view. Pass one that can be written."
    else:
        _check_limits(value, name)
        return value
    raise InputError(f"{name!r:.80} {problem}")


def _check_limits(value: Value, name: str) -> None:
    if (dimensions := len(value.shape)) > MAX_DIMENSIONS:
        raise InputError(
            f"{name!r:.80} has {dimensions} dimensions. The limit is {MAX_DIMENSIONS}."
        )
    if _limited_size(value) > MAX_VALUE_BYTES:
        raise InputError(
            f"{name!r:.80} has the shape {list(value.shape)}, which exceeds the limit of "
            f"{MAX_VALUE_BYTES} bytes. Split it."
        )


def _limited_size(value: Value) -> int:
    """The size that the limit applies to. Each 0 in a shape counts as 1."""
    return math.prod(filter(None, value.shape)) * value.dtype.itemsize


def _check_distinct(blocks: Blocks, name: str) -> None:
    if len(set(blocks.ids.tolist())) < len(blocks.ids):
        raise InputError(f"{name!r:.80} lists a block twice. Give each block once.")


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and tensor.dtype in _PLAIN_DTYPES
    return plain and not (tensor.is_nested or tensor.is_meta)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its elements are something else than the bytes of its storage. That is so for any
    subclass that intercepts torch's operators, and for the tensors inside `vmap` and its kin."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True
    try:
        return bool(tensor.untyped_storage().nbytes() and not tensor.data_ptr() and tensor.numel())
    except (RuntimeError, NotImplementedError):
        return True


def _reach(tensor: torch.Tensor) -> int:
    """How many bytes of its storage it needs."""
    if not tensor.numel():
        return 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in axes)
    return int(last + 1) * tensor.element_size()


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _as_bytes(tensor: torch.Tensor, keep: int = 0) -> torch.Tensor:
    """A uint8 view in the same order, its axes after the first `keep` merged where possible."""
    width = tensor.element_size()
    axes = [(n, stride * width) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    merged = [(width, 1)]
    for size, stride in reversed(axes[keep:]):
        inner_size, inner_stride = merged[0]
        if stride == inner_size * inner_stride:
            merged[0] = (size * inner_size, inner_stride)
        elif size != 1:
            merged.insert(0, (size, stride))
    sizes, strides = zip(*axes[:keep], *merged, strict=True)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * width, sizes, strides)


def _spans(width: int, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Cuts a range over rows of `width` into `(first row, end row, start, stop within each)`."""
    low = min(-(-start // width) * width, stop)
    high = max(stop // width * width, low)
    for begin, end in itertools.pairwise((start, low, high, stop)):
        if begin < end:
            yield begin // width, -(-end // width), begin % width, (end - 1) % width + 1


def _cover(view: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    if start >= stop:
        return
    width = view.numel() // len(view)
    for first, last, low, high in _spans(width, start, stop):
        if high - low == width:
            yield view[first:last]
        else:
            yield from _cover(view[first], low, high)
