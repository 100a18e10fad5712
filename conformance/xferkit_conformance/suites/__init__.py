"""Every rule, in the order in which they run."""

from xferkit_conformance.rule import DECLARED
from xferkit_conformance.suites import (  # noqa: F401  # Importing a module declares its rules.
    connector,
    control,
    staging,
    staging_packing,
    storage,
    storage_capabilities,
    storage_faults,
    storage_listing,
    storage_ranking,
    storage_uses,
    write,
)

_ORDER = ("storage.", "staging.", "write.", "reservation.", "notify.", "connector.")
RULES = {rule.name: rule for start in _ORDER for rule in DECLARED if rule.name.startswith(start)}
