"""The names that `xferkit` exports. Each one is a promise to every later release."""

from xferkit.connector import Connector
from xferkit.contracts import CONTRACT, Reporting
from xferkit.contracts.push import (
    MAX_MESSAGE_BYTES,
    Channel,
    Extent,
    Notify,
    Reservation,
    Revoking,
    Sharing,
    Transport,
)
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
from xferkit.push.sending import Ticket
from xferkit.registry import installed_plugins, open_plugin
from xferkit.store.directory import RecordDirectory

__all__ = [
    "CONTRACT",
    "MAX_MESSAGE_BYTES",
    "Allocating",
    "Blocks",
    "Channel",
    "ConfigError",
    "Connector",
    "DeadlineExceeded",
    "Evicting",
    "Extent",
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
    "Revoking",
    "Seconds",
    "Sharing",
    "Size",
    "Slot",
    "Staging",
    "Storage",
    "Ticket",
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
