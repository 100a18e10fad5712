"""Checks that a plugin cannot corrupt, hang or leak. See docs/conformance.md."""

from xferkit_conformance.report import Report, Result
from xferkit_conformance.runner import check, rules, run

__all__ = ["Report", "Result", "check", "rules", "run"]
