"""Moves LLM tensors between GPUs, processes, hosts and storage, through plugins.

This module is the whole public surface, and each name in it is a promise to every later release.
A name loads on first use, so that `xferkit --help` and a storage helper never import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xferkit._public import *  # noqa: F403
else:
    # Where each name lives. `_public` says the same to type checkers, and a test compares the two.
    _HOMES = {
        "config.config": "Config",
        "connector": "Connector",
        "contracts": "Reporting Traits",
        "contracts.push": "MAX_MESSAGE_BYTES Channel Extent Multiplexing Notify Reservation "
        "Revoking Sharing Transport",
        "contracts.staging": "Copy Fence Queueing Staging",
        "contracts.storage": "Allocating Bounded Entry Evicting Expiring Guarding Immediate "
        "Lending Listing Registering Reordering Storage",
        "errors": "ConfigError DeadlineExceeded InputError TransferError Unavailable XferkitError",
        "hookspecs": "Plugin hookimpl",
        "runtime.metrics": "Metrics",
        "staging.regions": "Region Slot checksum",
        "staging.values": "Blocks PagedCache Piece Pieces",
        "config.options": "Seconds Size option",
        "push.driver.sender": "Ticket",
        "push.messenger": "Messenger",
        "registry": "installed_plugins open_plugin",
        "runtime.address": "Address",
        "runtime.backoff": "backoff",
        "runtime.future": "Operation",
        "runtime.threads": "Threads",
        "store.directory.directory": "RecordDirectory",
        "store.eviction.history": "UseHistory",
        "store.tag": "Tag",
    }
    _HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'xferkit' has no attribute {name!r}")
        module = importlib.import_module(f"xferkit.{_HOME_OF[name]}")
        return globals().setdefault(name, getattr(module, name))
