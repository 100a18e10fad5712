"""Stores on 3FS through its I/O rings. Tested only against a stand-in, never on real 3FS."""

import xferkit
from xferkit_plugins.hf3fs import mount
from xferkit_plugins.hf3fs.client import Hf3fsClient
from xferkit_plugins.hf3fs.storage import Hf3fsStorage, Options

__all__ = ["Hf3fsClient"]

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Allocating, xferkit.Evicting, xferkit.Reporting))


def check() -> None:
    mount.binding()


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    return Hf3fsStorage(options)
