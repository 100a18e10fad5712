"""What the scheduler half knows of its engine, and the blocks that it holds in it."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from xferkit.errors import ConfigError
from xferkit.vllm import identity
from xferkit.vllm.kv.commands import Commands, RankInfo, Report
from xferkit.vllm.kv.groups import Group, Kind
from xferkit.vllm.kv.shards import Topology


@attrs.define
class _Job:
    blocks: list[Any]
    on_done: Callable[[bool], None]
    unread: int
    undone: int
    failed: bool = False


class Engine:
    """Used on the step thread, but for `needed` and the attributes, which never change."""

    def __init__(
        self,
        vllm_config: Any,
        groups: Sequence[Group],
        manager: Any,
        ranks: Mapping[tuple[int, int], RankInfo],
        model: Mapping[str, str],
    ) -> None:
        self.groups = groups
        self.manager = manager
        infos = [ranks[place] for place in sorted(ranks)]
        self.topology = _topology(vllm_config.parallel_config, infos)
        self.addresses = [info.address for info in infos]
        pages = sorted({pair for info in infos for pair in info.descriptions.items()})
        members = [sorted({n for i in infos for n in i.layers[g]}) for g in range(len(groups))]
        self.identity = {**model, "KV layout": identity.digest([pages, members])}
        self.label = identity.label(vllm_config, model)
        self.has_state = any(group.kind is Kind.STATE for group in groups)
        sizes = [group.block_size for group in groups]
        self.step_tokens, self.hit_tokens = math.gcd(*sizes), math.lcm(*sizes)
        self.commands = Commands(topology=self.topology)
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self.commands.inbound or self.commands.outbound)

    @property
    def held_blocks(self) -> int:
        return sum(len(job.blocks) for job in self._jobs.values())

    @property
    def frees_soon(self) -> bool:
        """Whether a job is all that keeps some block from being free."""
        return any(block.ref_cnt == 1 for job in self._jobs.values() for block in job.blocks)

    def needed(self, group: int, local: int, tokens: int) -> range:
        """The blocks that take a request from `local` computed tokens to `tokens`."""
        size = self.groups[group].block_size
        skipped = self.manager.coordinator.single_type_managers[group].get_num_skipped_tokens(
            tokens
        )
        return range(max(local, skipped) // size, -(-tokens // size))

    def table(self, request: Any) -> Sequence[Sequence[Any]]:
        return self.manager.get_blocks(request.request_id).blocks

    def hold(self, blocks: Iterable[Any]) -> None:
        """A reference of our own: it outlasts a preemption, an abort and a window that moves on."""
        self.manager.block_pool.touch(list(blocks))

    def release(self, blocks: Sequence[Any]) -> None:
        self.manager.block_pool.free_blocks(reversed(blocks))

    def start_job(self, blocks: list[Any], on_done: Callable[[bool], None]) -> int:
        """Holds blocks until every rank has read them. `on_done` learns whether all succeeded."""
        self.hold(blocks)
        job, ranks = next(self._numbers), self.topology.ranks
        self._jobs[job] = _Job(blocks, on_done, ranks, ranks)
        return job

    def take_commands(self) -> Commands:
        commands, self.commands = self.commands, Commands()
        return commands

    def absorb(self, report: Report) -> None:
        for number in report.failed:
            self._jobs[number].failed = True
        for job in map(self._jobs.__getitem__, report.read):
            job.unread -= 1
            if not job.unread:
                self.release(job.blocks)
                job.blocks = []
        for number in report.done:
            job = self._jobs[number]
            job.undone -= 1
            if not job.undone:
                del self._jobs[number]
                job.on_done(not job.failed)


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
