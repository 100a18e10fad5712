"""What the core asks of the objects that plugins return. A method's docstring is its contract.

A capability is a further protocol here: an object declares it by having its methods.
"""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

# A plugin's module states the version that it was written for as `CONTRACT = 1`.
CONTRACT = 1


@runtime_checkable
class Reporting(Protocol):
    """A capability of any plugin's object."""

    def stats(self) -> Mapping[str, str | int | float]:
        """Facts for `Connector.stats()`, such as the path really in use. Never waits for I/O."""
