"""What both halves know of their instance: its config, its role and its ports."""

from typing import Any

from xferkit import config
from xferkit.connector import Connector
from xferkit.errors import ConfigError
from xferkit.registry import Registry
from xferkit.vllm.setup import Setup, join, split


class Instance:
    def __init__(self, vllm_config: Any) -> None:
        self.vllm_config = vllm_config
        transfer, parallel = vllm_config.ec_transfer_config, vllm_config.parallel_config
        self.produces: bool = transfer.is_ec_producer
        self.consumes: bool = transfer.is_ec_consumer
        if not (self.produces or self.consumes):
            raise ConfigError(
                f"XferkitECConnector does not know the ec_role {transfer.ec_role!r}. "
                "Choose from: ec_producer, ec_consumer, ec_both."
            )
        self._values = config.merge_file(transfer.ec_connector_extra_config or {})
        if self._values.get("transport") and self.consumes:
            self._values.setdefault("listen", join(transfer.ec_ip, transfer.ec_port))
        self.setup = Setup(self._values)
        self.settings = self.setup.settings
        self.receives = bool(self.settings.transport) and self.consumes
        # vLLM's V1 model runner calls no connector on a step without tokens, so a worker could
        # never fetch for a request that waits. There the scheduler half fetches, as one shard.
        self.workers_fetch: bool = getattr(vllm_config, "use_v2_model_runner", True)
        self.shards: int = parallel.tensor_parallel_size if self.workers_fetch else 1
        self._first_port = parallel.data_parallel_index * (parallel.tensor_parallel_size + 1)
        self._refuse_unworkable()

    @property
    def address(self) -> str:
        """Where a consumer answers producers. Its shards listen on the ports that follow."""
        return self.setup.ports(self._first_port)["listen"]

    def open(self, shard: int | None) -> Connector:
        """A connector that receives that shard's pushes, or none."""
        ports: dict[str, Any] = {"listen": None}
        if self.receives and shard is not None:
            ports = self.setup.ports(self._first_port + 1 + shard)
        hold_timeout = self.settings.hold_timeout or self.settings.handoff_timeout
        return self.setup.open(**ports, hold_timeout=hold_timeout)

    def open_reservation(self) -> Any:
        return Registry(self._values).open("reservation", self.settings.reservation)

    def _refuse_unworkable(self) -> None:
        model, parallel = self.vllm_config.model_config, self.vllm_config.parallel_config
        if not model.multimodal_config or model.is_encoder_decoder:
            raise ConfigError(
                f"XferkitECConnector needs a model whose encoder outputs vLLM caches, and "
                f"{model.model} has none. Remove --ec-transfer-config."
            )
        if not (
            model.multimodal_config.mm_processor_cache_gb
            or self.vllm_config.cache_config.enable_prefix_caching
        ):
            raise ConfigError(
                "with neither a processor cache nor prefix caching, vLLM numbers media in place of "
                "hashing them, so two instances would give different images one name. Set "
                "--mm-processor-cache-gb above 0."
            )
        if (
            parallel.prefill_context_parallel_size > 1
            or parallel.distributed_executor_backend == "external_launcher"
        ):
            raise ConfigError(
                "XferkitECConnector supports neither prefill context parallelism nor the "
                "external_launcher executor. Run with another parallel layout or executor."
            )
        if self.settings.transport and not self.consumes and not self.settings.peers:
            raise ConfigError(
                "with a transport, list under peers the consumers that this instance may push to."
            )
        if self.receives and not 0 < (split(self.address)[1] or 0) <= 65535 - self.shards:
            raise ConfigError(
                f"a consumer needs a fixed port for producers to find it, and the {self.shards} "
                f"after it, but it has {self.address!r}. Set listen to HOST:PORT."
            )
