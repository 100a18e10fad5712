"""The ways in which a rule ends without passing."""

import traceback
from collections.abc import Sequence
from pathlib import Path


class Failure(Exception):
    """The plugin broke the rule. The message is what was seen."""


class Raised(Failure):
    """A call into the plugin raised its `__cause__`. Some rules allow that."""


class Skip(Exception):
    """The rule does not apply. The message says why."""


def expect(condition: object, seen: str) -> None:
    if not condition:
        raise Failure(seen)


def explain(error: BaseException) -> str:
    """An exception, and the innermost line that raised it."""
    text = f"{type(error).__name__}: {error!s:.500}"
    return f"{text} {locate(traceback.extract_tb(error.__traceback__))}".strip()


def locate(frames: Sequence[traceback.FrameSummary]) -> str:
    shown = [f"{Path(one.filename).name}:{one.lineno} in {one.name}" for one in frames[:-4:-1]]
    return f"(at {', from '.join(shown)})" if shown else ""
