"""The vLLM adapters: the only code that imports vLLM."""

import contextlib


def register() -> None:
    """Makes the connectors known by name. vLLM calls this in every process, maybe twice."""
    from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for factory, name, module in (
        (KVConnectorFactory, "XferkitConnector", "xferkit.vllm.kv.connector"),
        (ECConnectorFactory, "XferkitECConnector", "xferkit.vllm.encoder.connector"),
    ):
        with contextlib.suppress(ValueError):  # Already registered.
            factory.register_connector(name, module, name)
