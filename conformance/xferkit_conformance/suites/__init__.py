"""Every rule, in the order in which they run. docs/contracts.md states each under its name."""

from xferkit_conformance.rule import DECLARED
from xferkit_conformance.suites import (  # noqa: F401  # Importing a module declares its rules.
    connector,
    connector_faults,
    control,
    staging,
    storage,
    storage_capabilities,
    storage_listing,
    write,
)

_ORDER = ("storage.", "staging.", "write.", "reservation.", "notify.", "connector.")
RULES = {rule.name: rule for start in _ORDER for rule in DECLARED if rule.name.startswith(start)}
