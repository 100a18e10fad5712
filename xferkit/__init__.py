"""Moves LLM tensors between GPUs, processes, hosts and storage, through plugins.

`__init__.pyi` lists every public name. A name loads on first use, so that `xferkit --help` and a
storage helper never import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
