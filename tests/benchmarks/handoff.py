"""The race of `xferkit bench pair`, beside vLLM's MooncakeConnector and xferkit over `mooncake`.

Mooncake listens on every interface, so run it in a network that has only loopback.
"""

import functools
from collections.abc import Iterator, Mapping

from xferkit.tools.bench import pair, pairs
from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.bench.servers import ServerGroup, free_port, kv_config, require_vllm


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    options = {"protocol": "tcp", **setup.config.get("mooncake", {})}
    ours = {**setup.config, "transport": "mooncake", "mooncake": options}
    others = {
        "MooncakeConnector": functools.partial(_of_mooncake, options),
        "xferkit over mooncake": functools.partial(pairs.of_xferkit, ours),
    }
    yield from pair.race(setup, others, module="tests.benchmarks._serve")


def _of_mooncake(options: Mapping[str, str], group: ServerGroup) -> pairs.Pair:
    port = free_port()
    producer, consumer = (
        kv_config("MooncakeConnector", role, mooncake_protocol=options["protocol"])
        for role in pairs.ROLES
    )
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port)}
    prefill = group.serve(producer | {"engine_id": pairs.PREFILL_ID}, **env)
    decode = group.serve(consumer, **env)
    group.ready()
    return pairs.at_once(prefill, decode, {"remote_bootstrap_addr": f"http://127.0.0.1:{port}"})
