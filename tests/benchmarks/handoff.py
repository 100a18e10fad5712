"""A prefill and a decode server of real vLLM over `mooncake`, beside vLLM's MooncakeConnector."""

import contextlib
import functools
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from xferkit.tools.bench.harness import BenchSetup, Case
from xferkit.tools.bench.servers import LocalServer, ServerGroup, free_port, kv_config, require_vllm
from xferkit.tools.bench.vllm import random_prompt, time_request


def cases(setup: BenchSetup) -> Iterator[Case]:
    require_vllm()
    fleet = ServerGroup(setup.model, setup.scratch, module="tests.benchmarks._serve")
    with contextlib.closing(fleet):
        yield from _handover(setup, fleet)


def _handover(setup: BenchSetup, fleet: ServerGroup) -> Iterator[Case]:
    options = {"protocol": "tcp", **setup.config.get("mooncake", {})}
    own, bootstrap = free_port(), free_port()
    ours = {"transport": "mooncake", "mooncake": options, "peers": ["127.0.0.1"]}
    ours["insecure"] = setup.config.get("insecure", False)
    theirs = {"mooncake_protocol": options["protocol"]}
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}

    @functools.cache
    def servers() -> list[LocalServer]:
        fleet.serve(kv_config("XferkitConnector", "kv_producer", listen=f"127.0.0.1:{own}", **ours))
        fleet.serve(kv_config("XferkitConnector", "kv_consumer", listen="127.0.0.1:0", **ours))
        producer = kv_config("MooncakeConnector", "kv_producer", **theirs) | {"engine_id": "p"}
        fleet.serve(producer, **env)
        fleet.serve(kv_config("MooncakeConnector", "kv_consumer", **theirs), **env)
        return fleet.ready()

    def turn(first: int, where: Mapping[str, object]) -> float:
        """Both halves at once, as each connector's own proxy sends them."""
        prefill, decode = servers()[first : first + 2]
        prompt, name = random_prompt(), {"transfer_id": uuid.uuid4().hex}
        with ThreadPoolExecutor(1) as beside:

            def ask(decode: LocalServer) -> None:
                offer = {"do_remote_decode": True, "do_remote_prefill": False, **name}
                beside.submit(prefill.complete, prompt, 1, kv_transfer_params=offer)
                want = {"do_remote_decode": False, "do_remote_prefill": True, **name, **where}
                decode.complete(prompt, 1, kv_transfer_params=want)

            return time_request(decode, True, ask)

    here = {"remote_host": "127.0.0.1", "remote_port": own}
    there = {"remote_bootstrap_addr": f"http://127.0.0.1:{bootstrap}", "remote_engine_id": "p"}
    yield Case(
        "first token from a prefill and decode pair",
        0,
        {"xferkit": lambda: turn(0, here), "vLLM's MooncakeConnector": lambda: turn(2, there)},
    )
