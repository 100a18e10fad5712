"""Every rule, in the order in which they run. docs/contracts.md states each under its name."""

from xferkit_conformance.suites import storage, storage_extras

RULES = {rule.name: rule for suite in (storage.suite, storage_extras.suite) for rule in suite.rules}
