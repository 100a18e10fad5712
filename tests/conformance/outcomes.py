import torch

# The last two need a server.
FAULTS = ["storage.outage", "storage.late-writes", "storage.refusals", "storage.late-requests"]
USES = ["storage.uses-listed", "storage.uses-renew"]


def assert_conforms(report, must_pass=()):
    """It passed, and skipped only what needs a capability or server that it lacks, or a GPU."""
    assert report.passed and not report.unavailable, str(report)
    reasons = ("needs the capability", "needs staging for cuda", "needs a server")
    reasons += () if torch.cuda.is_available() else ("needs a CUDA device",)
    for result in report.results:
        assert result.outcome == "passed" or result.seen.startswith(reasons), str(result)
    assert set(must_pass) <= {one.rule for one in report.results if one.outcome == "passed"}
