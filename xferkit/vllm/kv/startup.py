"""What an instance logs at its start."""

from typing import Any

from xferkit import Connector
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.handoff import Handoff
from xferkit.vllm.metrics import log_tiers
from xferkit.vllm.setup import Setup


def log_start(
    vllm_config: Any,
    setup: Setup,
    engine: KVEngine,
    index: Connector | None,
    handoff: Handoff | None,
) -> None:
    if index:
        log_tiers("KV", setup.config, index.stats())
