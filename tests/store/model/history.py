"""Which values a key may have, given the calls that were made."""

import itertools
import math

import attrs


@attrs.define(eq=False)
class Call:
    """Its times are steps of one clock. It ends when it is seen to be done, which may be late."""

    kind: str
    user: object
    keys: list
    # What a save stores under each key.
    versions: dict
    start: int
    end: float = math.inf
    # The keys whose older values it has replaced or removed, by its own account.
    replaced: set = attrs.Factory(set)


class History:
    def __init__(self):
        self.calls = []
        self.now = itertools.count().__next__

    def begin(self, kind, user, keys, versions=None):
        self.calls.append(Call(kind, user, list(keys), versions or {}, self.now()))
        return self.calls[-1]

    def may_be_current(self, key, load):
        """The versions whose save had not ended before a change that ended before this load."""
        calls = [call for call in self.calls if key in call.keys]
        changes = [call for call in calls if key in call.replaced and call.end < load.start]
        since = max((change.start for change in changes), default=-1)
        return {call.versions[key] for call in calls if call.versions and call.end > since}
