"""Stores on 3FS through its I/O rings. Tested only against a stand-in, never on real 3FS.

The 3FS daemon on each host moves bytes between files and shared memory that was registered with it.
It takes requests through rings, and cannot cancel one. A `MountSession` holds all that ends with
one run of the daemon. `Hf3fsStorage` puts a `RecordDirectory` on top, and makes a new session after
a restart. `Hf3fsClient` is a separate tool for tensors at offsets of one file.

Some calls of the binding hold the GIL until the daemon answers, so the storage runs in a helper
process. There the daemon knows only the helper's own buffer. It may go on writing after the helper
has died, and must then find nothing that is still in use.
"""

from typing import TYPE_CHECKING, Any

import xferkit
from xferkit_plugins.hf3fs import mount
from xferkit_plugins.hf3fs.storage import Hf3fsStorage, Options

if TYPE_CHECKING:
    from xferkit_plugins.hf3fs.client import Hf3fsClient

__all__ = ["Hf3fsClient"]

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(
        xferkit.Allocating,
        xferkit.Bounded,
        xferkit.Evicting,
        xferkit.Expiring,
        xferkit.Listing,
        xferkit.Reporting,
    ),
    helper=True,
)


def check() -> None:
    mount.binding()


def exists(options: Options) -> bool:
    return xferkit.RecordDirectory.exists(options.path)


@xferkit.hookimpl
def xferkit_storage(options: Options, read_only: bool) -> xferkit.Storage:
    return Hf3fsStorage(options, read_only)


def __getattr__(name: str) -> Any:
    """The client needs torch, which a helper process must not import."""
    if name != "Hf3fsClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from xferkit_plugins.hf3fs.client import Hf3fsClient

    return Hf3fsClient
