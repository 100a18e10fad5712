"""Bytes to move, and how to tell a reader where they differ."""

import numpy as np
import torch

from xferkit import Region
from xferkit_conformance.failures import Failure

KIB = 1 << 10
MIB = 1 << 20
POISON = 0xA5
# The edges of words, sectors, pages and the usual buffer sizes.
ODD_SIZES = (1, 2, 7, 511, 4095, 4096, 4097, 64 * KIB + 1, MIB + 3)


def pattern(seed: int, nbytes: int) -> bytes:
    """The same in every process. It holds no poison, so a byte that never arrived always shows."""
    words = np.random.SFC64(seed).random_raw(nbytes // 8 + 1)
    return words.view(np.uint8)[:nbytes].tobytes().replace(bytes([POISON]), b"\0")


def poison(nbytes: int) -> bytes:
    return bytes([POISON]) * nbytes


def store(region: Region, offset: int, data: bytes) -> None:
    """Writes into a region on any device, and returns when the bytes are there."""
    if region.on_host:
        region.view[offset : offset + len(data)] = data
    else:
        source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        region.tensor[offset : offset + len(data)].copy_(source)
        settle(region.device)


def fetch(region: Region, offset: int, nbytes: int) -> bytes:
    if region.on_host:
        return bytes(region.view[offset : offset + nbytes])
    return region.tensor[offset : offset + nbytes].cpu().numpy().tobytes()


def settle(device: torch.device) -> None:
    """Waits for the work that the suite itself queued on a device."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def expect_bytes(found: bytes | None, wanted: bytes | None, what: str) -> None:
    """None stands for a record that is absent."""
    if found == wanted:
        return
    if found is None or wanted is None or len(found) != len(wanted):
        raise Failure(f"{what}: expected {_size(wanted)}, found {_size(found)}")
    wrong = np.flatnonzero(np.frombuffer(found, np.uint8) != np.frombuffer(wanted, np.uint8))
    at = int(wrong[0])
    raise Failure(
        f"{what}: {len(wrong)} of {len(wanted)} bytes differ, the first at {at}: "
        f"expected {_byte(wanted[at])}, found {_byte(found[at])}"
    )


def _size(data: bytes | None) -> str:
    return "a miss" if data is None else f"{len(data)} bytes"


def _byte(value: int) -> str:
    return f"{value:#04x}" + (" (untouched)" if value == POISON else "")
