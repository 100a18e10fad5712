"""What the core asks of the objects that plugins return. A method's docstring is its contract.

A *capability* is a further protocol that such an object may follow. A plugin lists those that it
offers in its `Traits`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import attrs


class _Current(int):
    """Tells a plugin that copied this constant from one that wrote a number of its own."""


# A plugin's module states the version that it was written for, as in `CONTRACT = 2`. Each version
# only adds to the one before, so the core accepts them all.
CONTRACT: int = _Current(2)

# A plugin of version 1 has no traits. It offers one of these by having its methods.
_FOUND_BY_METHODS = frozenset(
    (
        "Allocating",
        "Evicting",
        "Hashing",
        "Lending",
        "Registering",
        "Reporting",
        "Revoking",
        "Sharing",
    )
)


@attrs.frozen(kw_only=True)
class Traits:
    """What the core must know of a plugin. Its module declares them as `TRAITS = Traits(...)`."""

    # The capabilities that its objects offer. None stands for a plugin of version 1.
    capabilities: tuple[type, ...] | None = ()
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
        if self.capabilities is None:
            declared = capability.__name__ in _FOUND_BY_METHODS
        else:
            declared = capability in self.capabilities
        return declared and isinstance(plugin_object, capability)


def traits_of(module: object) -> Traits:
    if isinstance(traits := getattr(module, "TRAITS", None), Traits):
        return traits
    # `CONTRACT = xferkit.CONTRACT` meant 1 when it was written, and must go on working.
    version = getattr(module, "CONTRACT", 1)
    return Traits(capabilities=None if version == 1 or version is CONTRACT else ())


@runtime_checkable
class Reporting(Protocol):
    """A capability of any plugin's object."""

    def stats(self) -> Mapping[str, str | int | float]:
        """Facts for `Connector.stats()`, such as the path really in use. Never waits for I/O."""
