"""What the scheduler half knows of its engine, and the blocks that it holds in it."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from xferkit import ConfigError
from xferkit.prefix import spans
from xferkit.prefix.geometry import Geometry
from xferkit.prefix.groups import Group
from xferkit.prefix.shards import Topology
from xferkit.vllm import identity, internals, namespaces
from xferkit.vllm.hashes import digest
from xferkit.vllm.kv.commands import (
    Commands,
    KVReport,
    Outbound,
    Prefix,
    RankInfo,
    Values,
    host_name,
)
from xferkit.vllm.kv.request import RequestState

log = logging.getLogger("xferkit")


@attrs.define
class _RanksJob:
    blocks: list[Any]
    # How many of them are not known to be stored, and so may be held for long.
    new_blocks: int
    on_done: Callable[[bool], None]
    unread: int
    undone: int
    on_read: Callable[[], None] | None
    failed: bool = False


class KVEngine(Geometry):
    """Used on the step thread, but for the methods of `Geometry`."""

    def __init__(
        self,
        vllm_config: Any,
        groups: Sequence[Group],
        manager: Any,
        infos: Sequence[RankInfo],
        model: Mapping[str, str],
        tiers: Sequence[str],
    ) -> None:
        coordinator, partial = manager.coordinator, manager.coordinator.enable_partial_hash_hits
        super().__init__(
            groups,
            _topology(vllm_config.parallel_config, infos),
            [max(sizes) for sizes in zip(*(info.block_bytes for info in infos), strict=True)],
            lambda group, n: coordinator.single_type_managers[group].get_num_skipped_tokens(n),
            lookahead=vllm_config.num_hash_lookahead_tokens,
            chunk_alignment=internals.prefill_alignment(manager.kv_cache_config),
            match_tokens=manager.block_pool.hash_block_size if partial else None,
        )
        self.tiers, self.manager = tiers, manager
        pages = sorted({pair for info in infos for pair in info.descriptions.items()})
        members = [sorted({n for i in infos for n in i.layers[g]}) for g in range(len(groups))]
        self.identity = {**model, namespaces.LAYOUT: digest([pages, members])}
        # The size of each group's block on each rank.
        self.rank_bytes = [info.block_bytes for info in infos]
        self._vllm_config, self._epoch, self.model = vllm_config, "", model
        self._name_keys()
        self.commands = Commands()
        self.locate_ranks(infos)
        self._jobs: dict[int, _RanksJob] = {}
        self._numbers = itertools.count()
        # How many blocks jobs hold, and how many of those are new.
        self.held = self.held_new = 0
        # How many of its ranks the tiers have seen. A replica of another's heads only ever loads.
        hosts, ranks = self.commands.hosts, range(self.topology.ranks)
        self.ranks_in_tier = sum(self.topology.is_first_replica(rank, 0, hosts) for rank in ranks)

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self.commands.inbound or self.commands.outbound)

    @property
    def frees_soon(self) -> bool:
        """Whether a job is all that keeps some block from being free."""
        return any(block.ref_cnt == 1 for job in self._jobs.values() for block in job.blocks)

    @property
    def key_label(self) -> str:
        """How every key starts."""
        return f"kv/{self.namespace.label}/{self._epoch}"

    def locate_ranks(self, infos: Sequence[RankInfo]) -> None:
        """Their places change when the engine is restored from a process checkpoint."""
        self.addresses = [info.address for info in infos]
        hosts, here = tuple(info.host for info in infos), host_name(self._vllm_config)
        self.near_ranks = tuple(rank for rank, host in enumerate(hosts) if host == here)
        self.commands.topology, self.commands.hosts = self.topology, hosts

    def rename_weights(self, model: Mapping[str, str]) -> None:
        self.model = model
        self._rename()

    def start_epoch(self, name: str) -> None:
        """Leaves all that is stored behind."""
        self._epoch = f"{name}-"
        self._rename()

    def values(self, state: RequestState, run: spans.Run, blocks: Sequence[Any]) -> Values:
        assert state.prefixes
        keys = spans.keys_of(run, self.groups[run.group], state.prefixes, self.key_label)
        return Values(run, keys, [block.block_id for block in blocks])

    def prefix(
        self, state: RequestState, placed: Iterable[tuple[spans.Run, Sequence[Any]]]
    ) -> Prefix:
        values = [self.values(state, *pair) for pair in placed]
        return Prefix(values, state.adapter, self.tag_of_salt(state.request.cache_salt))

    def stop_prefill_at(self, request: Any, tokens: int) -> None:
        """State cannot be wound back, so prefill must not see the tokens that decode runs."""
        after = request.all_token_ids[tokens]
        if self.lookahead and after < self._vllm_config.model_config.get_vocab_size():
            # The drafter reads the sampled token in its place, so that must be the same one.
            request.sampling_params = copy.copy(request.sampling_params)
            request.sampling_params.allowed_token_ids = [after]
        hash_block_size = self.manager.block_pool.hash_block_size
        internals.truncate_prompt(request, tokens, hash_block_size, self.lookahead)
        request.max_tokens = 1

    def table(self, request: Any) -> Sequence[Sequence[Any]]:
        return self.manager.get_blocks(request.request_id).blocks

    def hold(self, blocks: Iterable[Any]) -> None:
        """A reference of our own: it outlasts a preemption, an abort and a window that moves on."""
        self.manager.block_pool.touch(list(blocks))

    def release(self, blocks: Sequence[Any]) -> None:
        self.manager.block_pool.free_blocks(reversed(blocks))

    def discard(self, request: Any, sound: int) -> None:
        """Frees a request's blocks. vLLM may have entered some in its cache before they were
        filled, so those past `sound` tokens are taken out of it."""
        unfilled = {
            block.block_id
            for group, blocks in zip(self.groups, self.table(request), strict=True)
            for block in blocks[sound // group.block_size :]
            if not block.is_null and block.ref_cnt == 1
        }
        self.manager.evict_blocks(unfilled)
        self.manager.free(request)
        self.manager.evict_blocks(unfilled)
        request.num_computed_tokens = 0

    def start_job(
        self,
        blocks: list[Any],
        on_done: Callable[[bool], None],
        new_blocks: int | None = None,
        on_read: Callable[[], None] | None = None,
    ) -> int:
        """Holds blocks until every rank has read them, and then calls `on_read`. `on_done` learns
        whether all succeeded."""
        self.hold(blocks)
        job, ranks = next(self._numbers), self.topology.ranks
        new = len(blocks) if new_blocks is None else new_blocks
        self._jobs[job] = _RanksJob(blocks, new, on_done, ranks, ranks, on_read)
        self.held += len(blocks)
        self.held_new += new
        return job

    def hold_until_read(self, number: int, blocks: Sequence[Any]) -> None:
        """Adds blocks to a job, if that is still reading. They are let go after its own."""
        if (job := self._jobs.get(number)) and job.unread:
            self.hold(blocks)
            job.blocks = [*blocks, *job.blocks]
            self.held += len(blocks)

    def tell(
        self,
        command: Callable[[int, list[Prefix]], Outbound],
        prefixes: list[Prefix],
        on_done: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """Sends a command that reads no block."""
        self.commands.outbound.append(command(self.start_job([], on_done), prefixes))

    def drop_job(self, number: int) -> None:
        """For a job that no worker has heard of."""
        self._let_go(self._jobs.pop(number))

    @contextlib.contextmanager
    def without_held_blocks(self) -> Iterator[None]:
        """Jobs let go of their blocks for a moment in which vLLM allocates none."""
        held = [block for job in self._jobs.values() for block in job.blocks]
        self.release(held)
        try:
            yield
        finally:
            self.hold(held)

    def take_commands(self) -> Commands:
        commands, self.commands = self.commands, Commands()
        return commands

    def absorb(self, report: KVReport) -> None:
        for number in report.failed:
            self._jobs[number].failed = True
        for job in map(self._jobs.__getitem__, report.read):
            job.unread -= 1
            if not job.unread:
                self._let_go(job)
        for number in report.done:
            job = self._jobs[number]
            job.undone -= 1
            if not job.undone:
                del self._jobs[number]
                job.on_done(not job.failed)

    def _name_keys(self) -> None:
        self.identity["weights"] = self.model["weights"]
        self.root = digest(self.identity)
        beside_model = {
            namespaces.LAYOUT: self.identity[namespaces.LAYOUT],
            # A key ends with the layers of its stage.
            namespaces.STAGES: digest(self.topology.stages) if self.topology.stages[1:] else "",
            namespaces.RESET: self._epoch,
        }
        self.namespace = identity.namespace(self._vllm_config, "kv", self.model, beside_model)
        tag = functools.partial(identity.tag, self._vllm_config, within=self.namespace)
        self.tag_of_salt = functools.lru_cache(1024)(tag)

    def _rename(self) -> None:
        before = self.namespace
        self._name_keys()
        if self.tiers and self.namespace != before:
            log.info("xferkit's namespace for KV is now %s", self.namespace.name)

    def _let_go(self, job: _RanksJob) -> None:
        self.release(job.blocks)
        self.held -= len(job.blocks)
        self.held_new -= job.new_blocks
        job.blocks = []
        if job.on_read:
            job.on_read()


def _topology(parallel: Any, infos: Sequence[RankInfo]) -> Topology:
    tp = parallel.tensor_parallel_size
    heads = [
        {info.heads[group] for info in infos if info.layers[group]}
        for group in range(len(infos[0].heads))
    ]
    if len(infos) != tp * parallel.pipeline_parallel_size or any(len(one) > 1 for one in heads):
        raise ConfigError(
            "XferkitConnector cannot map ranks that disagree on how the KV cache is split. "
            "Run with another parallel layout or executor, or without the connector."
        )
    stages = tuple(tuple(info.layers) for info in infos[::tp])
    return Topology(tp, stages, tuple(max(one, default=1) for one in heads))
