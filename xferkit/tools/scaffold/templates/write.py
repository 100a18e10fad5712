"""Writes into the memory of another process of the same user, on one Linux host."""

import contextlib
import json
import mmap
import os
import secrets
from collections.abc import Sequence

import xferkit
from xferkit import Extent, Region, TransferError

CONTRACT = 2
# List here each capability that you add, such as `xferkit.Revoking`.
TRAITS = xferkit.Traits(capabilities=())


class MappedTransport:
    """An `xferkit.Transport`. An object is a target (`listen`) or a writer (`connect`, `write`)."""

    def __init__(self) -> None:
        self.label = f"xferkit-{secrets.token_hex(16)}"
        self.stack = contextlib.ExitStack()
        self.memory = -1
        self.target = memoryview(bytearray())

    def allocate(self, nbytes: int) -> Region:
        self.memory = os.memfd_create(self.label)
        self.stack.callback(os.close, self.memory)
        os.ftruncate(self.memory, nbytes)
        return Region(mmap.mmap(self.memory, nbytes))

    def listen(self, host: str, advertised: str) -> bytes:
        """The descriptor: all that a writer needs. xferkit carries it there."""
        return json.dumps([os.getpid(), self.memory, self.label]).encode()

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        try:
            pid, memory, label = json.loads(descriptor)
            with open(f"/proc/{pid:d}/fd/{memory:d}", "r+b", buffering=0) as file:
                # After a restart, the same numbers may stand for some other file.
                if os.readlink(f"/proc/self/fd/{file.fileno()}") != f"/memfd:{label} (deleted)":
                    raise OSError("it is gone")
                self.target = memoryview(mmap.mmap(file.fileno(), 0))
        except (OSError, TypeError, ValueError) as error:
            raise TransferError(
                f"cannot map the peer's memory ({error}). Run both on one host, as one user."
            ) from None

    def write(self, extents: Sequence[Extent]) -> list[Exception | None]:
        """None promises that the peer sees the bytes. If a write may still land, raise."""
        return [self.write_one(extent) for extent in extents]

    def close(self) -> None:
        self.target = memoryview(bytearray())
        self.stack.close()

    def write_one(self, extent: Extent) -> Exception | None:
        start, stop = extent.offset, extent.offset + extent.source.nbytes
        if start < 0 or stop > len(self.target):
            return TransferError("the write lies outside the peer's region.")
        self.target[start:stop] = extent.source.view
        return None


@xferkit.hookimpl
def xferkit_write() -> xferkit.Transport:
    return MappedTransport()
