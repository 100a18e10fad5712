"""The contract of `xferkit_staging`."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch

from xferkit.staging.regions import Region
from xferkit.staging.sections import Sections
from xferkit.staging.values import Piece, Pieces, Value


class Fence(Protocol):
    """A point in the caller's stream. `torch.cuda.Event` is one."""

    def query(self) -> bool:
        """Whether all the work before that point has ended. Never blocks, on any thread."""


class Staging(Protocol):
    """Copies between values on one type of device and slots.

    `fence` runs on the caller's thread; all else runs on the core's threads, several at once. The
    core waits for a fence before it copies, and a copy returns only when its bytes have landed.
    So a copy is ordered after the caller's earlier work and before its later work, and it must not
    queue behind the caller's stream.
    """

    @property
    def device_type(self) -> str:
        """The `torch.device.type` of the values that it handles."""

    def register(self, region: Region) -> None:
        """Called before any slot of the region is passed: the time to pin it."""

    def unregister(self, region: Region) -> None:
        """Called when no slot of the region will be passed again."""

    def fence(self, device: torch.device) -> Fence | None:
        """Marks the caller's current stream without waiting. None if there is nothing to await."""

    def gather(self, pieces: Sequence[Piece]) -> None:
        """Fills each piece's slot from its value. Writes nothing outside the slots."""

    def scatter(self, pieces: Sequence[Piece]) -> None:
        """Fills each piece's bytes of its value from its slot. Writes nothing else."""

    def close(self) -> None:
        """Releases everything, registered regions too. May be called twice."""


class Copy(Protocol):
    """A copy that a device runs by itself."""

    def start(self) -> None:
        """Queues it. Called once at most, after the caller's fence has been passed."""

    def run(self) -> None:
        """As `start`, and returns when it has ended. A thread that may wait calls this instead."""

    def query(self) -> bool:
        """Whether it has ended. Never blocks, on any thread."""

    def checksums(self) -> Sequence[int]:
        """The `xferkit.checksum` of each slot. Called once, after it has ended."""


@runtime_checkable
class Queueing(Protocol):
    """Staging that hands whole batches to its device, so that no thread has to wait for them.
    It computes `xferkit.checksum` as it copies, which spares the core a pass.

    Its methods run on any thread, an engine's too, and never wait for the device. One that raises
    leaves nothing running. A copy has up to 512 pieces, all on one device. Planning one touches no
    value, so it can be done while the caller's earlier work still runs.
    """

    def prepare(self, values: Sequence[Value]) -> None:
        """Takes the memory and compiles the kernels that copies of values like these will need."""

    def plan_gather(self, pieces: Pieces) -> Copy:
        """Makes ready to do what `Staging.gather` does."""

    def plan_scatter(self, pieces: Pieces, checksums: Sequence[int]) -> Copy:
        """Makes ready to do what `Staging.scatter` does, but only from the slots that have their
        checksum. Nothing of the others is written."""


class PackingCopy(Protocol):
    """As `Copy`, but its result for a piece is a table of sections, or None."""

    def start(self) -> None: ...

    def run(self) -> None: ...

    def query(self) -> bool: ...

    def checksums(self) -> Sequence[Sections | None]: ...


@runtime_checkable
class Unpacking(PackingCopy, Protocol):
    """A copy from packed slots, which can also be started a few sections at a time."""

    def start_sections(self, stop: int) -> None:
        """In place of `start`: queues each piece's sections before number `stop`, but for those
        that are queued already. `query` and `checksums` then speak of all that has been queued."""


class Mark(Fence, Protocol):
    """A point after some copies."""

    def hold_stream(self) -> None:
        """Makes the caller's current stream wait for that point. The thread does not wait."""


@runtime_checkable
class Packing(Protocol):
    """`Queueing` staging that packs and unpacks on its device, in the format of `xferkit.pack`.

    Every plan of such a plugin may be given `Pieces.splits`. The pieces of the three plans below
    have one dtype, and their slots are on the host. `sizes` are their lengths before packing, and a
    slot may be as short as its `Sections.nbytes`.
    """

    def plan_measure(self, pieces: Pieces) -> PackingCopy | None:
        """Finds where each packed section would end, and touches no slot. The checksums in its
        results mean nothing. None if it cannot pack these values."""

    def plan_pack(self, pieces: Pieces, measured: Sequence[Sections]) -> PackingCopy:
        """Fills each slot with sections that have those ends, and gives their complete table. It
        gives None for a value that has changed since, so that it no longer fits."""

    def plan_unpack(self, pieces: Pieces, sections: Sequence[Sections]) -> Unpacking | None:
        """Checks each piece, and unpacks it into its value. Gives its table back, or None if a
        checksum was wrong: then none of the sections that were started with that one is written.
        Whatever a slot holds, nothing outside its piece is written. None if it cannot unpack into
        these values, which the core then does on the CPU."""

    def mark(self, device: torch.device) -> Mark:
        """The point after all that scatters and unpackings have queued so far."""
