"""Moves LLM tensors between GPUs, processes, hosts and storage, through plugins.

This module is the whole public surface. Its names load on first use, so that importing it (and
`xferkit --help`) does not import torch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xferkit._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from xferkit import config` asks here before it imports the submodule.
        private = name.startswith("_") and name != "__all__"
        if private or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        public = importlib.import_module("xferkit._public")
        globals().update({one: getattr(public, one) for one in (*public.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module 'xferkit' has no attribute {name!r}")
        return globals()[name]
