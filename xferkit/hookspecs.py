"""A plugin's whole interface: five hooks, and the names that `Plugin` lists.

Each hook is a factory: it takes the plugin's options, an instance of its `Options` class, and
returns a new object that owns its resources. One that cannot run raises `Unavailable`. What the
objects must do is in `xferkit.contracts`.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import attrs
import pluggy

from xferkit.contracts import Traits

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

CONTRACT_VERSION = 2

Table = Mapping[str, Any]


@attrs.frozen
class _NoOptions:
    pass


@attrs.frozen(kw_only=True)
class Plugin:
    """All that a plugin's module may define beside its hooks. The core reads nothing else from it.

    CONTRACT
        The version that it was written for. Only a module with `TRAITS` may leave it out.
    TRAITS
        Its capabilities, and what else the core must know of it.
    Options
        An attrs class whose fields are made with `xferkit.option`.
    check()
        Raises `Unavailable` if this machine lacks something that it needs.
    scratch(table, label)
        A context manager for an area in which the suite, the doctor and the benchmarks may write.
        It takes the options as they were written and a label that is unique to the run, and yields
        the options to change. Without it, each option with the role "directory" is moved.
    exists(options)
        For `Listing` storage that is made when it is first opened: whether it has been made.
    remove(options)
        For `Listing` storage that holds its room even when empty: frees it, and gives the bytes.
        It raises if the storage is in use.
    """

    CONTRACT: int = CONTRACT_VERSION
    TRAITS: Traits = Traits()
    Options: type = _NoOptions
    check: Callable[[], None] = lambda: None
    scratch: Callable[[Table, str], AbstractContextManager[Table]] | None = None
    exists: Callable[[Any], bool] = lambda options: True
    remove: Callable[[Any], int] | None = None

    @classmethod
    def of(cls, module: object) -> Plugin:
        defined = [name for name in attrs.fields_dict(cls) if hasattr(module, name)]
        return cls(**{name: getattr(module, name) for name in defined})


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
