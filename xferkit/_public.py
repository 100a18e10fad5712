"""The names that `xferkit` exports. Each one is a promise to every later release."""

from xferkit.connector import Connector
from xferkit.contracts import CONTRACT, Reporting
from xferkit.contracts.push import Notify, Reservation, Transport
from xferkit.contracts.staging import Fence, Hashing, Staging
from xferkit.contracts.storage import Allocating, Evicting, Lending, Registering, Storage
from xferkit.errors import (
    ConfigError,
    DeadlineExceeded,
    InputError,
    TransferError,
    Unavailable,
    XferkitError,
)
from xferkit.hookspecs import hookimpl
from xferkit.memory import Blocks, PagedCache, Piece, Region, Slot, checksum
from xferkit.options import Seconds, Size, option
from xferkit.registry import installed_plugins, open_plugin
from xferkit.store.directory import RecordDirectory

__all__ = [
    "CONTRACT",
    "Allocating",
    "Blocks",
    "ConfigError",
    "Connector",
    "DeadlineExceeded",
    "Evicting",
    "Fence",
    "Hashing",
    "InputError",
    "Lending",
    "Notify",
    "PagedCache",
    "Piece",
    "RecordDirectory",
    "Region",
    "Registering",
    "Reporting",
    "Reservation",
    "Seconds",
    "Size",
    "Slot",
    "Staging",
    "Storage",
    "TransferError",
    "Transport",
    "Unavailable",
    "XferkitError",
    "checksum",
    "hookimpl",
    "installed_plugins",
    "open_plugin",
    "option",
]
