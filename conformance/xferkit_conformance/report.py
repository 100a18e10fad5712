"""What a run found."""

from typing import Literal
from xml.etree import ElementTree

import attrs

Outcome = Literal["passed", "failed", "skipped"]


@attrs.frozen
class Result:
    rule: str
    outcome: Outcome
    # What broke the rule, or why it was skipped.
    seen: str = ""
    seconds: float = 0.0
    # For a failure: the command that runs this rule alone, and the end of what the plugin printed.
    repeat: str = ""
    output: str = ""
    # For a failure: what else may explain it.
    hint: str = ""

    def __str__(self) -> str:
        lines = [f"{self.rule} {self.outcome}" + (f": {self.seen}" if self.seen else "")]
        if self.output:
            lines += ["  output:", *(f"    {line}" for line in self.output.splitlines())]
        if self.repeat:
            lines.append(f"  repeat: {self.repeat}")
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


@attrs.frozen
class Report:
    plugin: str
    seed: int
    results: tuple[Result, ...]
    # The reason for each hook that cannot run here. All its rules are skipped.
    unavailable: dict[str, str]
    # True if no rule failed, some rule passed, and every hook that was asked for by name could run.
    passed: bool

    def count(self, outcome: Outcome) -> int:
        return [result.outcome for result in self.results].count(outcome)

    def __str__(self) -> str:
        """Each failure, and the totals."""
        parts = [str(result) for result in self.results if result.outcome == "failed"]
        parts += [
            f"The {hook} hook was not checked: {why}" for hook, why in self.unavailable.items()
        ]
        passed, failed, skipped = self.count("passed"), self.count("failed"), self.count("skipped")
        verdict = (
            "PASSED" if self.passed else "FAILED" if passed + failed else "FAILED, nothing ran"
        )
        totals = f"{passed} passed, {failed} failed, {skipped} skipped"
        return "\n\n".join([*parts, f"{self.plugin}: {verdict} ({totals})"])

    def junit(self) -> str:
        """The results as JUnit XML."""
        results = list(self.results)
        if not self.passed and not self.count("failed"):
            results.append(Result("run.complete", "failed", str(self)))
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=_legal(f"xferkit conformance {self.plugin}"),
            tests=str(len(results)),
            failures=str([result.outcome for result in results].count("failed")),
            errors="0",
            skipped=str(self.count("skipped")),
            time=f"{sum(result.seconds for result in results):.3f}",
        )
        for result in results:
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=_legal(self.plugin),
                name=result.rule,
                time=f"{result.seconds:.3f}",
            )
            if result.outcome != "passed":
                tag = "failure" if result.outcome == "failed" else "skipped"
                detail = ElementTree.SubElement(case, tag, message=_legal(result.seen))
                detail.text = _legal(str(result))
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"


def _legal(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
