"""What the two tables need to know of an engine's request."""

from typing import Protocol, TypeVar


class HandedRequest(Protocol):
    """A live view, which the tables only read."""

    # How much of its prompt goes from prefill to decode, and how much the engine's own cache has.
    handed_tokens: int
    local: int

    @property
    def handed_digest(self) -> str | None:
        """What both instances know its prompt by. None if that is not known."""

    @property
    def awaits_digest(self) -> bool:
        """Whether it has no digest yet, but may get one."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def is_queued(self) -> bool: ...

    @property
    def has_finished(self) -> bool: ...


R = TypeVar("R", bound=HandedRequest)
