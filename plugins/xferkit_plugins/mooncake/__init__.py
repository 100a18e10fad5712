"""Writes with the Mooncake Transfer Engine, and stores in Mooncake Store."""

import xferkit
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.options import Options
from xferkit_plugins.mooncake.transport import MooncakeTransport

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(xferkit.Reporting,), locks_memory=lambda options: options.protocol == "rdma"
)


def check() -> None:
    environment.load("engine")


@xferkit.hookimpl
def xferkit_write(options: Options) -> xferkit.Transport:
    return MooncakeTransport(options)


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    from xferkit_plugins.mooncake.store import MooncakeStorage

    return MooncakeStorage(options)
