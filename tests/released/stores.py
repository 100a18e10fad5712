"""What `0.1.0-stores.tar.xz` holds: a store directory and a memory tier that release 0.1.0 wrote.

That release made the archive, and no later one may. With its checkout first on PYTHONPATH:

    python tests/released/stores.py tests/released/0.1.0-stores.tar.xz
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import xferkit


def counting(*shape, dtype):
    """It repeats, so the archive is small. Its period divides neither a page nor a record."""
    return (torch.arange(torch.Size(shape).numel()) % 251).to(dtype).reshape(shape)


LAYERS = counting(3, 6, 2, 16, 8, dtype=torch.bfloat16)
BLOCK_IDS = [4, 1]
TENSORS = {
    "small/é": counting(3, 5, dtype=torch.float32),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "transposed": counting(40, 50, dtype=torch.int16).t(),
    "two records": counting((4 << 20) + 9, dtype=torch.uint8),
    "k" * 3000: counting(9, dtype=torch.float8_e4m3fn),
}


def make(archive):
    def anonymous(member):
        member.uname = member.gname = ""
        return member

    values = TENSORS | {"blocks": xferkit.PagedCache(list(LAYERS)).blocks(BLOCK_IDS)}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        tiers = {
            "memory": {"directory": folder, "capacity": "12MiB"},
            "file": {"path": f"{folder}/store"},
        }
        with xferkit.Connector(storage=list(tiers), **tiers) as connector:
            assert all(connector.save(values).result().values())
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(f"{folder}/store", "store", filter=anonymous)
            tar.add(next(Path(folder).glob("xferkit-memory-*")), "segment", filter=anonymous)


if __name__ == "__main__":
    make(sys.argv[1])
