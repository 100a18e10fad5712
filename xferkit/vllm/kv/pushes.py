"""A worker's part of the hand-off: the pushes that carry its blocks, and their receives.

A large push is *sliced* by layer. A GPU computes a long step well after it was launched, so each
slice waits only for its own layers, and travels while the later ones are computed.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from xferkit import Blocks, Connector, InputError, Operation
from xferkit.prefix import shards
from xferkit.prefix.recent import Recent
from xferkit.prefix.shards import RankRoute, Topology
from xferkit.vllm.kv.commands import BlockRange, Commands, ReceiveCommand, SendCommand
from xferkit.vllm.kv.layout import Layout

# Both sides must slice alike, so these two are part of the wire.
SLICE_BYTES = 128 << 20
MAX_SLICES = 8


class LayerMarks:
    """Where each layer's KV was complete, in the latest step that computed anything. That point
    also lies after all that earlier steps wrote to the layer."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._events: dict[str, torch.cuda.Event] = {}
        self._marked: set[str] = set()
        self._marking = False

    def begin_step(self, commands: Commands) -> None:
        self._marking = commands.marks_layers
        if commands.computes:
            self._marked.clear()

    def mark(self, layer: str) -> None:
        if self._marking:
            if layer not in self._events:
                self._events[layer] = torch.cuda.Event()
            self._events[layer].record()
            self._marked.add(layer)

    def after(self, layers: tuple[str, ...]) -> contextlib.AbstractContextManager[Any]:
        """Within it, the current stream waits for these layers alone. vLLM says nothing of a
        recurrent layer, or of one in a whole-step CUDA graph, so those wait for the whole step."""
        if not self._marked.issuperset(layers):
            return contextlib.nullcontext()
        for layer in layers:
            self._stream.wait_event(self._events[layer])
        return torch.cuda.stream(self._stream)


class RankHandoff:
    def __init__(
        self, vllm_config: Any, connector: Connector, layout: Layout, rank: int, timeout: float
    ) -> None:
        self._connector, self._layout, self._rank, self._timeout = connector, layout, rank, timeout
        self._given_up: Recent[str, None] = Recent()
        self.marks: LayerMarks | None = None
        role, devices = vllm_config.kv_transfer_config, {one.device for one in layout.samples()}
        # Micro-batches and drafters run a layer several times in a step, or on other streams.
        runs_once = not (
            vllm_config.speculative_config or vllm_config.parallel_config.use_ubatching
        )
        if role.is_kv_producer and runs_once and [one.type for one in devices] == ["cuda"]:
            self.marks = LayerMarks(*devices)
        if role.is_kv_consumer:
            connector.watch_arrivals(self._drop_if_given_up)

    def send(self, command: SendCommand, own: Topology) -> list[Operation[Any]]:
        futures = []
        for blocks in command.ranges:
            for route in shards.routes(own, command.target, blocks.group):
                if route.source != self._rank:
                    continue
                to = command.addresses[route.target]
                for id, layers, value in self._slices(command, blocks, route):
                    with self.marks.after(layers) if self.marks else contextlib.nullcontext():
                        futures.append(self._connector.push(id, value, to=to))
        return futures

    def receive(self, command: ReceiveCommand, own: Topology) -> list[Operation[Any]]:
        return [
            self._connector.receive(id, into=value, timeout=self._timeout)
            for blocks in command.ranges
            for route in shards.routes(command.source, own, blocks.group)
            if route.target == self._rank
            for id, _, value in self._slices(command, blocks, route)
        ]

    def give_up(self, nonce: str) -> None:
        """Drops what still comes for a request, which would keep others out of the pool."""
        self._given_up[nonce] = None
        for id in self._connector.arrivals():
            self._drop_if_given_up(id)

    def _slices(
        self, command: SendCommand | ReceiveCommand, blocks: BlockRange, route: RankRoute
    ) -> Iterator[tuple[str, tuple[str, ...], Blocks]]:
        """The id, the layers and the value of each push."""
        id = f"{command.nonce}/{blocks.group}/{blocks.start}/{route.source}/{route.target}"
        whole = self._layout.blocks(route.layers, route.heads, blocks.ids)
        count = min(whole.nbytes // SLICE_BYTES, MAX_SLICES, len(route.layers))
        if count < 2:
            yield id, route.layers, whole
            return
        # A power of two, so that there are few different slices: the layout keeps a view of each.
        count = 2 ** (count.bit_length() - 1)
        edges = (len(route.layers) * number // count for number in range(count + 1))
        for start, stop in itertools.pairwise(edges):
            layers = route.layers[start:stop]
            yield f"{id}/{start}", layers, self._layout.blocks(layers, route.heads, blocks.ids)

    def _drop_if_given_up(self, id: str) -> None:
        if id.partition("/")[0] in self._given_up:
            with contextlib.suppress(InputError):  # The connector is closing.
                self._connector.discard(id)
