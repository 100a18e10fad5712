"""What a rule is."""

from collections.abc import Callable, Sequence

import attrs

from xferkit_conformance.trial import Trial

Body = Callable[[Trial], None]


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
