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

    @property
    def statement(self) -> str:
        """What must hold. It is the docstring of the rule's body."""
        return " ".join((self.body.__doc__ or "").split())


DECLARED: list[Rule] = []


def rule(
    *names: str, hooks: Sequence[str] = (), needs: type | None = None, fills: bool = False
) -> Callable[[Body], Body]:
    """Declares a rule under each name. Without `hooks`, it is for the hook that starts its name."""

    def declare(body: Body) -> Body:
        for name in names:
            applies = tuple(hooks or [name.partition(".")[0]])
            DECLARED.append(Rule(name, body, applies, needs, fills))
        return body

    return declare
