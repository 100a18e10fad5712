"""The shape of an engine's KV cache, and what follows from it for any prompt."""

import math
from collections.abc import Callable, Sequence

from xferkit.prefix import spans
from xferkit.prefix.groups import Group, GroupKind, has_state
from xferkit.prefix.shards import Topology, record_suffixes


class Geometry:
    """Once it is set up its methods only calculate, so any thread may call them."""

    def __init__(
        self,
        groups: Sequence[Group],
        topology: Topology,
        block_bytes: Sequence[int],
        skipped_tokens: Callable[[int, int], int],
        *,
        lookahead: int = 0,
        chunk_alignment: int = 1,
        match_tokens: int | None = None,
    ) -> None:
        """`block_bytes` has the size of each group's block, on the rank where it is largest.
        `skipped_tokens(group, tokens)` says how many of so many tokens that group no longer needs.
        A drafter's KV for a token depends on the `lookahead` tokens after it too. Each chunk of a
        prefill must start at a multiple of `chunk_alignment`."""
        self.groups, self.topology, self.lookahead = groups, topology, lookahead
        self._skipped_tokens, self._chunk_alignment = skipped_tokens, chunk_alignment
        self.has_state = has_state(groups)
        self.uses_spans = [
            spans.span_width(group) > 1 and nbytes <= spans.MAX_SMALL_BLOCK_BYTES
            for group, nbytes in zip(groups, block_bytes, strict=True)
        ]
        self.shardings = [topology.shardings(one) for one in range(len(groups))]
        # No load covers a prompt's last token, which is computed for its logits, or any token whose
        # draft KV depends on the answer.
        self.always_computed = max(lookahead, 1)
        if chunk_alignment > 1:
            self.always_computed = 2  # One token alone would go through a decode's kernels.
        self.stored_groups = tuple(one for one, group in enumerate(groups) if group.stored)
        self.full_groups = [one for one in self.stored_groups if groups[one].kind is GroupKind.FULL]
        self.sparse_groups = [one for one in self.stored_groups if one not in self.full_groups]
        self.step_tokens = math.gcd(*(groups[one].block_size for one in self.stored_groups))
        # A hit ends at a multiple of `match_tokens`. Unless the engine can match part of a block,
        # that is `hit_tokens`, where a block of every group ends.
        self.hit_tokens = math.lcm(*(group.block_size for group in groups))
        self.match_tokens = match_tokens or self.hit_tokens
        # The ranks on the host that looks keys up. If there are none, it looks for all ranks.
        self.near_ranks: tuple[int, ...] = ()

    def store_blocks_singly(self) -> None:
        """Call it before the first request. Spans that others have stored are still found."""
        self.uses_spans = [False] * len(self.groups)

    def suffixes(self, group: int, shards: int) -> tuple[str, ...]:
        """The records of a value that a lookup asks for: those of this host's ranks. Another host
        answers for its own when it loads them, and the request computes what it lacks."""
        return record_suffixes(self.topology, group, shards, self.near_ranks)

    def hit_within(self, tokens: int) -> int:
        """The most tokens, up to so many, at which a hit can end."""
        return tokens - tokens % self.match_tokens

    def needed(self, group: int, local: int, tokens: int) -> range:
        """The blocks that take a request from `local` computed tokens to `tokens`."""
        own = self.groups[group]
        if own.kind is GroupKind.RING:
            return range(1)
        start = max(self._skipped_tokens(group, tokens), local if own.stored else 0)
        return range(start // own.block_size, -(-tokens // own.block_size))

    def handed_tokens(self, prompt_tokens: int) -> int:
        """How much of a prompt goes from prefill to decode."""
        tokens = max(prompt_tokens - self.always_computed, 0)
        return tokens - tokens % self._chunk_alignment
