"""The worker half: carries out commands on one rank, and reports how they ended."""

from collections.abc import MutableMapping

import torch

from xferkit import Connector
from xferkit.vllm.encoder.commands import (
    EncoderCommands,
    EncoderReport,
    Fetch,
    FetchResult,
    Install,
    Publish,
    Release,
    Withdraw,
)
from xferkit.vllm.encoder.holder import Holder
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.encoder.publisher import Publisher
from xferkit.vllm.encoder.weights import EncoderWeights
from xferkit.vllm.metrics import Deltas
from xferkit.vllm.startup import log_tiers

Cache = MutableMapping[str, torch.Tensor]


class EncoderWorker:
    def __init__(self, instance: EncoderInstance, rank: int | None) -> None:
        """`rank` is None on a later pipeline stage, which has no encoder."""
        self._instance = instance
        self._rank = rank
        self._connector: Connector | None = None
        self._holder: Holder | None = None
        self._publisher: Publisher | None = None
        self._weights: EncoderWeights | None = None
        self._report = EncoderReport([], [])
        self._cache: Cache = {}
        self._last: EncoderCommands | None = None
        self._busy = False
        self.deltas = Deltas(
            f"{rank}", lambda: self._connector.stats() if self._connector else None
        )

    def start(self) -> None:
        """Opens pools and ports, so that a plugin that cannot run stops the start."""
        if self._weights or self._rank is None:
            return
        instance, settings = self._instance, self._instance.settings
        self._weights = EncoderWeights(instance.vllm_config, settings.weights_id, self._rank)
        # Every rank of a producer has the whole output, so only the first publishes it.
        publishes = instance.produces and self._rank == 0
        if not (publishes or instance.fetches):
            return
        sample = torch.empty(1, device=instance.vllm_config.device_config.device)
        self._connector = connector = instance.open(self._rank)
        if settings.tiers and self._rank == 0:
            log_tiers("encoder outputs", instance.setup.config, connector.stats())
        if instance.fetches:
            self._holder = Holder(connector, instance, sample.device)
        if publishes:
            connector.prepare([sample])
            self._publisher = Publisher(connector, instance.vllm_config)

    def carry_out(self, commands: EncoderCommands, cache: Cache) -> None:
        """An instance with both roles comes here twice a step."""
        self._cache = cache
        self.start()
        if commands is self._last or not (weights := self._weights):
            return
        self._last = commands
        self._report.revisions.extend(weights.begin_step(commands, cache))
        if self._publisher and not weights.fit:
            self._publisher.withdraw(None)
        for command in commands.commands:
            match command:
                case Install(job, identifier) if self._holder:
                    cache[identifier] = self._holder.value(job)
                case Fetch() | Publish() if not weights.fit:
                    pass  # The scheduler starts it again, under the right key.
                case Fetch(job, output) if self._holder and not weights.may_fetch(output):
                    self._report.fetched.append((job, FetchResult.MISSING))
                case Fetch() if self._holder:
                    self._holder.fetch(command)
                case Release() if self._holder:
                    self._holder.release(command)
                case Publish() if self._publisher:
                    self._publisher.add(command)
                case Withdraw(request) if self._publisher:
                    self._publisher.withdraw(request)
        if commands.commands:
            self.publish(cache)
            self.deltas.mark()

    def publish(self, cache: Cache) -> None:
        if self._publisher and self._weights:
            self._publisher.publish(cache, self._weights.may_publish)

    def cache_was_reset(self) -> None:
        if self._weights:
            self._weights.cache_was_reset()

    def report(self) -> EncoderReport | None:
        is_idle = bool(self._last and not self._last.computes)
        report, self._report, self._last = self._report, EncoderReport([], []), None
        if self._holder:
            report.fetched.extend(self._holder.poll(self._cache, is_idle=is_idle))
        was_busy, self._busy = self._busy, bool(self._publisher and self._publisher.poll())
        # vLLM has taken this step's stats already, so it is kept going for one more.
        changed = bool(report.fetched or report.revisions) or (was_busy and not self._busy)
        if changed:
            self.deltas.mark()
        return report if changed or self._busy else None

    def close(self) -> None:
        if self._connector:
            self._connector.close()
        if self._holder:
            self._holder.close()
        self._rank = self._weights = self._holder = self._publisher = None
