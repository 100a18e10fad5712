"""Every rule, in the order in which they run. docs/contracts.md states each under its name."""

from xferkit_conformance.suites import (
    connector,
    connector_faults,
    control,
    staging,
    storage,
    storage_capabilities,
    storage_listing,
    write,
)

_SUITES = (
    storage.suite,
    storage_capabilities.suite,
    storage_listing.suite,
    staging.suite,
    write.suite,
    *control.suites,
)
RULES = {
    rule.name: rule
    for suite in (*_SUITES, connector.suite, connector_faults.suite)
    for rule in suite.rules
}
