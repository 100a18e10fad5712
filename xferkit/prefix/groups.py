"""A KV group: the layers of a model that keep their KV alike, and share one table of blocks."""

import enum
from collections.abc import Iterable

import attrs


class GroupKind(enum.Enum):
    # The values are part of stored keys.
    FULL = "full attention"
    WINDOW = "windowed attention"
    STATE = "recurrent state"
    RING = "circular buffer"


@attrs.frozen
class Group:
    kind: GroupKind
    # The tokens of a block, over all the ranks that share them out under context parallelism.
    block_size: int
    # If not, the engine rebuilds it after a hit, or has no need of it. Only a hand-off moves it.
    stored: bool


def has_state(groups: Iterable[Group]) -> bool:
    """Whether some KV cannot be wound back to an earlier token."""
    return any(group.kind is GroupKind.STATE or not group.stored for group in groups)
