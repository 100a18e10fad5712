"""Writes with the Mooncake Transfer Engine, and stores in Mooncake Store."""

import xferkit
from xferkit_plugins.mooncake.options import Options

CONTRACT = 1


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    from xferkit_plugins.mooncake.store import MooncakeStorage

    return MooncakeStorage(options)
