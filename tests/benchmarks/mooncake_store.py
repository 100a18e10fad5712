"""`mooncake` storage against the raw Store client, on 2 MiB records in another process's memory.

With `mooncake.master` in `--config` and `--may-evict`, it uses that store. Without a master it
starts one, over TCP.
"""

import contextlib
import functools
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xferkit.connector import Connector
from xferkit.errors import InputError, TransferError, Unavailable
from xferkit.registry import Registry
from xferkit.staging.regions import Region
from xferkit.tools.bench.generic.storage import RECORD, Move, Way, through_connector
from xferkit.tools.bench.harness import BenchSetup, Case, require

_RAW_BATCH = 64
_LOOKUPS = 512
_HOLD = """
import sys, mooncake.store
store = mooncake.store.MooncakeDistributedStore()
print(store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[1]), 0, "tcp", "", sys.argv[2]))
sys.stdout.flush()
sys.stdin.read()
"""


def cases(setup: BenchSetup) -> Iterator[Case]:
    count = max(setup.size // RECORD, 1)
    Registry({}).module("mooncake").check()
    with contextlib.ExitStack() as stack:
        options = dict(setup.config.get("mooncake", {}))
        if "master" not in options:
            master = _start_store(stack, 2 * count * RECORD + (64 << 20))
            options |= {"master": master, "protocol": "tcp"}
        elif not setup.may_evict:
            raise InputError(
                "this benchmark could evict the store's real records. If it has room for --size, "
                "or is not in use, add --may-evict."
            )
        values = {"mooncake": options, "insecure": setup.config.get("insecure", False)}
        registry = Registry(values)
        storage = stack.enter_context(contextlib.closing(registry.open("storage", "mooncake")))
        connector = stack.enter_context(Connector(storage="mooncake", **values))
        region = Region.allocate(count * RECORD)
        raw = _raw_client(stack, registry.options("mooncake"), region)
        slots = [region.slot(n * RECORD, RECORD) for n in range(count)]
        data = region.tensor.view(count, RECORD)
        source = torch.randint_like(data, 256)

        def batched(call: Callable[..., object]) -> Move:
            def move(keys: list[str]) -> None:
                for at in range(0, count, _RAW_BATCH):
                    addresses = [slot.address for slot in slots[at : at + _RAW_BATCH]]
                    call(keys[at : at + _RAW_BATCH], addresses, [RECORD] * len(addresses))

            return move

        def remove(keys: list[str]) -> None:
            raw.batch_remove(keys, True)

        rival = Way(data, batched(raw.batch_put_from), batched(raw.batch_get_into), remove)
        plugin = Way(
            data,
            lambda keys: storage.write(keys, slots),
            lambda keys: storage.read(keys, slots),
            storage.delete,
        )
        # This adds what the raw client does not do: a copy through the pool, and a checksum.
        whole = through_connector(connector, data)
        for name, ours, verb in (
            ("plugin writes", plugin, "save"),
            ("plugin reads", plugin, "load"),
            ("connector saves", whole, "save"),
            ("connector loads", whole, "load"),
        ):
            contenders = {
                "xferkit": functools.partial(ours.turn, source, verb),
                "raw Store client": functools.partial(rival.turn, source, verb),
            }
            yield Case(f"{name} 2 MiB records", region.nbytes, contenders)

        small = region.slot(0, 4096)
        pieces = [small.address] * _LOOKUPS, [small.nbytes] * _LOOKUPS
        lookups = {
            "xferkit": lambda: _look_up(
                lambda keys: storage.write(keys, [small] * _LOOKUPS),
                storage.contains,
                storage.delete,
            ),
            "raw Store client": lambda: _look_up(
                lambda keys: raw.batch_put_from(keys, *pieces), raw.batch_is_exist, remove
            ),
        }
        yield Case(f"plugin looks up {_LOOKUPS} keys", 0, lookups)


def _look_up(write: Move, find: Move, delete: Move) -> float:
    keys = [secrets.token_hex(32) for _ in range(_LOOKUPS)]
    write(keys)
    began = time.perf_counter()
    found = find(keys)
    seconds = time.perf_counter() - began
    delete(keys)
    require(found == [1] * _LOOKUPS, "a lookup missed a stored record")
    return seconds


def _raw_client(stack: contextlib.ExitStack, options: Any, region: Region) -> Any:
    from mooncake.store import MooncakeDistributedStore

    host, _, port = options.master.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), 5) as route:
        own = options.hostname or route.getsockname()[0]
    raw = MooncakeDistributedStore()
    stack.callback(raw.close)
    failed = raw.setup(own, "P2PHANDSHAKE", 0, 0, options.protocol, options.device, options.master)
    if failed or raw.register_buffer(region.address, region.nbytes):
        raise TransferError("the raw Store client did not start. See its log.")
    return raw


def _start_store(stack: contextlib.ExitStack, nbytes: int) -> str:
    """A master, and a process that gives it memory."""
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise Unavailable(
            "Mooncake listens on every interface, with no authentication",
            "Run `unshare -rn sh -c 'ip link set lo up && python -m tests.benchmarks "
            "mooncake-store'`, or set mooncake.master in --config.",
        )

    def spawn(*arguments: str) -> subprocess.Popen[bytes]:
        pipe, command = subprocess.PIPE, [sys.executable, *arguments]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        rpc, metrics = a.getsockname()[1], b.getsockname()[1]
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={rpc}"]
    spawn("-m", "mooncake.cli", *flags, "--metrics_host=127.0.0.1", f"--metrics_port={metrics}")
    # The holder keeps trying until the master is up, for about a minute.
    holder = spawn("-c", _HOLD, str(nbytes), f"127.0.0.1:{rpc}")
    if not holder.stdout or holder.stdout.readline() != b"0\n":
        raise Unavailable("mooncake_master did not start", "Run it by hand to see why.")
    return f"127.0.0.1:{rpc}"
