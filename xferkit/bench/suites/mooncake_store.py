"""`mooncake` storage against the raw Store client, on 2 MiB records in another process's memory.

With `mooncake.master` in `--config` it uses that store. Otherwise it starts one, over TCP.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from xferkit.bench.harness import Case, Contender, Setup
from xferkit.connector import Connector
from xferkit.errors import TransferError, Unavailable
from xferkit.regions import Region, Slot
from xferkit.registry import Registry

_RECORD = 2 << 20
_RAW_BATCH = 64
_LOOKUPS = 512
_HOLD = """
import sys, mooncake.store
store = mooncake.store.MooncakeDistributedStore()
print(store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[1]), 0, "tcp", "", sys.argv[2]))
sys.stdout.flush()
sys.stdin.read()
"""

Move = Callable[[list[str]], object]


def cases(setup: Setup) -> Iterator[Case]:
    count = max(setup.size // _RECORD, 1)
    Registry({}).module("mooncake").check()
    with contextlib.ExitStack() as stack:
        options = dict(setup.config.get("mooncake", {}))
        if "master" not in options:
            master = _start_store(stack, 2 * count * _RECORD + (64 << 20))
            options |= {"master": master, "protocol": "tcp"}
        registry = Registry({"mooncake": options})
        storage = stack.enter_context(contextlib.closing(registry.open("storage", "mooncake")))
        connector = stack.enter_context(Connector(storage="mooncake", mooncake=options))
        region = Region.allocate(count * _RECORD)
        raw = _raw_client(stack, registry.options("mooncake"), region)
        slots = [region.slot(n * _RECORD, _RECORD) for n in range(count)]
        tensors = [slot.tensor for slot in slots]
        source = torch.randint(256, (region.nbytes,), dtype=torch.uint8)

        def batched(call: Callable[..., object]) -> Move:
            def move(keys: list[str]) -> None:
                for at in range(0, count, _RAW_BATCH):
                    addresses = [slot.address for slot in slots[at : at + _RAW_BATCH]]
                    call(keys[at : at + _RAW_BATCH], addresses, [_RECORD] * len(addresses))

            return move

        def turns(write: Move, read: Move, delete: Move) -> Sequence[Contender]:
            def turn(timed: int) -> float:
                keys = [os.urandom(32).hex() for _ in range(count)]
                region.tensor.copy_(source)
                seconds = [_timed(write, keys)]
                region.tensor.zero_()
                seconds.append(_timed(read, keys))
                delete(keys)
                if not torch.equal(region.tensor, source):
                    raise TransferError("a read gave other bytes than were written")
                return seconds[timed]

            return lambda: turn(0), lambda: turn(1)

        rival = turns(
            batched(raw.batch_put_from),
            batched(raw.batch_get_into),
            lambda keys: raw.batch_remove(keys, True),
        )
        plugin = turns(
            lambda keys: storage.write(keys, slots),
            lambda keys: storage.read(keys, slots),
            storage.delete,
        )
        # This adds what the raw client does not do: a copy through the pool, and a checksum.
        whole = turns(
            lambda keys: connector.save(dict(zip(keys, tensors, strict=True))).result(),
            lambda keys: connector.load(keys, dict(zip(keys, tensors, strict=True))).result(),
            connector.delete,
        )
        names = ("plugin writes", "plugin reads", "connector saves", "connector loads")
        for name, ours, theirs in zip(names, (*plugin, *whole), (*rival, *rival), strict=True):
            contenders = {"xferkit": ours, "raw Store client": theirs}
            yield Case(f"{name} 2 MiB records", region.nbytes, contenders)
        yield _lookups(storage, raw, region.slot(0, 4096))


def _lookups(storage: Any, raw: Any, slot: Slot) -> Case:
    def turn(write: Move, find: Move, delete: Move) -> float:
        keys = [os.urandom(32).hex() for _ in range(_LOOKUPS)]
        write(keys)
        began = time.perf_counter()
        found = find(keys)
        seconds = time.perf_counter() - began
        delete(keys)
        if found != [1] * _LOOKUPS:
            raise TransferError("a lookup missed a stored record")
        return seconds

    def ours() -> float:
        return turn(
            lambda keys: storage.write(keys, [slot] * _LOOKUPS), storage.contains, storage.delete
        )

    def theirs() -> float:
        pieces = [slot.address] * _LOOKUPS, [slot.nbytes] * _LOOKUPS
        return turn(
            lambda keys: raw.batch_put_from(keys, *pieces),
            raw.batch_is_exist,
            lambda keys: raw.batch_remove(keys, True),
        )

    return Case(
        f"plugin looks up {_LOOKUPS} keys", 0, {"xferkit": ours, "raw Store client": theirs}
    )


def _timed(move: Move, keys: list[str]) -> float:
    began = time.perf_counter()
    move(keys)
    return time.perf_counter() - began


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
            "Run `unshare -rn sh -c 'ip link set lo up && xferkit bench mooncake-store'`, or set "
            "mooncake.master in --config.",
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
