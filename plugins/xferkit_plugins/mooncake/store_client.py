"""One client of Mooncake Store, from its start to the end of the last call that uses it."""

import os
import socket
import threading
from collections.abc import Iterable

from xferkit import Address, ConfigError, Region, TransferError, Unavailable
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake.options import Options

_CONNECT_TIMEOUT = 5.0
# Starting and closing hold the GIL, and by default try a silent master for ten minutes.
_PATIENCE = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_RPC_TIMEOUT_MS": "5000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "2000",
}


class StoreClient:
    """Enter it around every call on `store`: closing under a call would crash the process."""

    def __init__(self, options: Options) -> None:
        master = _parse(options.master)
        module = environment.load("store")
        environment.check_path(options)
        if not hasattr(module.MooncakeDistributedStore, "batch_upsert_from"):
            raise Unavailable("this Mooncake cannot replace a record", "Upgrade it to 0.3.13.")
        own_address = _reach(master)
        self.store = module.MooncakeDistributedStore()
        self.retired = False
        self.closed = threading.Event()
        self._lock = threading.Lock()  # Guards `retired` and the count of users.
        self._users = 0
        self._registering = threading.Lock()  # Guards the set below.
        self._regions: set[Region] = set()
        patience = {name: os.environ.get(name, value) for name, value in _PATIENCE.items()}
        with environment.forced_path(options, **patience):
            code = self.store.setup(
                local_hostname=options.hostname or own_address,
                metadata_server="P2PHANDSHAKE",
                global_segment_size=options.segment_size or 0,
                local_buffer_size=0,
                protocol=options.protocol,
                rdma_devices=options.device if options.protocol == "rdma" else "",
                master_server_addr=str(master),
            )
        if code:
            self.store.close()
            raise Unavailable(
                f"cannot join the store at {options.master} (Mooncake error {code})",
                "Check that this is the --rpc_port of a mooncake_master of the same version, and "
                "that segment_size fits in memory. Mooncake's log on stderr has the details.",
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


def _parse(master: str | None) -> Address:
    if master is None:
        raise ConfigError(
            "mooncake.master is not set. Start mooncake_master, and give its HOST:PORT."
        )
    if (address := Address.parse(master)) and address.port:
        return address
    raise ConfigError(f"mooncake.master must be HOST:PORT, not {master!r:.80}.")


def _reach(master: Address) -> str:
    """This host's address on the route to the master."""
    try:
        with socket.create_connection(master, _CONNECT_TIMEOUT) as connection:
            return connection.getsockname()[0]
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"cannot reach mooncake_master at {master} ({error})",
            f"Start it with `mooncake_master --rpc_port={master.port}`, or fix mooncake.master.",
        ) from None
