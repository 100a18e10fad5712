"""The names that `xferkit` exports, spelt out for type checkers and editors."""

from xferkit.config import Config
from xferkit.connector import Connector
from xferkit.contracts import CONTRACT, Reporting, Traits
from xferkit.contracts.push import (
    MAX_MESSAGE_BYTES,
    Channel,
    Extent,
    Multiplexing,
    Notify,
    Reservation,
    Revoking,
    Sharing,
    Transport,
)
from xferkit.contracts.staging import Copy, Fence, Hashing, Queueing, Staging
from xferkit.contracts.storage import (
    Allocating,
    Bounded,
    Evicting,
    Expiring,
    Immediate,
    Lending,
    Listing,
    Registering,
    Reordering,
    Storage,
)
from xferkit.errors import (
    ConfigError,
    DeadlineExceeded,
    InputError,
    TransferError,
    Unavailable,
    XferkitError,
)
from xferkit.hookspecs import hookimpl
from xferkit.metrics import Metrics
from xferkit.options import Seconds, Size, option
from xferkit.push.driver.sender import Ticket
from xferkit.regions import Region, Slot, checksum
from xferkit.registry import installed_plugins, open_plugin
from xferkit.runtime.address import Address
from xferkit.runtime.backoff import backoff
from xferkit.runtime.future import Operation
from xferkit.runtime.threads import Threads
from xferkit.store.directory.directory import RecordDirectory
from xferkit.store.eviction.history import UseHistory
from xferkit.store.tag import Tag
from xferkit.values import Blocks, PagedCache, Piece, Pieces

__all__ = [
    "CONTRACT",
    "MAX_MESSAGE_BYTES",
    "Address",
    "Allocating",
    "Blocks",
    "Bounded",
    "Channel",
    "Config",
    "ConfigError",
    "Connector",
    "Copy",
    "DeadlineExceeded",
    "Evicting",
    "Expiring",
    "Extent",
    "Fence",
    "Hashing",
    "Immediate",
    "InputError",
    "Lending",
    "Listing",
    "Metrics",
    "Multiplexing",
    "Notify",
    "Operation",
    "PagedCache",
    "Piece",
    "Pieces",
    "Queueing",
    "RecordDirectory",
    "Region",
    "Registering",
    "Reordering",
    "Reporting",
    "Reservation",
    "Revoking",
    "Seconds",
    "Sharing",
    "Size",
    "Slot",
    "Staging",
    "Storage",
    "Tag",
    "Threads",
    "Ticket",
    "Traits",
    "TransferError",
    "Transport",
    "Unavailable",
    "UseHistory",
    "XferkitError",
    "backoff",
    "checksum",
    "hookimpl",
    "installed_plugins",
    "open_plugin",
    "option",
]
