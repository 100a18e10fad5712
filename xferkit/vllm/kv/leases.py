"""What clients have asked to be retained.

A *lease* keeps the values of some requests until a time. vLLM's hints name theirs. That of `retain`
in `kv_transfer_params` is named after its prompt, so the same prompt renews or releases it. A tier
knows only one time for each record, so where leases share a value, it is told the latest.
"""

import functools
import itertools
import time
from operator import itemgetter

from xferkit import MAX_RETAIN_SECONDS
from xferkit.vllm import internals
from xferkit.vllm.kv.commands import Prefix, RetainCommand
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.request import RequestState

# Past so many values, the oldest leases are forgotten. They then end by their time alone.
_MAX_VALUES = 1 << 17

# A salt, and a name. One tenant cannot release another's.
Name = tuple[str | None, str]
# A KV group, and the key of one of its values.
Key = tuple[int, str]


class Leases:
    def __init__(self, engine: KVEngine) -> None:
        self._engine = engine
        # The values of each lease by their keys, head first, and when each lease of a key ends.
        self._values: dict[Name, dict[Key, Prefix]] = {}
        self._ends: dict[Key, dict[Name, float]] = {}
        self._count = 0
        # The requests whose leases begin when they have ended.
        self._asking: set[RequestState] = set()

    def arrived(self, state: RequestState) -> None:
        request = state.request
        released, state.leases = internals.lease_hints(request)
        for name in released:
            for other in self._asking:
                # The samples of one request each bring the same hints.
                is_sibling = other.request.kv_hints == request.kv_hints
                if other.request.cache_salt == request.cache_salt and not is_sibling:
                    other.leases.pop(name, None)
            self._tell(self._forget((request.cache_salt, name)))
        if (seconds := state.wishes.retain) is not None:
            state.leases[""] = min(seconds, MAX_RETAIN_SECONDS)  # No hint has this name.
        if state.leases:
            self._asking.add(state)

    def ended(self, state: RequestState) -> None:
        """Call it when a request has finished, and its saves have too."""
        self._asking.discard(state)
        leases, state.leases = state.leases, {}
        if not (leases and state.prefixes and state.may_save):
            return
        engine, salt, now = self._engine, state.request.cache_salt, time.monotonic()
        prefix = engine.prefix(state, [(run, ()) for run in state.saved])
        values = {
            (own.run.group, key): prefix._replace(values=[own.part(at, at + 1)])
            for own in prefix.values
            for at, key in enumerate(own.keys)
        }
        for given, seconds in leases.items():
            name = (salt, given or state.prefixes.digest(state.prompt_tokens))
            earlier, end = self._values.get(name, {}), now + seconds
            if given and earlier:  # As in vLLM, a hint never shortens a lease.
                end = max(end, self._ends[next(iter(earlier))][name])
            own = self._forget(name) | values
            if seconds and own:
                self._values[name] = own
                self._count += len(own)
                for key in own:
                    self._ends.setdefault(key, {})[name] = end
            self._tell(own)
        while self._count > _MAX_VALUES:
            self._forget(next(iter(self._values)))

    def _forget(self, name: Name) -> dict[Key, Prefix]:
        values = self._values.pop(name, {})
        self._count -= len(values)
        for key in values:
            del self._ends[key][name]
            if not self._ends[key]:
                del self._ends[key]
        return values

    def _tell(self, values: dict[Key, Prefix]) -> None:
        """The tail is told first, since at its bound a tier lets go of what was retained first."""
        now = time.monotonic()
        ends = (max(self._ends[key].values()) if key in self._ends else now for key in values)
        alike = itertools.groupby(zip(ends, values.values(), strict=True), itemgetter(0))
        for end, prefixes in reversed([(end, [one for _, one in own]) for end, own in alike]):
            seconds = min(max(end - now, 0), MAX_RETAIN_SECONDS)
            self._engine.tell(functools.partial(RetainCommand, seconds=seconds), prefixes)
