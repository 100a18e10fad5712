"""What an instance logs at its start."""

import logging
import weakref
from typing import Any

from xferkit import Connector
from xferkit.vllm import identity
from xferkit.vllm.kv import capacity
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.handoff import Handoff
from xferkit.vllm.setup import Setup
from xferkit.vllm.startup import log_peers, log_tiers

log = logging.getLogger("xferkit")


def log_start(
    vllm_config: Any,
    setup: Setup,
    engine: KVEngine,
    index: Connector | None,
    handoff: Handoff | None,
) -> None:
    if handoff:
        log_peers("KV", setup.config, handoff.mailbox.address, [*filter(None, engine.addresses)])
    if not index:
        return
    stats = index.stats()
    _log_capacity(vllm_config, setup, engine, stats)
    log.info("xferkit's namespace for KV is %s", engine.namespace.name)
    # A tier may say that it has nothing to look through.
    filled = [name for name in engine.tiers if not _is_empty(stats["plugins"][name])]
    if survey := identity.survey(vllm_config, setup.config, filled, engine.namespace, engine.model):
        weakref.finalize(index, survey.close)


def _log_capacity(vllm_config: Any, setup: Setup, engine: KVEngine, stats: Any) -> None:
    tokens = min(capacity.PROMPT_TOKENS, vllm_config.model_config.max_model_len)
    step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
    every_rank, slow_tiers = range(engine.topology.ranks), setup.slow_tiers()

    def describe_room(tier: str, nbytes: int | None) -> str:
        ranks = every_rank if tier in slow_tiers else engine.near_ranks or every_rank
        each = capacity.bytes_a_token(engine, ranks, tokens, step_tokens)
        if nbytes is None:
            return f"{int(2**30 / each):,} tokens for each GiB"
        return f"{int(nbytes / each):,} tokens"

    log_tiers("KV", setup.config, stats, describe_room)
    assumptions = [f"prompts of {tokens:,} tokens", "tiers that hold nothing else"]
    if len(engine.near_ranks) < engine.topology.ranks:
        assumptions.append("that the instance's hosts share every tier but host memory")
    if setup.settings.packing and vllm_config.device_config.device_type == "cuda":
        assumptions.append("no packing, which fits about 1.47 times as much bf16, or 1.15 of fp8")
    log.info("xferkit's capacities in tokens assume: %s", "; ".join(assumptions))


def _is_empty(facts: Any) -> bool:
    return bool(facts.get("records") == 0 or facts.get("opened_empty"))
