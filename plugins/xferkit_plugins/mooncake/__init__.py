"""Writes with the Mooncake Transfer Engine, and stores in Mooncake Store."""

import xferkit
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.options import Options
from xferkit_plugins.mooncake.store import MooncakeStorage

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(xferkit.Reporting, xferkit.Touching),
    helper=True,
    locks_memory=lambda options: options.protocol == "rdma",
    # Mooncake binds its listeners to the wildcard address, and has no setting for another.
    open_ports=True,
)


def check() -> None:
    environment.check_installed()


@xferkit.hookimpl
def xferkit_write(options: Options) -> xferkit.Transport:
    # It needs torch, which the storage's helper process must not import.
    from xferkit_plugins.mooncake.transport import MooncakeTransport

    return MooncakeTransport(options)


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    return MooncakeStorage(options)
