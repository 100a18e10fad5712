"""What the core asks of the objects that plugins return. A method's docstring is its contract.

A *capability* is a further protocol that such an object may follow. A plugin lists those that it
offers in its `Traits`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import attrs


@attrs.frozen(kw_only=True)
class Traits:
    """What the core must know of a plugin. Its module declares them as `TRAITS = Traits(...)`."""

    # The capabilities that its objects offer.
    capabilities: tuple[type, ...] = ()
    # Its storage keeps nothing in the process that others need, so it may run in a helper process.
    helper: bool = False
    # Its storage is never shared beyond one host.
    local: bool = False
    # Given its options, whether it locks the memory that it uses, as RDMA does. `ulimit -l` must
    # then allow for the pools.
    locks_memory: Callable[[Any], bool] | None = None
    # It listens on every interface with no authentication, so beyond loopback it needs `insecure`.
    open_ports: bool = False

    def offers(self, plugin_object: object, capability: type[Any]) -> bool:
        """Whether an object that one of the plugin's hooks returned offers this capability."""
        return capability in self.capabilities and isinstance(plugin_object, capability)


@runtime_checkable
class Reporting(Protocol):
    """A capability of any plugin's object."""

    def stats(self) -> Mapping[str, str | int | float]:
        """Facts for `Connector.stats()`, such as the path really in use. Never waits for I/O."""
