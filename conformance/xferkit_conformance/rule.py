"""What a rule is, and the ways in which one ends."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from xferkit_conformance.trial import Trial

Body = Callable[["Trial"], None]

# Each hook, and the config key that selects a plugin for it.
KEYS = {
    "storage": "storage",
    "staging": "staging",
    "write": "transport",
    "reservation": "reservation",
    "notify": "notify",
}


class Failure(Exception):
    """The plugin broke the rule. The message is what was seen."""


class Raised(Failure):
    """A call into the plugin raised its `__cause__`. Some rules allow that."""


class Skip(Exception):
    """The rule does not apply. The message says why."""


@attrs.frozen
class Rule:
    name: str
    body: Body
    hooks: tuple[str, ...]
    # A capability that the plugin's object must have, such as `xferkit.Evicting`.
    needs: type | None
    # Whether it fills the store, and so needs a scratch area with a small capacity.
    fills: bool


class Suite:
    """The rules whose names start with one word."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rules: list[Rule] = []

    def rule(
        self,
        name: str,
        *,
        hooks: Sequence[str] = (),
        needs: type | None = None,
        fills: bool = False,
    ) -> Callable[[Body], Body]:
        def add(body: Body) -> Body:
            applies = tuple(hooks or [self.name])
            self.rules.append(Rule(f"{self.name}.{name}", body, applies, needs, fills))
            return body

        return add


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
