import re

import pytest

import xferkit_conformance as conformance
from tests.conformance import broken

CASES = [
    pytest.param(name, fault, id=name, marks=[pytest.mark.gpu] if fault.gpu else [])
    for name, fault in broken.load().items()
]


@pytest.mark.parametrize(("name", "fault"), CASES)
def test_a_broken_plugin_fails_the_rule_meant_for_it(faulty, name, fault):
    # A short deadline saves time, but on a busy host it may end the rule before the fault does.
    for timeout in (0.5, 3, 10) if fault.slow else (10,):
        report = conformance.run(name, only=[fault.rule], timeout=timeout)
        (result,) = report.results
        assert result.outcome == "failed" and not report.passed, result
        if re.search(fault.seen, result.seen):
            return
    pytest.fail(str(result))
