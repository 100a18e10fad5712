"""Values in many layouts, and a reference for their flat form that shares no code with xferkit.

Every value is a view of one flat run of bytes, its *backing*. The same strides laid over the
numbers 0, 1, 2... give the place in the backing of each flat byte.
"""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
import torch

from xferkit import Blocks, PagedCache
from xferkit_conformance import data
from xferkit_conformance.data import KIB

Value = torch.Tensor | Blocks
Layout = Callable[[torch.Tensor], Value]

_BACKING = 160 * KIB
_IDS = [9, 2, 11, 3, 0]


def _shaped(raw: torch.Tensor, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return raw.view(dtype)[: int(np.prod(shape))].view(shape)


def _blocks(layers: Sequence[torch.Tensor] | torch.Tensor, ids: Sequence[int] = _IDS) -> Blocks:
    return PagedCache(list(layers)).blocks(ids)


TENSORS: Mapping[str, Layout] = {
    "a scalar": lambda raw: raw.view(torch.float32)[3],
    "bfloat16": lambda raw: _shaped(raw, torch.bfloat16, 33, 129),
    "float8": lambda raw: _shaped(raw, torch.float8_e4m3fn, 7, 1001),
    "bool": lambda raw: _shaped(raw, torch.bool, 999),
    "complex128": lambda raw: _shaped(raw, torch.complex128, 5, 77),
    "a transposed tensor": lambda raw: _shaped(raw, torch.float16, 67, 130).T,
    "a permuted tensor": lambda raw: _shaped(raw, torch.float32, 4, 6, 10, 64).permute(2, 0, 1, 3),
    "rows with gaps": lambda raw: _shaped(raw, torch.int64, 50, 90)[3:47, 5:82],
    "every third element": lambda raw: _shaped(raw, torch.int16, 9000)[1::3],
}
BLOCKS: Mapping[str, Layout] = {
    "layers one after another": lambda raw: _blocks(_shaped(raw, torch.bfloat16, 3, 12, 2, 16, 64)),
    "one block": lambda raw: _blocks(_shaped(raw, torch.bfloat16, 3, 12, 2, 16, 64), [7]),
    "layers inside each block": lambda raw: _blocks(
        _shaped(raw, torch.float16, 12, 3, 2, 16, 64).transpose(0, 1)
    ),
    "tokens before heads": lambda raw: _blocks(
        _shaped(raw, torch.float16, 3, 12, 16, 2, 64).transpose(2, 3)
    ),
    "K apart from V": lambda raw: _blocks(
        _shaped(raw, torch.float16, 3, 2, 12, 16, 64).transpose(1, 2)
    ),
    "padded pages of odd size": lambda raw: _blocks(
        _shaped(raw, torch.uint8, 2, 12, 400)[..., :333]
    ),
    "layers that differ": lambda raw: _blocks(
        [_shaped(raw[64 * KIB :], torch.float32, 12, 100), _shaped(raw, torch.int8, 12, 16, 36)]
    ),
}
LAYOUTS = {**TENSORS, **BLOCKS}


@attrs.frozen
class Sample:
    """A value, and the place in `backing` of each byte of its flat form."""

    name: str
    backing: torch.Tensor
    value: Value
    places: np.ndarray | slice
    nbytes: int

    @classmethod
    def of(cls, name: str, layout: Layout, device: str, backing_bytes: int = _BACKING) -> "Sample":
        with torch.inference_mode():  # Engines make their caches in this mode.
            backing = torch.empty(backing_bytes, dtype=torch.uint8, device=device)
            value = layout(backing)
        if isinstance(value, Blocks):
            parts = [_places(layer, backing_bytes)[value.ids] for layer in value.cache.layers]
        else:
            parts = [_places(value, backing_bytes)]
        places = np.concatenate([part.ravel() for part in parts])
        return cls(name, backing, value, places, len(places))

    def fill(self, seed: int | None) -> bytes:
        """Fills the backing with a pattern, or for None with poison. Gives the flat form."""
        size = len(self.backing)
        whole = data.poison(size) if seed is None else data.pattern(seed, size)
        self._hold(np.frombuffer(bytearray(whole), np.uint8))
        return np.frombuffer(whole, np.uint8)[self.places].tobytes()

    def put(self, content: bytes) -> None:
        """Gives the value these bytes, and poisons the rest of its backing."""
        whole = np.full(len(self.backing), data.POISON, np.uint8)
        whole[self.places] = np.frombuffer(content, np.uint8)
        self._hold(whole)

    def read(self) -> bytes:
        return self.backing.cpu().numpy()[self.places].tobytes()

    def expect(self, content: bytes, when: str) -> None:
        """It has this flat form, and the rest of its backing is poison."""
        found = self.backing.cpu().numpy().copy()
        data.expect_bytes(found[self.places].tobytes(), content, f"{self.name}, {when}")
        found[self.places] = data.POISON
        what = f"the memory around {self.name}, {when}"
        data.expect_bytes(found.tobytes(), data.poison(len(found)), what)

    def cuts(self, chance: random.Random, count: int) -> list[tuple[int, int]]:
        """Up to `count` ranges that cover it, in any order."""
        inner = chance.sample(range(1, self.nbytes), min(count, self.nbytes) - 1)
        ranges = list(itertools.pairwise([0, *sorted(inner), self.nbytes]))
        return chance.sample(ranges, len(ranges))

    def _hold(self, whole: np.ndarray) -> None:
        with torch.inference_mode():
            self.backing.copy_(torch.from_numpy(whole))
        data.settle(self.backing.device)


def samples(layouts: Mapping[str, Layout], device: str) -> list[Sample]:
    return [Sample.of(name, layout, device) for name, layout in layouts.items()]


def paged(device: str) -> Sample:
    return Sample.of("some blocks", BLOCKS["layers one after another"], device)


def flat(nbytes: int, device: str, offset: int = 0) -> Sample:
    backing = torch.empty(offset + nbytes + 64, dtype=torch.uint8, device=device)
    places = slice(offset, offset + nbytes)
    return Sample(f"{nbytes} bytes", backing, backing[places], places, nbytes)


def _places(view: torch.Tensor, backing_bytes: int) -> np.ndarray:
    numbers, width = torch.arange(backing_bytes, dtype=torch.int32), view.element_size()
    strides = (*(stride * width for stride in view.stride()), 1)
    return numbers.as_strided((*view.shape, width), strides, view.storage_offset() * width).numpy()
