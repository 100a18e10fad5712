"""The five hooks. Each is a factory: it takes the plugin's options, an instance of its `Options`
class, and returns a new object that owns its resources. One that cannot run raises `Unavailable`.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from xferkit.contracts.push import Notify, Reservation, Transport
    from xferkit.contracts.staging import Staging
    from xferkit.contracts.storage import Storage

hookspec = pluggy.HookspecMarker("xferkit")
hookimpl = pluggy.HookimplMarker("xferkit")

# The config key that selects a plugin for each hook.
HOOKS = {
    "reservation": "xferkit_reservation",
    "transport": "xferkit_write",
    "notify": "xferkit_notify",
    "storage": "xferkit_storage",
    "staging": "xferkit_staging",
}


@hookspec(firstresult=True)
def xferkit_reservation(options: Any, secret: str | None) -> Reservation:
    """Carries reserve, renew and cancel requests, and their replies.

    A plugin may leave `secret` out, since the core authenticates each message. With it, a plugin
    can keep strangers from connecting at all. The same holds for `xferkit_notify`.
    """


@hookspec(firstresult=True)
def xferkit_write(options: Any) -> Transport:
    """Writes extents into memory that a peer has granted."""


@hookspec(firstresult=True)
def xferkit_notify(options: Any, secret: str | None) -> Notify:
    """Carries "written" and "abandoned" notices one way."""


@hookspec(firstresult=True)
def xferkit_storage(options: Any, read_only: bool) -> Storage:
    """Finds, reads, writes and deletes records by name.

    A plugin may leave `read_only` out. If that is true, the core only looks records up and reads
    them, and the plugin should change nothing as it opens, since it may have no right to.
    """


@hookspec(firstresult=True)
def xferkit_staging(options: Any) -> Staging:
    """Gathers values into slots and scatters them back, in stream order."""
