"""What both halves know of their instance: its config, its role and its ports."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from xferkit import Address, ConfigError, Connector
from xferkit.vllm.contacts import Card, Contacts
from xferkit.vllm.setup import Setup
from xferkit.vllm.startup import log_peers


class EncoderCard(Card, frozen=True):
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    pool_size: int


class EncoderInstance:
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
        # Outputs wait for their requests in host memory, and a CPU unpacks slowly.
        defaults: dict[str, Any] = {"packing": False}
        if self.consumes:
            defaults["listen"] = str(Address(transfer.ec_ip, transfer.ec_port))
        self.setup = Setup(transfer.ec_connector_extra_config, **defaults)
        self.settings = self.setup.settings
        self.receives = bool(self.settings.transport) and self.consumes
        # Whether an output can come from elsewhere: by a push, or from a store.
        self.fetches = self.receives or bool(self.settings.tiers)
        self.hold_timeout = self.settings.hold_timeout or self.settings.handoff_timeout
        self.ranks: int = parallel.tensor_parallel_size
        lora = vllm_config.lora_config
        self.adapts_encoder = bool(lora and lora.enable_tower_connector_lora)
        self._first_port = parallel.data_parallel_index * (parallel.tensor_parallel_size + 1)
        self._refuse_unworkable()

    @property
    def address(self) -> str:
        """Where a consumer answers producers. Its ranks listen on the ports that follow."""
        return self.setup.config.ports(self._first_port)["listen"]

    def open(self, rank: int) -> Connector:
        """A connector that receives that rank's pushes, if this instance receives any."""
        offset = self._first_port + 1 + rank if self.receives else None
        return self.setup.open(offset, hold_timeout=self.hold_timeout)

    def open_contacts(self, model: Mapping[str, str]) -> Contacts[EncoderCard]:
        identity = {**model, "transport": self.settings.transport or ""}
        card = EncoderCard(identity, self.ranks, self.settings.pool_size)
        return Contacts(self.setup, self._first_port if self.receives else None, card)

    def log_peers(self) -> None:
        config, ranks = self.setup.config, range(self.ranks if self.receives else 0)
        addresses = [config.ports(self._first_port + 1 + rank)["listen"] for rank in ranks]
        log_peers("encoder outputs", config, self.address if self.receives else None, addresses)

    def _refuse_unworkable(self) -> None:
        model, parallel = self.vllm_config.model_config, self.vllm_config.parallel_config
        if not model.multimodal_config or model.is_encoder_decoder:
            raise ConfigError(
                f"XferkitECConnector needs a model whose encoder outputs vLLM caches, and "
                f"{model.model} has none. Remove --ec-transfer-config."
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
        where = Address.parse(self.address, default_host="127.0.0.1")
        if self.receives and not (where and 0 < where.port <= 65535 - self.ranks):
            raise ConfigError(
                f"a consumer needs a fixed port for producers to find it, and the {self.ranks} "
                f"after it, but it has {self.address!r}. Set listen to HOST:PORT."
            )
