"""One client of Mooncake Store, from its start to the end of the last call that uses it."""

import os
import threading
from collections.abc import Iterable
from typing import Any

from xferkit import Region, TransferError, Unavailable
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.master import Master
from xferkit_plugins.mooncake.options import Options

# A record that the master has spilled to disk is read through this buffer of the client's.
_DISK_BUFFER_BYTES = 32 << 20
# Starting and closing hold the GIL, and by default try a silent master for ten minutes.
_PATIENCE = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_RPC_TIMEOUT_MS": "5000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "2000",
}


class StoreClient:
    """Enter it around every call on `store`: closing under a call would crash the process."""

    def __init__(self, options: Options) -> None:
        for name, value in _PATIENCE.items():
            os.environ.setdefault(name, value)
        master = Master.parse(options.master)
        environment.choose_path(options)
        own_address = master.own_address()
        module = environment.load("store", own_address)
        if not hasattr(module.MooncakeDistributedStore, "batch_upsert_from"):
            raise Unavailable("this Mooncake cannot replace a record", "Upgrade it to 0.3.13.")
        self.for_records = _placement(module, options.replicas, options.pin)
        self.for_seals = _placement(module, options.replicas, "none")
        self.store = module.MooncakeDistributedStore()
        self.retired = False
        self.closed = threading.Event()
        self._lock = threading.Lock()  # Guards `retired` and the count of users.
        self._users = 0
        self._registering = threading.Lock()  # Guards the set below.
        self._regions: set[Region] = set()
        code = self.store.setup(
            local_hostname=options.hostname or own_address,
            metadata_server="P2PHANDSHAKE",
            global_segment_size=options.segment_size or 0,
            local_buffer_size=_DISK_BUFFER_BYTES,
            protocol=options.protocol,
            rdma_devices=",".join(options.devices) if options.protocol == "rdma" else "",
            master_server_addr=str(master),
        )
        if code:
            self.store.close()
            check = "this is the --rpc_port of a mooncake_master of the same version"
            if master.elector:
                check = (
                    f"a mooncake_master with --enable_ha leads there, that MC_STORE_CLUSTER_ID is "
                    f"its --cluster_id, that Mooncake was built with {master.elector}"
                )
            raise Unavailable(
                f"cannot join the store at {master} (Mooncake error {code})",
                f"Check that {check}, and that segment_size fits in memory and in `ulimit -l`. "
                "Mooncake's log on stderr has the details.",
            )

    def __enter__(self) -> "StoreClient":
        with self._lock:
            if self.retired:
                raise TransferError("its client is closed")
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            last = self.retired and not self._users
        if last:
            self._close()

    def register(self, regions: Iterable[Region]) -> None:
        with self._registering:
            for region in set(regions) - self._regions:
                if code := self.store.register_buffer(region.address, region.nbytes):
                    raise TransferError(
                        f"cannot register {region.nbytes} bytes (Mooncake error {code}). "
                        "Raise `ulimit -l`, or lower pool_size."
                    )
                self._regions.add(region)

    def retire(self) -> None:
        """Closes the client now, or when its last call ends."""
        with self._lock:
            idle = not self.retired and not self._users
            self.retired = True
        if idle:
            self._close()

    def _close(self) -> None:
        try:
            self.store.close()
        finally:
            self._regions.clear()
            self.closed.set()


def _placement(module: Any, replicas: int, pin: str) -> Any:
    config = module.ReplicateConfig()
    config.replica_num = replicas
    try:
        if pin == "soft":
            config.soft_pin_action = module.SoftPinAction.ENABLE
        elif pin == "hard":
            config.with_hard_pin = True
    except AttributeError:
        raise Unavailable("this Mooncake cannot pin a record", "Upgrade it to 0.3.13.") from None
    return config
